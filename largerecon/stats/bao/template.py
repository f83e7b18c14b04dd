"""The linear spectrum of a fit, as a smooth part and wiggles."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import gaussian_filter1d

from largerecon import cosmology as cosmology_module
from largerecon.cosmology import Cosmology, load_fiducial_table
from largerecon.errors import InputError
from largerecon.mocks.spectrum import compute_default_table

LOG_STEP, SMOOTHING_WIDTH = 0.002, 0.25  # in ln k
LOG_K = np.arange(np.log(5e-5), np.log(20), LOG_STEP)
WIGGLE_KMAX, MAX_STEP = 0.2, 0.018  # h/Mpc: the wiggles have a period of 0.06
DESI_OMEGA_M, DESI_RD = 0.3152, 99.088  # the second in Mpc/h


class LinearTheory(NamedTuple):
    """A fiducial cosmology's rows of k and P at z = 0, its sound horizon in Mpc/h, and its growth."""

    table: np.ndarray
    rd: float
    growth_model: Cosmology


@cache
def load_desi_theory() -> LinearTheory:
    table = np.loadtxt(Path(cosmology_module.__file__).parent / "data" / "desi_linear_pk_z0.txt")
    return LinearTheory(table, DESI_RD, Cosmology(omega_m=DESI_OMEGA_M))


def choose_linear_theory(cosmology: Any, has_desi_distances: bool) -> LinearTheory:
    """That of a `Cosmology`, or else DESI's if the distances are DESI's, and otherwise the default `Cosmology`'s."""
    if isinstance(cosmology, Cosmology):
        return LinearTheory(compute_default_table(cosmology, 1e-4, 10), cosmology.rd, cosmology)
    if has_desi_distances:
        return load_desi_theory()
    return LinearTheory(load_fiducial_table(), Cosmology().rd, Cosmology())


@dataclass(frozen=True)
class Template:
    """Values at `LOG_K`."""

    smooth: np.ndarray
    wiggles: np.ndarray

    @classmethod
    def from_table(cls, table: np.ndarray, kmin: float, kmax: float) -> Self:
        """The table must cover `kmin` to `kmax`. Beyond its ends, it continues as a power law."""
        from scipy.interpolate import CubicSpline

        if table[0, 0] > kmin * (1 + 1e-6) or table[-1, 0] < kmax * (1 - 1e-6):
            raise InputError(
                f"spectrum covers k from {table[0, 0]:.3g} to {table[-1, 0]:.3g} h/Mpc, and the fit needs "
                f"{kmin:.3g} to {kmax:.3g}: give a wider table"
            )
        steps = np.diff(table[:, 0])[table[:-1, 0] < WIGGLE_KMAX]
        if steps.max(initial=0) > MAX_STEP:
            raise InputError(
                f"spectrum has steps of {steps.max():.2g} h/Mpc below k = {WIGGLE_KMAX:g}, and its wiggles need "
                f"{MAX_STEP:g} or less: give a finer table"
            )
        log_k, log_power = np.log(table).T
        spline, inside = CubicSpline(log_k, log_power), LOG_K.clip(log_k[0], log_k[-1])
        # Each slope is over the smoothing's width, so that a wiggle at the end does not set it.
        low, high = ((spline(end + step) - spline(end)) / step for end, step in ((log_k[0], 0.3), (log_k[-1], -0.3)))
        extended = spline(inside) + (LOG_K - inside) * np.where(inside > LOG_K, low, high)
        smooth = np.exp(gaussian_filter1d(extended, SMOOTHING_WIDTH / LOG_STEP, mode="nearest"))
        return cls(smooth, np.exp(extended) - smooth)

    def compute_smooth(self, k: np.ndarray) -> np.ndarray:
        return _interpolate(self.smooth, k)

    def compute_wiggles(self, k: np.ndarray) -> np.ndarray:
        return _interpolate(self.wiggles, k)


def _interpolate(values: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.interp(np.log(k), LOG_K, values)
