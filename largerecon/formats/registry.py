"""The list of formats, and opening a path with the first one that recognises it.

A format is a module with two functions:

    recognize(path: Path, prefix: bytes) -> bool
    open_source(path: Path, options: ReadOptions) -> Source

`prefix` is the start of the file after any gzip decompression, and is empty for a directory. A format imports its
library inside its functions, because every module above the matching one is imported too.
"""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from largerecon.errors import InputError
from largerecon.formats.binary import create_opener
from largerecon.formats.shards import find_first_shard
from largerecon.tables.frames import open_frame
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors

# A format that is stored in a general container, such as HDF5 or text, precedes that container.
FORMATS = [
    ".abacus",
    ".bigfile",
    ".parquet",
    ".quijote",
    ".npy",
    ".fits",
    ".gadget",
    ".nbodykit",
    ".hdf5",
    ".rockstar",
    ".abacus_hod",
    ".text",
]
PREFIX_BYTES = 1024


def _find_format(path: Path, prefix: bytes) -> ModuleType | None:
    modules = (import_module(name, __package__) for name in FORMATS)
    return next((module for module in modules if module.recognize(path, prefix)), None)


def open_path(path: Path, options: ReadOptions) -> Source:
    """Open a file, a directory, or the stem of a set of shards."""
    with wrap_read_errors(path):
        if path.is_dir() and (module := _find_format(path, b"")):
            return module.open_source(path, options)
        file_path = find_first_shard(path)
        with create_opener(file_path)() as file:
            prefix = file.read(PREFIX_BYTES)
        if module := _find_format(file_path, prefix):
            return module.open_source(file_path, options)
        if not prefix:
            raise InputError("is empty")
        raise InputError("has an unknown format: it is neither UTF-8 text nor a binary format that can be read")


def open_table(table: Any, options: ReadOptions) -> Source:
    """Open a table in memory. An h5py object is opened by its path, since its file may state the units and the box."""
    if type(table).__module__.startswith("h5py") and (path := Path(table.file.filename)).is_file():
        source = open_path(path, options if table.name == "/" else replace(options, table=table.name))
        return replace(source, rewrite=None)
    return open_frame(table)
