"""Periodic cloud-in-cell painting and reading, on one block of a mesh."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from largerecon.backends.points import compile_inline, compile_kernel, locate_coordinate
from largerecon.grid import Block, Grid

ONE = np.float32(1)
NEXT = np.uint64(1)
MAX_FLOAT32_WEIGHT = np.float32(2**10)  # of unit points on one node, whose sum then errs by less than 1e-4


class Patch(NamedTuple):
    """The values of a block that spans z, with the index in `values` of each mesh index along x and y.

    The tables have one entry more than the mesh, for the wrap. They make a periodic image, padding and
    a node outside the block all one lookup, with no branch in the kernels.
    """

    values: np.ndarray
    xs: np.ndarray
    ys: np.ndarray


def _make_index_tables(block: Block, grid: Grid, outside: int) -> list[np.ndarray]:
    tables = []
    for lo, size, n in zip(block.lo[:2], block.shape, grid.shape, strict=False):
        tables.append(np.minimum((np.arange(n + 1) - lo) % n, size + outside).astype(np.uint32))
    return tables


def allocate_paint_buffer(block: Block, grid: Grid, dtype: DTypeLike = np.float32) -> Patch:
    """Zeros to paint on. One extra row on x and on y takes what falls outside the block."""
    nx, ny, nz = block.shape
    return Patch(np.zeros((nx + 1, ny + 1, nz), dtype), *_make_index_tables(block, grid, 0))


def get_painted_values(patch: Patch) -> np.ndarray:
    """The block of a paint buffer."""
    return patch.values[:-1, :-1]


@compile_kernel
def flush_paint_buffer(
    patch: Patch, scale: float, offset: float, add: bool, out: np.ndarray
) -> tuple[float, int, float]:
    """Write or `add` `scale` × a paint buffer + `offset` to `out`, and clear the paint buffer.

    Returns the weight that it had, the number of its nodes that had more than MAX_FLOAT32_WEIGHT, and Σ `out`².
    """
    a, b, imprecise_count = np.float32(scale), np.float32(offset), 0
    totals, squares = np.zeros(out.shape[2]), np.zeros(out.shape[2])
    for i in range(out.shape[0]):
        plane_squares = np.zeros(out.shape[2], np.float32)
        for j in range(out.shape[1]):
            row, target = patch.values[i, j], out[i, j]
            for k in range(len(row)):
                target[k] = value = a * row[k] + (b + target[k] if add else b)
                totals[k] += row[k]
                plane_squares[k] += value * value
                imprecise_count += row[k] > MAX_FLOAT32_WEIGHT
                row[k] = 0
        squares += plane_squares
    return totals.sum(), imprecise_count, squares.sum()


def wrap_vector_field(values: np.ndarray, block: Block, grid: Grid) -> Patch:
    """The (3, ...) values of a block, to interpolate. Outside the block, reads stay within the array."""
    return Patch(np.ascontiguousarray(values, np.float32), *_make_index_tables(block, grid, -1))


@compile_inline
def _locate_corners(xs: np.ndarray, ys: np.ndarray, nz: int, x: int, y: int, z: int) -> tuple:
    """The two indices and the weight of the upper one, on each axis."""
    (i, u), (j, v), (k, w) = (
        locate_coordinate(x, len(xs) - 1),
        locate_coordinate(y, len(ys) - 1),
        locate_coordinate(z, nz),
    )
    above = k + NEXT if k + NEXT < np.uint64(nz) else np.uint64(0)
    return xs[i], xs[i + NEXT], u, ys[j], ys[j + NEXT], v, k, above, w


@compile_kernel
def paint_points(patch: Patch, points: np.ndarray) -> None:
    """Add the points' weights to a paint buffer."""
    values, xs, ys = patch
    for point in points:
        i0, i1, u, j0, j1, v, k0, k1, w = _locate_corners(xs, ys, values.shape[2], point.x, point.y, point.z)
        lower, upper = point.weight * (ONE - w), point.weight * w
        for i, a in ((i0, ONE - u), (i1, u)):
            values[i, j0, k0] += a * (ONE - v) * lower
            values[i, j0, k1] += a * (ONE - v) * upper
            values[i, j1, k0] += a * v * lower
            values[i, j1, k1] += a * v * upper


@compile_inline
def _interpolate_linearly(a: np.float32, b: np.float32, t: np.float32) -> np.float32:
    return a + t * (b - a)


@compile_kernel
def interpolate_points(patch: Patch, points: np.ndarray, out: np.ndarray) -> None:
    """Interpolate a vector field at the points, into the leading columns of `out`, which is (3, ≥ n)."""
    values, xs, ys = patch
    for p in range(len(points)):
        point = points[p]
        i0, i1, u, j0, j1, v, k0, k1, w = _locate_corners(xs, ys, values.shape[3], point.x, point.y, point.z)
        for c in range(3):
            a = _interpolate_linearly(values[c, i0, j0, k0], values[c, i0, j0, k1], w)
            b = _interpolate_linearly(values[c, i0, j1, k0], values[c, i0, j1, k1], w)
            d = _interpolate_linearly(values[c, i1, j0, k0], values[c, i1, j0, k1], w)
            e = _interpolate_linearly(values[c, i1, j1, k0], values[c, i1, j1, k1], w)
            out[c, p] = _interpolate_linearly(_interpolate_linearly(a, b, v), _interpolate_linearly(d, e, v), u)


@compile_kernel
def interpolate_column(patch: Patch, x: int, y: int, out: np.ndarray) -> None:
    """`interpolate_points` at (x, y), ¼ of a cell above each node along z and then ¾ above each. It vectorises."""
    values, xs, ys = patch
    nz = values.shape[3]
    i0, i1, u, j0, j1, v, _, _, _ = _locate_corners(xs, ys, nz, x, y, 0)
    nodes = np.empty(nz + 1, np.float32)
    for c in range(3):
        a, b, d, e = values[c, i0, j0], values[c, i0, j1], values[c, i1, j0], values[c, i1, j1]
        for k in range(nz):
            nodes[k] = _interpolate_linearly(
                _interpolate_linearly(a[k], b[k], v), _interpolate_linearly(d[k], e[k], v), u
            )
        nodes[nz], lower, upper = nodes[0], out[c, :nz], out[c, nz:]
        for k in range(nz):
            lower[k] = _interpolate_linearly(nodes[k], nodes[k + 1], np.float32(0.25))
            upper[k] = _interpolate_linearly(nodes[k], nodes[k + 1], np.float32(0.75))
