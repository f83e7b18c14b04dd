"""Writing copies of a catalogue's files with new positions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from largerecon.catalog.catalog import Catalog
from largerecon.errors import InputError
from largerecon.formats import hdf5
from largerecon.formats.registry import open_path
from largerecon.formats.shards import get_set_name
from largerecon.tables.assembly import OpenedFile
from largerecon.tables.columns import Column, load_rows, split_rows
from largerecon.tables.headers import Header
from largerecon.tables.source import Edit, ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Arrays, Table, get_batch_rows, merge_columns, wrap_arrays
from largerecon.tables.transforms import VECTOR_ROLES, ColumnTransform, SkyFormula, apply_transforms
from largerecon.tables.weights import is_weight_name

Box = tuple[np.ndarray, np.ndarray]  # the origin and the size of a periodic box
WRITER_BYTES = 60 * 10**6  # a bound on the batches and library buffers of `ShiftedPositions`, for a table of any width
_RECORD = np.dtype([("kept", "?"), ("position", "f8", 3)])
_STANDARD_POSITION = ColumnTransform(("position",))


def estimate_writer_bytes(*catalogs: Catalog) -> int:
    """The peak memory that writing shifted copies of these catalogues' files adds to a process."""
    files = [file for catalog in catalogs for file in catalog.files]
    return WRITER_BYTES + max((file.source.estimate_footer_bytes() for file in files), default=0)


def list_source_files(catalog: Catalog, name: str) -> tuple[OpenedFile, ...]:
    """The catalogue's files. If it has none, one `OpenedFile` of its columns, named after its source or `name`."""
    total_rows = sum(file.source.table.length for file in catalog.files)
    if catalog.files and len(catalog) == (total_rows if catalog.row is None else len(catalog.row)):
        return catalog.files
    source = Source(wrap_arrays({**catalog.columns, **catalog.extra}))
    return (OpenedFile(catalog.attrs.get("source", name), source, {"position": _STANDARD_POSITION}, 0),)


def get_output_name(file: OpenedFile) -> str:
    path = Path(file.path)
    if file.source.rewrite is not None:
        return f"{path.name.removesuffix('.parquet')}.parquet" if path.is_dir() else path.name
    return f"{path.name.removesuffix('.zarr') if path.is_dir() else get_set_name(path)}.h5"


def _open_default_table(path: Path) -> Table | None:
    try:
        return open_path(path, ReadOptions()).table
    except InputError:
        return None


def _count_kept_rows(catalog: Catalog, file: OpenedFile) -> int:
    if catalog.row is None:
        return file.source.table.length
    bounds = [file.first_row, file.first_row + file.source.table.length]
    batches = (load_rows(catalog.row, rows) for rows in split_rows(len(catalog)))
    return sum(int(np.diff(np.searchsorted(batch, bounds))[0]) for batch in batches)


def resembles_shifted_copy(path: Path, catalog: Catalog, file: OpenedFile) -> bool:
    """Whether `path` has the attributes, or else the columns and row count, of a shifted copy of this `file`."""
    if file.source.rewrite is None:
        try:
            with hdf5.open_file(path) as root:
                return {"bias", "smoothing_radius", "convention"} <= set(root.attrs)
        except OSError:
            return False
    table, original = _open_default_table(path), file.source.table
    if table is None:  # a file of several tables opens only with the option `table`, and so does its copy
        return _open_default_table(Path(file.path)) is None
    has_same_columns = set(table.dtypes) == set(original.dtypes)
    return has_same_columns and table.length in (original.length, _count_kept_rows(catalog, file))


def check_writable(file: OpenedFile) -> None:
    for name in file.transforms["position"].names if file.source.rewrite else ():
        if file.source.table.dtypes[name].base.kind != "f":
            raise InputError(f"{file.path}: its column {name} holds integers, and so cannot hold shifted positions")


