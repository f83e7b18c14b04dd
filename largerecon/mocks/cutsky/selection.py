"""The selection function of a mock survey, the weights that follow from it, and its randoms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from largerecon.mocks.cutsky.footprint import Footprint
from largerecon.mocks.cutsky.radial import RadialDensity

SkyTable = dict[str, np.ndarray]  # columns with DESI's names
FkpFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of Z and NX
SKY_COLUMNS = ("RA", "DEC", "Z", "WEIGHT", "WEIGHT_COMP", "WEIGHT_FKP", "NX")
RANDOMS_BATCH_ROWS = 2**16


def compute_fkp_weight(p0: float, z: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Feldman, Kaiser and Peacock 1994."""
    return 1 / (1 + density * p0)


@dataclass(frozen=True)
class SkySelection:
    """The expected density of the observed tracers, NX, is n(z) times the completeness."""

    footprint: Footprint
    radial: RadialDensity
    fkp_weight: FkpFunction

    def estimate_count(self) -> float:
        return self.footprint.estimate_effective_area() * float(self.radial.compute_cumulative_counts()[-1])

    def build_table(self, sky: np.ndarray, completeness: np.ndarray, completeness_weight: np.ndarray) -> SkyTable:
        """The columns of objects whose RA, DEC and Z are the rows of `sky`."""
        ra, dec, z = sky
        density = self.radial.compute_density(z) * completeness
        columns = (ra, dec, z, completeness_weight, completeness_weight, self.fkp_weight(z, density), density)
        return dict(zip(SKY_COLUMNS, columns, strict=True))

    def draw_randoms(self, count: int, rng: np.random.Generator) -> SkyTable:
        """Randoms are uniform over the footprint: the data's WEIGHT_COMP compensates for the completeness."""
        table, start = {name: np.empty(count) for name in SKY_COLUMNS}, 0
        while start < count:
            ra, dec = self.footprint.bounds.draw_points(RANDOMS_BATCH_ROWS, rng)
            z = self.radial.draw_redshifts(RANDOMS_BATCH_ROWS, rng)
            completeness = self.footprint.compute_completeness(ra, dec)
            rows = np.flatnonzero((completeness > 0) & self.radial.contains(z))[: count - start]
            batch = self.build_table(np.array([ra, dec, z])[:, rows], completeness[rows], np.ones(len(rows)))
            for name, column in batch.items():
                table[name][start : start + len(rows)] = column
            start += len(rows)
        return table
