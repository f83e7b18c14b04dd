"""The paper's inference: the mean over overlapping patches that the network pads with zeros."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from largerecon.grid import Block, Shape
from largerecon.networks.base import PatchLayout


@dataclass(frozen=True)
class AveragedPatches:
    """Each node is the mean of the outputs that contain it. Their positions depend on the mesh, not on the window."""

    layout: PatchLayout
    mesh_shape: Shape
    channel_count: int
    activation_bytes: int

    def get_input_block(self, window: Block) -> Block:
        return window.pad([self.layout.size + self.layout.padding] * 3)

    def predict_window(
        self, predict: Callable[..., np.ndarray], window: Block, inputs: np.ndarray, out: np.ndarray
    ) -> None:
        block, layout = self.get_input_block(window), self.layout
        starts = [
            [start for start in range(lo - layout.size + 1, hi) if (start % node_count) % layout.stride == 0]
            for lo, hi, node_count in zip(window.lo, window.hi, self.mesh_shape, strict=True)
        ]
        total, count = np.zeros((2, *block.shape), np.float32)
        for corner in itertools.product(*starts):
            patch = Block(corner, tuple(start + layout.size for start in corner))
            fields = inputs[:, *patch.pad([layout.padding] * 3).get_slices(block)]
            total[patch.get_slices(block)] += predict(fields, patch.pad([layout.padding] * 3).lo, boundary="zeros")
            count[patch.get_slices(block)] += 1
        np.divide(total[window.get_slices(block)], count[window.get_slices(block)], out=out)

    def count_bytes(self, window_shape: Shape) -> tuple[int, int]:
        padded_array_count = 2 * self.channel_count + 2  # the inputs of this window and the next, `total` and `count`
        padded_voxels = self.get_input_block(Block.from_shape(window_shape)).size
        patch_voxels = (self.layout.size + 2 * self.layout.padding) ** 3
        return 4 * (padded_array_count * padded_voxels + math.prod(window_shape)), self.activation_bytes * patch_voxels
