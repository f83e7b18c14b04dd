"""Painting by triangular-shaped cloud, and by cloud-in-cell at an offset, as interlacing needs."""

import numpy as np

from largerecon.backends.cic import NEXT, ONE, Patch
from largerecon.backends.points import PERIOD, compile_inline, compile_kernel, locate_coordinate

HALF = np.float32(0.5)


def paint_resampled_points(patch: Patch, points: np.ndarray, order: int, offset: float) -> None:
    """Add the points' weights to a paint buffer. The last two arguments are those of a `Resampler`."""
    # A triangular cloud's first node is the one below a point that is half a cell lower.
    shape, cells = (len(patch.xs) - 1, len(patch.ys) - 1, patch.values.shape[2]), offset - (order - 2) / 2
    _paint_points(patch, points, order == 3, *(np.uint32(round(cells * PERIOD / n) % PERIOD) for n in shape))


@compile_inline
def _locate_nodes(coordinate: int, offset: int, n: int, is_triangular: bool) -> tuple:
    """Three consecutive nodes, and their weights."""
    first, u = locate_coordinate(np.uint32(coordinate + offset), n)
    second = first + NEXT if first + NEXT < np.uint64(n) else np.uint64(0)
    third = second + NEXT if second + NEXT < np.uint64(n) else np.uint64(0)
    lower, upper = (HALF * (ONE - u) * (ONE - u), HALF * u * u) if is_triangular else (ONE - u, np.float32(0))
    return first, second, third, lower, ONE - lower - upper, upper


@compile_kernel
def _paint_points(patch: Patch, points: np.ndarray, is_triangular: bool, dx: int, dy: int, dz: int) -> None:
    values, xs, ys = patch
    for point in points:
        i0, i1, i2, u0, u1, u2 = _locate_nodes(point.x, dx, len(xs) - 1, is_triangular)
        if min(xs[i0], xs[i1], xs[i2]) == len(values) - 1:  # most points of the tiles beside the block
            continue
        j0, j1, j2, v0, v1, v2 = _locate_nodes(point.y, dy, len(ys) - 1, is_triangular)
        k0, k1, k2, w0, w1, w2 = _locate_nodes(point.z, dz, values.shape[2], is_triangular)
        for i, u in ((xs[i0], u0 * point.weight), (xs[i1], u1 * point.weight), (xs[i2], u2 * point.weight)):
            for j, weight in ((ys[j0], u * v0), (ys[j1], u * v1), (ys[j2], u * v2)):
                values[i, j, k0] += weight * w0
                values[i, j, k1] += weight * w1
                values[i, j, k2] += weight * w2
