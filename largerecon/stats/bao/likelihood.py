"""χ² of a measurement with the broadband solved exactly, its minimum, and the covariance there."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr
from scipy.linalg import orth, solve_triangular
from scipy.optimize import least_squares

from largerecon.errors import InputError
from largerecon.stats.bao.model import BaoModel, Prior, Values
from largerecon.stats.multipoles.covariance import compute_precision_factor
from largerecon.stats.multipoles.measurement import get_covariance, get_vector

SCAN_STEP, BOUND_TOLERANCE = 0.0125, 1e-3
HESSIAN_STEP = 0.2  # of each parameter's conditional error


@dataclass(frozen=True)
class Likelihood:
    """Vectors are whitened, and orthogonal to the broadband terms. `priors` names the free parameters."""

    model: BaoModel
    priors: Mapping[str, Prior]
    data: np.ndarray
    response: np.ndarray  # of the vector to the model's multipoles
    restoration: np.ndarray  # from such a vector to the measurement's units
    broadband_count: int
    has_wiggles: bool = True

    @classmethod
    def create(cls, measurement: xr.Dataset, model: BaoModel, priors: Mapping[str, Prior], basis: np.ndarray) -> Self:
        covariance, data = get_covariance(measurement), get_vector(measurement)
        if "nmocks" in measurement.attrs:
            factor = compute_precision_factor(measurement.nmocks, len(data), len(priors) + len(basis))
            covariance = covariance / factor
        errors = np.sqrt(np.diag(covariance))
        if not (errors > 0).all() or not np.linalg.eigvalsh(covariance / np.outer(errors, errors))[0] > 1e-10:
            raise InputError("covariance is not positive definite in the fit's range: use wider bins or more mocks")
        root = np.linalg.cholesky(covariance)
        whitening = solve_triangular(root, np.eye(len(data)), lower=True)
        terms = whitening @ basis[basis.any(1)].T
        span = orth(terms / np.linalg.norm(terms, axis=0), 1e-9)
        projection = whitening - span @ (span.T @ whitening)
        response = projection @ measurement.window_matrix.data.reshape(len(data), -1)
        return cls(model, priors, projection @ data, response, root, len(basis))

    @cached_property
    def _limits(self) -> np.ndarray:
        """The centres, widths, lower bounds and upper bounds."""
        return np.array(list(self.priors.values()), float).T

    def to_values(self, point: np.ndarray) -> Values:
        return Values(**dict(zip(self.priors, point.tolist(), strict=True)))

    def compute_wiggles(self, values: Values) -> np.ndarray:
        return self.response @ self.model.compute_wiggle_poles(values).ravel()

    def compute_data_residuals(self, values: Values) -> np.ndarray:
        poles = self.model.compute_smooth_poles(values)
        if self.has_wiggles:
            poles = poles + self.model.compute_wiggle_poles(values)
        return self.data - self.response @ poles.ravel()

    def compute_residuals(self, point: np.ndarray) -> np.ndarray:
        """Those of the data, and then those of the priors."""
        centers, widths = self._limits[:2]
        return np.append(self.compute_data_residuals(self.to_values(point)), (point - centers) / widths)

    def compute_cost(self, point: np.ndarray) -> float:
        return float(np.square(self.compute_residuals(point)).sum())

    def remove_wiggles(self) -> Self:
        priors = {name: prior for name, prior in self.priors.items() if not name.startswith("alpha")}
        return replace(self, priors=priors, has_wiggles=False)

    def minimize(self, start: Values) -> np.ndarray:
        _, _, low, high = self._limits
        point = np.clip([getattr(start, name) for name in self.priors], low + BOUND_TOLERANCE, high - BOUND_TOLERANCE)
        scales = [0.02 if name.startswith("alpha") else 0.3 if name in ("bias", "dbeta") else 2 for name in self.priors]
        return least_squares(self.compute_residuals, point, bounds=(low, high), x_scale=scales, ftol=1e-7).x

    def find_best_fit(self) -> np.ndarray:
        """χ² has a minimum in α_iso for each alignment of the wiggles, so the search starts from each deep one."""
        prior, center = self.priors["alpha_iso"], self.to_values(self._limits[0])
        residuals = self.remove_wiggles().compute_data_residuals(center)
        alphas = np.arange(prior.low, prior.high + SCAN_STEP / 2, SCAN_STEP)
        wiggles = np.array([self.compute_wiggles(center._replace(alpha_iso=alpha)) for alpha in alphas])
        scores = wiggles @ residuals / np.linalg.norm(wiggles, axis=1)
        is_peak = scores >= np.maximum(np.append(scores[1:], -np.inf), np.append(-np.inf, scores[:-1]))
        starts = alphas[is_peak & (scores > scores.max() - 2)]
        return min((self.minimize(center._replace(alpha_iso=alpha)) for alpha in starts), key=self.compute_cost)

    def find_bounded(self, point: np.ndarray) -> np.ndarray:
        _, _, low, high = self._limits
        return np.minimum(point - low, high - point) < BOUND_TOLERANCE

    def compute_covariance(self, point: np.ndarray) -> np.ndarray:
        """From the cost's Hessian, with parameters at a bound held fixed. JᵀJ gives errors up to 20% too large."""
        free, residuals = np.flatnonzero(~self.find_bounded(point)), self.compute_residuals(point)
        axes = np.eye(len(point))[free]
        slopes = np.array([np.linalg.norm(self.compute_residuals(point + 1e-6 * axis) - residuals) for axis in axes])
        sizes = np.minimum(HESSIAN_STEP * 1e-6 / (slopes + 1e-30), 0.02)
        steps, hessian = axes * sizes[:, None], np.empty((len(free), len(free)))
        for i, j in itertools.combinations_with_replacement(range(len(free)), 2):
            corners = (a * b * self.compute_cost(point + a * steps[i] + b * steps[j]) for a in (1, -1) for b in (1, -1))
            hessian[i, j] = hessian[j, i] = sum(corners) / (4 * sizes[i] * sizes[j])
        covariance = np.zeros((len(point), len(point)))
        is_minimum = len(free) > 0 and np.linalg.eigvalsh(hessian)[0] > 0
        covariance[np.ix_(free, free)] = 2 * np.linalg.inv(hessian) if is_minimum else np.nan
        return covariance
