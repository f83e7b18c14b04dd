"""Pairs on disk: each is a catalogue with its true linear field."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.catalog import Catalog
from largerecon.catalog.linear import read_linear
from largerecon.catalog.reading import read_catalog
from largerecon.catalog.summary import summarize_catalog
from largerecon.cosmology import Cosmology
from largerecon.engine.store import compute_fingerprint, get_grid
from largerecon.engine.store.datasets import build_indexed_coordinates
from largerecon.errors import InputError, resolve_path
from largerecon.grid import AXES, Grid
from largerecon.training.pairs.resampling import resample

MAX_RESIDENT_VOXELS = 128**3  # of a linear field that is kept in memory
MAX_RESAMPLED_VOXELS = 256**3
Paths = str | os.PathLike | Iterable[str | os.PathLike]


@dataclass(frozen=True)
class Pair:
    path: Path
    catalog: Catalog
    linear: xr.DataArray
    grid: Grid

    @property
    def growth_rate(self) -> float:
        omega_m = self.catalog.omega_m or Cosmology.omega_m
        return Cosmology(omega_m=omega_m).growth_rate(self.catalog.require("redshift", f"{self.path}: redshift space"))

    @property
    def is_populated(self) -> bool:
        """Whether the tracers are galaxies already, and not halos to populate."""
        return self.catalog.attrs.get("kind") == "galaxies" or self.catalog.mass is None

    @property
    def digest(self) -> str:
        """Changes with the tracers, and with the linear field. Large columns are sampled."""
        columns = [np.asarray(column[:4096]) for column in self.catalog.columns.values()]
        sample = hashlib.sha256(b"".join(column.tobytes() for column in columns)).hexdigest()
        return compute_fingerprint(summarize_catalog(self.catalog, digest=True).digest, sample, self.simulation_id)

    @property
    def simulation_id(self) -> str:
        """Equal for pairs that have the same initial field, such as two HOD draws on the same halos."""
        return np.asarray(self.linear[:2, :2, :2]).tobytes().hex()

    def resample(self, cellsize: ArrayLike | None) -> "Pair":
        """The pair on the mesh with even sizes whose cells are the nearest to `cellsize`. None keeps its own."""
        if cellsize is None:
            return self
        shape = 2 * np.rint(np.divide(self.grid.boxsize, cellsize) / 2)
        grid = Grid.create(shape, self.grid.boxsize, self.grid.origin)
        if grid.shape == self.grid.shape:
            return self
        if (shape > self.grid.shape).any() or self.grid.size > MAX_RESAMPLED_VOXELS:
            raise InputError(
                f"{self.path}: cellsize={cellsize} needs a linear field with cells no larger than that and at most "
                f"256³ nodes, and this has cells of {self.grid.cell.max():.3g} Mpc/h on {self.grid.shape} nodes"
            )
        values = resample(self.linear.transpose(*AXES).to_numpy(), self.grid, grid)
        linear = xr.DataArray(values, build_indexed_coordinates(grid, AXES), AXES, attrs=self.linear.attrs)
        return replace(self, linear=linear, grid=grid)


def find_pairs(paths: Paths) -> list[Path]:
    """Each path is a pair, or a directory of them."""
    pair_paths = []
    for path in map(resolve_path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir() and not (path / "zarr.json").exists():
            entries = sorted(item for item in path.iterdir() if item.suffix == ".npz" or (item / "zarr.json").exists())
            if not entries:
                raise InputError(f"{path} holds no pairs: make some with largerecon simulate or largerecon pair")
            pair_paths += entries
        elif path.exists():
            pair_paths.append(path)
        else:
            raise InputError(f"{path} does not exist")
    if not pair_paths:
        raise InputError("no pairs were given")
    return pair_paths


def _read_pair(path: Path) -> Pair:
    catalog, linear = read_catalog(path), read_linear(path)
    grid = get_grid(linear)
    box = catalog.require("boxsize", f"{path}: a pair"), catalog.origin
    if not np.allclose([grid.boxsize, grid.origin], box, rtol=1e-5, atol=1e-3):
        raise InputError(f"{path}: the linear field and the catalogue are in different boxes")
    if grid.size <= MAX_RESIDENT_VOXELS:
        linear = linear.compute(scheduler="synchronous")
    return Pair(path, catalog, linear, grid)


class Pairs:
    """Pairs by index, of which as many stay in memory as `cache_bytes` allows."""

    def __init__(self, paths: Paths, cache_bytes: int) -> None:
        self.paths, self.cache_bytes = find_pairs(paths), cache_bytes
        first = _read_pair(self.paths[0])
        pair_bytes = first.catalog.resident_bytes + 4 * min(first.grid.size, MAX_RESIDENT_VOXELS)
        self._read_cached = lru_cache(max(cache_bytes // (2 * pair_bytes), 1))(_read_pair)

    def __reduce__(self) -> tuple:
        return Pairs, (self.paths, self.cache_bytes)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Pair:
        return self._read_cached(self.paths[index])

    def __iter__(self) -> Iterator[Pair]:
        return map(self._read_cached, self.paths)
