"""The interface of a format: the options that it receives, the `Source` that it returns, and an edit to write."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from largerecon.errors import InputError
from largerecon.tables.columns import split_rows
from largerecon.tables.table import Arrays, Table, get_batch_rows

METADATA_KEYS = ("boxsize", "origin", "redshift", "space", "los", "omega_m", "rsd_factor")


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_catalog`, which documents them."""

    boxsize: ArrayLike | None = None
    origin: ArrayLike | None = None
    redshift: float | None = None
    columns: Mapping[str, Any] | None = None
    unit: str | None = None
    table: str | None = None
    subhalos: bool = False
    preset: str | None = None
    zrange: Sequence[float] | None = None
    cosmology: object = None
    stream: bool | None = None
    omega_m: float | None = None
    h: float | None = None
    velocity_unit: str | None = None
    mass_unit: str | None = None
    is_randoms: bool | None = None  # set by `read_survey`


@dataclass(frozen=True)
class Edit:
    """`read_changes(rows)` returns the mask of the rows to keep, and the new values of `names` in the kept rows."""

    length: int  # of the edited table
    names: tuple[str, ...]
    read_changes: Callable[[slice], tuple[np.ndarray, Arrays]]

    def iter_batches(self, table: Table, names: Collection[str]) -> Iterator[tuple[slice, Arrays]]:
        """The columns `names` of the edited `table`, in batches, each with its rows in the output."""
        written_count = 0
        for rows in split_rows(table.length, get_batch_rows(sum(table.dtypes[name].itemsize for name in names))):
            keep, changed = self.read_changes(rows)
            unchanged = table.read([name for name in names if name not in changed], rows)
            output_rows = slice(written_count, written_count + int(keep.sum()))
            yield output_rows, {name: changed[name] if name in changed else unchanged[name][keep] for name in names}
            written_count = output_rows.stop


Rewrite = Callable[[Path, Edit], None]


@dataclass(frozen=True)
class Source:
    """A file or a set of shards, with its columns as they are stored. Only `table` is required.

    metadata: the values of `METADATA_KEYS` that it states. A length is in `unit`, unless it is a `Quantity`.
    default_metadata: the format's usual values, which the user may override.
    roles: columns whose meaning the format defines, in the form of the keyword `columns`.
    unit: Mpc/h in its length unit, or "box" for fractions of the box, if the format defines that.
    scales: the factors from its "velocity" and "mass" to peculiar km/s and Msun/h.
    units: the units that it states for its columns.
    comments: the free text of its header, which may also state units.
    rewrite: writes an edited copy in the same format. Without it, the copy is an HDF5 table.
    estimate_footer_bytes: returns the memory that `rewrite` needs for metadata, in addition to its batches.
    min_read_rows: the number of rows that its library loads for any read.
    shards: the files of a sharded set, all of which are read when one is named.
    lazy: whether it consists of Dask arrays, which stream at any size.
    """

    table: Table
    metadata: Mapping[str, Any] = field(default_factory=dict)
    default_metadata: Mapping[str, Any] = field(default_factory=dict)
    roles: Mapping[str, Any] = field(default_factory=dict)
    unit: float | str | None = None
    scales: Mapping[str, float] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    comments: str = ""
    rewrite: Rewrite | None = None
    estimate_footer_bytes: Callable[[], int] = lambda: 0
    min_read_rows: int = 1
    shards: tuple[Path, ...] = ()
    lazy: bool = False


@contextmanager
def wrap_read_errors(path: Path | str) -> Iterator[None]:
    """Convert any exception to an `InputError` that names `path`. Libraries raise many types for a damaged file."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(path)):
            raise
        raise InputError(f"{path}: {error}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        is_intact = isinstance(error, PermissionError | BlockingIOError | MemoryError | ImportError)
        diagnosis = "" if is_intact else ", and may be truncated or damaged"
        raise InputError(f"{path}: cannot be read{diagnosis}: {cause}") from error
