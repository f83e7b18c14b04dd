"""Mismatches between a run's catalogues, and between them and its box or line of sight."""

from collections.abc import Iterator

import numpy as np

from largerecon.catalog.sampling import Sample
from largerecon.catalog.summary import Summary
from largerecon.catalog.values import WeightStatistics
from largerecon.checks.anisotropy import MAX_ANISOTROPY, estimate_distortion_axis, measure_anisotropy
from largerecon.checks.contrast import choose_mismatch, measure_box_contrasts, measure_survey_contrasts
from largerecon.grid import AXES, Grid

MAX_ZERO_FRACTION, MAX_ZERO_MASS_FRACTION = 0.5, 0.05  # veto flags are zero for some rows, and masses for none
MAX_WEIGHT_GAP = 30.0  # the ratio of two consecutive weights, in sorted order
MAX_WEIGHT_RATIO = 300.0  # of the largest weight to the median: PIP weights reach 129, times an FKP weight
MAX_EXTREME_WEIGHT_GAP = 8.0  # replaces MAX_WEIGHT_GAP above that ratio, since an FKP weight can narrow the gap
TAIL_FACTOR, SCATTER_FACTOR = 0.75, 2.5  # of logarithmic distances from the median weight
MIN_RANDOMS_PER_TRACER = 0.8
MAX_RADIAL_SIGNIFICANCE = 5.5  # shells are few, so valid inputs reach less than in other regions
MAX_WEIGHT_SIGNIFICANCE = 4.0  # of a radial contrast that the weights alone explain
MAX_OVERFLOW = 15.0  # Mpc/h: the depth of the layer of tracers that velocities could move out of a box
MIN_OVERFLOW_COUNT = 50


def _find_weight_gap(weights: WeightStatistics) -> tuple[int, float] | None:
    """The number of rows above the lowest gap that isolates outliers, and the approximate weight below that gap."""
    edges, counts = weights.list_occupied_bins()
    if len(edges) < 2:
        return None
    cumulative, log_edges = np.cumsum(counts), np.log(edges)
    log_median, log_upper = log_edges[np.searchsorted(cumulative, cumulative[-1] * np.array([0.5, 0.84]))]
    is_extreme = log_edges[-1] - log_median > np.log(MAX_WEIGHT_RATIO)
    # A long tail, as of masses, has wide gaps by chance: the limit grows with its length, and with the scatter.
    tail = log_edges[:-1] - log_median
    tail_limit = np.maximum(TAIL_FACTOR * tail, SCATTER_FACTOR * np.minimum(tail, log_upper - log_median))
    limit = np.maximum(np.log(MAX_EXTREME_WEIGHT_GAP if is_extreme else MAX_WEIGHT_GAP), tail_limit)
    gaps = np.flatnonzero((np.diff(log_edges) > limit) & (tail >= 0))
    return (int(cumulative[-1] - cumulative[gaps[0]]), edges[gaps[0]]) if len(gaps) else None


def find_weight_mismatches(summary: Summary, name: str) -> Iterator[str]:
    """Values that stand for missing ones, such as −999, 0 or 999999."""
    weights, noun = summary.weights, "mass" if summary.weighting == "mass" else "weight"
    remedy = f"cut the rows whose {noun} is missing, or choose another column"
    if weights.minimum[0] < 0:
        yield f"{name}: the {noun} in row {weights.minimum[1]} is negative ({weights.minimum[0]:g}): {remedy}"
    zero_fraction = weights.zero_count / summary.count
    if zero_fraction > (MAX_ZERO_MASS_FRACTION if noun == "mass" else MAX_ZERO_FRACTION):
        yield f"{name}: the {noun} is zero in {zero_fraction:.0%} of the rows: {remedy}"
    if summary.weighting != "number" and (gap := _find_weight_gap(weights)):
        (largest, row), (outlier_count, bulk_maximum) = weights.maximum, gap
        yield (
            f"{name}: the {noun} in row {row} is {largest:g}, and in all but {outlier_count:,} of the rows it is at "
            f"most about {bulk_maximum:.2g}: {remedy}"
        )


