"""Gadget snapshots, binary and HDF5, SWIFT snapshots, and Gadget-4's group catalogues."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from largerecon.errors import InputError, parse_number
from largerecon.formats import hdf5
from largerecon.formats.binary import FileArray, read_scalar, require_size
from largerecon.formats.gadget_header import get_length_unit, get_metadata, get_scales, read_hdf5_header
from largerecon.formats.shards import find_shard_sets, get_only_path, list_shards, require_row_count
from largerecon.tables.headers import Header
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Table, concatenate_tables, merge_columns, wrap_arrays

CRITICAL_DENSITY = 27.7537  # in 1e10 Msun/h per (Mpc/h)³
# A binary file starts with the length of a label or of the header.
_BINARY_SIGNATURES = tuple(np.array(length, dtype).tobytes() for length in (8, 256) for dtype in ("<u4", ">u4"))
_BINARY_HEADER = np.dtype(
    {
        "names": ["counts", "MassTable", "Time", "Redshift", "totals", "files", "BoxSize", "Omega0"],
        "formats": ["6u4", "6f8", "f8", "f8", "6u4", "i4", "f8", "f8"],
        "offsets": [0, 24, 72, 80, 96, 124, 128, 136],
        "itemsize": 256,
    }
)
_BLOCK_COLUMNS = {"POS": ("Coordinates", "f", (3,)), "VEL": ("Velocities", "f", (3,)), "ID": ("ParticleIDs", "u", ())}
_SNAPSHOT_ROLES = {"position": "Coordinates", "velocity": "Velocities", "mass": "Masses"}
_GROUP_ROLES = {"position": "GroupPos", "velocity": "GroupVel", "mass": "GroupMass"}
_EMPTY_TABLE = Table(0, {}, lambda out, rows: None)


@dataclass(frozen=True)
class _Shard:
    header: Header
    table: Table
    file_count: int
    total_rows: int


def _find_unsharded_files(directory: Path) -> dict[str, Path]:
    return {path.name: path for name in ("fof", "snap") for path in sorted(directory.glob(f"{name}*.hdf5"))}


def recognize(path: Path, prefix: bytes) -> bool:
    if path.is_dir():
        return bool(_find_unsharded_files(path)) and not find_shard_sets(path)
    header = hdf5.read_attrs(path, prefix, "Header")
    return prefix.startswith(_BINARY_SIGNATURES) or "Ngroups_ThisFile" in header or "NumPart_ThisFile" in header


def _parse_particle_type(options: ReadOptions) -> int:
    digits = str(1 if options.table is None else options.table).lower().strip("/").removeprefix("parttype")
    if not digits.isdigit():
        raise InputError(f"table must be a particle type such as PartType1, not {options.table!r}")
    return int(digits)


def _get_count(counts: np.ndarray, particle_type: int) -> int:
    return int(counts[particle_type]) if particle_type < len(counts) else 0


def _add_header_mass(table: Table, header: Header, particle_type: int) -> Table:
    """If all particles have the same mass, only the header states it."""
    if not table.length or "Masses" in table.dtypes or "MassTable" not in header:
        return table
    mass = np.float32(header["MassTable"][particle_type])
    return merge_columns([table, wrap_arrays({"Masses": np.broadcast_to(mass, table.length)})]) if mass else table


def _index_blocks(path: Path) -> tuple[Literal["<", ">"], dict[str, tuple[int, int]]]:
    """The byte order, and the offset and size of each block. Format 1 has no labels, but a fixed order."""
    blocks: dict[str, tuple[int, int]] = {}
    default_labels, file_size = iter(["HEAD", "POS", "VEL", "ID", "MASS"]), path.stat().st_size
    with path.open("rb") as file:
        signature = file.read(4)
        byte_order: Literal["<", ">"] = "<" if any(signature[:2]) else ">"
        has_labels, label = 8 in signature, None
        file.seek(0)
        while file.tell() < file_size and len(blocks) < 100:
            size, start = int(read_scalar(file, f"{byte_order}u4")), file.tell()
            require_size(file_size, start + size + 4)
            name = file.read(4).decode("latin-1").strip()
            file.seek(start + size)
            if read_scalar(file, f"{byte_order}u4") != size:
                raise InputError("is damaged, or has an unknown format: it starts like a Gadget file, but is not one")
            if has_labels and label is None:
                label = name
                continue
            label = label or next(default_labels, None)
            if label is None or label in blocks:
                break
            blocks[label], label = (start, size), None
    return byte_order, blocks


def _open_binary_shard(particle_type: int, path: Path) -> _Shard:
    byte_order, blocks = _index_blocks(path)
    if blocks.get("HEAD", (0, 0))[1] != _BINARY_HEADER.itemsize:
        raise InputError("has an unknown format: it starts like a Gadget file, but has no Gadget header")
    record = np.fromfile(path, _BINARY_HEADER.newbyteorder(byte_order), 1, offset=blocks["HEAD"][0])[0]
    header = {name: record[name] for name in _BINARY_HEADER.names or ()}
    counts = header["counts"].astype(np.int64)
    row_count = _get_count(counts, particle_type)

    def open_block(label: str, name: str, kind: str, shape: tuple[int, ...]) -> Table:
        if label not in blocks:
            raise InputError(f"is truncated: it has no {label} block")
        start, size = blocks[label]
        value_counts = counts * (header["MassTable"] == 0 if label == "MASS" else math.prod(shape))
        if size not in (4 * value_counts.sum(), 8 * value_counts.sum()):
            raise InputError(f"is damaged: its {label} block does not have the size that its header implies")
        dtype = np.dtype(f"{byte_order}{kind}{size // value_counts.sum()}")
        offset = start + dtype.itemsize * int(value_counts[:particle_type].sum())
        return FileArray(partial(path.open, "rb"), offset, dtype, (row_count, *shape)).as_column(name)

    table = _EMPTY_TABLE
    if row_count:
        columns = [open_block(label, *column) for label, column in _BLOCK_COLUMNS.items()]
        if "MASS" in blocks and not header["MassTable"][particle_type]:
            columns.append(open_block("MASS", "Masses", "f", ()))
        table = _add_header_mass(merge_columns(columns), header, particle_type)
    return _Shard(header, table, int(header["files"]), _get_count(header["totals"], particle_type))


def _open_hdf5_group(path: Path, file: hdf5.Node, name: str, row_count: int) -> Table:
    table = hdf5.create_group_table(path, file[name], hdf5.get_datasets(file[name])) if row_count else _EMPTY_TABLE
    require_row_count(table.length, row_count)
    return table


def _open_hdf5_shard(options: ReadOptions, path: Path) -> _Shard:
    with hdf5.open_file(path) as file:
        header = read_hdf5_header(file, options)
        if "Ngroups_ThisFile" in header:
            if options.table is not None and options.table.lower() != "group":
                raise InputError(f"only the table Group of a group catalogue can be read, not {options.table}")
            table = _open_hdf5_group(path, file, "Group", int(header["Ngroups_ThisFile"]))
            return _Shard(header, table, int(header["NumFiles"]), int(header["Ngroups_Total"]))
        particle_type = _parse_particle_type(options)
        row_count, total_rows = (_get_count(header[f"NumPart_{key}"], particle_type) for key in ("ThisFile", "Total"))
        table = _open_hdf5_group(path, file, f"PartType{particle_type}", row_count)
    file_count = int(header.get("NumFilesPerSnapshot", 1))
    return _Shard(header, _add_header_mass(table, header, particle_type), file_count, total_rows)


def _infer_length_unit(header: Header, table: Table, options: ReadOptions) -> float | None:
    """Older headers have no unit, but the particles' mass implies one: kpc/h and Mpc/h differ by 1e9 in density."""
    box = parse_number("BoxSize", np.max(header["BoxSize"]), above=0)
    if stated_unit := get_length_unit(header):
        return stated_unit
    if options.unit is not None:
        return None
    if box > 30_000 or options.boxsize is not None:
        return 1e-3 if box > 30 * np.max(1000 if options.boxsize is None else options.boxsize) else 1.0
    if "Masses" in table.dtypes:
        density = float(table.read_sample("Masses").mean()) * table.length / box**3
        for unit in (1.0, 1e-3):
            if 1e-4 < density / unit**3 / CRITICAL_DENSITY < 1e2:
                return unit
    raise InputError(f"does not state whether its box of {box:g} is in Mpc/h or kpc/h: give unit= (--unit)")


