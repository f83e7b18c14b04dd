"""Selecting the most massive rows of a catalogue, in batches."""

from collections.abc import Callable
from functools import partial

import numpy as np

from largerecon.errors import InputError
from largerecon.tables.columns import Column, is_lazy, load_rows, make_lazy_column, split_rows

RADIX = 2**16


def _load_sort_keys(mass: Column, rows: slice) -> np.ndarray:
    """Integers in the order of the masses: the bit patterns of non-negative float32 values have that order."""
    values = load_rows(mass, rows).astype(np.float32)
    if not (values >= 0).all():
        raise InputError("mass has negative or NaN values")
    return abs(values).view(np.int32)


def _find_threshold(mass: Column, count: int) -> tuple[int, int, int]:
    """The minimum sort key that is kept, the number of rows with that key to keep, and the number that have it."""
    threshold = 0
    for shift in (16, 0):  # a radix selection, which neither sorts nor loads the whole column
        histogram = np.zeros(RADIX, np.int64)
        for rows in split_rows(len(mass)):
            keys = _load_sort_keys(mass, rows) >> shift
            histogram += np.bincount(keys[keys // RADIX == threshold] % RADIX, minlength=RADIX)
        digit = RADIX - 1 - int(np.searchsorted(histogram[::-1].cumsum(), count))
        count -= int(histogram[digit + 1 :].sum())
        threshold = threshold * RADIX + digit
    return threshold, count, int(histogram[digit])


def create_mass_selector(mass: Column, count: int) -> Callable[[Column], Column]:
    """A function that takes the `count` most massive rows of a column.

    Halo finders give many halos the same mass and list them by position, so taking the first of those would
    add a spurious large-scale mode. Ties are taken at even steps instead.
    """
    threshold, kept_ties, total_ties = _find_threshold(mass, count)

    def compute_mask(rows: slice, preceding_ties: int) -> tuple[np.ndarray, int]:
        keys = _load_sort_keys(mass, rows)
        mask, ties = keys > threshold, np.flatnonzero(keys == threshold)
        mask[ties] = (preceding_ties + np.arange(len(ties))) * kept_ties % total_ties < kept_ties
        return mask, len(ties)

    output_batches, inputs_by_start, kept_count, preceding_ties = [], {}, 0, 0
    for rows in split_rows(len(mass)):
        mask, tie_count = compute_mask(rows, preceding_ties)
        if mask.any():
            output_batches.append(slice(kept_count, kept_count + int(mask.sum())))
            inputs_by_start[kept_count] = rows, preceding_ties
            kept_count = output_batches[-1].stop
        preceding_ties += tie_count

    def read_batch(column: Column, batch: slice) -> np.ndarray:
        rows, preceding_ties = inputs_by_start[batch.start]
        return load_rows(column, rows)[compute_mask(rows, preceding_ties)[0]]

    def select_rows(column: Column) -> Column:
        if is_lazy(column):
            return make_lazy_column(partial(read_batch, column), output_batches, column.shape[1:], column.dtype)
        return np.concatenate([read_batch(column, batch) for batch in output_batches])

    return select_rows
