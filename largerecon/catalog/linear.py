"""`read_linear`: a linear density field that is on a mesh."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from numpy.typing import ArrayLike

from largerecon.catalog import stored
from largerecon.engine.store import build_variable_attrs, datasets, get_grid, read_attrs
from largerecon.errors import InputError, parse_number, resolve_path
from largerecon.formats import bigfile, npy
from largerecon.grid import AXES, Grid
from largerecon.tables.assembly import merge_metadata
from largerecon.tables.headers import parse_metadata
from largerecon.tables.naming import format_names
from largerecon.tables.source import ReadOptions, wrap_read_errors

OpenedMesh = tuple[np.ndarray | zarr.Array, dict[str, Any]]  # a mesh's values, and the metadata that its file states


def read_linear(
    path: str | os.PathLike, *, boxsize: Any = None, origin: Any = None, redshift: float | None = None
) -> xr.DataArray:
    """The linear density contrast in a catalogue's store, an `.npz` with `linear`, or a `.npy`, BigFile or Zarr mesh.

    The keywords supply what the file does not hold. Sample (i, j, k) sits at origin + (i, j, k) × cell.
    """
    path = resolve_path(path)
    with wrap_read_errors(path):
        if _is_store(path) and (boxsize, origin, redshift) == (None, None, None):
            return stored.read_stored_linear(path)
        mesh = open_mesh(path)
        if mesh is None:
            raise InputError(
                "is not a mesh: expected a store, a .npy or .npz file, or a BigFile or Zarr directory. "
                "largerecon pair makes a store from initial particles"
            )
        values, stated = mesh
        metadata = merge_metadata(stated, ReadOptions(boxsize, origin, redshift))
        if "boxsize" not in metadata:
            raise InputError("does not hold the size of its box: give boxsize, or make a store with largerecon pair")
        return create_linear_field(values, metadata)


def create_linear_field(values: ArrayLike | zarr.Array, metadata: dict[str, Any]) -> xr.DataArray:
    """A labelled contrast, from a mesh of δ or of 1 + δ."""
    values = np.asarray(values)
    if values.ndim != 3 or values.dtype.kind != "f":
        raise InputError(f"a linear field is a 3-D array of real numbers, not {values.dtype} of shape {values.shape}")
    grid = Grid.create(values.shape, metadata["boxsize"], metadata.get("origin", 0.0))
    mean, std = values.mean(dtype=float), values[:: max(len(values) // 16, 1)].std(dtype=float)
    if not np.isfinite(mean):
        raise InputError("the linear field has NaN or infinite values")
    if abs(mean - 1) < 0.01:
        values = values - 1
    elif abs(mean) > 0.1 * std:
        raise InputError(f"the linear field has a mean of {mean:.3g}, so it is neither δ nor 1 + δ")
    attrs = {"redshift": parse_number("redshift", metadata["redshift"], above=-1)} if "redshift" in metadata else {}
    coords = {axis: datasets.build_coordinates(grid)[axis] for axis in AXES}
    return xr.DataArray(
        values.astype(np.float32, copy=False), coords, AXES, "linear", build_variable_attrs("linear", attrs)
    )


def _is_store(path: Path) -> bool:
    try:
        return bool(read_attrs(path))
    except InputError:
        return False


def unpack_data_array(field: xr.DataArray) -> OpenedMesh:
    metadata = parse_metadata(field.attrs)
    if set(field.dims) == set(AXES):
        field = field.transpose(*AXES)
        if set(AXES) <= set(field.indexes):
            grid = get_grid(field)
            metadata |= {"boxsize": grid.boxsize, "origin": grid.origin}
    return field.data, metadata


def _select_mesh_name(names: list[str]) -> str:
    candidates = [name for name in names if name.lower() == "linear"] or names
    if len(candidates) != 1:
        raise InputError(f"has no mesh called linear{f', but {format_names(names)}' if names else ''}")
    return candidates[0]


def _reject_pickles(path: Path) -> None:
    """An array of Zarr format 2 can name a codec that unpickles, which older releases of numcodecs then run."""

    def check_codec(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("id") == "pickle":
            raise InputError("holds pickled Python objects, which are not loaded: save plain arrays")
        return entry

    for file in [*path.glob(".zarray"), *path.glob("*/.zarray")]:
        json.loads(file.read_bytes(), object_hook=check_codec)


def _open_zarr(path: Path) -> OpenedMesh:
    _reject_pickles(path)
    node = zarr.open(path, mode="r", use_consolidated=False)  # a consolidated copy could name other codecs
    if isinstance(node, zarr.Array):
        return node, parse_metadata(node.attrs)
    meshes = {name: array for name, array in node.arrays() if array.ndim == 3}
    name = _select_mesh_name(list(meshes))
    array = meshes[name]
    if getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs:
        values, metadata = unpack_data_array(xr.open_zarr(path, consolidated=False)[name])
        return values, parse_metadata(node.attrs) | metadata
    return array, parse_metadata(node.attrs, array.attrs)


def open_mesh(path: Path) -> OpenedMesh | None:
    """None for a path that holds something else, such as particles."""
    if _is_store(path):
        return unpack_data_array(stored.read_stored_linear(path))
    if any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup")):
        return _open_zarr(path)
    if not path.is_file():
        return bigfile.read_mesh(path)
    with path.open("rb") as file:
        prefix = file.read(6)
    if prefix == npy.NPY_SIGNATURE:
        npy.open_array(path)  # checks its size
        return np.load(path), {}
    if prefix.startswith(npy.ZIP_SIGNATURE):
        members = npy.open_members(path)
        name = _select_mesh_name([name for name, array in members.items() if len(array.shape) == 3])
        with np.load(path) as archive:
            return archive[name], npy.read_archive_metadata(members)
    return None
