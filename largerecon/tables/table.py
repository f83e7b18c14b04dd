"""`Table`: named columns that are read one range of rows at a time, from any container."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from largerecon.errors import InputError
from largerecon.tables.columns import BATCH_ROWS, Column, load_rows, split_rows

Arrays = Mapping[str, np.ndarray]
BATCH_BYTES = 2**22  # that a reader or writer processes at a time, for any row width
SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Table:
    """`fill(out, rows)` writes `rows` of each column named in `out` into the array `out[name]`.

    Readers fill the caller's arrays, so that each value is copied only once.

    dtypes: of one row of each column. The dtype of a vector column has a shape.
    planar: vector columns whose components are stored separately, and are allocated in Fortran order.
    """

    length: int
    dtypes: Mapping[str, np.dtype]
    fill: Callable[[Arrays, slice], None]
    planar: frozenset[str] = frozenset()

    def allocate_column(self, name: str, row_count: int) -> np.ndarray:
        dtype = self.dtypes[name]
        native = dtype.base if dtype.base.isnative else dtype.base.newbyteorder("=")
        return np.empty((row_count, *dtype.shape), native, order="F" if name in self.planar else "C")

    def read(self, names: Iterable[str], rows: slice) -> dict[str, np.ndarray]:
        start, stop, _ = rows.indices(self.length)
        out = {name: self.allocate_column(name, stop - start) for name in names}
        if out and stop > start:
            self.fill(out, slice(start, stop))
        return out

    def read_column(self, name: str, rows: slice) -> np.ndarray:
        return self.read([name], rows)[name]

    def read_sample(self, name: str) -> np.ndarray:
        return self.read_column(name, slice(SAMPLE_ROWS))


def get_row_dtype(column: Column) -> np.dtype:
    return np.dtype((column.dtype, tuple(column.shape[1:])))


def get_batch_rows(row_bytes: float) -> int:
    """The rows in a batch. Narrow rows count as 64 bytes, for the temporary arrays that compute new positions."""
    return max(int(BATCH_BYTES // max(row_bytes, 64)), 1)


def require_unmasked(name: str, mask: np.ndarray, row_numbers: range | np.ndarray) -> None:
    if mask.any():
        row = row_numbers[np.argwhere(mask)[0, 0]]
        raise InputError(f"{name} has missing values, first in row {row}: fill or remove the masked rows")


def slice_arrays(arrays: Arrays, rows: slice) -> Arrays:
    return {name: values[rows] for name, values in arrays.items()}


def offset_rows(rows: slice, offset: int) -> slice:
    return slice(rows.start + offset, rows.stop + offset)


def find_overlaps(lengths: Sequence[int], rows: slice) -> Iterator[tuple[int, slice, slice]]:
    """For each consecutive shard that overlaps `rows`: its index, and the overlap relative to it and to `rows`."""
    ends = np.cumsum(lengths)
    for index in range(int(np.searchsorted(ends, rows.start, "right")), len(ends)):
        first_row = int(ends[index]) - lengths[index]
        if first_row >= rows.stop:
            return
        overlap = slice(max(rows.start, first_row), min(rows.stop, int(ends[index])))
        if overlap.stop > overlap.start:
            yield index, offset_rows(overlap, -first_row), offset_rows(overlap, -rows.start)


def wrap_arrays(columns: Mapping[str, Column]) -> Table:
    """A table of NumPy or Dask arrays."""

    def fill(out: Arrays, rows: slice) -> None:
        for name, values in out.items():
            loaded = load_rows(columns[name], rows)
            if np.ma.is_masked(loaded):
                require_unmasked(name, np.ma.getmaskarray(loaded), range(rows.start, rows.stop))
            values[...] = loaded

    return merge_columns([Table(len(column), {name: get_row_dtype(column)}, fill) for name, column in columns.items()])


def merge_columns(tables: Sequence[Table]) -> Table:
    """One table with the columns of several tables of equal length."""
    if not tables:
        raise InputError("has no columns")
    for table in tables:
        if table.length != tables[0].length:
            first, other = (f"{next(iter(t.dtypes))} has {t.length} rows" for t in (tables[0], table))
            raise InputError(f"{first}, and {other}")

    def fill(out: Arrays, rows: slice) -> None:
        for table in tables:
            if requested := {name: values for name, values in out.items() if name in table.dtypes}:
                table.fill(requested, rows)

    return Table(tables[0].length, {name: dtype for table in tables for name, dtype in table.dtypes.items()}, fill)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """The rows of several tables, in order, with the columns that all non-empty tables share."""
    tables = [table for table in tables if table.length] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    lengths = [table.length for table in tables]
    dtypes = {
        name: np.dtype((np.result_type(*(table.dtypes[name].base for table in tables)), dtype.shape))
        for name, dtype in tables[0].dtypes.items()
        if all(name in table.dtypes for table in tables)
    }

    def fill(out: Arrays, rows: slice) -> None:
        for index, local_rows, output_rows in find_overlaps(lengths, rows):
            tables[index].fill(slice_arrays(out, output_rows), local_rows)

    return Table(sum(lengths), dtypes, fill, tables[0].planar)


def add_row_numbers(table: Table, name: str, first_row: int) -> Table:
    def fill(out: Arrays, rows: slice) -> None:
        out[name][:] = np.arange(first_row + rows.start, first_row + rows.stop)

    return merge_columns([table, Table(table.length, {name: np.dtype(np.int64)}, fill)])


def filter_rows(table: Table, name: str, predicate: Callable[[np.ndarray], np.ndarray]) -> Table:
    """The rows whose column `name` satisfies `predicate`. The column is read now, and one bit is kept for each row."""

    def fill(first_row: int, packed_mask: np.ndarray, out: Arrays, rows: slice) -> None:
        indices = np.flatnonzero(np.unpackbits(packed_mask))[rows] + first_row
        for key, values in table.read(out, slice(indices[0], indices[-1] + 1)).items():
            out[key][...] = values[indices - indices[0]]

    batches = []
    for rows in split_rows(table.length, BATCH_ROWS // 4):
        mask = predicate(table.read_column(name, rows))
        batches.append(replace(table, length=int(mask.sum()), fill=partial(fill, rows.start, np.packbits(mask))))
    return table if sum(batch.length for batch in batches) == table.length else concatenate_tables(batches)
