"""Wavevectors of a real transform, in h/Mpc."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from largerecon.grid import Grid


def list_mode_numbers(grid: Grid, kmax: float = math.inf) -> tuple[np.ndarray, ...]:
    """For each axis, the signed mode numbers in transform order, of those with |k| ≤ kmax."""
    nx, ny, nz = grid.shape
    x, y = ((np.arange(n) + n // 2) % n - n // 2 for n in (nx, ny))
    z = np.arange(nz // 2 + 1)
    limit = kmax * np.array(grid.boxsize) / (2 * np.pi)
    return x[abs(x) <= limit[0]], y[abs(y) <= limit[1]], z[z <= limit[2]]


def _broadcast_axes(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, ...]:
    """`np.ix_`, whose checks cost as much as a batch of transforms."""
    return x[:, None, None], y[None, :, None], z[None, None, :]


class Modes:
    """A box of Fourier modes, given by its mode numbers on each axis. Arrays broadcast to its shape."""

    def __init__(self, grid: Grid, numbers: tuple[np.ndarray, ...]) -> None:
        self.grid, self.numbers = grid, numbers
        k = [self.get_wavenumbers(axis).astype(np.float32) for axis in range(3)]
        self.k = _broadcast_axes(*k)
        # For odd derivatives: zero on the Nyquist plane, where the sign of k is undefined.
        self.odd = _broadcast_axes(*(k[a] * (2 * abs(numbers[a]) != grid.shape[a]) for a in range(3)))

    @classmethod
    def from_grid(cls, grid: Grid, kmax: float = math.inf) -> Self:
        """All of a mesh's modes from `list_mode_numbers`."""
        return cls(grid, list_mode_numbers(grid, kmax))

    def get_wavenumbers(self, axis: int) -> np.ndarray:
        """The components of k along one axis, in float64."""
        return self.numbers[axis] * (2 * np.pi / self.grid.boxsize[axis])

    def compute_derivative(self, axis: int, order: int) -> np.ndarray:
        """(ik)ⁿ along one axis."""
        return (self.odd if order % 2 else self.k)[axis].ravel() ** order * np.complex64(1j**order)

    def select_rows(self, span: slice) -> Self:
        """Those of a span along y."""
        part = copy.copy(self)
        vars(part).pop("inverse_k2", None)
        part.numbers = self.numbers[0], self.numbers[1][span], self.numbers[2]
        part.k, part.odd = ((x, y[:, span], z) for x, y, z in (self.k, self.odd))
        return part

    @property
    def signed_k(self) -> tuple[np.ndarray, ...]:
        """`k`, with the Nyquist wavenumber negative along z too, as pypower has it."""
        kx, ky, kz = self.k
        return kx, ky, np.where(2 * self.numbers[2] == self.grid.shape[2], -kz, kz)

    @property
    def copies(self) -> np.ndarray:
        """Along z, how many modes of the full complex grid each stands for: itself, and perhaps its mirror image."""
        z = self.numbers[2]
        return np.where((z == 0) | (2 * z == self.grid.shape[2]), 1.0, 2.0)

    @property
    def k2(self) -> np.ndarray:
        kx, ky, kz = self.k
        return kx**2 + (ky**2 + kz**2)  # NumPy is faster along one long axis than two short

    @cached_property
    def inverse_k2(self) -> np.ndarray:
        """1 / k², and zero for the mean. Several factors share it, so none may change it."""
        k2 = self.k2
        k2[_broadcast_axes(*((m == 0).nonzero()[0] for m in self.numbers))] = np.inf
        return np.reciprocal(k2, out=k2)

    def compute_product(self, i: int, j: int) -> np.ndarray:
        """kᵢkⱼ, as the second derivative of a real field needs it."""
        return self.k[i] ** 2 if i == j else self.odd[i] * self.odd[j]

    def compute_parallel_k2(self, los: Sequence[float]) -> np.ndarray:
        """The square of k's component along a unit vector."""
        axes = [axis for axis in range(3) if los[axis]]
        return np.asarray(sum(los[i] * los[j] * self.compute_product(i, j) for i in axes for j in axes))

    def compute_mu2(self, los: Sequence[float]) -> np.ndarray:
        """The squared cosine to a unit vector."""
        return self.compute_parallel_k2(los) * self.inverse_k2

    def compute_gaussian(self, radius: float, scale: float = 1.0) -> np.ndarray:
        """`scale` × exp(−k²R²/2). Each axis is floored at 1e-9, which keeps slow denormals out of the transforms."""
        x, y, z = (np.maximum(np.exp(-0.5 * (k * radius) ** 2), np.float32(1e-9)) for k in self.k)
        return x * (np.float32(scale) * y * z)


Factor = Callable[[Modes], np.ndarray]
Derivatives = tuple[tuple[int, ...], ...]  # each is an order along x, y and z
VALUE: Derivatives = ((0, 0, 0),)
GRADIENT: Derivatives = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
