"""Regions in which the data's weight differs from the expected one by far more than cosmic variance and shot noise.

A wrong box, footprint, n(z) or weight shows as such a contrast, in a slab, a shell, a patch of sky or a block.
"""

from dataclasses import dataclass

import numpy as np

from largerecon.catalog.sampling import Sample
from largerecon.checks.clustering import (
    COARSE_VOLUME,
    Clustering,
    estimate_selection,
    measure_box_clustering,
    measure_survey_clustering,
)
from largerecon.checks.regions import BLOCKS, SLABS, Regions
from largerecon.grid import AXES, Grid

MAX_SIGNIFICANCE = 7.0  # standard deviations: among thousands of regions, valid inputs reach 5
SYSTEMATIC_ERROR = 0.02  # of any region's density, as real surveys have
TILE_SIZE = 250.0  # Mpc/h: a mock may repeat a box of this size, and then has that box's variance
EDGE_TOLERANCE = 4.0  # Mpc/h: velocities may move a layer of this depth past the edge of the randoms
CARTESIAN_HISTOGRAMS, SKY_HISTOGRAMS = (*SLABS, BLOCKS), (*SLABS, (1, 16, 16))
LATTICE_BINS, MIN_LATTICE_PLANES = 1024, 4
MIN_LATTICE_AMPLITUDE = 0.05  # of a Fourier mode of the density: a full sample's shot noise is 0.01
SKY_AXES = ("distance", "RA", "DEC")


@dataclass(frozen=True)
class Contrast:
    """The fractions of the total weight that are observed and expected in a region."""

    significance: float
    observed: float
    expected: float
    bounds: dict[str, tuple[float, float]]

    def __str__(self) -> str:
        ranges = []
        for name, limits in self.bounds.items():
            low, high = np.mod(limits, 360) if name == "RA" else limits
            ranges.append(f"{name} from {low:.4g} to {high:.4g} {'degrees' if name in SKY_AXES[1:] else 'Mpc/h'}")
        found = f"{self.observed:.1%} of the data's weight lies at {', '.join(ranges)}"
        return f"{found}, where {self.expected:.1%} is expected"


def _list_maxima(regions: Regions, *values: np.ndarray) -> list[Contrast]:
    """The most significant region of each histogram, from arrays of `Contrast`'s first three fields."""
    significance, observed, expected = values
    maxima = regions.find_maxima(significance)
    return [Contrast(significance[i], observed[i], expected[i], regions.get_bounds(i)) for i in maxima]


def choose_mismatch(contrasts: list[Contrast]) -> Contrast | None:
    """Of the contrasts that are too large, the first that is nearly the largest: simple regions are listed first."""
    threshold = max(MAX_SIGNIFICANCE, 0.6 * max(contrast.significance for contrast in contrasts))
    return next((contrast for contrast in contrasts if contrast.significance > threshold), None)


def _compute_cosmic_variance(
    clustering: Clustering, data: Sample, inverse_volume: np.ndarray, sides: np.ndarray
) -> np.ndarray:
    """An upper bound on the relative variance of the density in each region."""
    thickness = sides.min(0)
    # In a tiled mock, copies add no information, and whole periods across a slab average to the mean.
    area = np.minimum(sides, TILE_SIZE).prod(0) / np.minimum(thickness, TILE_SIZE)
    tile_volume = area * thickness * np.maximum(4 * thickness / TILE_SIZE, 1)
    shot_power = clustering.volume * data.shot_variance * data.sampled_fraction
    # A thin region averages over shorter modes too, which have less power.
    power = clustering.peak_power * np.minimum((thickness + 15) / 75, 1)
    variance = np.where(inverse_volume * tile_volume < 1, (power + shot_power) / tile_volume, power * inverse_volume)
    # The variance stops growing in regions that are smaller than the correlation length.
    return np.minimum(variance, max(8 * clustering.peak_power / COARSE_VOLUME, 1)) + SYSTEMATIC_ERROR**2


