"""One pass over a catalogue, which checks it and finds what a run needs to know of it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from largerecon.catalog.catalog import Catalog
from largerecon.catalog.sampling import CoarseMesh, Sample, Sampler, allocate_coarse_meshes
from largerecon.catalog.values import ValueChecker, WeightStatistics
from largerecon.errors import InputError


@dataclass(frozen=True)
class Summary:
    count: int
    low: np.ndarray
    high: np.ndarray
    weights: WeightStatistics
    weighting: str  # "number", "mass" or "other"
    digest: str  # of the positions and weights, if asked for
    sample: Sample
    coarse_meshes: list[CoarseMesh]  # of a box whose line of sight is not known

    @property
    def mean_weight(self) -> float:
        return self.weights.total / self.count


def summarize_catalog(catalog: Catalog, digest: bool = False) -> Summary:
    """Raises `InputError` for values that cannot give a right result."""
    hashes = {name: hashlib.sha256() for name in ("position", "weight")}
    has_unknown_axis = catalog.boxsize is not None and catalog.los is None and catalog.space != "real"
    meshes = allocate_coarse_meshes(catalog.boxsize) if has_unknown_axis else []
    checker, sampler, mass_ratios = (
        ValueChecker(catalog.columns, catalog.boxsize, catalog.origin),
        Sampler(len(catalog)),
        [],
    )
    with _name_source(catalog):
        for rows, batch in checker.iterate_batches():
            position, weight = batch["position"], batch.get("weight")
            sampler.add(position, weight, rows)
            for mesh in meshes:
                mesh.add(position, weight)
            for name in hashes.keys() & batch.keys() if digest else ():
                hashes[name].update(np.ascontiguousarray(batch[name], "<f8").data)
            if weight is not None and "mass" in batch:
                with np.errstate(divide="ignore", invalid="ignore"):
                    ratio = np.divide(weight, batch["mass"], dtype=float)
                mass_ratios += [np.fmin.reduce(ratio), np.fmax.reduce(ratio)]
    weights = checker.weights
    is_uniform = _is_constant([weights.minimum[0], weights.maximum[0]])
    weighting = "number" if is_uniform else "mass" if _is_constant(mass_ratios) else "other"
    joint_digest = "".join(column.hexdigest() for column in hashes.values())
    return Summary(
        len(catalog), checker.low, checker.high, weights, weighting, joint_digest, sampler.get_sample(), meshes
    )


def _is_constant(values: list[float]) -> bool:
    return bool(values) and all(abs(value - values[0]) <= 1e-4 * abs(values[0]) for value in values)


@contextmanager
def _name_source(catalog: Catalog) -> Iterator[None]:
    """Add the catalogue's file to an error that does not name it."""
    try:
        yield
    except InputError as error:
        source = catalog.attrs.get("source")
        if source is None or any(str(file.path) in str(error) for file in catalog.files):
            raise
        raise InputError(f"{source}: {error}") from error
