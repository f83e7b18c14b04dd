"""Expansion and growth in flat ΛCDM, DESI's fiducial expansion, and the fiducial linear spectrum."""

from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from largerecon.errors import InputError, parse_number


@dataclass(frozen=True)
class Cosmology:
    """Flat ΛCDM without radiation. The defaults are Quijote's fiducial values."""

    omega_m: float = 0.3175
    omega_b: float = 0.049
    h: float = 0.6711
    n_s: float = 0.9624
    sigma8: float = 0.834

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, parse_number(field.name, getattr(self, field.name), above=0))
        if self.omega_m > 1:
            raise InputError(f"omega_m must be at most 1, not {self.omega_m:g}")

    @property
    def rd(self) -> float:
        """The sound horizon at the drag epoch in Mpc/h, from the fit of Aubourg et al. 2015, Eq. 16."""
        matter, baryons = self.omega_m * self.h**2, self.omega_b * self.h**2
        return self.h * 55.154 / (matter**0.25351 * baryons**0.12807)

    def efunc(self, z: float) -> float:
        """H(z) / H(0)."""
        return (self.omega_m * (1 + z) ** 3 + 1 - self.omega_m) ** 0.5

    def growth(self, z: float) -> float:
        """The linear growth factor D, which is 1 today."""
        return self._compute_growing_mode(z) / self._compute_growing_mode(0.0)

    def growth_rate(self, z: float) -> float:
        """f = dln D / dln a."""
        matter = self.omega_m * (1 + z) ** 3 / self.efunc(z) ** 2
        return matter * (2.5 / ((1 + z) * self._compute_growing_mode(z)) - 1.5)

    def _compute_growing_mode(self, z: float) -> float:
        """The growth factor that equals a during matter domination."""
        from scipy.special import hyp2f1

        return float(hyp2f1(1 / 3, 1, 11 / 6, (1 - 1 / self.omega_m) / (1 + z) ** 3)) / (1 + z)


def compute_rsd_factor(redshift: float, omega_m: float | None) -> float:
    """The redshift-space shift in Mpc/h for 1 km/s, in flat ΛCDM."""
    cosmology = Cosmology() if omega_m is None else Cosmology(omega_m=omega_m)
    return (1 + redshift) / (100 * cosmology.efunc(redshift))


def compute_desi_efunc(z: np.ndarray) -> np.ndarray:
    """H(z) / H(0) of DESI's fiducial cosmology, which is AbacusSummit's base model. Densities are Ω h²."""
    h, matter, photons, neutrino_today = 0.6736, 0.02237 + 0.1200, 2.4728e-5, 0.0006442
    massless_species = 7 / 8 * photons  # of a neutrino at the temperature of the photons
    radiation = photons + 2.0328 * massless_species * (4 / 11) ** (4 / 3)
    # The massive neutrino's energy is a Fermi-Dirac integral over momenta q, in units of its temperature.
    q, weights = np.polynomial.laguerre.laggauss(48)
    weights = weights * q**2 / (1 + np.exp(-q))
    weights *= massless_species * 0.71611**4 / (weights @ q)
    mass = neutrino_today / weights.sum()
    neutrino = np.hypot(q, mass / (1 + z[:, None])) @ weights
    vacuum = h**2 - matter - radiation - np.hypot(q, mass) @ weights
    return np.sqrt(matter * (1 + z) ** 3 + (radiation + neutrino) * (1 + z) ** 4 + vacuum) / h


@cache
def load_fiducial_table() -> np.ndarray:
    """Rows of k in h/Mpc and linear P(k) in (Mpc/h)³ at z = 0, from CAMB for the default `Cosmology`."""
    return np.loadtxt(Path(__file__).parent / "data" / "linear_pk_z0.txt")


def interpolate_power(table: np.ndarray, k: ArrayLike) -> np.ndarray:
    """P at `k` > 0 from rows of (k, P), linearly in the logarithms."""
    return np.exp(np.interp(np.log(k), *np.log(table).T))


def compute_fiducial_power(k: ArrayLike, z: float = 0.0) -> np.ndarray:
    """The linear spectrum of the default `Cosmology`."""
    return interpolate_power(load_fiducial_table(), k) * Cosmology().growth(z) ** 2
