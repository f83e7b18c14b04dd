"""The metadata and units that a table's header states, as keywords, as Astropy's YAML or as free text."""

import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from largerecon.tables.source import Rewrite, Source
from largerecon.tables.table import Table
from largerecon.tables.units import (
    ANGLE,
    LENGTH,
    MASS,
    VELOCITY,
    Dimension,
    Quantity,
    find_unit_entry,
    get_unit,
    normalize_unit,
    strip_unit,
)

Header = Mapping[str, Any]
NUMBER = r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?"
# The case-insensitive keys of each of `METADATA_KEYS`.
_KEY_PATTERNS = {
    "boxsize": r"box[ _-]?(?:size|length)|l_?box",
    "origin": "origin",
    "redshift": "redshift",
    "space": "space",
    "los": "los",
    "omega_m": "omega_?m",
    "rsd_factor": "rsd_factor",
}
_SUBJECT_PATTERNS = {
    LENGTH: r"positions?|pos|coordinates|lengths?|distances?|x\W*y\W*z",
    VELOCITY: r"velocit(?:y|ies)|vel|vx\W*vy\W*vz|cz",
    MASS: r"mass(?:es)?",
    ANGLE: r"positions?|coordinates|angles?|ra|dec",
}


def get_metadata_name(key: Any) -> str | None:
    """The one of `METADATA_KEYS` that a header's key names."""
    return next((name for name, keys in _KEY_PATTERNS.items() if re.fullmatch(keys, str(key), re.IGNORECASE)), None)


def parse_metadata(*headers: Header) -> dict[str, Any]:
    """The `METADATA_KEYS` among the keywords. Later headers win, and a length with a unit is a `Quantity`."""
    metadata: dict[str, Any] = {}
    for header in headers:
        for key in header:
            if name := get_metadata_name(key):
                array, unit = np.squeeze(strip_unit(header[key])), get_unit(header[key])
                value = (array.astype(str) if array.dtype.kind == "S" else array).tolist()
                # FITS and others use ORIGIN for the name of an institute.
                if name != "origin" or not isinstance(value, str):
                    metadata[name] = Quantity(value, unit) if unit and name in ("boxsize", "origin") else value
    return metadata


def is_metadata(name: str, shape: tuple[int, ...]) -> bool:
    """Whether an array that is stored among a table's columns describes the whole table."""
    return shape == () or (shape in ((1,), (3,)) and get_metadata_name(name) is not None)


def parse_comments(text: str) -> dict[str, Any]:
    """The keywords in comments such as `BOX_SIZE=250 , ...` and `box size: 2.5e5 kpc/h`."""
    keys = "|".join(_KEY_PATTERNS[name] for name in ("boxsize", "redshift", "omega_m"))
    unit = rf"(?:[ \t]*[(\[]?({LENGTH.pattern})[)\]]?)?"
    matches = re.findall(rf"\b({keys}){unit}\s*[=:]\s*({NUMBER})(?!\.?\d|,\d){unit}", text, re.IGNORECASE)
    return {key: Quantity(float(value), before or after) for key, before, value, after in matches}


def find_commented_unit(comments: str, dimension: Dimension) -> str | None:
    """The unit in a statement such as `positions in kpc/h`, `length_unit = kpc/h` or `units: kpc/h, m/s`."""
    link = r"[ _]?units?\s*(?:[:=]|is|are)?|\s+(?:(?:are|is|given)\s+)*in\s(?:units of)?|\s*[(\[]"
    statement = rf"\b(?:{_SUBJECT_PATTERNS[dimension]}|all)(?:{link})|^\W*units?\s*[:=](?:[^\n]*[,;])??"
    units = re.findall(rf"(?:{statement})\s*({dimension.pattern})", comments, re.IGNORECASE | re.MULTILINE)
    # Statements that contradict each other are joined into an unknown unit, which is rejected where it is used.
    return " or ".join({normalize_unit(unit): unit for unit in units}.values()) or None


def parse_astropy_header(lines: Iterable[str]) -> dict[str, Any]:
    """The keywords of the YAML that Astropy writes with a table, with its columns' units under "units"."""
    lines = [line.replace("littleh", "h") for line in lines]  # Astropy parses littleh only once that is enabled
    if not any("unit" in line or "meta" in line for line in lines):
        return {}
    from astropy.table.meta import get_header_from_yaml

    with warnings.catch_warnings(action="ignore"):  # about the units of columns that are not used
        header = get_header_from_yaml(lines)
    units = {column["name"]: column["unit"] for column in header["datatype"] if "unit" in column}
    return {**header.get("meta", {}), **({"units": units} if units else {})}


def parse_arrow_schema(schema: Any) -> list[Header]:
    """The headers that pandas, Astropy and Arrow itself keep in a schema."""
    entries = {key.decode(): value for key, value in (schema.metadata or {}).items()}
    keywords = {
        key: json.loads(value) if get_metadata_name(key) and re.match(rb"[-\d\[]", value) else value
        for key, value in entries.items()
    }
    return [
        json.loads(entries.get("PANDAS_ATTRS", "{}")),
        parse_astropy_header(entries.get("table_meta_yaml", b"").decode().splitlines()),
        keywords,
        {"units": {field.name: find_unit_entry(field.metadata or {}) for field in schema}},
    ]


def create_source(table: Table, headers: Sequence[Header], rewrite: Rewrite | None = None) -> Source:
    """The source of a table with these headers. A keyword "units" may map its columns to their units."""
    units: dict[str, str] = {}
    comments = []
    for header in headers:
        for key in filter(re.compile("unit|^comments?$", re.IGNORECASE).search, map(str, header)):
            if isinstance(value := header[key], Mapping):
                units |= {name: str(unit) for name, unit in value.items() if unit}
            else:
                lines = [line.decode(errors="replace") if isinstance(line, bytes) else line for line in np.ravel(value)]
                comments += [f"{key}: {line}" if "unit" in key.lower() else str(line) for line in lines]
    return Source(table, parse_metadata(*headers), units=units, comments="\n".join(comments), rewrite=rewrite)
