"""Samples that are drawn ahead of the training step that takes them, in a thread or in worker processes."""

import math
import multiprocessing
from collections import deque
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np

from largerecon.engine import Threads
from largerecon.networks.inference import map_with_prefetch
from largerecon.training.augmentation import apply_random_symmetry
from largerecon.training.optimizer import Sample
from largerecon.training.samples import REUSE_STREAM, Sampler, SampleStream

STEPS_PER_TASK = 4
REUSE_INTERVAL = 8  # steps between the uses of a sample
_worker_samplers: list[Sampler] = []  # one in each worker process


def stream_step_samples(sampler: Sampler, steps: range, worker_count: int) -> SampleStream:
    """Each step's sample. Drawing one costs as much as a step does, so a recipe may use it for several."""
    if (use_count := sampler.network.recipe.sample_use_count) == 1:
        yield from prefetch_samples(sampler, steps, worker_count)
        return
    period, group = REUSE_INTERVAL * use_count, list[Sample]()
    indices = range(steps.start // period * REUSE_INTERVAL, math.ceil(steps.stop / period) * REUSE_INTERVAL)
    with closing(prefetch_samples(sampler, indices, worker_count)) as samples:
        for step in steps:
            if step % period == 0:
                group.clear()
            while len(group) <= step % REUSE_INTERVAL:
                group.append(next(samples))
            rng = np.random.default_rng([sampler.seed, REUSE_STREAM, step])
            yield apply_random_symmetry(group[step % REUSE_INTERVAL], rng)


def prefetch_samples(sampler: Sampler, steps: range, worker_count: int) -> SampleStream:
    """The samples with these indices, the same for any `worker_count`. The workers share the engine's memory."""
    if worker_count < 2 or sampler.network.recipe.fixed_runs:  # whose runs each worker would repeat
        with closing(sampler.stream_samples(steps)) as stream:
            yield from map_with_prefetch(lambda _: next(stream), steps)
        return
    sampler = replace(sampler, engine=Threads(1).with_memory(sampler.engine.memory // worker_count))
    context, pending = multiprocessing.get_context("spawn"), deque[Future[list[Sample]]]()
    task_size = max(STEPS_PER_TASK, sampler.crops_per_run)
    with ProcessPoolExecutor(worker_count, context, _start_worker, (sampler,)) as pool:
        for start in range(0, len(steps), task_size):
            pending.append(pool.submit(_draw_samples, steps[start : start + task_size]))
            if len(pending) > 2 * worker_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _start_worker(sampler: Sampler) -> None:
    _worker_samplers.append(sampler)


def _draw_samples(steps: range) -> list[Sample]:
    return list(_worker_samplers[0].stream_samples(steps))
