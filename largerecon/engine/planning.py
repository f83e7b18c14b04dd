"""What a job will need, worked out before it starts."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from largerecon.engine.store.files import check_disk_space, count_bytes, get_free_disk
from largerecon.engine.store.metadata import METADATA_FILE, WORK
from largerecon.errors import InputError, format_bytes
from largerecon.grid import Block, Shape


@dataclass(frozen=True)
class Stage:
    """One pass over a mesh of `shape`, as tasks on blocks of `step`, `concurrency` at a time in each process."""

    name: str
    shape: Shape
    step: Shape
    concurrency: int
    memory: int  # the peak of one process

    @property
    def blocks(self) -> list[Block]:
        return Block.from_shape(self.shape).split(self.step)

    @property
    def tasks(self) -> int:
        return math.prod(-(-n // step) for n, step in zip(self.shape, self.step, strict=True))


@dataclass(frozen=True)
class Plan:
    """The stages of a job, with its memory budget, and the bytes of its store and of its scratch space."""

    stages: tuple[Stage, ...]
    budget: int
    disk: int = 0
    scratch: int = 0

    @property
    def memory(self) -> int:
        """The peak resident memory of one process."""
        return max(stage.memory for stage in self.stages)

    @property
    def tasks(self) -> int:
        return sum(stage.tasks for stage in self.stages)

    def chain(self, later: "Plan") -> "Plan":
        """This job followed by another on the same store."""
        disk = self.disk + later.disk
        peak = max(self.disk + self.scratch, disk + later.scratch)
        return replace(self, stages=self.stages + later.stages, disk=disk, scratch=peak - disk)

    def check(self, path: Path | None) -> None:
        """Refuse a job that cannot fit. `path` is where it writes; None for a job in memory."""
        if self.memory > self.budget:
            remedy = "" if path else ", or give store= to work on disk"
            raise InputError(
                f"this job needs {format_bytes(self.memory)} of memory a process and has {format_bytes(self.budget)}: "
                f"raise memory= (--memory) to that, or use a smaller mesh{remedy}"
            )
        # An existing store may hold the result already. `StoreWriter` checks the disk once it knows what is left to do.
        if path is not None and not (path / METADATA_FILE).exists():
            self.check_disk(path)

    def check_disk(self, path: Path) -> None:
        """Refuse a job whose result would not fit beside any finished one at `path`."""
        check_disk_space(path, self.disk + self.scratch - count_bytes([path / WORK]), get_free_disk(path))

    def __str__(self) -> str:
        rows = [f"{'stage':<24}{'tasks':>8}{'at once':>9}{'memory':>12}"]
        rows += [f"{s.name:<24}{s.tasks:>8}{s.concurrency:>9}{format_bytes(s.memory):>12}" for s in self.stages]
        return "\n".join(
            [
                *rows,
                f"peak memory: {format_bytes(self.memory)} a process, of a budget of {format_bytes(self.budget)}",
                f"disk: {format_bytes(self.disk)}",
                f"scratch: {format_bytes(self.scratch)} more while it runs",
                f"tasks: {self.tasks}",
            ]
        )
