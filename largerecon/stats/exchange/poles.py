"""Multipoles as a file has them, each with its own bins, and their means over other bins."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from largerecon.errors import InputError

TOLERANCE = 1e-6  # of an edge, in h/Mpc or Mpc/h


class Pole(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray  # of k or s in each bin
    values: np.ndarray
    weights: np.ndarray  # with which bins combine: their modes, pairs or volumes


@dataclass(frozen=True)
class Poles:
    statistic: str
    by_ell: dict[int, Pole]
    attrs: dict[str, Any] = field(default_factory=dict)

    def list_edges(self, ell: int) -> np.ndarray:
        return np.union1d(self.by_ell[ell].low.round(9), self.by_ell[ell].high.round(9))

    def compute_rebinning(self, ells: Sequence[int], edges: np.ndarray) -> np.ndarray:
        """The matrix from this vector to the means of the multipoles `ells` between `edges`."""
        blocks = {}
        for ell, pole in self.by_ell.items():
            is_inside = (pole.low > edges[:-1, None] - TOLERANCE) & (pole.high < edges[1:, None] + TOLERANCE)
            if ell in ells and not np.allclose(is_inside @ (pole.high - pole.low), np.diff(edges), 1e-4):
                raise InputError(f"edges must be among those of each file, which for one are {_describe(pole)}")
            weights = is_inside * pole.weights if ell in ells else np.zeros((0, len(pole.low)))
            blocks[ell] = weights / weights.sum(1, keepdims=True).clip(1e-300)
        order = [ell for ell in self.by_ell if ell in ells]
        matrix = block_diag(*blocks.values()).reshape(len(order), len(edges) - 1, -1)
        return matrix[[order.index(ell) for ell in ells]].reshape(len(ells) * (len(edges) - 1), -1)

    def concatenate(self, name: str) -> np.ndarray:
        return np.concatenate([getattr(pole, name) for pole in self.by_ell.values()])


def _describe(pole: Pole) -> str:
    return f"{pole.low[0]:g}, {pole.high[0]:g}, ..., {pole.high[-1]:g}"
