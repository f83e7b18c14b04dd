"""Engines decide where blocks run: in threads, on a Dask cluster or on MPI ranks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from largerecon.engine.base import Engine
from largerecon.engine.cluster import Cluster
from largerecon.engine.planning import Plan, Stage
from largerecon.engine.threads import Threads
from largerecon.errors import InputError

__all__ = ["Engine", "Plan", "Stage", "Threads", "open_engine"]


@contextmanager
def open_engine(engine: Any, memory: int | str | None, shared: bool) -> Iterator[Engine]:
    """The engine that the `engine=` and `memory=` of a public function name.

    `shared` says that the job's data is on disk. Other processes cannot reach arrays in this one, so a job in
    memory runs in threads even where a Client is active.
    """
    distributed = sys.modules.get("distributed")  # a Client cannot exist before this import
    is_client = distributed is not None and isinstance(engine, distributed.Client)
    is_address = isinstance(engine, str) and ":" in engine
    if not (isinstance(engine, Engine) or is_client or is_address or engine in (None, "dask", "threads", "mpi")):
        raise InputError(f"engine must be dask, threads, mpi, a Client or a scheduler's address, not {engine!r}")
    if not shared and (is_address or engine == "mpi"):
        raise InputError("other processes cannot reach meshes in memory: give a store on a shared disk")
    with ExitStack() as stack:
        if isinstance(engine, Engine):
            result = engine if shared else engine.get_local_engine()
        elif engine == "mpi":
            from largerecon.engine.mpi import Ranks

            result = Ranks()
        elif is_address:
            result = Cluster(stack.enter_context(Cluster.connect(engine)))
        elif shared and engine != "threads" and (client := engine if is_client else Cluster.get_default_client()):
            result = Cluster(client)
        else:
            result = Threads()
        with result.abort_on_error():
            yield result.with_memory(memory)
