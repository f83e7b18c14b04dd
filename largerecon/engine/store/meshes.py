"""Reading and writing blocks of a mesh, whether it is a NumPy, Zarr or Dask array."""

import itertools
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self, TypeAlias, Union

import numpy as np
import zarr

from largerecon.engine.store.checksums import CHECKSUM_BYTES, compute_checksum, report_damage, verify_checksum
from largerecon.engine.store.lazy import compute_array
from largerecon.engine.store.metadata import ArrayVersion, has_checksums
from largerecon.grid import Block, Shape

if TYPE_CHECKING:
    import dask.array as da  # slow to import
    from typing_extensions import TypeIs

# A mesh, whose last three axes are x, y and z. A Dask array is only ever read.
Array: TypeAlias = Union[np.ndarray, "DiskArray", "da.Array"]
Slices = tuple[slice, ...]


def choose_chunks(shape: Shape) -> Shape:
    """Chunks of about 1 MB, thin along x because a transform holds one slab of them whole."""
    chunks = (32, 64, 128) if shape[1] * shape[2] <= 1024**2 else (16, 128, 128)
    return tuple(map(min, chunks, shape))


def is_raw(array: zarr.Array) -> bool:
    """Whether an array is laid out as ours are: each chunk a file c/i/j/k of native values, and perhaps a checksum."""
    metadata: dict[str, Any] = array.metadata.to_dict()
    layout = {"name": "default", "configuration": {"separator": "/"}}
    if metadata.get("chunk_key_encoding") != layout:
        return False
    codecs = metadata["codecs"][:-1] if has_checksums(metadata) else metadata["codecs"]
    return list(codecs) == [{"name": "bytes", "configuration": {"endian": sys.byteorder}}]


