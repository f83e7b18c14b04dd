"""The meshes, tables and finished work of a job in progress."""

import io
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import DTypeLike

from largerecon.engine.store.checksums import (
    compute_checksum,
    encode_record,
    read_record,
    report_damage,
    verify_checksum,
)
from largerecon.engine.store.meshes import Array, DiskArray
from largerecon.grid import Shape

RootRunner = Callable[[Callable[[], Any]], Any]


def run_here(action: Callable[[], Any]) -> Any:
    """The `RootRunner` of a job that has a single process."""
    return action()


@dataclass(frozen=True)
class CheckpointStore:
    """A directory that tasks on any worker can put files in. Each appears whole, and ends in its checksum."""

    path: Path

    def _write(self, name: str, *buffers: Any) -> None:
        self.path.mkdir(exist_ok=True)
        temporary_path = self.path / f"{uuid4().hex}.partial"
        with temporary_path.open("wb") as file:
            file.writelines(buffers)
        temporary_path.replace(self.path / name)

    def write_record(self, key: str, result: Any) -> None:
        self._write(f"{key}.record", encode_record(result))

    def read_records(self) -> dict[str, Any]:
        return {file.stem: read_record(file) for file in self.path.glob("*.record")}

    def put(self, key: str, table: np.ndarray) -> None:
        header, table = io.BytesIO(), np.ascontiguousarray(table)
        np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(table))
        buffers = header.getvalue(), table.reshape(-1).view(np.uint8)
        self._write(f"{key}.npy", *buffers, compute_checksum(*buffers))

    def get(self, key: str) -> np.ndarray:
        """A task reads only a part of a table, so checksums are left to `DiskSpace.verify_tables`."""
        try:
            # Copy-on-write, so that kernels see the writable type that they see in memory.
            return np.asarray(np.load(self.path / f"{key}.npy", mmap_mode="c"))
        except FileNotFoundError:
            report_damage(self.path / f"{key}.npy", "is missing from the store")


class MemoryTables:
    """The tables of a job in memory."""

    def __init__(self) -> None:
        tables: dict[str, np.ndarray] = {}
        self.put, self.get = tables.__setitem__, tables.__getitem__


Tables = CheckpointStore | MemoryTables


class Workspace:
    """A job in memory, where nothing outlives the process."""

    is_stored = False

    def allocate_array(self, name: str, shape: Shape, chunks: Shape, dtype: DTypeLike = "f4") -> Array:
        """A mesh to fill."""
        return np.empty(shape, dtype)

    def delete_array(self, name: str) -> None:
        """In memory, an array is freed with its last reference."""

    def get_tables(self, name: str) -> Tables:
        return MemoryTables()

    def get_checkpoints(self, name: str) -> CheckpointStore | None:
        """Where the tasks of a stage record that they have finished."""
        return None

    def run_step(self, name: str, action: Callable[[], Any]) -> Any:
        """Run `action` unless an earlier attempt finished it. Results are JSON."""
        return action()


class DiskWorkspace(Workspace):
    """A job in a directory, which another attempt can take up. `run_on_root` runs an action for all its processes."""

    is_stored = True

    def __init__(self, path: Path, run_on_root: RootRunner = run_here) -> None:
        self.path, self.run_on_root = path.absolute(), run_on_root
        self._results: dict[str, Any] | None = None  # of the finished steps

    def allocate_array(self, name: str, shape: Shape, chunks: Shape, dtype: DTypeLike = "f4") -> Array:
        return DiskArray(self.path / name, shape, chunks, np.dtype(dtype))

    def delete_array(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)

    def verify_tables(self) -> None:
        """Raise `InputError` unless every table of an earlier attempt is intact."""
        for file in self.path.glob("*/*.npy"):
            verify_checksum(file, memoryview(file.read_bytes()))

    def delete_scratch(self, keep: Collection[str]) -> None:
        """Delete all but the meshes named in `keep`, and the record of finished steps."""
        for entry in self.path.iterdir():
            if entry.is_dir() and entry.name not in keep and entry != self.get_checkpoints("steps").path:
                shutil.rmtree(entry)

    def get_tables(self, name: str) -> CheckpointStore:
        return CheckpointStore(self.path / name)

    def get_checkpoints(self, name: str) -> CheckpointStore:
        return CheckpointStore(self.path / f"{name}.done")

    def run_step(self, name: str, action: Callable[[], Any]) -> Any:
        steps = self.get_checkpoints("steps")
        if self._results is None:
            self._results = self.run_on_root(steps.read_records)
        if name not in self._results:
            self._results[name] = result = action()
            self.run_on_root(lambda: steps.write_record(name, result))
        return self._results[name]
