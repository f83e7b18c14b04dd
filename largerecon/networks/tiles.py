"""Seamless inference: tiles that overlap by the network's receptive field."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self
from uuid import uuid4

import dask.array as da
import numpy as np

from largerecon.grid import Block, Shape
from largerecon.networks.base import TILE_ALIGNMENT, TILE_PADDING, DistortionInput, Network
from largerecon.networks.layers import crop

MAX_SLAB_BYTES = 75 * 10**6  # of activations on a CPU: larger tensors are allocated as new pages, which is slow


@dataclass(frozen=True)
class SeamlessTiles:
    """Cuts a window into equal tiles of at most `tile_size` a side. It holds no weights, so a task can carry it."""

    tile_size: int
    on_gpu: bool
    channel_count: int
    has_local_input: bool
    radius: int
    activation_bytes: int
    overlap_bytes: int

    @classmethod
    def create(cls, network: Network, channel_count: int, tile_size: int, on_gpu: bool) -> Self:
        has_local_input = DistortionInput() in network.inputs
        sizes = network.radius, network.activation_bytes, network.overlap_bytes
        return cls(tile_size, on_gpu, channel_count, has_local_input, *sizes)

    def get_input_block(self, window: Block) -> Block:
        return self._cover_window(window)[0].pad([TILE_PADDING] * 3)

    def predict_window(
        self, predict: Callable[..., np.ndarray], window: Block, inputs: np.ndarray, out: np.ndarray
    ) -> None:
        """`map_overlap` over the window alone: over a whole periodic box, it holds most of the mesh at once."""
        cover, tile_sizes = self._cover_window(window)
        chunks = tuple((TILE_PADDING, *sizes, TILE_PADDING) for sizes in tile_sizes)

        def predict_tile(tile: np.ndarray, block_id: Shape) -> np.ndarray:
            slab_planes = None if self.on_gpu else self._count_slab_planes(tile.shape[1:])
            starts = np.add(cover.lo, np.subtract(block_id, 1) * [sizes[0] for sizes in tile_sizes])
            return predict(crop(tile, TILE_PADDING - self.radius), starts - self.radius, slab_planes=slab_planes)

        tiles = da.map_overlap(
            predict_tile,
            da.from_array(_ArrayView(inputs), (len(inputs), *chunks), name=False, meta=np.empty((0,) * 4, np.float32)),
            name=f"correct-{uuid4().hex}",  # without a name, Dask hashes everything that the function refers to
            depth=(0, TILE_PADDING, TILE_PADDING, TILE_PADDING),
            boundary="none",
            trim=False,  # the network has consumed the padding already
            allow_rechunk=False,
            drop_axis=0,
            chunks=chunks,
            meta=np.empty((0, 0, 0), np.float32),
        )
        inner = tiles.blocks[1:-1, 1:-1, 1:-1].compute(scheduler="synchronous")
        out[...] = inner[window.get_slices(cover)]

    def count_bytes(self, window_shape: Shape) -> tuple[int, int]:
        # Windows start at multiples of their shape, so one of odd size may need another node for its alignment.
        second_window = Block(window_shape, tuple(2 * size for size in window_shape))
        tile_shape = tuple(sizes[0] + 2 * TILE_PADDING for sizes in self._cover_window(second_window)[1])
        # The inputs of this window and of the next, and Dask's copy of a tile.
        input_voxels = 2 * self.get_input_block(second_window).size + math.prod(tile_shape)
        # The output as tiles, concatenated, and in its buffer, and one more for what the allocator retains.
        output_voxels = 4 * second_window.size
        source_voxels = self.has_local_input * self.get_input_block(second_window).size  # which that input comes from
        array_bytes = 4 * (self.channel_count * input_voxels + source_voxels + output_voxels)
        if self.on_gpu:
            return array_bytes, self.activation_bytes * math.prod(tile_shape)
        plane_count = min(self._count_slab_planes(tile_shape) + 2 * TILE_ALIGNMENT, max(tile_shape))
        live_bytes = (self.activation_bytes * plane_count + self.overlap_bytes) * max(tile_shape) ** 2
        return array_bytes, 2 * live_bytes  # the allocator retains the freed slabs of each size

    def _cover_window(self, window: Block) -> tuple[Block, list[list[int]]]:
        """The aligned block that the window's tiles fill, and their sizes along each axis."""
        starts, stops, tile_sizes = [], [], []
        for lo, hi in zip(window.lo, window.hi, strict=True):
            start = lo - lo % TILE_ALIGNMENT
            count = math.ceil((hi - lo) / self.tile_size)
            size = math.ceil((hi - start) / (count * TILE_ALIGNMENT)) * TILE_ALIGNMENT
            size = max(size, TILE_PADDING)  # `map_overlap` takes padding from the adjacent chunk only
            starts.append(start)
            stops.append(start + count * size)
            tile_sizes.append([size] * count)
        return Block(tuple(starts), tuple(stops)), tile_sizes

    def _count_slab_planes(self, tile_shape: Shape) -> int:
        """How many planes of a tile a CPU takes at a time, whichever axis they are normal to."""
        plane_bytes = self.activation_bytes * max(tile_shape) ** 2
        return max(MAX_SLAB_BYTES // (plane_bytes * TILE_ALIGNMENT), 1) * TILE_ALIGNMENT


class _ArrayView:
    """An array without the `copy` method that `dask.array.from_array` would call."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype, self.ndim = values, values.shape, values.dtype, values.ndim

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.values[key]
