"""Reductions of a catalogue to a fixed size, from which a run checks its inputs at any number of rows."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np

from largerecon.backends.points import PERIOD, as_kernel_input, compile_kernel, locate_coordinate
from largerecon.grid import Grid

SAMPLE_ROWS = 2**13
COARSE_NMESH, FOLDED_SIZE = 32, 250.0  # in Mpc/h: finer cells would be far from Gaussian


@dataclass(frozen=True)
class Sample:
    """Randomly chosen rows of a catalogue: (3, n) positions, and weights that sum to 1."""

    position: np.ndarray
    weight: np.ndarray
    sampled_fraction: float

    @cached_property
    def shot_variance(self) -> float:
        """Σw², which is 1 / n for equal weights."""
        return float(np.square(self.weight).sum())

    def wrap(self, grid: Grid) -> Self:
        origin, boxsize = np.array([grid.origin, grid.boxsize])[..., None]
        return replace(self, position=self.position - np.floor((self.position - origin) / boxsize) * boxsize)

    def remove_weights(self) -> Self:
        return replace(self, weight=np.full(len(self.weight), 1 / len(self.weight)))


@cache
def _draw_offsets() -> np.ndarray:
    return np.random.default_rng(0).random(SAMPLE_ROWS)


class Sampler:
    """Takes one row from each of up to SAMPLE_ROWS even intervals. A fixed stride would alias with ordered rows."""

    def __init__(self, row_count: int) -> None:
        self.row_count, size = row_count, min(row_count, SAMPLE_ROWS)
        edges = np.arange(size + 1) * row_count // size
        self.rows = edges[:-1] + (_draw_offsets()[:size] * np.diff(edges)).astype(np.int64)
        self.position, self.weight = np.empty((3, size)), np.ones(size)

    def add(self, position: np.ndarray, weight: np.ndarray | None, rows: slice) -> None:
        part = slice(*np.searchsorted(self.rows, [rows.start, rows.stop]))
        indices = self.rows[part] - rows.start
        self.position[:, part] = (position.take(indices, 0) if position.flags.c_contiguous else position[indices]).T
        if weight is not None:
            self.weight[part] = abs(weight[indices])  # negative weights have a check of their own

    def get_sample(self) -> Sample:
        keep = self.weight > 0 if self.weight.any() else slice(None)
        weight = self.weight[keep] if self.weight.any() else np.ones(len(self.weight))
        position = self.position if len(weight) == len(self.weight) else self.position[:, keep]
        return Sample(position, weight / weight.sum(), len(self.rows) / self.row_count)


@dataclass(frozen=True)
class CoarseMesh:
    """The weight of every row of a periodic box in nearly cubic cells, with positions taken modulo `boxsize`."""

    counts: np.ndarray
    boxsize: np.ndarray

    @classmethod
    def allocate(cls, boxsize: np.ndarray) -> Self:
        cell = max(np.prod(boxsize) ** (1 / 3), FOLDED_SIZE) / COARSE_NMESH
        return cls(np.zeros(np.maximum(np.rint(boxsize / cell), 1).astype(int), np.float32), boxsize)

    def add(self, position: np.ndarray, weight: np.ndarray | None) -> None:
        weight = np.ones(1, np.float32) if weight is None else weight.astype(np.float32)
        _add_counts(self.counts, as_kernel_input(position), weight, PERIOD / self.boxsize)


def allocate_coarse_meshes(boxsize: np.ndarray) -> list[CoarseMesh]:
    """A mesh of the whole box and, for the small scales of a large one, a mesh of the box folded onto a cube.

    Folding keeps each mode whose wavelength divides the cube's side, with the shot noise of the whole catalogue.
    """
    periods = boxsize / np.maximum(np.rint(boxsize / FOLDED_SIZE), 1)
    can_fold = (periods < boxsize).any() and np.ptp(periods) < 1e-6 * periods[0]
    return [CoarseMesh.allocate(size) for size in ((boxsize, periods) if can_fold else (boxsize,))]


@compile_kernel
def _add_counts(counts: np.ndarray, position: np.ndarray, weight: np.ndarray, scale: np.ndarray) -> None:
    """Coordinates wrap in 32-bit fixed point. `weight` may hold one value for all rows."""
    (nx, ny, nz), (sx, sy, sz), stride = counts.shape, scale, np.uint64(len(weight) > 1)
    for row in range(np.uint64(len(position))):
        i = locate_coordinate(np.uint32(np.int64(position[row, 0] * sx)), nx)[0]
        j = locate_coordinate(np.uint32(np.int64(position[row, 1] * sy)), ny)[0]
        k = locate_coordinate(np.uint32(np.int64(position[row, 2] * sz)), nz)[0]
        counts[i, j, k] += weight[row * stride]
