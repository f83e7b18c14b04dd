"""Reading and rewriting Parquet files through Arrow, in bounded memory."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from largerecon.errors import InputError
from largerecon.tables.columns import split_rows
from largerecon.tables.naming import require_unique
from largerecon.tables.source import Edit, wrap_read_errors
from largerecon.tables.table import Arrays, Table, find_overlaps, get_batch_rows, require_unmasked

DECODE_ROWS = 2**17  # at a time, for any size of row group
SAMPLE_ROWS = 256
COLUMN_CHUNK_BYTES = 2500  # of metadata that the writer keeps for each column of each row group; 1900 is measured
BATCHES_PER_ROW_GROUP = 2  # the writer keeps metadata for each row group, so these are larger than other batches


def _open_file(path: Path, metadata: Any = None) -> pq.ParquetFile:
    return pq.ParquetFile(path, metadata=metadata, buffer_size=2**20, pre_buffer=False)


def _get_row_dtype(arrow_type: pa.DataType) -> np.dtype:
    """A list is assumed to be a vector, and its length is checked when it is read."""
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
        return np.dtype((_get_row_dtype(arrow_type.value_type), (getattr(arrow_type, "list_size", 3),)))
    is_numeric = pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    return np.dtype(arrow_type.to_pandas_dtype() if is_numeric else object)


def _to_numpy(name: str, column: pa.Array, shape: tuple[int, ...], first_row: int) -> np.ndarray:
    flat, row_numbers = column.flatten() if shape else column, range(first_row, first_row + len(column))
    if column.null_count:
        require_unmasked(name, np.asarray(column.is_null()), row_numbers)
    if shape and not pc.all(pc.equal(pc.list_value_length(column), shape[0])).as_py():
        raise InputError(f"the column {name} does not have {shape[0]} values in every row")
    if flat.null_count:
        require_unmasked(name, np.asarray(flat.is_null()).reshape(-1, *shape), row_numbers)
    return flat.to_numpy(zero_copy_only=False).reshape(-1, *shape)


def open_table(path: Path) -> Table:
    with wrap_read_errors(path), _open_file(path) as file:
        metadata, schema = file.metadata, file.schema_arrow
        require_unique(schema.names)
    lengths = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]

    def fill(out: Arrays, rows: slice) -> None:
        group_indices, local_rows, _ = zip(*find_overlaps(lengths, rows), strict=True)
        row_count, offset = rows.stop - rows.start, -local_rows[0].start  # of the batch, relative to `rows`
        with wrap_read_errors(path), _open_file(path, metadata) as file:
            for batch in file.iter_batches(DECODE_ROWS, list(group_indices), list(out)):
                start, stop = max(offset, 0), min(offset + len(batch), row_count)
                for name, values in out.items() if stop > start else ():
                    column = batch[name][start - offset : stop - offset]
                    values[start:stop] = _to_numpy(name, column, values.shape[1:], rows.start + start)
                offset += len(batch)
                if offset >= row_count:
                    return
            raise InputError("is damaged: it has fewer rows than its metadata state")

    return Table(sum(lengths), {field.name: _get_row_dtype(field.type) for field in schema}, fill)


def _estimate_row_bytes(path: Path) -> float:
    """The size of a decoded row. The metadata understate repeated values, and a sample may understate later rows."""
    with _open_file(path) as file:
        samples = (next(file.iter_batches(SAMPLE_ROWS, columns=[name]), None) for name in file.schema_arrow.names)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        sampled = sum(sample.nbytes / len(sample) for sample in samples if sample)
        return max([sampled, *(group.total_byte_size / group.num_rows for group in groups if group.num_rows)])


def _get_group_rows(paths: Sequence[Path]) -> int:
    return BATCHES_PER_ROW_GROUP * get_batch_rows(max(map(_estimate_row_bytes, paths)))


def estimate_footer_bytes(paths: Sequence[Path], row_count: int) -> int:
    return COLUMN_CHUNK_BYTES * pq.read_metadata(paths[0]).num_columns * math.ceil(row_count / _get_group_rows(paths))


class _ScratchColumn:
    """A column of all the files, as Arrow streams at known offsets of the scratch file.

    Arrow keeps several megabytes for each column that it is decoding, and writes a row group from all columns at once.
    So columns are decoded one at a time into the scratch file, from which small row groups are built.
    """

    def __init__(self, scratch: Any, paths: Sequence[Path], name: str, batch_rows: int) -> None:
        self.scratch, self.offsets, self.lengths = scratch, [scratch.tell()], []
        for path in paths:
            with _open_file(path) as file:
                for batch in file.iter_batches(batch_rows, columns=[name], use_threads=False):
                    with pa.ipc.new_stream(scratch, batch.schema) as stream:
                        stream.write_batch(batch)
                    self.offsets.append(scratch.tell())
                    self.lengths.append(len(batch))

    def read(self, rows: slice) -> pa.ChunkedArray:
        chunks = []
        for index, local_rows, _ in find_overlaps(self.lengths, rows):
            self.scratch.seek(self.offsets[index])
            stream = pa.ipc.open_stream(self.scratch.read(self.offsets[index + 1] - self.offsets[index]))
            chunks.append(stream.read_next_batch().column(0)[local_rows])
        return pa.chunked_array(chunks)


def _create_array(values: np.ndarray, arrow_type: pa.DataType) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values, arrow_type)
    return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel(), arrow_type.value_type), values.shape[1]).cast(
        arrow_type
    )


def rewrite_parquet(paths: Sequence[Path], schema: pa.Schema, row_count: int, target: Path, edit: Edit) -> None:
    group_rows = _get_group_rows(paths)
    # In small row groups, a dictionary of floats is slower and larger than the floats.
    encoded = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with (
        tempfile.TemporaryFile(dir=target.parent) as scratch,
        pq.ParquetWriter(target, schema, use_dictionary=encoded, memory_pool=pa.system_memory_pool()) as writer,
    ):
        copied = {name: _ScratchColumn(scratch, paths, name, group_rows) for name in {*schema.names} - {*edit.names}}
        for rows in split_rows(row_count, group_rows):
            keep, values = edit.read_changes(rows)
            arrays = {name: _create_array(values[name], schema.field(name).type) for name in edit.names}
            mask = pa.array(keep)
            arrays |= {name: column.read(rows).filter(mask) for name, column in copied.items()}
            writer.write_table(pa.table(arrays, schema))
            del arrays  # before the next row group is read
