"""What the machine, or the batch job on it, allows."""

import os
import resource
from functools import cache
from pathlib import Path

import psutil
from dask.utils import parse_bytes

from largerecon.errors import InputError, parse_number

MEMORY_FRACTION = 0.8  # of a limit that a default budget takes; Dask's workers pause at this fraction too


@cache
def count_cores() -> int:
    from dask.system import cpu_count  # honours affinity and cgroup quotas

    return cpu_count()


def get_memory_limit() -> int:
    """Bytes for all of this job's processes on this node. Not what is free now: a resumed job must plan alike."""
    limits = [_get_physical_memory(), *_read_cgroup_limits()]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(megabytes * 2**20)
    elif megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        limits.append(megabytes * 2**20 * int(os.environ.get("SLURM_CPUS_ON_NODE", count_cores())))
    return min(limits)


@cache
def _get_physical_memory() -> int:
    return psutil.virtual_memory().total


@cache
def _read_cgroup_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """The limits on this process's control group and its parents. Batch systems set them below the root."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            leaf = Path(group.lstrip("/"))
            files = (root / controller / directory / name for directory in (leaf, *leaf.parents))
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return limits


def parse_memory(memory: int | str) -> int:
    """Bytes, from a number or from text such as "2GB" or "1.5 GiB"."""
    try:
        return int(parse_number("memory", parse_bytes(memory), above=0))
    except (ValueError, AttributeError, OverflowError):
        raise InputError(f"memory must be a positive size such as 2GB, not {memory!r}") from None
