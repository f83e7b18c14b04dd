"""Opening a store as xarray objects, and the way back from those to meshes."""

import os
from pathlib import Path
from typing import Any

import xarray as xr
import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest
from zarr.storage import LocalStore, StorePath

from largerecon.engine.store.checksums import report_damage, verify_checksum
from largerecon.engine.store.datasets import get_dimensions, get_geometry_attrs, link_fields_to_run
from largerecon.engine.store.lazy import find_sources, label_source
from largerecon.engine.store.meshes import Array, DiskArray, is_raw
from largerecon.engine.store.metadata import (
    ARRAY_VERSION_KEY,
    METADATA_FILE,
    VERSION_KEY,
    ArrayVersion,
    Group,
    has_checksums,
    read_group,
)
from largerecon.errors import InputError, resolve_path
from largerecon.grid import AXES

_NETCDF_SIGNATURES = (b"CDF", b"\x89HDF")


class CheckedStore(LocalStore):
    """A read-only Zarr store whose chunks raise `InputError` if they are damaged or no longer those of `group`."""

    def __init__(self, path: Path, group: Group, *, allow_missing: bool = True) -> None:
        super().__init__(path, read_only=True)
        members = {name: group.members[name] for name in sorted(group.arrays)}
        self.fingerprints = {name: node.get("attributes", {}).get(ARRAY_VERSION_KEY) for name, node in members.items()}
        self.checksummed = [name for name, node in members.items() if has_checksums(node)]
        self.allow_missing = allow_missing

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        return self._check_chunk(key, await super().get(key, prototype, byte_range), byte_range is None)

    def get_sync(
        self, key: str, *, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        contents = super().get_sync(key, prototype=prototype, byte_range=byte_range)
        return self._check_chunk(key, contents, byte_range is None)

    def _check_chunk(self, key: str, contents: Buffer | None, is_whole: bool) -> Buffer | None:
        name, _, chunk_key = key.partition("/")
        if name in self.fingerprints and chunk_key.startswith("c"):
            ArrayVersion(self.root / name, self.fingerprints[name]).check_current()
            if contents is None:
                if self.fingerprints[name] and not self.allow_missing:  # format 1 omits chunks of zeros
                    report_damage(self.root / key, "is missing from the store")
            elif is_whole and name in self.checksummed:
                verify_checksum(self.root / key, contents.as_numpy_array())
        return contents


def _has_run_attrs(attrs: dict[Any, Any]) -> bool:
    return {"geometry", "nmesh"} <= attrs.keys()


def _open_netcdf(path: Path) -> xr.Dataset:
    with path.open("rb") as file:
        is_netcdf = file.read(4).startswith(_NETCDF_SIGNATURES)
    try:
        run = xr.open_dataset(path, chunks={}) if is_netcdf else xr.Dataset()
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{path} is not a largerecon store, nor a NetCDF file that opens: {error}") from error
    if not _has_run_attrs(run.attrs):
        raise InputError(f"{path} is not a largerecon store")
    return link_fields_to_run(run)


def open_run(store: str | os.PathLike) -> xr.Dataset:
    """Open a finished store lazily, or a copy of a run that `to_zarr` or `to_netcdf` wrote.

    If a store's variable is replaced afterwards, reading its values raises `InputError`.
    """
    path = resolve_path(store)
    if path.is_file():
        return _open_netcdf(path)
    group = read_group(path)
    if not (group.is_store or _has_run_attrs(group.attrs)):
        raise InputError(f"{path} is not a largerecon store")
    group.check_complete(path)
    checked_store = CheckedStore(path, group)
    try:
        run = xr.open_zarr(checked_store, consolidated=group.consolidated, zarr_format=3)
    except InputError:
        raise
    except Exception as error:  # Zarr and xarray raise every type on damaged metadata
        report_damage(path / METADATA_FILE, f"is damaged ({error!r})")
    for variable in run.variables.values():
        variable.attrs.pop(ARRAY_VERSION_KEY, None)
    for name in map(str, run.data_vars):
        variable = run.variables[name]
        variable.attrs.update(get_geometry_attrs(run.attrs))  # format 1 has the geometry on the group alone
        variable.encoding["source"] = str(path)
        if variable.chunks:
            source = zarr.Array.from_dict(StorePath(checked_store, name), group.members[name])
            variable.data = label_source(variable.data, source)
    run.attrs = {key: int(value) if isinstance(value, bool) else value for key, value in run.attrs.items()}  # NetCDF
    run.encoding["source"] = str(path)
    return run


def find_input_stores(*arrays: object) -> list[Path]:
    """The stores that these lazy arrays or DataArrays read."""
    return [ArrayVersion.from_zarr(source).path.parent for array in arrays for source in find_sources(array).values()]


def _find_unchanged_array(field: xr.DataArray) -> zarr.Array | None:
    """The Zarr array that holds exactly these values, if any. Raises if they come from one that has been replaced."""
    sources = find_sources(field)
    for source in sources.values():
        if source.metadata.zarr_format == 3:
            ArrayVersion.from_zarr(source).check_current()
    # Any slice or arithmetic gives a Dask array another name.
    array = sources.get(field.data.name) if field.chunks else None
    return array if array is not None and array.shape == field.shape else None


def get_array(field: xr.DataArray) -> Array:
    """The values of a field, without loading them. An unchanged variable of a store is read from it directly."""
    if field.dims != get_dimensions(field.ndim):
        field = field.transpose(..., *AXES)
    array = _find_unchanged_array(field)
    is_decoded = bool({"scale_factor", "add_offset", "_FillValue"} & set(field.encoding))
    return DiskArray.from_zarr(array) if array is not None and not is_decoded and is_raw(array) else field.data


def find_store(run: xr.Dataset, names: list[str]) -> Path | None:
    """The store that holds these variables exactly as `run` has them. A copy counts only if `open_run` opened it."""
    stores = set()
    for name in names:
        array = _find_unchanged_array(run[name])
        if array is None or array.path != name:
            return None
        is_original = VERSION_KEY in run.attrs and isinstance(get_array(run[name]), DiskArray)
        if not (is_original or isinstance(array.store, CheckedStore)):
            return None
        stores.add(ArrayVersion.from_zarr(array).path.parent)
    return stores.pop() if len(stores) == 1 else None
