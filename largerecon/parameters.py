"""The physical parameters of standard reconstruction."""

import math
from dataclasses import dataclass

SMOOTHING_CUTOFF = 4.6  # kR beyond which smoothing leaves under 3e-5 of a mode


@dataclass(frozen=True)
class Parameters:
    bias: float
    f: float  # the growth rate; 0 in real space
    smoothing_radius: float  # R of exp(−k²R²/2), in Mpc/h
    niterations: int | None  # of the passes that remove redshift-space distortions; None is their limit
    convention: str  # "recsym" or "reciso"

    @property
    def beta(self) -> float:
        return self.f / self.bias

    @property
    def randoms_f(self) -> float:
        """RecSym moves the randoms as it moves the data. RecIso leaves out their redshift-space term."""
        return self.f if self.convention == "recsym" else 0.0

    @property
    def kmax(self) -> float:
        """Smoothing removes the modes that have a component above this, so transforms can skip them."""
        return SMOOTHING_CUTOFF / self.smoothing_radius if self.smoothing_radius else math.inf
