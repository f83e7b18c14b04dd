"""The tracers that are observed in a pair, and the parameters of their reconstruction."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from largerecon.catalog import Catalog
from largerecon.errors import InputError, parse_choice, parse_number
from largerecon.grid import parse_direction
from largerecon.mocks import populate, scatter_mass
from largerecon.mocks.galaxies import HOD_NAMES
from largerecon.training.dataset import Pair
from largerecon.training.surveys import observe_survey

_CHOICES = {
    "tracer": ("halos", "halos-mass", "galaxies"),
    "space": ("real", "redshift"),
    "convention": ("recsym", "reciso"),
    "hod": HOD_NAMES,
    "geometry": ("box", "survey"),
}
# The fraction of an HOD's galaxies that may belong in halos below the resolution. Redrawing at populate's stricter
# default would leave little of the prior but its satellite-rich end.
MAX_UNRESOLVED = 0.2


class Observation(NamedTuple):
    data: Catalog
    randoms: Catalog | str | float
    los: ArrayLike


@dataclass(frozen=True)
class Setting:
    """Which tracers are observed, and how they are reconstructed.

    tracer: "halos", "halos-mass" or "galaxies". Halos are filled with galaxies by an HOD drawn from the priors.
    density: of the heaviest halos, or of the galaxies. None keeps the whole catalogue.
    bias: None fits it to the true field. It is then multiplied by `bias_factor`.
    scatter: of the masses that are used as weights, in dex.
    hod: "z07ab", "z07" or "elg".
    cellsize: one value or three. None keeps the mesh of the pair's linear field.
    los: the line of sight. None takes the axes in turn for a box, and a random direction for a survey.
    geometry: "box", or "survey" for a random selection of the box with edges, holes and weights. `density` is its peak.
    """

    tracer: str = "halos"
    density: float | None = 5e-4
    space: str = "redshift"
    bias: float | None = None
    bias_factor: float = 1.0
    smoothing_radius: float = 10.0
    convention: str = "recsym"
    randoms: str | float = "lattice"
    scatter: float = 0.0
    hod: str = "z07ab"
    cellsize: float | tuple[float, ...] | None = None
    los: str | tuple[float, ...] | None = None
    geometry: str = "box"

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            object.__setattr__(self, name, parse_choice(name, getattr(self, name), allowed))
        for name in ("density", "bias"):
            if (value := getattr(self, name)) is not None:
                parse_number(name, value, above=0)

    def __str__(self) -> str:
        density = f", n = {self.density:.3g}" if self.density else ""
        return f"{self.tracer}, {self.space} space{density}" + (", survey" if self.geometry == "survey" else "")

    def select_tracers(self, pair: Pair, seed: int) -> Catalog:
        """In the pair's own space."""
        try:
            if self.tracer == "galaxies" and pair.is_populated:
                return pair.catalog
            if self.tracer == "galaxies":
                return populate(pair.catalog, self.hod, density=self.density, seed=seed, max_unresolved=MAX_UNRESOLVED)
            halos = pair.catalog.select(self.density)
            if self.scatter:
                halos = scatter_mass(halos, self.scatter, seed)
            return halos.select(weight="mass" if self.tracer == "halos-mass" else "number")
        except InputError as error:
            raise InputError(f"{pair.path}: {error}") from error

    def observe_tracers(self, pair: Pair, tracers: Catalog, axis: str, rng: np.random.Generator) -> Observation:
        """The tracers in this setting's space and geometry. Those in redshift space keep their line of sight."""
        if tracers.space == "redshift" and self.space == "real":
            raise InputError(f"{pair.path} is in redshift space, and cannot train or test in real space")
        if tracers.space == "redshift":
            los = tracers.los or "z"
        else:
            los = self.los or (axis if self.geometry == "box" else rng.standard_normal(3))
            tracers = tracers.to_redshift_space(los) if self.space == "redshift" else tracers
        if self.geometry == "box":
            return Observation(tracers, self.randoms, los)
        return Observation(*observe_survey(tracers, np.array(parse_direction(los)), rng), los)

    def get_growth_rate(self, pair: Pair) -> float:
        """The `f` of the reconstruction."""
        return pair.growth_rate if self.space == "redshift" else 0.0
