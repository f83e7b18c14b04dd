"""The axis of a periodic box's redshift-space distortions.

Clustering is symmetric about the true line of sight on every scale, whatever the bias and the velocities. The test
is of that symmetry, so it needs no model of the distortions.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.fft

from largerecon.catalog.sampling import CoarseMesh

MAX_ANISOTROPY = 4.5  # standard deviations
Vector = tuple[float, ...]


class _Modes(NamedTuple):
    """One of each conjugate pair of a real transform's modes."""

    indices: np.ndarray
    shells: np.ndarray  # the index of each mode's bin of |k|
    shell_sizes: np.ndarray
    directions: np.ndarray
    harmonics: np.ndarray  # the four of ℓ = 2 that are not symmetric about the line of sight
    squared_harmonics: np.ndarray


@lru_cache(maxsize=4)
def _list_modes(shape: tuple[int, ...], boxsize: Vector, line_of_sight: Vector) -> _Modes:
    kx, ky, kz = (np.fft.fftfreq(n, length / n) for n, length in zip(shape, boxsize, strict=True))
    x, y, z = k = np.array(np.meshgrid(kx, ky, abs(kz[: shape[2] // 2 + 1]), indexing="ij")).reshape(3, -1)
    length, nyquist = np.linalg.norm(k, axis=0), np.min(np.divide(shape, boxsize)) / 2
    # Aliasing keeps the symmetry about an axis of the mesh, but not about an oblique direction.
    limit = nyquist * (0.999 if np.count_nonzero(line_of_sight) == 1 else 0.7)
    indices = np.flatnonzero(((z > 0) | (y > 0) | ((y == 0) & (x > 0))) & (length < limit))
    radii = np.rint(length[indices] * np.prod(boxsize) ** (1 / 3))
    _, shells, shell_sizes = np.unique(radii, return_inverse=True, return_counts=True)
    directions = k[:, indices] / length[indices]
    along, first, second = np.linalg.svd([line_of_sight])[2] @ directions
    harmonics = np.array([first**2 - second**2, first * second, first * along, second * along])
    return _Modes(indices, shells, shell_sizes, directions, harmonics, harmonics**2)


def _compute_field(mesh: CoarseMesh) -> np.ndarray:
    """The root of the counts, which keeps the symmetry and stops a few rich clusters from dominating."""
    field = np.sqrt(abs(mesh.counts))
    return field / field.mean() - 1


def _compute_excess_power(field: np.ndarray, modes: _Modes) -> np.ndarray:
    """Each mode's power over the mean of its shell, less 1."""
    amplitudes = scipy.fft.rfftn(field).take(modes.indices)
    power = amplitudes.real**2 + amplitudes.imag**2
    return power / np.maximum(np.bincount(modes.shells, power) / modes.shell_sizes, 1e-30)[modes.shells] - 1


def measure_anisotropy(mesh: CoarseMesh, line_of_sight: Vector) -> float:
    """The significance of the clustering's departure from symmetry about `line_of_sight`."""
    modes, field = _list_modes(mesh.counts.shape, tuple(mesh.boxsize), line_of_sight), _compute_field(mesh)
    if not len(modes.indices) or not field.any():
        return 0.0
    excess, squares = _compute_excess_power(field, modes), np.square(field).ravel()
    # The variance comes from the modes themselves, so it holds for a tiled box, in which most have no power.
    variance = np.einsum("hm,m", modes.squared_harmonics, excess**2) + 1e-30
    # Close pairs of sparse tracers couple the modes.
    products = [np.einsum("i,i", squares[offset:], squares[:-offset]) for offset in (1, field.shape[2], field[0].size)]
    coupling = np.mean(products) * len(squares) / squares.sum() ** 2
    return float(np.max(abs(np.einsum("hm,m", modes.harmonics, excess)) / np.sqrt(variance * max(coupling, 1))))


def estimate_distortion_axis(mesh: CoarseMesh) -> np.ndarray:
    """The unit vector about which the clustering is most nearly symmetric."""
    modes = _list_modes(mesh.counts.shape, tuple(mesh.boxsize), (0.0, 0.0, 1.0))
    excess = _compute_excess_power(_compute_field(mesh), modes)
    eigenvalues, eigenvectors = np.linalg.eigh((excess * modes.directions) @ modes.directions.T)
    return eigenvectors[:, abs(eigenvalues - eigenvalues[1]).argmax()]
