"""Ranges of positive values, and random draws from them."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from largerecon.errors import InputError, parse_number


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * math.exp(rng.random() * math.log(high / low)) if low < high else low


class Range(NamedTuple):
    """Positive values. Training concentrates on `typical`, and validates there."""

    low: float
    typical: float
    high: float

    @classmethod
    def parse(cls, name: str, value: ArrayLike, spread: float = 1.0) -> Self:
        """One value, which covers `spread` on either side, two ends, or the typical value between two ends."""
        values = [parse_number(name, item, above=0) for item in np.ravel(value)]
        if not 1 <= len(values) <= 3 or values != sorted(values):
            raise InputError(f"{name} takes one value, or a range from low to high with or without a typical value")
        if len(values) == 1:
            return cls(values[0] / spread, values[0], values[0] * spread)
        return cls(values[0], values[1] if len(values) == 3 else math.sqrt(values[0] * values[1]), values[-1])

    def draw(self, rng: np.random.Generator, spread: float = math.inf) -> float:
        """Log-uniformly, within a factor of `spread` of the typical value."""
        return draw_log_uniform(rng, max(self.low, self.typical / spread), min(self.high, self.typical * spread))
