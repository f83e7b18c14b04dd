"""Arrays at known offsets of a file, which may be compressed.

Nothing is memory-mapped, because mapped pages count against the memory budget.
"""

import gzip
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from largerecon.errors import InputError
from largerecon.formats.compression import GZIP_SIGNATURE, DeflateOpener
from largerecon.tables.columns import split_rows
from largerecon.tables.table import Arrays, Table

Opener = Callable[[], Any]  # returns a seekable binary file
BUFFER_BYTES = 2**20  # stay in the CPU cache between a read and its conversion


def create_opener(path: Path) -> Opener:
    """An opener of the file's bytes, decompressed if it is a gzip file."""
    with path.open("rb") as file:
        return DeflateOpener(path) if file.read(2) == GZIP_SIGNATURE else partial(path.open, "rb")


def create_file(path: Path, like: Opener) -> Any:
    """A new binary file, which is compressed if `like` is."""
    return gzip.open(path, "wb", compresslevel=1) if isinstance(like, DeflateOpener) else path.open("wb")


def require_size(actual_bytes: int, expected_bytes: int) -> None:
    if actual_bytes < expected_bytes:
        raise InputError(f"is truncated: it has {actual_bytes} bytes where its header needs {expected_bytes}")


def read_into(file: Any, out: np.ndarray) -> np.ndarray:
    if out.size and file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
        raise InputError("is truncated: its data end early")
    return out


def read_scalar(file: Any, dtype: DTypeLike) -> Any:
    return read_into(file, np.empty(1, dtype))[0]


def iter_row_batches(file: Any, offset: int, dtype: np.dtype, rows: slice) -> Iterator[tuple[slice, np.ndarray]]:
    """`rows` of the array at `offset`, in batches that share one buffer, each with its slice relative to `rows`."""
    file.seek(offset + rows.start * dtype.itemsize)
    batches = split_rows(rows.stop - rows.start, max(BUFFER_BYTES // max(dtype.itemsize, 1), 1))
    buffer = np.empty(batches[0].stop if batches else 0, dtype)
    for batch in batches:
        yield batch, read_into(file, buffer[: batch.stop - batch.start])


def copy_bytes(source: Any, target: Any, count: int) -> None:
    for _, data in iter_row_batches(source, source.tell(), np.dtype(np.uint8), slice(0, count)):
        target.write(data.data)


@dataclass(frozen=True)
class FileArray:
    """An array that is stored contiguously from `offset`."""

    open: Opener
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    is_fortran_order: bool = False

    @property
    def end_offset(self) -> int:
        return self.offset + self.dtype.itemsize * math.prod(self.shape)

    @property
    def row_dtype(self) -> np.dtype:
        return np.dtype((self.dtype, self.shape[1:]))

    def as_column(self, name: str) -> Table:
        """The table whose only column is this array."""

        def fill(out: Arrays, rows: slice) -> None:
            with self.open() as file:
                if self.is_fortran_order:
                    for count, index in enumerate(np.ndindex(self.shape[:0:-1])):
                        offset = self.offset + count * self.shape[0] * self.dtype.itemsize
                        self._read_rows(file, offset, self.dtype, out[name][:, *index[::-1]], rows)
                else:
                    self._read_rows(file, self.offset, self.row_dtype, out[name], rows)

        return Table(self.shape[0], {name: self.row_dtype}, fill)

    def _read_rows(self, file: Any, offset: int, row_dtype: np.dtype, out: np.ndarray, rows: slice) -> None:
        if out.dtype == self.dtype and out.flags.c_contiguous:
            file.seek(offset + rows.start * row_dtype.itemsize)
            read_into(file, out)
        else:
            for batch, values in iter_row_batches(file, offset, row_dtype, rows):
                out[batch] = values
        if rows.stop == self.shape[0]:
            file.read(1)  # a compressed stream verifies its checksum at its end

    def as_table(self) -> Table:
        """The table whose columns are the fields of this structured array."""

        def fill(out: Arrays, rows: slice) -> None:
            with self.open() as file:
                for batch, records in iter_row_batches(file, self.offset, self.dtype, rows):
                    for name, values in out.items():
                        values[batch] = records[name]

        return Table(self.shape[0], {name: self.dtype[name] for name in self.dtype.names or ()}, fill)
