"""The settings that a model is trained for, and how often each is drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from largerecon.errors import parse_choice
from largerecon.jobs.grids import CELLS_PER_RADIUS
from largerecon.training.ranges import Range
from largerecon.training.setting import Setting

TYPICAL_FRACTION = 0.55  # of runs, which have the typical cell and smoothing radius, and a density near the typical one
TYPICAL_DENSITY_SPREAD, TYPICAL_RADIUS_SPREAD = 2.2, 1.7
DEFAULT_CELL_FRACTION = 0.6  # of surveys, whose cell then follows the smoothing radius, as it does by default
FIRST_CHOICE_FRACTION = 0.7  # of runs, where several spaces, conventions or HODs are covered
SURVEY_FRACTION, OBLIQUE_FRACTION, NON_CUBIC_FRACTION = 0.35, 0.2, 0.2


def parse_choices(name: str, value: str, choices: Sequence[str]) -> list[str]:
    """One of two choices, or "both"."""
    value = parse_choice(name, value, (*choices, "both"))
    return list(choices) if value == "both" else [value]


def _draw_choice(rng: np.random.Generator, choices: Sequence[str]) -> str:
    return choices[0] if len(choices) == 1 or rng.random() < FIRST_CHOICE_FRACTION else str(rng.choice(choices[1:]))


@dataclass(frozen=True)
class Coverage:
    """Without a `density` or a `cellsize`, each pair keeps its own."""

    tracer: str = "halos"
    bias: float | None = None
    density: Range | None = None
    smoothing_radius: Range = Range(10.0, 10.0, 10.0)  # noqa: RUF009
    cellsize: Range | None = None
    spaces: Sequence[str] = ("redshift",)
    conventions: Sequence[str] = ("recsym",)
    hods: Sequence[str] = ("z07ab",)
    geometries: Sequence[str] = ("box",)
    has_oblique_boxes: bool = False

    @property
    def typical_setting(self) -> Setting:
        return Setting(
            self.tracer,
            self.density and self.density.typical,
            self.spaces[0],
            self.bias,
            smoothing_radius=self.smoothing_radius.typical,
            convention=self.conventions[0],
            hod=self.hods[0],
            cellsize=self.cellsize and self.cellsize.typical,
            geometry=self.geometries[0],
        )

    def list_validation_settings(self) -> list[Setting]:
        """The typical setting in each space, and in each further geometry."""
        typical = self.typical_setting
        in_spaces = [replace(typical, space=space) for space in self.spaces]
        return in_spaces + [replace(typical, geometry=geometry) for geometry in self.geometries[1:]]

    def draw_setting(self, rng: np.random.Generator, max_density: float) -> Setting:
        is_typical = rng.random() < TYPICAL_FRACTION
        is_survey = "survey" in self.geometries and ("box" not in self.geometries or rng.random() < SURVEY_FRACTION)
        setting = replace(
            self.typical_setting,
            space=_draw_choice(rng, self.spaces),
            convention=_draw_choice(rng, self.conventions),
            hod=_draw_choice(rng, self.hods),
            geometry="survey" if is_survey else "box",
        )
        if not is_survey and self.has_oblique_boxes and rng.random() < OBLIQUE_FRACTION:
            setting = replace(setting, los=tuple(rng.standard_normal(3).tolist()))
        if self.density:
            density = Range(*(min(value, max_density) for value in self.density))
            setting = replace(setting, density=density.draw(rng, TYPICAL_DENSITY_SPREAD if is_typical else math.inf))
        if is_survey and self.cellsize and rng.random() < DEFAULT_CELL_FRACTION:
            radius = self.smoothing_radius.draw(rng, TYPICAL_RADIUS_SPREAD if is_typical else math.inf)
            cellsize = min(max(radius / CELLS_PER_RADIUS, self.cellsize.low), self.cellsize.high)
            return replace(setting, smoothing_radius=radius, cellsize=cellsize)
        if is_typical:
            return setting
        if self.cellsize:
            axis_count = 3 if rng.random() < NON_CUBIC_FRACTION else 1
            setting = replace(setting, cellsize=tuple(self.cellsize.draw(rng) for _ in range(axis_count)))
        return replace(setting, smoothing_radius=self.smoothing_radius.draw(rng))
