"""Particles in fixed point, and their order by tile.

A coordinate is a uint32 fraction of the box. It wraps by overflow, never equals the box size, and is as
precise in the far corner of a 4096³ mesh (1e-6 cells) as at the origin, which float32 is not.
"""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

import numpy as np
from numba import njit
from numba.core.caching import FunctionCache

from largerecon.grid import Block, Grid, Shape

POINT = np.dtype([("x", "u4"), ("y", "u4"), ("z", "u4"), ("weight", "f4")], align=True)
PERIOD = 2**32  # one box length
TILE = 8  # a tile is a column of TILE × TILE cells along all of z, which fits in cache

_CACHE_ERRORS = OSError, EOFError, UnpicklingError

compile_inline = njit(inline="always")


class _OptionalCache(FunctionCache):
    """numba raises when its cache is full, unwritable or damaged, although the function can be compiled without it."""

    def load_overload(self, *args: Any) -> Any:
        with suppress(*_CACHE_ERRORS):
            return super().load_overload(*args)
        return None

    def save_overload(self, *args: Any) -> None:
        with suppress(*_CACHE_ERRORS):
            super().save_overload(*args)


def compile_kernel(function: Callable) -> Any:
    """Kernels are serial and release the GIL: the engine supplies the threads."""
    dispatcher: Any = njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    with suppress(RuntimeError):  # neither the package's directory nor the home is writable
        dispatcher._cache = _OptionalCache(function)  # as `cache=True` does with numba's own class
    return dispatcher


def encode_points(
    position: np.ndarray, grid: Grid, weight: np.ndarray | None = None, out: np.ndarray | None = None
) -> np.ndarray:
    """Points from (n, 3) positions in Mpc/h, wrapped into the box."""
    points = np.empty(len(position), POINT) if out is None else out
    _encode_coordinates(points, as_kernel_input(position), np.array(grid.origin), PERIOD / np.array(grid.boxsize))
    if weight is not None:
        points["weight"] = weight
    return points


def as_kernel_input(values: np.ndarray) -> np.ndarray:
    """A native, contiguous, read-only float view or copy, so that a kernel compiles for two types only."""
    result = np.ascontiguousarray(values, "f4" if values.dtype.str[1:] == "f4" else "f8").view()
    result.flags.writeable = False
    return result


@compile_kernel
def _encode_coordinates(points: np.ndarray, position: np.ndarray, origin: np.ndarray, scale: np.ndarray) -> None:
    for p in range(len(points)):
        point = points[p]
        point.x = np.int64(np.rint((position[p, 0] - origin[0]) * scale[0]))
        point.y = np.int64(np.rint((position[p, 1] - origin[1]) * scale[1]))
        point.z = np.int64(np.rint((position[p, 2] - origin[2]) * scale[2]))
        point.weight = 1


@compile_inline
def locate_coordinate(coordinate: Any, n: int) -> tuple[np.uint64, np.float32]:
    """The node below a coordinate on an axis of `n` nodes, and the distance from it in cells."""
    scaled = np.uint64(coordinate) * np.uint64(n)
    return scaled >> np.uint64(32), np.float32(np.uint32(scaled)) * np.float32(1 / PERIOD)


def compute_first_coordinate(node: int, n: int) -> int:
    """The lowest coordinate that `locate_coordinate` gives to `node`."""
    return -(-node * PERIOD // n)


def count_tiles(shape: Shape) -> tuple[int, int]:
    """The number of tiles along x and y. Tile (i, j) has the index i × ny + j."""
    return -(-shape[0] // TILE), -(-shape[1] // TILE)


def list_tile_ranges(block: Block, shape: Shape) -> list[tuple[int, int]]:
    """The half-open ranges of indices of the tiles that touch `block`, each tile once."""
    rows, columns = (np.unique(np.arange(block.lo[a], block.hi[a]) % shape[a] // TILE) for a in (0, 1))
    tiles = (rows[:, None] * count_tiles(shape)[1] + columns).ravel()
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(tiles, np.flatnonzero(np.diff(tiles) > 1) + 1)]


def pad_to_tiles(block: Block, shape: Shape) -> Block:
    """The nodes that the points of the tiles that touch `block` lie between."""
    lo, hi = [0, 0, 0], list(shape)
    for axis, n in enumerate(shape[:2]):
        last = block.hi[axis] - 1
        lo[axis] = block.lo[axis] - block.lo[axis] % n % TILE
        hi[axis] = last + min(TILE - last % n % TILE, n - last % n) + 1
    return Block(tuple(lo), tuple(hi)).clip(shape)


def compute_tile_offsets(points: np.ndarray, shape: Shape) -> np.ndarray:
    """Where each tile starts among the points once they are sorted, and then their number."""
    offsets = np.zeros(np.prod(count_tiles(shape)) + 1, np.int64)
    _count_by_tile(offsets[1:], points, *shape[:2])
    return offsets.cumsum()


def sort_by_tile(points: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The points in a stable order by tile, and their tile offsets."""
    # Zeroing brings the result into cache in order, which halves the time of the scattered writes.
    offsets, result = compute_tile_offsets(points, shape), np.zeros(len(points), POINT)
    _scatter_by_tile(result, offsets.copy(), points, *shape[:2])
    return result, offsets


@compile_inline
def _locate_tile(x: int, y: int, nx: int, ny: int) -> int:
    return int(
        np.int64(locate_coordinate(x, nx)[0]) // TILE * ((ny + TILE - 1) // TILE)
        + np.int64(locate_coordinate(y, ny)[0]) // TILE
    )


@compile_kernel
def _count_by_tile(counts: np.ndarray, points: np.ndarray, nx: int, ny: int) -> None:
    for point in points:
        counts[_locate_tile(point.x, point.y, nx, ny)] += 1


@compile_kernel
def _scatter_by_tile(result: np.ndarray, next_indices: np.ndarray, points: np.ndarray, nx: int, ny: int) -> None:
    for point in points:
        tile = _locate_tile(point.x, point.y, nx, ny)
        result[next_indices[tile]] = point
        next_indices[tile] += 1


@compile_kernel
def confine_points(points: np.ndarray, x: int, width: int, y: int, depth: int) -> None:
    """Turn random bits into points of unit weight within one tile."""
    for point in points:
        point.x = np.uint64(x) + (np.uint64(point.x) * np.uint64(width) >> np.uint64(32))
        point.y = np.uint64(y) + (np.uint64(point.y) * np.uint64(depth) >> np.uint64(32))
        point.weight = 1
