"""Kernels that move points back along a displacement and paint them, a cache-sized batch at a time."""

from typing import Any, NamedTuple

import numpy as np

from largerecon.backends.base import Shift
from largerecon.backends.cic import Patch, interpolate_column, interpolate_points, paint_points
from largerecon.backends.points import PERIOD, POINT, compile_inline, compile_kernel
from largerecon.grid import Grid
from largerecon.rsd import compute_shift

BATCH = 1024
_compute_shift: Any = compile_inline(compute_shift)


class ShiftOperator(NamedTuple):
    """A `Shift` on a grid, in the types that kernels take."""

    displacement_scale: np.float32
    f: np.float32
    direction: np.ndarray
    origin: np.ndarray
    scale: np.ndarray  # one Mpc/h in fixed point


def make_operator(shift: Shift, grid: Grid) -> ShiftOperator:
    vectors = np.array([shift.direction, grid.origin, PERIOD / np.array(grid.boxsize)], np.float32)
    return ShiftOperator(np.float32(shift.displacement_scale), np.float32(shift.f), *vectors)


@compile_kernel
def _convert_to_shifts(operator: ShiftOperator, points: np.ndarray, psi: np.ndarray) -> None:
    """Replace Ψ at the points, which is (3, ≥ n), by their shifts."""
    scale, f, (rx, ry, rz), x, y, z = (
        operator.displacement_scale,
        operator.f,
        operator.direction,
        psi[0],
        psi[1],
        psi[2],
    )
    if rx or ry or rz:
        for p in range(len(points)):
            x[p], y[p], z[p] = _compute_shift((x[p], y[p], z[p]), (rx, ry, rz), scale, f)
        return
    (ox, oy, oz), (sx, sy, sz) = operator.origin, operator.scale
    for p in range(len(points)):
        point = points[p]
        rx, ry, rz = ox + np.float32(point.x) / sx, oy + np.float32(point.y) / sy, oz + np.float32(point.z) / sz
        r2 = rx * rx + ry * ry + rz * rz + np.float32(1e-6)
        x[p], y[p], z[p] = _compute_shift((x[p], y[p], z[p]), (rx, ry, rz), scale, f / r2)


@compile_kernel
def store_shifts(field: Patch, operator: ShiftOperator, points: np.ndarray, out: np.ndarray) -> None:
    """Write each point's shift to the row of `out` whose index the point holds instead of a weight."""
    psi, words = np.empty((3, BATCH), np.float32), points.view(np.uint32)
    for start in range(0, len(points), BATCH):
        batch = points[start : start + BATCH]
        interpolate_points(field, batch, psi)
        _convert_to_shifts(operator, batch, psi)
        for p in range(len(batch)):
            row = words[4 * (start + p) + 3]
            out[row, 0], out[row, 1], out[row, 2] = psi[0, p], psi[1, p], psi[2, p]


@compile_inline
def _paint_batch(
    paint_buffer: Patch, operator: ShiftOperator, points: np.ndarray, psi: np.ndarray, shifted: np.ndarray
) -> None:
    """Paint the points, less their shifts. `shifted` is a buffer for them."""
    _convert_to_shifts(operator, points, psi)
    # As plain integers, since a loop over records does not vectorise.
    (sx, sy, sz), source, target = operator.scale, points.view(np.uint32), shifted.view(np.uint32)
    x, y, z = psi[0], psi[1], psi[2]
    for p in range(len(points)):
        target[4 * p] = source[4 * p] - np.int64(x[p] * sx)
        target[4 * p + 1] = source[4 * p + 1] - np.int64(y[p] * sy)
        target[4 * p + 2] = source[4 * p + 2] - np.int64(z[p] * sz)
        target[4 * p + 3] = source[4 * p + 3]
    paint_points(paint_buffer, shifted[: len(points)])


@compile_kernel
def paint_shifted_points(paint_buffer: Patch, field: Patch, operator: ShiftOperator, points: np.ndarray) -> None:
    psi, shifted = np.empty((3, BATCH), np.float32), np.empty(BATCH, POINT)
    for start in range(0, len(points), BATCH):
        batch = points[start : start + BATCH]
        interpolate_points(field, batch, psi)
        _paint_batch(paint_buffer, operator, batch, psi, shifted)


@compile_kernel
def paint_shifted_lattice(
    paint_buffer: Patch, field: Patch, operator: ShiftOperator, xs: np.ndarray, ys: np.ndarray, zs: np.ndarray
) -> None:
    """`paint_shifted_points` for the points of `LatticePlanes`."""
    nz = len(zs) // 2
    psi, column, shifted = np.empty((3, 2 * nz), np.float32), np.empty(2 * nz, POINT), np.empty(2 * nz, POINT)
    for k in range(2 * nz):
        column[k].z, column[k].weight = zs[k % nz * 2 + k // nz], 1  # the order that `interpolate_column` gives
    for x in xs:
        for k in range(2 * nz):
            column[k].x = x
        for y in ys:
            for k in range(2 * nz):
                column[k].y = y
            interpolate_column(field, x, y, psi)
            _paint_batch(paint_buffer, operator, column, psi, shifted)
