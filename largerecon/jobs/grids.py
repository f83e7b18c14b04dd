"""The mesh for a periodic box, and the box and mesh for a survey."""

from typing import Any

import numpy as np
import pyfftw

from largerecon.catalog import Catalog
from largerecon.catalog.summary import Summary
from largerecon.errors import InputError, parse_number
from largerecon.grid import Grid

PAPER_CELL = 1000 / 256  # Mpc/h, at which the shipped models are most accurate
PADDING = 1.2
CELLS_PER_RADIUS = 3  # of smoothing, in a survey
MARGIN = 3  # smoothing radii on each side, so that a small footprint does not wrap onto itself


def _parse_cellsize(nmesh: Any, cellsize: float | None, default: float) -> float | None:
    if nmesh is not None and cellsize is not None:
        raise InputError("give nmesh or cellsize, not both")
    return None if nmesh is not None else parse_number("cellsize", default if cellsize is None else cellsize, above=0)


def make_box_grid(catalog: Catalog, nmesh: Any, cellsize: float | None, default: float = PAPER_CELL) -> Grid:
    if catalog.boxsize is None:
        raise InputError("the catalogue has no box: give boxsize= (--boxsize), or randoms= (--randoms) for a survey")
    cell = _parse_cellsize(nmesh, cellsize, default)
    return Grid.create(nmesh if cell is None else np.rint(catalog.boxsize / cell), catalog.boxsize, catalog.origin)


def make_survey_grid(
    data: Catalog, summaries: list[Summary], nmesh: Any, cellsize: float | None, radius: float
) -> Grid:
    """The data's own box if it has one, or else one that is padded around the data and the randoms."""
    low, high = np.min([s.low for s in summaries], 0), np.max([s.high for s in summaries], 0)
    if data.boxsize is not None:
        slack = MARGIN * radius + 0.1 * data.boxsize
        if (low < data.origin - slack).any() or (high > data.origin + data.boxsize + slack).any():
            raise InputError(
                f"the survey runs from {low.round().tolist()} to {high.round().tolist()}, outside its box at origin "
                f"{data.origin.tolist()}: set origin to the box's lower corner, or leave boxsize out"
            )
        return make_box_grid(data, nmesh, cellsize, radius / CELLS_PER_RADIUS)
    size = np.maximum(PADDING * (high - low), high - low + 2 * MARGIN * radius)
    if (cell := _parse_cellsize(nmesh, cellsize, radius / CELLS_PER_RADIUS)) is not None:
        minimum_shape = Grid.create(np.maximum(np.ceil(size / cell), 2), size).shape
        nmesh = np.array([2 * pyfftw.next_fast_len(-(-n // 2)) for n in minimum_shape])
        size = nmesh * cell
    return Grid.create(nmesh, size, (low + high - size) / 2)
