"""The Fisher error on the BAO scale (Parker, Bayer and Seljak 2025, Eq. 4.4)."""

from typing import Any

import numpy as np
import xarray as xr

from largerecon.cosmology import interpolate_power, load_fiducial_table
from largerecon.errors import InputError, parse_number

# Seo and Eisenstein 2007.
AMPLITUDE = 0.4529
SILK_SCALE = 7.76  # Mpc/h


def bao_information(
    score: xr.Dataset,
    volume: float = 1e9,
    *,
    kmax: float = 0.5,
    damping: float = 0.0,
    linear: np.ndarray | None = None,
) -> xr.DataArray:
    """The Fisher information on ln s₀ below each k up to `kmax`, in `volume` (Mpc/h)³.

    score: from `compare`. With bins of μ, r⁴ is averaged over them. Further dimensions stay.
    damping: Σ of an extra factor exp(−k²Σ²). The paper gives standard reconstruction 5.6, although r(k) already
        holds that damping; 0 compares like for like.
    linear: rows of k and the linear P(k), whose shape sets the weight of each k; the fiducial one by default.
    """
    if not isinstance(score, xr.Dataset) or "r" not in score:
        raise InputError("expected the Dataset that compare returns")
    dimension = next((name for name in score.r.dims if name not in ("k", "mu")), None)
    if dimension is not None:
        parts = (score.isel({dimension: index}) for index in range(score.sizes[dimension]))
        results = [bao_information(part, volume, kmax=kmax, damping=damping, linear=linear) for part in parts]
        return xr.concat(results, score[dimension], join="outer")
    volume, kmax = parse_number("volume", volume, above=0), parse_number("kmax", kmax, above=0)
    r4 = score.r.clip(min=0) ** 4
    r4 = (r4.mean("mu") if "mu" in r4.dims else r4).dropna("k")
    if not r4.size:
        raise InputError("the score has no bin with a correlation")
    # Modes past the last bin were not measured, and count for nothing.
    k_limit = min(kmax, float(r4.k_high[-1] if "k_high" in r4.coords else r4.k[-1]))
    edges = np.linspace(0, k_limit, 1001)
    k, table = (edges[:-1] + edges[1:]) / 2, load_fiducial_table() if linear is None else np.asarray(linear, float)
    power_ratio = interpolate_power(table, 0.2) / interpolate_power(table, k)
    envelope = np.exp(-2 * (k * SILK_SCALE) ** 1.4 - (k * parse_number("damping", damping, minimum=0)) ** 2)
    integrand = volume * AMPLITUDE**2 * envelope * np.interp(k, r4.k, r4**0.25) ** 4 * (k * power_ratio) ** 2
    coords = {"k": ("k", edges[1:], {"long_name": "largest k", "units": "h/Mpc"})}
    return xr.DataArray(np.cumsum(integrand * np.diff(edges)), coords, attrs={"long_name": "Fisher information"})


def bao_error(
    score: xr.Dataset, volume: float = 1e9, *, kmax: float = 0.5, damping: float = 0.0, linear: np.ndarray | None = None
) -> Any:
    """The fractional error σ(s₀) / s₀, so that 0.007 is 0.7%. The keywords are `bao_information`'s.

    It is a float, or a DataArray for a score with a further dimension such as `mock`.
    """
    information = bao_information(score, volume, kmax=kmax, damping=damping, linear=linear).max("k")
    with np.errstate(divide="ignore"):
        error = (information**-0.5).drop_attrs()
    return error if error.ndim else float(error)
