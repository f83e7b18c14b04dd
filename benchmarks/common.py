"""Catalogues, timers and reports that the benchmarks share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import largerecon as lr

BOX = Path(lr.__file__).parent / "data" / "demo_box.npz"
CELL, SIDE, NODES = 3.90625, 250.0, 64
PARAMETERS = {"bias": 1.8, "f": 0.7629}
OPTIONS = ["--bias", "1.8", "--f", "0.7629"]


def load_small_box():
    """Redshift-space positions of the packaged halos, rounded so that a copy anywhere is exact in float32."""
    return (lr.read_catalog(BOX).to_redshift_space("z").position * 512).round() / 512 % SIDE


def make_tiled_positions(nmesh):
    """The small box repeated to fill a mesh, shuffled: a clustered catalogue at n = 5e-4 with a known answer."""
    copies = nmesh // NODES
    corners = (SIDE * np.indices((copies,) * 3).reshape(3, -1, 1).transpose(1, 2, 0)).astype("f4")
    position = (load_small_box().astype("f4") + corners).reshape(-1, 3)
    return position[np.random.default_rng(0).permutation(len(position))]


def save_tiled_catalog(path, nmesh):
    np.savez(path, position=make_tiled_positions(nmesh), boxsize=nmesh * CELL, redshift=0.5)
    return path


def time_best(function, repeats=3, discard=lambda: None):
    """The least time of warm calls, and the last result. Each earlier one is freed before the next is timed."""
    times, result = [], function()
    for _ in range(repeats):
        del result
        discard()
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_process(*arguments, **options):
    """The wall time, the peak resident bytes and the output of Python run with these arguments."""
    # A child's peak starts at that of the process that forked it, so a small process stands in between.
    wrapper = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    start = time.perf_counter()
    command = [sys.executable, "-S", "-c", wrapper, sys.executable, *map(str, arguments)]
    *lines, peak = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout.splitlines()
    return time.perf_counter() - start, int(peak) * (1 if sys.platform == "darwin" else 1024), "\n".join(lines)


def measure_command(*arguments, **options):
    return measure_process("-m", "largerecon", *arguments, **options)


def pin_to_core(core):
    """Keywords that keep a subprocess on one core."""
    return {"preexec_fn": lambda: os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])}


def report_figure(name, figure, target=None, met=None):
    verdict = "" if target is None else f"  (target: {target}) {'ok' if met else 'MISSED'}"
    print(f"{name}: {figure}{verdict}", flush=True)
