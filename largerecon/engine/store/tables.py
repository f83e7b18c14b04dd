"""Saving a table of spectra as CSV, NetCDF or Zarr. A table that it replaces stays whole until the new one is."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import xarray as xr
from zarr.codecs import Crc32cCodec

from largerecon.engine.store import files
from largerecon.engine.store.metadata import METADATA_FILE, Group
from largerecon.engine.store.swap import (
    HIDDEN_PREFIX,
    check_array_names_free,
    complete_swaps,
    hold_directory_lock,
    list_deletions,
    list_moves,
    open_swap,
)
from largerecon.errors import InputError

_COLUMN_NAME = re.compile(r"k|k_(low|high|mean)|mu|ell|modes|([rT]_)?(delta_(g|rec|lin)|linear)")


def to_frame(table: xr.Dataset) -> pd.DataFrame:
    return table.reset_coords(drop=True).to_dataframe().reset_index()


def _read_column_names(path: Path) -> set[str]:
    if path.is_dir():
        return Group.read(path).arrays
    if path.suffix.lower() == ".csv":
        return set(pd.read_csv(path, nrows=0).columns) - {"allow_mismatch"}
    with xr.open_dataset(path, decode_cf=False) as table:
        return set(map(str, table.variables))


def _list_columns(path: Path) -> set[str]:
    """The columns of the table at `path`. Raises if it is anything else. A Zarr table may hold a user's files too."""
    if path.is_dir():
        is_empty = all(entry.name.startswith(HIDDEN_PREFIX) for entry in path.iterdir())
    else:
        is_empty = not path.exists() or (path.suffix.lower() != ".zarr" and path.stat().st_size == 0)
    if is_empty:
        return set()
    try:
        columns = _read_column_names(path)
    except (OSError, ValueError, TypeError):
        columns = set()
    if not {"k", "modes"} <= columns or not all(map(_COLUMN_NAME.fullmatch, columns)):
        raise InputError(f"{path} is not a table that largerecon wrote, so it is never replaced: choose another path")
    return columns


def check_table_path(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuse a path that `write_table` could not write, or should not."""
    files.check_not_input(path, inputs)
    if not path.parent.is_dir():
        raise InputError(f"the directory of {path} does not exist")
    if path.suffix.lower() == ".zarr":
        is_recovered = bool(complete_swaps(path))
        exists = bool(_list_columns(path)) and not is_recovered
    elif path.is_dir():
        raise InputError(f"{path} is a directory, which a table never replaces: choose another path")
    else:
        _list_columns(path)  # raises for another program's file
        exists = path.exists()
    if exists and not overwrite:
        raise InputError(f"{path} exists: choose another path, or replace it with --overwrite")


def write_table(table: xr.Dataset, path: Path) -> None:
    """In the format that the suffix of `path` names."""
    suffix, path = path.suffix.lower(), path.resolve()  # a symbolic link stays one
    files.check_disk_space(path, table.nbytes, files.get_free_disk(path), replacing=path.exists())
    if suffix == ".zarr":
        _write_zarr(table, path)
        return
    with files.replace_file(path) as temporary_path:
        if suffix == ".csv":
            # CSV has no attributes, so an overridden check is recorded in a column.
            overrides = {key: value for key, value in table.attrs.items() if key == "allow_mismatch"}
            to_frame(table).assign(**overrides).to_csv(temporary_path, index=False)
        else:
            table.to_netcdf(temporary_path)


def _write_zarr(table: xr.Dataset, path: Path) -> None:
    with open_swap(path) as swap:
        staged, names = swap.staging / "table", list(map(str, table.variables))
        encoding = {name: {"compressors": [Crc32cCodec()]} for name in names}
        table.to_zarr(staged, consolidated=False, zarr_format=3, encoding=encoding, write_empty_chunks=True)
        with hold_directory_lock(path):
            replaced = _list_columns(path)
            check_array_names_free(path, set(names) - replaced)
            moves = [(path / METADATA_FILE, None), *list_deletions(path, replaced), *list_moves(staged, path, names)]
            swap.commit([*moves, (staged / METADATA_FILE, path / METADATA_FILE)], durable=bool(replaced))
