"""A table's column as a Dask array. Importing this module imports Dask."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from largerecon.tables.columns import make_lazy_column, split_rows
from largerecon.tables.table import Table


class StreamedColumn(da.Array):
    """A Dask array that reads directly from its table, with no copy, until it is sliced or modified."""

    __slots__ = ("table", "table_column")
    table: Table
    table_column: str

    def compute(self, **options: Any) -> np.ndarray:
        return super().compute(**options) if options else self.table.read_column(self.table_column, slice(None))


def stream_column(table: Table, name: str) -> StreamedColumn:
    dtype = table.dtypes[name]
    array = make_lazy_column(partial(table.read_column, name), split_rows(table.length), dtype.shape, dtype.base)
    column = StreamedColumn(array.dask, array.name, array.chunks, meta=np.empty((0, *dtype.shape), dtype.base))
    column.table, column.table_column = table, name
    return column
