"""From particles to fields, and back. A task gathers what can land in its block, so none needs a lock."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from largerecon.backends.base import CIC, Backend, PaintTerm, Resampler, Shift, VectorBlock
from largerecon.backends.points import TILE, pad_to_tiles
from largerecon.catalog.particles import Particles, SortedParticles
from largerecon.engine.computation import Computation
from largerecon.engine.field import Field
from largerecon.engine.planning import Stage
from largerecon.engine.store import Array, is_lazy_array, read_block, write_block
from largerecon.errors import InputError, format_bytes
from largerecon.grid import Block, Grid, Shape

PLANNED_SHIFT = 60.0  # Mpc/h: what a plan allows for, before the largest shift is known
WEIGHT_TOLERANCE = 1e-4


class ShiftedParticles(NamedTuple):
    """`scale` × the weight of particles that are moved back by `shift`."""

    particles: Particles
    scale: float
    shift: Shift | None
    resampler: Resampler = CIC


def paint_particles(
    computation: Computation, name: str, particles: Particles, scale: float = 1.0, offset: float = 0.0
) -> Field:
    """`scale` × the cloud-in-cell weight on each node + `offset`."""
    name = computation.name_step(name)
    result, terms = Field.allocate(computation, name), [ShiftedParticles(particles, scale, None)]
    # In memory, a block gains from staying in cache. On disk, each task opens every sorted run.
    stage = _plan_painting(result, name, terms, (1, 1, 0), 0, max_voxels=2**24 if computation.is_stored else 2**21)
    return _run_painting(stage, terms, offset, (1, 1, 0), None, result)


def paint_resampled_particles(
    computation: Computation, name: str, scales: Sequence[tuple[Particles, float]], resampler: Resampler
) -> Field:
    """The sum of each set of particles times its scale."""
    name, padding = computation.name_step(name), (1, 1, 0) if resampler == CIC else (2, 2, 0)
    result, terms = Field.allocate(computation, name), [ShiftedParticles(*item, None, resampler) for item in scales]
    stage = _plan_painting(result, name, terms, padding, 0, max_voxels=2**24 if computation.is_stored else 2**23)
    return _run_painting(stage, terms, 0.0, padding, None, result)


def paint_shifted_particles(name: str, displacement: Field, terms: Sequence[ShiftedParticles]) -> Field:
    """The sum of the terms. A task reads its block of the displacement once for all of them."""
    computation, grid = displacement.computation, displacement.grid
    name = computation.name_step(name)
    max_shift = np.max([term.shift.bound(displacement.max_abs_values) for term in terms if term.shift], 0)
    padding, planned_padding = (
        _compute_padding(grid, np.maximum(max_shift, minimum)) for minimum in (0, PLANNED_SHIFT)
    )
    result = Field.allocate(computation, name)
    stage = _plan_painting(
        result, name, terms, planned_padding, 12 * is_lazy_array(displacement.array), max_voxels=2**25
    )
    if stage.memory > computation.engine.memory and max_shift.max() > PLANNED_SHIFT:
        raise InputError(
            f"shifts reach {max_shift.max():.0f} Mpc/h, which needs {format_bytes(stage.memory)} of memory a process, "
            f"and it has {format_bytes(computation.engine.memory)}: check bias, or raise memory= (--memory) to that"
        )
    return _run_painting(stage, terms, 0.0, padding, displacement.array, result)


def interpolate_shifts(displacement: Field, shift: Shift, particles: SortedParticles, out: np.ndarray) -> None:
    """Write each particle's shift to the row of `out` whose index it holds instead of a weight."""
    computation, is_lazy = displacement.computation, is_lazy_array(displacement.array)

    def count_bytes(shape: Shape) -> int:
        return 12 * (shape[0] + 2 * TILE) * (shape[1] + 2 * TILE) * shape[2] if is_lazy else 0

    def interpolate_block(block: Block) -> None:
        if batches := [points for points in particles.iterate_points(block) if len(points)]:
            field = _read_displacement(displacement.array, block, computation.grid)
            computation.backend.interpolate_field(computation.grid, field, shift, batches, out)

    # Every sorted run passes over the block, which in memory is small enough to stay in cache meanwhile.
    unit, max_voxels = _get_block_unit(displacement), 2**24 if is_lazy else 2**19
    stage = computation.engine.plan_stage("shifts", computation.grid.shape, unit, count_bytes, max_voxels=max_voxels)
    computation.run_stage(stage, interpolate_block)