def _compute_significance(
    observed: np.ndarray, expected: np.ndarray, unit: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """The root of the negative binomial deviance, for Poisson counts of `unit` weight on a density with `variance`."""
    count, mean, shape = np.maximum(observed / unit, 1e-9), expected / unit, 1 / variance
    deviance = 2 * (count * np.log(count / mean) - (count + shape) * np.log((count + shape) / (mean + shape)))
    # The total weight is fixed, which lowers the variance of a large region.
    return np.sqrt(np.maximum(deviance, 0) / np.maximum(1 - expected, 0.5))


def _sum_data(regions: Regions, coordinates: np.ndarray, data: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Σw in each region, and Σw² / Σw: the weight of one count there."""
    if np.ptp(data.weight) == 0:
        return regions.sum_channels(coordinates, data.weight)[0], data.weight[:1]
    observed, squares = regions.sum_channels(coordinates, data.weight, data.weight**2)
    return observed, np.maximum(squares / np.maximum(observed, 1e-30), data.shot_variance)


def _is_resolved(regions: Regions, *samples: Sample) -> np.ndarray:
    """Whether each region is thicker than the gaps between planes of points, which a lattice has."""
    spacing = 0.0
    for sample in samples:
        coordinates = np.sort(sample.position[:, :: max(len(sample.weight) // 512, 1)])
        plane_counts = np.count_nonzero(np.diff(coordinates), axis=1) + 1
        spacing = max(spacing, *((coordinates[:, -1] - coordinates[:, 0]) / plane_counts))
    return regions.sides.min(0) >= 2 * spacing


def _estimate_lattice_spacing(data: Sample, grid: Grid) -> float:
    """The largest spacing of a perturbed lattice, from the Bragg peak along each axis. It is 0 for other tracers."""
    spacings = []
    for coordinates, origin, side in zip(data.position, grid.origin, grid.boxsize, strict=True):
        counts = np.histogram(coordinates, LATTICE_BINS, (origin, origin + side))[0]
        amplitudes = abs(np.fft.rfft(counts)[1:]) / len(coordinates)
        peak = int(np.argmax(amplitudes > 0.7 * amplitudes.max()))  # the fundamental, if harmonics are as strong
        # An empty slab has its power at the lowest frequencies instead.
        if peak + 1 < MIN_LATTICE_PLANES or amplitudes[peak] < max(MIN_LATTICE_AMPLITUDE, 2 * amplitudes[:peak].max()):
            return 0.0
        spacings.append(side / (peak + 1))
    return max(spacings)


def measure_box_contrasts(data: Sample, grid: Grid) -> list[Contrast]:
    """Against a uniform density in a periodic box."""
    data, boxsize = data.wrap(grid), np.array(grid.boxsize)
    regions = Regions(AXES, CARTESIAN_HISTOGRAMS, np.array(grid.origin), boxsize, boxsize)
    (observed, unit), expected = _sum_data(regions, data.position, data), regions.fractions.prod(0)
    clustering = measure_box_clustering(data, grid.volume)
    variance = _compute_cosmic_variance(clustering, data, 1 / (expected * grid.volume), regions.sides)
    significance = _compute_significance(observed, expected, unit, variance) * _is_resolved(regions, data)
    if significance.max() > MAX_SIGNIFICANCE:  # only then, so that other inputs do not pay for it
        significance *= regions.sides.min(0) >= 2 * _estimate_lattice_spacing(data, grid)
    return _list_maxima(regions, significance, observed, expected)


def _convert_to_sky(position: np.ndarray, central_ra: float) -> np.ndarray:
    """Distance, RA and DEC. RA is continuous within 180 degrees of `central_ra`."""
    x, y, z = position.astype(np.float32)
    transverse2, ra = x * x + y * y, np.degrees(np.arctan2(y, x))
    ra -= 360 * np.rint((ra - np.float32(central_ra)) / 360)
    return np.array([np.sqrt(transverse2 + z * z), ra, np.degrees(np.arctan2(z, np.sqrt(transverse2)))], float)


def _make_survey_regions(data: Sample, randoms: Sample, on_sky: bool) -> tuple[Regions, np.ndarray, np.ndarray]:
    """Regions that span both samples, and the coordinates of each sample."""
    both = [data.position, randoms.position]
    if on_sky:
        x, y, _ = randoms.position.mean(1)
        both = [_convert_to_sky(position, np.degrees(np.arctan2(y, x))) for position in both]
    low = np.minimum(*(coordinates.min(1) for coordinates in both))
    extent = np.maximum(*(coordinates.max(1) for coordinates in both)) - low + 1e-6
    if not on_sky:
        return Regions(AXES, CARTESIAN_HISTOGRAMS, low, extent, extent), both[0], both[1]
    distance, _, dec = both[1].mean(1)
    degree = np.radians(distance + 1e-6)
    length = extent * [1, degree * np.cos(np.radians(dec)), degree]
    return Regions(SKY_AXES, SKY_HISTOGRAMS, low, extent, length), both[0], both[1]


def measure_survey_contrasts(data: Sample, randoms: Sample) -> list[Contrast]:
    """Against the randoms, in sky coordinates and then in Cartesian ones. The first is the radial contrast."""
    clustering, contrasts = measure_survey_clustering(data, randoms), []
    channels = randoms.weight, randoms.weight**2, randoms.weight * estimate_selection(randoms)
    one_random = randoms.shot_variance
    for on_sky in (True, False):
        regions, data_coordinates, random_coordinates = _make_survey_regions(data, randoms, on_sky)
        observed, unit = _sum_data(regions, data_coordinates, data)
        random_weight, random_squares, selection_overlap = regions.sum_channels(random_coordinates, *channels)
        # One more random in each region makes its expected weight a gamma posterior, even where there are none.
        expected = random_weight + one_random
        random_unit = (random_squares + one_random**2) / expected
        inverse_volume = (selection_overlap + one_random**2 / COARSE_VOLUME) / expected**2
        variance = _compute_cosmic_variance(clustering, data, inverse_volume, regions.sides) + random_unit / expected
        # Where the randoms' weights are large, so are those of the data, even if the region has none.
        unit = np.maximum(unit, data.shot_variance * random_unit / one_random)
        tolerance = EDGE_TOLERANCE / regions.length[regions.fractions.argmin(0)]
        inner = observed - np.clip(observed - expected, 0, tolerance)
        significance = _compute_significance(inner, expected, unit, variance)
        # Clustering cannot put tracers in a whole slab that has no randoms. Each is then a tracer by chance alone.
        is_uncovered = (random_weight == 0) & ((regions.fractions < 1).sum(0) == 1)
        chance = np.sqrt(2 * np.maximum(inner - expected, 0) / unit * np.log1p(unit / one_random))
        significance = np.maximum(significance, chance * is_uncovered)
        contrasts += _list_maxima(regions, significance * _is_resolved(regions, data, randoms), observed, random_weight)
    return contrasts
