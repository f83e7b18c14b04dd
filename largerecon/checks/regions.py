"""Overlapping regions of a range of three coordinates, and the sums of weights in them."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np

RESOLUTION = 128  # bins along each coordinate
BinCounts = tuple[int, int, int]
SLABS: tuple[BinCounts, ...] = ((RESOLUTION, 1, 1), (1, RESOLUTION, 1), (1, 1, RESOLUTION))
BLOCKS: BinCounts = (8, 8, 8)  # whose windows are two bins or more: single bins would be most of the work


@cache
def _make_windows(bin_count: int) -> np.ndarray:
    """Rows of a start and a stop bin: windows of each width that is a power of two, at steps of half a width."""
    widths = [2**exponent for exponent in range(bin_count == BLOCKS[0], bin_count.bit_length())]
    return np.array([(i, i + w) for w in widths for i in range(0, bin_count - w + 1, max(w // 2, 1))])


@cache
def _make_summation_matrix(bin_count: int) -> np.ndarray:
    """(bins, windows): 1 where the window contains the bin."""
    (start, stop), bins = _make_windows(bin_count).T, np.arange(bin_count)[:, None]
    return ((start <= bins) & (bins < stop)).astype(float)


@cache
def _make_bounds(histograms: tuple[BinCounts, ...]) -> np.ndarray:
    """(2, 3, regions): the lower and upper bounds, as fractions of each coordinate's range."""
    parts = []
    for shape in histograms:
        windows = [_make_windows(n) / n for n in shape]
        indices = np.indices([len(window) for window in windows]).reshape(3, -1)
        parts.append(np.stack([window[index].T for window, index in zip(windows, indices, strict=True)], 1))
    return np.concatenate(parts, -1)


@dataclass(frozen=True)
class Regions:
    """The windows of several `histograms`, over coordinates that start at `low` and span `extent`."""

    names: tuple[str, ...]
    histograms: tuple[BinCounts, ...]
    low: np.ndarray
    extent: np.ndarray
    length: np.ndarray  # `extent` in Mpc/h

    @cached_property
    def fractions(self) -> np.ndarray:
        """(3, regions): the fraction of each coordinate's range that a region spans."""
        lower, upper = _make_bounds(self.histograms)
        return upper - lower

    @cached_property
    def sides(self) -> np.ndarray:
        return self.fractions * self.length[:, None]

    def get_bounds(self, index: int) -> dict[str, tuple[float, float]]:
        """The range of each coordinate that limits a region."""
        lower, upper = self.low + _make_bounds(self.histograms)[..., index] * self.extent
        return {self.names[axis]: (lower[axis], upper[axis]) for axis in np.flatnonzero(self.fractions[:, index] < 1)}

    def find_maxima(self, values: np.ndarray) -> list[int]:
        """For each histogram, the index of the region with the largest value."""
        counts = [math.prod(len(_make_windows(n)) for n in shape) for shape in self.histograms]
        return [start + int(values[start:stop].argmax()) for start, stop in pairwise(accumulate(counts, initial=0))]

    def sum_channels(self, coordinates: np.ndarray, *channels: np.ndarray) -> np.ndarray:
        """(channels, regions): the sums over the points, whose `coordinates` are (3, n)."""
        scale = RESOLUTION * (1 - 1e-9) / self.extent
        bins, parts = ((coordinates - self.low[:, None]) * scale[:, None]).astype(np.intp), []
        for shape in self.histograms:
            index = None
            for axis_bins, bin_count in zip(bins, shape, strict=True):
                if bin_count > 1:
                    coarse = (
                        axis_bins
                        if bin_count == RESOLUTION
                        else axis_bins >> (RESOLUTION // bin_count).bit_length() - 1
                    )
                    index = coarse if index is None else index * bin_count + coarse
            assert index is not None
            sums = np.array([np.bincount(index, channel, math.prod(shape)) for channel in channels])
            for bin_count in shape:
                if bin_count > 1:  # each step moves the axis that it has summed to the end
                    sums = sums.reshape(len(channels), bin_count, -1).mT @ _make_summation_matrix(bin_count)
            parts.append(sums.reshape(len(channels), -1))
        return np.hstack(parts)
