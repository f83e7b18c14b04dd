"""The Dataset that holds measured multipoles, and `make_multipoles`, which builds one from arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.errors import InputError, parse_integer, parse_number
from largerecon.stats.binning import parse_ells

STATISTICS = {"power": "k", "xi": "s"}  # and the dimension of each one's bins
_LABELS = {
    "power": {"long_name": "Pℓ(k)", "units": "(Mpc/h)^3"},
    "xi": {"long_name": "ξℓ(s)", "units": "1"},
    "k": {"long_name": "k", "units": "h/Mpc"},
    "s": {"long_name": "s", "units": "Mpc/h"},
}


def build_measurement(statistic: str, values: np.ndarray, edges: np.ndarray, ells: Sequence[int]) -> xr.Dataset:
    """`values` is (bin, ℓ)."""
    axis = STATISTICS[statistic]
    coords = {
        axis: (axis, ((edges[:-1] + edges[1:]) / 2).round(12), _LABELS[axis]),
        f"{axis}_low": (axis, edges[:-1]),
        f"{axis}_high": (axis, edges[1:]),
        "ell": ("ell", list(ells), {"long_name": "multipole"}),
    }
    return xr.Dataset({statistic: ((axis, "ell"), values, _LABELS[statistic])}, coords)


def get_statistic(measurement: Any) -> tuple[str, str]:
    """The name of its values, and that of their bins."""
    for statistic, axis in STATISTICS.items():
        if isinstance(measurement, xr.Dataset) and {statistic, f"{axis}_low", "ell"} <= set(measurement.variables):
            if set(measurement[statistic].dims) != {axis, "ell"}:
                raise InputError(
                    f"measurement has the dimensions {measurement[statistic].dims}, and it needs {axis} and ell alone"
                )
            return statistic, axis
    raise InputError("measurement must be the result of catalog_power, measure_multipoles or make_multipoles")


def get_edges(measurement: xr.Dataset) -> np.ndarray:
    axis = get_statistic(measurement)[1]
    low, high = measurement[f"{axis}_low"].data, measurement[f"{axis}_high"].data
    if not len(low) or not np.allclose(low[1:], high[:-1]):
        raise InputError(f"measurement needs adjacent bins of {axis}")
    return np.append(low, high[-1])


def get_vector(measurement: xr.Dataset) -> np.ndarray:
    """All bins of the first multipole, then all of the next. Matrices have the same order."""
    statistic, axis = get_statistic(measurement)
    return measurement[statistic].transpose("ell", axis).to_numpy().ravel()


def get_covariance(measurement: xr.Dataset) -> np.ndarray:
    """Of the bins that the measurement still has, after any selection."""
    axis = get_statistic(measurement)[1]
    selected = measurement.covariance.sel({"ell_2": measurement["ell"].data, f"{axis}_2": measurement[axis].data})
    return selected.transpose("ell", axis, "ell_2", f"{axis}_2").data.reshape(len(get_vector(measurement)), -1)


def assign_covariance(measurement: xr.Dataset, matrix: np.ndarray, nmocks: int | None = None) -> xr.Dataset:
    axis = get_statistic(measurement)[1]
    coords = {"ell_2": measurement["ell"].data, f"{axis}_2": measurement[axis].data}
    values = matrix.reshape([len(labels) for labels in coords.values()] * 2)
    result = measurement.drop_dims(list(coords), errors="ignore").assign_coords(coords)
    result.attrs = {key: value for key, value in result.attrs.items() if key != "nmocks"}
    return result.assign(covariance=(("ell", axis, *coords), values)).assign_attrs({"nmocks": nmocks} if nmocks else {})


def assign_window(measurement: xr.Dataset, s: np.ndarray, ells: Sequence[int], poles: np.ndarray) -> xr.Dataset:
    """`poles` is Q_L(s), as (L, s)."""
    coords = {"ell_window": list(ells), "s_window": s}
    return measurement.assign_coords(coords).assign(window=(tuple(coords), poles, {"long_name": "Q_L(s)"}))


def assign_window_matrix(measurement: xr.Dataset, k: np.ndarray, ells: Sequence[int], matrix: np.ndarray) -> xr.Dataset:
    """`matrix` takes the theory's multipoles `ells` at `k` to the measurement's vector."""
    axis, coords = get_statistic(measurement)[1], {"ell_theory": list(ells), "k_theory": k}
    values = matrix.reshape(measurement.sizes["ell"], measurement.sizes[axis], len(ells), len(k))
    result = measurement.drop_dims(list(coords), errors="ignore").assign_coords(coords)
    return result.assign(window_matrix=(("ell", axis, *coords), values))


def parse_array(name: str, values: Any, shape: Sequence[int | None], description: str) -> np.ndarray:
    """Finite floats. None in `shape` allows any size."""
    try:
        array = np.array(np.real(values), float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers, {description}") from None
    if array.ndim != len(shape) or any(n not in (None, size) for n, size in zip(shape, array.shape, strict=True)):
        raise InputError(f"{name} must be {description}, not of shape {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} has NaN or infinite values: leave those bins out")
    return array


def parse_rising(name: str, values: Any) -> np.ndarray:
    array = parse_array(name, values, [None], "one-dimensional")
    if len(array) < 2 or array[0] < 0 or (np.diff(array) <= 0).any():
        raise InputError(f"{name} must be two or more values that rise from zero or above")
    return array


def parse_covariance(covariance: Any, size: int) -> np.ndarray:
    matrix = parse_array("covariance", covariance, [size, size], f"{size} × {size}, over every multipole's bins")
    if (np.diag(matrix) <= 0).any():
        raise InputError("covariance is not positive definite: its diagonal has values of zero or less")
    correlation = matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
    if abs(correlation - correlation.T).max() > 1e-3:
        raise InputError("covariance must be symmetric")
    # One from fewer mocks than bins is singular, and can still serve a narrower range.
    if np.linalg.eigvalsh(correlation)[0] < -1e-6:
        raise InputError("covariance is not positive definite")
    return (matrix + matrix.T) / 2


def make_multipoles(
    *,
    power: ArrayLike | None = None,
    xi: ArrayLike | None = None,
    edges: ArrayLike,
    ells: ArrayLike = (0, 2),
    covariance: ArrayLike | None = None,
    nmocks: int | None = None,
    window: ArrayLike | None = None,
    window_s: ArrayLike | None = None,
    redshift: float | None = None,
) -> xr.Dataset:
    """A measurement that was made elsewhere, for `fit_bao`.

    power, xi: one of them, as (ℓ, bin) or flattened. `power` is in (Mpc/h)³, with the shot noise subtracted.
    edges: of the bins, in h/Mpc or Mpc/h.
    covariance: over the bins of the first multipole, then those of the next, with no correction applied.
    nmocks: the number of mocks that the covariance is from, for Hartlap's and Percival's factors.
    window, window_s: for `power`, the window's Q_L(s) for L = 0, 2, 4, ..., as (L, s), and those s in Mpc/h.
    redshift: the effective one, from which a fit takes its default growth rate and distances.
    """
    if (power is None) == (xi is None):
        raise InputError("give one of power and xi")
    (statistic, values), orders = ("xi", xi) if power is None else ("power", power), parse_ells(ells)
    if len(set(orders)) < len(orders):
        raise InputError(f"ells must list each multipole once, not {orders}")
    bin_edges = parse_rising("edges", edges)
    shape = len(orders), len(bin_edges) - 1
    description = f"{shape[0]} × {shape[1]}, for these ells and edges"
    cells = np.array(values, object)
    is_flat = cells.shape == (shape[0] * shape[1],)
    array = parse_array(statistic, (cells.reshape(shape) if is_flat else cells).tolist(), shape, description)
    measurement = build_measurement(statistic, array.T, bin_edges, orders)
    if covariance is not None:
        count = None if nmocks is None else parse_integer("nmocks", nmocks, minimum=2)
        measurement = assign_covariance(measurement, parse_covariance(covariance, array.size), count)
    elif nmocks is not None:
        raise InputError("nmocks describes a covariance: give that too")
    if window is not None or window_s is not None:
        if statistic == "xi":
            raise InputError("window is for power: an estimator of xi divides by it")
        s = parse_rising("window_s", window_s)
        poles = parse_array("window", window, [None, len(s)], f"rows of {len(s)} values, one for each window_s")
        measurement = assign_window(measurement, s, range(0, 2 * len(poles), 2), poles)
    return measurement.assign_attrs({} if redshift is None else {"redshift": parse_number("redshift", redshift)})
