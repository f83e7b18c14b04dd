"""Halos from groups of particles, and operations on halo catalogues."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.special import ndtri

from largerecon.backends.points import PERIOD, compile_kernel
from largerecon.catalog import Catalog
from largerecon.catalog.summary import summarize_catalog
from largerecon.errors import parse_integer, parse_number
from largerecon.mocks.fof import Groups, compute_separation
from largerecon.mocks.gravity import Particles
from largerecon.tables.columns import load_rows

MASS_BIN = 0.05  # dex
CONCENTRATION_SCATTER = 0.11  # dex


def compute_median_concentration(mass: np.ndarray, z: float) -> np.ndarray:
    """The NFW concentration at the virial radius, from Dutton and Macciò 2014."""
    return 10 ** (0.537 + 0.488 * np.exp(-0.718 * max(z, 0) ** 1.08)) * (mass / 1e12) ** (-0.097 + 0.024 * z)


def _compute_quantiles_at_mass(values: np.ndarray, log_mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within each halo's mass bin, the fractions with a lower value, and with a lower or equal one."""
    bins = np.floor(log_mass / MASS_BIN).astype(np.int64)
    bins -= bins.min()
    _, ranks = np.unique(values, return_inverse=True)
    _, groups, ties = np.unique(bins * len(values) + ranks, return_inverse=True, return_counts=True)
    sizes = np.bincount(bins)
    cumulative_count = ties.cumsum()[groups] - (sizes.cumsum() - sizes)[bins]
    return (cumulative_count - ties[groups]) / sizes[bins], cumulative_count / sizes[bins]


def compute_median_split(values: np.ndarray, log_mass: np.ndarray) -> np.ndarray:
    """1 above the median at a halo's mass, and −1 below. Ties across the median get what makes a bin's sum zero."""
    low, high = _compute_quantiles_at_mass(values, log_mass)
    return np.clip((low + high - 1) / (high - low), -1, 1)


def wrap_positions(position: np.ndarray, boxsize: ArrayLike, origin: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """Positions inside the box even after rounding to `dtype`."""
    inside = (np.subtract(position, origin) % boxsize + origin).astype(dtype)
    return np.where(inside < np.add(origin, boxsize), inside, np.asarray(origin, dtype))


def measure_halos(
    particles: Particles, groups: Groups, particle_mass: float, z: float, seed: int
) -> dict[str, np.ndarray]:
    """The position, velocity, mass and concentration of each group, heaviest first."""
    counts, grid = np.diff(groups.starts), particles.grid
    centre, momentum, radius = _compute_moments(particles.points, particles.momentum, groups.rows, groups.starts)
    mass = counts * particle_mass
    # A mesh force leaves halos too diffuse for a profile fit, so only the order of their sizes is trusted.
    compactness = ndtri(np.mean(_compute_quantiles_at_mass(np.cbrt(counts) / radius, np.log10(mass)), 0))
    columns = {
        "position": wrap_positions(centre * (grid.boxsize[0] / PERIOD) + grid.origin, grid.boxsize, 0, np.float32),
        "velocity": 100 * (1 + z) * momentum,
        "mass": mass,
        "concentration": compute_median_concentration(mass, z) * 10 ** (CONCENTRATION_SCATTER * compactness),
    }
    # Groups come in order of position, which a cut through equal masses would turn into a large-scale mode.
    order = np.lexsort([np.random.default_rng([seed, 1]).random(len(counts)), -counts])
    return {name: column[order].astype(np.float32) for name, column in columns.items()}


@compile_kernel
def _compute_moments(
    points: np.ndarray, momentum: np.ndarray, rows: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each group's centre of mass, mean momentum and mean distance from that centre."""
    count = len(starts) - 1
    centre, mean_momentum, radius = np.zeros((count, 3)), np.zeros((count, 3)), np.zeros(count)
    for g in range(count):
        members = rows[starts[g] : starts[g + 1]]
        first, weight, x, y, z = points[members[0]], 1 / len(members), 0.0, 0.0, 0.0
        for row in members:
            x += weight * compute_separation(points[row].x, first.x)
            y += weight * compute_separation(points[row].y, first.y)
            z += weight * compute_separation(points[row].z, first.z)
            for axis in range(3):
                mean_momentum[g, axis] += weight * momentum[row, axis]
        centre[g, 0], centre[g, 1], centre[g, 2] = first.x + x, first.y + y, first.z + z
        for row in members:
            p = points[row]
            dx = compute_separation(p.x, first.x) - x
            dy = compute_separation(p.y, first.y) - y
            dz = compute_separation(p.z, first.z) - z
            radius[g] += weight * np.sqrt(dx * dx + dy * dy + dz * dz)
    return centre, mean_momentum, radius


def scatter_mass(halos: Catalog, scatter: float, seed: int) -> Catalog:
    """The halos with Gaussian errors of `scatter` dex in their masses, and in their weights if those are masses.

    Rows keep their order. Use `Catalog.select` afterwards to select by the noisy mass, or before to select by the true.
    """
    scatter, rng = parse_number("scatter", scatter, minimum=0), np.random.default_rng([parse_integer("seed", seed), 2])
    mass = load_rows(halos.require("mass", "mass scatter"), slice(None))
    factor = 10 ** (scatter * rng.standard_normal(len(halos)))
    total = float(np.hypot(halos.attrs.get("mass_scatter", 0), scatter))
    weight = halos.weight
    if weight is not None and summarize_catalog(halos).weighting == "mass":
        weight = weight * factor
    return replace(halos, mass=mass * factor, weight=weight, attrs={**halos.attrs, "mass_scatter": total})
