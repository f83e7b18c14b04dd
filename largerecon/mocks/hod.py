"""Halo occupation: Zheng et al. 2007 (Z07), and Z07AB, which adds assembly, concentration and velocity bias."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import erfc

from largerecon.errors import InputError, parse_choice, parse_number

MODELS = ("z07", "z07ab")
# The priors of Parker et al. 2025, Table 1. All are uniform but that of a_bias.
Z07_PRIORS = {
    "log_m_min": (12, 14),
    "sigma_log_m": (0.1, 0.6),
    "log_m0": (13, 15),
    "log_m1": (13, 15),
    "alpha": (0, 1.5),
}
BIAS_PRIORS = {"eta_conc": (0.2, 2), "eta_cent": (0, 0.7), "eta_sat": (0.2, 2)}
A_BIAS_WIDTH = 0.2
MAX_SHIFT = 4.0  # dex


class Occupation(Protocol):
    def occupation(self, log_mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


def parse_parameters(hod: Any) -> None:
    """Validate the fields of an HOD's frozen dataclass, and convert them to floats in place."""
    for name in (field.name for field in fields(hod)):
        above = 0 if name in ("sigma_log_m", "eta_conc") else -math.inf
        value = parse_number(name, getattr(hod, name), above=above, minimum=-1 if name == "a_bias" else 0)
        if name.startswith("log_m") and value > 25:
            raise InputError(f"{name} is the logarithm of a mass, such as 13, not {value:g}")
        object.__setattr__(hod, name, value)
    if hod.a_bias > 1:
        raise InputError(f"a_bias must be at most 1, not {hod.a_bias:g}")


def apply_assembly_bias(
    centrals: np.ndarray, satellites: np.ndarray, gain: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    return centrals + gain * np.minimum(centrals, 1 - centrals), satellites * (1 + gain)


@dataclass(frozen=True)
class HOD:
    """How galaxies fill halos. Masses are log₁₀ of Msun/h. The last four defaults make the model Z07.

    log_m_min, sigma_log_m: the mass at which half of the halos have a central, and the width of that step.
    log_m0, log_m1, alpha: a halo has ⟨N_c⟩ ((M − M₀) / M₁)^α satellites on average.
    a_bias: from −1 to 1; above 0, the more concentrated half of the halos of a mass have more galaxies.
    eta_conc: the concentration of the satellites, over their halo's.
    eta_cent: the dispersion of each component of a central's velocity, over its halo's virial velocity.
    eta_sat: the dispersion of the satellites' velocities, over the one that the Jeans equation gives.
    """

    log_m_min: float = 13.03
    sigma_log_m: float = 0.38
    log_m0: float = 13.27
    log_m1: float = 14.08
    alpha: float = 0.76
    a_bias: float = 0.0
    eta_conc: float = 1.0
    eta_cent: float = 0.0
    eta_sat: float = 1.0

    def __post_init__(self) -> None:
        parse_parameters(self)

    @classmethod
    def draw(cls, seed: int | np.random.Generator, model: str = "z07ab") -> Self:
        """A draw from the paper's priors. `seed` is a number or a NumPy generator."""
        rng = np.random.default_rng(seed)
        values = {name: rng.uniform(*span) for name, span in Z07_PRIORS.items()}
        biases = {name: rng.uniform(*span) for name, span in BIAS_PRIORS.items()}
        a_bias = math.inf
        while abs(a_bias) > 1:
            a_bias = rng.normal(0, A_BIAS_WIDTH)
        if parse_choice("model", model, MODELS) == "z07":  # after every draw, so that both models share a seed's values
            return cls(**values)
        return cls(**values, **biases, a_bias=a_bias)

    def shifted(self, dex: float) -> Self:
        """This HOD with its three mass scales moved together."""
        return replace(self, log_m_min=self.log_m_min + dex, log_m0=self.log_m0 + dex, log_m1=self.log_m1 + dex)

    def occupation(self, log_mass: np.ndarray, side: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The mean numbers of centrals and of satellites. `side` is 1 above the median concentration and −1 below."""
        centrals = 0.5 * erfc((self.log_m_min - log_mass) / self.sigma_log_m)
        excess = 10 ** (log_mass - self.log_m1) - 10 ** (self.log_m0 - self.log_m1)
        satellites = np.where(excess > 0, centrals * abs(excess) ** self.alpha, 0)
        return apply_assembly_bias(centrals, satellites, self.a_bias * side)


class MassFunction:
    """The masses of a catalogue in narrow bins, which is all that an HOD's expected counts depend on.

    `log_mass_limit` is the logarithm of the mass below which the catalogue lacks halos.
    """

    BIN = 0.002  # dex
    DEPTH = np.arange(0.005, 3, 0.01)  # dex below the limit, at which the missing halos are counted

    def __init__(self, log_mass: np.ndarray, log_mass_limit: float) -> None:
        bins = ((log_mass - log_mass.min()) / self.BIN).astype(np.int64)
        counts = np.bincount(bins)
        self.counts, self.log_mass_limit = counts[counts > 0], log_mass_limit
        self.log_mass = np.bincount(bins, log_mass)[counts > 0] / self.counts
        # Near the masses that host these galaxies, the number of halos above M goes as 1 / M.
        self.missing_counts = (log_mass >= log_mass_limit).sum() * np.log(10) * 0.01 * 10**self.DEPTH

    def compute_expected_count(self, hod: Occupation, shift: float = 0.0) -> float:
        """The mean number of galaxies, with the HOD's mass scales moved by `shift`."""
        return float(self.counts @ np.add(*hod.occupation(self.log_mass - shift)))

    def compute_unresolved_fraction(self, hod: Occupation) -> float:
        """The fraction of the HOD's galaxies that belong in halos below the limit."""
        unresolved = float(self.missing_counts @ np.add(*hod.occupation(self.log_mass_limit - self.DEPTH)))
        return unresolved / (unresolved + self.compute_expected_count(hod)) if unresolved else 0.0

    def solve_shift(self, hod: HOD, count: float) -> float | None:
        """The shift of the mass scales that gives `count` galaxies on average, if there is one."""
        min_shift = -min(MAX_SHIFT, hod.log_m_min, hod.log_m0, hod.log_m1)
        if not self.compute_expected_count(hod, MAX_SHIFT) < count < self.compute_expected_count(hod, min_shift):
            return None

        def compute_residual(shift: float) -> float:
            return np.log((self.compute_expected_count(hod, shift) + 1) / (count + 1))

        return brentq(compute_residual, min_shift, MAX_SHIFT, xtol=1e-7)
