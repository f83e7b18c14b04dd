"""Time largerecon and its peers in one run, on the same cores, in float32 and warm, and check that they agree.

python benchmarks/speed.py [SECTION ...] [--sizes 128,256]. The peers come with the extra `bench`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    BOX,
    CELL,
    OPTIONS,
    PARAMETERS,
    make_tiled_positions,
    measure_command,
    measure_process,
    pin_to_core,
    report_figure,
    save_tiled_catalog,
    time_best,
)

import largerecon as lr

HERE = Path(__file__).parent


def report_ratio(name, ours, theirs, target, error, tolerance):
    figure = f"{ours:.3f} s against {theirs:.3f} s: {theirs / ours:.1f} times; answers differ by {error:.1e}"
    report_figure(name, figure, f"{target} times, {tolerance:g}", theirs >= target * ours and error <= tolerance)
    return ours, theirs


def time_box_jobs(nmesh, repeats):
    import peers

    position, side, found = make_tiled_positions(nmesh), nmesh * CELL, {}
    options = PARAMETERS | {"nmesh": nmesh, "niterations": 3}
    ours, a = time_best(lambda: lr.shifts(lr.displacement(lr.Catalog(position, side), **options), position), repeats)
    theirs, b = time_best(lambda: peers.Box(position, nmesh, side, **PARAMETERS).compute_shifts(position), repeats)
    found["shifts"] = report_ratio(f"{nmesh}³ shifts", ours, theirs, 6, abs(a - b).max(), 1e-2)

    ours, run = time_best(lambda: lr.reconstruct(lr.Catalog(position, side), randoms=20, **options), repeats)
    theirs, b = time_best(lambda: peers.Box(position, nmesh, side, **PARAMETERS).compute_field(position, 20), repeats)
    # The two draw their own randoms, so the fields agree only where shot noise is small.
    error = 1 - lr.compare(run.delta_rec, b, edges=[0.02, 0.1]).r.item()
    found["standard field"] = report_ratio(
        f"{nmesh}³ standard field, 20 randoms a tracer", ours, theirs, 5, error, 2e-2
    )
    lattice, _ = time_best(lambda: lr.reconstruct(lr.Catalog(position, side), **options).attrs, 1)
    report_figure(
        f"{nmesh}³ standard field, lattice", f"{lattice:.3f} s: {theirs / lattice:.1f} times baorecon with randoms"
    )

    x, y, edges = run.delta_g.values, run.delta_rec.values, np.linspace(0.0051, 0.8, 60)
    ours, score = time_best(lambda: lr.compare(x, y, boxsize=side, edges=edges, mu=5), repeats)
    theirs, b = time_best(lambda: peers.compute_spectra(x, y, side, edges, 5), repeats)
    error = np.nanmedian(abs(score.power_cross.values / np.where(b[2] > 0, b[2], np.nan) - 1))
    found["spectra"] = report_ratio(f"{nmesh}³ P(k, μ), auto and cross", ours, theirs, 2, error, 1e-3)
    return found


def time_survey_job(nmesh, repeats):
    import peers

    side, centre = nmesh * CELL, np.array([0.3, -0.2, 1.5], "f4") * np.float32(nmesh * CELL)
    data = (make_tiled_positions(nmesh) - np.float32(side / 2)) / np.float32(1.2) + centre
    randoms = (np.random.default_rng(1).random((20 * len(data), 3), "f4") - 0.5) * np.float32(side / 1.2) + centre

    def compute_shifts(niterations=3):
        catalog, options = lr.Catalog(data, side, origin=centre - side / 2), PARAMETERS | {"niterations": niterations}
        field = lr.displacement(catalog, randoms=lr.Catalog(randoms), nmesh=nmesh, los="local", **options)
        return lr.shifts(field, data), lr.shifts(field, randoms)

    ours, a = time_best(compute_shifts, repeats)
    converged, _ = time_best(partial(compute_shifts, None), repeats)
    report_figure(f"{nmesh}³ survey, converged", f"{converged:.3f} s: {converged / ours:.2f} times three passes")
    theirs, b = time_best(
        lambda: peers.compute_survey_shifts(data, randoms, nmesh, side, centre, **PARAMETERS), repeats
    )
    # baorecon has neither pyrecon's nodes for the line of sight nor its Nyquist masks, so compare the RMS.
    return {"survey": report_ratio(f"{nmesh}³ survey", ours, theirs, 4, float(np.std(a[0] - b[0])), 0.1)}


def time_against_peers(args):
    for nmesh in args.sizes:
        repeats = 10 if nmesh < 200 else 3 if nmesh < 400 else 1
        args.results.setdefault("time", {})[nmesh] = time_box_jobs(nmesh, repeats) | time_survey_job(nmesh, repeats)


STAGES = """
import sys, time, numpy as np, largerecon as lr
from largerecon.engine.base import Engine
catalog, job = lr.read_catalog(sys.argv[1]), sys.argv[2]
def run(catalog, **options):
    if job == "solve":
        return lr.displacement(catalog, bias=1.8, f=0.7629, **options)
    return lr.correct(lr.reconstruct(catalog, bias=1.8, f=0.7629, **options), allow_mismatch=True)
