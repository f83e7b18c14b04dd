"""Conversion of stated units to Mpc/h, km/s, Msun/h and degrees."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_number
from largerecon.tables.columns import is_lazy


@dataclass(frozen=True)
class Dimension:
    """`pattern` finds a unit in free text, and `option` is the keyword of `read_catalog` that overrides a file's."""

    standard_unit: str
    pattern: str
    option: str | None = None


@dataclass(frozen=True)
class Quantity:
    """A header's value with its unit, which is not parsed until the value is used."""

    value: Any
    unit: str


_INVERSE = r"\s*(?:\^|\*\*)?[{(]?[-−]1[})]?"
_PER_H = rf"(?:(?:little)?h{_INVERSE}\s*)?(?:%s)(?:\s*(?:/|per)\s*(?:little)?h\b|\s*(?:little)?h{_INVERSE})?"
LENGTH = Dimension("Mpc/h", _PER_H % r"(?:comoving\s+)?c?[kMG]pc", "unit")
VELOCITY = Dimension("km/s", rf"[kc]?m\s*(?:/\s*s(?:ec)?\b|s{_INVERSE})", "velocity_unit")
MASS = Dimension("Msun/h", r"(?:(?:1e\+?|10\^)\d+\s*)?" + _PER_H % r"M_?(?:sun|sol|odot)|solMass", "mass_unit")
ANGLE = Dimension("deg", r"(?:deg(?:rees?)?|rad(?:ians?)?|hours?)\b")

# Importing Astropy's littleh takes 1.5 s and 90 MB, so a base unit that no catalogue uses represents h.
_LITTLE_H = "mol"
# Case-insensitive, and applied in order. Astropy alone would read mpc as a milliparsec and h as an hour.
_SPELLINGS = {
    r"\\(?:mathrm|rm|text)|\\[,;]|[${}\[\]\\]|comoving|peculiar|J2000|ICRS|,|\.(?!\d)": " ",
    r"\(\s*\)": "",
    r"\bper\b": "/",
    r"⁻¹": "-1",
    r"−": "-",
    r"M[_\s]*(?:sun|sol(?:ar)?|odot|[☉⊙])|sol(?:ar )?Mass(?:es)?": " solMass ",
    r"(?<![a-z])c?mpc(?:cm)?": " Mpc ",
    r"(?<![a-z])c?kpc(?:cm)?": " kpc ",
    r"(?<![a-z])c?gpc(?:cm)?": " Gpc ",
    r"\bkm(?=s?\b)": "km ",
    r"\bs(?:ec)?\b": "s",
    r"\bdeg(?:rees?)?\b|°": "deg",
    r"\brad(?:ians?)?\b": "rad",
    r"(?<![a-z])(?:little_?)?h(?![a-z])": f" {_LITTLE_H}",
    r"\s+": " ",
    r" ?([/^]|\*\*) ?": r"\1",
    r"^ ?\( ?([^()]*)\) ?$": r"\1",
}
_LOGARITHM = re.compile(r"\s*\[?(?:dex|log(?:_?10)?)(?![a-z])(.*)", re.IGNORECASE)


def normalize_unit(unit: Any) -> str:
    """The unit in Astropy's syntax, or "" for a suffix that states none, such as the column number in `x(17)`."""
    logarithm = _LOGARITHM.match(str(unit))
    text = logarithm[1] if logarithm else str(unit)
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return "" if re.fullmatch(r"[\W\d]*|none|dimensionless", text.strip(), re.IGNORECASE) else text.strip()


def is_logarithmic(unit: Any) -> bool:
    return bool(_LOGARITHM.match(str(unit)))


def find_factor(unit: Any, standard_unit: str) -> float | None:
    """The number of `standard_unit` in one `unit`, or None if `unit` is unknown or of another dimension."""
    if standard_unit == ANGLE.standard_unit and re.fullmatch(r"h|hrs?|hours?", str(unit).strip(), re.IGNORECASE):
        unit = "hourangle"
    if (source := normalize_unit(unit)) == (target := normalize_unit(standard_unit)):
        return 1.0
    from astropy.units import Unit

    try:
        return float(f"{Unit(source).to(target):.15g}")  # so that kpc is exactly 1e-3 Mpc
    except (TypeError, ValueError):
        return None


def get_factor(subject: str, unit: Any, dimension: Dimension, h: float | None = None) -> float:
    """The factor from `unit` to the dimension's standard unit. `h` converts a unit that lacks it, such as Mpc."""
    if (factor := find_factor(unit, dimension.standard_unit)) is not None:
        return factor
    remedies = ["convert it"]
    if (factor := find_factor(unit, dimension.standard_unit.removesuffix("/h"))) is None:
        cause = f"which cannot be converted to {dimension.standard_unit}"
    elif h is None:
        cause = f"and conversion to {dimension.standard_unit} needs h"
        remedies.append("read it with h= (--h)")
    else:
        return factor * parse_number("h", h, above=0)
    if dimension.option:
        remedies.append(f"give the true {dimension.option}= (--{dimension.option.replace('_', '-')})")
    raise InputError(f"{subject} is in {unit}, {cause}: {', or '.join(remedies)}")


def find_unit_entry(metadata: Mapping[Any, Any]) -> str | None:
    """The unit among a column's attributes, whose keys and values may be bytes."""
    for key in metadata:
        if np.asarray(key).astype(str).item().lower() in ("unit", "units"):
            return str(np.asarray(metadata[key]).astype(str).flat[0])
    return None


def get_unit(values: Any) -> str | None:
    """The unit of an Astropy, Pint or unyt quantity, of a Dask array of one, or in an array's `attrs`."""
    if hasattr(values, "iloc"):  # pandas exposes labels as attributes, and shares `attrs` between columns
        return None
    if isinstance(attrs := getattr(values, "attrs", None), Mapping):
        unit = find_unit_entry(attrs)
    else:
        array = values._meta if is_lazy(values) else values
        unit = getattr(array, "unit", getattr(array, "units", None))
    return str(unit) if unit is not None and (normalize_unit(unit) or is_logarithmic(unit)) else None


def strip_unit(values: Any) -> Any:
    if hasattr(values, "coords"):
        return strip_unit(values.data)
    if is_lazy(values):
        return values.map_blocks(np.asarray, meta=np.asarray(values._meta)) if get_unit(values) else values
    return np.asarray(values.value if isinstance(values, Quantity) else values)


def convert_quantity(name: str, values: Any, dimension: Dimension, h: float | None = None) -> Any:
    """Plain numbers in the dimension's standard unit. Values without a unit are returned as they are."""
    if isinstance(values, list | tuple) and values and get_unit(values[0]):
        return [convert_quantity(name, value, dimension, h) for value in values]
    if (unit := get_unit(values)) is None:
        return values
    factor = get_factor(name, unit, dimension, h) if normalize_unit(unit) else 1.0
    magnitude = 10.0 ** strip_unit(values) if is_logarithmic(unit) else strip_unit(values)
    return magnitude if factor == 1 else magnitude * factor
