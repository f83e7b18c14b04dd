"""The factors from a source's columns to standard units.

A unit comes from the first of these that gives one: the user's option, the format, the column, and the comments.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from largerecon.cosmology import compute_rsd_factor
from largerecon.errors import InputError
from largerecon.grid import parse_triple
from largerecon.tables.headers import find_commented_unit
from largerecon.tables.naming import Names, split_label
from largerecon.tables.source import ReadOptions, Source
from largerecon.tables.units import LENGTH, VELOCITY, Dimension, find_factor, get_factor, get_unit, normalize_unit

Scale = float | np.ndarray  # one factor, or one for each axis
BOX_UNIT = "box"  # fractions of the box
SPEED_OF_LIGHT = 299_792.458  # km/s
MAX_MEDIAN_REDSHIFT = 10.0  # larger values are magnitudes or cz
PECULIAR_RMS_RANGE = (10.0, 30_000.0)  # km/s


def get_column_unit(source: Source, name: str) -> str:
    return source.units.get(name) or split_label(name)[1]


def find_stated_scale(source: Source, options: ReadOptions, names: Names, dimension: Dimension) -> Scale | None:
    """The factor for the columns' stated unit, an array where their units differ, or None where they have none."""
    stated = {name: unit for name in names if normalize_unit(unit := get_column_unit(source, name))}
    default_unit = next(iter(stated.values()), None) or find_commented_unit(source.comments, dimension)
    if not default_unit:
        return None
    factors = [get_factor(f"the column {name}", stated.get(name, default_unit), dimension, options.h) for name in names]
    return factors[0] if len(set(factors)) == 1 else np.array(factors)


def find_scale(
    source: Source, options: ReadOptions, names: Names, dimension: Dimension, format_scale: Any
) -> Scale | None:
    if dimension.option and (unit := getattr(options, dimension.option)) is not None:
        return get_factor(f"the column {names[0]}", unit, dimension, options.h)
    return format_scale or find_stated_scale(source, options, names, dimension)


def get_length_scale(source: Source, options: ReadOptions, names: Names) -> Scale | None:
    """Mpc/h in one unit of the positions, or None where they are fractions of the box."""
    if str(source.unit if options.unit is None else options.unit).lower() == BOX_UNIT:
        return None
    return 1.0 if (scale := find_scale(source, options, names, LENGTH, source.unit)) is None else scale


def scale_header_lengths(
    metadata: Mapping[str, Any], length_scale: Scale | None, options: ReadOptions
) -> dict[str, Any]:
    """A header's lengths are in the positions' unit, unless they have their own. `unit` corrects one without h."""
    factor = 1.0 if length_scale is None else np.ravel(length_scale)[0]
    scaled = dict(metadata)
    for name in metadata.keys() & {"boxsize", "origin"}:
        if (unit := get_unit(value := metadata[name])) is None:
            scaled[name] = np.multiply(parse_triple(name, value), factor)
        elif options.unit is not None and options.h is None and find_factor(unit, LENGTH.standard_unit) is None:
            scaled[name] = np.multiply(value.value, factor)
    if "rsd_factor" in metadata:
        scaled["rsd_factor"] *= factor
    return scaled


def get_box_scale(metadata: Mapping[str, Any], subject: str) -> np.ndarray:
    if "boxsize" not in metadata:
        raise InputError(f"{subject} that are fractions of the box need boxsize= (--boxsize)")
    return np.array(parse_triple("boxsize", metadata["boxsize"], above=0))


def find_velocity_scale(
    source: Source, options: ReadOptions, names: Names, metadata: Mapping[str, Any]
) -> Scale | None:
    """The factor to peculiar km/s, or None where no unit is stated. A length is the redshift-space shift."""
    unit = get_column_unit(source, names[0]) if options.velocity_unit is None else options.velocity_unit
    shift_scale: Scale | None = None
    if str(unit).lower() == BOX_UNIT:
        shift_scale = get_box_scale(metadata, "velocities")
    elif "pc" in str(unit).lower():
        shift_scale = find_factor(unit, LENGTH.standard_unit)
    if shift_scale is None:
        return find_scale(source, options, names, VELOCITY, source.scales.get("velocity"))
    if not metadata.keys() & {"rsd_factor", "redshift"}:
        raise InputError(f"velocities in units of {unit} need redshift= (--redshift) for their conversion to km/s")
    rsd_factor = metadata.get("rsd_factor") or compute_rsd_factor(metadata["redshift"], metadata.get("omega_m"))
    return shift_scale / rsd_factor


def require_peculiar_velocities(sample: np.ndarray) -> None:
    """Raises if velocities whose unit was not stated are evidently not in km/s."""
    rms = float(np.sqrt(np.square(sample, dtype=float).mean()))
    if len(sample) >= 8 and (0 < rms < PECULIAR_RMS_RANGE[0] or rms > PECULIAR_RMS_RANGE[1]):
        raise InputError(
            f"the velocities have an rms of {rms:.2g}, so their unit is not km/s: state it with velocity_unit= "
            "(--velocity-unit), such as m/s, or Mpc/h or box for redshift-space shifts; or give --columns velocity="
        )


def get_redshift_scale(source: Source, options: ReadOptions, name: str, is_named_by_user: bool) -> Scale:
    """1 for a column of redshifts, and for one of cz its unit over c."""
    unit = get_column_unit(source, name)
    is_cz = split_label(name)[0] == "cz" or bool(normalize_unit(unit) and find_factor(unit, VELOCITY.standard_unit))
    if not is_cz:
        sample = source.table.read_sample(name)
        if 2 * np.count_nonzero(sample > MAX_MEDIAN_REDSHIFT) <= len(sample):
            return 1.0
        if options.velocity_unit is None:
            if is_named_by_user and sample.min() < 100:
                return 1.0
            raise InputError(
                f"the column {name} has values such as {np.nanmedian(sample):g}, which are not redshifts: name the "
                "redshift with --columns sky=RA,DEC,NAME, or if it is cz give velocity_unit= (--velocity-unit)"
            )
    return (find_scale(source, options, (name,), VELOCITY, None) or 1.0) / SPEED_OF_LIGHT
