"""The estimator of Pℓ(k), about a fixed line of sight or that of each pair's first point (Yamamoto et al. 2006)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from largerecon.backends.base import ModeBins
from largerecon.backends.binning import CROSS_INDEX
from largerecon.engine.field import Field, sum_modes, sum_radial_modes
from largerecon.stats.binning import compute_multipoles
from largerecon.stats.spectra import bin_spectra


class Assignment(NamedTuple):
    """How a field was painted."""

    order: int  # 2 for CIC, 3 for TSC, and 0 for a field that was not painted
    is_interlaced: bool = False

    def compute_window(self, node_count: int) -> np.ndarray:
        """By mode number on one axis. Without interlacing, its square is summed over aliases (Jing 2005, Eq. 20)."""
        frequency = np.fft.fftfreq(node_count)
        if self.is_interlaced or not self.order:
            return np.sinc(frequency) ** self.order
        sine2 = np.sin(np.pi * frequency) ** 2
        return np.sqrt(1 - 2 / 3 * sine2 if self.order == 2 else 1 - sine2 + 2 / 15 * sine2**2)


class Estimate(NamedTuple):
    modes: np.ndarray  # of the full complex grid in each bin, without k = 0
    k_mean: np.ndarray
    power: np.ndarray  # (k, ℓ), of plain sums over the nodes; NaN in an empty bin


@dataclass(frozen=True)
class Estimator:
    edges: np.ndarray
    ells: Sequence[int]
    direction: tuple[float, ...]  # of the line of sight; zeros where it is local
    assignment: Assignment

    def estimate_power(self, field: Field) -> Estimate:
        """Lℓ is a polynomial in μ², so Pℓ follows from the means of μⁿ |F|², where μ = k̂·r̂ is inside one transform."""
        orders, is_fixed = range(2, max(self.ells) + 1, 2), any(self.direction)
        inverse_windows = (1 / self.assignment.compute_window(n) for n in field.grid.shape)
        factors = tuple(np.array([inverse, inverse, 0 * inverse]) for inverse in inverse_windows)
        bins = ModeBins(self.edges, 1, self.direction, len(orders) * is_fixed, factors, 0.0)
        sum_in_bins, kmax = partial(bin_spectra, field.computation.backend, bins), self.edges[-1]
        sums = np.zeros((len(self.edges) - 1, 1, CROSS_INDEX + 1 + len(orders)))
        if is_fixed or not orders:
            sums += sum_modes("multipoles", sum_in_bins, [field], kmax)
        for order in () if is_fixed else orders:
            radial = np.zeros_like(sums[..., : CROSS_INDEX + 1])
            radial += sum_radial_modes(f"multipole {order}", sum_in_bins, field, order, kmax)
            # The first two are the sums of 1 and k, and the one before the cross product is that of |F|².
            sums[..., [0, 1, CROSS_INDEX, CROSS_INDEX + order // 2]] = radial[..., [0, 1, CROSS_INDEX - 1, CROSS_INDEX]]
        modes = sums[:, 0, 0]
        means = sums[:, 0] / np.where(modes, modes, np.nan)[:, None]
        return Estimate(modes.astype(np.int64), means[:, 1], compute_multipoles(means[:, CROSS_INDEX:], self.ells))