def open_source(path: Path, options: ReadOptions) -> Source:
    if path.is_dir():
        path = get_only_path(_find_unsharded_files(path))
    with path.open("rb") as file:
        is_binary = file.read(4) in _BINARY_SIGNATURES
    open_shard: Callable[[Path], _Shard] = (
        partial(_open_binary_shard, _parse_particle_type(options)) if is_binary else partial(_open_hdf5_shard, options)
    )
    first = open_shard(path)
    paths, tables = list_shards(path, first.file_count), []
    for shard_path in paths:
        with wrap_read_errors(shard_path):
            shard = first if shard_path == path else open_shard(shard_path)
            if any(np.any(shard.header[key] != first.header[key]) for key in ("BoxSize", "Time")):
                raise InputError(f"is not from the same snapshot as {path.name}")
            tables.append(shard.table)
    table = concatenate_tables(tables)
    require_row_count(table.length % 2**32, first.total_rows % 2**32)  # Gadget-2 stores the higher bits separately
    if not table.length:
        raise InputError("has no groups, or no particles of this type: name another with table= (--table)")
    roles, velocity_exponent = (_GROUP_ROLES, -1) if "Ngroups_ThisFile" in first.header else (_SNAPSHOT_ROLES, 0.5)
    metadata = get_metadata(first.header)
    return Source(
        table,
        metadata,
        roles={role: name for role, name in roles.items() if name in table.dtypes},
        scales=get_scales(first.header, metadata["redshift"], velocity_exponent),
        unit=_infer_length_unit(first.header, table, options),
        shards=tuple(paths),
    )
