"""DESI's model of the BAO (Chen et al. 2024, arXiv:2402.14070), and its form for the corrected field."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from largerecon.stats.bao.template import Template
from largerecon.stats.multipoles.bins import compute_legendre, list_mu_nodes

MU, MU_WEIGHTS = list_mu_nodes(6)


class Prior(NamedTuple):
    """Flat between the bounds, or a Gaussian about `center` within them."""

    center: float
    width: float = math.inf
    low: float = 0.0
    high: float = math.inf


class Values(NamedTuple):
    """The parameters of the model. The Σ are in Mpc/h."""

    alpha_iso: float = 1.0
    alpha_ap: float = 1.0
    bias: float = 1.0
    dbeta: float = 1.0  # the growth rate over the fiducial one
    sigma_par: float = 0.0
    sigma_perp: float = 0.0
    sigma_s: float = 0.0

    @property
    def alpha_par(self) -> float:
        return self.alpha_iso * self.alpha_ap ** (2 / 3)

    @property
    def alpha_perp(self) -> float:
        return self.alpha_iso * self.alpha_ap ** (-1 / 3)


_SHARED_PRIORS = {
    "alpha_iso": Prior(1, low=0.8, high=1.2),
    "alpha_ap": Prior(1, low=0.8, high=1.2),
    "bias": Prior(1.5, low=0.2, high=4),
}
_TRACER_PRIORS = _SHARED_PRIORS | {"dbeta": Prior(1, low=0.7, high=1.3), "sigma_s": Prior(2, 2)}
PRIORS = {
    "observed": _TRACER_PRIORS | {"sigma_par": Prior(9, 2), "sigma_perp": Prior(4.5, 1)},
    "standard": _TRACER_PRIORS | {"sigma_par": Prior(6, 2), "sigma_perp": Prior(3, 1)},
    # The damping is that of r⁴(k, μ). On mocks at n = 5e-4, both Σ are from 5 to 6.5.
    "corrected": _SHARED_PRIORS | {"sigma_par": Prior(6, 2), "sigma_perp": Prior(5.5, 1.5)},
}


@dataclass(frozen=True)
class BaoModel:
    """The multipoles `ells` at the wavenumbers `k`.

    kind: a key of `PRIORS`.
    isotropy_radius: the smoothing radius of RecIso, which removes the distortion of the smoothed field; otherwise None.
    """

    template: Template
    k: np.ndarray
    ells: np.ndarray
    kind: str
    f: float
    isotropy_radius: float | None

    @cached_property
    def _projection(self) -> np.ndarray:
        return (2 * self.ells + 1)[:, None] * compute_legendre(self.ells, MU) * MU_WEIGHTS

    @cached_property
    def _smooth_power(self) -> np.ndarray:
        return self.template.compute_smooth(self.k)

    def compute_smooth_poles(self, values: Values) -> np.ndarray:
        k, mu = self.k, MU[:, None]
        if self.kind == "corrected":  # a conditional mean has r² of the linear power, and r⁴ of its wiggles
            damping = np.sqrt(_compute_damping(values, k, mu))
        else:
            damping = 1 / (1 + (k * mu * values.sigma_s) ** 2 / 2) ** 2
        return self._projection @ (self._compute_amplitude(values, k, mu) * damping * self._smooth_power)

    def compute_wiggle_poles(self, values: Values) -> np.ndarray:
        """Only the wiggles are dilated, so that α cannot follow the broadband shape."""
        stretch = np.sqrt(1 + MU[:, None] ** 2 * (values.alpha_ap**-2 - 1))
        k, mu = self.k * stretch / values.alpha_perp, MU[:, None] / (values.alpha_ap * stretch)
        power = self._compute_amplitude(values, k, mu) * _compute_damping(values, k, mu)
        return self._projection @ (power * self.template.compute_wiggles(k))

    def _compute_amplitude(self, values: Values, k: np.ndarray, mu: np.ndarray) -> np.ndarray:
        """Kaiser's factor. The corrected field is in real space."""
        distortion = values.dbeta * self.f * mu**2 * (self.kind != "corrected")
        if self.isotropy_radius is not None:
            distortion = distortion * -np.expm1(-((k * self.isotropy_radius) ** 2) / 2)
        return (values.bias + distortion) ** 2


def _compute_damping(values: Values, k: np.ndarray, mu: np.ndarray) -> np.ndarray:
    return np.exp(k**2 * (mu**2 * (values.sigma_perp**2 - values.sigma_par**2) - values.sigma_perp**2) / 2)
