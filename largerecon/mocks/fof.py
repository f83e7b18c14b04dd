"""Periodic friends-of-friends.

Particles are sorted into columns at least a linking length wide, and by z within each, so that friends are found
by sliding a window along neighbouring columns. A group's root is its first particle in that order, whatever the
order in which its links were found.
"""

import math
from dataclasses import dataclass

import numpy as np

from largerecon.backends.points import PERIOD, compile_inline, compile_kernel, locate_coordinate
from largerecon.engine import Engine
from largerecon.engine.in_place import map_slices

ENTRY = np.dtype([("x", "u4"), ("y", "u4"), ("z", "u4"), ("row", "u4")], align=True)
WORDS_PER_POINT = 7  # the four-byte words of memory that `find_groups` needs
NO_GROUP = 2**32 - 1


@dataclass(frozen=True)
class Groups:
    """Group g has the points at rows[starts[g] : starts[g + 1]]."""

    rows: np.ndarray
    starts: np.ndarray


def find_groups(points: np.ndarray, linking_length: float, min_size: int, memory: np.ndarray, engine: Engine) -> Groups:
    """The groups of at least `min_size` points. `linking_length` is a fraction of the box, below 0.5.

    `memory` has WORDS_PER_POINT words for each point, and holds the result.
    """
    count, link_distance = len(points), linking_length * PERIOD
    words = memory.view(np.uint32)
    entries = words[: 4 * count].view(ENTRY)
    parent, labels, rows = words[4 * count : WORDS_PER_POINT * count].reshape(3, count)
    # The columns form a grid of width × width.
    width = max(1, min(int(PERIOD / (link_distance + 2)), math.isqrt(count)))
    offsets = _sort_columns(points, width, entries)

    def sort_slab(slab: slice) -> None:
        _sort_within_columns(entries, offsets[slab.start * width : slab.stop * width + 1], parent)

    def link_within_slab(slab: slice) -> int:
        for i in range(slab.start, slab.stop):
            _link_rows(entries, offsets, parent, width, i, link_distance, False)
            if i + 1 < slab.stop:
                _link_rows(entries, offsets, parent, width, i, link_distance, True)
        return slab.stop - 1

    map_slices(engine, width, sort_slab)
    for last in map_slices(
        engine, width, link_within_slab
    ):  # serial, since a link between slabs joins two threads' trees
        _link_rows(entries, offsets, parent, width, last, link_distance, True)
    starts = _collect_groups(entries, parent, labels, rows, min_size)
    return Groups(rows[: starts[-1]], starts)


@compile_inline
def _locate_column(x: int, y: int, width: int) -> np.uint64:
    return locate_coordinate(x, width)[0] * np.uint64(width) + locate_coordinate(y, width)[0]


@compile_kernel
def _sort_columns(points: np.ndarray, width: int, entries: np.ndarray) -> np.ndarray:
    offsets = np.zeros(width * width + 1, np.int64)
    for point in points:
        offsets[_locate_column(point.x, point.y, width)] += 1
    offsets = offsets.cumsum()
    for row in range(len(points) - 1, -1, -1):
        point = points[row]
        column = _locate_column(point.x, point.y, width)
        offsets[column] -= 1
        entry = entries[offsets[column]]
        entry.x, entry.y, entry.z, entry.row = point.x, point.y, point.z, row
    return offsets


@compile_kernel
def _sort_within_columns(entries: np.ndarray, offsets: np.ndarray, parent: np.ndarray) -> None:
    """Shell-sort each column by z, and make every entry a group of its own."""
    for column in range(len(offsets) - 1):
        start, stop = offsets[column], offsets[column + 1]
        for gap in (701, 132, 23, 1):
            for p in range(start + gap, stop):
                x, y, z, row = entries[p].x, entries[p].y, entries[p].z, entries[p].row
                q = p
                while q - gap >= start and entries[q - gap].z > z:
                    entries[q] = entries[q - gap]
                    q -= gap
                entries[q].x, entries[q].y, entries[q].z, entries[q].row = x, y, z, row
    for p in range(offsets[0], offsets[-1]):
        parent[p] = p


@compile_inline
def compute_separation(a: int, b: int) -> float:
    """From coordinate b to the nearest image of a."""
    return np.float64(np.int32(np.int64(a) - np.int64(b)))


@compile_inline
def _find_root(parent: np.ndarray, p: int) -> int:
    node = np.uint32(p)
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node  # type: ignore[return-value]


@compile_inline
def _link_if_close(entries: np.ndarray, parent: np.ndarray, p: int, q: int, link_distance: float) -> None:
    a, b = entries[np.uint64(p)], entries[np.uint64(q)]
    dx, dy, dz = compute_separation(a.x, b.x), compute_separation(a.y, b.y), compute_separation(a.z, b.z)
    if dx**2 + dy**2 + dz**2 <= link_distance * link_distance:
        first, second = _find_root(parent, p), _find_root(parent, q)
        parent[max(first, second)] = min(first, second)


@compile_inline
def _link_columns(
    entries: np.ndarray, offsets: np.ndarray, parent: np.ndarray, a: int, b: int, link_distance: float
) -> None:
    low, start, stop, window = offsets[b], offsets[b], offsets[b + 1], np.int64(link_distance) + 1
    for p in range(offsets[a], offsets[a + 1]):
        z = np.int64(entries[p].z)
        if a == b:
            low = p + 1
        while low < stop and entries[low].z < z - window:
            low += 1
        q = low
        while q < stop and entries[q].z <= z + window:
            _link_if_close(entries, parent, p, q, link_distance)
            q += 1
        if z < window or z + window >= PERIOD:  # friends across the face of the box
            for q in range(start, stop):
                _link_if_close(entries, parent, p, q, link_distance)


@compile_kernel
def _link_rows(
    entries: np.ndarray,
    offsets: np.ndarray,
    parent: np.ndarray,
    width: int,
    i: int,
    link_distance: float,
    next_row: bool,
) -> None:
    """Link the columns of row i with each other, or if `next_row` with those of the next row."""
    other = (i + 1) % width if next_row else i
    for j in range(width):
        for step in range(-1 if next_row else 0, 2):
            k = j + step
            k = k + width if k < 0 else k - width if k >= width else k
            _link_columns(entries, offsets, parent, i * width + j, other * width + k, link_distance)


@compile_kernel
def _collect_groups(
    entries: np.ndarray, parent: np.ndarray, labels: np.ndarray, rows: np.ndarray, min_size: int
) -> np.ndarray:
    """List the members of each large group in `rows`, and return where each begins."""
    labels[:] = 0
    for p in range(len(parent)):
        parent[p] = parent[parent[p]]  # a parent comes first, so it already points at the root
        labels[parent[p]] += 1
    groups = 0
    for size in labels:
        groups += size >= min_size
    starts, group = np.zeros(groups + 1, np.int64), 0
    for p in range(len(parent)):
        if labels[p] >= min_size:
            starts[group + 1] = starts[group] + labels[p]
            labels[p] = starts[group]
            group += 1
        else:
            labels[p] = NO_GROUP
        if labels[parent[p]] != NO_GROUP:
            rows[labels[parent[p]]] = entries[p].row
            labels[parent[p]] += 1
    return starts
