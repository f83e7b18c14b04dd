"""The covariance of multipoles: Gaussian, from the measured spectrum and the window, or from mocks."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import spherical_jn

from largerecon.errors import InputError
from largerecon.stats.multipoles.bins import compute_legendre, list_bin_samples, list_mu_nodes
from largerecon.stats.multipoles.measurement import assign_covariance, get_edges, get_statistic, get_vector

AMPLITUDE_WIDTH, ANISOTROPY_WIDTH = 0.015, 0.06  # h/Mpc, of the kernels that smooth the measured spectrum
MIN_RELATIVE_POWER = 0.1  # of P(k, μ) over the monopole, which the noise of the other multipoles could make negative


def add_covariance(measurement: xr.Dataset, mocks: Sequence[xr.Dataset] | xr.Dataset | None = None) -> xr.Dataset:
    """The measurement with `covariance`, over (ell, k, ell_2, k_2) or the same in s.

    mocks: the same measurement on mocks, as a list or with a further dimension. The result is their sample covariance,
        and has the attribute `nmocks`. By default it is Gaussian, from the measured spectrum and the window.
    """
    get_statistic(measurement)  # which refuses anything else
    measurement = measurement.compute()
    if mocks is not None:
        vectors = _stack_mocks(measurement, mocks)
        return assign_covariance(measurement, np.atleast_2d(np.cov(vectors.T)), len(vectors))
    if "power" in measurement and "inverse_volumes" in measurement.attrs and "window" in measurement:
        return assign_covariance(measurement, _compute_survey_covariance(measurement))
    if "power" in measurement and "boxsize" in measurement.attrs:
        return assign_covariance(measurement, _compute_box_covariance(measurement))
    raise InputError(
        "measurement has no covariance, and lacks the window or the box that a Gaussian one needs: "
        "give covariance= to make_multipoles, or give mocks="
    )


def _stack_mocks(measurement: xr.Dataset, mocks: Any) -> np.ndarray:
    statistic, axis = get_statistic(measurement)
    if isinstance(mocks, xr.Dataset) and statistic in mocks:
        dimension = next((name for name in mocks[statistic].dims if name not in (axis, "ell")), None)
        mocks = [mocks.isel({dimension: index}) for index in range(mocks.sizes[dimension])] if dimension else []
    if len(mocks := list(mocks)) < 2:
        raise InputError("mocks must hold two or more measurements")
    try:
        labels = {name: measurement[name].data for name in ("ell", axis)}
        selected = [mock.sel(labels, method="nearest", tolerance=1e-9) for mock in mocks]
        has_same_bins = all(np.allclose(get_edges(mock), get_edges(measurement)) for mock in selected)
    except (AttributeError, KeyError, ValueError):
        has_same_bins = False
    if not has_same_bins:
        raise InputError(f"mocks must each have the measurement's {statistic}, with its ells and bins")
    for name in {"field", "convention"} & set(measurement.attrs):
        if others := {mock.attrs[name] for mock in mocks if name in mock.attrs} - {measurement.attrs[name]}:
            raise InputError(f"mocks have the {name} {min(others)}, and the measurement has {measurement.attrs[name]}")
    vectors = np.array([get_vector(mock) for mock in selected])
    if not (is_finite := np.isfinite(vectors[:, np.isfinite(get_vector(measurement))]).all(1)).all():
        raise InputError(f"mocks has NaN or infinite values at index {is_finite.argmin()}")
    return vectors


def _smooth_power(measurement: xr.Dataset) -> np.ndarray:
    """The multipoles with the shot noise, as (k, ℓ). Their own noise would bias a fit that they weight."""
    ells, modes = measurement["ell"].data, measurement.modes.data
    if 0 not in ells:
        raise InputError("a Gaussian covariance needs the monopole: add 0 to ells")
    k, total = (
        measurement["k"].data,
        measurement.power.transpose("k", "ell").data + measurement.shot_noise * (ells == 0),
    )
    monopole = total[:, ells.tolist().index(0)]
    if not (is_valid := (modes > 1) & (monopole > 0)).any():
        raise InputError("a Gaussian covariance needs a spectrum that is above zero")

    def smooth(values: np.ndarray, width: float) -> np.ndarray:
        distance2 = ((k[:, None] - k[is_valid]) / width) ** 2
        kernel = np.exp((distance2.min(1, keepdims=True) - distance2) / 2) * modes[is_valid] / k[is_valid] ** 2
        return kernel @ values / kernel.sum(1, keepdims=True)

    total, monopole = total[is_valid], monopole[is_valid, None]
    # The mean logarithm of the power of N modes is 1 / N below the logarithm of its mean.
    amplitude = np.exp(smooth(np.log(monopole) + 1 / modes[is_valid, None], AMPLITUDE_WIDTH))
    return amplitude * smooth(total / monopole, ANISOTROPY_WIDTH)


def _evaluate_power(poles: np.ndarray, ells: np.ndarray, mu: np.ndarray) -> np.ndarray:
    """P(k, μ), from multipoles that broadcast to μ along their leading axes."""
    power = (poles * np.moveaxis(compute_legendre(ells, mu), 0, -1)).sum(-1)
    return np.maximum(power, MIN_RELATIVE_POWER * poles[..., ells.tolist().index(0)])


def _compute_box_covariance(measurement: xr.Dataset) -> np.ndarray:
    """Each mode and its mirror image have a variance of P(k, μ)², and bins are independent."""
    ells, samples, modes = measurement["ell"].data, list_bin_samples(measurement), measurement.modes.data
    power = _evaluate_power(_smooth_power(measurement)[samples.bin_index], ells, samples.mu)
    terms = (2 * ells + 1)[:, None] * compute_legendre(ells, samples.mu) * power * np.sqrt(samples.weight)
    variances = [np.bincount(samples.bin_index, a * b, len(modes)) for a, b in itertools.product(terms, terms)]
    blocks = np.reshape(variances, (len(ells), len(ells), -1)) * 2 / np.maximum(modes, 1)
    return np.einsum("lmi,ij->limj", blocks, np.eye(len(modes)))


def _compute_survey_covariance(measurement: xr.Dataset) -> np.ndarray:
    """That of a box of the effective volume, with the bins mixed by the monopole of the window."""
    ells, poles = measurement["ell"].data, _smooth_power(measurement)
    noise_fraction = np.clip(measurement.shot_noise / poles[:, ells.tolist().index(0)], 0, 1)
    signal_fraction = 1 - noise_fraction
    fractions = signal_fraction**2, 2 * signal_fraction * noise_fraction, noise_fraction**2
    inverse_volume = np.dot(measurement.inverse_volumes, fractions)

    mixing = 2 * _compute_mixing(measurement) * np.sqrt(np.outer(inverse_volume, inverse_volume))
    mu, weights = list_mu_nodes(8)
    terms = (
        (2 * ells + 1)[:, None, None] * compute_legendre(ells, mu)[:, None] * _evaluate_power(poles[:, None], ells, mu)
    )
    return np.einsum("liu,mju,u,ij->limj", terms, terms, weights, mixing, optimize=True)


def _compute_mixing(measurement: xr.Dataset) -> np.ndarray:
    """∫ Q₀(s) j₀(k₁s) j₀(k₂s) dV, with each Bessel function averaged over its bin.

    A mesh samples only its own modes, which adds the survey's periodic images to Q₀. They are taken as a constant
    outside a sphere of the mesh's volume, and over all space the integral of a constant is diagonal.
    """
    edges, window, mesh_volume = get_edges(measurement), measurement.window.sel(ell_window=0), measurement.mesh_volume
    step, mesh_radius = min(4.0, 1 / edges[-1]), (3 * mesh_volume / (4 * np.pi)) ** (1 / 3)
    s = np.arange(step / 2, max(window.s_window.data[-1], mesh_radius), step)
    images = min(1 / (measurement.inverse_volumes[0] * mesh_volume), 1)
    monopole = np.interp(s, window.s_window, window, right=0).clip(0) - images * (s < mesh_radius)
    kernel = 3 * np.diff(edges**2 * spherical_jn(1, np.outer(s, edges))) / np.outer(s, np.diff(edges**3))
    return (kernel.T * 4 * np.pi * s**2 * step * monopole) @ kernel + np.diag(images * 6 * np.pi**2 / np.diff(edges**3))


def compute_precision_factor(nmocks: int, bin_count: int, parameter_count: int) -> float:
    """Of the inverse of a sample covariance: that of Hartlap et al. 2007, over that of Percival et al. 2014."""
    n, d, m = nmocks, bin_count, parameter_count
    if n <= d + 4:
        raise InputError(f"nmocks is {n}, and a fit to {d} bins needs more than {d + 4}: use more mocks or fewer bins")
    a = 2 / ((n - d - 1) * (n - d - 4))
    c = a * (n - d - 2) / 2
    return (n - d - 2) / (n - 1) * (1 + a + c * (m + 1)) / (1 + c * (d - m))
