"""A catalogue in a Zarr store, with its true linear field where that is known."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr
import zarr

from largerecon.catalog.catalog import Catalog
from largerecon.engine.store import (
    Array,
    Output,
    StoreWriter,
    Workspace,
    choose_chunks,
    get_array,
    get_grid,
    open_run,
    read_block,
)
from largerecon.engine.store.files import LOCK, check_directory_writable
from largerecon.engine.store.meshes import DiskArray, is_raw
from largerecon.engine.store.metadata import VERSION_KEY, WORK, Group, complete_store_swap, read_attrs
from largerecon.engine.store.publishing import CATALOG_COLUMNS
from largerecon.engine.store.reading import CheckedStore, find_input_stores
from largerecon.engine.store.results import ArraySpec
from largerecon.engine.store.work import list_jobs
from largerecon.errors import InputError, parse_choice, resolve_path
from largerecon.grid import AXES, Grid
from largerecon.tables.columns import BATCH_ROWS, STREAM_THRESHOLD_BYTES, Column, load_rows, split_rows
from largerecon.tables.source import METADATA_KEYS, wrap_read_errors

KINDS = ("simulation", "galaxies", "pair", "cutsky")
_RESERVED = (*CATALOG_COLUMNS, *AXES, "linear", "row", "component", LOCK, WORK)
_INTERNAL_KEYS = ("complete", "extra", "linear_store", "largerecon_version", VERSION_KEY)
_NO_GRID = Grid.create(2, 1.0)


def get_store_state(
    path: str | os.PathLike,
    *,
    kind: str,
    attrs: Mapping[str, Any],
    digest: str,
    overwrite: bool = False,
    keep_intact: bool = False,
) -> str:
    """Whether the store is "new", "begun" or "finished". Raises if `write_stored_catalog` would reject `path`.

    keep_intact: as in `StoreWriter`.
    """
    path, output = resolve_path(path), Output(_NO_GRID, (), {}, dict(attrs), digest, parse_choice("kind", kind, KINDS))
    complete_store_swap(path)
    if StoreWriter(path, [output], overwrite, keep_intact=keep_intact).count_finished():
        return "finished"
    check_directory_writable(path)
    return "begun" if list_jobs(path) else "new"


def write_stored_catalog(
    path: str | os.PathLike,
    catalog: Catalog,
    *,
    kind: str,
    attrs: Mapping[str, Any],
    digest: str,
    linear: xr.DataArray | None = None,
    overwrite: bool = False,
) -> None:
    """Store a catalogue, unless it is there already. Lazy columns and a lazy `linear` stream.

    `attrs` are the parameters, as JSON values, and `digest` is a `fingerprint` of all that decides the values.
    """
    for name in catalog.extra:
        if name in _RESERVED or not name.isidentifier():
            raise InputError(f"a stored column cannot be called {name!r}: rename it")
    columns = {**catalog.columns, **catalog.extra}
    metadata = {
        name: np.asarray(value).tolist() for name in METADATA_KEYS if (value := getattr(catalog, name)) is not None
    }
    inherited = {name: value for name, value in catalog.attrs.items() if name not in (*_INTERNAL_KEYS, *METADATA_KEYS)}
    grid = _NO_GRID if linear is None else get_grid(linear)
    chunks = choose_chunks(grid.shape)

    def fill(workspace: Workspace, meshes: dict[str, Array]) -> None:
        for name, column in columns.items():
            for rows in split_rows(len(column)):
                meshes[name][rows, *(slice(0, length) for length in column.shape[1:])] = load_rows(column, rows)
        if linear is not None:
            values = get_array(linear)
            for block in grid.block.split((*chunks[:2], grid.shape[2])):
                meshes["linear"][block.slices] = read_block(values, block)

    store_attrs = inherited | dict(attrs) | metadata | {"extra": list(catalog.extra)}
    for key in ("kind", "fingerprint"):  # those of the store that the catalogue came from
        store_attrs.pop(key, None)
    Output(
        grid,
        chunks,
        {} if linear is None else {"linear": ()},
        store_attrs,
        digest,
        parse_choice("kind", kind, KINDS),
        columns={name: _describe_column(name, column) for name, column in columns.items()},
        inputs=[*list_sources(catalog), *find_input_stores(linear, *columns.values())],
    ).in_store(path, fill, overwrite)


def list_sources(catalog: Catalog) -> list[Path]:
    """The paths that a catalogue was read from, according to its attributes."""
    names = [*catalog.attrs.get("source", "").split(", "), catalog.attrs.get("linear_store", "")]
    return [Path(name) for name in names if name]


def _describe_column(name: str, column: Column) -> ArraySpec:
    if column.dtype.hasobject:
        raise InputError(f"the column {name} holds Python objects, which cannot be stored: give it a fixed-size dtype")
    row_shape = tuple(map(int, column.shape[1:]))
    dimensions = ["component"] if row_shape == (3,) else [f"{name}_{axis}" for axis in range(len(row_shape))]
    chunks = (split_rows(len(column))[0].stop, *row_shape)
    return ArraySpec((len(column), *row_shape), chunks, column.dtype.newbyteorder("="), ("row", *dimensions))


def _read_finished_group(path: Path) -> Group:
    attrs = read_attrs(path)
    if attrs.get("kind") not in KINDS:
        raise InputError(f"{path} holds a {attrs.get('kind')}, not a catalogue")
    if not attrs.get("complete"):
        raise InputError(f"{path} is unfinished: run the command that began it again")
    return Group.read(path)


def _open_array(path: Path, group: Group, name: str) -> zarr.Array:
    try:
        # Zarr format 2 can name a codec that unpickles.
        return zarr.open_array(CheckedStore(path, group, allow_missing=False), path=name, mode="r", zarr_format=3)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _require_all_chunks(path: Path, array: zarr.Array) -> None:
    """Zarr finds a short chunk only when it reads that far, and reads a missing one as NaN."""
    with wrap_read_errors(path):
        if is_raw(array):
            size = sum(file.stat().st_size for file in path.glob("c" + "/[0-9]*" * array.ndim))
            if size != array.nchunks * DiskArray.from_zarr(array).file_bytes:
                raise InputError("is truncated or damaged: its chunks do not have the size that its shape implies")


@dataclass(frozen=True)
class _StoredColumn:
    """A Zarr array whose read errors name its `path`, with what `dask.array.from_array` needs."""

    path: Path
    array: zarr.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        with wrap_read_errors(self.path):
            return np.asarray(self.array[key])

    def to_dask(self) -> Column:
        import dask.array as da

        meta, chunks = np.empty((0, *self.shape[1:]), self.dtype), (BATCH_ROWS, *self.shape[1:])
        return da.from_array(self, chunks, name=f"column-{uuid4().hex}", meta=meta)


def read_stored_catalog(path: str | os.PathLike) -> dict[str, Any]:
    """The keywords of the store's `Catalog`. Its `attrs` have "linear_store" if there is a linear field."""
    path = resolve_path(path)
    group = _read_finished_group(path)
    attrs = group.attrs
    names = [name for name in CATALOG_COLUMNS if name == "position" or name in group.arrays] + attrs["extra"]
    arrays = {name: _open_array(path, group, name) for name in names}
    _require_all_chunks(path / "position", arrays["position"])
    if len({array.shape[0] for array in arrays.values()}) > 1:
        raise InputError(f"{path} is damaged: its columns differ in length")
    stream = sum(array.nbytes for array in arrays.values()) > STREAM_THRESHOLD_BYTES
    stored_columns = {name: _StoredColumn(path / name, array) for name, array in arrays.items()}
    columns = {name: column.to_dask() if stream else column[...] for name, column in stored_columns.items()}
    extra = {name: columns.pop(name) for name in attrs["extra"]}
    metadata = {name: attrs[name] for name in METADATA_KEYS if name in attrs}
    other_attrs = {name: value for name, value in attrs.items() if name not in (*METADATA_KEYS, *_INTERNAL_KEYS)}
    if "linear" in group.arrays:
        other_attrs["linear_store"] = str(path)
    return columns | metadata | {"extra": extra, "attrs": other_attrs}


def read_stored_linear(path: str | os.PathLike) -> xr.DataArray:
    """The store's true linear field, lazily."""
    path = resolve_path(path)
    group = _read_finished_group(path)
    if "linear" not in group.arrays:
        raise InputError(f"{path} has no linear field")
    _require_all_chunks(path / "linear", _open_array(path, group, "linear"))
    return open_run(path)["linear"]
