"""Abacus's CompaSO halos, through abacusutils."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError, import_extra, parse_choice
from largerecon.formats.shards import require_consecutive
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Arrays, Table, concatenate_tables

LIBRARY = "abacusnbody.data.compaso_halo_catalog"


def recognize(path: Path, prefix: bytes) -> bool:
    return prefix.startswith(b"#ASDF") or any(path.glob("halo_info_*.asdf")) or (path / "halo_info").is_dir()


def _load_halos(path: Path, cleaned: bool, names: tuple[str, ...]) -> Any:
    """Columns of one file. After cleaning, a halo that has merged into another has N = 0."""
    with wrap_read_errors(path), np.errstate(invalid="ignore"):
        catalog = import_extra(LIBRARY, "abacus").CompaSOHaloCatalog(path, cleaned=cleaned, fields=list({*names, "N"}))
        return catalog.halos[np.asarray(catalog.halos["N"]) > 0]


def _list_files(path: Path) -> list[Path]:
    directory = path.parent if path.is_file() else path
    if path.is_dir() and (path / "halo_info").is_dir():
        directory = path / "halo_info"
    files = sorted(file for file in directory.iterdir() if re.fullmatch(r"halo_info_\d+\.asdf", file.name))
    if not files or (path.is_file() and path not in files):
        raise InputError("has an unknown format: of ASDF files, only CompaSO's halo_info_NNN.asdf can be read")
    require_consecutive([int(file.stem.split("_")[-1]) for file in files], "halo_info_{:03d}.asdf")
    return files


def open_source(path: Path, options: ReadOptions) -> Source:
    files, halo_dtype = _list_files(path), import_extra(LIBRARY, "abacus").user_dt
    cleaned = parse_choice("table", options.table or "cleaned", ("cleaned", "uncleaned")) == "cleaned"
    if cleaned and not any((directory / "cleaning").is_dir() for directory in files[0].parents):
        raise InputError("has no cleaning directory above it: download that too, or give table=uncleaned (--table)")
    load_cached = lru_cache(2)(_load_halos)  # a file is decompressed whole, but is streamed in many batches

    def create_table(file: Path, length: int) -> Table:
        def fill(out: Arrays, rows: slice) -> None:
            load = _load_halos if rows.stop - rows.start == length else load_cached
            halos = load(file, cleaned, tuple(out))
            for name, values in out.items():
                values[...] = halos[name][rows]

        return Table(length, {name: halo_dtype[name] for name in halo_dtype.names}, fill)

    last = _load_halos(files[-1], cleaned, ("x_L2com",))
    lengths = [*(len(_load_halos(file, cleaned, ())) for file in files[:-1]), len(last)]
    header, box = last.meta, last.meta["BoxSize"]
    # No header counts the files, but they are slabs along x, and the last one ends at the face of the box.
    if len(last) and box / 2 - last["x_L2com"][:, 0].max() > box * max(3 / header["CPD"], 30 / sum(lengths)):
        raise InputError(f"is missing its last shards, from halo_info_{len(files):03d}.asdf")
    metadata = {"boxsize": box, "origin": -box / 2, "redshift": header["Redshift"], "omega_m": header["Omega_M"]}
    return Source(
        concatenate_tables(list(map(create_table, files, lengths))),
        metadata | {"space": "real", "rsd_factor": box / header["VelZSpace_to_kms"]},
        roles={"position": "x_L2com", "velocity": "v_L2com", "mass": "N"},
        unit=1.0,
        scales={"velocity": 1.0, "mass": header["ParticleMassHMsun"]},
        min_read_rows=max(lengths),
        shards=tuple(files),
    )
