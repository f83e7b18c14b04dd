"""Lines of sight, and the removal of linear redshift-space distortions along them.

Both kinds solve (1 + βA) δ = δ_s, where A δ = r̂ᵢr̂ⱼ ∂ᵢ∂ⱼ ∇⁻² δ (Burden, Percival and Howlett 2015).
A given `niterations` makes pyrecon's passes, δₙ₊₁ = δ_s − c A δₙ, with c = β / (1 + β) first and then β.
None gives their limit.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from largerecon.backends.base import Shift
from largerecon.engine.field import Field, FilteredField
from largerecon.engine.stencils import LocalField, Position, Stencil
from largerecon.errors import InputError, parse_choice
from largerecon.grid import AXES, parse_direction
from largerecon.modes import Modes
from largerecon.parameters import Parameters

TOLERANCE = 1.5e-3  # Mpc/h, of the largest error of a converged shift
MAX_PASSES = 100


def compute_inverse_k2(modes: Modes) -> np.ndarray:
    return modes.inverse_k2


@dataclass(frozen=True)
class FixedLineOfSight:
    """One unit vector for every tracer. A is then μ² in k-space, so any number of passes is one factor."""

    direction: tuple[float, ...]

    @property
    def name(self) -> str | list[float]:
        """The axis that it lies along, or else its components."""
        axes = np.flatnonzero(self.direction)
        return AXES[axes[0]] if len(axes) == 1 else list(self.direction)

    def make_shift(self, f: float, displacement_scale: float = 1.0) -> Shift:
        return Shift(f, self.direction, displacement_scale)

    def remove_rsd(self, delta: Field | FilteredField, parameters: Parameters) -> Field | FilteredField:
        beta, niterations = parameters.beta, parameters.niterations
        return delta.filter(partial(self._compute_factor, beta, niterations)) if beta and niterations != 0 else delta

    def _compute_factor(self, beta: float, niterations: int | None, modes: Modes) -> np.ndarray:
        distortion = beta * modes.compute_mu2(self.direction)
        limit = 1 / (1 + distortion)
        if niterations is None:
            return limit
        return limit + (-distortion) ** (niterations - 1) * (1 - distortion / (1 + beta) - limit)


class _Pass(NamedTuple):
    """δₙ₊₁ = a δ_s + b δₙ − c A δₙ, where A acts on the modes up to `kmax`. The first pass starts from δ_s."""

    a: float
    b: float
    c: float
    kmax: float = math.inf


@dataclass(frozen=True)
class LocalLineOfSight:
    """The direction from an observer at zero, whose nearest tracer is `min_distance` Mpc/h away."""

    min_distance: float = 0.0
    direction = (0.0, 0.0, 0.0)
    name = "local"

    def make_shift(self, f: float, displacement_scale: float = 1.0) -> Shift:
        return Shift(f, self.direction, displacement_scale)

    def remove_rsd(self, delta: Field | FilteredField, parameters: Parameters) -> Field | FilteredField:
        if not parameters.beta or parameters.niterations == 0:
            return delta
        observed = current = delta.evaluate("smoothed contrast")
        for step in self._list_passes(parameters):
            terms = [(step.a, observed), (step.b, current)] if step.b else [(step.a, observed)]
            # ∇⁻² is −1 / k², so this adds −c A δ.
            current = current.filter(compute_inverse_k2, step.kmax).add_radial_derivative("RSD pass", step.c, terms)
        return current

    def _list_passes(self, parameters: Parameters) -> list[_Pass]:
        beta = parameters.beta
        if parameters.niterations is not None:
            return [_Pass(1.0, 0.0, beta if index else beta / (1 + beta)) for index in range(parameters.niterations)]
        # Chebyshev iteration: relaxed passes whose errors vanish at the Chebyshev nodes of A's range, 0 to 1.
        degree = self._count_passes(beta) + 1
        nodes = np.cos(np.pi * (np.arange(degree) + 0.5) / degree / 2) ** 2
        # Alternating between the ends keeps rounding errors small, and puts the passes that damp most last.
        start, first, *later = (1 / (1 + beta * np.column_stack([nodes, nodes[::-1]]).ravel()[:degree])).tolist()
        # The step from zero needs no transform, and is part of the first pass.
        passes = [
            _Pass(first + (1 - first) * start, 0.0, first * beta * start),
            *(_Pass(w, 1 - w, w * beta) for w in later),
        ]
        # Only a mask's edge has power at high k, and the later passes suffice for that.
        coarse_count = min(2, len(passes) // 2)
        return [step._replace(kmax=parameters.kmax) for step in passes[:coarse_count]] + passes[coarse_count:]

    def _count_passes(self, beta: float) -> int:
        """From a bound on the error of the shifts, which are up to about 60 Mpc/h."""
        rate = (math.sqrt(1 + beta) - 1) / (math.sqrt(1 + beta) + 1)
        # For waves as long as their distance from the observer, A reaches −1/3, and errors fall a third as fast.
        long_wave_shift = 20 * (25 / max(self.min_distance, 25)) ** 2
        for degree in range(2, MAX_PASSES + 2):
            if 60 * rate**degree + long_wave_shift * (3 * rate) ** degree < TOLERANCE:
                return degree - 1
        raise InputError(f"RSD iteration does not converge for f/bias={beta:g}; check both, or give niterations")


LineOfSight = FixedLineOfSight | LocalLineOfSight


def compute_radial_gradient(vector: Field, direction: tuple[float, ...], scale: float) -> LocalField:
    """`scale` × r̂ᵢr̂ⱼ ∂ᵢ of the vector's component j, by central differences. A `direction` of zeros is local."""
    axes = [axis for axis in range(3) if scale and (direction[axis] or not any(direction))]
    weights = {axis: scale / (2 * float(vector.grid.cell[axis])) for axis in axes}
    stencils: dict[int, Stencil] = {axis: partial(_compute_radial_term, direction, weights, axis) for axis in axes}
    return LocalField.from_components(vector, stencils, padding=1)


def _compute_radial_term(
    direction: tuple[float, ...], weights: dict[int, float], component: int, position: Position, values: np.ndarray
) -> np.ndarray:
    r: Any = direction if any(direction) else position
    terms = []
    for axis, weight in weights.items():
        upper, lower = (
            tuple(span if index == axis else slice(1, -1) for index in range(3))
            for span in (slice(2, None), slice(None, -2))
        )
        terms.append((values[upper] - values[lower]) * (weight * r[axis]))
    return sum(terms[1:], terms[0]) * (r[component] / (r[0] ** 2 + (r[1] ** 2 + r[2] ** 2 + 1e-6)))


def parse_line_of_sight(los: Any) -> LineOfSight:
    """From "x", "y", "z", a vector, or "local"."""
    if isinstance(los, str) and parse_choice("los", los, (*AXES, "local")) == "local":
        return LocalLineOfSight()
    return FixedLineOfSight(parse_direction(los))
