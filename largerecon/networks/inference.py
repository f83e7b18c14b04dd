"""A network applied to whole fields: the stage, and its task on one block."""

import gc
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from largerecon.engine.computation import Computation
from largerecon.engine.field import Field
from largerecon.engine.stencils import LocalField
from largerecon.engine.store import Array, is_lazy_array, read_block, write_block
from largerecon.errors import InputError
from largerecon.grid import Block, Shape
from largerecon.networks.base import Boundary, Network
from largerecon.networks.devices import Device, select_local_device, use_torch_threads
from largerecon.networks.modelfile import Model
from largerecon.networks.parameters import RunParameters
from largerecon.networks.tiling import Tiling, plan_tiling

Item = TypeVar("Item")
Result = TypeVar("Result")
BlockReader = Callable[[Block, np.ndarray], object]  # writes the values of a block to the array


@dataclass(frozen=True)
class Inference:
    """Which model runs, where, and whether in averaged patches or in seamless tiles."""

    model: Model
    device: Device
    uses_patches: bool


def apply_network(
    computation: Computation,
    name: str,
    inference: Inference,
    run: RunParameters,
    inputs: Sequence[Field | LocalField],
    footprint: Field | None,
    max_abs_value: float,
) -> Field:
    """The network's output, and NaN where `footprint` is 0. A value above `max_abs_value` raises `InputError`."""
    result = Field.allocate(computation, name)
    engine, network = computation.engine, inference.model.network()
    chunks = computation.chunks if computation.is_stored else (1, 1, 1)  # a window must write whole chunks
    tiling = plan_tiling(network, run, engine, chunks, inference.device.gpu_bytes, inference.uses_patches)
    task = InferenceTask(
        inference,
        tiling,
        run,
        readers=list(map(get_block_reader, inputs)),
        footprint=None if footprint is None else footprint.array,
        output=result.array,
        max_abs_value=max_abs_value,
        local_rank=engine.local_rank,
        thread_count=engine.cores,
    )
    maxima = computation.run_stage(tiling.stage, task)
    return replace(result, max_abs_values=(max(maxima, default=0.0),))


def get_block_reader(field: Field | LocalField) -> BlockReader:
    """It holds the field's arrays and not its computation, so a task can carry it."""
    return field.read if isinstance(field, LocalField) else partial(read_block, field.array)


def read_channels(readers: Sequence[BlockReader], block: Block) -> np.ndarray:
    """The padding is read periodically, so no task needs the data of another."""
    values = np.empty((len(readers), *block.shape), np.float32)
    for channel, read in zip(values, readers, strict=True):
        read(block, channel)
    return values


def predict_array(
    network: Network,
    run: RunParameters,
    fields: np.ndarray,
    corner: Shape = (0, 0, 0),
    boundary: Boundary = "valid",
    slab_planes: int | None = None,
) -> np.ndarray:
    """`Network.forward` on host arrays that start at the node `corner`, with their axes in the mesh's order."""
    device, order = next(network.parameters()).device, run.axis_order
    with torch.inference_mode():
        x = torch.from_numpy(fields).to(device).movedim(order[-1] + 1, -1)
        output = network(x, run.translate(corner).transpose(order), boundary, slab_planes)
        return output.movedim(-1, order[-1]).cpu().numpy()


class _WindowInputs(NamedTuple):
    region: Block  # the part of the window that the network computes
    is_outside: np.ndarray | None  # for each node of the region
    fields: np.ndarray


@dataclass(frozen=True)
class InferenceTask:
    """Writes a block that spans z, one window at a time. A window consists of whole chunks of `output`."""

    inference: Inference
    tiling: Tiling
    run: RunParameters
    readers: Sequence[BlockReader]
    footprint: Array | None
    output: Array
    max_abs_value: float
    local_rank: int
    thread_count: int | None

    def __call__(self, block: Block) -> float:
        """Returns the block's largest absolute value."""
        network = self.inference.model.network(select_local_device(self.inference.device.name, self.local_rank))
        predict = partial(predict_array, network, self.run)
        windows, maxima = block.split(self.tiling.window_shape), []
        with use_torch_threads(self.thread_count):
            window_inputs = map_with_prefetch(self.read_inputs, windows)
            for window in windows:
                with write_block(self.output, window) as out:
                    maxima.append(self._predict_window(predict, window, next(window_inputs), out))
                # Dask leaves reference cycles that hold the window's inputs. They are seldom in the oldest generation,
                # and a full collection takes 0.3 s, which is justified only where windows are most of the memory.
                gc.collect(2 if is_lazy_array(self.output) and maxima[-1] else 1)
        return max(maxima)

    def read_inputs(self, window: Block) -> _WindowInputs | None:
        """Those of the smallest block that holds the window's part of the footprint, or None if it has no part."""
        region, is_outside = window, None
        if self.footprint is not None:
            is_inside = read_block(self.footprint, window) != 0
            if not is_inside.any():
                return None
            spans = [np.flatnonzero(is_inside.any(axes)) for axes in ((1, 2), (0, 2), (0, 1))]
            region = Block(
                tuple(start + int(span[0]) for start, span in zip(window.lo, spans, strict=True)),
                tuple(start + int(span[-1]) + 1 for start, span in zip(window.lo, spans, strict=True)),
            )
            is_outside = ~is_inside[region.get_slices(window)]
        fields = read_channels(self.readers, self.tiling.method.get_input_block(region))
        return _WindowInputs(region, is_outside, fields)

    def _predict_window(
        self, predict: Callable[..., np.ndarray], window: Block, inputs: _WindowInputs | None, out: np.ndarray
    ) -> float:
        if inputs is None or inputs.region != window:
            out[...] = np.nan
        if inputs is None:
            return 0.0
        values = out[inputs.region.get_slices(window)]
        self.tiling.method.predict_window(predict, inputs.region, inputs.fields, values)
        if inputs.is_outside is None:
            return check_output(values, inputs.region, self.max_abs_value)
        np.copyto(values, 0, where=inputs.is_outside)
        maximum = check_output(values, inputs.region, self.max_abs_value)
        np.copyto(values, np.nan, where=inputs.is_outside)
        return maximum


def check_output(values: np.ndarray, window: Block, max_abs_value: float) -> float:
    """Returns the largest absolute value, which must be finite and at most `max_abs_value`."""
    maximum = np.max([values.max(), -values.min()])
    if not np.isfinite(maximum):
        raise InputError("the corrected field has NaN or infinite values: check the run's variables for them")
    if maximum > max_abs_value:
        node = np.add(np.unravel_index(abs(values).argmax(), values.shape), window.lo).tolist()
        raise InputError(
            f"the model gives an impossible |delta_lin| of {maximum:.0f} at node {node}, where tracers are denser "
            "than any that it was trained on. For galaxies or subhalos use the model galaxies, or train one"
        )
    return float(maximum)


def map_with_prefetch(load: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """`map`, with the next result loading in a thread. It keeps no reference to a result that it has yielded."""
    pending = deque[Future[Result]]()
    with ThreadPoolExecutor(1) as pool:
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) == 2:
                yield pending.popleft().result()
        if pending:
            yield pending.popleft().result()
