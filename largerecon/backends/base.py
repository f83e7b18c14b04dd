"""The seam between the engine and a back end, which computes on the arrays of one block."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from largerecon.grid import Block, Grid, Shape
from largerecon.modes import Modes

Coordinates = Sequence[np.ndarray]  # of a block's nodes along x, y and z, in Mpc/h


class LatticePlanes(NamedTuple):
    """The points at every combination of these fixed-point coordinates, two in each cell along z."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray


@dataclass(frozen=True)
class Shift:
    """The arguments of `rsd.compute_shift`. A `direction` of zeros stands for the direction from the observer."""

    f: float
    direction: tuple[float, ...]
    displacement_scale: float = 1.0

    def bound(self, max_abs_values: Sequence[float]) -> np.ndarray:
        """A bound on each component of the shift, from the largest magnitude of each component of Ψ."""
        if not any(self.direction):
            return self.displacement_scale * np.array(max_abs_values) + self.f * np.linalg.norm(max_abs_values)
        matrix = self.displacement_scale * np.eye(3) + self.f * np.outer(self.direction, self.direction)
        return abs(matrix) @ max_abs_values


class Resampler(NamedTuple):
    """How a point's weight is divided among nodes, after it has moved by `offset` cells along each axis."""

    order: int = 2  # nodes along each axis: 2 for cloud-in-cell, and 3 for triangular-shaped cloud
    offset: float = 0.0


CIC = Resampler()


class PaintTerm(NamedTuple):
    """`scale` × the weight of the points that `iterate_points` gives for a block, each moved back by `shift`."""

    iterate_points: Callable[[Block], Iterator[np.ndarray | LatticePlanes]]
    scale: float
    shift: Shift | None = None
    resampler: Resampler = CIC  # which it must be with a `shift`


class VectorBlock(NamedTuple):
    """The (3, ...) values of a vector field on a block that spans z."""

    values: np.ndarray
    block: Block


class ModeBins(NamedTuple):
    """Bins of k that include their lower edge, by `mu_count` even bins of |μ| about `line_of_sight`."""

    edges: np.ndarray
    mu_count: int
    line_of_sight: tuple[float, ...]
    moment_count: int  # of the further sums of the cross product, each with one more factor of μ²
    factors: tuple[np.ndarray, ...]  # for each axis and mode: the factors of the two fields, and of the shot noise
    shot_noise: float


class PlaneTransforms(Protocol):
    """Unnormalised transforms over y and z, between real planes and planes of modes."""

    def forward(self, source: np.ndarray, out: np.ndarray) -> None: ...

    def forward_radial_terms(self, source: np.ndarray, coordinates: Coordinates, outputs: Sequence[np.ndarray]) -> None:
        """Of the terms of (k·r̂)ⁿ × the source, for n + 1 `outputs`. Output a gets those with kxᵃ, without it."""

    def backward(self, source: np.ndarray, out: np.ndarray, orders: Shape = (0, 0)) -> float:
        """Differentiated `orders` times along y and z. Returns the largest magnitude."""

    def add_radial_derivative(
        self, sources: Sequence[np.ndarray], coordinates: Coordinates, scale: float, out: np.ndarray
    ) -> None:
        """Add `scale` × r̂ᵢr̂ⱼ ∂ᵢ∂ⱼ of a field. `sources` are its derivatives of order 0, 1 and 2 along x."""


class PencilTransforms(Protocol):
    """Unnormalised transforms over x, on a few rows of y."""

    def forward(self, source: np.ndarray) -> np.ndarray: ...

    def backward(self, source: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
        """Of the modes times `weights`, which has one value for each kx."""


class Backend(Protocol):
    """Every method is serial, and safe to call from the engine's threads."""

    def allocate(self, shape: Shape, dtype: DTypeLike) -> np.ndarray: ...

    def split_pointwise(self, shape: Shape) -> list[slice]:
        """The ranges of planes on which to evaluate pointwise arithmetic at a time."""

    def paint_particles(
        self,
        grid: Grid,
        block: Block,
        terms: Sequence[PaintTerm],
        offset: float,
        padding: Shape,
        displacement: VectorBlock | None,
        out: np.ndarray,
    ) -> list[float]:
        """Write `offset` plus the terms, from the points within `padding` of the block.

        Returns each term's weight, and then the sum of the squares of `out`.
        """

    def interpolate_field(
        self, grid: Grid, displacement: VectorBlock, shift: Shift, batches: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        """Write each point's shift to the row of `out` whose index the point holds instead of a weight."""

    def plan_planes(self, modes: Modes) -> PlaneTransforms: ...

    def plan_pencils(self, modes: Modes) -> PencilTransforms: ...

    def bin_modes(self, bins: ModeBins, modes: Modes, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each bin, over the full complex grid: the sums of 1, k, |a|², |b|², a b*, and a b* × μ², μ⁴, ..."""

    def count_paint_bytes(self, block_shape: Shape) -> int: ...

    def count_plane_bytes(self, grid: Grid) -> int: ...

    def count_pencil_bytes(self, spectrum_shape: Shape, input_count: int) -> int: ...