def read_status_bytes(key):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(key))
def time_stage(self, task, stage, checkpoints=None, map=Engine.map):
    open("/proc/self/clear_refs", "w").write("5")
    start, result = time.perf_counter(), map(self, task, stage, checkpoints)
    seconds, peak = time.perf_counter() - start, read_status_bytes("VmHWM")
    print(stage.name, seconds, peak, peak - before, sep="|")
    return result
run(catalog, nmesh=32)
before, Engine.map = read_status_bytes("VmRSS"), time_stage
run(catalog)
"""


def measure_stages(args, nmesh, job):
    output = measure_process(
        "-c", STAGES, save_tiled_catalog(args.directory / "halos.npz", nmesh), job, stderr=subprocess.DEVNULL
    )[2]
    return [(name, *map(float, numbers)) for name, *numbers in (line.split("|") for line in output.splitlines())]


def time_stages(args):
    for name, seconds, peak, _ in measure_stages(args, 256, "all"):
        report_figure(f"256³ in memory, {name}", f"{seconds:.3f} s, peak {peak / 1e6:.0f} MB")


def measure_memory(args):
    for nmesh in args.sizes:
        rows = measure_stages(args, nmesh, "solve")
        peak, added = (max(row[column] for row in rows) for column in (2, 3))
        args.results.setdefault("memory", {})[nmesh] = peak
        figure = f"{added / nmesh**3:.1f} bytes a voxel; {peak / nmesh**3:.1f} with the imports and the catalogue"
        report_figure(f"{nmesh}³ solve", figure, *(("20", added <= 20 * nmesh**3) if nmesh == 512 else ()))


def time_correction(args):
    from largerecon.networks.inference import predict_array
    from largerecon.networks.modelfile import save_model
    from largerecon.networks.paper import PaperNetwork
    from largerecon.networks.parameters import RunParameters

    paper = save_model(args.directory / "paper.safetensors", PaperNetwork(), {"training": {}, "valid": {}})
    parameters = RunParameters.from_attrs(lr.reconstruct(lr.read_catalog(BOX), bias=1.8).attrs)
    patch = np.random.default_rng(0).normal(size=(2, 50, 50, 50)).astype("f4")
    one, _ = time_best(lambda: predict_array(paper.network(), parameters, patch, boundary="zeros"), 4)

    def time_model(name, run, model, target, repeats):
        correct = partial(lr.correct, run, model)
        seconds = time_best(correct, repeats)[0] if repeats else timeit.timeit(correct, number=1)
        # The paper's procedure has a patch for each 10³ voxels, of which a survey needs only those that it observes.
        procedure = one * (float(run.footprint.sum()) / 1000 if "footprint" in run else (-(-run.sizes["x"] // 10)) ** 3)
        figure = f"{seconds:.2f} s against {procedure:.0f} s: {procedure / seconds:.0f} times"
        report_figure(name, figure, f"{target} times", procedure >= target * seconds)
        return seconds

    report_figure("one patch of the paper's procedure", f"{one:.3f} s")
    for nmesh in args.sizes:
        seconds = time_model(
            f"{nmesh}³ correction", run := reconstruct_box(nmesh), "halos-general", 5000, int(nmesh < 400)
        )
        args.results.setdefault("correction", {})[nmesh] = seconds
        time_model(f"{nmesh}³ correction by a specialised model", run, "halos", 1500, int(nmesh < 400))
        del run
        time_model(f"{nmesh}³ correction of a survey", reconstruct_survey(nmesh), "halos", 5000, int(nmesh < 400))
    time_model("128³ paper's network, seamless", reconstruct_box(128), paper, 35, 0)


def reconstruct_box(nmesh):
    return lr.reconstruct(lr.Catalog(make_tiled_positions(nmesh), nmesh * CELL, redshift=0.5), **PARAMETERS)


def reconstruct_survey(nmesh):
    """A cone from z = 0.5, whose padded mesh has cells of about 5 Mpc/h."""
    depth = 5 * nmesh / 1.2
    half_width = np.degrees(np.arcsin(depth / 2 / (1315 + depth)))
    sky = {"ra": (-half_width, half_width), "dec": (-half_width, half_width), "zrange": (0.5, 0.5 + depth / 2300)}
    mock = lr.make_cut_sky(BOX, seed=1, density=2e-4, randoms_per_tracer=5, **sky)
    return lr.reconstruct(mock.data, randoms=mock.randoms, nmesh=nmesh, smoothing_radius=15, **PARAMETERS)


WARM = """
import shutil, sys, time, largerecon as lr
from largerecon.engine import open_engine
catalog, store, kind, count = lr.read_catalog(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
def main():
    engine = lr.Threads(count) if kind == "threads" else "mpi"
    if kind == "cluster":
        from distributed import Client
        engine = Client(n_workers=count, threads_per_worker=1, dashboard_address=None, host="127.0.0.1")
    times = []
    for index in range(4):
        with open_engine(engine, None, shared=True) as opened:
            opened.run_on_root(lambda: shutil.rmtree(store, ignore_errors=True))
        start = time.perf_counter()
        lr.reconstruct(catalog, bias=1.8, f=0.7629, store=store, engine=engine, memory="2GB")
        times.append(time.perf_counter() - start)
    sys.stdout.write(f"{min(times[1:])}\\n")
    if kind == "cluster":
        engine.close()
if __name__ == "__main__":
    main()
"""


def time_store(args):
    for nmesh in args.sizes:
        run, store = (
            partial(lr.reconstruct, lr.Catalog(make_tiled_positions(nmesh), nmesh * CELL), **PARAMETERS),
            args.directory / "s",
        )
        inside, _ = time_best(run)
        stored, _ = time_best(partial(run, store=store, memory="2GB"), discard=partial(shutil.rmtree, store))
        shutil.rmtree(store)
        figure = f"{stored:.2f} s against {inside:.2f} s in memory: {stored / inside:.2f} times"
        report_figure(f"{nmesh}³ through a store in 2 GB", figure, "2 times", stored <= 2 * inside)


def time_parallel(args):
    for nmesh in (384, 512):
        time_parallel_at(args, nmesh)


def time_parallel_at(args, nmesh):
    path, script = save_tiled_catalog(args.directory / "halos.npz", nmesh), args.directory / "warm.py"
    script.write_text(WARM)

    def time_run(name, kind, count, launcher=(), **options):
        arguments = [*launcher, sys.executable, script, path, args.directory / name, kind, count]
        quiet = os.environ | {"LARGERECON_PROGRESS": "0"}
        output = subprocess.run(
            list(map(str, arguments)), check=True, text=True, stdout=subprocess.PIPE, env=quiet, **options
        )
        shutil.rmtree(args.directory / name)
        return max(map(float, output.stdout.split()))

    with ThreadPoolExecutor(2) as pool:
        alone = np.mean(
            list(pool.map(lambda core: time_run(f"alone{core}", "threads", 1, **pin_to_core(core)), (0, 1)))
        )
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    for name, kind, launcher in (
        ("threads", "threads", ()),
        ("workers", "cluster", ()),
        ("ranks", "mpi", (mpiexec, "-n", 2)),
    ):
        seconds = time_run(name, kind, 2, launcher)
        figure = f"{seconds:.2f} s against {alone:.2f} s for each of two single runs: {alone / 2 / seconds:.0%}"
        report_figure(f"{nmesh}³ on two {name}", figure, "85%", alone / 2 >= 0.85 * seconds)


def time_command(args):
    fresh = {"env": os.environ | {"NUMBA_CACHE_DIR": str(args.directory / "compiled")}}
    arguments = [*OPTIONS, "--nmesh", 64, "--to-redshift-space"]
    first, *later = (
        measure_command("reconstruct", BOX, args.directory / f"{i}.zarr", *arguments, **fresh)[0] for i in range(4)
    )
    report_figure("the command at 64³, first run", f"{first:.1f} s", "20 s", first < 20)
    report_figure("the command at 64³, later runs", f"{min(later):.2f} s", "2 s", min(later) < 2)
    copies = [shutil.copy(BOX, args.directory / f"mock{index}.npz") for index in range(20)]
    seconds = measure_command("reconstruct", *copies, args.directory / "list", *arguments, **fresh)[0]
    report_figure(
        "twenty catalogues in one command", f"{seconds:.2f} s: {(seconds - min(later)) / 19:.2f} s for each more"
    )
    report_figure("--help", f"{(seconds := measure_command('--help')[0]):.2f} s", "1 s", seconds < 1)


def draw_scaling(results, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    times, peaks = figure.subplots(1, 2)
    sizes = list(map(int, results["time"]))
    for job in next(iter(results["time"].values())):
        ours, theirs = np.transpose([row[job] for row in results["time"].values()])
        (line,) = times.loglog(sizes, ours, "o-", label=job)
        times.loglog(sizes, theirs, "o--", color=line.get_color(), markerfacecolor="none")
    times.loglog(*zip(*results["correction"].items(), strict=True), "o-", label="CNN correction")
    times.plot([], [], "k--", label="baorecon, abacusutils")
    times.set(ylabel="time [s]")
    sizes = list(results["memory"])
    peaks.loglog(sizes, np.divide(list(results["memory"].values()), 1e9), "o-", label="solve in memory, with imports")
    peaks.loglog(sizes, 20 * np.power(sizes, 3.0) / 1e9, "k:", label="20 bytes a voxel")
    peaks.set(ylabel="peak memory [GB]")
    for ax in (times, peaks):
        ax.set_xticks(sizes, [f"{n}³" for n in sizes])
        ax.set_xticks([], minor=True)
        ax.set_xlabel("mesh")
        ax.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


SECTIONS = {
    "peers": time_against_peers,
    "stages": time_stages,
    "memory": measure_memory,
    "correction": time_correction,
    "store": time_store,
    "parallel": time_parallel,
    "command": time_command,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--sizes", type=lambda text: json.loads(f"[{text}]"), default=[128, 256, 320, 512])
    parser.add_argument("--plot", help="draw time and memory against mesh size in this file")
    args = parser.parse_args()
    os.environ["LARGERECON_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory() as directory:
        args.directory, args.results = Path(directory), {}
        for section in args.sections or SECTIONS:
            SECTIONS[section](args)
    if args.plot:
        draw_scaling(args.results, args.plot)
