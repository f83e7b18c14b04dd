"""Sums of products of two spectra, in bins of k and |μ|."""

import numpy as np

from largerecon.backends.base import ModeBins
from largerecon.backends.points import compile_kernel
from largerecon.modes import Modes

CROSS_INDEX = 4  # of the cross product among a bin's sums, after those of 1, k, |a|² and |b|²


def bin_modes(bins: ModeBins, modes: Modes, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(bins.edges) - 1, bins.mu_count, CROSS_INDEX + 1 + bins.moment_count))
    wavenumbers = tuple(modes.get_wavenumbers(axis) for axis in range(3))
    factors = tuple(table.take(numbers, 1) for table, numbers in zip(bins.factors, modes.numbers, strict=True))
    spectra = np.ascontiguousarray(first), np.ascontiguousarray(second)
    line_of_sight = np.array(bins.line_of_sight)
    _add_modes(sums, bins.edges, wavenumbers, factors, bins.shot_noise, modes.copies, line_of_sight, *spectra)
    return sums


@compile_kernel
def _add_modes(
    sums: np.ndarray,
    edges: np.ndarray,
    wavenumbers: tuple,
    factors: tuple,
    shot_noise: float,
    copies: np.ndarray,
    line_of_sight: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> None:
    (kx, ky, kz), (x, y, z), (k_count, mu_count, sum_count) = wavenumbers, factors, sums.shape
    for i in range(len(kx)):
        for j in range(len(ky)):
            transverse2, parallel = kx[i] ** 2 + ky[j] ** 2, kx[i] * line_of_sight[0] + ky[j] * line_of_sight[1]
            first_xy, second_xy, noise_xy = x[0, i] * y[0, j], x[1, i] * y[1, j], shot_noise * x[2, i] * y[2, j]
            k_bin = np.searchsorted(edges, np.sqrt(transverse2), side="right") - 1
            for m in range(len(kz)):  # k rises along this row, so its bin only moves up
                k = np.sqrt(transverse2 + kz[m] ** 2)
                while k_bin < k_count and k >= edges[k_bin + 1]:
                    k_bin += 1
                if k_bin == k_count:
                    break
                if k_bin < 0 or k == 0:
                    continue
                mu = abs(parallel + kz[m] * line_of_sight[2]) / k
                mu_bin, weight = min(int(mu * mu_count), mu_count - 1), copies[m]
                a, b = np.complex128(first[i, j, m]), np.complex128(second[i, j, m])
                u, v = first_xy * z[0, m], second_xy * z[1, m]
                cross = weight * u * v * (a.real * b.real + a.imag * b.imag - noise_xy * z[2, m])
                sums[k_bin, mu_bin, 0] += weight
                sums[k_bin, mu_bin, 1] += weight * k
                sums[k_bin, mu_bin, 2] += weight * u * u * (a.real**2 + a.imag**2)
                sums[k_bin, mu_bin, 3] += weight * v * v * (b.real**2 + b.imag**2)
                for moment in range(CROSS_INDEX, sum_count):
                    sums[k_bin, mu_bin, moment] += cross
                    cross *= mu * mu
