"""The fiducial cosmology that turned a survey's redshifts into distances, as far as it is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from largerecon.catalog import Catalog
from largerecon.cosmology import Cosmology
from largerecon.errors import InputError, parse_number, parse_range
from largerecon.tables.fiducial import create_distances
from largerecon.tables.sky import NODES, Distances
from largerecon.tables.transforms import SkyFormula

DISTANCES_KEY = "fiducial_distances"  # distance / ln(1 + z) in Mpc/h, at these values of ln(1 + z)
RECORDED_NODES = np.arange(17) / 8


@dataclass(frozen=True)
class Fiducial:
    distances: Distances | None

    @classmethod
    def from_catalog(cls, catalog: Catalog, cosmology: object = None) -> Self:
        formula = catalog.files[0].transforms["position"].formula if catalog.files else None
        return cls(formula.distances if isinstance(formula, SkyFormula) else None)._complete(cosmology)

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any], cosmology: object = None) -> Self:
        if DISTANCES_KEY not in attrs:
            return cls(None)._complete(cosmology)
        from scipy.interpolate import CubicSpline

        ratio = CubicSpline(RECORDED_NODES, attrs[DISTANCES_KEY])(NODES.clip(0, RECORDED_NODES[-1]))
        return cls(Distances(ratio))._complete(cosmology)

    def _complete(self, cosmology: object) -> Self:
        """Recorded distances hold. Beside them, a `Cosmology` chooses only a fit's template."""
        if self.distances is None:
            return self if cosmology is None else replace(self, distances=create_distances(cosmology))
        if not (cosmology is None or isinstance(cosmology, Cosmology) or self._matches(cosmology)):
            raise InputError(
                "cosmology is not the one that gave this survey's distances, which it records: leave it out"
            )
        return self

    def _matches(self, cosmology: object) -> bool:
        """Up to z = 1.1, which a table of distances may not pass by much."""
        own, other = (item.attrs[DISTANCES_KEY][:7] for item in (self, Fiducial(create_distances(cosmology))))
        return np.allclose(own, other, rtol=5e-5)

    @property
    def attrs(self) -> dict[str, list[float]]:
        if self.distances is None:
            return {}
        return {DISTANCES_KEY: np.interp(RECORDED_NODES, NODES, self.distances.ratio).round(4).tolist()}

    @property
    def is_desi(self) -> bool:
        return self.distances is not None and self._matches("desi")

    def to_distance_range(self, zrange: Sequence[float] | None) -> tuple[float, float] | None:
        if zrange is None:
            return None
        if self.distances is None:
            raise InputError("zrange needs the cosmology that gave the distances: give cosmology= (--cosmology)")
        near, far = self.distances.compute_distance(parse_range("zrange", zrange)).tolist()
        return near, far

    def compute_distances(self, redshift: float) -> tuple[float, float]:
        """D_M and D_H in Mpc/h, of a flat model."""
        assert self.distances
        step = 1e-3 * parse_number("redshift", redshift, above=0)
        near, distance, far = self.distances.compute_distance(redshift + np.array([-step, 0, step])).tolist()
        return distance, (far - near) / (2 * step)