@dataclass(frozen=True)
class DiskArray:
    """A Zarr array that `is_raw`, or one component of it, by absolute path, so that any worker can open it.

    Zarr describes the array, but chunks are read and written here. Its own reads pass through one event loop for all
    threads, which made a job through a store half as fast.
    """

    path: Path
    shape: Shape
    chunks: Shape
    dtype: np.dtype
    component: tuple[int, ...] = ()
    checksum_bytes: int = CHECKSUM_BYTES  # 0 in format 1, and in most arrays of other programs
    fill_value: float | None = None  # of a chunk that has no file; None makes that an error
    version: ArrayVersion | None = None  # of a published array, which may be replaced while it is open

    @classmethod
    def from_zarr(cls, array: zarr.Array) -> Self:
        version = ArrayVersion.from_zarr(array)
        # Zarr omits a chunk that equals the fill value. Our meshes have NaN there, which is never a value.
        fill_value = None if array.dtype.kind == "f" and np.isnan(array.fill_value) else array.fill_value
        checksum_bytes = CHECKSUM_BYTES if has_checksums(array.metadata.to_dict()) else 0
        return cls(version.path, array.shape, array.chunks, array.dtype, (), checksum_bytes, fill_value, version)

    def __iter__(self) -> Iterator["DiskArray"]:
        for index in range(self.shape[0]):
            yield replace(self, shape=self.shape[1:], chunks=self.chunks[1:], component=(index,))

    @property
    def file_bytes(self) -> int:
        """The size of one chunk's file."""
        return math.prod(self.chunks) * self.dtype.itemsize + self.checksum_bytes

    def _list_overlaps(self, key: Slices) -> Iterator[tuple[str, Slices, Slices]]:
        """For each chunk that `key` touches: its file, and the overlap's slices in it and in the key's block."""
        directory = "/".join(map(str, (self.path, "c", *self.component)))
        for spans in itertools.product(*map(_split_span, key, self.chunks)):
            index, inner, outer = zip(*spans, strict=True)
            yield "/".join([directory, *map(str, index)]), inner, outer

    def _allocate_buffer(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of one chunk's file, and a view of the values among them."""
        buffer = np.empty(self.file_bytes, np.uint8)
        return buffer, np.ndarray(self.chunks, self.dtype, buffer)

    def _read_file(self, name: str, buffer: np.ndarray) -> bool:
        """Returns False for a chunk that its writer omitted."""
        try:
            with open(name, "rb", buffering=0) as file:  # noqa: PTH123
                if file.readinto(buffer.data) != buffer.nbytes:
                    report_damage(name, "is truncated")
        except FileNotFoundError:
            if self.fill_value is None:
                report_damage(name, "is missing from the store")
            return False
        if self.checksum_bytes:
            verify_checksum(name, buffer)
        return True

    def read(self, key: Slices, out: np.ndarray) -> None:
        buffer, chunk = self._allocate_buffer()
        try:
            for name, inner, outer in self._list_overlaps(key):
                out[outer] = chunk[inner] if self._read_file(name, buffer) else self.fill_value
        finally:  # last, so that it covers every chunk; and a replacement explains any error above
            if self.version:
                self.version.check_current()

    def verify_chunks(self) -> None:
        """Raise `InputError` unless every chunk is present and intact."""
        buffer, _ = self._allocate_buffer()
        for name, _, _ in self._list_overlaps(tuple(slice(0, length) for length in self.shape)):
            self._read_file(name, buffer)

    def __setitem__(self, key: Slices, values: np.ndarray) -> None:
        # Nothing locks a chunk, so two tasks that each wrote a part of one would lose data.
        for span, n, size in zip(key, self.shape, self.chunks, strict=True):
            if span.start % size or (span.stop % size and span.stop != n):
                raise RuntimeError(f"{self.path}: a write to {key} would split chunks of {self.chunks}")
        buffer, chunk = self._allocate_buffer()
        for name, inner, outer in self._list_overlaps(key):
            if values[outer].shape != self.chunks:
                buffer.fill(0)
            chunk[inner] = values[outer]
            buffer.data[chunk.nbytes :] = compute_checksum(buffer[: chunk.nbytes])
            with _create_file(name) as file:
                file.write(buffer.data)


def _create_file(name: str) -> BinaryIO:
    """Always a new inode: after a power loss, a file rewritten in place can hold its old, valid, contents."""
    try:
        return open(name, "xb")  # noqa: PTH123
    except FileExistsError:
        Path(name).unlink(missing_ok=True)
    except FileNotFoundError:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    return open(name, "wb")  # noqa: PTH123


def is_lazy_array(mesh: Array) -> "TypeIs[DiskArray | da.Array]":
    """Whether reading a block makes a copy, which counts against the memory budget."""
    return not isinstance(mesh, np.ndarray)


def _split_span(span: slice, n: int) -> Iterator[tuple[int, slice, slice]]:
    """Split a span into periods of n: each part's period, and its slices in that period and in the span."""
    for index in range(span.start // n, -(-span.stop // n)):
        start, stop = max(span.start, index * n), min(span.stop, (index + 1) * n)
        yield index, slice(start - index * n, stop - index * n), slice(start - span.start, stop - span.start)


def read_block(mesh: Array, block: Block, out: np.ndarray | None = None) -> np.ndarray:
    """The values of a block, wrapped periodically any number of times. Without `out`, it may be a view of the mesh."""
    spans_by_axis = map(_split_span, block.slices, mesh.shape[-3:])
    overlaps = [tuple(zip(*spans, strict=True))[1:] for spans in itertools.product(*spans_by_axis)]
    if out is None and len(overlaps) == 1 and isinstance(mesh, np.ndarray):
        source, _ = overlaps[0]
        return mesh[..., *source]
    out = np.empty((*mesh.shape[:-3], *block.shape), mesh.dtype) if out is None else out
    components = zip(mesh, out, strict=True) if out.ndim == 4 else [(mesh, out)]
    for component, values in components:
        for source, target in overlaps:
            if isinstance(component, DiskArray):
                component.read(source, values[target])
            else:
                values[target] = compute_array(component[source])
    return out


@contextmanager
def write_block(mesh: Array, block: Block) -> Iterator[np.ndarray]:
    """An array to fill with a block's values: the mesh's own memory, or a buffer that is then stored."""
    if isinstance(mesh, np.ndarray):
        yield mesh[block.slices]
    else:
        buffer = np.empty(block.shape, mesh.dtype)
        yield buffer
        mesh[block.slices] = buffer
