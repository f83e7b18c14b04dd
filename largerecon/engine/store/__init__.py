"""Mesh storage: in memory, or in a Zarr store that records which work is finished."""

from largerecon.engine.store.datasets import build_variable_attrs, get_grid
from largerecon.engine.store.meshes import Array, DiskArray, choose_chunks, is_lazy_array, read_block, write_block
from largerecon.engine.store.metadata import read_attrs
from largerecon.engine.store.reading import find_store, get_array, open_run
from largerecon.engine.store.results import compute_fingerprint
from largerecon.engine.store.workspace import DiskWorkspace, Workspace
from largerecon.engine.store.writer import Output, StoreWriter

__all__ = [
    "Array",
    "DiskArray",
    "DiskWorkspace",
    "Output",
    "StoreWriter",
    "Workspace",
    "build_variable_attrs",
    "choose_chunks",
    "compute_fingerprint",
    "find_store",
    "get_array",
    "get_grid",
    "is_lazy_array",
    "open_run",
    "read_attrs",
    "read_block",
    "write_block",
]
