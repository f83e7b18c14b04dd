"""Cosmologies and redshifts that vary from seed to seed of a suite."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_choice, parse_range
from largerecon.mocks.settings import Settings

# A parameter's index selects its random number, so new names go at the end.
VARIABLE_PARAMETERS = ("omega_m", "omega_b", "h", "n_s", "sigma8", "redshift")

Ranges = dict[str, tuple[float, float]]


def parse_ranges(vary: Any, settings: Settings) -> Ranges:
    """The validated `vary`. Both ends of each range must give valid settings."""
    if vary is None:
        return {}
    if not isinstance(vary, Mapping):
        raise InputError(f'vary must map parameter names to ranges, such as {{"sigma8": (0.7, 0.9)}}, not {vary!r}')
    ranges = {
        parse_choice("a key of vary", name, VARIABLE_PARAMETERS): parse_range(f"the range of {name}", bounds)
        for name, bounds in vary.items()
    }
    if settings.spectrum is not None and (names := set(ranges) - {"redshift"}):
        raise InputError(f"{min(names)} cannot vary, because spectrum fixes the linear power: omit spectrum")
    for end in (0, 1):
        _replace_parameters(settings, {name: bounds[end] for name, bounds in ranges.items()})
    return ranges


def draw_settings(settings: Settings, ranges: Ranges, seed: int) -> Settings:
    """`settings` with a uniform draw from each range. A value depends only on `seed` and on its own range."""
    uniforms = np.random.default_rng([seed, 4]).random(len(VARIABLE_PARAMETERS)).tolist()
    fractions = dict(zip(VARIABLE_PARAMETERS, uniforms, strict=True))
    values = {name: low + (high - low) * fractions[name] for name, (low, high) in ranges.items()}
    return _replace_parameters(settings, values)


def _replace_parameters(settings: Settings, values: dict[str, float]) -> Settings:
    if not values:
        return settings
    cosmology = replace(settings.cosmology, **{name: value for name, value in values.items() if name != "redshift"})
    result = replace(settings, cosmology=cosmology, redshift=values.get("redshift", settings.redshift))
    result.overridden.update(settings.overridden)
    return result
