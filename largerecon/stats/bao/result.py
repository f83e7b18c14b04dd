"""The Dataset of a fit, and a table of several."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import xarray as xr

from largerecon.stats.bao.likelihood import Likelihood
from largerecon.stats.bao.model import Values
from largerecon.stats.multipoles.measurement import get_covariance, get_statistic, get_vector

MEASURED, AT_BOUND, NO_PEAK = "measured", "alpha is at a bound", "no peak"
MIN_SIGNIFICANCE = 2.5  # standard deviations: α and the amplitude are free, so noise alone often reaches 2
ALPHAS = ("alpha_iso", "alpha_ap", "alpha_par", "alpha_perp")
DISTANCE_ALPHAS = {"DM_over_rd": "alpha_perp", "DH_over_rd": "alpha_par", "DV_over_rd": "alpha_iso"}


def build_result(measurement: xr.Dataset, likelihood: Likelihood, distances: Mapping[str, float]) -> xr.Dataset:
    """Run the fit. `distances` are the fiducial values of any keys of `DISTANCE_ALPHAS`."""
    point, smooth = likelihood.find_best_fit(), likelihood.remove_wiggles()
    values, covariance = likelihood.to_values(point), likelihood.compute_covariance(point)
    significance = np.sqrt(max(smooth.compute_cost(smooth.minimize(values)) - likelihood.compute_cost(point), 0))
    bounded = {
        name for name, is_bounded in zip(likelihood.priors, likelihood.find_bounded(point), strict=True) if is_bounded
    }
    status = AT_BOUND if bounded & set(ALPHAS) else MEASURED
    if significance < MIN_SIGNIFICANCE or (status == MEASURED and np.isnan(covariance).any()):
        status = NO_PEAK

    alphas = ALPHAS if "alpha_ap" in likelihood.priors else ALPHAS[:1]
    scales = {name: (name, 1.0) for name in alphas}
    scales |= {
        name: (DISTANCE_ALPHAS[name], scale) for name, scale in distances.items() if DISTANCE_ALPHAS[name] in alphas
    }
    scales |= {name: (name, 1.0) for name in Values._fields if name in likelihood.priors}

    def derive(free: np.ndarray) -> np.ndarray:
        return np.array([scale * getattr(likelihood.to_values(free), name) for name, scale in scales.values()])

    jacobian = _differentiate(derive, point)
    covariance = jacobian @ covariance @ jacobian.T
    residuals = likelihood.compute_data_residuals(values)
    variables = {
        "value": ("parameter", derive(point)),
        "error": ("parameter", np.sqrt(np.diag(covariance))),
        "covariance": (("parameter", "parameter_2"), covariance),
    }
    attrs = {
        "status": status,
        "chi2": float(residuals @ residuals),
        "dof": len(residuals) - len(point) - likelihood.broadband_count,
        "significance": float(significance),
    }
    result = xr.Dataset(variables, {"parameter": list(scales), "parameter_2": list(scales)}, attrs)
    return result.assign(_compute_curves(measurement, likelihood, values, residuals))


def _differentiate(function: Callable[[np.ndarray], np.ndarray], point: np.ndarray) -> np.ndarray:
    steps = 1e-6 * np.eye(len(point))
    return np.transpose([function(point + step) - function(point - step) for step in steps]) / 2e-6


def _compute_curves(
    measurement: xr.Dataset, likelihood: Likelihood, values: Values, residuals: np.ndarray
) -> dict[str, xr.DataArray]:
    """What a figure needs. `smooth` is the best fit less its wiggles."""
    (statistic, axis), data = get_statistic(measurement), get_vector(measurement)
    model = data - likelihood.restoration @ residuals
    if statistic == "power":  # the template's wiggles have a smooth offset, which belongs to the broadband
        wiggles = likelihood.restoration @ likelihood.compute_wiggles(values)
    else:
        wiggles = np.tensordot(measurement.window_matrix.data, likelihood.model.compute_wiggle_poles(values)).ravel()
    curves = {
        "observed": data,
        "observed_error": np.sqrt(np.diag(get_covariance(measurement))),
        "best_fit": model,
        "smooth": model - wiggles,
    }
    like = measurement[statistic].transpose("ell", axis)
    return {name: like.copy(data=curve.reshape(like.shape)) for name, curve in curves.items()}


def stack_fits(fits: Mapping[tuple[str, str], xr.Dataset]) -> xr.Dataset:
    """Fits by redshift bin and method as one Dataset, in which the attributes that can differ are variables."""
    options: dict = {"join": "outer", "coords": "minimal", "compat": "no_conflicts", "combine_attrs": "drop_conflicts"}
    parts, parameters = [], next(iter(fits.values())).parameter.data.tolist()
    for (zbin, method), fit in fits.items():
        scalars = {
            name: fit.attrs[name] for name in ("status", "chi2", "dof", "significance", "redshift") if name in fit.attrs
        }
        part = fit.reset_coords(drop=True).assign(scalars)
        part.attrs = {name: value for name, value in fit.attrs.items() if name not in scalars}
        parts.append(part.expand_dims(zbin=[zbin], method=[method]))
    by_bin = [xr.concat(list(group), "method", **options) for _, group in groupby(parts, lambda part: part.zbin.item())]
    return xr.concat(by_bin, "zbin", **options).sel(parameter=parameters, parameter_2=parameters)


def get_scalar(fit: xr.Dataset, name: str) -> Any:
    """An attribute of one fit, which is a variable once it has been stacked."""
    return fit[name].item() if name in fit else fit.attrs.get(name)


def format_fits(fits: xr.Dataset) -> str:
    """A table for each redshift bin of `stack_fits`'s result, with a column for each method."""
    names, tables = [name for name in (*ALPHAS, *DISTANCE_ALPHAS) if name in fits.parameter], []
    for zbin in fits.zbin.data:
        columns = [["" if zbin == "all" else f"z {zbin}", *names, "chi2 / dof", "significance", "z_eff"]]
        columns += [
            [method, *_format_fit(fits.sel({"zbin": zbin, "method": method}), names)] for method in fits.method.data
        ]
        rows = (f"{name:<14}" + "".join(f"{cell:>22}" for cell in row) for name, *row in zip(*columns, strict=False))
        tables.append("\n".join(rows))
    return "\n\n".join(tables)


def _format_fit(fit: xr.Dataset, names: list[str]) -> list[str]:
    """One that is no measurement shows its status in place of its values."""
    selected = fit.sel(parameter=names)
    cells = [
        f"{value:.4f} +- {error:.4f}" for value, error in zip(selected.value.data, selected.error.data, strict=True)
    ]
    if fit.status != MEASURED:
        cells = [fit.status.item(), *["-"] * (len(names) - 1)]
    cells += [f"{fit.chi2.item():.1f} / {fit.dof.item()}", f"{fit.significance.item():.1f} sigma"]
    return [*cells, f"{fit.redshift.item():.3f}"] if "redshift" in fit else cells
