"""A method's run on one grid: where its arrays are, how long they live, and which stages compute them."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from largerecon.backends.base import Backend
from largerecon.backends.numba_backend import NumbaBackend
from largerecon.engine.base import Engine, Task
from largerecon.engine.planning import Plan, Stage
from largerecon.engine.store import Array, DiskWorkspace, Workspace
from largerecon.errors import InputError, format_bytes
from largerecon.grid import Grid, Shape


@dataclass(eq=False)
class Allocation:
    """An array of a computation. Its memory or disk space is freed once nothing refers to this object."""

    array: Array


@dataclass(frozen=True)
class _Scratch:
    name: str
    array: Array
    nbytes: int


class Computation:
    """Runs the stages of a method. A stage that an earlier attempt finished in the same workspace is skipped.

    outputs: the arrays of results, by the name that the method gives each. Every other array is scratch space.
    """

    def __init__(
        self,
        engine: Engine,
        workspace: Workspace,
        grid: Grid,
        chunks: Shape,
        outputs: Mapping[str, Array] | None = None,
    ) -> None:
        self.workspace, self.grid, self.chunks = workspace, grid, chunks
        self.backend: Backend = NumbaBackend()
        self._engine, self._outputs = engine, outputs or {}
        self._allocated_bytes = self._output_bytes = 0
        self._allocated_outputs: dict[str, Array] = {}
        self._name_counts = Counter[str]()
        self._released: list[_Scratch] = []

    @property
    def is_stored(self) -> bool:
        """Whether its arrays are on disk, so that a task's blocks are copies."""
        return self.workspace.is_stored

    @property
    def engine(self) -> Engine:
        """The engine, with the memory of the live arrays reserved."""
        return self._engine if self.is_stored else self._engine.reserve_memory(self._allocated_bytes)

    def name_step(self, name: str) -> str:
        """`name`, numbered from its second use. Steps come in a fixed order, so a rerun has the same names."""
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name} {self._name_counts[name]}"

    def allocate(self, name: str, shape: Shape, chunks: Shape, dtype: DTypeLike = np.float32) -> Allocation:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if name in self._allocated_outputs:
            return Allocation(self._allocated_outputs[name])
        if name not in self._outputs and not self.is_stored:  # memory that is used again needs no new pages
            for index, scratch in enumerate(self._released):
                if (scratch.array.shape, scratch.array.dtype) == (shape, np.dtype(dtype)):
                    return self._track(self._released.pop(index))
        self._free_released()
        self._allocated_bytes += nbytes
        array = self._create(name, shape, chunks, dtype)
        if name not in self._outputs:
            return self._track(_Scratch(name, array, nbytes))
        self._output_bytes += nbytes
        self._allocated_outputs[name] = array
        return Allocation(array)

    def share_memory(self, name: str, vector_output: str) -> None:
        """In memory, keep the field `name` in an output that is written only after its last reader."""
        if not self.is_stored:
            vector = self.allocate(vector_output, (3, *self.grid.shape), (1, *self.chunks))
            self._allocated_outputs[name] = next(iter(vector.array))

    def reserve_bytes(self, nbytes: int) -> None:
        """Count scratch space that is not an array, and that lives until the computation ends."""
        self._allocated_bytes += nbytes

    def run_step(self, name: str, action: Callable[[], list[Any]]) -> list[Any]:
        """The JSON results of `action`, which runs unless an earlier attempt finished it."""
        return self.workspace.run_step(name, action)

    def run_stage(self, stage: Stage, task: Task, *, engine: Engine | None = None, resumable: bool = True) -> list[Any]:
        """The task's result for each block, and no results in a dry run. Those of a resumable stage are JSON."""
        engine = engine or self._engine
        if stage.memory > engine.memory:  # its size may depend on values that the plan could only estimate
            raise InputError(
                f"the stage {stage.name} needs {format_bytes(stage.memory)} of memory a process and has "
                f"{format_bytes(engine.memory)}: raise memory= (--memory) to that"
            )
        if self.is_stored:
            self._free_released()
        if not resumable:
            return engine.map(task, stage)
        key = f"{stage.name}.stage"
        return self.run_step(key, lambda: engine.map(task, stage, self.workspace.get_checkpoints(stage.name)))

    def _create(self, name: str, shape: Shape, chunks: Shape, dtype: DTypeLike) -> Array:
        if name in self._outputs:
            return self._outputs[name]
        if self.is_stored:
            return self.workspace.allocate_array(name, shape, chunks, dtype)
        return self.backend.allocate(shape, dtype)

    def _track(self, scratch: _Scratch) -> Allocation:
        allocation = Allocation(scratch.array)
        # Only recorded here: an exception also drops references, and then the array is needed to resume.
        weakref.finalize(allocation, self._released.append, scratch)
        return allocation

    def _free_released(self) -> None:
        while self._released:
            scratch = self._released.pop()
            self._allocated_bytes -= scratch.nbytes
            self._delete(scratch.name)

    def _delete(self, name: str) -> None:
        if self._engine.is_root:
            self.workspace.delete_array(name)


class DryRun(Computation):
    """Records the stages and the disk space of a method, and runs nothing."""

    def __init__(self, engine: Engine, grid: Grid, chunks: Shape, is_stored: bool, outputs: Collection[str]) -> None:
        workspace = DiskWorkspace(Path("dry run")) if is_stored else Workspace()
        super().__init__(engine, workspace, grid, chunks, dict.fromkeys(outputs, np.empty(0)))
        self._stages: list[Stage] = []
        self._peak_bytes = 0

    @property
    def plan(self) -> Plan:
        if not self.is_stored:
            return Plan(tuple(self._stages), self._engine.memory)
        return Plan(tuple(self._stages), self._engine.memory, self._output_bytes, self._peak_bytes - self._output_bytes)

    def run_step(self, name: str, action: Callable[[], list[Any]]) -> list[Any]:
        return action()

    def run_stage(self, stage: Stage, task: Task, *, engine: Engine | None = None, resumable: bool = True) -> list[Any]:
        if self.is_stored:
            self._free_released()
        self._stages.append(stage)
        self._peak_bytes = max(self._peak_bytes, self._allocated_bytes)
        return []

    def _create(self, name: str, shape: Shape, chunks: Shape, dtype: DTypeLike) -> Array:
        if self.is_stored:
            return self.workspace.allocate_array(name, shape, chunks, dtype)
        return np.broadcast_to(np.zeros((), dtype), shape)  # which takes no memory

    def _delete(self, name: str) -> None:
        pass


def plan_computation(
    method: Callable[[Computation], object],
    engine: Engine,
    grid: Grid,
    chunks: Shape,
    *,
    is_stored: bool,
    outputs: Collection[str] = (),
) -> Plan:
    """What `method` would need. `outputs` are the names of its results."""
    dry_run = DryRun(engine, grid, chunks, is_stored, outputs)
    method(dry_run)
    return dry_run.plan
