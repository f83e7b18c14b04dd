"""Random changes to a training run: errors that users' inputs have, and symmetries of the problem."""

from dataclasses import replace

import numpy as np

from largerecon.catalog import Catalog
from largerecon.grid import parse_direction
from largerecon.modes import Modes
from largerecon.tables.columns import load_rows
from largerecon.training.optimizer import Sample
from largerecon.training.ranges import draw_log_uniform
from largerecon.training.setting import Observation

# Without these runs, a rich cluster or a wrong mass makes a network give values in the hundreds.
WEIGHT_SCATTER_RANGE, SCATTERED_WEIGHTS_FRACTION = (0.2, 1.4), 0.05  # the range is in dex
CLUSTER_MEMBERS, CLUSTER_FRACTION = (100, 4000), 0.03
CLUSTER_WIDTH, CLUSTER_LENGTHS = 0.6, (1.0, 12.0)  # Mpc/h, across and along the line of sight


def add_outliers(observation: Observation, rng: np.random.Generator) -> Observation:
    """In a few runs, scatter the weights or add a cluster that the true field does not have."""
    data = observation.data
    if rng.random() < SCATTERED_WEIGHTS_FRACTION:
        factors = 10 ** (rng.uniform(*WEIGHT_SCATTER_RANGE) * rng.standard_normal(len(data)))
        data = replace(data, weight=factors if data.weight is None else data.weight * factors)
    if rng.random() < CLUSTER_FRACTION and not data.lazy:
        data = _add_cluster(data, np.array(parse_direction(observation.los)), rng)
    return observation._replace(data=data)


def _add_cluster(data: Catalog, direction: np.ndarray, rng: np.random.Generator) -> Catalog:
    """Its members are copies of one tracer."""
    count = min(int(draw_log_uniform(rng, *CLUSTER_MEMBERS)), len(data) // 2)
    data = data.take(np.concatenate([np.arange(len(data)), np.full(count, rng.integers(len(data)))]))
    position = load_rows(data.position, slice(None)).copy()
    along = rng.normal(0, draw_log_uniform(rng, *CLUSTER_LENGTHS), (count, 1)) * direction
    position[len(data) - count :] += rng.normal(0, CLUSTER_WIDTH, (count, 3)) + along
    return replace(data, position=position)


def compute_translation(offset: np.ndarray, modes: Modes) -> np.ndarray:
    """The factor that gives a field's values at its nodes + offset."""
    x, y, z = (np.exp(1j * k * np.float32(distance)) for k, distance in zip(modes.odd, offset, strict=True))
    return x * y * z


def apply_random_symmetry(sample: Sample, rng: np.random.Generator) -> Sample:
    """One of the 16 flips and transpositions that keep the last axis last. The line of sight must be fixed."""
    signs, is_transposed = rng.choice([-1, 1], 3), rng.random() < 0.5

    def apply_symmetry(values: np.ndarray) -> np.ndarray:
        values = values.swapaxes(-3, -2) if is_transposed else values
        return values[..., :: signs[0], :: signs[1], :: signs[2]].copy()

    run = sample.run.transpose((1, 0, 2)) if is_transposed else sample.run
    return Sample(
        apply_symmetry(sample.fields),
        apply_symmetry(sample.target),
        replace(run, direction=tuple((signs * run.direction).tolist())),
        sample.boundary,
        None if sample.footprint is None else apply_symmetry(sample.footprint),
    )
