"""The occupation of emission-line galaxies: the modified high-mass-quenched model of Rocher et al. 2023."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import erfc

from largerecon.mocks.hod import MassFunction, apply_assembly_bias, parse_parameters

# Uniform priors around fits to DESI's ELGs. Only the ratio of a_s to a_c matters once a density is given.
ELG_PRIORS = {
    "log_m_c": (11.5, 11.9),
    "sigma_log_m": (0.25, 0.6),
    "gamma": (4, 8),
    "a_s": (0.005, 0.04),
    "log_m0": (11.6, 11.9),
    "alpha": (0, 1),
    "eta_conc": (0.5, 1),
    "eta_cent": (0, 0.3),
    "eta_sat": (1, 1.5),
}
MAX_SHIFT = 2.0  # dex
MAX_AMPLITUDE_FACTOR = 1000.0
MAX_SATELLITE_FRACTION = 0.5  # of a draw: above it, the centrals have saturated and the tracer is not ELG-like
MAX_FIT_ITERATIONS = 8


@dataclass(frozen=True)
class ELGHOD:
    """Centrals that prefer light halos (arXiv:2306.06319, Eq. 3.4). Masses are log₁₀ of Msun/h.

    a_c, log_m_c, sigma_log_m, gamma: with x = (log M − log M_c) / σ, a halo has a central with the probability
        A_c / (√(2π) σ) exp(−x² / 2) [1 + erf(γ x / √2)], or 1 if that is larger. γ = 0 gives a Gaussian.
    a_s, log_m0, log_m1, alpha: a halo has A_s ((M − M₀) / M₁)^α satellites on average.
    a_bias, eta_conc, eta_cent, eta_sat: as in `HOD`.
    """

    a_c: float = 0.1
    log_m_c: float = 11.7
    sigma_log_m: float = 0.4
    gamma: float = 6.0
    a_s: float = 0.02
    log_m0: float = 11.7
    log_m1: float = 13.0
    alpha: float = 0.5
    a_bias: float = 0.0
    eta_conc: float = 1.0
    eta_cent: float = 0.0
    eta_sat: float = 1.0

    def __post_init__(self) -> None:
        parse_parameters(self)

    @classmethod
    def draw(cls, seed: int | np.random.Generator) -> Self:
        """A draw from `ELG_PRIORS`. `seed` is a number or a NumPy generator."""
        rng = np.random.default_rng(seed)
        return cls(**{name: rng.uniform(*span) for name, span in ELG_PRIORS.items()})

    def shifted(self, dex: float) -> Self:
        """This HOD with its three mass scales moved together."""
        return replace(self, log_m_c=self.log_m_c + dex, log_m0=self.log_m0 + dex, log_m1=self.log_m1 + dex)

    def scale_amplitudes(self, factor: float) -> Self:
        return replace(self, a_c=self.a_c * factor, a_s=self.a_s * factor)

    def occupation(self, log_mass: np.ndarray, side: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The mean numbers of centrals and of satellites. `side` is as in `HOD.occupation`."""
        x = (log_mass - self.log_m_c) / self.sigma_log_m
        gaussian = self.a_c / (math.sqrt(2 * math.pi) * self.sigma_log_m) * np.exp(-(x**2) / 2)
        centrals = np.minimum(gaussian * erfc(-self.gamma * x / math.sqrt(2)), 1)
        excess = 10 ** (log_mass - self.log_m1) - 10 ** (self.log_m0 - self.log_m1)
        satellites = np.where(excess > 0, self.a_s * abs(excess) ** self.alpha, 0)
        return apply_assembly_bias(centrals, satellites, self.a_bias * side)


def fit_amplitudes(hod: ELGHOD, mass_function: MassFunction, count: float | None) -> ELGHOD | None:
    """`hod` with a_c and a_s scaled together to give `count` galaxies on average, if that is possible."""
    if count is None:
        return hod
    # Unsaturated centrals are proportional to their amplitude, so one evaluation serves every factor.
    minimum = 1 / MAX_AMPLITUDE_FACTOR
    centrals, satellites = hod.scale_amplitudes(minimum).occupation(mass_function.log_mass)

    def compute_residual(factor: float) -> float:
        scale = factor / minimum
        return mass_function.counts @ (np.minimum(scale * centrals, 1) + scale * satellites) - count

    if compute_residual(MAX_AMPLITUDE_FACTOR) < 0:
        return None
    return hod.scale_amplitudes(brentq(compute_residual, 0, MAX_AMPLITUDE_FACTOR))


def fit_draw(
    hod: ELGHOD, mass_function: MassFunction, count: float | None, max_unresolved: float
) -> tuple[ELGHOD, float] | None:
    """`hod` with its masses raised until its hosts are resolved and with `count` galaxies, and that shift in dex."""

    def compute_excess(dex: float, current: ELGHOD) -> float:
        # The margin ends the iteration: the centrals that a new amplitude saturates raise the fraction again.
        return mass_function.compute_unresolved_fraction(current.shifted(dex)) - 0.8 * max_unresolved

    shift = 0.0
    for _ in range(MAX_FIT_ITERATIONS):
        if compute_excess(0, hod) > 0:
            if compute_excess(MAX_SHIFT - shift, hod) > 0:
                return None
            step = brentq(compute_excess, 0, MAX_SHIFT - shift, (hod,), xtol=1e-3)
            hod, shift = hod.shifted(step), shift + step
        if (fitted := fit_amplitudes(hod, mass_function, count)) is None:
            return None
        hod = fitted
        if mass_function.compute_unresolved_fraction(hod) <= max_unresolved:
            centrals, satellites = (mass_function.counts @ mean for mean in hod.occupation(mass_function.log_mass))
            return (hod, shift) if satellites <= MAX_SATELLITE_FRACTION * (centrals + satellites) else None
    return None
