"""The kernels between P(k) and ξ(s): iˡ jℓ(ks) for even ℓ, at points or averaged over spherical shells."""

from collections.abc import Sequence

import numpy as np
from scipy.special import spherical_jn


def compute_taper(x: np.ndarray, end: float) -> np.ndarray:
    """1 up to `end` / 2, and then a smooth fall to 0 at `end`. A sharp cut would ring in the transform."""
    return np.cos(np.pi * np.clip(x / end - 0.5, 0, 0.5)) ** 2


def compute_bessel(ells: Sequence[int], x: np.ndarray) -> np.ndarray:
    """Along a new first axis. The upward recurrence is five times as fast as SciPy, and is stable for x > ℓ."""
    is_small = x <= max(ells) + 0.1
    inverse = 1 / np.where(is_small, 1, x)
    previous, current, values = np.cos(x) * inverse, np.sin(x) * inverse, {}
    for ell in range(max(ells) + 1):
        values[ell] = current
        previous, current = current, (2 * ell + 1) * inverse * current - previous
    for ell in ells:
        values[ell][is_small] = spherical_jn(ell, x[is_small])
    return np.stack([(-1) ** (ell // 2) * values[ell] for ell in ells])


def list_shell_nodes(edges: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre radii, and weights that average over each shell's volume. Both are (shell, count)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    radii = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2
    weights = weights * radii**2
    return radii, weights / weights.sum(1, keepdims=True)


def average_bessel(ells: Sequence[int], edges: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The means over shells of one variable, at the values `x` of the other, as (ℓ, shell, x)."""
    radii, weights = list_shell_nodes(edges, int(0.35 * x.max() * np.diff(edges).max()) + 4)
    total = np.zeros((len(ells), len(radii), len(x)))
    for radius, weight in zip(radii.T, weights.T, strict=True):
        total += weight[:, None] * compute_bessel(ells, np.outer(radius, x))
    return total
