"""The one driver of 3-D transforms, in three passes: y and z by slab, x by pencil, then y and z by slab.

Between the passes a spectrum has nodes along x and modes along y and z. An `Exchange` holds it, and decides which
task gets which part. Derivatives that have the same order along x share the second pass.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from largerecon.backends.base import Backend, PlaneTransforms
from largerecon.backends.fft import split_planes
from largerecon.engine.computation import Allocation, Computation
from largerecon.engine.store import Array, is_lazy_array, read_block, write_block
from largerecon.grid import Block, Grid, Shape
from largerecon.modes import Factor, Modes

SCRATCH_CHUNK_MODES = 2**17
MAX_PENCIL_MODES = 2**23  # in the thinnest pencil

ReadSlab = Callable[[int], np.ndarray]  # gives a slab's modes for a derivative of some order along x
SlabTask = Callable[["Transform", Block, ReadSlab], Any]
PencilTask = Callable[[slice, Sequence[np.ndarray], Sequence[np.ndarray]], Any]  # of rows of y, inputs and outputs
ModeFunction = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Transform:
    """The work of each pass on one block. Modes that have a component above `kmax` are dropped.

    x_orders: the derivatives along x that the second pass writes. A sum over modes has none.
    slab_bytes: the memory of the third pass for each node of a stored slab, besides the modes.
    radial_order: an even n. Each field then has n + 1 more spectra, as `forward_radial_terms` gives them.
    held_order_count: how many of the derivatives along x the third pass holds at a time.
    """

    backend: Backend
    grid: Grid
    kmax: float = math.inf
    x_orders: tuple[int, ...] = ()
    slab_bytes: int = 4
    held_order_count: int = 1
    radial_order: int = 0

    @cached_property
    def modes(self) -> Modes:
        return Modes.from_grid(self.grid, self.kmax)

    @property
    def shape(self) -> Shape:
        """Of a spectrum between the passes."""
        return self.grid.shape[0], *map(len, self.modes.numbers[1:])

    @property
    def spectra_per_field(self) -> int:
        return self.radial_order + 2 if self.radial_order else 1

    def plan_planes(self) -> PlaneTransforms:
        return self.backend.plan_planes(self.modes)

    def count_plane_bytes(self) -> int:
        return self.backend.count_plane_bytes(self.grid) * (4 + self.radial_order) // 4

    def transform_slab(self, source: Array, block: Block, out: np.ndarray, *radial_terms: np.ndarray) -> None:
        planes, values = self.plan_planes(), read_block(source, block)
        planes.forward(values, out)
        if radial_terms:
            planes.forward_radial_terms(values, self.grid.get_block_coordinates(block), radial_terms)

    def filter_pencil(
        self,
        factor: Factor,
        span: slice,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        *,
        forward: bool = True,
        scale: float | None = None,
    ) -> None:
        """Transform along x, multiply by `factor`, and transform back to each of `x_orders`.

        Without `forward` the input is in k-space already, and without `x_orders` the output stays there.
        """
        modes, (source,) = self.modes.select_rows(span), inputs
        pencils, scale = self.backend.plan_pencils(modes), scale or 1 / self.grid.size
        weights = [modes.compute_derivative(0, order) * np.float32(scale) for order in self.x_orders]
        for rows in split_planes(source.shape[1], source[:, 0].size):
            spectrum = pencils.forward(source[:, rows]) if forward else source[:, rows].copy()
            spectrum *= factor(modes.select_rows(rows))
            for weight, out in zip(weights, outputs, strict=False):
                pencils.backward(spectrum, weight, out[:, rows])
            if not self.x_orders:
                outputs[0][:, rows] = spectrum

    def sum_pencil(
        self, function: ModeFunction, span: slice, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> np.ndarray:
        modes = self.modes.select_rows(span)
        pencils, batches = self.backend.plan_pencils(modes), split_planes(inputs[0].shape[1], inputs[0][:, 0].size)
        terms = (function(modes.select_rows(rows), *(pencils.forward(x[:, rows]) for x in inputs)) for rows in batches)
        return np.asarray(sum(terms))


class Exchange(Protocol):
    """The spectra of one transform. Its methods are called once each, in this order, and the last is optional."""

    def transform_slabs(self, sources: Sequence[Array]) -> None: ...

    def map_pencils(self, task: PencilTask) -> list[Any]: ...

    def map_slabs(self, task: SlabTask) -> list[Any]: ...


class WorkspaceExchange:
    """Spectra in a computation's arrays, in memory or on disk, with a stage of independent tasks for each pass."""

    def __init__(self, computation: Computation, name: str, transform: Transform) -> None:
        self.computation, self.name, self.transform = computation, name, transform
        self._spectra: list[Allocation] = []
        (nx, my, mz), engine = transform.shape, computation.engine
        if computation.is_stored:
            row_count = min(
                SCRATCH_CHUNK_MODES // (computation.chunks[0] * mz), MAX_PENCIL_MODES // (nx * mz), -(-my // 4)
            )
        else:
            round_count = -(-nx * my * mz // (engine.threads * engine.max_pass_voxels))
            row_count = -(-my // (engine.threads * round_count))
        self._chunks = computation.chunks[0], max(row_count, 1), mz

    def transform_slabs(self, sources: Sequence[Array]) -> None:
        count = self.transform.spectra_per_field
        self._spectra = [self._allocate(f"input {index}") for index in range(count * len(sources))]
        task = partial(_transform_slabs, self.transform, sources, self._get_arrays())
        node_bytes = 4 * any(map(is_lazy_array, sources))
        self._run_slab_stage("y, z forward", task, self._chunks[0], node_bytes, held_order_count=count)

    def map_pencils(self, task: PencilTask) -> list[Any]:
        computation, transform, inputs = self.computation, self.transform, self._spectra
        # A stored task must be able to run twice, so it cannot overwrite its input.
        reused = [] if computation.is_stored else inputs[: len(transform.x_orders)]
        self._spectra = reused + [self._allocate(f"order {order}") for order in transform.x_orders[len(reused) :]]
        mode_bytes = 8 * (len(inputs) + len(self._spectra)) * computation.is_stored
        buffer_bytes = transform.backend.count_pencil_bytes(transform.shape, len(inputs))
        stage = computation.engine.plan_stage(
            f"{self.name}: x",
            transform.shape,
            (transform.shape[0], *self._chunks[1:]),
            lambda shape: mode_bytes * math.prod(shape) + buffer_bytes,
            max_voxels=computation.engine.max_pass_voxels // 2 * computation.is_stored,
        )
        arrays = [spectrum.array for spectrum in inputs], self._get_arrays()
        return computation.run_stage(
            stage, partial(_run_pencil_task, task, *arrays), resumable=bool(transform.x_orders)
        )

    def map_slabs(self, task: SlabTask) -> list[Any]:
        transform, is_stored = self.transform, self.computation.is_stored
        spectra = dict(zip(transform.x_orders, self._get_arrays(), strict=True))
        task_on_block = partial(_run_slab_task, task, transform, spectra)
        plane_count, node_bytes = (self._chunks[0], transform.slab_bytes) if is_stored else (1, 0)
        return self._run_slab_stage("y, z back", task_on_block, plane_count, node_bytes, transform.held_order_count)

    def _allocate(self, role: str) -> Allocation:
        return self.computation.allocate(f"{self.name}.{role}", self.transform.shape, self._chunks, np.complex64)

    def _get_arrays(self) -> list[Array]:
        return [spectrum.array for spectrum in self._spectra]

    def _run_slab_stage(
        self, name: str, task: Callable[[Block], Any], plane_count: int, node_bytes: int, held_order_count: int
    ) -> list[Any]:
        computation, transform = self.computation, self.transform
        grid, engine = transform.grid, computation.engine
        mode_bytes = 8 * held_order_count * computation.is_stored
        plane_bytes = node_bytes * math.prod(grid.shape[1:]) + mode_bytes * math.prod(transform.shape[1:])
        stage = engine.plan_stage(
            f"{self.name}: {name}",
            grid.shape,
            (plane_count, *grid.shape[1:]),
            lambda shape: shape[0] * plane_bytes + transform.count_plane_bytes(),
            max_voxels=engine.max_pass_voxels,
        )
        return computation.run_stage(stage, task, resumable=bool(transform.x_orders))


def _get_spectrum_slab(spectrum: Array, block: Block) -> Block:
    return Block((block.lo[0], 0, 0), (block.hi[0], *spectrum.shape[1:]))


def _transform_slabs(transform: Transform, sources: Sequence[Array], spectra: Sequence[Array], block: Block) -> None:
    slab, count = _get_spectrum_slab(spectra[0], block), transform.spectra_per_field
    for index, source in enumerate(sources):
        with ExitStack() as stack:
            outputs = (stack.enter_context(write_block(out, slab)) for out in spectra[index * count :][:count])
            transform.transform_slab(source, block, *outputs)


def _run_pencil_task(task: PencilTask, inputs: Sequence[Array], outputs: Sequence[Array], block: Block) -> Any:
    with ExitStack() as stack:
        buffers = [stack.enter_context(write_block(output, block)) for output in outputs]
        return task(block.slices[1], [read_block(spectrum, block) for spectrum in inputs], buffers)


def _run_slab_task(task: SlabTask, transform: Transform, spectra: dict[int, Array], block: Block) -> Any:
    return task(transform, block, lambda order: read_block(spectra[order], _get_spectrum_slab(spectra[order], block)))
