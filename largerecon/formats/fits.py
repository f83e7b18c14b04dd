"""FITS binary tables, plain or gzipped. Astropy parses the headers, and rows are read by offset.

Through fitsio or Astropy's memory map, batches of rows take 1.4 times the CPU time and 1.8 times the memory.
"""

import io
import re
import shutil
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError
from largerecon.formats.binary import FileArray, copy_bytes, create_file, create_opener, iter_row_batches, require_size
from largerecon.tables.headers import create_source, parse_astropy_header
from largerecon.tables.masks import add_null_masks
from largerecon.tables.naming import select_table
from largerecon.tables.source import Edit, ReadOptions, Source
from largerecon.tables.table import Arrays, Table

Hdu = Any  # of astropy.io.fits, which has no type annotations
BLOCK_BYTES = 2880


def recognize(path: Path, prefix: bytes) -> bool:
    return prefix.startswith(b"SIMPLE  =")


def _get_column_cards(hdu: Hdu, key: str) -> dict[str, Any]:
    """The values of a keyword such as TUNIT, by column name."""
    header, numbers = hdu.header, range(1, hdu.header["TFIELDS"] + 1)
    return {header.get(f"TTYPE{n}"): header[f"{key}{n}"] for n in numbers if f"{key}{n}" in header}


def _select_hdu(hdus: list[Hdu], options: ReadOptions) -> Hdu:
    tables: dict[str, Hdu] = {}
    for index, hdu in enumerate(hdus):
        if hdu.header.get("XTENSION") == "BINTABLE":
            name = str(hdu.header.get("EXTNAME", index))
            tables[str(index) if name in tables or str(index) == str(options.table) else name] = hdu
    if not tables:
        raise InputError("holds no binary table")
    return tables[select_table({name: list(_get_column_cards(hdu, "TTYPE")) for name, hdu in tables.items()}, options)]


def _parse_row_dtype(hdu: Hdu) -> np.dtype:
    # A logical is the letter T or F, which must not be read as a number.
    columns = hdu.columns
    fields = [(c.name, ("S1", c.dtype.shape) if c.format.format == "L" else columns.dtype[c.name]) for c in columns]
    dtype = np.dtype(fields).newbyteorder(">")
    if dtype.itemsize != hdu.header["NAXIS1"]:
        raise InputError(f"is damaged: its columns take {dtype.itemsize} bytes, and its rows {hdu.header['NAXIS1']}")
    return dtype


def _apply_scaling(stored: Table, hdu: Hdu) -> Table:
    """The table of physical values, which are TZERO + TSCAL × those stored, with masks for TNULL."""
    scales, zeros, nulls = (_get_column_cards(hdu, key) for key in ("TSCAL", "TZERO", "TNULL"))
    scaled = {name for name in stored.dtypes if (scales.get(name, 1), zeros.get(name, 0)) != (1, 0)}

    def fill(out: Arrays, rows: slice) -> None:
        stored.fill(out, rows)
        for name in out.keys() & scaled:
            out[name][...] = out[name] * scales.get(name, 1) + float(zeros.get(name, 0))

    dtypes = {**stored.dtypes, **{name: np.dtype((float, stored.dtypes[name].shape)) for name in scaled}}
    null_values = {  # the standard's TNULL is a stored value, and Astropy's a physical one
        name: [null * scales.get(name, 1) + zeros.get(name, 0), null]
        for name, null in nulls.items()
        if isinstance(null, int)
    }
    return add_null_masks(replace(stored, dtypes=dtypes, fill=fill), null_values)


def _parse_serialized_columns(hdu: Hdu) -> dict[str, object]:
    """Astropy's YAML among the comments, which holds the units that TUNIT cannot, such as littleh."""
    # A line that continues in the next card has a backslash after 70 characters.
    text = "".join(line[:70] if len(line) == 71 else f"{line}\n" for line in hdu.header.get("COMMENT", ()))
    match = re.search(r"--BEGIN-ASTROPY-SERIALIZED-COLUMNS--\n(.*)--END-ASTROPY", text, re.DOTALL)
    return parse_astropy_header(match[1].splitlines()) if match else {}


def open_source(path: Path, options: ReadOptions) -> Source:
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    opener = create_opener(path)
    # Astropy warns about invalid cards, which are not used, and about truncation, which is an error below.
    with warnings.catch_warnings(action="ignore", category=AstropyWarning), opener() as file:
        file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        hdus = list(fits.open(file, memmap=False, disable_image_compression=True))
        last = hdus[-1].fileinfo()
        require_size(file_size, last["datLoc"] + hdus[-1].size)
        file.seek(last["datLoc"] + last["datSpan"])
        if file.read(1).strip(b"\0 "):
            raise InputError(f"is truncated or damaged: the header of HDU {len(hdus)} cannot be read")
        hdu = _select_hdu(hdus, options)
        array = FileArray(opener, hdu.fileinfo()["datLoc"], _parse_row_dtype(hdu), (hdu.header["NAXIS2"],))
        table = _apply_scaling(array.as_table(), hdu)
        headers = hdus[0].header, hdu.header, _parse_serialized_columns(hdu), {"units": _get_column_cards(hdu, "TUNIT")}
        rewrite = partial(_rewrite, hdu.header, hdu.fileinfo()["hdrLoc"], array, table)
        return create_source(table, headers, rewrite)


def _rewrite(header: Any, header_offset: int, array: FileArray, table: Table, target: Path, edit: Edit) -> None:
    """Copy every byte except the changed values, the row count and the checksums."""
    if scaled := [name for name in edit.names if table.dtypes[name] is not array.dtype[name]]:
        raise InputError(f"its column {scaled[0]} is scaled by TSCAL or TZERO, and cannot hold new values")
    header, row_bytes, heap_bytes = header.copy(), array.dtype.itemsize, header.get("PCOUNT", 0)
    header["NAXIS2"] = edit.length
    if "THEAP" in header:
        header["THEAP"] -= (array.shape[0] - edit.length) * row_bytes
    for key in ("CHECKSUM", "DATASUM"):
        header.remove(key, ignore_missing=True)
    with array.open() as old, create_file(target, like=array.open) as new:
        copy_bytes(old, new, header_offset)
        new.write(header.tostring().encode())
        for rows, records in iter_row_batches(old, array.offset, array.dtype, slice(0, array.shape[0])):
            keep, changed = edit.read_changes(rows)
            records = records[keep]
            for name in edit.names:
                records[name] = changed[name]
            new.write(records.tobytes())
        copy_bytes(old, new, heap_bytes)  # the values of variable-length columns
        new.write(bytes(-new.tell() % BLOCK_BYTES))
        old.seek(-old.tell() % BLOCK_BYTES, io.SEEK_CUR)
        shutil.copyfileobj(old, new)