@dataclass(frozen=True)
class ShiftedPositions:
    """New positions in the scratch file `path`, with a record for each row of the catalogue's files.

    The scratch file lets shifts be computed in large batches, while each format writes in its own order.
    """

    path: Path
    kept_counts: list[int]  # for each file
    box: Box | None  # to wrap positions into

    @classmethod
    def save(
        cls,
        path: Path,
        files: tuple[OpenedFile, ...],
        row: Column | None,
        batches: Iterable[np.ndarray],
        box: Box | None,
    ) -> "ShiftedPositions":
        """`batches` are the positions, in order, and `row` is `Catalog.row`."""
        end_rows = np.array([file.first_row + file.source.table.length for file in files])
        kept_counts, start, previous_row = np.zeros(len(files), np.int64), 0, -1
        with path.open("wb") as scratch:
            scratch.truncate(int(end_rows[-1]) * _RECORD.itemsize)
            for position in batches:
                stop = start + len(position)
                rows = np.arange(start, stop) if row is None else load_rows(row, slice(start, stop))
                if (np.diff(rows, prepend=previous_row) <= 0).any():
                    raise InputError(f"{files[0].path}: the catalogue's rows are no longer in the file's order")
                kept_counts += np.diff(np.searchsorted(rows, end_rows), prepend=0)
                start, previous_row = stop, rows[-1]
                # The rows may be sparse, so split them into ranges of bounded size.
                splits = np.flatnonzero(np.diff(rows // get_batch_rows(_RECORD.itemsize))) + 1
                for indices, values in zip(np.split(rows, splits), np.split(position, splits), strict=True):
                    records = np.zeros(indices[-1] - indices[0] + 1, _RECORD)
                    records["kept"][indices - indices[0]] = True
                    records["position"][indices - indices[0]] = values
                    scratch.seek(indices[0] * _RECORD.itemsize)
                    scratch.write(records.data)
        return cls(path, kept_counts.tolist(), box)

    def _read_changes(
        self, first_row: int, transform: ColumnTransform, dtype: np.dtype, rows: slice
    ) -> tuple[np.ndarray, Arrays]:
        """The mask of kept rows, and their positions in the file's own columns and unit."""
        offset = (first_row + rows.start) * _RECORD.itemsize
        records = np.fromfile(self.path, _RECORD, rows.stop - rows.start, offset=offset)
        position = records["position"][records["kept"]]
        if isinstance(transform.formula, SkyFormula):
            values = transform.formula.to_sky(position)
        elif self.box is None:
            values = position / transform.scale
        else:  # rounding must not put a tracer on the upper face, which pair counters reject
            origin, size = self.box
            maximum = np.nextafter(((origin + size) / transform.scale).astype(dtype), dtype.type(-np.inf))
            values = np.minimum((origin + (position - origin) % size) / transform.scale, maximum)
        return records["kept"], transform.split_components(values)

    def write(self, index: int, file: OpenedFile, target: Path, attrs: Header) -> None:
        """Write `file` in its own format, or else as an HDF5 table that has `attrs`."""
        table, transform, rewrite = file.source.table, file.transforms["position"], file.source.rewrite
        if rewrite is None:
            table, transform = _create_standard_table(file), _STANDARD_POSITION
            rewrite = partial(hdf5.write_table, table, file.source.min_read_rows, attrs)
        dtype = min((table.dtypes[name].base for name in transform.names), key=lambda dtype: dtype.itemsize)
        read_changes = partial(self._read_changes, file.first_row, transform, dtype)
        with wrap_read_errors(file.path):
            try:
                rewrite(target, Edit(self.kept_counts[index], transform.names, read_changes))
            except OSError as error:
                raise InputError(f"its shifted copy cannot be written: {error}") from error


def _create_standard_table(file: OpenedFile) -> Table:
    """The catalogue's columns in standard units, followed by the file's other columns as they are stored."""
    table, transforms = file.source.table, file.transforms
    replaced = {name for role in VECTOR_ROLES if role in transforms for name in transforms[role].names}
    if "weight" in transforms:  # beside their product, the factors would be applied again when the copy is read
        replaced |= set(filter(is_weight_name, transforms["weight"].names))
    replaced |= {name for name in table.dtypes if name.lower() in transforms}
    others = {
        name: table.dtypes[name] for name in table.dtypes if name not in replaced and name.lower() not in transforms
    }
    return merge_columns([apply_transforms(file.path, table, transforms), replace(table, dtypes=others)])
