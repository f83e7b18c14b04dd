"""A survey's window Q_L(s) and its effective volumes, from its weighted mean density on a coarse mesh."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyfftw
import xarray as xr
from scipy.ndimage import gaussian_filter

from largerecon.engine.field import Field, coarsen_field
from largerecon.grid import Grid
from largerecon.stats.bessel import compute_bessel, compute_taper
from largerecon.stats.fields import compute_statistic
from largerecon.stats.multipoles.estimator import Assignment, Estimator
from largerecon.stats.multipoles.measurement import assign_window
from largerecon.stats.options import SpectrumOptions
from largerecon.tables.sky import Distances

WINDOW_ELLS = (0, 2, 4)
MAX_SEPARATION = 2000.0  # Mpc/h: farther pairs add 1% to the variance in bins of 0.005 h/Mpc
MIN_CELL, MAX_NODES = 16.0, 2**21  # of the padded coarse mesh
PHASE_STEP = 0.4  # Δk × the largest separation


def _choose_max_separation(grid: Grid) -> float:
    return min(math.hypot(*grid.boxsize), MAX_SEPARATION)


@dataclass(frozen=True)
class CoarseSelection:
    """The weighted mean density. `grid` has its nodes at the centres of the coarse cells."""

    density: np.ndarray
    grid: Grid

    @classmethod
    def from_field(cls, density: Field) -> Self:
        grid = density.grid
        padded_volume = np.prod(np.add(grid.boxsize, _choose_max_separation(grid)))
        factor = math.ceil(max((padded_volume / MAX_NODES) ** (1 / 3), MIN_CELL) / grid.cell.mean())
        values = coarsen_field("coarsen selection", density, factor) / factor**3
        origin = grid.origin + (factor - 1) / 2 * grid.cell
        return cls(values, Grid(values.shape, tuple(factor * grid.cell * values.shape), tuple(origin)))

    def describe(
        self, measurement: xr.Dataset, norm: float, direction: tuple[float, ...], distances: Distances | None
    ) -> xr.Dataset:
        """Add the window, the effective volumes and z_eff. `norm` is ∫ density² dV at the fine mesh's resolution."""
        s, poles = self.compute_window(direction)
        poles /= norm
        # The coarse cells smooth the cusp at zero, where Q₀ is 1 by the definition of the norm.
        unresolved = s < 2 * self.grid.cell.max()
        for pole, limit in zip(poles, np.equal(WINDOW_ELLS, 0), strict=True):
            pole[unresolved] = np.linspace(limit, pole[unresolved.sum()], unresolved.sum(), endpoint=False)
        attrs: dict = {"inverse_volumes": self.compute_inverse_volumes(norm)}
        if distances is not None:
            attrs["redshift"] = self.compute_effective_redshift(distances)
        return assign_window(measurement, s, WINDOW_ELLS, poles).assign_attrs(attrs)

    def compute_window(self, direction: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """s, and (2L + 1) ∫ density(x) density(x + s) L_L(μ) dV averaged over the directions of s."""
        cell, max_separation = self.grid.cell, _choose_max_separation(self.grid)
        # The padding keeps the periodic images farther apart than any separation.
        shape = [pyfftw.next_fast_len(int(n)) for n in self.density.shape + np.ceil(max_separation / cell)]
        grid, scale = Grid(tuple(shape), tuple(cell * shape), self.grid.origin), self.density.max()
        padded = np.zeros(shape, np.float32)
        padded[self.grid.block.slices] = self.density / scale
        nyquist = np.pi / cell.max()
        edges = np.linspace(0, nyquist, int(nyquist * max_separation / PHASE_STEP) + 2)
        estimator = Estimator(edges, WINDOW_ELLS, direction, Assignment(0))
        modes, k, power = compute_statistic(estimator.estimate_power, grid, [padded], SpectrumOptions(engine="threads"))
        weights = (power.T * modes * compute_taper(k, nyquist))[:, modes > 0]
        s = np.arange(0, max(max_separation, 3 * cell.max()), cell.max() / 2)
        poles = np.einsum("lsk,lk->ls", compute_bessel(WINDOW_ELLS, np.outer(s, k[modes > 0])), weights)
        poles[0] += padded.sum(dtype=float) ** 2  # of k = 0
        return s, poles * scale**2 * cell.prod() / grid.size

    def compute_inverse_volumes(self, norm: float) -> list[float]:
        """∫ u v dV / (∫ u dV ∫ v dV) for signal and signal, signal and noise, and noise and noise.

        The local power of the signal is taken as density², and that of the shot noise as density. One factor of each
        is averaged over the neighbouring tracers, which removes the randoms' noise and does not fall towards an edge.
        """
        density = self.density / self.density.max()
        nearby = gaussian_filter(density**2, 1) / (gaussian_filter(density, 1) + 1e-12)
        m1, m2, m3, m4 = (float((density * nearby**power).sum() * self.grid.cell.prod()) for power in range(4))
        # Coarse cells spread an edge over a larger volume, by about the factor by which they lower the norm.
        sharpness = max(norm / float(np.square(self.density).sum() * self.grid.cell.prod()), 1)
        return [sharpness * m4 / m2**2, sharpness * m3 / (m1 * m2), sharpness * m2 / m1**2]

    def compute_effective_redshift(self, distances: Distances) -> float:
        """The mean redshift of close pairs."""
        indices = np.argwhere(self.density > 0)
        distance = np.linalg.norm(self.grid.origin + indices * self.grid.cell, axis=1)
        return float(np.average(distances.compute_redshift(distance), weights=self.density[*indices.T] ** 2))
