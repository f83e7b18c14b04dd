"""Catalogue to delta_lin out of core, within a memory budget, checked in the far corner against a small box.

python benchmarks/scale.py 256 768 1024 runs those meshes whole. python benchmarks/scale.py --sample 2048 plans
that mesh, and runs a few tasks of each stage for real.
"""

import argparse
import itertools
import json
import re
import shutil
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import (
    CELL,
    NODES,
    OPTIONS,
    PARAMETERS,
    SIDE,
    load_small_box,
    measure_command,
    measure_process,
    report_figure,
    save_tiled_catalog,
)
from dask.utils import parse_bytes

import largerecon as lr


def run_small_box():
    return lr.correct(lr.reconstruct(lr.Catalog(load_small_box(), SIDE, redshift=0.5), **PARAMETERS))


def run_whole_mesh(nmesh, directory, memory, model):
    store = directory / "run.zarr"
    arguments = [
        "reconstruct",
        save_tiled_catalog(directory / "halos.npz", nmesh),
        store,
        *OPTIONS,
        "--memory",
        memory,
        *model,
    ]
    plan = measure_command(*arguments, "--dry-run")[2]
    planned = parse_bytes(re.search(r"peak memory: (\S+ \S+)", plan)[1])
    seconds, peak, _ = measure_command(*arguments)
    run, expected = lr.open_run(store), run_small_box()
    corner = run.isel({axis: slice(-NODES, None) for axis in "xyz"})
    errors = {name: float(abs(corner[name].values - expected[name].values).max()) for name in run}
    print(plan)
    timing = f"{seconds:.1f} s, {seconds / nmesh**3 * 1e9:.0f} ns a voxel"
    report_figure(f"{nmesh}³", timing, *(("900 s", seconds < 900) if nmesh == 768 else ()))
    report_figure("  peak memory", f"{peak / 1e9:.3f} GB", memory, peak <= parse_bytes(memory))
    report_figure("  planned over measured", f"{planned / peak:.2f}", "1 to 1.3", 1 <= planned / peak <= 1.3)
    report_figure(
        "  far corner", ", ".join(f"{k} {v:.1e}" for k, v in errors.items()), "1e-3", max(errors.values()) < 1e-3
    )
    elapsed, peak, _ = measure_command("power", store, "--field", "delta_rec", "--cross", "delta_g", "--memory", memory)
    report_figure("  cross spectrum", f"{elapsed:.1f} s, {peak / 1e9:.3f} GB", memory, peak <= parse_bytes(memory))
    shutil.rmtree(store)
    return seconds / nmesh**3


def run_sampled_tasks(nmesh, directory, memory):
    """Runs in a process of its own. A chunk that the sampled tasks need, and no task has written, is first made."""
    import dask.array as da

    from largerecon.backends.base import Shift
    from largerecon.catalog import painting
    from largerecon.engine.base import Engine
    from largerecon.engine.store.checksums import compute_checksum
    from largerecon.engine.store.meshes import DiskArray

    corners = SIDE * da.stack(da.indices((nmesh // NODES,) * 3, chunks=(1, 4, -1)), -1).reshape(-1, 1, 3)
    position = (corners + load_small_box()).reshape(-1, 3)
    catalog, read, rows = lr.Catalog(position, nmesh * CELL, redshift=0.5), DiskArray.read, []
    noise = np.random.default_rng(0).normal(0, 1, 2**21).astype("f4")

    def read_or_make(mesh, key, out):
        for name, _, _ in mesh._list_overlaps(key):
            if not Path(name).exists():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                values = np.resize(noise, int(np.prod(mesh.chunks)) * mesh.dtype.itemsize // 4)
                Path(name).write_bytes(values.tobytes() + compute_checksum(values))
        read(mesh, key, out)

    def run_some_tasks(engine, task, stage, checkpoints=None):
        is_sort = stage.name.startswith("sort")
        blocks = stage.blocks if is_sort else stage.blocks[-stage.concurrency :]
        if not is_sort:
            list(engine.run(task, blocks, 1))
        Path("/proc/self/clear_refs").write_text("5")
        start, results = time.perf_counter(), list(engine.run(task, blocks, stage.concurrency))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        rows.append(
            [stage.name, len(blocks), stage.tasks, (time.perf_counter() - start) * stage.tasks / len(blocks), peak]
        )
        return list(itertools.islice(itertools.cycle(results), stage.tasks))

    with (
        patch.object(DiskArray, "read", read_or_make),
        patch.object(Engine, "map", run_some_tasks),
        patch.object(painting, "WEIGHT_TOLERANCE", np.inf),
        patch.object(Shift, "bound", lambda *_: np.full(3, 45.0)),
        patch("largerecon.engine.planning.get_free_disk", lambda _: 2**60),
        patch("largerecon.engine.store.files.get_free_disk", lambda _: 2**60),
        patch("largerecon.networks.inference.check_output", lambda *_: 0.0),
    ):
        plan = lr.plan(catalog, store=directory / "run.zarr", memory=memory, **PARAMETERS)
        lr.correct(lr.reconstruct(catalog, store=directory / "run.zarr", memory=memory, **PARAMETERS), memory=memory)
    print(
        json.dumps({"rows": rows, "tracers": len(catalog), "disk": plan.disk + 4 * nmesh**3, "scratch": plan.scratch})
    )


def report_sampled_tasks(nmesh, directory):
    result = json.loads(measure_process(__file__, "--child", nmesh, "--directory", directory)[2])
    for name, ran, tasks, seconds, peak in result["rows"]:
        figure = f"{ran} of {tasks} tasks, peak {peak / 2**30:.2f} GiB, projected {seconds:.0f} s"
        report_figure(f"{nmesh}³ {name}", figure, "2 GiB", peak < 2**31)
    total = sum(row[3] for row in result["rows"])
    report_figure(
        "projected",
        f"{total / 60:.0f} min for {result['tracers']:.2g} tracers, a store of {result['disk'] / 1e9:.0f} GB",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, help="multiples of 64")
    parser.add_argument("--sample", type=int, metavar="NMESH")
    parser.add_argument("--memory", default="2GB")
    parser.add_argument("--no-model", action="store_true", help="stop at delta_rec")
    parser.add_argument("--directory", type=Path, help="for the stores (default: the temporary directory)")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        if args.child:
            run_sampled_tasks(args.child, Path(name), "2GiB")
        rates = {
            n: run_whole_mesh(n, Path(name), args.memory, [] if args.no_model else ["--model", "halos"])
            for n in args.sizes
        }
        if {256, 1024} <= set(rates):
            ratio = rates[1024] / rates[256]
            report_figure("time a voxel, 1024³ over 256³", f"{ratio:.2f}", "1.5", ratio <= 1.5)
        if args.sample:
            report_sampled_tasks(args.sample, Path(name))
