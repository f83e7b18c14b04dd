"""AbacusHOD's galaxies: ECSV, in a box centred on zero, in a directory whose name gives the space."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from largerecon.formats import text
from largerecon.tables.source import ReadOptions, Source
from largerecon.tables.table import Table
from largerecon.tables.units import LENGTH, convert_quantity


def recognize(path: Path, prefix: bytes) -> bool:
    return b"# %ECSV" in prefix and {"Ncent", "Gal_type"} <= text.TextFile(path).parse_ecsv_header().keys()


def _is_periodic_box(table: Table, boxsize: ArrayLike | None) -> bool:
    """Whether the galaxies fill a box about zero. A light cone has the same header and the same directory name."""
    if table.length < 30:  # too few to distinguish them
        return True
    position = np.column_stack([table.read_sample(axis) for axis in "xyz"])
    position = position / (2 * abs(position).max() if boxsize is None else np.asarray(boxsize))
    # Rows are in slabs along x, so the first ones of a box span z alone. A sphere would leave the corners empty.
    has_corners = np.mean(np.linalg.norm(position, axis=1) > 0.55) > 0.05
    return bool(abs(position).max() < 0.6 and np.ptp(position[:, 2]) > 0.6 and has_corners)


def open_source(path: Path, options: ReadOptions) -> Source:
    source = text.open_source(path, options)
    metadata = dict(source.metadata)
    boxsize = convert_quantity("boxsize", metadata.get("boxsize", options.boxsize), LENGTH, options.h)
    is_box, has_rsd = _is_periodic_box(source.table, boxsize), path.parent.name.startswith("galaxies_rsd")
    if path.parent.name.startswith("galaxies"):
        metadata["space"] = "redshift" if has_rsd else "real"
    if is_box and has_rsd:
        metadata["los"] = "z"
    if is_box and boxsize is not None:
        metadata["origin"] = np.divide(boxsize, -2)
    return replace(source, metadata=metadata, scales={"velocity": 1.0}, rewrite=None)
