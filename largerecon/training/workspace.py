"""Where a pair is reconstructed: in memory if it fits, and otherwise in a scratch directory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from largerecon.catalog import Catalog
from largerecon.engine import Engine
from largerecon.engine.computation import Computation
from largerecon.engine.store import DiskWorkspace, Workspace, choose_chunks
from largerecon.jobs.reconstruct import paint, reconstruct
from largerecon.stats import fit_bias
from largerecon.training.dataset import Pair
from largerecon.training.setting import Observation, Setting

BYTES_PER_VOXEL = 100  # of a run in memory, its network's inputs, and the run that is being prefetched
SCRATCH_PREFIX = "largerecon-scratch-"


@dataclass(frozen=True)
class PairWorkspace:
    """The work on one pair. `directory` is None in memory."""

    pair: Pair
    engine: Engine
    directory: Path | None

    def create_computation(self) -> Computation:
        workspace = Workspace() if self.directory is None else DiskWorkspace(self.directory)
        return Computation(self.engine, workspace, self.pair.grid, choose_chunks(self.pair.grid.shape))

    def estimate_bias(self, tracers: Catalog, setting: Setting) -> float:
        """The setting's bias, or else a fit to the true field, times its `bias_factor`."""
        if setting.bias is not None:
            return setting.bias * setting.bias_factor
        f = self.pair.growth_rate if tracers.space == "redshift" else 0.0
        store = self._get_store("painted.zarr")
        painted = paint(tracers, nmesh=self.pair.grid.shape, f=f, store=store, overwrite=True, engine=self.engine)
        # A pair's tracers and truth belong together, so the transforms that check this are skipped.
        bias = fit_bias(painted, self.pair.linear, allow_mismatch=True, engine=self.engine, scratch=self.directory)
        return bias * setting.bias_factor

    def reconstruct(
        self,
        observation: Observation,
        setting: Setting,
        bias: float,
        f: float,
        seed: int = 0,
        allow_mismatch: bool = False,
    ) -> xr.Dataset:
        return reconstruct(
            observation.data,
            nmesh=self.pair.grid.shape,
            los=observation.los,
            bias=bias,
            f=f,
            smoothing_radius=setting.smoothing_radius,
            convention=setting.convention,
            randoms=observation.randoms,
            seed=seed,
            allow_mismatch=allow_mismatch,
            store=self._get_store("run.zarr"),
            overwrite=True,
            engine=self.engine,
        )

    def _get_store(self, name: str) -> Path | None:
        return None if self.directory is None else self.directory / name


@contextmanager
def open_pair_workspace(pair: Pair, engine: Engine, voxel_count: int, scratch: Path | None) -> Iterator[PairWorkspace]:
    """`voxel_count` is the total size of the runs that the caller keeps at a time."""
    if engine.reserved_bytes + BYTES_PER_VOXEL * voxel_count <= engine.memory:
        yield PairWorkspace(pair, engine, None)
        return
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=scratch) as directory:
        yield PairWorkspace(pair, engine, Path(directory))
