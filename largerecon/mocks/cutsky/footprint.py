"""The angular selection of a mock survey. Angles are in degrees."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ndtr

from largerecon.errors import InputError, parse_integer, parse_number, parse_range

SkyFunction = Callable[[np.ndarray, np.ndarray], Any]  # of RA and DEC
PATTERN_WAVELENGTH = 10.0  # of the completeness that a range describes
PATTERN_WAVE_COUNT = 6


def compute_directions(ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """(N, 3) unit vectors."""
    ra, dec = np.radians(ra), np.radians(dec)
    return np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])


@dataclass(frozen=True)
class SkyRectangle:
    """RA runs east from `ra_min` through `ra_width`, and may cross 360."""

    ra_min: float
    ra_width: float
    dec_min: float
    dec_max: float

    @property
    def sin_dec_range(self) -> tuple[float, float]:
        return np.sin(np.radians(self.dec_min)), np.sin(np.radians(self.dec_max))

    @property
    def solid_angle(self) -> float:
        """In steradians."""
        return float(np.radians(self.ra_width) * np.ptp(self.sin_dec_range))

    def contains(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        return ((ra - self.ra_min) % 360 <= self.ra_width) & (dec >= self.dec_min) & (dec <= self.dec_max)

    def may_overlap(self, ra: np.ndarray, dec: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """False only for the discs that lie wholly outside."""
        covers_pole = abs(dec) + radius >= 90
        ra_radius = np.degrees(np.arcsin(np.minimum(np.sin(np.radians(radius)) / np.cos(np.radians(dec)), 1)))
        overlaps_ra = covers_pole | ((ra + ra_radius - self.ra_min) % 360 <= self.ra_width + 2 * ra_radius)
        return overlaps_ra & (dec + radius >= self.dec_min) & (dec - radius <= self.dec_max)

    def draw_points(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """RA and DEC, uniform in solid angle."""
        ra = (self.ra_min + self.ra_width * rng.random(count)) % 360
        return ra, np.degrees(np.arcsin(rng.uniform(*self.sin_dec_range, count)))


@dataclass(frozen=True)
class Footprint:
    """`completeness` is the fraction of the tracers that are observed within `bounds`, and 0 in a hole."""

    bounds: SkyRectangle
    completeness: SkyFunction

    def compute_completeness(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        result, inside = np.zeros(len(ra)), self.bounds.contains(ra, dec)
        if inside.any():
            result[inside] = self.completeness(ra[inside], dec[inside])
        return result

    def estimate_effective_area(self) -> float:
        """The integral of the completeness, in steradians, to about 1%."""
        points = self.bounds.draw_points(2**14, np.random.default_rng(0))
        return self.bounds.solid_angle * float(self.compute_completeness(*points).mean())


def create_footprint(ra: Any, dec: Any, holes: int, hole_radius: float, completeness: Any, seed: int) -> Footprint:
    """From the keywords of `make_cut_sky`. `seed` determines the holes and the pattern of the completeness."""
    bounds = _parse_bounds(ra, dec)
    pattern = _parse_completeness(completeness, np.random.default_rng([seed, 5]))
    hole_count, radius = parse_integer("holes", holes), parse_number("hole_radius", hole_radius, above=0)
    if radius > 90:
        raise InputError(f"hole_radius is in degrees and at most 90, not {radius:g}")
    if not hole_count:
        return Footprint(bounds, pattern)
    centres = KDTree(compute_directions(*bounds.draw_points(hole_count, np.random.default_rng([seed, 6]))))
    return Footprint(bounds, partial(_apply_holes, pattern, centres, radius))


def _parse_bounds(ra: Any, dec: Any) -> SkyRectangle:
    if ra is None or dec is None:
        raise InputError("a cut sky needs a footprint: give the ranges ra and dec, or randoms to copy it from")
    (ra_min, ra_max), (dec_min, dec_max) = parse_range("ra", ra), parse_range("dec", dec)
    if not 0 < ra_max - ra_min <= 360:
        raise InputError(f"ra must span more than 0 and at most 360 degrees, not {ra_max - ra_min:g}")
    if not -90 <= dec_min < dec_max <= 90:
        raise InputError(f"dec must be an interval within −90 to 90 degrees, not {dec_min:g}, {dec_max:g}")
    return SkyRectangle(ra_min, ra_max - ra_min, dec_min, dec_max)


def _parse_completeness(completeness: Any, rng: np.random.Generator) -> SkyFunction:
    if callable(completeness):
        return partial(_call_validated, completeness)
    low, high = parse_range("completeness", np.repeat(completeness, 2) if np.size(completeness) == 1 else completeness)
    if not 0 < low <= high <= 1:
        raise InputError(f"completeness must be above 0 and at most 1, not {completeness!r}")
    if low == high:
        return lambda ra, dec: low
    wavevectors = rng.standard_normal((3, PATTERN_WAVE_COUNT)) * 360 / PATTERN_WAVELENGTH / 3**0.5
    return partial(_compute_pattern, wavevectors, rng.uniform(0, 2 * np.pi, PATTERN_WAVE_COUNT), low, high)


def _call_validated(completeness: SkyFunction, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    values = np.asarray(completeness(ra, dec), float)
    if values.shape not in ((), ra.shape) or not ((values >= 0) & (values <= 1)).all():
        raise InputError("completeness(ra, dec) must return one value from 0 to 1 for each point")
    return values


def _compute_pattern(
    wavevectors: np.ndarray, phases: np.ndarray, low: float, high: float, ra: np.ndarray, dec: np.ndarray
) -> np.ndarray:
    """A sum of plane waves is nearly Gaussian, so its cumulative distribution is nearly uniform in `low` to `high`."""
    waves = np.cos((compute_directions(ra, dec) @ wavevectors + phases).astype(np.float32))
    return low + (high - low) * ndtr(waves.sum(1, dtype=float) * (2 / PATTERN_WAVE_COUNT) ** 0.5)


def _apply_holes(pattern: SkyFunction, centres: KDTree, radius: float, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    chord = 2 * np.sin(np.radians(radius) / 2)
    separation, _ = centres.query(compute_directions(ra, dec), distance_upper_bound=chord)
    return pattern(ra, dec) * np.isinf(separation)
