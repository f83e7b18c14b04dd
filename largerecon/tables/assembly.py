"""From sources to the keywords of a `Catalog`: units are converted, rows are filtered, and files are concatenated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_number
from largerecon.grid import parse_triple
from largerecon.tables import scales
from largerecon.tables.columns import STREAM_THRESHOLD_BYTES
from largerecon.tables.masks import check_masks
from largerecon.tables.presets import get_preset
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.subhalos import select_hosts
from largerecon.tables.table import Table, add_row_numbers, concatenate_tables, filter_rows
from largerecon.tables.transforms import ROW_COLUMN, ColumnTransform, SkyFormula, apply_transforms, create_transforms
from largerecon.tables.units import LENGTH, convert_quantity

MAX_ROWS = 2**34
_METADATA_OPTIONS = ("boxsize", "origin", "redshift", "omega_m")
_TOLERANCES = {"redshift": 0.02, "omega_m": 0.005}  # for values that the user rounds


@dataclass(frozen=True)
class OpenedFile:
    """One file of a catalogue. Rows are numbered across all of its files, and this one starts at `first_row`."""

    path: Path | str
    source: Source
    transforms: Mapping[str, ColumnTransform]
    first_row: int


def merge_metadata(
    stated: Mapping[str, Any], options: ReadOptions, defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The metadata that a file states, completed by `options` and `defaults`. Raises if an option contradicts it."""
    given = {name: value for name in _METADATA_OPTIONS if (value := getattr(options, name)) is not None}
    stated, given = _convert_lengths(stated, options.h), _convert_lengths(given, options.h)
    for name in given.keys() & stated.keys() - {"origin"}:
        value = given.pop(name)
        if not _is_close(name, stated[name], value):
            raise InputError(f"its {name} is {_format(stated[name])}, not the {_format(value)} that was given")
    return {**(defaults or {}), **stated, **given}


def _convert_lengths(metadata: Mapping[str, Any], h: float | None) -> dict[str, Any]:
    lengths = metadata.keys() & {"boxsize", "origin"}
    return {**metadata, **{name: convert_quantity(name, metadata[name], LENGTH, h) for name in lengths}}


def _is_close(name: str, left: Any, right: Any) -> bool:
    if left is None or right is None or name in ("space", "los"):
        return bool(np.all(left == right))
    return np.allclose(parse_triple(name, left), parse_triple(name, right), rtol=1e-4, atol=_TOLERANCES.get(name, 0))


def _format(value: Any) -> str:
    if value is None or isinstance(value, str):
        return str(value)
    return ",".join(dict.fromkeys(f"{float(component):g}" for component in np.ravel(value)))


def _select_redshifts(table: Table, name: str, scale: scales.Scale, options: ReadOptions) -> Table:
    zrange = get_preset(options.preset).zrange if options.zrange is None else options.zrange
    if zrange is None or not table.length:
        return table
    if np.shape(zrange) != (2,):
        raise InputError(f"zrange takes the minimum and the maximum redshift, not {zrange!r}")
    minimum = parse_number("zrange", zrange[0])
    maximum = parse_number("the end of zrange", zrange[1], above=minimum)
    selected = filter_rows(table, name, lambda z: (z > minimum / scale) & (z < maximum / scale))
    if not selected.length:
        raise InputError(f"none of its {table.length} rows passes the cut on {name}")
    return selected


def _scale_cartesian(
    source: Source, options: ReadOptions, transforms: Mapping[str, ColumnTransform]
) -> tuple[dict[str, ColumnTransform], dict[str, Any]]:
    """The transforms with the scales of position and velocity, and the metadata in standard units."""
    length_scale = scales.get_length_scale(source, options, transforms["position"].names)
    stated = scales.scale_header_lengths(source.metadata, length_scale, options)
    metadata = merge_metadata(stated, options, source.default_metadata)
    position_scale = scales.get_box_scale(metadata, "positions") if length_scale is None else length_scale
    scaled = {**transforms, "position": replace(transforms["position"], scale=position_scale)}
    if velocity := transforms.get("velocity"):
        scale = scales.find_velocity_scale(source, options, velocity.names, metadata)
        scaled["velocity"] = replace(velocity, scale=1.0 if scale is None else scale, is_unit_assumed=scale is None)
        if scale is None and length_scale is None and source.table.length:  # both may be in the code's units
            scales.require_peculiar_velocities(
                np.column_stack([source.table.read_sample(name) for name in velocity.names])
            )
    return scaled, metadata


