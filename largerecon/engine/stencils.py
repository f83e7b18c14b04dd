"""`LocalField`: a field whose value at a node follows from the node's position and from other fields near it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from largerecon.backends.base import Backend
from largerecon.engine.field import MAX_POINTWISE_VOXELS, Field
from largerecon.engine.store import Array, read_block, write_block
from largerecon.grid import Block, Grid

Position = tuple[np.ndarray, ...]  # x, y and z in Mpc/h, which broadcast to a block
Stencil = Callable[[Position, np.ndarray], np.ndarray]  # a block's values, from those of the padded block


@dataclass(frozen=True)
class LocalField:
    """The sum of each stencil on its array. It is computed when a block is read, so it takes no storage."""

    grid: Grid
    backend: Backend
    terms: tuple[tuple[Stencil, Array], ...]
    padding: int

    @classmethod
    def from_scalar(cls, field: Field, stencil: Stencil, padding: int = 0) -> Self:
        return cls(field.grid, field.computation.backend, ((stencil, field.array),), padding)

    @classmethod
    def from_components(cls, field: Field, stencils: dict[int, Stencil], padding: int) -> Self:
        """From a vector field, with a stencil for each component that is needed."""
        components = list(field.array)
        terms = tuple((stencil, components[axis]) for axis, stencil in stencils.items())
        return cls(field.grid, field.computation.backend, terms, padding)

    def read(self, block: Block, out: np.ndarray) -> None:
        """Positions do not wrap outside the mesh, although values do."""
        x, y, z = (
            (origin + cell * np.arange(lo, hi)).astype(np.float32)
            for origin, cell, lo, hi in zip(self.grid.origin, self.grid.cell, block.lo, block.hi, strict=True)
        )
        out[...] = 0
        for stencil, array in self.terms:
            values = read_block(array, block.pad([self.padding] * 3))
            for planes in self.backend.split_pointwise(block.shape):
                position = x[planes, None, None], y[:, None], z
                out[planes] += stencil(position, values[planes.start :][: len(position[0]) + 2 * self.padding])
            del values  # before the next is read


def evaluate_local_field(name: str, field: LocalField, like: Field) -> Field:
    """Store its values, in the computation of `like`."""
    computation = like.computation
    name = computation.name_step(name)
    result, shape = Field.allocate(computation, name), field.grid.shape
    unit = (*computation.chunks[:2], shape[2]) if computation.is_stored else (1, *shape[1:])
    stage = computation.engine.plan_stage(
        name, shape, unit, lambda block_shape: 8 * math.prod(block_shape), max_voxels=MAX_POINTWISE_VOXELS
    )
    computation.run_stage(stage, partial(_write_block, field, result.array))
    return result


def _write_block(field: LocalField, out: Array, block: Block) -> None:
    with write_block(out, block) as values:
        field.read(block, values)