def _exceeds_box(sample: Sample, boxsize: np.ndarray) -> bool:
    """Whether the tracers keep their density beyond any interval of the box's size. Velocities give a thin tail."""
    extent, count = np.ptp(sample.position, axis=1), len(sample.weight)
    if not (extent > 1.01 * boxsize).any():
        return False
    inside = [
        np.max(np.searchsorted(axis, axis + side, "right") - np.arange(count))
        for axis, side in zip(np.sort(sample.position), boxsize, strict=True)
    ]
    outside = count - np.array(inside)
    depth = outside / count * extent
    is_dense = (outside >= MIN_OVERFLOW_COUNT) & (depth > (extent - boxsize) / 2)
    return bool(is_dense.all() or (is_dense & (depth > MAX_OVERFLOW)).any())


def _format_vector(values: np.ndarray) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def find_box_mismatches(summary: Summary, name: str, grid: Grid) -> Iterator[str]:
    boxsize = np.array(grid.boxsize)
    if _exceeds_box(summary.sample, boxsize):
        cause = "they do not fit in it: check boxsize (--boxsize) and the unit"
    elif contrast := choose_mismatch(measure_box_contrasts(summary.sample, grid)):
        cause = (
            f"they do not fill it evenly, as {contrast}: check boxsize (--boxsize), the unit, and that no file or "
            "rows are missing or repeated; a survey needs its randoms (--randoms)"
        )
    else:
        return
    yield (
        f"{name}: positions run from {_format_vector(summary.low)} to {_format_vector(summary.high)} in a periodic "
        f"box of {_format_vector(boxsize)} Mpc/h, and {cause}"
    )


def _name_direction(vector: np.ndarray | tuple[float, ...]) -> str:
    axis = int(np.argmax(np.abs(vector)))
    return AXES[axis] if abs(vector[axis]) > 0.95 else _format_vector(np.round(vector, 2) * np.sign(vector[axis]) + 0)


def find_axis_mismatches(summary: Summary, name: str, line_of_sight: tuple[float, ...]) -> Iterator[str]:
    for mesh in summary.coarse_meshes:
        if (significance := measure_anisotropy(mesh, line_of_sight)) > MAX_ANISOTROPY:
            yield (
                f"{name}: los is {_name_direction(line_of_sight)}, but the redshift-space distortions appear to lie "
                f"along {_name_direction(estimate_distortion_axis(mesh))} ({significance:.1f} standard deviations): "
                "give the line of sight as los= (--los)"
            )
            return


def find_survey_mismatches(data: Summary, randoms: Summary, name: str, periodic_grid: Grid | None) -> Iterator[str]:
    """`name` is that of the randoms. Positions wrap into `periodic_grid`, where the user has given the box."""
    if randoms.count < MIN_RANDOMS_PER_TRACER * data.count:
        yield (
            f"{name} have {randoms.count:,} rows, and the data {data.count:,}: "
            "check that data and randoms are not swapped, or use more randoms"
        )
    samples = [
        sample if periodic_grid is None else sample.wrap(periodic_grid) for sample in (data.sample, randoms.sample)
    ]
    contrasts = measure_survey_contrasts(*samples)
    radial, contrast = contrasts[0], choose_mismatch(contrasts)
    is_radial = radial.significance > 0.8 * max(other.significance for other in contrasts)
    if is_radial and radial.significance > MAX_RADIAL_SIGNIFICANCE:
        contrast = radial
    is_weighted = (data.weighting, randoms.weighting) != ("number", "number")
    if is_radial and is_weighted and radial.significance > MAX_WEIGHT_SIGNIFICANCE:
        unweighted = measure_survey_contrasts(*(sample.remove_weights() for sample in samples))[0]
        if unweighted.significance < radial.significance / 2:
            yield (
                f"{name} are weighted differently from the data: {radial}, although their counts agree. "
                "Check that both have the same kinds of weight, such as WEIGHT_FKP"
            )
            return
    if contrast is not None:
        problem = "do not cover the data" if contrast.expected < contrast.observed / 10 else "do not match the data"
        causes = (
            "redshift range (--zrange), n(z) and weights"
            if contrast is radial
            else "footprint, masks and redshift range"
        )
        yield f"{name} {problem}: {contrast}. Check that both have the same {causes}"
