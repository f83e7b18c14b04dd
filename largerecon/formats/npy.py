"""NumPy's `.npy` files and `.npz` archives. Pickled objects are never loaded."""

import shutil
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.recfunctions import structured_to_unstructured

from largerecon.errors import InputError
from largerecon.formats.binary import FileArray, Opener, require_size
from largerecon.formats.compression import DeflateOpener
from largerecon.tables.columns import STREAM_THRESHOLD_BYTES
from largerecon.tables.headers import get_metadata_name, is_metadata, parse_metadata
from largerecon.tables.naming import has_position, select_arrays, select_table
from largerecon.tables.source import Edit, ReadOptions, Source
from largerecon.tables.table import Table, merge_columns

NPY_SIGNATURE, ZIP_SIGNATURE = b"\x93NUMPY", b"PK"
MAX_DEFLATE_RATIO = 1032


def recognize(path: Path, prefix: bytes) -> bool:
    return prefix.startswith((NPY_SIGNATURE, ZIP_SIGNATURE))


def _parse_header(opener: Opener, start: int, size: int) -> FileArray:
    """The array of a `.npy` file that occupies `size` bytes from `start`."""
    with opener() as file:
        file.seek(start)
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        array = FileArray(opener, file.tell(), dtype, shape, is_fortran_order and len(shape) > 1)
    if not dtype.hasobject:
        require_size(size, array.end_offset - start)
    return array


def open_array(path: Path) -> FileArray:
    array = _parse_header(partial(path.open, "rb"), 0, path.stat().st_size)
    if array.dtype.hasobject:
        raise InputError("holds pickled Python objects, which are not loaded: save plain arrays")
    return array


def open_members(path: Path) -> dict[str, FileArray]:
    """The arrays of an archive, except pickled ones."""
    members = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for info in archive.infolist():
            if not info.filename.endswith(".npy"):
                continue
            file.seek(info.header_offset + 26)  # the lengths of the two fields between a zip header and its data
            start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            if info.compress_type == zipfile.ZIP_DEFLATED:
                size = min(info.file_size, MAX_DEFLATE_RATIO * info.compress_size)
                array = _parse_header(DeflateOpener(path, start, info.CRC), 0, size)
            elif info.compress_type == zipfile.ZIP_STORED:
                array = _parse_header(partial(path.open, "rb"), start, min(info.file_size, path.stat().st_size - start))
                if info.file_size <= STREAM_THRESHOLD_BYTES:
                    with archive.open(info) as member:  # reading to the end verifies the checksum
                        while member.read(2**20):
                            pass
            else:
                raise InputError("uses a compression method that NumPy does not write")
            if not array.dtype.hasobject:
                members[info.filename.removesuffix(".npy")] = array
    return members


def read_archive_metadata(members: Mapping[str, FileArray]) -> dict[str, Any]:
    header = {
        name: replace(array, shape=array.shape or (1,)).as_column(name).read_sample(name)
        for name, array in members.items()
        if get_metadata_name(name) and is_metadata(name, array.shape)
    }
    return parse_metadata(header)


def _create_table(array: FileArray) -> Table:
    """The fields of a structured array, or the numbered columns of a plain one."""
    if array.dtype.names and len(array.shape) == 1:
        return array.as_table()
    if array.dtype.names or len(array.shape) != 2 or not 3 <= array.shape[1] <= 1000:
        raise InputError(f"holds an array of shape {array.shape}, where a catalogue has named fields or (N, 3) values")
    length, width = array.shape
    if array.is_fortran_order:
        column_bytes = length * array.dtype.itemsize
        columns = [replace(array, offset=array.offset + i * column_bytes, shape=(length,)) for i in range(width)]
        return merge_columns([column.as_column(str(i)) for i, column in enumerate(columns)])
    return replace(array, dtype=np.dtype([(str(i), array.dtype) for i in range(width)]), shape=(length,)).as_table()


def _write_array(file: IO[bytes], row_dtype: np.dtype, length: int, batches: Iterable[np.ndarray]) -> None:
    header = {"descr": npy.dtype_to_descr(row_dtype.base), "fortran_order": False, "shape": (length, *row_dtype.shape)}
    npy.write_array_header_1_0(file, header)
    for batch in batches:
        file.write(batch.astype(row_dtype.base).tobytes())


def _iter_edited_rows(array: FileArray, edit: Edit) -> Iterator[np.ndarray]:
    table = _create_table(array)
    dtype = array.dtype if array.dtype.names else np.dtype(list(table.dtypes.items()))
    for rows, columns in edit.iter_batches(table, table.dtypes):
        records = np.zeros(rows.stop - rows.start, dtype)
        for name, values in columns.items():
            records[name] = values
        yield records if array.dtype.names else structured_to_unstructured(records)


def _open_npy(path: Path) -> Source:
    array = open_array(path)

    def rewrite(target: Path, edit: Edit) -> None:
        with target.open("wb") as file:
            _write_array(file, array.row_dtype, edit.length, _iter_edited_rows(array, edit))

    return Source(_create_table(array), rewrite=rewrite)


def _open_npz(path: Path, options: ReadOptions) -> Source:
    members = open_members(path)
    metadata = read_archive_metadata(members)
    arrays = {name: array for name, array in members.items() if array.shape and get_metadata_name(name) not in metadata}
    fields = {name: array.dtype.names or () for name, array in arrays.items()}
    has_member_per_column = has_position(arrays, options.columns) or (len(arrays) > 1 and not any(fields.values()))
    if has_member_per_column and options.table is None:
        names = select_arrays({name: array.shape for name, array in arrays.items()}, options.columns)
        table_member, table = None, merge_columns([arrays[name].as_column(name) for name in names])
    else:
        table_member = select_table(fields, options)
        table = _create_table(arrays[table_member])

    def rewrite(target: Path, edit: Edit) -> None:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
            for info in old.infolist():
                name, new.compression = info.filename.removesuffix(".npy"), info.compress_type
                with new.open(info.filename, "w", force_zip64=True) as file:
                    if name == table_member:
                        _write_array(file, arrays[name].row_dtype, edit.length, _iter_edited_rows(arrays[name], edit))
                    elif table_member is None and name in table.dtypes:
                        batches = (columns[name] for _, columns in edit.iter_batches(table, [name]))
                        _write_array(file, table.dtypes[name], edit.length, batches)
                    else:
                        with old.open(info) as member:
                            shutil.copyfileobj(member, file)

    return Source(table, metadata, rewrite=rewrite)


def open_source(path: Path, options: ReadOptions) -> Source:
    with path.open("rb") as file:
        is_archive = file.read(2) == ZIP_SIGNATURE
    return _open_npz(path, options) if is_archive else _open_npy(path)
