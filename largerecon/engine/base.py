"""What every engine offers: blocks that fit its memory, and a task on each of them."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from largerecon.engine.machine import parse_memory
from largerecon.engine.planning import Stage
from largerecon.engine.progress import show_progress
from largerecon.engine.store.workspace import CheckpointStore
from largerecon.grid import Block, Shape

IMPORT_BYTES = 360 * 10**6  # NumPy, numba with its compiler at work, Dask, xarray and Zarr
TASK_OVERHEAD_BYTES = 24 * 10**6  # of each thread: chunks in flight, and what the allocator keeps of them
BLOCK_VOXELS = 2**25  # past this a block is no faster, and a kill loses more work

Task = Callable[[Block], Any]
Results = Generator[Any, None, None]


@dataclass(frozen=True)
class _CheckpointedTask:
    """A task that records its JSON result once its chunks are written."""

    task: Task
    checkpoints: CheckpointStore | None

    def __call__(self, block: Block) -> tuple[str, Any]:
        result = self.task(block)
        if self.checkpoints is not None:
            self.checkpoints.write_record(str(block), result)
        return str(block), result


@lru_cache(maxsize=64)
def _list_block_shapes(shape: Shape, unit: Shape, max_voxels: int) -> list[Shape]:
    """Multiples of `unit`, within `max_voxels` voxels, that split a mesh about evenly. The least padding first."""
    sizes = (
        sorted({min(-(-n // (u * parts)) * u, n) for parts in range(1, -(-n // u) + 1)})
        for n, u in zip(shape, unit, strict=True)
    )
    steps = (step for step in itertools.product(*sizes) if math.prod(step) <= max_voxels)
    return sorted(steps, key=lambda step: sum((s < n) / s for s, n in zip(step, shape, strict=True)))


class Engine(ABC):
    """`processes` processes, which each run up to `threads` tasks at a time within `memory` bytes."""

    processes = 1
    threads = 1
    memory: int
    reserved_bytes = IMPORT_BYTES  # bytes that a process holds between tasks
    has_callers_arrays = True  # whether its processes hold them, so that they count against `memory`
    is_root = True  # whether this process prints and writes metadata
    cores: int | None = None  # for a task that has threads of its own; None where the process has set them
    max_pass_voxels = 2**22  # in a block of a transform: larger buffers only fall out of cache
    communicator: Any = None  # of the processes, where they are MPI ranks
    local_rank = 0  # this process's index among those on its node that see the same GPUs

    @abstractmethod
    def run(self, task: Task, blocks: Sequence[Block], concurrency: int) -> Results:
        """The task's results, in any order."""

    def run_on_root(self, action: Callable[[], Any]) -> Any:
        """Run `action` once for the whole job, and give every process its result."""
        return action()

    def run_on_each(self, action: Callable[[], Any]) -> list[Any]:
        """The result of `action` in every process that runs tasks."""
        return [action()]

    def get_local_engine(self) -> "Engine":
        """The engine for tasks that use the caller's own arrays and files."""
        return self

    def abort_on_error(self) -> AbstractContextManager:
        """Surrounds a job, so that a failure in one process ends them all."""
        return nullcontext()

    def with_memory(self, memory: int | str | None) -> Self:
        result = copy.copy(self)
        result.memory = self.memory if memory is None else parse_memory(memory)
        return result

    def reserve_memory(self, nbytes: int) -> Self:
        """This engine, planning as if its processes held `nbytes` more."""
        result = copy.copy(self)
        result.reserved_bytes += nbytes
        return result

    def plan_stage(
        self,
        name: str,
        shape: Shape,
        unit: Shape,
        cost: int | Callable[[Shape], float],
        *,
        max_voxels: int = BLOCK_VOXELS,
        threads: int | None = None,
    ) -> Stage:
        """Split a mesh into blocks that are multiples of `unit`, where a task takes `cost(block shape)` bytes.

        Blocks are as large as the budget and `max_voxels` voxels allow while every thread has one. If even the
        smallest do not fit, fewer run at a time; a stage that is still over budget fails `Plan.check`.
        With a fixed `cost`, blocks are `unit` itself.
        """
        max_voxels = max_voxels if callable(cost) else 0

        def make_stage(step: Shape, concurrency: int) -> Stage:
            tasks = Stage(name, shape, step, 0, 0).tasks
            concurrency, task_bytes = min(concurrency, tasks), int(cost(step) if callable(cost) else cost)
            return Stage(
                name, shape, step, concurrency, self.reserved_bytes + concurrency * (task_bytes + TASK_OVERHEAD_BYTES)
            )

        threads = threads or self.threads
        workers = threads * self.processes
        best = make_stage(tuple(map(min, unit, shape)), threads)
        while best.memory > self.memory and best.concurrency > 1:
            best = make_stage(best.step, best.concurrency - 1)
        for step in _list_block_shapes(shape, best.step, max_voxels):
            rounds = -(-Stage(name, shape, step, 0, 0).tasks // workers)
            balanced = rounds * workers * math.prod(step) <= 1.1 * math.prod(shape)
            if balanced and (larger := make_stage(step, best.concurrency)).memory <= self.memory:
                return larger
        return best

    def map(self, task: Task, stage: Stage, checkpoints: CheckpointStore | None = None) -> list[Any]:
        """The task's result for each block of the stage. Blocks that have a checkpoint are not run."""
        blocks = stage.blocks
        results = {} if checkpoints is None else self.run_on_root(checkpoints.read_records)
        pending = [block for block in blocks if str(block) not in results]
        with (
            show_progress(stage.name, len(blocks), len(blocks) - len(pending), self.is_root) as update,
            closing(self.run(_CheckpointedTask(task, checkpoints), pending, stage.concurrency)) as finished,
        ):
            for key, result in finished:
                results[key] = result
                update()
        return [results[str(block)] for block in blocks]
