"""A cubic mesh that is transformed in its own memory, by threads. A simulation has no room for a second copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from largerecon.backends.numba_backend import NumbaBackend
from largerecon.engine.base import Engine
from largerecon.engine.transforms import Transform
from largerecon.grid import Block, Grid
from largerecon.modes import Factor


def map_slices(engine: Engine, count: int, task: Callable[[slice], Any]) -> list[Any]:
    """Split range(count) into a slice for each thread, and return the task's results on them in any order."""
    blocks = Block.from_shape([count]).split([max(1, -(-count // engine.threads))])
    return list(engine.run(lambda block: task(block.slices[0]), blocks, max(1, len(blocks))))


class Cube:
    """`real` and `modes` are views of one array, `padded`, whose rows along z have room for either.

    Transforms are not normalised, and their bits do not depend on the number of threads.
    """

    def __init__(self, grid: Grid, engine: Engine, memory: np.ndarray | None = None) -> None:
        self.grid, self.engine, self.n = grid, engine, grid.shape[0]
        memory = np.empty(self.count_floats(self.n), np.float32) if memory is None else memory
        self.padded = memory[: self.count_floats(self.n)].reshape(self.n, self.n, -1)
        self.real, self.modes = self.padded[..., : self.n], self.padded.view(np.complex64)
        self._to_modes, self._to_nodes = (Transform(NumbaBackend(), grid, x_orders=orders) for orders in ((), (0,)))

    @staticmethod
    def count_floats(n: int) -> int:
        return n * n * 2 * (n // 2 + 1)

    def forward(self, factor: Factor) -> None:
        """Replace the real values by their modes times `factor`."""
        self._transform_planes()
        self._filter_pencils(partial(self._to_modes.filter_pencil, factor), self)

    def backward(self, source: "Cube", factor: Factor) -> None:
        """Become the real field of the modes of `source` times `factor`."""
        self._filter_pencils(partial(self._to_nodes.filter_pencil, factor, forward=False, scale=1), source)
        self._invert_planes()

    def convolve(self, factor: Factor) -> None:
        """`forward` and then `backward`, in one pass less."""
        self._transform_planes()
        self._filter_pencils(partial(self._to_nodes.filter_pencil, factor, scale=1), self)
        self._invert_planes()

    def _transform_planes(self) -> None:
        map_slices(
            self.engine, self.n, lambda slab: self._to_modes.plan_planes().forward(self.padded[slab], self.modes[slab])
        )

    def _invert_planes(self) -> None:
        map_slices(
            self.engine, self.n, lambda slab: self._to_nodes.plan_planes().backward(self.modes[slab], self.padded[slab])
        )

    def _filter_pencils(self, task: Callable[..., None], source: "Cube") -> None:
        map_slices(self.engine, self.n, lambda rows: task(rows, [source.modes[:, rows]], [self.modes[:, rows]]))
