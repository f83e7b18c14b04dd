"""`make_pair`."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from largerecon.catalog import Catalog, stored
from largerecon.catalog.linear import create_linear_field, open_mesh, unpack_data_array
from largerecon.catalog.reading import read_catalog
from largerecon.catalog.summary import summarize_catalog
from largerecon.cosmology import Cosmology
from largerecon.engine.store import compute_fingerprint, get_grid
from largerecon.engine.store.files import check_not_input
from largerecon.engine.store.reading import find_input_stores
from largerecon.errors import InputError, resolve_path
from largerecon.jobs.grids import make_box_grid
from largerecon.tables.assembly import merge_metadata
from largerecon.tables.columns import Column, load_rows, split_rows
from largerecon.tables.source import ReadOptions, wrap_read_errors
from largerecon.training.pairs.initial_conditions import compute_linear_field
from largerecon.training.pairs.resampling import resample
from largerecon.training.pairs.validation import check_pair


class Pair(NamedTuple):
    catalog: Catalog
    linear: xr.DataArray
    correlation: float  # on large scales


def _open_linear(linear: Any, options: ReadOptions) -> tuple[Any, dict[str, Any]]:
    if isinstance(linear, xr.DataArray):
        return unpack_data_array(linear)
    if not isinstance(linear, str | os.PathLike):
        return linear, {}
    path = resolve_path(linear)
    if mesh := open_mesh(path):
        return mesh
    return compute_linear_field(read_catalog(path, boxsize=options.boxsize, redshift=options.redshift))


def _compute_digest(column: Column) -> str:
    digest = hashlib.sha256()
    for rows in split_rows(len(column)):
        digest.update(np.ascontiguousarray(load_rows(column, rows)).data)
    return digest.hexdigest()


def make_pair(
    catalog: Catalog,
    linear: Any,
    store: str | os.PathLike | None = None,
    *,
    nmesh: Any = None,
    cellsize: float | None = None,
    linear_redshift: float | None = None,
    linear_origin: Any = None,
    overwrite: bool = False,
) -> Pair:
    """Bring a simulation's linear field to the catalogue's redshift and mesh, and check that they belong together.

    linear: an array of δ or 1 + δ, the path of one (.npy, .npz, BigFile, Zarr), or the path of initial particles.
    store: a Zarr store to write, which `train` reads.
    nmesh, cellsize: as in `reconstruct`, and no finer than the field's own mesh.
    linear_redshift: that at which the field is given, if its file does not say.
    linear_origin: the position of its sample (0, 0, 0); by default, the lower corner of the catalogue's box.
    """
    if not isinstance(catalog, Catalog):
        raise InputError(f"expected a Catalog, not {type(catalog).__name__}: see Catalog and read_catalog")
    options = ReadOptions(catalog.require("boxsize", "a pair"), linear_origin, linear_redshift, omega_m=catalog.omega_m)
    redshift, grid = catalog.require("redshift", "a pair"), make_box_grid(catalog, nmesh, cellsize)
    is_path = isinstance(linear, str | os.PathLike)
    name = str(resolve_path(linear)) if is_path else "the linear field"
    if store is not None:
        check_not_input(resolve_path(store), find_input_stores(linear))
        for source in (name, *catalog.attrs.get("source", "").split(", ")):
            if source and Path(store).resolve().is_relative_to(Path(source).resolve()):
                raise InputError(f"{store} is the input {source}, or lies in it: write the pair elsewhere")
    with wrap_read_errors(name):
        values, metadata = _open_linear(linear, options)
        metadata = merge_metadata(metadata, options, {"origin": catalog.origin})
        if "redshift" not in metadata:
            raise InputError("does not say at what redshift it is: give linear_redshift= (--linear-redshift)")
        input_field = create_linear_field(values, metadata)
        if any(np.greater(grid.shape, input_field.shape)):
            raise InputError(
                f"has a mesh of {input_field.shape}, too coarse for {grid.shape}: give a smaller nmesh= (--nmesh)"
            )
    if catalog.omega_m is None and "omega_m" in metadata:  # Quijote's halos do not state it, and its particles do
        catalog = replace(catalog, omega_m=metadata["omega_m"])
    cosmology = Cosmology() if catalog.omega_m is None else Cosmology(omega_m=catalog.omega_m)
    growth = cosmology.growth(redshift) / cosmology.growth(metadata["redshift"])
    values = resample(input_field.data, get_grid(input_field), grid) * np.float32(growth)
    field = create_linear_field(values, {"boxsize": grid.boxsize, "origin": grid.origin, "redshift": redshift})
    if catalog.lazy:
        summarize_catalog(catalog)  # validates its rows
    pair = Pair(catalog, field, check_pair(catalog, field))
    if store is not None:
        attrs = {"linear": name, "linear_redshift": float(metadata["redshift"]), "nmesh": list(grid.shape)}
        digest = compute_fingerprint(
            attrs, redshift, [_compute_digest(column) for column in (values, *catalog.columns.values())]
        )
        stored.write_stored_catalog(
            store, catalog, kind="pair", attrs=attrs, digest=digest, linear=field, overwrite=overwrite
        )
    return pair
