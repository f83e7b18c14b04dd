"""The engine of one process."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from functools import lru_cache

from largerecon.engine import machine
from largerecon.engine.base import Engine, Results, Task
from largerecon.errors import parse_integer
from largerecon.grid import Block


class _ThreadPools(threading.local):
    """Threads outlive a stage, since new ones take milliseconds to reach a core of their own.

    Each calling thread has its own, so a task can run tasks. So has a forked child, which inherits no threads.
    """

    def __init__(self) -> None:
        self.get = lru_cache(1)(lambda pid, size: ThreadPoolExecutor(size, "largerecon"))  # idle ones keep memory


_POOLS = _ThreadPools()


class Threads(Engine):
    """Threads in this process: one for each core that it may use, unless `threads` says otherwise."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = self.cores = (
            machine.count_cores() if threads is None else parse_integer("threads", threads, minimum=1)
        )
        self.memory = int(machine.MEMORY_FRACTION * machine.get_memory_limit())

    def run(self, task: Task, blocks: Sequence[Block], concurrency: int) -> Results:
        if concurrency == 1:
            yield from map(task, blocks)
            return
        pool, futures = _POOLS.get(os.getpid(), concurrency), list[Future]()
        try:
            futures.extend(pool.submit(task, block) for block in blocks)
            yield from (future.result() for future in as_completed(futures))
        finally:
            # Even after an interrupt, nothing may still be writing when the caller unlocks the store.
            wait([future for future in futures if not future.cancel()])
