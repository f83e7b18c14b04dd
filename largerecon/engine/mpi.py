"""The MPI engine. Every rank makes the same calls, and each runs its own blocks."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from largerecon.engine import machine
from largerecon.engine.base import Engine, Results, Task
from largerecon.errors import InputError, import_extra
from largerecon.grid import Block

MPI = import_extra("mpi4py.MPI", "mpi")
WORLD = MPI.COMM_WORLD
MPI_BYTES = 60 * 10**6  # bytes of MPI's own


def abort_ranks(message: str, status: int) -> None:
    """End every rank. One that failed alone would otherwise leave the rest waiting for ever."""
    if WORLD.size == 1:
        return
    if WORLD.rank:
        time.sleep(3)  # if all ranks have this error, the first reports it, once
    print(f"{message} (rank {WORLD.rank})" if WORLD.rank else message, file=sys.stderr, flush=True)
    time.sleep(0.2)  # the launcher drops output that it has not yet passed on
    WORLD.Abort(status)
    os._exit(status)  # MPICH's abort can return before the launcher has acted


def _abort_with_error(error: BaseException) -> NoReturn:
    is_expected = isinstance(error, InputError | OSError)
    message = f"largerecon: {error}" if is_expected else "".join(traceback.format_exception(error))
    abort_ranks(message, 2 if isinstance(error, InputError) else 1)
    raise error


def _wait_for_request(request: Any) -> None:
    """MPI's own waits spin, which takes a core from a rank that is still working."""
    start = time.monotonic()
    while not request.Test():
        time.sleep(min((time.monotonic() - start) / 20, 0.001))


def _gather_results(action: Callable[[], list[Any]]) -> list[Any]:
    """The results of `action` on every rank."""
    try:
        local_results = action()
    except Exception as error:  # such as a damaged chunk, which the other ranks do not see
        _abort_with_error(error)
    _wait_for_request(WORLD.Ibarrier())
    return [result for results in WORLD.allgather(local_results) for result in results]


class Ranks(Engine):
    """The ranks of MPI_COMM_WORLD, which each run one task at a time."""

    communicator = WORLD
    processes = WORLD.size
    is_root = WORLD.rank == 0

    def __init__(self) -> None:
        launched = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or WORLD.size)
        if launched != WORLD.size:
            raise InputError(f"{launched} processes were launched but MPI sees {WORLD.size}: use mpi4py's own mpiexec")
        node = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        self.memory = WORLD.allreduce(int(machine.MEMORY_FRACTION * machine.get_memory_limit() / node.size), MPI.MIN)
        self.cores = max(1, min(machine.count_cores(), (os.cpu_count() or 1) // node.size))
        self.local_rank, self.reserved_bytes = node.rank, self.reserved_bytes + MPI_BYTES
        node.Free()

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except InputError:  # outside a task, all ranks raise it together
            raise
        except Exception as error:
            _abort_with_error(error)

    def run_on_root(self, action: Callable[[], Any]) -> Any:
        _wait_for_request(WORLD.Ibarrier())
        result = None
        if self.is_root:
            try:
                result = action()
            except InputError as error:
                result = error
        _wait_for_request(WORLD.Ibarrier())
        if isinstance(result := WORLD.bcast(result), InputError):
            raise result
        return result

    def run_on_each(self, action: Callable[[], Any]) -> list[Any]:
        return WORLD.allgather(action())

    def run(self, task: Task, blocks: Sequence[Block], concurrency: int) -> Results:
        # Results are shared in rounds, so that progress shows, and rarely, since each waits for the slowest rank.
        size = WORLD.size * max(1, len(blocks) // (20 * WORLD.size))
        for start in range(0, len(blocks), size):
            local_blocks = blocks[start + WORLD.rank : start + size : WORLD.size]
            yield from _gather_results(partial(list, map(task, local_blocks)))
