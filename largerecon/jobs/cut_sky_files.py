"""The files of a mock survey: FITS data and randoms in DESI's layout, and a store of the true linear field."""

import hashlib
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from largerecon.catalog import stored
from largerecon.catalog.summary import summarize_catalog
from largerecon.engine.store import compute_fingerprint
from largerecon.engine.store.files import check_not_input
from largerecon.engine.store.filesets import FileSet
from largerecon.errors import InputError, parse_number, resolve_path
from largerecon.jobs.grids import make_survey_grid
from largerecon.mocks.cutsky.mock import CutSky
from largerecon.mocks.cutsky.selection import SkyTable
from largerecon.tables.columns import split_rows

FITS_BLOCK_BYTES, FITS_BATCH_ROWS = 2880, 2**17


@dataclass(frozen=True)
class CutSkyOutput:
    file_set: FileSet
    store: Path
    nmesh: Any
    cellsize: float | None
    smoothing_radius: float

    @classmethod
    def prepare(
        cls,
        output_directory: str | os.PathLike,
        name: str,
        nmesh: Any,
        cellsize: float | None,
        smoothing_radius: float,
        inputs: Sequence[Path],
        overwrite: bool,
    ) -> Self:
        """Refuse files that exist, or that are among the `inputs`, before any work."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise InputError(f"name is a prefix of file names, such as LRG_NGC, not {name!r}")
        directory, radius = (
            resolve_path(output_directory),
            parse_number("smoothing_radius", smoothing_radius, minimum=0),
        )
        names = f"{name}_clustering.dat.fits", f"{name}_0_clustering.ran.fits", f"{name}_linear.zarr"
        for file_name in names:
            check_not_input(directory / file_name, inputs)
        # A real survey's files have the same names and columns, so only files with our marker are replaced.
        file_set = FileSet(directory, names[:1], names[1:2], overwrite, resembles_output=lambda path: False)
        file_set = replace(file_set, overwrite=file_set.prepare_directory())
        return cls(file_set, directory / names[2], nmesh, cellsize, radius)

    def write(self, mock: CutSky) -> None:
        """The FITS files appear together, after the store is complete."""
        data = mock.data
        summaries = [summarize_catalog(data, digest=True), summarize_catalog(mock.randoms)]
        grid = make_survey_grid(data, summaries, self.nmesh, self.cellsize, self.smoothing_radius)
        linear, linear_digest = None, None
        if mock.box_linear is not None:
            linear = mock.get_linear(grid, lazy=True)
            linear_digest = hashlib.sha256(np.ascontiguousarray(mock.box_linear).data).hexdigest()
        data_table = mock.data_table | ({} if data.mass is None else {"MASS": np.asarray(data.mass)})
        for name, column in data.extra.items():
            if name.upper() in data_table:
                raise InputError(f"the box's extra column {name} has the name of a survey's column: rename it")
            data_table[name.upper()] = np.asarray(column)
        digest = compute_fingerprint(
            data.attrs, summaries[0].digest, linear_digest, grid.shape, grid.boxsize, grid.origin
        )
        with self.file_set.stage() as staging:
            _write_fits(staging / self.file_set.data_names[0], data_table)
            _write_fits(staging / self.file_set.randoms_names[0], mock.randoms_table)
            stored.write_stored_catalog(
                self.store,
                data,
                kind="cutsky",
                attrs=data.attrs,
                digest=digest,
                linear=linear,
                overwrite=self.file_set.overwrite,
            )


def _write_fits(path: Path, columns: SkyTable) -> None:
    """Astropy encodes one batch of rows at a time, because it makes two copies of a table that it writes."""
    from astropy.io import fits  # slow to import
    from astropy.table import Table

    table = Table(columns, meta={"EXTNAME": "LSS"}, copy=False)
    header = fits.table_to_hdu(table[:1]).header
    header["NAXIS2"] = len(table)
    with path.open("wb") as file:
        file.write((fits.PrimaryHDU().header.tostring() + header.tostring()).encode())
        header_bytes = file.tell()
        for rows in split_rows(len(table), FITS_BATCH_ROWS):
            buffer = io.BytesIO()
            table[rows].write(buffer, format="fits")
            file.write(buffer.getbuffer()[header_bytes:][: (rows.stop - rows.start) * header["NAXIS1"]])
        file.write(bytes(-file.tell() % FITS_BLOCK_BYTES))
