"""Plans against budgets, and against the memory that a process really takes."""

import gc
import re
import sys
import weakref

import dask.array as da
import jobs
import numpy as np
import pytest
from dask.utils import parse_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.engine import Threads, machine, planning
from largerecon.engine.store import choose_chunks
from largerecon.networks import inference, tiling
from largerecon.networks.parameters import RunParameters

PEAK = "import sys; from largerecon.cli import main; main(); print(open('/proc/self/status').read())"


def create_large_catalog():
    return lr.Catalog(da.zeros((260_000_000, 3), dtype="f4"), 8000)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*[st.integers(2, 300)] * 2),
    st.tuples(*[st.integers(1, 70)] * 2),
    st.integers(1, 9),
    st.integers(450, 900),
)
def test_blocks_are_whole_chunks_that_tile_the_mesh_within_the_budget(shape, unit, threads, megabytes):
    stage = (
        Threads(threads).with_memory(f"{megabytes}MB").plan_stage("any", shape, unit, lambda step: 4000 * np.prod(step))
    )
    covered = np.zeros(shape, int)
    for block in stage.blocks:
        covered[block.slices] += 1
        assert not np.mod(block.lo, unit).any()
    assert (covered == 1).all()
    assert stage.memory <= megabytes * 10**6


def test_the_plan_at_2048_is_small_and_within_two_gibibytes():
    plan = lr.plan(
        create_large_catalog(), nmesh=2048, bias=2, f=0.7, store="big.zarr", memory="2GiB", engine=Threads(64)
    )
    assert plan.memory <= 2**31
    assert plan.tasks < 5000
    assert plan.disk == 5 * 4 * 2048**3


def test_a_refusal_names_a_budget_that_is_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "get_free_disk", lambda _: 2**60)
    options = {"nmesh": 2048, "bias": 2, "store": tmp_path / "a.zarr"}
    with pytest.raises(lr.InputError, match=r"needs .* of memory") as refusal:
        lr.reconstruct(create_large_catalog(), memory="500MB", **options)
    needed = re.search(r"needs (\S+ \S+)", str(refusal.value))[1]
    assert lr.plan(create_large_catalog(), memory=needed, **options).memory <= parse_bytes(needed)
    with pytest.raises(lr.InputError, match="give store="):
        lr.reconstruct(create_large_catalog(), nmesh=2048, bias=2, memory="100GB")


def test_tiles_follow_the_budget_and_the_gpu(run):
    parameters = RunParameters.from_attrs(run.attrs | {"nmesh": [2048] * 3, "boxsize": [8000] * 3})

    def plan_tile_size(memory, gpu_bytes):
        engine, network = Threads(2).with_memory(memory), lr.load_model("halos").network()
        found = tiling.plan_tiling(network, parameters, engine, choose_chunks((2048,) * 3), gpu_bytes, False)
        assert found.stage.memory <= engine.memory
        return found.method.tile_size

    assert [plan_tile_size(memory, None) for memory in ("700MB", "1GB", "2GB")] == [64, 128, 256]
    assert [plan_tile_size("16GB", gpu_bytes) for gpu_bytes in (2e9, 8e9, 80e9)] == [128, 256, 384]


def test_no_window_of_the_correction_waits_for_the_garbage_collector(run, monkeypatch):
    monkeypatch.setattr(tiling, "CPU_TILES", (32,))
    read, windows, alive = inference.InferenceTask.read_inputs, [], []

    def count_live_windows(self, window):
        alive.append(sum(reference() is not None for reference in windows))
        windows.append(weakref.ref((values := read(self, window)).fields))
        return values

    monkeypatch.setattr(inference.InferenceTask, "read_inputs", count_live_windows)
    gc.disable()
    try:
        lr.correct(run)
    finally:
        gc.enable()
    assert (len(alive), max(alive)) == (8, 1)


def test_the_default_budget_follows_the_batch_job(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    assert Threads().memory == int(0.8 * 1000 * 2**20)
    (tmp_path / "job" / "step").mkdir(parents=True)
    for name, text in (("cgroup", "0::/job/step"), ("job/memory.max", "12345\n"), ("job/step/memory.max", "max\n")):
        (tmp_path / name).write_text(text)
    assert machine._read_cgroup_limits(tmp_path / "cgroup", tmp_path) == [12345]


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_a_job_larger_than_its_budget_stays_under_the_dry_runs_figure(tmp_path):
    position = np.random.default_rng(0).random((1_000_000, 3), "f4") * 1250
    np.savez(tmp_path / "halos.npz", position=position, boxsize=1250)
    arguments = [
        "reconstruct",
        tmp_path / "halos.npz",
        tmp_path / "a.zarr",
        "--bias",
        2,
        "--randoms",
        2,
        "--memory",
        "600MB",
    ]
    planned = parse_bytes(re.search(r"peak memory: (\S+ \S+)", jobs.launch_command(*arguments, "--dry-run").stdout)[1])
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", jobs.launch_command(*arguments, program=("-c", PEAK)).stdout)[1])
    assert peak <= planned <= 600e6 < lr.open_run(tmp_path / "a.zarr").nbytes


def test_a_shift_that_outgrows_the_budget_is_refused_before_it_runs(tmp_path):
    catalog = lr.Catalog(np.random.default_rng(0).random((5000, 3)) * 1200, 1200)
    options = {"nmesh": (160, 160, 64), "randoms": 1, "chunks": (16, 16, 64), "engine": Threads(1)}
    options["memory"] = lr.plan(catalog, bias=2, store="any.zarr", **options | {"memory": 1}).memory
    lr.reconstruct(catalog, bias=2, store=tmp_path / "a.zarr", **options | {"smoothing_radius": 60})
    with pytest.raises(lr.InputError, match=r"shifts reach \d+ Mpc/h.* of memory.*check bias"):
        lr.reconstruct(catalog, bias=0.05, store=tmp_path / "b.zarr", **options)


def test_shifted_files_that_cannot_be_written_within_the_budget_are_refused(clustered, tmp_path):
    options = {"nmesh": 8, "bias": 2, "engine": Threads(1), "store": tmp_path / "a.zarr", "memory": "400MB"}
    assert lr.plan(clustered, **options).memory < 400e6
    with pytest.raises(lr.InputError, match=r"needs .* of memory"):
        lr.write_shifted(clustered, tmp_path / "shifted", **options)
    assert not list(tmp_path.iterdir())
