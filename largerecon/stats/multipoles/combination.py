"""One measurement from those of separate regions, such as the two Galactic caps."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from largerecon.errors import InputError
from largerecon.stats.multipoles.covariance import add_covariance
from largerecon.stats.multipoles.measurement import (
    assign_covariance,
    assign_window,
    get_covariance,
    get_edges,
    get_statistic,
    get_vector,
)
from largerecon.stats.multipoles.window_matrix import add_window_matrix


def combine_multipoles(measurements: Sequence[xr.Dataset]) -> xr.Dataset:
    """The mean of independent measurements with the same bins, weighted by their attribute `norm`.

    The window, shot noise and redshift are means too. The result has the window matrix and the covariance of that mean.
    """
    parts = [] if isinstance(measurements, xr.Dataset) else list(measurements)
    if not parts or not all(get_statistic(part) and "norm" in part.attrs for part in parts):
        raise InputError("measurements must be a list of results of catalog_power or measure_multipoles")
    if len({(get_statistic(part), tuple(get_edges(part).round(9)), tuple(part["ell"].data)) for part in parts}) > 1:
        raise InputError("measurements must have the same ells and edges")
    for name in ("field", "convention"):
        if len(values := {str(part.attrs.get(name)) for part in parts}) > 1:
            raise InputError(f"measurements must have one {name}, not {' and '.join(sorted(values))}")
    if len({"boxsize" in part.attrs for part in parts}) > 1:
        raise InputError("measurements must all be of surveys, or all of periodic boxes")
    if len({get_vector(part).tobytes() for part in parts}) < len(parts):
        raise InputError("measurements has the same one twice, which would understate the errors")
    norms, (statistic, axis) = np.array([part.norm for part in parts]), get_statistic(parts[0])
    weights = norms / norms.sum()
    parts = list(map(add_window_matrix, parts))
    result = parts[0][[statistic, "window_matrix"]]
    for name in (statistic, "window_matrix"):
        aligned = xr.align(*(part[name] for part in parts), join="outer", fill_value=0, exclude=[axis])
        mean = np.tensordot(weights, [item.transpose(*aligned[0].dims).data for item in aligned], 1)
        result = (
            result.drop_vars(name).reindex_like(aligned[0].drop_vars(axis)).assign({name: aligned[0].copy(data=mean)})
        )
    if all("modes" in part for part in parts):
        result["modes"] = (axis, np.sum([part.modes.data for part in parts], 0))
        result["k_mean"] = (axis, weights @ [part.k_mean.data for part in parts])
    if all("window" in part for part in parts):
        s = max((part.s_window.data for part in parts), key=np.max)
        poles = [[np.interp(s, part.s_window, pole, right=0) for pole in part.window] for part in parts]
        result = assign_window(result, s, parts[0].ell_window.data, np.tensordot(weights, poles, 1))
    result.attrs = xr.merge([xr.Dataset(attrs=part.attrs) for part in parts], combine_attrs="drop_conflicts").attrs
    for name in ("boxsize", "inverse_volumes"):  # from which a covariance would be that of one region
        result.attrs.pop(name, None)
    for name in ("shot_noise", "redshift"):
        if all(name in part.attrs for part in parts):
            result.attrs[name] = float(weights @ [part.attrs[name] for part in parts])
    if statistic == "power" and not all({"covariance", "window"} & set(p) or "boxsize" in p.attrs for p in parts):
        return result.assign_attrs(norm=float(norms.sum()))
    covariances = [get_covariance(part if "covariance" in part else add_covariance(part)) for part in parts]
    nmocks = min((part.attrs["nmocks"] for part in parts if "nmocks" in part.attrs), default=None)
    return assign_covariance(result, np.tensordot(weights**2, covariances, 1), nmocks).assign_attrs(norm=norms.sum())
