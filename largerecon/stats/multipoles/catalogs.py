"""The FKP field of a catalogue and its normalisation, in the conventions of pypower."""

from functools import partial

import numpy as np
import pyfftw

from largerecon.backends.base import CIC, Resampler
from largerecon.catalog.painting import paint_resampled_particles
from largerecon.catalog.particles import Particles
from largerecon.engine.computation import Computation
from largerecon.engine.field import Field, combine_fields, sum_nodes
from largerecon.grid import Grid
from largerecon.modes import Modes
from largerecon.stats.multipoles.window import CoarseSelection

NORM_CELL = 10.0  # Mpc/h


def paint_fkp_field(
    computation: Computation, data: Particles, randoms: Particles | None, order: int, mesh_count: int
) -> Field:
    """F = D − αS, as the mean of `mesh_count` interlaced meshes (Sefusatti et al. 2016)."""
    scales = [(data, 1 / mesh_count)]
    if randoms is not None:
        scales.append((randoms, -data.total_weight / randoms.total_weight / mesh_count))
    field = paint_resampled_particles(computation, "paint", scales, Resampler(order))
    for offset in np.arange(1, mesh_count) / mesh_count:
        moved = paint_resampled_particles(computation, "paint", scales, Resampler(order, offset))
        moved = moved.filter(partial(_compute_phase, offset)).evaluate("interlace")
        field = combine_fields("add meshes", np.add, field, moved)
    return field


def _compute_phase(offset: float, modes: Modes) -> np.ndarray:
    """The factor that moves a field back by `offset` cells along each axis."""
    x, y, z = (
        np.exp(1j * k * np.float32(offset * cell)) for k, cell in zip(modes.signed_k, modes.grid.cell, strict=True)
    )
    return x * (y * z)


def make_norm_grid(low: np.ndarray, high: np.ndarray) -> Grid:
    """It has the nodes of pypower's cube, one of which is at the centre, but only those that the catalogues reach."""
    shape = np.array([2 * pyfftw.next_fast_len(int(half) + 2) for half in (high - low) / (2 * NORM_CELL)])
    return Grid.create(shape, shape * NORM_CELL, (low + high - shape * NORM_CELL) / 2)


def compute_norm(
    computation: Computation, data: Particles, randoms: Particles, has_window: bool
) -> tuple[float, CoarseSelection | None]:
    """A = α Σ D R / dV, which is ∫ n̄² dV without the shot noise, and that n̄ for the window."""
    scale = data.total_weight / randoms.total_weight / float(computation.grid.cell.prod())
    counts = paint_resampled_particles(computation, "paint for the norm", [(data, 1.0)], CIC)
    density = paint_resampled_particles(computation, "paint for the norm", [(randoms, scale)], CIC)
    return sum_nodes("norm", np.multiply, counts, density), CoarseSelection.from_field(density) if has_window else None
