"""The positions and velocities of satellites in an NFW halo."""

import numpy as np

from largerecon.cosmology import Cosmology
from largerecon.mocks.spectrum import CRITICAL_DENSITY

GRAVITY = 4.30091727e-9  # Mpc (km/s)² / Msun
_RADII = np.geomspace(1e-5, 1e5, 2000)  # over the scale radius


def compute_virial_scales(mass: np.ndarray, cosmology: Cosmology, z: float) -> tuple[np.ndarray, np.ndarray]:
    """The comoving virial radius in Mpc/h and the circular velocity there in km/s (Bryan and Norman 1998)."""
    e2 = cosmology.efunc(z) ** 2
    x = cosmology.omega_m * (1 + z) ** 3 / e2 - 1
    density = (18 * np.pi**2 + 82 * x - 39 * x**2) * CRITICAL_DENSITY * e2
    radius = np.cbrt(3 * mass / (4 * np.pi * density))
    return radius * (1 + z), np.sqrt(GRAVITY * mass / radius)


def _compute_enclosed_mass(x: np.ndarray) -> np.ndarray:
    return np.log1p(x) - x / (1 + x)


def compute_enclosing_radius(mass_fraction: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """The fraction of the virial radius that encloses `mass_fraction` of the virial mass."""
    enclosed_mass = mass_fraction * _compute_enclosed_mass(concentration)
    return np.interp(np.sqrt(enclosed_mass), np.sqrt(_compute_enclosed_mass(_RADII)), _RADII) / concentration


def compute_dispersion(radius: np.ndarray, concentration: np.ndarray, eta_conc: float) -> np.ndarray:
    """σ of one component over the virial velocity, at a fraction of the virial radius.

    It solves the isotropic Jeans equation for tracers that are `eta_conc` times as concentrated as their halo.
    """
    y, profile = _RADII, 1 / (_RADII * (1 + _RADII) ** 2)
    weight = profile * _compute_enclosed_mass(y / eta_conc) / y  # for each unit of ln y
    pressure = (np.cumsum(weight[::-1])[::-1] - weight / 2) * np.log(y[1] / y[0])
    tracer_concentration = eta_conc * concentration
    variance = np.interp(radius * tracer_concentration, y, pressure / profile)
    return np.sqrt(variance * tracer_concentration / _compute_enclosed_mass(concentration))
