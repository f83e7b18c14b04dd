"""Power spectra, and T(k) and r(k) against the truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.backends.base import Backend, ModeBins
from largerecon.checks.override import refuse_mismatches
from largerecon.engine.field import Field, combine_and_sum, combine_fields, sum_modes
from largerecon.errors import InputError, parse_number
from largerecon.modes import Modes
from largerecon.stats.binning import compute_multipoles, make_bins, parse_ells
from largerecon.stats.fields import FieldLike, compute_statistic, get_attrs, parse_fields
from largerecon.stats.options import SpectrumKeywords, SpectrumOptions
from largerecon.stats.stacks import map_stack, split_stack
from largerecon.stats.validation import LARGE_SCALE, find_geometry_mismatches, find_truth_mismatches, get_shot_noise

_VARIABLE_ATTRS = {
    "power": {"long_name": "P(k)", "units": "(Mpc/h)^3"},
    "power_truth": {"long_name": "true P(k)", "units": "(Mpc/h)^3"},
    "power_cross": {"long_name": "P(k)", "units": "(Mpc/h)^3"},
    "modes": {"long_name": "modes of the full complex grid"},
    "k_mean": {"long_name": "mean k", "units": "h/Mpc"},
    "r": {"long_name": "r(k)"},
    "transfer": {"long_name": "T(k)"},
}


def power_spectrum(
    field: FieldLike,
    other: FieldLike | None = None,
    *,
    compensate: bool = False,
    shot_noise: bool | float | xr.DataArray = False,
    ells: ArrayLike | None = None,
    allow_mismatch: bool = False,
    **keywords: Unpack[SpectrumKeywords],
) -> xr.Dataset:
    """P(k) of a field, or its cross spectrum with `other`, as `power`, with the `modes` and `k_mean` of each bin.

    Fields are DataArrays over x, y and z, or plain arrays on the other field's mesh or in `boxsize`. By default the
    spectrum is the mesh's own. An empty bin is NaN. A further dimension, such as `mock`, stays in the result.

    compensate: divide by the CIC window of each field that was painted: all but `delta_lin` and `linear`.
    shot_noise: True subtracts the shot noise that the field records; a number subtracts that, in (Mpc/h)³.
        For a field with a further dimension, it may be a DataArray over that.
    allow_mismatch: treat a survey's field as periodic, for experiments.
    dk, kmax: bins are centred on multiples of `dk`, by default from the box's fundamental to the mesh's Nyquist.
    edges: the bins' edges, instead.
    mu: a number of even bins of |μ|; or `ells`: the even multipoles to give, such as (0, 2, 4).
    los: for μ; the field's own by default.
    memory, engine: as in `reconstruct`.
    scratch: a directory for transforms that do not fit in memory; by default, the one that holds the store.
    """
    options = SpectrumOptions(ells=ells, **keywords)
    measure = partial(measure_power, options, compensate=compensate, allow_mismatch=allow_mismatch)
    return map_stack(measure, field, other, shot_noise)


def compare(
    field: FieldLike,
    truth: FieldLike,
    *,
    mask: FieldLike | None = None,
    allow_mismatch: bool = False,
    **keywords: Unpack[SpectrumKeywords],
) -> xr.Dataset:
    """The correlation `r` and the `transfer` function of a field against the truth (Parker et al., Eq. 3.1, 3.2).

    It holds the three spectra too, which are the meshes' own. Bins, engines and further dimensions are as in
    `power_spectrum`.

    mask: a field on the same mesh, such as a survey's `footprint`. Both fields are multiplied by it, and may be NaN
        where it is 0. The spectra are divided by the mean of its square; its window is not deconvolved.
    allow_mismatch: accept a survey's field without `mask`, or a run's field that does not correlate with the truth.
    """
    if "ells" in keywords:
        raise InputError("r(k) has no multipoles: use bins of mu")
    return map_stack(partial(_measure_score, SpectrumOptions(**keywords), allow_mismatch), field, truth, mask)


def pool(scores: Sequence[xr.Dataset] | xr.Dataset) -> xr.Dataset:
    """The mean, weighted by modes, of results of `compare` or of `power_spectrum` that have the same bins.

    scores: a list of them, or one with a further dimension such as `mock`.
    """
    datasets = [scores] if isinstance(scores, xr.Dataset) else list(scores)
    if not datasets or not all(isinstance(item, xr.Dataset) and {"power", "modes"} <= set(item) for item in datasets):
        raise InputError("pool needs one or more of the Datasets that compare or power_spectrum returns")
    parts = [part for dataset in datasets for part in split_stack(dataset)]
    first = parts[0]
    if not all(_has_same_bins(first, part) for part in parts[1:]):
        raise InputError(
            "only results of one function with the same bins can be pooled: give each the same dk and kmax"
        )
    modes = np.sum([part.modes.data for part in parts], 0)
    data = {str(name): first[name].data for name in first.data_vars} | {"modes": modes}
    for name in data.keys() & {"power", "power_truth", "power_cross", "k_mean"}:
        totals = np.nansum([(part[name] * part.modes).transpose(*first[name].dims).data for part in parts], 0)
        data[name] = _divide_by_modes(totals, modes.reshape(modes.shape + (1,) * (totals.ndim - modes.ndim)))
    pooled = first.copy(data=data)
    pooled.attrs = xr.merge([xr.Dataset(attrs=part.attrs) for part in parts], combine_attrs="drop_conflicts").attrs
    if "power_truth" not in data:
        return pooled
    return pooled.assign(_label_variables(_compute_scores(data), tuple(map(str, first.modes.dims))))


@dataclass(frozen=True)
class _Spectra:
    """The arrays of a result by name, and their labels. A Dataset is slow to build, so each result builds one."""

    values: dict[str, np.ndarray]
    coords: dict[str, tuple]
    attrs: dict[str, Any]
    volume_fraction: float  # of the mesh that a mask keeps

    def to_dataset(self, values: Mapping[str, np.ndarray], attrs: Mapping[str, Any]) -> xr.Dataset:
        dimensions = ("k", "ell" if "ell" in self.coords else "mu")
        return xr.Dataset(_label_variables(values, dimensions), self.coords, {**self.attrs, **attrs})


def measure_power(
    options: SpectrumOptions,
    field: FieldLike,
    other: FieldLike | None = None,
    shot_noise: bool | float | xr.DataArray = False,
    *,
    compensate: bool = False,
    allow_mismatch: bool = False,
) -> xr.Dataset:
    """`power_spectrum` of fields that have no further dimension."""
    fields = [field] if other is None else [field, other]
    overridden = refuse_mismatches(find_geometry_mismatches(fields), allow_mismatch)
    windows = [bool(compensate) and get_attrs(item).get("window", "cic") == "cic" for item in fields]
    if shot_noise is True:
        if other is not None:
            raise InputError("a field records its shot noise only for its auto spectrum: give shot_noise=NUMBER")
        shot_noise = get_shot_noise(field, options)
    shot_noise, window_pair = parse_number("shot_noise", shot_noise, minimum=0), (windows[0], windows[-1])
    spectra = _measure_spectra(fields, options, window_pair, shot_noise)
    values = spectra.values
    return spectra.to_dataset(
        {"power": values["power_cross"], "modes": values["modes"], "k_mean": values["k_mean"]},
        {**overridden, "shot_noise_subtracted": shot_noise, "cic_windows_divided": sum(window_pair)},
    )


def _measure_score(
    options: SpectrumOptions, allow_mismatch: bool, field: FieldLike, truth: FieldLike, mask: FieldLike | None
) -> xr.Dataset:
    mismatches = list(find_geometry_mismatches([field, truth])) if mask is None else []
    refuse_mismatches(mismatches, allow_mismatch)
    spectra = _measure_spectra([field, truth], options, mask=mask)
    if "window" in get_attrs(field):  # a field of a run, and not any array
        large_scales, k_low, k_high = spectra, spectra.coords["k_low"][1], spectra.coords["k_high"][1]
        covers_large_scales = k_low[0] < LARGE_SCALE / 2 and k_high[0] <= LARGE_SCALE < 1.25 * k_high[-1]
        if not covers_large_scales:
            large_scales = _measure_spectra([field, truth], replace(options, edges=[0, LARGE_SCALE]), mask=mask)
        mismatches += find_truth_mismatches(large_scales.values, get_attrs(field), spectra.volume_fraction)
    overridden = refuse_mismatches(mismatches, allow_mismatch)
    return spectra.to_dataset(spectra.values | _compute_scores(spectra.values), overridden)


def _measure_spectra(
    fields: Sequence[FieldLike],
    options: SpectrumOptions,
    windows: tuple[bool, bool] = (False, False),
    shot_noise: float = 0.0,
    mask: FieldLike | None = None,
) -> _Spectra:
    """The auto and cross spectra of the first and last field. `windows` and `shot_noise` are as in `make_bins`."""
    grid, arrays = parse_fields(fields if mask is None else [*fields, mask], options.boxsize)
    field_attrs = {**get_attrs(fields[-1]), **get_attrs(fields[0])}
    if options.los is None:
        options = replace(options, los=field_attrs.get("los", "z"))
    scale = grid.volume / grid.size**2
    bins = make_bins(grid, options, windows, shot_noise / scale)
    if mask is None:
        sums, volume_fraction = compute_statistic(partial(_sum_in_bins, bins), grid, arrays, options), 1.0
    else:
        sums, (squares, fourth_powers) = compute_statistic(partial(_sum_masked_in_bins, bins), grid, arrays, options)
        if not 0 < fourth_powers < np.inf:
            raise InputError("mask must be finite, and not 0 everywhere")
        scale, volume_fraction = scale * grid.size / squares, squares**2 / fourth_powers / grid.size
    if not np.isfinite(sums).all():
        raise InputError(f"a field has NaN or infinite values{'' if mask is None else ' where mask is not 0'}")
    if options.mu is None:
        sums = sums[:, 0]
    _, k_mean, power, power_truth, *cross_moments = np.moveaxis(_divide_by_modes(sums, sums[..., :1]), -1, 0)
    coords: dict[str, tuple] = {
        "k": ("k", ((bins.edges[:-1] + bins.edges[1:]) / 2).round(12), {"long_name": "k", "units": "h/Mpc"}),
        "k_low": ("k", bins.edges[:-1]),
        "k_high": ("k", bins.edges[1:]),
    }
    power_cross = cross_moments[0]
    if options.mu is not None:
        coords["mu"] = ("mu", (np.arange(bins.mu_count) + 0.5) / bins.mu_count, {"long_name": "|μ|"})
    if options.ells is not None:
        ells = parse_ells(options.ells)
        coords["ell"] = ("ell", ells, {"long_name": "multipole"})
        power_cross = compute_multipoles(np.stack(cross_moments, -1), ells)
    values = {
        "power": scale * power,
        "power_truth": scale * power_truth,
        "power_cross": scale * power_cross,
        "modes": sums[..., 0].astype(np.int64),
        "k_mean": k_mean,
    }
    attrs = {key: field_attrs[key] for key in ("redshift",) if key in field_attrs}
    return _Spectra(values, coords, {"boxsize": list(grid.boxsize)} | attrs, volume_fraction)


def _sum_in_bins(bins: ModeBins, *fields: Field) -> np.ndarray:
    sum_in_bins = partial(bin_spectra, fields[0].computation.backend, bins)
    return sum_modes("spectrum", sum_in_bins, fields, kmax=bins.edges[-1])


def _sum_masked_in_bins(bins: ModeBins, field: Field, truth: Field, mask: Field) -> tuple[np.ndarray, list[float]]:
    """`_sum_in_bins` of the masked fields, and the sums of mask² and mask⁴."""
    summands = [partial(_compute_mask_power, exponent) for exponent in (2, 4)]
    masked_field, mask_sums = combine_and_sum("masked field", _apply_mask, summands, field, mask)
    return _sum_in_bins(bins, masked_field, combine_fields("masked truth", _apply_mask, truth, mask)), mask_sums


def _apply_mask(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask == 0, 0, values) * mask


def _compute_mask_power(exponent: int, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.square(mask, dtype=float) ** (exponent // 2)


def bin_spectra(backend: Backend, bins: ModeBins, modes: Modes, *spectra: np.ndarray) -> np.ndarray:
    return backend.bin_modes(bins, modes, spectra[0], spectra[-1])


def _compute_scores(spectra: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    power, truth, cross = spectra["power"], spectra["power_truth"], spectra["power_cross"]
    with np.errstate(divide="ignore", invalid="ignore"):
        return {"r": cross / np.sqrt(power * truth), "transfer": np.sqrt(power / truth)}


def _label_variables(values: Mapping[str, np.ndarray], dimensions: tuple[str, ...]) -> dict[str, xr.Variable]:
    return {name: xr.Variable(dimensions[: data.ndim], data, _VARIABLE_ATTRS[name]) for name, data in values.items()}


def _divide_by_modes(totals: np.ndarray, modes: np.ndarray) -> np.ndarray:
    return np.divide(totals, modes, out=np.full_like(totals, np.nan), where=modes > 0)


def _has_same_bins(first: xr.Dataset, other: xr.Dataset) -> bool:
    return (
        set(first) == set(other)
        and first.sizes == other.sizes
        and all(np.allclose(first[name], other[name]) for name in first.dims)
    )
