"""`fit_bao`: its arguments, and their defaults from what a measurement records."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.cosmology import Cosmology
from largerecon.errors import InputError, parse_choice, parse_number
from largerecon.stats.bao.broadband import compute_broadband_basis
from largerecon.stats.bao.likelihood import Likelihood
from largerecon.stats.bao.model import PRIORS, BaoModel, Prior
from largerecon.stats.bao.options import FitOptions
from largerecon.stats.bao.result import build_result
from largerecon.stats.bao.template import Template, choose_linear_theory
from largerecon.stats.multipoles.covariance import add_covariance
from largerecon.stats.multipoles.fields import measure_multipoles
from largerecon.stats.multipoles.measurement import get_edges, get_statistic, get_vector
from largerecon.stats.multipoles.redshifts import Fiducial
from largerecon.stats.multipoles.window_matrix import add_window_matrix
from largerecon.stats.options import ENGINE_KEYWORDS

RANGES = {"k": (0.02, 0.3), "s": (50.0, 150.0)}
CORRECTED_KMAX = 0.5
FIELD_KEYWORDS = ("statistic", "edges", "zrange")
DEFAULT_RD = 100.0  # Mpc/h, where it only spaces the broadband's nodes
MAX_BIAS_RATIO = 2.0  # of the bound on the bias over a run's own, where that is past DESI's bound


def fit_bao(
    measurement: xr.Dataset | xr.DataArray,
    *,
    spectrum: Any = None,
    f: float | None = None,
    convention: str | None = None,
    smoothing_radius: float | None = None,
    ells: ArrayLike | None = None,
    kmin: float | None = None,
    kmax: float | None = None,
    smin: float | None = None,
    smax: float | None = None,
    mocks: Sequence[xr.Dataset] | xr.Dataset | None = None,
    priors: Mapping[str, Sequence[float]] | None = None,
    redshift: float | None = None,
    cosmology: object = None,
    rd: float | None = None,
    **keywords: Any,
) -> xr.Dataset:
    """Fit the BAO scale. The result has `value`, `error` and `covariance` over `parameter`, such as "alpha_iso".

    Its attribute `status` is "measured", or else says why the values are no measurement. Options that are left out
    come from what the measurement records.

    measurement: from `catalog_power`, `measure_multipoles` or `make_multipoles`, or a field of a run.
    spectrum: rows of k in h/Mpc and the linear P(k) at the tracers' redshift, or a text file of them. By default it is
        that of `cosmology` if that is a `Cosmology`, DESI's for DESI's distances, and otherwise Quijote's.
    f: the fiducial growth rate.
    convention: "recsym", "reciso", which needs `smoothing_radius`, or "none" before reconstruction. A
        measurement that records none is taken as RecSym.
    ells: (0, 2) by default. The monopole alone gives only alpha_iso.
    kmin, kmax: 0.02 and 0.3 h/Mpc by default, and up to 0.5 for `delta_lin`.
    smin, smax: for ξ, 50 and 150 Mpc/h by default.
    mocks: measurements that give the covariance, as in `add_covariance`.
    priors: a mean and a standard deviation in Mpc/h for "sigma_par", "sigma_perp" or "sigma_s".
    redshift, cosmology, rd: the effective redshift, the model that gave the distances unless the measurement
        records them, and the sound horizon of `spectrum` in Mpc/h.
        Where all are known, the result has DM_over_rd, DH_over_rd and DV_over_rd.
    statistic, edges, zrange, memory, engine, scratch: as in `measure_multipoles`, for a field.
    """
    is_field = isinstance(measurement, xr.DataArray)
    if unknown := keywords.keys() - {*ENGINE_KEYWORDS, *(FIELD_KEYWORDS if is_field else ())}:
        raise InputError(f"fit_bao has no option {min(unknown)} for {'a field' if is_field else 'multipoles'}")
    if isinstance(measurement, xr.DataArray):
        measurement = measure_multipoles(measurement, cosmology=cosmology, **keywords)
    statistic, axis = get_statistic(measurement)
    limits = {"kmin": kmin, "kmax": kmax, "smin": smin, "smax": smax}
    options = FitOptions.parse(axis, {"spectrum": spectrum, "rd": rd, "priors": priors, "ells": ells} | limits)
    given = {"f": f, "convention": convention, "smoothing_radius": smoothing_radius, "redshift": redshift}
    attrs: dict[str, Any] = measurement.attrs | {name: value for name, value in given.items() if value is not None}
    convention = parse_choice("convention", attrs.get("convention", "recsym"), ("recsym", "reciso", "none"))
    kind = "corrected" if attrs.get("field") == "delta_lin" else "observed" if convention == "none" else "standard"
    if convention == "reciso" and "smoothing_radius" not in attrs:
        raise InputError("convention reciso needs the reconstruction's smoothing_radius")
    radius = parse_number("smoothing_radius", attrs["smoothing_radius"], above=0) if convention == "reciso" else None

    measurement = measurement.compute()
    if mocks is None and "covariance" not in measurement:  # which takes P(k, μ) from every multipole and bin
        measurement = add_covariance(measurement)
    selected = _select_range(measurement, options, CORRECTED_KMAX if kind == "corrected" else RANGES["k"][1])
    selected = add_window_matrix(selected if mocks is None else add_covariance(selected, mocks))
    selected["window_matrix"] = selected.window_matrix.transpose("ell", axis, "ell_theory", "k_theory")

    fiducial = Fiducial.from_attrs(attrs, cosmology)
    table, rd = options.table, options.rd
    if table is None:
        theory = choose_linear_theory(cosmology, fiducial.is_desi)
        table, rd = theory.table * [1, _find_growth(theory.growth_model, attrs) ** 2], theory.rd
    template = Template.from_table(table, *(get_edges(selected)[[0, -1]].clip(0.01) if axis == "k" else RANGES["k"]))
    growth_rate = 0.0 if kind == "corrected" else _find_growth_rate(attrs)
    model = BaoModel(template, selected.k_theory.data, selected.ell_theory.data, kind, growth_rate, radius)
    free = _choose_priors(kind, options.priors, selected.sizes["ell"] > 1, growth_rate, attrs.get("bias", 0.0))
    basis = compute_broadband_basis(selected, rd or DEFAULT_RD)
    if selected[statistic].size <= (parameter_count := len(free) + len(basis)):
        raise InputError(
            f"the range from {axis}min to {axis}max has {selected[statistic].size} values, which is too few for "
            f"{parameter_count} parameters: widen it, or measure narrower bins, which may need a smaller cellsize"
        )
    likelihood = Likelihood.create(selected, model, free, basis)
    result = build_result(selected, likelihood, _compute_fiducial_distances(fiducial, attrs.get("redshift"), rd))
    recorded: dict = {name: attrs[name] for name in ("field", "model", "redshift", "allow_mismatch") if name in attrs}
    recorded |= {"f": growth_rate, "convention": convention, "statistic": statistic} | ({"rd": rd} if rd else {})
    return result.assign_attrs(recorded)


def _select_range(measurement: xr.Dataset, options: FitOptions, default_kmax: float) -> xr.Dataset:
    """The multipoles and the bins of the fit. A bin belongs to the range that holds its centre."""
    axis, available = get_statistic(measurement)[1], measurement["ell"].data.tolist()
    orders = options.ells or ([0, 2] if 2 in available else [0])
    if any(available.count(ell) != 1 for ell in orders):
        raise InputError(f"ells must be among the measurement's, each once: it has {available}, and the fit {orders}")
    low, high = RANGES[axis]
    high = min(default_kmax, measurement.attrs.get("nyquist", np.inf)) if axis == "k" else high
    low, high = low if options.low is None else options.low, high if options.high is None else options.high
    centers = measurement[axis].data
    selected = measurement.sel(ell=orders).isel({axis: (centers > low) & (centers < high)})
    if not selected.sizes[axis]:
        raise InputError(f"the range from {axis}min={low:g} to {axis}max={high:g} has no bin of the measurement")
    if not np.isfinite(get_vector(selected)).all():
        raise InputError(f"the range from {axis}min={low:g} to {axis}max={high:g} has empty bins: use wider edges")
    return selected


def _find_growth(cosmology: Cosmology, attrs: Mapping[str, Any]) -> float:
    """D at the redshift, or else where the growth rate is f. The bias absorbs an error in it."""
    if "redshift" in attrs:
        return cosmology.growth(parse_number("redshift", attrs["redshift"], above=-1))
    redshifts = np.linspace(0, 3, 13)
    rates = [cosmology.growth_rate(z) for z in redshifts]
    return cosmology.growth(np.interp(parse_number("f", attrs["f"]), rates, redshifts) if attrs.get("f") else 0.5)


def _find_growth_rate(attrs: Mapping[str, Any]) -> float:
    if "f" in attrs:
        return parse_number("f", attrs["f"], minimum=0)
    if "redshift" not in attrs:
        raise InputError("the measurement records neither f nor a redshift: give the growth rate as f= (--f)")
    return Cosmology().growth_rate(parse_number("redshift", attrs["redshift"], above=-1))


def _choose_priors(
    kind: str, given: Mapping[str, Prior], is_anisotropic: bool, f: float, bias: float
) -> dict[str, Prior]:
    """Those of the free parameters. The corrected field has no sigma_s."""
    priors = {name: given.get(name, prior) for name, prior in PRIORS[kind].items()}
    priors["bias"] = priors["bias"]._replace(high=max(priors["bias"].high, MAX_BIAS_RATIO * bias))
    fixed = ([] if is_anisotropic else ["alpha_ap", "dbeta"]) + ([] if f else ["dbeta"])
    return {name: prior for name, prior in priors.items() if name not in fixed}


def _compute_fiducial_distances(fiducial: Fiducial, redshift: float | None, rd: float | None) -> dict[str, float]:
    if fiducial.distances is None or not redshift or not rd:
        return {}
    transverse, radial = fiducial.compute_distances(redshift)
    isotropic = (redshift * transverse**2 * radial) ** (1 / 3)
    return {"DM_over_rd": transverse / rd, "DH_over_rd": radial / rd, "DV_over_rd": isotropic / rd}
