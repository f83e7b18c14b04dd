"""`read_catalog` and `read_survey`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from largerecon.catalog import stored
from largerecon.catalog.catalog import Catalog
from largerecon.errors import InputError, resolve_path
from largerecon.formats.registry import open_path, open_table
from largerecon.tables.assembly import OpenedFile, assemble_catalog, merge_metadata
from largerecon.tables.presets import get_preset
from largerecon.tables.source import METADATA_KEYS, ReadOptions, Source, wrap_read_errors


def read_catalog(
    path: Any,
    *,
    boxsize: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    redshift: float | None = None,
    columns: Mapping[str, Any] | None = None,
    omega_m: float | None = None,
    unit: str | None = None,
    velocity_unit: str | None = None,
    mass_unit: str | None = None,
    h: float | None = None,
    table: str | None = None,
    subhalos: bool = False,
    preset: str | None = None,
    zrange: Sequence[float] | None = None,
    cosmology: object = None,
    stream: bool | None = None,
) -> Catalog:
    """Read a file, a set of shards, a list of paths to concatenate, or a table in memory.

    boxsize, redshift, omega_m: for a file that does not hold them. It is an error to contradict one that does.
    origin: the box's lower corner; by default the format's, or −L/2 where the positions are evidently centred.
    columns: names for position, sky, velocity, weight (several multiply), mass, log_mass and concentration,
        or for x, y, z, vx, vy, vz, ra and dec singly. None leaves a column out.
    unit: of the file's positions, such as "kpc/h", or "box" for fractions of the box.
    velocity_unit: of its peculiar velocities or its cz. A length, or "box", means redshift-space shifts.
    mass_unit: of its masses, such as "1e10 Msun/h". These three take precedence over inputs the file states.
    h: converts lengths and masses whose unit has no h, such as Mpc.
    table: the FITS extension, HDF5 group, `.npz` key or Gadget particle type, where there are several.
    subhalos: keep the rows that a column pid, upid or hostHalo marks as subhalos.
    preset: a survey's weights and redshift range: desi-bgs, desi-lrg, desi-elg, desi-qso, boss, eboss or patchy.
    zrange: keep the redshifts between these two.
    cosmology: turns redshifts into distances: "desi" (the default), a `Cosmology`, a value of Ωm, an Astropy
        cosmology, or an array or file with columns of z and comoving distance in Mpc/h.
    stream: whether columns are Dask arrays that read the file as needed; by default, above 67 MB.
    """
    options = ReadOptions(
        boxsize=boxsize,
        origin=origin,
        redshift=redshift,
        columns=columns,
        omega_m=omega_m,
        unit=unit,
        velocity_unit=velocity_unit,
        mass_unit=mass_unit,
        h=h,
        table=table,
        subhalos=subhalos,
        preset=preset,
        zrange=zrange,
        cosmology=cosmology,
        stream=stream,
    )
    return _read_catalog(path, options)


class Survey(NamedTuple):
    data: Catalog
    randoms: Catalog
    parameters: dict[str, float]  # the preset's bias, f and smoothing_radius


def read_survey(
    data: Any, randoms: Any, *, randoms_columns: Mapping[str, Any] | None = None, **keywords: Any
) -> Survey:
    """Read data and randoms, each a path or a list of them, in the same way.

    randoms_columns: replaces `columns` for the randoms. The other keywords are `read_catalog`'s.
    """
    options = ReadOptions(**keywords)
    parameters = dict(get_preset(options.preset).parameters)
    randoms_options = options if randoms_columns is None else replace(options, columns=randoms_columns)
    data, randoms = (
        _read_catalog(data, replace(options, is_randoms=False)),
        _read_catalog(randoms, replace(randoms_options, is_randoms=True)),
    )
    if shared := {file.path for file in data.files} & {file.path for file in randoms.files}:
        raise InputError(f"{shared.pop()}: is given both as data and as randoms")
    if randoms_columns is None and "weight" in (options.columns or {}) and data.files and randoms.files:
        _require_same_numbering(data.files[0], randoms.files[0])
    return Survey(data, randoms, parameters)


def _require_same_numbering(data: OpenedFile, randoms: OpenedFile) -> None:
    """If one file has more columns, and an unused one precedes the weight, its number may differ between them."""
    names = {name for transform in data.transforms.values() for name in transform.names}
    data_width, randoms_width = (len(file.source.table.dtypes) for file in (data, randoms))
    is_numbered = "weight" in data.transforms and all(map(str.isdigit, names))
    if is_numbered and data_width != randoms_width and max(map(int, names)) >= len(names):
        raise InputError(
            f"{randoms.path}: has {randoms_width} columns and the data have {data_width}, so the weight's column "
            "numbers may differ: give randoms_columns= (--randoms-columns)"
        )


def _read_catalog(inputs: Any, options: ReadOptions) -> Catalog:
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple):
        keywords = assemble_catalog([("the table", open_table(inputs, options))], options)
        return Catalog(**{name: value for name, value in keywords.items() if name not in ("files", "row")})
    if not inputs or not all(isinstance(path, str | os.PathLike) for path in inputs):
        raise InputError("expected a path, a list of paths or a table")
    paths = [resolve_path(path) for path in inputs]
    if len(set(paths)) < len(paths):
        raise InputError(f"{max(paths, key=paths.count)}: is given twice")
    attrs = {"source": ", ".join(map(str, paths))}
    if len(paths) == 1 and (paths[0] / "zarr.json").is_file():
        with wrap_read_errors(paths[0]):
            keywords = stored.read_stored_catalog(paths[0])
            keywords |= merge_metadata({name: keywords[name] for name in METADATA_KEYS if name in keywords}, options)
            attrs = keywords.pop("attrs") | attrs
    else:
        sources = [(path, open_path(path, options)) for path in paths]
        _reject_repeated_sets(sources)
        keywords = assemble_catalog(sources, options)
    with wrap_read_errors(attrs["source"]):
        return Catalog(**keywords, attrs=attrs)


def _reject_repeated_sets(sources: list[tuple[Path, Source]]) -> None:
    """Opening any shard opens its whole set, so a list of shards would repeat every row."""
    seen: dict[Path, Path] = {}
    for path, source in sources:
        if source.shards and seen.setdefault(source.shards[0], path) != path:
            raise InputError(f"{path}: is a shard of the same set as {seen[source.shards[0]]}: give just one of them")
