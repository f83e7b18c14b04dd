"""The engine of a `distributed` cluster's workers."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from largerecon.engine import machine
from largerecon.engine.base import BLOCK_VOXELS, Engine, Results, Task
from largerecon.engine.threads import Threads
from largerecon.errors import InputError
from largerecon.grid import Block

if TYPE_CHECKING:
    from distributed import Client

WORKER_TIMEOUT = 600  # seconds, for the first worker of a cluster, which may be in a batch queue


def _run_in_window(executor: Executor, task: Task, blocks: Sequence[Block], window: int) -> Results:
    """Run tasks with at most `window` submitted at a time, so a scheduler never holds more at any mesh size."""
    waiting = iter(blocks)
    running: set[Future] = set()
    try:
        while running := running | {executor.submit(task, b) for b in islice(waiting, window - len(running))}:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in finished)
    finally:
        wait(running)  # even after an interrupt, nothing may still be writing when the caller unlocks the store


@cache
def _get_semaphore(concurrency: int) -> threading.Semaphore:
    return threading.Semaphore(concurrency)


def _run_with_semaphore(task: Task, concurrency: int, block: Block) -> Any:
    """A worker's threads are fixed, so those that its memory has no room for wait here."""
    with _get_semaphore(concurrency):
        return task(block)


class Cluster(Engine):
    """The workers of a Client. They need the package, and the store at the same absolute path."""

    has_callers_arrays = False
    max_pass_voxels = BLOCK_VOXELS  # a task's trip through the scheduler takes as long as a pass over 2²² voxels

    def __init__(self, client: "Client") -> None:
        self.client = client
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
        except TimeoutError:
            raise InputError(f"the Dask cluster has had no worker for {WORKER_TIMEOUT} s") from None
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self.processes = len(workers)
        self.threads = max(worker["nthreads"] for worker in workers)
        fallback = machine.get_memory_limit() // self.processes
        self.memory = int(machine.MEMORY_FRACTION * min(worker["memory_limit"] or fallback for worker in workers))

    @staticmethod
    def get_default_client() -> "Client | None":
        """The default Client, unless this is itself a task on one of its workers."""
        if (distributed := sys.modules.get("distributed")) is None:
            return None
        try:
            distributed.get_worker()
        except ValueError:
            try:
                return distributed.default_client()
            except ValueError:
                pass
        return None

    @staticmethod
    def connect(address: str) -> "Client":
        from distributed import Client

        try:
            return Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from error

    def run_on_each(self, action: Callable[[], Any]) -> list[Any]:
        # As tasks, since `Client.run` would block each worker's event loop.
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        options = {"pure": False, "allow_other_workers": True}
        return self.client.gather([self.client.submit(action, workers=[name], **options) for name in workers])

    def get_local_engine(self) -> Engine:
        threads = Threads()
        return threads.with_memory(min(threads.memory, self.memory))

    def run(self, task: Task, blocks: Sequence[Block], concurrency: int) -> Results:
        # A pure task could be answered from memory after its store has changed.
        executor = self.client.get_executor(pure=False)
        window = max(4 * self.processes * self.threads, 64)  # room for workers that join later
        yield from _run_in_window(executor, partial(_run_with_semaphore, task, concurrency), blocks, window)
