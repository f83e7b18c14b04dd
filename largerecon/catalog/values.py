"""Checks on the values of a catalogue's columns, a batch at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from largerecon.errors import InputError
from largerecon.tables.columns import BATCH_ROWS, Column, load_columns, load_rows, split_rows

# Mpc/h by which velocities can move tracers out of their box: many of them, and a cluster's few.
TYPICAL_OVERFLOW, MAX_OVERFLOW = 30.0, 250.0
# A float64's exponent and first 3 mantissa bits index a logarithmic histogram with 8 bins for each factor of 2.
_BIN_SHIFT, _BIN_COUNT = 49, 2**14


@dataclass
class WeightStatistics:
    total: float = 0.0  # Σw
    squares: float = 0.0  # Σw²
    magnitudes: float = 0.0  # Σ|w|
    zero_count: int = 0
    minimum: tuple[float, int] = (np.inf, 0)  # the value and its first row
    maximum: tuple[float, int] = (-np.inf, 0)
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(_BIN_COUNT, np.int64))  # of |w|

    def add(self, weight: np.ndarray, first_row: int) -> None:
        weight = weight.astype(float)
        self.total += weight.sum()
        self.squares += np.square(weight).sum()
        magnitude = abs(weight)
        self.magnitudes += magnitude.sum()
        self.histogram += np.bincount(magnitude.view(np.int64) >> _BIN_SHIFT, minlength=_BIN_COUNT)
        self.zero_count += len(weight) - int(np.count_nonzero(weight))
        lowest, highest = int(weight.argmin()), int(weight.argmax())
        self.minimum = min(self.minimum, (weight[lowest], first_row + lowest))
        if weight[highest] > self.maximum[0]:
            self.maximum = weight[highest], first_row + highest

    def list_occupied_bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower edge and the row count of each bin that holds nonzero weights, in ascending order."""
        indices = np.flatnonzero(self.histogram[1:] > 0) + 1
        return (indices << _BIN_SHIFT).view(float), self.histogram[indices]


def compute_extent(position: np.ndarray) -> np.ndarray:
    """The minimum and the maximum of each coordinate: (2, 3)."""
    if not position.flags.c_contiguous:
        return np.array([[reduce(axis) for axis in position.T] for reduce in (np.min, np.max)], float)
    # NumPy reduces a wide array twenty times faster than one of three columns.
    row_count = len(position) // 512 * 512
    wide = position[:row_count].reshape(-1, 3 * 512)
    rows = [position[row_count:], *(reduce(wide, 0).reshape(-1, 3) for reduce in (np.min, np.max) if row_count)]
    return np.array([reduce(np.concatenate(rows), 0) for reduce in (np.min, np.max)], float)


class ValueChecker:
    """Raises `InputError` for values that cannot give a right result, and keeps the extent and weights that it saw."""

    def __init__(self, columns: Mapping[str, Column], boxsize: np.ndarray | None, origin: np.ndarray) -> None:
        self.columns, self.boxsize, self.origin = columns, boxsize, origin
        self.row_count = count = len(columns["position"])
        self.low, self.high = np.full(3, np.inf), np.full(3, -np.inf)
        unit_weights = WeightStatistics(count, count, count, minimum=(1, 0), maximum=(1, 0))
        self.weights = WeightStatistics() if "weight" in columns else unit_weights

    def check(self) -> None:
        for _ in self.iterate_batches():
            pass

    def iterate_batches(self) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Each checked batch. The checks that need every row follow the last."""
        for rows in split_rows(self.row_count):
            batch = load_columns(self.columns, rows)
            extent = compute_extent(batch["position"])
            for name, values in batch.items():
                if not np.isfinite(extent if name == "position" else values).all():  # a NaN shows in the extent
                    row = rows.start + np.argwhere(~np.isfinite(values))[0, 0]
                    raise InputError(f"{name} has NaN or infinite values, first in row {row}")
            self.low, self.high = np.minimum(self.low, extent[0]), np.maximum(self.high, extent[1])
            if "weight" in batch:
                self.weights.add(batch["weight"], rows.start)
            yield rows, batch
        tolerance = 1e-6 * self.weights.magnitudes
        if self.weights.total <= tolerance:
            raise InputError(f"the weights sum to {'less than zero' if self.weights.total < -tolerance else 'zero'}")
        if self.boxsize is not None:
            self._check_units(self.boxsize)

    def _check_units(self, boxsize: np.ndarray) -> None:
        low, high, extent = self.low, self.high, self.high - self.low
        found = f"positions run from {low.min():g} to {high.max():g} in a box of {boxsize.max():g} Mpc/h"
        max_offset = np.maximum(abs(low - self.origin), abs(high - self.origin))
        is_too_wide = (extent > boxsize + 2 * np.maximum(boxsize / 4, MAX_OVERFLOW)).any()
        if not is_too_wide and (extent > 1.2 * boxsize + 2 * TYPICAL_OVERFLOW).any():
            sample = load_rows(self.columns["position"], slice(min(self.row_count, BATCH_ROWS)))
            is_too_wide = (np.ptp(np.quantile(sample, [0.05, 0.95], axis=0), axis=0) > boxsize + TYPICAL_OVERFLOW).any()
        if is_too_wide and (max_offset > 50 * boxsize).any():
            raise InputError(
                f"{found}: they are evidently in kpc/h; divide them by 1000, or read them with unit=kpc/h (--unit)"
            )
        if is_too_wide or (max_offset > 2 * boxsize + MAX_OVERFLOW).any():
            raise InputError(f"{found} at origin {self.origin.tolist()}: check boxsize, origin and the unit (kpc/h?)")
        if self.row_count >= 8 and boxsize.min() >= 10 and max(-low.min(), high.max()) <= 1.5 and (extent > 0.3).all():
            raise InputError(
                f"{found}: they are evidently fractions of the box; "
                "multiply them by boxsize, or read with unit=box (--unit)"
            )
