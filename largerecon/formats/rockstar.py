"""Rockstar's halo lists, and those of consistent-trees."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_number
from largerecon.formats import text
from largerecon.formats.shards import list_shards
from largerecon.tables.headers import NUMBER
from largerecon.tables.naming import match_labels
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Table, concatenate_tables

_BOXSIZE_KEY = r"(?:Box size:|Full box size =)"


def _find_header_value(file: text.TextFile, key: str) -> float | None:
    match = re.search(rf"^# ?{key}\s*({NUMBER})", file.preamble, re.MULTILINE)
    return float(match[1]) if match else None


def recognize(path: Path, prefix: bytes) -> bool:
    if not text.recognize(path, prefix) or b"#" not in prefix:
        return False
    file = text.TextFile(path)
    labels = file.dialect.names
    has_halo_columns = not labels or all(match_labels(labels, name) for name in ("id", "vx"))
    return has_halo_columns and _find_header_value(file, _BOXSIZE_KEY) is not None


def _open_shards(path: Path, boxsize: float) -> tuple[list[Path], Table]:
    """`halos_N.K.ascii` do not state their number, but their bounds must fill the box."""
    indices = [int(file.suffixes[-2][1:]) for file in path.parent.glob(f"{path.name.rsplit('.', 2)[0]}.[0-9]*.ascii")]
    paths, tables, volume = list_shards(path, max(indices) + 1), [], 0.0
    for shard_path in paths:
        with wrap_read_errors(shard_path):
            file = text.TextFile(shard_path)
            tables.append(file.table)
            bounds = re.search(r"^#Bounds:(.*)", file.preamble, re.MULTILINE)
            corners = np.array(re.findall(NUMBER, bounds[1]), float).reshape(2, 3) if bounds else None
            volume += np.inf if corners is None else np.prod(corners[1] - corners[0])
    if volume < 0.9999 * boxsize**3:
        raise InputError(f"is missing the shards from number {len(paths)} on: the rest cover only part of the box")
    return paths, concatenate_tables(tables)


def open_source(path: Path, options: ReadOptions) -> Source:
    file = text.TextFile(path)
    metadata: dict[str, Any] = {"boxsize": _find_header_value(file, _BOXSIZE_KEY), "origin": 0.0, "space": "real"}
    is_sharded = re.fullmatch(r"halos_.+\.\d+\.ascii", path.name)
    paths, table = _open_shards(path, metadata["boxsize"]) if is_sharded else ([path], file.table)
    if not table.length:
        raise InputError("the catalogue is empty")
    scale_factor = _find_header_value(file, "a =")
    if scale_factor is None and (labels := match_labels(table.dtypes, "scale")):
        scale_factor, *others = np.unique(table.read_sample(labels[0]))
        if others:
            raise InputError("has halos of several epochs: give one of the hlist files")
    if scale_factor is not None:
        metadata["redshift"] = 1 / parse_number("the scale factor", scale_factor, above=0) - 1
    if omega_m := _find_header_value(file, "(?:Om|Omega_M) ="):
        metadata["omega_m"] = omega_m
    radii = match_labels(table.dtypes, "rvir") + match_labels(table.dtypes, "rs")
    roles = {"concentration": radii} if len(radii) == 2 else {}
    return Source(table, metadata, roles=roles, unit=1.0, scales={"velocity": 1.0}, shards=tuple(paths))
