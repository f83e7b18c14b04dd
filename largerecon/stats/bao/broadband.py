"""The linear terms that absorb the smooth shape of a measurement, as DESI defines them."""

import numpy as np
import xarray as xr

from largerecon.stats.multipoles.measurement import get_edges, get_statistic

MIN_OVERLAP = 0.2  # node spacings: a spline that barely reaches the range would leak in and absorb the wiggles


def _compute_spline(x: np.ndarray) -> np.ndarray:
    """The cubic B-spline centred on zero."""
    return ((2 - abs(x)).clip(0) ** 3 - 4 * (1 - abs(x)).clip(0) ** 3) / 6


def compute_broadband_basis(measurement: xr.Dataset, rd: float) -> np.ndarray:
    """A row for each term, over the measurement's vector. Nodes 2π / `rd` apart cannot follow the wiggles."""
    edges, ells, spacing = get_edges(measurement), measurement["ell"].data.tolist(), 2 * np.pi / rd

    def observe_splines(ell: int, nodes: np.ndarray) -> np.ndarray:
        splines = _compute_spline(measurement.k_theory.data / spacing - nodes[:, None])
        return splines @ measurement.window_matrix.sel(ell_theory=ell).data.reshape(-1, splines.shape[1]).T

    if get_statistic(measurement)[0] == "power":
        reach = 2 - MIN_OVERLAP
        nodes = np.arange(np.ceil(edges[0] / spacing - reach), edges[-1] / spacing + reach)
        return np.concatenate([observe_splines(ell, nodes) for ell in ells])
    polynomials = np.kron(np.eye(len(ells)), measurement["s"].data ** np.array([[0], [2]]))
    return np.concatenate([polynomials, *(observe_splines(ell, np.arange(2)) for ell in ells if ell)])