def _compute_padding(grid: Grid, max_shift: np.ndarray) -> Shape:
    """The nodes around a block from which a particle that moves up to `max_shift` Mpc/h can reach it."""
    x, y, _ = np.minimum(np.ceil(max_shift / grid.cell) + 1, grid.shape).astype(int).tolist()
    return x, y, 0


def _get_block_unit(field: Field) -> Shape:
    """Blocks span z, as tiles do. Those of a stored field are whole chunks."""
    shape = field.grid.shape
    return (*field.computation.chunks[:2], shape[2]) if is_lazy_array(field.array) else (TILE, *shape[1:])


def _plan_painting(
    result: Field, name: str, terms: Sequence[ShiftedParticles], padding: Shape, read_node_bytes: int, max_voxels: int
) -> Stage:
    computation, grid = result.computation, result.grid

    def count_bytes(shape: Shape) -> int:
        sources = Block.from_shape(shape).pad([nodes + TILE // 2 + 1 for nodes in padding]).clip(grid.shape)
        particle_bytes = max(term.particles.count_resident_bytes(sources) for term in terms)
        result_bytes = 4 * math.prod(shape) if computation.is_stored else 0
        return (
            computation.backend.count_paint_bytes(shape)
            + result_bytes
            + particle_bytes
            + read_node_bytes * sources.size
        )

    return computation.engine.plan_stage(name, grid.shape, _get_block_unit(result), count_bytes, max_voxels=max_voxels)


def _run_painting(
    stage: Stage,
    terms: Sequence[ShiftedParticles],
    offset: float,
    padding: Shape,
    displacement: Array | None,
    result: Field,
) -> Field:
    computation, grid = result.computation, result.grid
    paint_terms = [PaintTerm(term.particles.iterate_points, term.scale, term.shift, term.resampler) for term in terms]
    task = partial(_paint_block, computation.backend, grid, paint_terms, offset, padding, displacement, result.array)
    if not (reports := computation.run_stage(stage, task)):
        return result
    *weights, sum_of_squares = np.sum(reports, 0).tolist()
    # A particle that a block missed, or that two blocks took, shows in the total.
    for painted, expected in zip(weights, (term.particles.total_weight for term in terms), strict=True):
        if not abs(painted - expected) <= WEIGHT_TOLERANCE * expected:
            raise RuntimeError(f"painted a weight of {painted:.8g} where {expected:.8g} was expected")
    return replace(result, mean_square=sum_of_squares / grid.size)


def _paint_block(
    backend: Backend,
    grid: Grid,
    terms: Sequence[PaintTerm],
    offset: float,
    padding: Shape,
    displacement: Array | None,
    out: Array,
    block: Block,
) -> list[float]:
    """Returns the weight that each term painted, and then the sum of the result's squares."""
    field = None if displacement is None else _read_displacement(displacement, block.pad(padding), grid)
    with write_block(out, block) as values:
        return backend.paint_particles(grid, block, terms, offset, padding, field, values)


def _read_displacement(displacement: Array, block: Block, grid: Grid) -> VectorBlock:
    """The nodes that the particles of the block's tiles read. An array in memory is used whole, with no copy."""
    block = pad_to_tiles(block, grid.shape) if is_lazy_array(displacement) else grid.block
    return VectorBlock(read_block(displacement, block), block)
