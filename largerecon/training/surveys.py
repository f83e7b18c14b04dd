"""A random selection function on a periodic box.

Within a network's receptive field, it has what a cut sky has: edges, holes, a gradient of n̄ and weights. Its mesh needs
no padding and its line of sight is fixed, so a sample costs a fraction of what a cut sky's would.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from largerecon.catalog import Catalog
from largerecon.tables.columns import load_rows
from largerecon.training.ranges import draw_log_uniform

OBSERVER_DISTANCE = 12.0  # box sizes, at which distance from the observer is nearly distance along the line of sight
PIXEL, MAP_PIXELS = 2.0, 256  # Mpc/h, and pixels a side, of the angular map, which repeats
MAX_HOLES, HOLE_RADII = 300, (2.0, 25.0)  # in that map
MAX_LOG_CONTRAST, WAVELENGTHS = 2.4, (300.0, 1000.0)  # of n̄ along the line of sight
RANDOMS_PER_TRACER, FKP_POWERS = (4.0, 50.0), (3e3, 1e4)


def _draw_completeness_map(rng: np.random.Generator) -> np.ndarray:
    """Zero in holes, and between 0.5 and 1 in patches elsewhere."""
    patch_count = 2 ** rng.integers(1, 5)
    patches = 1 - rng.uniform(0, 0.5) * rng.random((patch_count, patch_count), np.float32)
    completeness = np.kron(patches, np.ones((MAP_PIXELS // patch_count,) * 2, np.float32))
    for x, y in rng.integers(MAP_PIXELS, size=(int(MAX_HOLES * rng.random() ** 2), 2)):
        radius = HOLE_RADII[0] * (HOLE_RADII[1] / HOLE_RADII[0]) ** (rng.random() ** 2) / PIXEL
        offsets = np.arange(-int(radius), int(radius) + 1)
        rows, columns = np.nonzero(np.hypot(offsets[:, None], offsets) <= radius)
        completeness[(x + offsets[rows]) % MAP_PIXELS, (y + offsets[columns]) % MAP_PIXELS] = 0
    return completeness


@dataclass(frozen=True)
class RandomSelection:
    """Coordinates are along the line of sight and then across it, in Mpc/h from the centre of the box."""

    frame: np.ndarray  # rows of the three unit vectors
    limits: np.ndarray  # of each coordinate, which make the survey's edges
    completeness_map: np.ndarray
    log_contrast: float
    wavenumber: float
    phase: float
    corrects_completeness: bool
    fkp_density_power: float  # the peak n̄ × P₀

    @classmethod
    def draw(cls, direction: np.ndarray, side: float, density: float, rng: np.random.Generator) -> Self:
        frame = np.linalg.qr(np.column_stack([direction, rng.standard_normal((3, 2))]))[0].T
        return cls(
            frame.astype(np.float32),
            np.where(rng.random(3) < 0.5, rng.uniform(0.2, 0.5, 3) * side, np.inf),
            _draw_completeness_map(rng),
            MAX_LOG_CONTRAST * rng.random() ** 2,
            2 * np.pi / draw_log_uniform(rng, *WAVELENGTHS),
            rng.uniform(-2, 2),
            rng.random() < 0.7,
            density * draw_log_uniform(rng, *FKP_POWERS) * (rng.random() < 0.7),
        )

    def select(self, position: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are observed, and their weights."""
        coordinates = self.frame @ position.T
        radial = np.exp(self.log_contrast / 2 * (np.cos(self.wavenumber * coordinates[0] + self.phase) - 1))
        completeness = self.completeness_map[*(np.floor(coordinates[1:] / PIXEL).astype(int) % MAP_PIXELS)]
        is_inside = (coordinates < self.limits[:, None]).all(0)
        rows = np.flatnonzero(is_inside & (rng.random(len(position), np.float32) < radial * completeness))
        weight = 1 / (1 + self.fkp_density_power * radial[rows])
        return rows, weight / completeness[rows] if self.corrects_completeness else weight


def observe_survey(tracers: Catalog, direction: np.ndarray, rng: np.random.Generator) -> tuple[Catalog, Catalog]:
    """Data and randoms. Their box is that of `tracers`, moved along the line of sight away from an observer at zero."""
    boxsize = tracers.boxsize.astype(np.float32)
    selection = RandomSelection.draw(direction, float(boxsize.max()), tracers.density, rng)
    center = OBSERVER_DISTANCE * boxsize.max() * direction
    position = ((load_rows(tracers.position, slice(None)) - tracers.origin) % boxsize - boxsize / 2).astype(np.float32)
    rows, weight = selection.select(position, rng)
    if tracers.weight is not None:
        weight = weight * load_rows(tracers.weight, slice(None))[rows]
    data = Catalog(position[rows] + center, boxsize, weight, None, None, center - boxsize / 2, space=tracers.space)

    count = int(len(tracers) * draw_log_uniform(rng, *RANDOMS_PER_TRACER))
    position = (rng.random((count, 3), np.float32) - 0.5) * boxsize
    rows, weight = selection.select(position, rng)
    return data, Catalog(position[rows] + center.astype(np.float32), weight=weight)
