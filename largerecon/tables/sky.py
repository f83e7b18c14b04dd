"""Right ascension, declination and redshift, to and from Cartesian Mpc/h with the observer at the origin."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from largerecon.errors import InputError

MAX_REDSHIFT = 100.0
HUBBLE_DISTANCE = 2997.92458  # c / H0 in Mpc/h
INTERVAL_COUNT = 2**14
STEP = np.log1p(MAX_REDSHIFT) / INTERVAL_COUNT
NODES = np.arange(INTERVAL_COUNT + 1) * STEP  # values of u = ln(1 + z)


@dataclass(frozen=True, eq=False)
class Distances:
    """Radial comoving distance, as the `ratio` distance / ln(1 + z) at the `NODES`.

    The ratio is smooth down to z = 0, so linear interpolation has a relative error of 1e-8 everywhere.
    """

    ratio: np.ndarray
    redshift_range: tuple[float, float] = (0.0, MAX_REDSHIFT)

    def compute_distance(self, z: ArrayLike) -> np.ndarray:
        """In Mpc/h."""
        remedy = ", the range of the cosmology: cut such rows with zrange= (--zrange)"
        u = np.log1p(_require_range("redshift", z, *self.redshift_range, remedy))
        coordinate = u / STEP
        index = np.minimum(coordinate.astype(np.intp), INTERVAL_COUNT - 1)
        return u * (self.ratio[index] + (coordinate - index) * np.diff(self.ratio)[index])

    def compute_redshift(self, distance: np.ndarray) -> np.ndarray:
        return np.expm1(distance / np.interp(distance, NODES * self.ratio, self.ratio))

    def to_cartesian(self, ra: ArrayLike, dec: ArrayLike, z: ArrayLike) -> np.ndarray:
        """(N, 3) positions from degrees and redshifts."""
        ra = np.radians(_require_range("RA", ra, -360, 720, " degrees"))
        dec = np.radians(_require_range("DEC", dec, -90, 90, " degrees"))
        distance = self.compute_distance(z)
        axial_distance = distance * np.cos(dec)
        return np.array([axial_distance * np.cos(ra), axial_distance * np.sin(ra), distance * np.sin(dec)]).T

    def to_sky(self, position: np.ndarray) -> np.ndarray:
        """(N, 3) rows of RA from 0 to 360, DEC and redshift."""
        x, y, z = np.asarray(position, float).T
        axial_distance = np.hypot(x, y)
        ra, dec = np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, axial_distance))
        return np.array([ra, dec, self.compute_redshift(np.hypot(axial_distance, z))]).T


@lru_cache(8)
def tabulate_distances(efunc: Callable) -> Distances:
    """Integrate c / H(z) by Simpson's rule, where `efunc(z)` is H(z) / H(0).

    Astropy's cosmology takes 1.1 s and 60 MB to import and 15 µs for each redshift. This takes 0.04 s and 0.08 µs.
    """
    u = np.arange(2 * INTERVAL_COUNT + 1) * STEP / 2
    slope = HUBBLE_DISTANCE * np.exp(u) / efunc(np.expm1(u))
    distance = np.cumsum(slope[:-1:2] + 4 * slope[1::2] + slope[2::2]) * STEP / 6
    return Distances(np.append(HUBBLE_DISTANCE, distance / u[2::2]))


def _require_range(name: str, values: ArrayLike, minimum: float, maximum: float, message_end: str) -> np.ndarray:
    values = np.asarray(values, float)
    if values.size and not minimum <= values.min() <= values.max() <= maximum:
        invalid = values[~((values >= minimum) & (values <= maximum))].flat[0]
        raise InputError(f"a {name} of {invalid:g} is outside {minimum:g} to {maximum:g}{message_end}")
    return values
