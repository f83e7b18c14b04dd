"""A survey's footprint and its mean density as fields, which the correction needs."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from largerecon.catalog.summary import Summary
from largerecon.engine.field import Field, combine_fields
from largerecon.engine.stencils import LocalField, Position, evaluate_local_field
from largerecon.geometry import SurveySelection, smooth_field
from largerecon.parameters import Parameters

SHELL_ROWS, NEIGHBOR_COUNT, QUERY_COUNT = 512, 12, 1024  # of the catalogues' samples
RANDOMS_IN_KERNEL = 40  # with which noise takes a node out of the footprint with a probability of 1e-4


class SurveyFields(NamedTuple):
    footprint: Field  # 1 inside and 0 outside
    mean_density: Field  # n̄ in (h/Mpc)³, smoothed at the smoothing radius


@dataclass(frozen=True)
class SurveyProfile:
    """A survey's density and weights, from the samples of its catalogues, so that it is known before the run."""

    median_density: float  # n̄ at the tracers, in (h/Mpc)³
    low_density: float  # its 10th percentile
    randoms_per_tracer: float
    distances: np.ndarray
    relative_weights: np.ndarray  # the tracers' mean weight at those distances, over their mean weight

    @classmethod
    def estimate(cls, data: Summary, randoms: Summary) -> Self:
        from scipy.spatial import KDTree  # which is slow to import

        distance = np.linalg.norm(data.sample.position, axis=0)
        shells = np.array_split(np.argsort(distance), max(len(distance) // SHELL_ROWS, 1))
        distances = np.array([distance[shell].mean() for shell in shells])
        relative_weights = np.array([data.sample.weight[shell].mean() * len(distance) for shell in shells])

        # The randoms have the tracers' weighted density, so they have its number density once that weight is removed.
        position = randoms.sample.position.T
        fraction = randoms.sample.weight / np.interp(np.linalg.norm(position, axis=1), distances, relative_weights)
        queries = slice(None, None, max(len(position) // QUERY_COUNT, 1))
        ranks = np.arange(min(NEIGHBOR_COUNT, len(position))) + 1
        radii, neighbors = KDTree(position).query(position[queries], ranks)
        volume = 4 / 3 * np.pi * np.maximum(radii[:, -1], 1.0) ** 3
        density = data.count * np.maximum(fraction[neighbors[:, 1:-1]].sum(1), fraction.min()) / volume
        low, median = np.quantile(density, [0.1, 0.5], weights=fraction[queries], method="inverted_cdf")
        return cls(float(f"{median:.3g}"), float(low), randoms.count / data.count, distances, relative_weights)


def compute_survey_fields(selection: SurveySelection, profile: SurveyProfile, parameters: Parameters) -> SurveyFields:
    """The footprint is where the randoms, smoothed as little as their noise allows, have half of their density nearby.

    That density is the mean of the smoothed randoms over the randoms, which hardly falls towards an edge.
    """
    smoothed, cell_volume = selection.smoothed_counts, float(selection.counts.grid.cell.prod())
    kernel_volume = RANDOMS_IN_KERNEL / (profile.randoms_per_tracer * profile.low_density)
    radius = min(kernel_volume ** (1 / 3) / math.sqrt(4 * math.pi), parameters.smoothing_radius / 2)
    kernel_nodes = max((4 * math.pi) ** 1.5 * radius**3 / cell_volume, 1)
    product = combine_fields("weight randoms", np.multiply, selection.counts, smoothed)
    product = smooth_field(product, parameters).evaluate("smooth weighted randoms")
    resolved = smooth_field(selection.counts, replace(parameters, smoothing_radius=radius)).evaluate("resolve randoms")
    is_inside = partial(_is_in_footprint, selection.ran_min, kernel_nodes)
    footprint = combine_fields("footprint", is_inside, resolved, smoothed, product)
    del product, resolved
    mean_density = LocalField.from_scalar(smoothed, partial(_compute_density, profile, cell_volume))
    return SurveyFields(footprint, evaluate_local_field("mean_density", mean_density, like=smoothed))


def _is_in_footprint(
    ran_min: float, kernel_nodes: float, resolved: np.ndarray, smoothed: np.ndarray, product: np.ndarray
) -> np.ndarray:
    nearby = product / np.maximum(smoothed, max(ran_min, 1e-12))
    # Where the narrow kernel has too few randoms, as in the tail of an n(z), the wide one takes over.
    confidence = (nearby * (kernel_nodes / RANDOMS_IN_KERNEL)).clip(0, 1)
    return (smoothed + confidence * (resolved - smoothed) > nearby / 2) & (smoothed > ran_min)


def _compute_density(profile: SurveyProfile, cell_volume: float, position: Position, randoms: np.ndarray) -> np.ndarray:
    density = np.maximum(randoms, 0) / np.float32(profile.randoms_per_tracer * cell_volume)
    if np.ptp(profile.relative_weights) < 1e-6:
        return density
    x, y, z = position
    return density / np.interp(np.sqrt(x**2 + y**2 + z**2), profile.distances, profile.relative_weights)
