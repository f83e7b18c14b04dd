"""Observing a periodic box: its copies around the observer, radial distortions, and thinning to a selection."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from largerecon.errors import InputError
from largerecon.mocks.cutsky.selection import SkySelection, SkyTable

MAX_CELL = 250.0  # Mpc/h: a larger box is divided, so that only the parts that meet the survey are visited


@dataclass(frozen=True, eq=False)
class PeriodicTracers:
    """A box in memory.

    position: from 0 to `boxsize`, with the observer at zero.
    rsd_shift: the velocities in Mpc/h, or None to stay in real space.
    rank_fraction: the fraction of the tracers that are heavier than each, or None to thin at random.
    """

    position: np.ndarray
    boxsize: np.ndarray
    rsd_shift: np.ndarray | None
    rank_fraction: np.ndarray | None

    @property
    def density(self) -> float:
        return len(self.position) / float(self.boxsize.prod())


def observe_box(box: PeriodicTracers, selection: SkySelection, rng: np.random.Generator) -> tuple[np.ndarray, SkyTable]:
    """The row of `box` that each observed tracer is a copy of, and the tracers' columns."""
    radial = selection.radial
    max_fraction = radial.densities.max() / box.density
    if max_fraction > 1 + 1e-9:
        raise InputError(
            f"n(z) reaches {radial.densities.max():.3g} at z = {radial.redshifts[radial.densities.argmax()]:.3g}, "
            f"which is above the box's density of {box.density:.3g}: lower density, or use a denser box"
        )
    divisions = np.ceil(box.boxsize / MAX_CELL).astype(int)
    cell_rows = _group_rows(box, divisions, max_fraction)
    max_shift = 0.0 if box.rsd_shift is None else float(np.linalg.norm(box.rsd_shift, axis=1).max())
    batches = [_observe_rows(box, selection, np.empty(0, np.intp), np.empty(0), np.zeros(3), rng)]
    for index in _iterate_visible_cells(selection, box.boxsize / divisions, max_shift):
        copy, cell = np.divmod(index, divisions)
        rows = cell_rows[np.ravel_multi_index(tuple(cell), divisions)]
        if box.rank_fraction is None:  # only the candidates are drawn, so a sparse survey costs less
            rows = rng.choice(rows, rng.binomial(len(rows), min(max_fraction, 1)), replace=False, shuffle=False)
            thresholds = max_fraction * rng.random(len(rows))
        else:
            thresholds = box.rank_fraction[rows]
        batches.append(_observe_rows(box, selection, rows, thresholds, copy * box.boxsize, rng))
    rows, sky, completeness = (np.concatenate(parts, -1) for parts in zip(*batches, strict=True))
    if not len(rows):
        raise InputError("the selection contains no tracer: widen ra, dec or zrange, raise density, or use fewer holes")
    return rows, selection.build_table(sky, completeness, 1 / completeness)


def _group_rows(box: PeriodicTracers, divisions: np.ndarray, max_fraction: float) -> list[np.ndarray]:
    """The rows in each cell of the box, without those that are too light at every redshift."""
    rows = (
        np.arange(len(box.position)) if box.rank_fraction is None else np.flatnonzero(box.rank_fraction < max_fraction)
    )
    indices = (box.position[rows] * (divisions / box.boxsize)).astype(np.intp)
    cells = np.ravel_multi_index(tuple(indices.T), divisions, mode="clip")
    return np.split(
        rows[np.argsort(cells, kind="stable")], np.bincount(cells, minlength=divisions.prod()).cumsum()[:-1]
    )


def _iterate_visible_cells(selection: SkySelection, cell: np.ndarray, max_shift: float) -> Iterator[np.ndarray]:
    """The indices of the cells whose bounding sphere may meet the survey. Cell 0 has its corner at the observer."""
    near, far = selection.radial.distance_range + np.array([-max_shift, max_shift])
    radius = np.linalg.norm(cell) / 2
    x_indices, *yz_indices = (np.arange(-count, count) for count in np.ceil(far / cell).astype(int))
    for x_index in x_indices:
        indices = np.stack(np.meshgrid(x_index, *yz_indices, indexing="ij"), -1).reshape(-1, 3)
        centres = (indices + 0.5) * cell
        distance = np.linalg.norm(centres, axis=1)
        ra, dec, _ = selection.radial.distances.to_sky(centres).T
        angle = np.degrees(np.arcsin(np.minimum(radius / distance, 1)))
        # A tracer that is nearer than its shift can appear on the opposite side of the sky.
        overlaps_sky = selection.footprint.bounds.may_overlap(ra, dec, angle) | (distance - radius <= max_shift)
        yield from indices[overlaps_sky & (distance + radius >= near) & (distance - radius <= far)]


def _observe_rows(
    box: PeriodicTracers,
    selection: SkySelection,
    rows: np.ndarray,
    thresholds: np.ndarray,
    offset: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The observed rows, their RA, DEC and Z, and their completeness.

    A tracer is a target where n(z), as a fraction of the box's density, exceeds its threshold.
    """
    position = box.position[rows] + offset
    if box.rsd_shift is not None:
        squared_distance = np.maximum(np.einsum("ij,ij->i", position, position), 1e-12)
        position *= 1 + (np.einsum("ij,ij->i", box.rsd_shift[rows], position) / squared_distance)[:, None]
    sky = selection.radial.distances.to_sky(position).T
    is_target = selection.radial.contains(sky[2]) & (
        thresholds < selection.radial.compute_density(sky[2]) / box.density
    )
    rows, sky = rows[is_target], sky[:, is_target]
    completeness = selection.footprint.compute_completeness(sky[0], sky[1])
    is_observed = rng.random(len(rows)) < completeness
    return rows[is_observed], sky[:, is_observed], completeness[is_observed]
