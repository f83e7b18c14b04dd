"""Which pairs can train a model together, and the runs for which that model is valid."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from largerecon.errors import InputError
from largerecon.jobs.settings import MAX_RANDOMS
from largerecon.networks.card import CELL_TOLERANCE
from largerecon.training.coverage import Coverage
from largerecon.training.dataset import Pair, Pairs
from largerecon.training.pairs import check_pair
from largerecon.training.samples import MAX_F_ERROR, RANDOMS_RANGE, Sampler
from largerecon.training.setting import Setting
from largerecon.training.surveys import RANDOMS_PER_TRACER

RADIUS_TOLERANCE, RANGE_MARGIN = 0.02, 0.05  # relative
REDSHIFT_TOLERANCE = 0.1
VALIDATION_FRACTION = 0.1


def check_pairs(pairs: Pairs, coverage: Coverage, is_general: bool) -> None:
    """Refuse, before any training, pairs that would fail on a later step or that hold no signal."""
    first, setting = pairs[0], replace(coverage.typical_setting, geometry="box")
    if is_general and coverage.density and coverage.density.high > 2 * coverage.density.low:
        setting = replace(setting, density=coverage.density.low)  # each pair serves the densities that it resolves
    for pair in pairs:
        if not is_general and not np.allclose(pair.grid.cell, first.grid.cell[0], rtol=CELL_TOLERANCE):
            raise InputError(f"{pair.path} has cells of {pair.grid.cell.round(3)}: all must be cubes of one size")
        if not is_general and abs((pair.catalog.redshift or 0) - (first.catalog.redshift or 0)) > REDSHIFT_TOLERANCE:
            raise InputError(f"{pair.path} and {first.path} are at different redshifts")
        try:
            check_pair(pair.catalog, pair.linear)
        except InputError as error:
            raise InputError(f"{pair.path}: {error}") from error
        pair.resample(coverage.cellsize and coverage.cellsize.low)
        tracers = setting.select_tracers(pair, 0)
        for space in coverage.spaces:
            replace(setting, space=space).observe_tracers(pair, tracers, "z", np.random.default_rng(0))


def _is_resolved(pair: Pair, setting: Setting) -> bool:
    try:
        setting.select_tracers(pair, 0)
    except InputError:
        return False
    return True


def split_pairs(pairs: Pairs, coverage: Coverage, seed: int) -> tuple[list[int], list[int]]:
    """The indices for training and for validation. The split is by simulation, so no initial field is in both."""
    pair_ids = [pair.simulation_id for pair in pairs]
    unique_ids = list(dict.fromkeys(pair_ids))
    if len(unique_ids) < 2:
        raise InputError("training needs at least two simulations, since one is held out for validation")
    unresolved_ids = {pair.simulation_id for pair in pairs if not _is_resolved(pair, coverage.typical_setting)}
    candidates = [unique_ids[index] for index in np.random.default_rng([seed, 3]).permutation(len(unique_ids))]
    validation_count = max(round(VALIDATION_FRACTION * len(unique_ids)), 1)
    validation_ids = [pair_id for pair_id in candidates if pair_id not in unresolved_ids][:validation_count]
    if not validation_ids:
        raise InputError(f"no pair resolves the setting to validate at, which is {coverage.typical_setting}")
    training = [index for index, pair_id in enumerate(pair_ids) if pair_id not in validation_ids]
    validation = [index for index, pair_id in enumerate(pair_ids) if pair_id in validation_ids]
    return training, validation


def _widen_range(values: ArrayLike, factor: float = 0.0, offset: float = 0.0) -> list[float]:
    low, high = np.min(values), np.max(values)
    return [float(f"{value:.4g}") for value in (low * (1 - factor) - offset, high * (1 + factor) + offset)]


def compute_valid_ranges(sampler: Sampler, sampled_ranges: Mapping[str, list[float]]) -> dict[str, list]:
    """The card's `valid`. `sampled_ranges` has the minimum and maximum bias and density of the runs trained on."""
    coverage, pairs = sampler.coverage, [sampler.pairs[index] for index in sampler.indices]
    has_surveys, has_own_density = (
        "survey" in coverage.geometries,
        coverage.tracer == "galaxies" and pairs[0].is_populated,
    )
    valid: dict[str, list] = {
        "geometry": list(coverage.geometries),
        "line of sight": ["axis", "any"] if has_surveys or coverage.has_oblique_boxes else ["axis"],
        "space": list(coverage.spaces),
        "weighting": ["mass" if coverage.tracer == "halos-mass" else "number"],
        "convention": list(coverage.conventions),
        "cell size": _widen_range(coverage.cellsize or [pair.grid.cell for pair in pairs], CELL_TOLERANCE),
        "smoothing_radius": _widen_range(coverage.smoothing_radius, RADIUS_TOLERANCE),
        "randoms": [RANDOMS_PER_TRACER[0] / 2 if has_surveys else RANDOMS_RANGE[0], MAX_RANDOMS],
    }
    valid |= {name: _widen_range(limits, RANGE_MARGIN) for name, limits in sampled_ranges.items()}
    if coverage.density and not has_own_density:
        max_density = math.inf if coverage.tracer == "galaxies" else max(pair.catalog.density for pair in pairs)
        valid["density"] = _widen_range(np.minimum(coverage.density, max_density), RANGE_MARGIN)
    if redshifts := [pair.catalog.redshift for pair in pairs if pair.catalog.redshift is not None]:
        valid["redshift"] = _widen_range(redshifts, offset=REDSHIFT_TOLERANCE)
    if "redshift" in coverage.spaces:
        valid["f"] = _widen_range([pair.growth_rate for pair in pairs], offset=MAX_F_ERROR)
    return valid
