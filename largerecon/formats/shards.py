"""Sets of files that together hold one table, such as `snap.0`, `snap.1`, ..."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from largerecon.errors import InputError
from largerecon.tables.naming import format_names

_SHARD = re.compile(r"(?P<stem>.+)\.(?P<index>\d+)(?P<suffix>\.hdf5|\.h5|\.ascii|)")


def find_shard_sets(directory: Path, pattern: str = "*", name: str | None = None) -> dict[str, Path]:
    """One shard of each set in `directory`, by stem. `name` selects the set with that stem, or stem and suffix."""
    shard_sets: dict[str, Path] = {}
    for path in sorted(directory.glob(pattern)):
        match = _SHARD.fullmatch(path.name)
        if match and name in (None, match["stem"], match["stem"] + match["suffix"]):
            shard_sets.setdefault(match["stem"], path)
    return shard_sets


def get_only_path(paths: Mapping[str, Path]) -> Path:
    if len(paths) > 1:
        raise InputError(f"is ambiguous, as it holds {format_names(paths)}: give the path of one")
    return next(iter(paths.values()))


def find_first_shard(path: Path) -> Path:
    """`path` if it is a file, or else a shard of the set that is in that directory or has that stem."""
    if path.is_file():
        return path
    if not path.exists() and (single_file := path.with_name(f"{path.name}.hdf5")).is_file():
        return single_file
    shard_sets = find_shard_sets(path) if path.is_dir() else find_shard_sets(path.parent, name=path.name)
    if not shard_sets:
        raise InputError("is a directory of unknown format: give its files" if path.is_dir() else "does not exist")
    return get_only_path(shard_sets)


def get_set_name(path: Path) -> str:
    """The file name without its shard index and its extension."""
    if match := _SHARD.fullmatch(path.name):
        return match["stem"]
    return path.stem if path.suffix[1:2].isalpha() else path.name


def list_shards(path: Path, count: int) -> list[Path]:
    """All `count` files of the set that contains `path`, in order."""
    if count <= 1:
        return [path]
    if (match := _SHARD.fullmatch(path.name)) is None:
        raise InputError(f"its header states that it is one of {count} shards, and the others are missing")
    present = {file.name for file in path.parent.iterdir()}
    checked_count = min(count, len(present) + 10_000)  # a damaged header can state any count
    names = [f"{match['stem']}.{index}{match['suffix']}" for index in range(checked_count)]
    if missing := [name for name in names if name not in present]:
        missing_count = count - checked_count + len(missing)
        raise InputError(f"is missing {missing_count} of its {count} shards: {format_names(missing, 3)}")
    return [path.with_name(name) for name in names]


def require_row_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise InputError(f"its shards have {actual} rows, and its header states {expected}")


def require_consecutive(indices: Collection[int], name_template: str) -> None:
    if missing := set(range(len(indices))) - set(indices):
        raise InputError(f"is missing the shard {name_template.format(min(missing))}")
