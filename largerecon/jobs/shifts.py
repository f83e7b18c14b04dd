"""The shifts at any positions, from a displacement in memory or in a store."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from largerecon.backends.points import POINT, encode_points
from largerecon.catalog.painting import interpolate_shifts
from largerecon.catalog.particles import sort_points
from largerecon.catalog.values import compute_extent
from largerecon.checks.override import refuse_mismatches
from largerecon.engine import open_engine
from largerecon.engine.computation import Computation
from largerecon.engine.field import Field
from largerecon.engine.store import Workspace, get_array, get_grid, is_lazy_array
from largerecon.engine.store.datasets import is_periodic
from largerecon.errors import InputError, parse_choice
from largerecon.grid import Grid
from largerecon.line_of_sight import parse_line_of_sight
from largerecon.tables.columns import Column, load_rows, parse_column, split_rows

_TERMS = {"disp+rsd": (1, 1), "disp": (1, 0), "rsd": (0, 1)}  # the factors of Ψ and of f (Ψ·r̂) r̂
MAX_PERIODS = 50  # outside a periodic box, beyond which positions are in another unit
MIN_ROWS, MAX_ROWS = 2**16, 2**31  # in one pass, which numbers them in 32 bits


def shifts(
    run: xr.Dataset,
    position: Any,
    field: str = "disp+rsd",
    *,
    allow_mismatch: bool = False,
    memory: int | str | None = None,
    engine: Any = None,
) -> np.ndarray:
    """The (N, 3) float32 shifts in Mpc/h at `position`. Subtract them to reconstruct.

    run: from `displacement` or `reconstruct`.
    field: "disp" is Ψ, "rsd" is f (Ψ·r̂) r̂, and "disp+rsd" is their sum.
    allow_mismatch: wrap positions that lie outside a survey's mesh into it, for experiments.
    """
    if not isinstance(run, xr.Dataset) or "displacement" not in run or "f" not in run.attrs:
        raise InputError("shifts needs the Dataset that displacement or reconstruct returns")
    displacement_scale, rsd_scale = _TERMS[parse_choice("field", field, _TERMS)]
    shift = parse_line_of_sight(run.attrs["los"]).make_shift(rsd_scale * run.attrs["f"], displacement_scale)
    position, grid, psi = parse_column("position", position, (None, 3)), get_grid(run), get_array(run["displacement"])
    if list(grid.shape) != list(run.attrs["nmesh"]):
        raise InputError("shifts needs the whole periodic mesh, not a slice of it")
    chunks = getattr(psi, "chunksize", psi.chunks)[1:] if is_lazy_array(psi) else grid.shape
    out = np.empty((len(position), 3), np.float32)
    with open_engine(None if engine == "mpi" else engine, memory, shared=False) as threads:
        threads = threads.reserve_memory(out.nbytes + (0 if is_lazy_array(psi) else psi.nbytes))
        # Sorted points read the mesh in order, and a store once for each batch.
        row_count = np.clip((threads.memory - threads.reserved_bytes) // (16 * POINT.itemsize), MIN_ROWS, MAX_ROWS)
        for rows in split_rows(len(position), int(row_count)):
            computation = Computation(threads, Workspace(), grid, chunks)
            read_points = partial(_read_points, position[rows], grid, is_periodic(run.attrs), allow_mismatch)
            particles = sort_points(computation, "positions", rows.stop - rows.start, read_points)
            interpolate_shifts(Field.wrap(computation, psi), shift, particles, out[rows])
    return out


def _read_points(
    position: Column, grid: Grid, periodic: bool, allow_mismatch: bool, rows: slice, out: np.ndarray
) -> None:
    """Points that hold their row's index instead of a weight."""
    values = load_rows(position, rows)
    low, high = extent = compute_extent(values)
    if not np.isfinite(extent).all():
        raise InputError("position has NaN or infinite values")
    periods, margin = (extent - grid.origin) / grid.boxsize, MAX_PERIODS if periodic else 0
    if periods.min() < -margin or periods.max() > 1 + margin:
        mismatch = (
            f"position runs from {low.round().tolist()} to {high.round().tolist()}, outside the run's mesh of "
            f"{np.round(grid.boxsize).tolist()} Mpc/h at origin {np.round(grid.origin).tolist()}: give Cartesian "
            "positions in Mpc/h, from the same part of the sky and the same redshift range as the run's catalogues"
        )
        refuse_mismatches([mismatch], allow_mismatch)
    encode_points(values, grid, out=out)
    out["weight"].view(np.uint32)[:] = np.arange(rows.start, rows.stop, dtype=np.uint32)
