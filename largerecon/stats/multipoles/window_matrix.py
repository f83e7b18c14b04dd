"""The matrix that takes a theory's Pℓ(k) to the expected measurement."""

import itertools

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.errors import InputError
from largerecon.stats.bessel import average_bessel, compute_bessel, compute_taper
from largerecon.stats.multipoles.bins import compute_legendre, list_bin_samples, list_mu_nodes
from largerecon.stats.multipoles.measurement import assign_window_matrix, get_edges, get_statistic, parse_rising

THEORY_ELLS = np.array([0, 2, 4])
THEORY_STEP, THEORY_MARGIN = 0.002, 0.3  # h/Mpc: the spacing of the default k, and how far they pass the last bin
MAX_THEORY_STEP, MIN_XI_KMAX = 0.005, 0.5  # h/Mpc; a longer step would cut off separations that matter
FINE_SEPARATION = 40.0  # Mpc/h
XI_KMAX = 2.5  # h/Mpc, where the taper exp(−k²) of the transform to ξ has fallen to 0.002


def add_window_matrix(measurement: xr.Dataset, k: ArrayLike | None = None) -> xr.Dataset:
    """The measurement with `window_matrix`, which takes a theory's P₀, P₂ and P₄ at `k_theory` to its bins.

    It applies a survey's `window` if there is one, averages over each bin, and for ξ transforms to separations.
    A matrix that the measurement has already is kept.

    k: the theory's wavenumbers in h/Mpc. By default they are 0.002 apart, and go 0.3 past the last bin.
    """
    edges, is_power = get_edges(measurement), get_statistic(measurement)[0] == "power"
    measurement = measurement.compute()
    is_derivable = is_power and ("window" in measurement or "boxsize" in measurement.attrs)
    if "window_matrix" in measurement and k is None:
        return measurement
    if "window_matrix" in measurement and not is_derivable:
        raise InputError(
            "k cannot replace this measurement's own k_theory, since it lacks the window behind its matrix"
        )
    if is_power and not is_derivable and "mesh_volume" in measurement.attrs:
        raise InputError("this survey's measurement has no window: measure it again without window=False")
    if k is None:
        k = np.arange(THEORY_STEP / 2, edges[-1] + THEORY_MARGIN if is_power else XI_KMAX, THEORY_STEP)
    k = parse_rising("k", k)
    if max(k[0], np.diff(k).max()) > MAX_THEORY_STEP or k[-1] < (edges[-1] if is_power else MIN_XI_KMAX):
        raise InputError(f"k must cover the measurement from zero, in steps of at most {MAX_THEORY_STEP:g} h/Mpc")
    if not is_power:
        matrix = _transform_to_shells(measurement["ell"].data, edges, k)
    elif "window" in measurement:
        matrix = _convolve_with_window(measurement, edges, k)
    else:
        matrix = _average_over_bins(measurement, k)
    return assign_window_matrix(measurement, k, THEORY_ELLS.tolist(), matrix)


def _compute_measure(k: np.ndarray) -> np.ndarray:
    return k**2 * np.gradient(k) / (2 * np.pi**2)


def _transform_to_shells(ells: np.ndarray, edges: np.ndarray, k: np.ndarray) -> np.ndarray:
    kernels = average_bessel(ells.tolist(), edges, k) * _compute_measure(k) * np.exp(-(k**2))
    return np.einsum("lsk,lm->lsmk", kernels, np.equal.outer(ells, THEORY_ELLS))


def _convolve_with_window(measurement: xr.Dataset, edges: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Transform to ξ(s, μ), multiply by the window Q(s, μ), and transform back (Wilson et al. 2017)."""
    ells, window = measurement["ell"].data, measurement.window
    # The theory's sampling resolves separations up to π / Δk, where a smooth spectrum's ξ has vanished.
    step, max_separation = min(4.0, 2 / k[-1]), np.pi / np.diff(k).max()
    # Steps are finer at small separations, where ξ peaks and a window from pair counts changes fastest.
    u = np.arange(step / 2, min(max_separation, window.s_window.data[-1]) + FINE_SEPARATION, step)
    slope = np.tanh(u / FINE_SEPARATION)
    s, widths = u - 0.9 * FINE_SEPARATION * slope, step * (1 - 0.9 * (1 - slope**2))
    poles = [np.interp(s, window.s_window, pole) for pole in window.data] * compute_taper(s, max_separation)
    mu, weights = list_mu_nodes(12)
    legendres = (compute_legendre(orders, mu) for orders in (ells, THEORY_ELLS, window.ell_window.data))
    mixing = np.einsum("l,lu,mu,nu,u,ns->lms", 2 * ells + 1, *legendres, weights, poles, optimize=True)
    to_xi = compute_bessel(THEORY_ELLS.tolist(), np.outer(s, k)) * _compute_measure(k)
    to_power = average_bessel(ells.tolist(), edges, s) * 4 * np.pi * s**2 * widths
    return ((to_power[:, None] * mixing[:, :, None]) @ to_xi).swapaxes(1, 2)


def _average_over_bins(measurement: xr.Dataset, k: np.ndarray) -> np.ndarray:
    """The theory is linear between its wavenumbers."""
    ells, samples = measurement["ell"].data, list_bin_samples(measurement)
    position = np.interp(samples.k, k, np.arange(len(k)))
    lower = np.minimum(position.astype(int), len(k) - 2)
    flat, fraction = samples.bin_index * len(k) + lower, position - lower
    observed = (2 * ells + 1)[:, None] * compute_legendre(ells, samples.mu) * samples.weight
    size, theory = measurement.sizes["k"] * len(k), compute_legendre(THEORY_ELLS, samples.mu)
    blocks = [
        np.bincount(flat, a * b * (1 - fraction), size) + np.bincount(flat + 1, a * b * fraction, size)
        for a, b in itertools.product(observed, theory)
    ]
    return np.reshape(blocks, (len(ells), len(THEORY_ELLS), -1, len(k))).swapaxes(1, 2)