def _convert_source(
    path: Path | str, source: Source, options: ReadOptions, first_row: int
) -> tuple[OpenedFile, Table, dict[str, Any]]:
    """The file, its selected rows in the catalogue's columns, and its metadata."""
    if source.table.length > MAX_ROWS:
        raise InputError(f"has {source.table.length:.3g} rows, which exceeds the limit of {MAX_ROWS:.3g}")
    transforms = create_transforms(source, options)
    table, position = add_row_numbers(source.table, ROW_COLUMN, first_row), transforms["position"]
    if isinstance(position.formula, SkyFormula):
        metadata = merge_metadata({"space": "redshift"}, options)
        table = _select_redshifts(table, position.names[2], position.formula.scales[2], options)
    else:
        transforms, metadata = _scale_cartesian(source, options, transforms)
        if table.length and not options.subhalos:
            table = select_hosts(table, position.names, is_simulation_format=source.unit is not None)
    table = check_masks(table, ROW_COLUMN, first_row)  # after filtering, since an excluded row may be masked
    table = apply_transforms(path, table, transforms | {ROW_COLUMN: ColumnTransform((ROW_COLUMN,))})
    return OpenedFile(path, source, transforms, first_row), table, metadata


def _is_centred(table: Table, metadata: Mapping[str, Any]) -> bool:
    """Whether the box starts at −L/2, which many tables do not state."""
    fraction = table.read_sample("position") / parse_triple("boxsize", metadata["boxsize"], above=0)
    return bool(fraction.min() < -0.25 and np.mean(fraction > 0.55) < 0.05 and np.mean(fraction < -0.55) < 0.05)


def assemble_catalog(sources: Sequence[tuple[Path | str, Source]], options: ReadOptions) -> dict[str, Any]:
    """The keywords of the `Catalog` that has the rows of all `sources`."""
    converted, total_rows = [], 0
    for path, source in sources:
        with wrap_read_errors(path):
            converted.append(_convert_source(path, source, options, total_rows))
        total_rows += source.table.length
    files, tables, all_metadata = zip(*converted, strict=True)
    first_path, metadata = files[0].path, all_metadata[0]
    for file, table, other in converted:
        with wrap_read_errors(file.path):
            for name in other.keys() | metadata.keys():
                value, expected = other.get(name), metadata.get(name)
                if not _is_close(name, value, expected):
                    raise InputError(f"its {name} is {_format(value)}, and that of {first_path} is {_format(expected)}")
            if ("weight" in table.dtypes) != ("weight" in tables[0].dtypes):
                raise InputError(f"only one of this and {first_path} has weights")

    table = concatenate_tables(tables)
    with wrap_read_errors(first_path):
        if not table.length:
            raise InputError("the catalogue is empty")
        if "boxsize" in metadata and "origin" not in metadata and _is_centred(table, metadata):
            metadata["origin"] = np.divide(metadata["boxsize"], -2)
    names = [name for name in table.dtypes if name != ROW_COLUMN or table.length < total_rows]
    is_large = table.length * sum(table.dtypes[name].itemsize for name in names) > STREAM_THRESHOLD_BYTES
    if (is_large or files[0].source.lazy) if options.stream is None else options.stream:
        from largerecon.tables.streams import stream_column

        columns: dict[str, Any] = {name: stream_column(table, name) for name in names}
    else:
        columns = table.read(names, slice(None))
    extra = {"concentration": columns.pop("concentration")} if "concentration" in columns else {}
    is_assumed = any(transform.is_unit_assumed for file in files for transform in file.transforms.values())
    row = columns.pop(ROW_COLUMN, None)
    return {"row": row, "files": files, "extra": extra, "is_velocity_unit_assumed": is_assumed} | columns | metadata
