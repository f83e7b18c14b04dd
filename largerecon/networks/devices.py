"""The CPU or the GPUs that a network runs on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from largerecon.engine import Engine
from largerecon.errors import InputError

# Resident bytes: of importing torch and running a convolution, by build, and of a CUDA context with cuDNN.
CPU_BUILD_BYTES, CUDA_BUILD_BYTES, CUDA_CONTEXT_BYTES = 280 * 10**6, 580 * 10**6, 1500 * 10**6


@dataclass(frozen=True)
class Device:
    """A device that every process of a job has."""

    name: str  # "cpu", "cuda" or "cuda:N"
    resident_bytes: int  # of torch, in host memory
    gpu_bytes: int | None  # of the smallest GPU; None on a CPU


def _inspect_process(device: str) -> tuple[bool, int]:
    """Whether torch was built with CUDA, and the memory of the GPU, or 0 if there is none."""
    index = int(device.partition(":")[2] or 0)
    has_gpu = device != "cpu" and index < torch.cuda.device_count()
    gpu_bytes = torch.cuda.get_device_properties(index).total_memory if has_gpu else 0
    return bool(torch.version.cuda), gpu_bytes


def inspect_device(device: str, engine: Engine) -> Device:
    """Query the processes that will run the network, because a cluster's client may have no GPU itself."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    has_cuda, gpu_sizes = zip(*engine.run_on_each(partial(_inspect_process, device)), strict=True)
    build_bytes = CUDA_BUILD_BYTES if any(has_cuda) else CPU_BUILD_BYTES
    if device == "cpu":
        return Device(device, build_bytes, None)
    if not all(gpu_sizes):
        cause = "has no such GPU" if any(has_cuda) else "has a build of torch without CUDA, so no GPU"
        host = "this machine" if len(gpu_sizes) == 1 else "a worker"
        raise InputError(f"device {device} was requested, but {host} {cause}: use device cpu")
    return Device(device, build_bytes + CUDA_CONTEXT_BYTES, min(gpu_sizes))


def select_local_device(device: str, local_rank: int) -> str:
    """Ranks on one node take its GPUs round-robin. CUDA_VISIBLE_DEVICES gives a Dask worker its own."""
    return f"cuda:{local_rank % torch.cuda.device_count()}" if device == "cuda" else device


@contextmanager
def use_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Set torch's thread count unless it is None, and restore the caller's on exit."""
    previous_count = torch.get_num_threads()
    if thread_count is None or thread_count == previous_count:
        yield
        return
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
