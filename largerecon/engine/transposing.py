"""An `Exchange` in the memory of MPI ranks, with mpi4py-fft's transposes between the passes.

Its own transforms are not used, because they cannot skip the modes that smoothing removes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from largerecon.engine.computation import Computation
from largerecon.engine.store import Array
from largerecon.engine.transforms import PencilTask, SlabTask, Transform
from largerecon.errors import import_extra
from largerecon.grid import Block

Pencil = import_extra("mpi4py_fft.pencil", "mpi").Pencil


class RankExchange:
    """The passes are collected, and then run as one stage that has a task on each rank."""

    def __init__(self, computation: Computation, name: str, transform: Transform, field_count: int) -> None:
        input_count = field_count * transform.spectra_per_field
        self.computation, self.transform, self.world = computation, transform, computation.engine.communicator
        grid, backend, (_, my, mz) = transform.grid, transform.backend, transform.shape
        # A rank has whole slabs of chunks, so that no two write the same chunk.
        self.slabs = grid.block.split((computation.chunks[0], *grid.shape[1:]))
        self.rank_count = min(self.world.size, len(self.slabs), my)
        slab_count, thickness = len(self.slabs), self.slabs[0].shape[0]
        row_count = max(math.ceil(slab_count / self.rank_count) * my, slab_count * math.ceil(my / self.rank_count))
        spectra_bytes = 8 * thickness * row_count * mz * (1 + max(input_count, len(transform.x_orders)))
        slab_bytes = 8 * self.slabs[0].size + transform.count_plane_bytes()
        task_bytes = spectra_bytes + max(slab_bytes, backend.count_pencil_bytes(transform.shape, input_count))
        self.stage = computation.engine.plan_stage(f"{name}: mpi4py-fft", (self.world.size,), (1,), task_bytes)

    def transform_slabs(self, sources: Sequence[Array]) -> None:
        self.sources = sources

    def map_pencils(self, task: PencilTask) -> list[Any]:
        self.pencil_task = task
        return [] if self.transform.x_orders else self._run(None)

    def map_slabs(self, task: SlabTask) -> list[Any]:
        return self._run(task)

    def _run(self, slab_task: SlabTask | None) -> list[Any]:
        by_rank = self.computation.run_stage(self.stage, partial(self._run_on_rank, slab_task), resumable=False)
        return [result for results in by_rank for result in results]

    def _run_on_rank(self, slab_task: SlabTask | None, _: Block) -> list[Any]:
        has_slabs = self.world.rank < self.rank_count
        communicator = self.world.Split(int(has_slabs))
        results = self._run_passes(communicator, slab_task) if has_slabs else []
        communicator.Free()  # not after a failure: it is collective, so it would hang a rank that failed alone
        return results

    def _run_passes(self, communicator: Any, slab_task: SlabTask | None) -> list[Any]:
        """Spectra are (slab, plane, y, z), divided among the ranks by slab or by y."""
        transform = self.transform
        by_slab = Pencil([communicator], (len(self.slabs), self.slabs[0].shape[0], *transform.shape[1:]), axis=2)
        by_y = by_slab.pencil(0)
        transfer = by_slab.transfer(by_y, np.complex64)
        local_slabs = self.slabs[by_slab.substart[0] :][: by_slab.subshape[0]]

        def transform_and_transpose(source: Array) -> list[np.ndarray]:
            group = [np.empty(by_slab.subshape, np.complex64) for _ in range(transform.spectra_per_field)]
            for index, block in enumerate(local_slabs):
                transform.transform_slab(source, block, *(spectrum[index, : block.shape[0]] for spectrum in group))
            return [_transpose(transfer.forward, group.pop(0), by_y.subshape) for _ in range(len(group))]

        spectra = [spectrum for source in self.sources for spectrum in transform_and_transpose(source)]
        input_count = len(spectra)
        spectra += [np.empty_like(spectra[0]) for _ in transform.x_orders[1:]]
        pencils = [spectrum.reshape(-1, *spectrum.shape[2:])[: transform.shape[0]] for spectrum in spectra]
        span = slice(by_y.substart[2], by_y.substart[2] + by_y.subshape[2])
        results = [self.pencil_task(span, pencils[:input_count], pencils[: len(transform.x_orders)])]
        del pencils  # so that each spectrum is freed once it is transposed
        if slab_task is not None:
            slabs = {
                order: _transpose(transfer.backward, spectra.pop(0), by_slab.subshape) for order in transform.x_orders
            }
            results = [
                slab_task(transform, block, partial(_get_slab, slabs, index, block))
                for index, block in enumerate(local_slabs)
            ]
        transfer.destroy()
        return results


def _transpose(transfer: Callable[..., None], spectrum: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.empty(shape, np.complex64)
    transfer(spectrum, result)
    return result


def _get_slab(spectra: dict[int, np.ndarray], index: int, block: Block, x_order: int) -> np.ndarray:
    return spectra[x_order][index, : block.shape[0]]
