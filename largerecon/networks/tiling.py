"""The choice of windows and tiles that fit the memory of the host and of the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from largerecon.engine import Engine, Stage
from largerecon.grid import Block, Shape
from largerecon.networks.base import Network
from largerecon.networks.parameters import RunParameters
from largerecon.networks.patches import AveragedPatches
from largerecon.networks.tiles import SeamlessTiles

CPU_TILES, GPU_TILES = (256, 128, 64, 32), (384, 256, 128, 64, 32)
MIN_EFFICIENT_TILE = 64  # below this, the padding costs more than an idle worker does
GPU_MEMORY_FRACTION = 0.7
MAX_GPU_BYTES = 2**34  # of activations, which keeps each tensor under the 2³¹ elements that GPU kernels can index


class WindowMethod(Protocol):
    """A way to compute one window of the output."""

    def get_input_block(self, window: Block) -> Block: ...

    def predict_window(
        self, predict: Callable[..., np.ndarray], window: Block, inputs: np.ndarray, out: np.ndarray
    ) -> None:
        """`predict` is `predict_array`, from its argument `fields` on."""

    def count_bytes(self, window_shape: Shape) -> tuple[int, int]:
        """The memory of a task's host arrays, and of the network's activations."""


@dataclass(frozen=True)
class Tiling:
    """Each task of the stage reads and writes one window at a time."""

    stage: Stage
    window_shape: Shape
    method: WindowMethod


def plan_tiling(
    network: Network, run: RunParameters, engine: Engine, chunks: Shape, gpu_bytes: int | None, uses_patches: bool
) -> Tiling:
    """The largest tiles that fit and leave no worker idle, because a tile's padding is computed and then dropped."""
    # torch spreads one tile over the cores, unless the engine's workers have been set up to run one each.
    thread_count = 1 if engine.cores or gpu_bytes else engine.threads
    shape, channel_count = run.grid.shape, len(network.list_inputs(run))
    method: WindowMethod
    for tile_size in GPU_TILES if gpu_bytes else CPU_TILES:
        if uses_patches and network.patches:
            method = AveragedPatches(network.patches, shape, channel_count, network.activation_bytes)
        else:
            method = SeamlessTiles.create(network, channel_count, tile_size, on_gpu=gpu_bytes is not None)
        window_shape = tuple(min(max(tile_size // chunk, 1) * chunk, n) for chunk, n in zip(chunks, shape, strict=True))
        array_bytes, activation_bytes = method.count_bytes(window_shape)
        task_bytes = array_bytes if gpu_bytes else array_bytes + activation_bytes
        stage = engine.plan_stage("correct", shape, (*window_shape[:2], shape[2]), task_bytes, threads=thread_count)
        fits_host = stage.memory <= engine.memory and stage.concurrency == min(thread_count, stage.tasks)
        fits_gpu = not gpu_bytes or activation_bytes <= min(GPU_MEMORY_FRACTION * gpu_bytes, MAX_GPU_BYTES)
        uses_all_workers = stage.tasks >= thread_count * engine.processes
        if fits_host and fits_gpu and (uses_all_workers or tile_size <= MIN_EFFICIENT_TILE):
            break
    return Tiling(stage, window_shape, method)
