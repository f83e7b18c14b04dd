"""The clustering of a catalogue's sample, from counts in cells. It sets the cosmic variance that a check allows."""

from dataclasses import dataclass

import numpy as np

from largerecon.catalog.sampling import Sample

FINE_CELL, SUBDIVISIONS = 20.0, 3  # Mpc/h, and the fine cells along a coarse cell's side
FINE_VOLUME, COARSE_VOLUME = FINE_CELL**3, (SUBDIVISIONS * FINE_CELL) ** 3
# ΛCDM's largest P(k), for modes along the line of sight, over the fine cells' volume × variance.
PEAK_RATIO = 15.0
MIN_POWER, MAX_POWER_ERROR = 1.5e4, 2e5  # (Mpc/h)³; the first is the peak of unbiased tracers at z = 0.5


@dataclass(frozen=True)
class Clustering:
    """The amplitude of the data's clustering, and the volume over which it averages."""

    peak_power: float  # an upper estimate of the largest P(k), in (Mpc/h)³
    volume: float  # 1 / ∫ n̄² dV, where n̄ is the selection function and ∫ n̄ dV = 1


def _sort_by_cell(position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of (3, n) positions by cell, and the indices in it at which each fine and coarse cell starts."""
    fine = ((position - position.min(1, keepdims=True)) * (1 / FINE_CELL)).astype(np.int32)
    coarse = fine // SUBDIVISIONS
    (x, y, z), (i, j, k) = coarse.astype(np.int64), fine - SUBDIVISIONS * coarse
    keys = (x << 44) + (y << 26) + (z << 8) + (16 * i + 4 * j + k)
    order = np.argsort(keys)
    changes = np.diff(keys[order], prepend=-1), np.diff(keys[order] >> 8, prepend=-1)
    return order, np.flatnonzero(changes[0]), np.flatnonzero(changes[1])


def _count_pairs(weight: np.ndarray, starts: np.ndarray) -> float:
    """Σ wᵢwⱼ over the pairs i ≠ j that share a cell."""
    return float(np.square(np.add.reduceat(weight, starts)).sum() - np.square(weight).sum())


def estimate_selection(randoms: Sample) -> np.ndarray:
    """n̄ at each random, from the other randoms in its coarse cell."""
    order, _, starts = _sort_by_cell(randoms.position)
    cell_weight = np.repeat(np.add.reduceat(randoms.weight[order], starts), np.diff(starts, append=len(order)))
    selection = np.empty(len(order))
    selection[order] = (cell_weight - randoms.weight[order]) / COARSE_VOLUME
    return selection


def _estimate_peak_power(excess_correlation: float, shot_variance: float, volume: float) -> float:
    """From the mean correlation function in fine cells less that in coarse cells, plus twice its shot noise.

    A mismatch adds the same to both correlations, so it does not raise the variance that it is tested against.
    """
    error = shot_variance * np.sqrt(2 * volume / FINE_VOLUME)
    scale = PEAK_RATIO * FINE_VOLUME
    return max(scale * max(excess_correlation, 0) + min(2 * scale * error, MAX_POWER_ERROR), MIN_POWER)


def measure_box_clustering(data: Sample, volume: float) -> Clustering:
    order, fine, coarse = _sort_by_cell(data.position)
    weight = data.weight[order]
    excess = volume * (_count_pairs(weight, fine) / FINE_VOLUME - _count_pairs(weight, coarse) / COARSE_VOLUME)
    return Clustering(_estimate_peak_power(excess, data.shot_variance, volume), volume)


def measure_survey_clustering(data: Sample, randoms: Sample) -> Clustering:
    """With the estimator of Landy and Szalay 1993, (D − R)² / R²."""
    order, fine, coarse = _sort_by_cell(np.hstack([data.position, randoms.position]))
    signed_weight = np.concatenate([data.weight, -randoms.weight])[order]
    random_weight = np.where(order < len(data.weight), 0, signed_weight)
    # One more pair keeps the ratios finite for randoms that are too sparse to share a cell.
    fine_pairs, coarse_pairs = (_count_pairs(random_weight, s) + randoms.shot_variance**2 for s in (fine, coarse))
    excess = _count_pairs(signed_weight, fine) / fine_pairs - _count_pairs(signed_weight, coarse) / coarse_pairs
    volume = FINE_VOLUME / fine_pairs
    return Clustering(_estimate_peak_power(excess, data.shot_variance + randoms.shot_variance, volume), volume)
