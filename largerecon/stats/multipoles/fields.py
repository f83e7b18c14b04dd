"""`measure_multipoles`: Pℓ(k) or ξℓ(s) of a field of a run, in a box or a survey."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.engine.field import Field, combine_and_sum, combine_fields
from largerecon.engine.stencils import LocalField, Position, evaluate_local_field
from largerecon.engine.store import DiskArray, get_array, open_run
from largerecon.engine.store.datasets import RUN_KEY, is_periodic, to_builtin_attrs
from largerecon.errors import InputError, parse_choice
from largerecon.grid import parse_direction
from largerecon.stats.binning import make_edges, parse_ells
from largerecon.stats.correlation import make_shell_edges
from largerecon.stats.fields import compute_statistic, parse_fields
from largerecon.stats.multipoles.bins import choose_edges
from largerecon.stats.multipoles.estimator import Assignment, Estimate, Estimator
from largerecon.stats.multipoles.measurement import STATISTICS, build_measurement
from largerecon.stats.multipoles.redshifts import Fiducial
from largerecon.stats.multipoles.shells import XI_BIN_WIDTH, transform_to_shells
from largerecon.stats.multipoles.window import CoarseSelection
from largerecon.stats.options import EngineKeywords, parse_engine_keywords

FIELDS = ("delta_g", "delta_rec", "delta_lin")
RECORDED = ("bias", "f", "smoothing_radius", "convention", "density", "model", "redshift", "allow_mismatch")
FKP_MATTER_POWER = 2500.0  # (Mpc/h)³, at the BAO's k: 1e4 for a bias of 2
HALF_SIGNAL_DENSITY = 3e-4  # (h/Mpc)³, at which delta_lin has half of the power at the BAO's k that it can have
SHELL_CELLS = 1.5  # the default width of a shell: the mesh does not resolve narrower ones
MAX_K = 0.5  # h/Mpc, of the default bins


def measure_multipoles(
    field: xr.DataArray,
    statistic: str = "power",
    *,
    edges: ArrayLike | None = None,
    ells: ArrayLike = (0, 2, 4),
    zrange: Sequence[float] | None = None,
    cosmology: object = None,
    **keywords: Unpack[EngineKeywords],
) -> xr.Dataset:
    """The multipoles of a run's `delta_g`, `delta_rec` or `delta_lin`, with a survey's window, for `fit_bao`.

    `delta_rec` is multiplied by the bias, so that its power is that of the shifted catalogues.

    statistic: "power" or "xi".
    edges: of the bins, in h/Mpc or Mpc/h. By default, k goes to 0.5 in steps of 0.005, or of 0.01 on a mesh under
        1 (Gpc/h)³, and s goes to 200 in steps of about 1.5 cells.
    zrange: a survey's redshifts to measure, so that one reconstruction gives several bins.
    cosmology: the one that gave the survey's distances, as in `read_catalog`. A run from sky coordinates records it.
    memory, engine, scratch: as in `power_spectrum`.
    """
    is_power, run = parse_choice("statistic", statistic, STATISTICS) == "power", _find_run(field)
    attrs, name, options = to_builtin_attrs(run.attrs), str(field.name), parse_engine_keywords(edges, keywords)
    fiducial = Fiducial.from_attrs(attrs, cosmology)
    selection = [] if is_periodic(attrs) else [run["footprint"], run["mean_density"]]
    grid, arrays = parse_fields([field, *selection])
    if list(grid.shape) != attrs["nmesh"]:
        raise InputError("field must be the whole mesh, not a slice of it: use zrange to select a part of a survey")
    if zrange is not None and not selection:
        raise InputError("zrange is for a survey, and this run is of a periodic box")
    nyquist, orders = np.pi / grid.cell.max(), parse_ells(ells)
    if is_power:
        k_edges = choose_edges(grid, MAX_K) if edges is None else make_edges(grid, options)
    else:
        shell_edges = make_shell_edges(
            edges, 2 * np.ceil(SHELL_CELLS * grid.cell.max() / 2), None, min(grid.boxsize) / 2
        )
        k_edges = np.arange(0, nyquist, XI_BIN_WIDTH)
    direction = (0.0, 0.0, 0.0) if attrs["los"] == "local" else parse_direction(attrs["los"])
    estimator = Estimator(k_edges, sorted({0, *orders}), direction, Assignment(0 if name == "delta_lin" else 2))
    scale = attrs["bias"] ** 2 if name == "delta_rec" else 1.0
    result_attrs = {key: attrs[key] for key in RECORDED if key in attrs} | {"field": name, "los": attrs["los"]}
    if name == "delta_lin" and (record := attrs.get("delta_lin_allow_mismatch")):
        result_attrs["allow_mismatch"] = "; ".join(filter(None, (attrs.get("allow_mismatch"), record)))
    result_attrs |= fiducial.attrs | ({"convention": "none"} if name == "delta_g" else {})

    if selection:
        weighting = _SurveyWeighting(name == "delta_lin", attrs["bias"], fiducial.to_distance_range(zrange))
        method = partial(_estimate_survey_power, estimator, weighting)
        estimate, coarse, (squares, noise) = compute_statistic(method, grid, arrays, options)
        if not squares > 0:
            raise InputError(f"zrange={zrange} holds no part of the footprint")
        norm = squares * grid.cell.prod()
        shot_noise = noise / squares * (1 + 1 / attrs["randoms_per_tracer"])
    else:
        estimate, norm = compute_statistic(estimator.estimate_power, grid, arrays, options), grid.volume
        shot_noise = scale * field.attrs.get("shot_noise", 0.0)
        result_attrs |= {"boxsize": list(grid.boxsize), "nmesh": list(grid.shape)}
    if not np.isfinite(estimate.power[estimate.modes > 0]).all():
        raise InputError(f"{name} has NaN or infinite values{' inside the footprint' if selection else ''}")
    measurement = build_power(estimator, estimate, scale * grid.cell.prod() ** 2 / norm, shot_noise)
    measurement.attrs |= result_attrs | {"norm": float(norm), "nyquist": nyquist, "mesh_volume": grid.volume}
    if selection:
        measurement = coarse.describe(measurement, norm, direction, fiducial.distances)
    return (measurement if is_power else transform_to_shells(measurement, shell_edges, grid)).sel(ell=orders)


def build_power(estimator: Estimator, estimate: Estimate, scale: float, shot_noise: float) -> xr.Dataset:
    """A measurement of `scale` × the estimate, less the shot noise."""
    power = scale * estimate.power - shot_noise * np.equal(estimator.ells, 0)
    measurement = build_measurement("power", power, estimator.edges, estimator.ells)
    return measurement.assign(modes=("k", estimate.modes), k_mean=("k", estimate.k_mean)).assign_attrs(
        shot_noise=float(shot_noise)
    )


def _find_run(field: Any) -> xr.Dataset:
    """The attributes of the field's run and, for a survey, its footprint and mean density."""
    if not isinstance(field, xr.DataArray) or field.name not in FIELDS:
        raise InputError(f"field must be one of a run's {', '.join(FIELDS)}, such as run.delta_rec")
    if RUN_KEY in field.encoding:
        run = field.encoding[RUN_KEY]
    elif "source" in field.encoding:
        run = open_run(field.encoding["source"])
    elif isinstance(array := get_array(field), DiskArray):  # of a store that xarray opened
        run = open_run(array.path.parent)
    else:
        raise InputError(f"{field.name} no longer refers to its run: use it unchanged, and open a copy with open_run")
    if not is_periodic(run.attrs) and not {"footprint", "mean_density"} <= set(run):
        raise InputError("this survey's run has no footprint and mean_density: reconstruct it again")
    return run


