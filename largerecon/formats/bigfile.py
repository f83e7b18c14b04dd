"""BigFile catalogues and meshes, as FastPM, MP-Gadget and nbodykit write them."""

import math
import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError, import_extra
from largerecon.formats.binary import require_size
from largerecon.formats.gadget_header import get_length_unit, get_metadata, get_scales
from largerecon.tables.headers import parse_metadata
from largerecon.tables.naming import format_names, select_arrays, select_table
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Arrays, Table, merge_columns


def recognize(path: Path, prefix: bytes) -> bool:
    return any(path.glob("*/header")) or any(path.glob("*/*/header"))


def _open_file(path: Path) -> Any:
    return import_extra("bigfile", "bigfile").File(str(path))


def _get_header(block: Any) -> dict[str, Any]:
    return {key: np.squeeze(value) for key in block.attrs if np.asarray(value := block.attrs[key]).dtype.kind in "fiub"}


def _check_files(directory: Path, block: Any) -> None:
    """The library finds a truncated or missing data file only when it reads that far."""
    files = [directory / f"{index:06X}" for index in range(block.Nfile)]
    with wrap_read_errors(directory):
        if missing := [file.name for file in files if not file.is_file()]:
            raise InputError(f"is missing the shards {format_names(missing, 3)}")
        require_size(sum(file.stat().st_size for file in files), block.size * block.dtype.itemsize)


def _open_column(path: Path, name: str, block: Any) -> Table:
    def fill(out: Arrays, rows: slice) -> None:
        with _open_file(path) as file:
            out[label][...] = file[name][rows]

    _check_files(path / name, block)
    label = posixpath.basename(name)
    return Table(block.size, {label: block.dtype}, fill)


def _get_mp_gadget_unit(header: dict[str, Any]) -> float:
    """The FoF header states no unit. Its RSDFactor is about 10 in kpc/h, which is the default, and 0.01 in Mpc/h."""
    return 1.0 if header.get("RSDFactor", 10) < 0.5 and np.max(header["BoxSize"]) <= 30_000 else 1e-3


def _apply_simulation_header(source: Source, name: str, header: dict[str, Any]) -> Source:
    """MP-Gadget stores a × v unless the header states otherwise, and FastPM counts a halo's particles."""
    metadata, columns = get_metadata(header), source.table.dtypes
    is_mp_gadget = name == "FOFGroups" or "NumFOFGroupsTotal" in header
    scales = get_scales(header, metadata["redshift"], 0 if header.get("UsePeculiarVelocity", not is_mp_gadget) else -1)
    if header.get("RSDFactor"):  # it multiplies the stored velocity
        metadata["rsd_factor"] = float(header["RSDFactor"]) / scales["velocity"]
    roles = {"position": "MassCenterPosition", "velocity": "MassCenterVelocity"} if name == "FOFGroups" else {}
    particle_mass = header["MassTable"][1] if np.size(header.get("MassTable", 0)) > 1 else header.get("M0")
    if "Mass" not in columns and "Length" in columns and particle_mass is not None:
        roles["mass"], scales["mass"] = "Length", scales["mass"] * float(particle_mass)
    elif not (name.isdigit() or name == "FOFGroups"):  # nbodykit copies the header, but gives masses in Msun/h
        del scales["mass"]
    unit = get_length_unit(header) or (_get_mp_gadget_unit(header) if is_mp_gadget else 1.0)
    return replace(source, metadata=metadata, roles=roles, scales=scales, unit=unit)


def open_source(path: Path, options: ReadOptions) -> Source:
    if not (path / "Header").is_dir() and (path.parent / "Header" / "header").is_file() and options.table is None:
        return open_source(path.parent, replace(options, table=path.name))
    with _open_file(path) as file:
        tables: dict[str, dict[str, Any]] = {}
        for name in file.blocks:
            if name.lower() not in ("header", ".") and (block := file[name]).Nfile:
                tables.setdefault(posixpath.dirname(name) or "/", {})[posixpath.basename(name)] = block
        halos = {name: blocks for name, blocks in tables.items() if name == "FOFGroups" or "Length" in blocks}
        table_name = select_table(tables if options.table else halos or tables, options)
        blocks = tables[table_name]
        names = select_arrays({name: (block.size,) for name, block in blocks.items()}, options.columns)
        table = merge_columns([_open_column(path, f"{table_name}/{name}".lstrip("/"), blocks[name]) for name in names])
        headers = [_get_header(file[name]) for name in (".", "Header", "header", table_name) if name in file.blocks]
    header = {key: value for attrs in headers for key, value in attrs.items()}
    source = Source(table, parse_metadata(header))
    is_simulation = "BoxSize" in header and header.keys() & {"Time", "ScalingFactor"}
    return _apply_simulation_header(source, table_name, header) if is_simulation else source


def read_mesh(path: Path) -> tuple[np.ndarray, dict[str, Any]] | None:
    """The values and the metadata of a mesh, or None for a path that holds none."""
    if not (path / "header").is_file() and not any(path.glob("*/header")):
        return None
    directory, block_name = (path.parent, path.name) if (path / "000000").is_file() else (path, None)
    with _open_file(directory) as file:
        names = [name for name in file.blocks if block_name in (None, name) and "ndarray.shape" in file[name].attrs]
        if len(names) > 1:
            raise InputError(f"is ambiguous, as it holds the meshes {format_names(names)}: give the path of one")
        if not names:
            return None
        block = file[names[0]]
        header = _get_header(block)
        shape = tuple(header["ndarray.shape"])
        if block.size != math.prod(shape):
            raise InputError(f"is damaged: it has {block.size} values for a mesh of {shape}")
        _check_files(directory / names[0], block)
        values = block[:].reshape(shape)
    if values.dtype.kind == "c":  # these modes are divided by the number of nodes
        from scipy.fft import irfftn

        values = irfftn(values, np.broadcast_to(header["Nmesh"], 3).tolist(), norm="forward")
    return values, parse_metadata(header)
