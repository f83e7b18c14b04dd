"""Quijote's friends-of-friends catalogues: `groups_NNN/group_tab_NNN.K`."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_number
from largerecon.formats.binary import FileArray, read_scalar, require_size
from largerecon.formats.shards import find_shard_sets, get_only_path, list_shards, require_row_count
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Table, concatenate_tables, merge_columns

BOXSIZE = 1000.0
REDSHIFTS = {0: 3.0, 1: 2.0, 2: 1.0, 3: 0.5, 4: 0.0}
# Directory names of the suites. Those of the first kind have other redshifts, and those of both vary Ωm.
_OTHER_REDSHIFTS = r"(\w+_)?(BSQ|SB7)(_\w+)?"
_OTHER_OMEGA_M = rf"{_OTHER_REDSHIFTS}|(\w+_)?((nw)?LH|latin[_-]?hypercubes?)(_\w+)?"
_KNOWN_OMEGA_M = {"Om_p": 0.3275, "Om_m": 0.3075}
_HEADER = np.dtype([("groups", "<u4"), ("total", "<u4"), ("ids", "<u4"), ("all_ids", "<u8"), ("files", "<u4")])
_COLUMNS = {
    "GroupLen": ("<i4", ()),
    "GroupOffset": ("<i4", ()),
    "GroupMass": ("<f4", ()),
    "GroupPos": ("<f4", (3,)),
    "GroupVel": ("<f4", (3,)),
    "GroupTLen": ("<u4", (6,)),
    "GroupTMass": ("<f4", (6,)),
}


def recognize(path: Path, prefix: bytes) -> bool:
    """The files have no signature."""
    return bool(find_shard_sets(path, "group_tab*")) if path.is_dir() else path.name.startswith("group_tab")


def _open_shard(path: Path) -> tuple[Table, int, int]:
    """The table, the number of groups in all shards, and the number of shards."""
    with wrap_read_errors(path):
        with path.open("rb") as file:
            header = read_scalar(file, _HEADER)
        count, size = int(header["groups"]), path.stat().st_size
        offset, columns = _HEADER.itemsize, []
        for name, (dtype, shape) in _COLUMNS.items():
            array = FileArray(partial(path.open, "rb"), offset, np.dtype(dtype), (count, *shape))
            columns.append(array.as_column(name))
            offset = array.end_offset
        require_size(size, offset)
        if size - offset not in (0, 4 * count, 8 * count):  # some builds add one or two columns
            raise InputError(f"is damaged: {size} bytes is not the size of {count} groups")
    return merge_columns(columns), int(header["total"]), int(header["files"])


def _find_suite(path: Path) -> str:
    """The nearest directory above a catalogue, or above its link's target, that is named after a suite."""
    pattern = "|".join([_OTHER_OMEGA_M, *_KNOWN_OMEGA_M, r"fiducial(_\w+)?"])
    names = [directory.name for directory in (*path.resolve().parents, *path.parents)]
    default = "BSQ" if (path.parent.parent / "groups_010").is_dir() else ""  # no other suite has eleven snapshots
    return next((name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)), default)


def _get_defaults(path: Path, options: ReadOptions) -> dict[str, Any]:
    """The box, redshift and Ωm, none of which the files hold."""
    suite, snapshot = _find_suite(path), re.match(r"group_tab_(\d+)", path.name)
    redshift = options.redshift
    if redshift is None and snapshot and not re.fullmatch(_OTHER_REDSHIFTS, suite, re.IGNORECASE):
        redshift = REDSHIFTS.get(int(snapshot[1]))
    missing = ["redshift= (--redshift)"] if redshift is None else []
    if options.omega_m is None and re.fullmatch(_OTHER_OMEGA_M, suite, re.IGNORECASE):
        missing.append("omega_m= (--omega-m)")
    if missing:
        raise InputError(
            f"holds neither redshift nor omega_m, and Quijote's usual values do not apply to {suite or path.name}: "
            f"give {' and '.join(missing)}"
        )
    defaults = {"boxsize": BOXSIZE, "redshift": redshift}
    return defaults | {"omega_m": _KNOWN_OMEGA_M[suite]} if suite in _KNOWN_OMEGA_M else defaults


def open_source(path: Path, options: ReadOptions) -> Source:
    if path.is_dir():
        path = get_only_path(find_shard_sets(path, "group_tab*"))
    _, total_rows, file_count = _open_shard(path)
    paths = list_shards(path, file_count)
    tables = [_open_shard(shard)[0] for shard in paths]
    table = concatenate_tables(tables)
    require_row_count(table.length, total_rows)
    defaults = _get_defaults(path, options)
    if options.boxsize is None and table.length >= 100:
        extent = max(shard.read_sample("GroupPos").max() for shard in tables if shard.length) / 1000
        if not 0.9 * BOXSIZE < extent < 1.001 * BOXSIZE:
            raise InputError(
                f"its halos reach {extent:g} Mpc/h, so its box is not the usual {BOXSIZE:g}: give boxsize= (--boxsize)"
            )
    return Source(
        table,
        {"origin": 0.0, "space": "real"},
        default_metadata=defaults,
        roles={"position": "GroupPos", "velocity": "GroupVel", "mass": "GroupMass"},
        unit=1e-3,
        scales={"velocity": 1 + parse_number("redshift", defaults["redshift"], above=-1), "mass": 1e10},
        shards=tuple(paths),
    )
