"""Columns that are NumPy arrays when they are small, and Dask arrays that stream when they are not."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union
from uuid import uuid4

import numpy as np
from numpy.typing import DTypeLike

from largerecon.engine.store.lazy import compute_array
from largerecon.errors import InputError

if TYPE_CHECKING:
    import dask.array as da

Column = Union[np.ndarray, "da.Array"]  # with one row for each object
BATCH_ROWS = 2**20
STREAM_THRESHOLD_BYTES = 2**26  # bytes of columns


def is_lazy(column: Column) -> bool:
    return hasattr(column, "__dask_graph__")


def parse_column(name: str, values: Any, shape: Sequence[int | None]) -> Column:
    """`values` as a numeric column of `shape`, where None is any length. The caller's data is not copied."""
    if np.ma.is_masked(values):
        raise InputError(f"{name} has missing values")
    try:
        if not is_lazy(values):
            values = np.asarray(values)
        elif hasattr(values, "to_dask_array"):
            values = values.to_dask_array(lengths=True)
        elif hasattr(values, "dims"):
            values = parse_column(name, values.data, shape)
        elif np.isnan(values.shape[0]):
            values = values.copy().compute_chunk_sizes()
    except ValueError as error:
        raise InputError(f"{name} is not a regular array: {error}") from error
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {values.dtype}")
    if values.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, values.shape, strict=True)):
        expected = str(tuple("N" if n is None else n for n in shape)).replace("'", "")
        raise InputError(f"{name} must have the shape {expected}, not {values.shape}")
    return values


def split_rows(length: int, rows: int = BATCH_ROWS) -> list[slice]:
    return [slice(start, min(start + rows, length)) for start in range(0, length, rows)]


def load_rows(column: Column, rows: slice) -> np.ndarray:
    """Some rows, read in this thread, or fetched from the cluster that has persisted them."""
    return load_columns({"": column}, rows)[""]


def load_columns(columns: Mapping[str, Column], rows: slice) -> dict[str, np.ndarray]:
    """Some rows of several columns. Those that stream from one table share one read of it."""
    streams: dict[str, Any] = {key: column for key, column in columns.items() if hasattr(column, "table_column")}
    table = next(iter(streams.values())).table if streams else None
    shared = {key: column.table_column for key, column in streams.items() if column.table is table}
    loaded = table.read(shared.values(), rows) if table else {}
    return {key: loaded[shared[key]] if key in shared else compute_array(columns[key][rows]) for key in columns}


def make_lazy_column(
    read: Callable[[slice], np.ndarray], rows: Sequence[slice], shape: Sequence[int], dtype: DTypeLike
) -> "da.Array":
    """A column whose chunks are `read(batch)` for each batch of `rows`. `shape` is that of one row."""
    import dask.array as da

    name = f"column-{uuid4().hex}"  # never derived from the path: the file can be replaced
    graph = {(name, i, *(0 for _ in shape)): (read, batch) for i, batch in enumerate(rows)}
    chunks = (tuple(batch.stop - batch.start for batch in rows), *((n,) for n in shape))
    return da.Array(graph, name, chunks, meta=np.empty((0, *shape), dtype))


def make_row_indices(like: Column) -> Column:
    """0, 1, 2, ... for the rows of a column, lazy if that column is."""
    if not is_lazy(like):
        return np.arange(len(like))
    return make_lazy_column(lambda rows: np.arange(rows.start, rows.stop), split_rows(len(like)), (), np.int64)