@dataclass(frozen=True)
class _SurveyWeighting:
    """The weight of a field at each node, and the window of its signal, which are functions of n̄."""

    is_corrected: bool
    bias: float
    distance_range: tuple[float, float] | None

    def compute_weight(self, footprint: np.ndarray, density: np.ndarray) -> np.ndarray:
        """That of Feldman, Kaiser and Peacock 1994. The correction has reduced sparse regions already."""
        if self.is_corrected:
            return footprint
        signal_to_noise = density * (FKP_MATTER_POWER * self.bias**2)
        return footprint * signal_to_noise / (1 + signal_to_noise)

    def weight_field(self, values: np.ndarray, footprint: np.ndarray, density: np.ndarray) -> np.ndarray:
        return np.where(footprint > 0, values, 0) * self.compute_weight(footprint, density)

    def compute_window(self, footprint: np.ndarray, density: np.ndarray) -> np.ndarray:
        response = np.sqrt(density / (density + HALF_SIGNAL_DENSITY)) if self.is_corrected else 1
        return response * self.compute_weight(footprint, density)

    def compute_signal(self, footprint: np.ndarray, density: np.ndarray) -> np.ndarray:
        return self.compute_window(footprint, density) ** 2

    def compute_noise(self, footprint: np.ndarray, density: np.ndarray) -> np.ndarray:
        return (not self.is_corrected) * self.compute_weight(footprint, density) ** 2 / np.maximum(density, 1e-12)

    def select_shell(self, position: Position, footprint: np.ndarray) -> np.ndarray:
        assert self.distance_range
        (x, y, z), (near, far) = position, self.distance_range
        distance2 = x**2 + (y**2 + z**2)
        return footprint * ((distance2 >= near**2) & (distance2 < far**2))


def _estimate_survey_power(
    estimator: Estimator, weighting: _SurveyWeighting, delta: Field, footprint: Field, density: Field
) -> tuple[Estimate, CoarseSelection, list[float]]:
    """The estimate, the window on a coarse mesh, and the sums over the nodes of the signal's and the noise's power."""
    if weighting.distance_range:
        footprint = evaluate_local_field("shell", LocalField.from_scalar(footprint, weighting.select_shell), like=delta)
    summands = weighting.compute_signal, weighting.compute_noise
    window, sums = combine_and_sum("window", weighting.compute_window, summands, footprint, density)
    coarse = CoarseSelection.from_field(window)
    del window
    weighted = combine_fields("weight field", weighting.weight_field, delta, footprint, density)
    del footprint
    return estimator.estimate_power(weighted), coarse, sums
