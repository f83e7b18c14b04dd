"""ξℓ(s) from a finely binned measurement of Pℓ(k), with the covariance and the window matrix that follow."""

import numpy as np
import xarray as xr

from largerecon.grid import Grid
from largerecon.stats.bessel import average_bessel, compute_taper
from largerecon.stats.multipoles.covariance import add_covariance
from largerecon.stats.multipoles.measurement import (
    assign_covariance,
    assign_window,
    assign_window_matrix,
    build_measurement,
    get_covariance,
)
from largerecon.stats.multipoles.window_matrix import THEORY_ELLS, add_window_matrix

XI_BIN_WIDTH = 0.002  # h/Mpc: jℓ(ks) is linear across such a bin to 0.4% at s = 150


def transform_to_shells(spectrum: xr.Dataset, edges: np.ndarray, grid: Grid) -> xr.Dataset:
    """The sum over the mesh's modes, tapered to its Nyquist frequency. A survey's is divided by Q₀(s)."""
    spectrum = add_window_matrix(add_covariance(spectrum))
    ells, modes, k = spectrum["ell"].data.tolist(), spectrum.modes.data, spectrum.k_mean.fillna(spectrum["k"]).data
    kernels = average_bessel(ells, edges, k) * modes * compute_taper(k, spectrum.nyquist) / grid.volume
    if "window" in spectrum:
        monopole = np.interp((edges[:-1] + edges[1:]) / 2, spectrum.s_window, spectrum.window.sel(ell_window=0))
        kernels /= np.where(monopole > 0.01, monopole, np.nan)[:, None]
    result = build_measurement("xi", np.einsum("lsk,kl->sl", kernels, spectrum.power.fillna(0).data), edges, ells)
    transform = np.einsum("lsk,lm->lsmk", kernels, np.eye(len(ells))).reshape(result.xi.size, -1)
    result = assign_covariance(result, transform @ get_covariance(spectrum) @ transform.T)
    matrix = transform @ spectrum.window_matrix.data.reshape(transform.shape[1], -1)
    result = assign_window_matrix(result, spectrum.k_theory.data, THEORY_ELLS.tolist(), matrix)
    if "window" in spectrum:
        result = assign_window(result, spectrum.s_window.data, spectrum.ell_window.data, spectrum.window.data)
    return result.assign_attrs(spectrum.attrs)
