"""`Particles`: weighted positions by block, from a sorted catalogue or drawn as they are needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from largerecon.backends.base import LatticePlanes
from largerecon.backends.points import (
    POINT,
    TILE,
    compute_first_coordinate,
    confine_points,
    count_tiles,
    encode_points,
    list_tile_ranges,
    sort_by_tile,
)
from largerecon.catalog.catalog import Catalog
from largerecon.engine.computation import Computation
from largerecon.engine.store.workspace import Tables
from largerecon.grid import Block, Grid
from largerecon.tables.columns import BATCH_ROWS, load_columns, split_rows

DRAW_ROWS = 2**16
READER_ROW_BYTES = 96  # of a batch of a catalogue's columns, while it is read and converted


class Particles(Protocol):
    """Weights have a mean of 1, which keeps masses within float32."""

    @property
    def total_weight(self) -> float: ...

    def iterate_points(self, block: Block) -> Iterator[np.ndarray | LatticePlanes]:
        """Batches that hold each point of the block once, and perhaps points near it."""

    def count_resident_bytes(self, block: Block) -> int:
        """The memory that `iterate_points` adds to a task."""


def _split_runs(row_count: int) -> list[Block]:
    """The row ranges that are sorted one at a time. They depend on nothing else, so a resumed job has the same."""
    return Block.from_shape([row_count]).split([min(max(-(-row_count // 16), 2**18), 2**22)])


@dataclass(frozen=True)
class SortedParticles:
    """A catalogue as runs of rows, each sorted by tile on its own, so that no step holds all of it."""

    grid: Grid
    row_count: int
    tables: Tables
    is_stored: bool
    total_weight: float

    def iterate_points(self, block: Block) -> Iterator[np.ndarray]:
        ranges = list_tile_ranges(block, self.grid.shape)
        for run in _split_runs(self.row_count):
            points, offsets = self.tables.get(f"{run}.points").view(POINT), self.tables.get(f"{run}.offsets")
            for first, last in ranges:
                yield points[offsets[first] : offsets[last]]

    def count_resident_bytes(self, block: Block) -> int:
        run_bytes = POINT.itemsize * _split_runs(self.row_count)[0].size
        return run_bytes * block.size // self.grid.size if self.is_stored else 0


def sort_catalog(
    computation: Computation, name: str, catalog: Catalog, get_mean_weight: Callable[[], float]
) -> SortedParticles:
    """The mean weight takes a pass over the catalogue, which a dry run does not make."""
    columns = {key: column for key, column in catalog.columns.items() if key in ("position", "weight")}

    def read_points(rows: slice, out: np.ndarray) -> None:
        batch = load_columns(columns, rows)
        weight = batch["weight"] / np.float64(get_mean_weight()) if "weight" in batch else None
        encode_points(batch["position"], computation.grid, weight, out=out)

    return sort_points(computation, name, len(catalog), read_points)


def sort_points(
    computation: Computation, name: str, row_count: int, read_points: Callable[[slice, np.ndarray], None]
) -> SortedParticles:
    """Sort the points that `read_points(rows, out)` encodes. It runs in this process, which has the catalogue."""
    grid, runs, tables = computation.grid, _split_runs(row_count), computation.workspace.get_tables(name)

    def sort_run(run: Block) -> None:
        points = np.empty(run.size, POINT)
        for part in split_rows(run.size):
            read_points(slice(run.lo[0] + part.start, run.lo[0] + part.stop), points[part])
        points, offsets = sort_by_tile(points, grid.shape)
        tables.put(f"{run}.points", points.view(np.uint32))
        tables.put(f"{run}.offsets", offsets)

    computation.reserve_bytes(POINT.itemsize * row_count)
    engine = computation.engine.get_local_engine()
    task_bytes = 2 * POINT.itemsize * runs[0].size + READER_ROW_BYTES * min(runs[0].size, BATCH_ROWS)
    computation.run_stage(
        engine.plan_stage(f"sort {name}", (row_count,), runs[0].shape, task_bytes), sort_run, engine=engine
    )
    return SortedParticles(grid, row_count, tables, computation.is_stored, row_count)


@dataclass(frozen=True)
class UniformRandoms:
    """Poisson points, `expected_count` on average. Each tile has its own seed, so any block draws the same."""

    grid: Grid
    expected_count: float
    seed: int

    @property
    def total_weight(self) -> float:
        return float(self._draw_tile_counts().sum())

    def iterate_points(self, block: Block) -> Iterator[np.ndarray]:
        (xs, ys), counts = self._list_tile_edges(), self._draw_tile_counts()
        for first, last in list_tile_ranges(block, self.grid.shape):
            for tile in range(first, last):
                i, j = divmod(tile, count_tiles(self.grid.shape)[1])
                generator = np.random.SFC64([self.seed, 1, tile])
                for rows in split_rows(counts[tile], DRAW_ROWS):
                    points = generator.random_raw(2 * (rows.stop - rows.start)).view(POINT)
                    confine_points(points, xs[i], xs[i + 1] - xs[i], ys[j], ys[j + 1] - ys[j])
                    yield points

    def count_resident_bytes(self, block: Block) -> int:
        return POINT.itemsize * DRAW_ROWS

    def _list_tile_edges(self) -> list[np.ndarray]:
        """The fixed-point coordinates between tiles, along x and y."""
        return [
            np.array([compute_first_coordinate(node, n) for node in [*range(0, n, TILE), n]])
            for n in self.grid.shape[:2]
        ]

    def _draw_tile_counts(self) -> np.ndarray:
        fractions = np.outer(*(np.diff(edges) / edges[-1] for edges in self._list_tile_edges()))
        return np.random.default_rng([self.seed, 0]).poisson(self.expected_count * fractions).ravel()


@dataclass(frozen=True)
class Lattice:
    """Randoms at origin + (j + ½) × cell / 2: eight a cell, with no shot noise."""

    grid: Grid

    @property
    def total_weight(self) -> float:
        return 8 * self.grid.size

    def iterate_points(self, block: Block) -> Iterator[LatticePlanes]:
        block = block.clip(self.grid.shape)
        coordinates = (
            np.rint((np.arange(2 * lo, 2 * hi) % (2 * n) + 0.5) * 2**31 / n).astype(np.uint32)
            for lo, hi, n in zip(block.lo, block.hi, self.grid.shape, strict=True)
        )
        yield LatticePlanes(*coordinates)

    def count_resident_bytes(self, block: Block) -> int:
        return 0
