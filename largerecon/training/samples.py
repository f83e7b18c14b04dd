"""The stream of samples that a network trains on. Step n's sample depends on the seed and on n alone."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from largerecon.catalog import Catalog
from largerecon.correction import compute_network_inputs
from largerecon.engine import Engine
from largerecon.engine.field import Field
from largerecon.engine.stencils import LocalField
from largerecon.engine.store import Array, get_array, read_block
from largerecon.errors import InputError
from largerecon.grid import AXES, Block
from largerecon.networks.base import TILE_ALIGNMENT, Boundary, FixedRuns, Network
from largerecon.networks.inference import get_block_reader, read_channels
from largerecon.networks.parameters import RunParameters
from largerecon.training.augmentation import add_outliers, apply_random_symmetry, compute_translation
from largerecon.training.coverage import Coverage
from largerecon.training.dataset import Pair, Pairs
from largerecon.training.optimizer import Sample
from largerecon.training.ranges import draw_log_uniform
from largerecon.training.setting import Setting
from largerecon.training.workspace import PairWorkspace, open_pair_workspace

CROP_SIZE = 64  # voxels a side of the target, in a sample of a large box
MAX_CROPS_PER_RUN = 64
MAX_WHOLE_BOX_CROPS = 3  # a box of fewer crops' volume is one periodic sample, which costs less than one padded crop
MAX_SETTING_DRAWS = 50
# Users' bias and f are estimates. Their bias is more often high: a plain fit in redshift space is, by 13%.
BIAS_FACTOR_RANGE, MAX_F_ERROR = (0.8, 1.35), 0.06
RANDOMS_RANGE, UNIFORM_RANDOMS_FRACTION = (10, 60), 0.15
# Sparse tracers are the heaviest halos, or else a random subset of denser tracers, as quasars are.
MIN_PARENT_DENSITY, SUBSET_FRACTION = 2e-4, 0.6
UNKNOWN_REDSHIFT_FRACTION = 0.3
ORDER_STREAM, RUN_STREAM, STEP_STREAM, REUSE_STREAM = range(4)  # independent streams of random numbers

SampleStream = Generator[Sample, None, None]


@dataclass(frozen=True)
class TrainingRun:
    """A reconstructed pair, as the inputs of a network and their target, which is `target_scale` × `truth`."""

    inputs: list[Field | LocalField]
    truth: Field
    target_scale: float
    footprint: Array | None
    parameters: RunParameters

    def read_sample(self, block: Block, padding: int, boundary: Boundary) -> Sample:
        order = self.parameters.axis_order
        fields = read_channels(list(map(get_block_reader, self.inputs)), block.pad([padding] * 3))
        return Sample(
            np.moveaxis(fields, order[-1] + 1, -1),
            (self.target_scale * read_block(self.truth.array, block)).astype(np.float32).transpose(order),
            self.parameters.transpose(order),
            boundary,
            None if self.footprint is None else read_block(self.footprint, block).transpose(order),
        )

    def draw_block(self, size: int, rng: np.random.Generator) -> Block:
        corner = tuple(map(int, rng.integers(self.parameters.grid.shape)))
        return Block(corner, tuple(start + size for start in corner))


@dataclass(frozen=True)
class Sampler:
    """Samples of the pairs at `indices`, over the settings of `coverage`."""

    pairs: Pairs
    indices: Sequence[int]
    coverage: Coverage
    network: type[Network]
    padding: int  # the radius of its receptive field
    seed: int
    engine: Engine
    scratch: Path

    @property
    def crops_per_run(self) -> int:
        return int(np.clip(self.pairs[self.indices[0]].grid.size // (2 * CROP_SIZE**3), 1, MAX_CROPS_PER_RUN))

    def stream_samples(self, steps: range) -> SampleStream:
        fixed_runs = self.network.recipe.fixed_runs
        return self._stream_fixed_runs(fixed_runs, steps) if fixed_runs else self._stream_augmented_runs(steps)

    def _stream_augmented_runs(self, steps: range) -> SampleStream:
        """Every run is new: another setting, another HOD, and another offset of the mesh."""
        crops_per_run = self.crops_per_run
        for run_index in range(steps.start // crops_per_run, math.ceil(steps.stop / crops_per_run)):
            pair = self.pairs[self._get_pair_index(self.indices, run_index)]
            first_step = run_index * crops_per_run
            with open_pair_workspace(pair, self.engine, pair.grid.size, self.scratch) as workspace:
                run = self._draw_run(workspace, self._create_rng(RUN_STREAM, run_index))
                grid = run.parameters.grid
                is_aligned = not any(n % TILE_ALIGNMENT for n in grid.shape)
                for step in range(max(first_step, steps.start), min(first_step + crops_per_run, steps.stop)):
                    rng = self._create_rng(STEP_STREAM, step)
                    if is_aligned and grid.size < MAX_WHOLE_BOX_CROPS * CROP_SIZE**3:
                        sample = run.read_sample(grid.block, 0, "periodic")
                    else:
                        sample = run.read_sample(run.draw_block(CROP_SIZE, rng), self.padding, "valid")
                    yield apply_random_symmetry(sample, rng)

    def _stream_fixed_runs(self, recipe: FixedRuns, steps: range) -> SampleStream:
        """Each pair is reconstructed once, or once for each HOD, and gives random patches."""
        layout = self.network.patches
        assert layout is not None, "a recipe with fixed_runs needs a network with patches"
        variant_count = recipe.hod_count if self.coverage.tracer == "galaxies" else 1
        voxel_count = variant_count * sum(self.pairs[index].grid.size for index in self.indices)
        epoch_indices = np.repeat(self.indices, recipe.patches_per_epoch).tolist()
        runs: dict[tuple[int, int], TrainingRun] = {}
        with ExitStack() as stack:
            for step in steps:
                rng, pair_index = self._create_rng(STEP_STREAM, step), self._get_pair_index(epoch_indices, step)
                key = pair_index, int(rng.integers(variant_count))
                if key not in runs:
                    pair = self.pairs[pair_index]
                    workspace = stack.enter_context(open_pair_workspace(pair, self.engine, voxel_count, self.scratch))
                    runs[key] = self._draw_run(workspace, self._create_rng(RUN_STREAM, *key))
                run = runs[key]
                yield run.read_sample(run.draw_block(layout.size, rng), layout.padding, "zeros")

    def _create_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *keys])

    def _get_pair_index(self, epoch_indices: Sequence[int], position: int) -> int:
        """An item of the endless sequence in which each epoch is another permutation of `epoch_indices`."""
        epoch, offset = divmod(position, len(epoch_indices))
        return int(self._create_rng(ORDER_STREAM, epoch).permutation(epoch_indices)[offset])

    def _draw_run(self, workspace: PairWorkspace, rng: np.random.Generator) -> TrainingRun:
        """A setting is drawn again if the pair does not resolve its HOD, or has too few tracers to fit their bias."""
        for _ in range(MAX_SETTING_DRAWS - 1):
            with suppress(InputError):
                return self._make_run(workspace, self._draw_setting(workspace.pair, rng), rng)
        return self._make_run(workspace, self._draw_setting(workspace.pair, rng), rng)

    def _draw_setting(self, pair: Pair, rng: np.random.Generator) -> Setting:
        setting = self.coverage.draw_setting(
            rng, math.inf if self.coverage.tracer == "galaxies" else pair.catalog.density
        )
        if self.network.recipe.fixed_runs:
            return replace(setting, randoms=self.network.recipe.fixed_runs.randoms)
        randoms = draw_log_uniform(rng, *RANDOMS_RANGE) if rng.random() < UNIFORM_RANDOMS_FRACTION else "lattice"
        low, high = np.log(BIAS_FACTOR_RANGE)
        return replace(setting, bias_factor=math.exp(rng.triangular(low, 0, high)), randoms=randoms)

    def _make_run(self, workspace: PairWorkspace, setting: Setting, rng: np.random.Generator) -> TrainingRun:
        workspace = replace(workspace, pair=workspace.pair.resample(setting.cellsize))
        pair, computation = workspace.pair, workspace.create_computation()
        is_augmented, seed = self.network.recipe.fixed_runs is None, int(rng.integers(2**31))
        tracers, bias = self._draw_tracers(workspace, setting, seed, rng)
        truth, f = Field.wrap(computation, get_array(pair.linear)), setting.get_growth_rate(pair)
        if is_augmented:
            f += rng.uniform(-MAX_F_ERROR, MAX_F_ERROR) if f else 0
            offset = rng.uniform(-1, 1, 3) * pair.grid.cell
            tracers = replace(tracers, origin=tracers.origin + offset)
            truth = truth.filter(partial(compute_translation, offset)).evaluate("target")
        observation = setting.observe_tracers(pair, tracers, str(rng.choice(AXES)) if is_augmented else "z", rng)
        if is_augmented:
            observation = add_outliers(observation, rng)
        run = workspace.reconstruct(observation, setting, bias, f, seed, allow_mismatch=True)  # for the outliers
        redshift = None if rng.random() < UNKNOWN_REDSHIFT_FRACTION else pair.catalog.redshift
        parameters = replace(RunParameters.from_attrs(run.attrs), redshift=redshift)
        fields = {
            name: Field.wrap(computation, get_array(run[name])) for name in self.network.list_variables(parameters)
        }
        return TrainingRun(
            compute_network_inputs(self.network, fields, parameters),
            truth,
            1 / setting.bias_factor if self.network.is_general else 1.0,
            get_array(run["footprint"]) if parameters.is_survey else None,
            parameters,
        )

    def _draw_tracers(
        self, workspace: PairWorkspace, setting: Setting, seed: int, rng: np.random.Generator
    ) -> tuple[Catalog, float]:
        """The tracers and their bias, which for a random subset is fitted to all of the denser tracers."""
        pair, density, parent = workspace.pair, setting.density, setting
        if density and density < MIN_PARENT_DENSITY and setting.bias is None and rng.random() < SUBSET_FRACTION:
            parent = replace(setting, density=min(MIN_PARENT_DENSITY, pair.catalog.density))
        tracers = parent.select_tracers(pair, seed)
        bias = workspace.estimate_bias(tracers, setting)
        if parent is not setting and density:
            tracers = tracers.take(rng.random(len(tracers)) < density / tracers.density)
        return tracers, bias
