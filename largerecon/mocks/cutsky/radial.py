"""The number density of a mock survey as a function of redshift, in (h/Mpc)³."""

import os
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid

from largerecon.errors import InputError, parse_number, parse_range
from largerecon.tables.presets import PRESETS
from largerecon.tables.sky import Distances

NODE_COUNT = 2049


class Tracer(NamedTuple):
    redshifts: tuple[float, ...]
    densities: tuple[float, ...]  # in 1e-4 (h/Mpc)³, at a completeness of 1
    p0: float  # of the FKP weights, in (Mpc/h)³


# Round approximations to the shapes of DESI's samples, and not measurements.
DESI_TRACERS = {
    "desi-bgs": Tracer((0.1, 0.2, 0.35, 0.4), (5.5, 5, 5, 3.5), 7000),
    "desi-lrg": Tracer((0.4, 0.6, 0.8, 0.9, 1.0, 1.1), (5, 5.3, 5.3, 3.8, 1.4, 0.3), 10000),
    "desi-elg": Tracer((0.8, 0.9, 1.1, 1.3, 1.5, 1.6), (10, 10, 7, 5.5, 3, 1.5), 4000),
    "desi-qso": Tracer((0.8, 1.0, 1.2, 1.6, 1.8, 2.1), (0.25, 0.29, 0.36, 0.36, 0.33, 0.24), 6000),
}


@dataclass(frozen=True, eq=False)
class RadialDensity:
    """n(z) at evenly spaced redshifts, which span the survey."""

    redshifts: np.ndarray
    densities: np.ndarray
    distances: Distances

    @property
    def distance_range(self) -> np.ndarray:
        return self.distances.compute_distance(self.redshifts[[0, -1]])

    def contains(self, z: np.ndarray) -> np.ndarray:
        """The interval is open, as that of a reader's `zrange` is."""
        return (z > self.redshifts[0]) & (z < self.redshifts[-1])

    def compute_density(self, z: np.ndarray) -> np.ndarray:
        return np.interp(z, self.redshifts, self.densities)

    def compute_cumulative_counts(self) -> np.ndarray:
        """The number of tracers in a steradian below each of `redshifts`."""
        return cumulative_trapezoid(self.densities, self.distances.compute_distance(self.redshifts) ** 3 / 3, initial=0)

    def draw_redshifts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        counts = self.compute_cumulative_counts()
        return np.interp(rng.random(count) * counts[-1], counts, self.redshifts)


def create_radial_density(nz: Any, zrange: Any, density: float | None, distances: Distances) -> RadialDensity:
    """From the keywords of `make_cut_sky`."""
    if nz is None and density is None:
        raise InputError("a cut sky needs a number density: give nz, density or a DESI preset")
    table = None if nz is None or callable(nz) else _parse_table(nz)
    if zrange is None and table is None:
        raise InputError("a cut sky needs zrange, unless nz is a table or a DESI tracer's name")
    low, high = parse_range("zrange", table[[0, -1], 0] if zrange is None and table is not None else zrange)
    if not 0 <= low < high:
        raise InputError(f"zrange must be an interval of redshifts from 0 upwards, not {low:g}, {high:g}")
    redshifts = np.linspace(low, high, NODE_COUNT)
    if table is None:
        densities = np.asarray(1.0 if nz is None else nz(redshifts), float)
    elif low < table[0, 0] - 1e-9 or high > table[-1, 0] + 1e-9:
        raise InputError(f"nz covers z from {table[0, 0]:g} to {table[-1, 0]:g}, and zrange is {low:g} to {high:g}")
    else:
        densities = np.interp(redshifts, *table.T)
    is_valid = densities.shape in ((), redshifts.shape) and np.isfinite(densities).all() and densities.min() >= 0
    if not is_valid or not densities.any():
        raise InputError("nz must give one finite density for each redshift in zrange: none negative, and not all zero")
    if density is not None:
        densities = densities / densities.max() * parse_number("density", density, above=0)
    return RadialDensity(redshifts, np.broadcast_to(densities, redshifts.shape), distances)


def _parse_table(nz: Any) -> np.ndarray:
    """Rows of z and n, from a tracer's name, an array or a text file."""
    if isinstance(nz, str) and nz.lower() in DESI_TRACERS:
        tracer = DESI_TRACERS[nz.lower()]
        return np.c_[tracer.redshifts, np.multiply(tracer.densities, 1e-4)]
    if isinstance(nz, str) and nz.lower() in PRESETS:
        raise InputError(f"only {', '.join(DESI_TRACERS)} have a built-in n(z), not {nz}: give nz as a table")
    is_file = isinstance(nz, str | os.PathLike)
    name = os.fspath(nz) if is_file else "nz"
    try:
        with warnings.catch_warnings(action="ignore"):  # an empty file is refused below
            table = np.loadtxt(nz, ndmin=2) if is_file else np.array(nz, float)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be read as rows of z and n(z): {error}") from error
    if table.ndim == 2 and table.shape[1] >= 4 and len(table):
        centre, low, high, density = table.T[:4]
        if ((low < centre) & (centre < high)).all():  # the layout of DESI's and BOSS's files
            table = np.c_[np.r_[low[0], centre, high[-1]], np.pad(density, 1, "edge")]
    if table.ndim != 2 or table.shape[1] != 2 or len(table) < 2 or not (np.diff(table[:, 0]) > 0).all():
        raise InputError(
            f"{name} must have two or more rows of z and n(z), or of z, z_low, z_high and n(z), with z rising"
        )
    return table
