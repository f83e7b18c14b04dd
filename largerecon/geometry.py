"""`Geometry`: all that differs between a periodic box and a survey."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, Self

import numpy as np

from largerecon.catalog.painting import ShiftedParticles, paint_particles, paint_shifted_particles
from largerecon.catalog.particles import Particles
from largerecon.engine.computation import Computation
from largerecon.engine.field import Field, FilteredField, combine_and_sum, combine_fields
from largerecon.line_of_sight import LineOfSight
from largerecon.modes import Modes
from largerecon.parameters import Parameters

SURVEY_KMAX_RATIO = 6 / 4.6  # smoothing then leaves under 2e-8 of a mode, as the faint edge of the randoms needs


def smooth_field(field: Field, parameters: Parameters, scale: float = 1.0, kmax_ratio: float = 1.0) -> FilteredField:
    """`scale` × exp(−k²R²/2)."""
    factor = partial(Modes.compute_gaussian, radius=parameters.smoothing_radius, scale=scale)
    return field.filter(factor, kmax=kmax_ratio * parameters.kmax)


class Contrasts(NamedTuple):
    raw: Field
    smoothed: Field | FilteredField


class Selection(Protocol):
    """The mean density, and the randoms that sample it."""

    @property
    def randoms(self) -> Particles: ...

    def compute_contrasts(self, data: Particles, parameters: Parameters, scale: float) -> Contrasts:
        """The data's density contrast, and `scale` × its smoothed contrast."""

    def paint_contrast(self, name: str, displacement: Field, terms: list[ShiftedParticles]) -> Field:
        """The sum of each term's `scale` × its shifted density over the mean density."""


@dataclass(frozen=True)
class Geometry:
    selection: Selection
    line_of_sight: LineOfSight


def _normalize_terms(terms: list[ShiftedParticles], total_weight: float) -> list[ShiftedParticles]:
    return [term._replace(scale=term.scale * total_weight / max(term.particles.total_weight, 1)) for term in terms]


@dataclass(frozen=True)
class UniformSelection:
    """A periodic box. Its mean density is known, so randoms would only add noise to a contrast."""

    computation: Computation
    randoms: Particles

    def compute_contrasts(self, data: Particles, parameters: Parameters, scale: float) -> Contrasts:
        mean_weight = data.total_weight / self.computation.grid.size
        delta = paint_particles(self.computation, "delta_g", data, scale=1 / mean_weight, offset=-1.0)
        return Contrasts(delta, smooth_field(delta, parameters, scale))

    def paint_contrast(self, name: str, displacement: Field, terms: list[ShiftedParticles]) -> Field:
        return paint_shifted_particles(name, displacement, _normalize_terms(terms, displacement.grid.size))


def _divide_by_selection(threshold: float, counts: np.ndarray, selection: np.ndarray) -> np.ndarray:
    """Zero where the smoothed randoms are no more than `threshold`."""
    is_observed = selection > threshold
    return counts * is_observed / (selection * is_observed + ~is_observed)


def _compute_contrast(
    alpha: float, scale: float, threshold: float, data: np.ndarray, randoms: np.ndarray, selection: np.ndarray
) -> np.ndarray:
    """`scale` × (D − αU) / (αŨ)."""
    return _divide_by_selection(threshold, (scale / alpha) * data - scale * randoms, selection)


def _select_masked(index: int, threshold: float, *fields: np.ndarray) -> np.ndarray:
    """The field at `index`, where the last field is no more than `threshold`."""
    return fields[index] * (fields[-1] <= threshold)


@dataclass(frozen=True)
class SurveySelection:
    """A mean density from a catalogue of randoms, masked where a node has no more than `ran_min` smoothed randoms.

    check_mask: takes the masked fraction of the data, and that of the randoms if each were left out of the mask.
    """

    randoms: Particles
    counts: Field
    smoothed_counts: Field
    ran_min: float
    check_mask: Callable[[float, float], None]

    @classmethod
    def from_randoms(
        cls,
        computation: Computation,
        randoms: Particles,
        parameters: Parameters,
        ran_min: float,
        check_mask: Callable[[float, float], None],
    ) -> Self:
        counts = paint_particles(computation, "paint randoms", randoms)
        smoothed_counts = smooth_field(counts, parameters, kmax_ratio=SURVEY_KMAX_RATIO).evaluate("smooth randoms")
        return cls(randoms, counts, smoothed_counts, ran_min, check_mask)

    def compute_contrasts(self, data: Particles, parameters: Parameters, scale: float) -> Contrasts:
        """Both catalogues are smoothed before the division, which would otherwise be of noise by noise."""
        selection, alpha = self.smoothed_counts, data.total_weight / self.randoms.total_weight
        counts = paint_particles(selection.computation, "paint data", data)
        raw = self._compute_raw_contrast(counts, data.total_weight, parameters.smoothing_radius)
        counts = smooth_field(counts, parameters, kmax_ratio=SURVEY_KMAX_RATIO).evaluate("smooth data")
        contrast = partial(_compute_contrast, alpha, scale, self.ran_min)
        return Contrasts(raw, combine_fields("smoothed contrast", contrast, counts, selection, selection))

    def paint_contrast(self, name: str, displacement: Field, terms: list[ShiftedParticles]) -> Field:
        counts = paint_shifted_particles("shift", displacement, _normalize_terms(terms, self.randoms.total_weight))
        return combine_fields(name, partial(_divide_by_selection, self.ran_min), counts, self.smoothed_counts)

    def _compute_raw_contrast(self, counts: Field, data_weight: float, smoothing_radius: float) -> Field:
        cell, randoms_weight = counts.grid.cell, self.randoms.total_weight
        own_weight = float(np.prod(cell / np.maximum(np.sqrt(2 * np.pi) * smoothing_radius, cell)))  # of one random
        contrast = partial(_compute_contrast, data_weight / randoms_weight, 1.0, self.ran_min)
        masked = partial(_select_masked, 0, self.ran_min), partial(_select_masked, 1, self.ran_min + own_weight)
        raw, sums = combine_and_sum("delta_g", contrast, masked, counts, self.counts, self.smoothed_counts)
        self.check_mask(sums[0] / data_weight, sums[1] / randoms_weight)
        return raw
