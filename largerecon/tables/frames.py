"""Tables in memory: pandas and Dask DataFrames, Astropy and Arrow Tables, structured arrays and dicts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from largerecon.errors import InputError
from largerecon.tables.columns import Column, is_lazy
from largerecon.tables.headers import Header, create_source, is_metadata, parse_arrow_schema
from largerecon.tables.masks import MASK_SUFFIX, add_null_masks
from largerecon.tables.naming import require_unique
from largerecon.tables.source import Source
from largerecon.tables.table import wrap_arrays
from largerecon.tables.units import get_unit, strip_unit


def get_labels(frame: Any) -> list[Any] | None:
    """The keys of a table's columns, or None if `frame` is not a table."""
    if names := getattr(getattr(frame, "dtype", None), "names", None) or getattr(frame, "column_names", None):
        return list(names)
    if isinstance(frame, Mapping):
        return list(frame)
    return list(frame.columns) if hasattr(frame, "iloc") and hasattr(frame, "columns") else None


def _get_headers(frame: Any) -> list[Header]:
    if hasattr(frame, "column_names") and hasattr(frame, "schema"):
        return parse_arrow_schema(frame.schema)
    return [header for name in ("meta", "attrs") if isinstance(header := getattr(frame, name, None), Mapping)]


def _get_columns(frame: Any, labels: list[Any]) -> dict[str, Column]:
    if not hasattr(frame, "to_dask_array"):
        return {str(label): frame[label] for label in labels}
    lengths = tuple(frame.map_partitions(len).compute())  # one pass finds the lengths for all columns
    numeric = [label for label in labels if frame[label].dtype.kind in "fiub"]
    return {str(label): frame[label].to_dask_array(lengths=lengths) for label in numeric}


def open_frame(frame: Any) -> Source:
    labels = get_labels(frame)
    if labels is None:
        raise InputError(f"expected a path, a list of paths or a table, not {type(frame).__name__}")
    require_unique(labels)
    arrays, keywords, units = {}, {}, {}
    for name, column in _get_columns(frame, labels).items():
        array = strip_unit(column)
        if isinstance(frame, Mapping) and is_metadata(name, array.shape):
            keywords[name] = column
            continue
        arrays[name], units[name] = array, get_unit(column)
        if isinstance(column, np.ndarray) and np.ma.is_masked(column):
            arrays[name + MASK_SUFFIX] = np.ma.getmaskarray(column)
    fits_columns = frame.columns if hasattr(frame, "formats") and hasattr(frame, "field") else ()  # of `fits.getdata`
    units |= {column.name: column.unit for column in fits_columns}
    null_values = {column.name: column.null for column in fits_columns if column.null is not None}
    table = add_null_masks(wrap_arrays(arrays), null_values)
    source = create_source(table, [*_get_headers(frame), keywords, {"units": units}])
    return replace(source, lazy=any(map(is_lazy, arrays.values())))
