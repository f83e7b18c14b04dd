"""Masked values. Each container exposes the mask of a column `name` as a column `name.mask`, as Astropy stores it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from largerecon.tables.columns import Column, is_lazy
from largerecon.tables.table import Arrays, Table, merge_columns, require_unmasked

MASK_SUFFIX = ".mask"


def add_null_masks(table: Table, null_values: Mapping[str, Any]) -> Table:
    """The table, with a mask for each column in which special values mean missing, such as FITS's TNULL."""

    def fill(out: Arrays, rows: slice) -> None:
        for name, values in table.read([name.removesuffix(MASK_SUFFIX) for name in out], rows).items():
            out[name + MASK_SUFFIX][...] = np.isin(values, null_values[name])

    names = [name for name in null_values if name in table.dtypes and name + MASK_SUFFIX not in table.dtypes]
    dtypes = {name + MASK_SUFFIX: np.dtype((bool, table.dtypes[name].shape)) for name in names}
    return merge_columns([table, Table(table.length, dtypes, fill)]) if dtypes else table


def check_masks(table: Table, row_column: str, first_row: int) -> Table:
    """The table, which raises when a masked value is read. `row_column` numbers its rows from `first_row`."""
    masks = {name: name + MASK_SUFFIX for name in table.dtypes if name + MASK_SUFFIX in table.dtypes}

    def fill(out: Arrays, rows: slice) -> None:
        for name in [name for name in out if name in masks]:
            mask, row_numbers = table.read([masks[name], row_column], rows).values()
            if mask.dtype.kind in "SU":  # T in FITS, and True in ECSV
                mask = mask.astype("U1") == "T"
            require_unmasked(name, mask, row_numbers - first_row)
        table.fill(out, rows)

    return replace(table, fill=fill) if masks else table


def check_array_mask(name: str, values: Column) -> Column:
    """Raises for masked values. In a Dask array they become NaN, which the first job that reads them rejects."""
    if not is_lazy(values):
        if isinstance(values, np.ndarray) and values.ndim and np.ma.is_masked(values):
            require_unmasked(name, np.ma.getmaskarray(values), range(len(values)))
    elif np.ma.isMaskedArray(getattr(values, "_meta", None)):
        import dask.array as da

        return da.ma.filled(values.astype(float), np.nan)
    return values
