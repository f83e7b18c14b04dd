"""Checks that a field is what its attributes say, and that it belongs with a true field."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from largerecon.engine.field import sum_nodes
from largerecon.engine.store import get_array, open_run
from largerecon.engine.store.datasets import SHOT_NOISE_REFERENCE, is_periodic
from largerecon.errors import InputError
from largerecon.grid import Grid
from largerecon.stats.fields import FieldLike, compute_statistic, get_attrs
from largerecon.stats.options import SpectrumOptions

LARGE_SCALE = 0.125  # h/Mpc: below this, any tracer that is not all shot noise follows the linear field
MIN_CORRELATION = 0.8  # of a tracer's signal with its linear field, on those scales
MIN_SURVEY_CORRELATION = 0.3  # lower, because a survey's field includes shot noise that it does not record
MAX_DEFICIT = 4.0  # standard deviations


def find_geometry_mismatches(fields: Sequence[FieldLike]) -> Iterator[str]:
    if not all(is_periodic(get_attrs(field)) for field in fields):
        yield (
            "the field is a survey's, and these statistics are for periodic boxes: they would measure its mask too. "
            "Use measure_multipoles, or catalog_power on the shifted catalogues from write_shifted (shift), "
            "or give compare a mask"
        )


def find_truth_mismatches(
    spectra: Mapping[str, np.ndarray], attrs: Mapping[str, Any], volume_fraction: float
) -> Iterator[str]:
    """From the bins of `compare`'s spectra that lie below LARGE_SCALE. `attrs` are the field's.

    volume_fraction: of the mesh that a mask keeps, which is the fraction of the modes that are independent.
    """
    modes = np.where(spectra["k_mean"] < LARGE_SCALE, spectra["modes"], 0)
    power, truth, cross = (np.nansum(modes * spectra[name]) for name in ("power", "power_truth", "power_cross"))
    if not power * truth > 0:
        return
    r = min(cross / np.sqrt(power * truth), 0.999)
    signal_fraction = max(1 - attrs.get("shot_noise", 0.0) * modes.sum() / power, 0)
    expected = (MIN_CORRELATION if is_periodic(attrs) else MIN_SURVEY_CORRELATION) * np.sqrt(signal_fraction)
    # Fisher's z-transform.
    deficit = (np.arctanh(expected) - np.arctanh(max(r, -0.999))) * np.sqrt(modes.sum() * volume_fraction)
    if r < expected / 2 and deficit > MAX_DEFICIT:
        yield (
            f"the field does not correlate with the truth (r = {r:.2f} below k = {LARGE_SCALE:g} h/Mpc): "
            "check that both come from the same simulation and seed, with the same origin and order of axes"
        )


def _compute_mean_square(field: xr.DataArray, options: SpectrumOptions) -> float:
    array = get_array(field)
    sum_squares = partial(sum_nodes, "mean square", np.square)
    return compute_statistic(sum_squares, Grid.create(array.shape, 1.0), [array], options) / field.size


def get_shot_noise(field: FieldLike, options: SpectrumOptions) -> float:
    """The shot noise that a field records. xarray keeps attributes through arithmetic, so it is checked."""
    if not isinstance(field, xr.DataArray) or "shot_noise" not in field.attrs:
        raise InputError("only delta_g and delta_rec of a box record their shot noise: give it as shot_noise=NUMBER")
    shot_noise, source = float(field.attrs["shot_noise"]), field.encoding.get("source")
    if SHOT_NOISE_REFERENCE in field.attrs:
        recorded_shot_noise, mean_square = field.attrs[SHOT_NOISE_REFERENCE]
    elif "window" in field.attrs:  # format 1 has no reference, so the field is compared with its store
        recorded_shot_noise = shot_noise
        mean_square = _compute_mean_square(open_run(source)[field.name], options) if source else np.nan
    else:
        return shot_noise
    is_set_by_user = not np.isclose(recorded_shot_noise, shot_noise, rtol=1e-6, atol=0)
    if is_set_by_user or np.isclose(_compute_mean_square(field, options), mean_square, rtol=1e-4, atol=0):
        return shot_noise
    raise InputError(
        f"the field's values have changed since its shot noise of {shot_noise:.6g} (Mpc/h)³ was recorded, as after "
        "arithmetic, slicing or concat: give the right value as shot_noise=NUMBER, or 0 to subtract none"
    )
