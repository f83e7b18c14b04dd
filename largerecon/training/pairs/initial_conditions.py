"""The linear field of a simulation's initial particles, as δ = −∇·Ψ.

Painting the particles would leave a window and the lattice's pattern. Their displacement from it has neither.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from largerecon.catalog import Catalog
from largerecon.engine.machine import get_memory_limit
from largerecon.errors import InputError, format_bytes
from largerecon.tables.columns import load_rows, split_rows
from largerecon.tables.naming import ColumnFinder
from largerecon.training.pairs.resampling import filter_axis

MIN_REDSHIFT = 5.0  # below this, displacements are no longer linear
SAMPLE_ROWS = 2**16

Sites = Callable[[slice, np.ndarray], np.ndarray]  # the lattice indices of some rows, given their positions in cells


def _compute_circular_mean(values: np.ndarray, period: float) -> np.ndarray:
    """The mean of each column of periodic values."""
    return np.angle(np.exp(2j * np.pi / period * values).mean(0)) * period / (2 * np.pi)


def _wrap_offsets(values: np.ndarray, period: float) -> np.ndarray:
    return values - period * np.rint(values / period)


def _find_sites_by_id(particles: Catalog, side: int, sample: np.ndarray) -> Sites | None:
    """Most generators number the sites row by row, in some order of the axes."""
    table = particles.files[0].source.table
    names = [name for word in ("ParticleIDs", "ID") for name in ColumnFinder(table.dtypes, None).match_labels(word)]
    if not names:
        return None

    def read_ids(rows: slice) -> np.ndarray:
        return table.read(names[:1], rows)[names[0]].astype(np.int64)

    first_id = min(read_ids(rows).min() for rows in split_rows(table.length))

    def compute_sites(order: tuple[int, ...], rows: slice, position: np.ndarray) -> np.ndarray:
        return (read_ids(rows)[:, None] - first_id) // side ** np.array(order) % side

    for order in itertools.permutations(range(3)):
        residual = sample - compute_sites(order, slice(len(sample)), sample)
        if _wrap_offsets(residual - _compute_circular_mean(residual, side), side).std(0).max() < side / 20:
            return partial(compute_sites, order)
    return None


def _find_nearest_sites(side: int, sample: np.ndarray) -> Sites:
    """Quijote numbers its particles tile by tile. At z = 127, each has moved only a few hundredths of a cell."""
    offset = _compute_circular_mean(sample, 1)
    return lambda rows, position: np.rint(position - offset).astype(np.int64) % side


def compute_linear_field(particles: Catalog) -> tuple[np.ndarray, dict[str, Any]]:
    """The contrast at the sites of the particles' lattice, and the box, origin, redshift and Ωm of that mesh."""
    side, boxsize = round(len(particles) ** (1 / 3)), particles.boxsize
    if side**3 != len(particles):
        raise InputError(f"is neither a mesh nor initial conditions: its {len(particles)} particles are not a cube")
    if (redshift := particles.require("redshift", "a linear field from particles")) < MIN_REDSHIFT:
        raise InputError(f"is at z = {redshift:g}, and initial conditions must be at z = {MIN_REDSHIFT:g} or earlier")
    if (required_bytes := 16 * len(particles)) > get_memory_limit():
        raise InputError(
            f"its {side}³ particles need {format_bytes(required_bytes)} of memory, "
            f"and there is {format_bytes(get_memory_limit())}"
        )

    def load_cell_positions(rows: slice) -> np.ndarray:
        return (load_rows(particles.position, rows) - particles.origin) * (side / boxsize)

    sample = load_cell_positions(slice(SAMPLE_ROWS))
    sites = _find_sites_by_id(particles, side, sample) or _find_nearest_sites(side, sample)
    corner = _compute_circular_mean(sample - sites(slice(len(sample)), sample), side)
    psi = [np.full((side,) * 3, np.nan, np.float32) for _ in range(3)]
    for rows in split_rows(len(particles)):
        position = load_cell_positions(rows)
        site = sites(rows, position)
        for component, values in zip(psi, _wrap_offsets(position - site - corner, side).T, strict=True):
            component[*site.T] = values
    corner += [component.mean(dtype=float) for component in psi]  # a displacement has no mean
    if not np.isfinite(corner).all():
        raise InputError("its particles do not start from a lattice, one at each site: give the linear field as a mesh")
    for axis, component in enumerate(psi):
        filter_axis(component, component, axis, side, lambda k: -1j * k)
    delta, *others = psi
    for component in others:
        delta += component
    metadata = {"boxsize": boxsize, "origin": particles.origin + corner * boxsize / side, "redshift": redshift}
    return delta, metadata if particles.omega_m is None else metadata | {"omega_m": particles.omega_m}
