import signal

import jobs
import numpy as np
import pytest
import xarray as xr
from jobs import inject_failure

import largerecon as lr
from largerecon.engine.store import publishing, work
from largerecon.engine.store.meshes import DiskArray
from largerecon.engine.store.metadata import Group

KILLED = """
import os, signal, sys
from largerecon.cli import main
from largerecon.networks import tiling
from largerecon.engine.store.workspace import CheckpointStore
tiling.CPU_TILES = (32,)
mark, stage = CheckpointStore.write_record, sys.argv.pop(1)
def fatal(self, key, result):
    if self.path.name == f"{stage}.done" and (stage in ("sort tracers", "displacement: x") or self.read_records()):
        os.kill(os.getpid(), signal.SIGKILL)
    mark(self, key, result)
CheckpointStore.write_record = fatal
from largerecon.engine.base import Engine
stage_of = Engine.plan_stage
Engine.plan_stage = lambda *args, **options: stage_of(*args, **options | {"max_voxels": 0})
sys.exit(main())
"""


def test_a_job_killed_at_every_stage_in_turn_ends_as_a_clean_one(job_file, job_result, tmp_path):
    store = tmp_path / "a.zarr"
    arguments = ["reconstruct", job_file, store, *jobs.OPTIONS, *jobs.MODEL, "--threads", 1]
    written = {}
    for stage in ("sort tracers", "delta_g", "displacement: x", "displacement: y, z back", "delta_rec", "correct"):
        result = jobs.launch_command(stage, *arguments, program=("-c", KILLED))
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert set(xr.open_zarr(store)) == (
            set(job_result) - {"delta_lin"} if stage in ("filter.3", "correct") else set()
        )
        if stage == "delta_rec":
            with pytest.raises(lr.InputError, match="unfinished"):
                lr.correct(store)
            with pytest.raises(lr.InputError, match="other bias"):
                lr.reconstruct(lr.read_catalog(job_file), store=store, **jobs.PARAMETERS | {"bias": 2})
        if name := {"delta_g": "delta_g", "delta_rec": "delta_rec", "correct": "delta_lin"}.get(stage):
            written[name] = next(store.glob(f"work/*/{name}/c/0/0/0")).stat().st_mtime_ns
    assert jobs.launch_command("never", *arguments, program=("-c", KILLED)).returncode == 0
    jobs.assert_same_fields(store, job_result)
    assert {name: (store / name / "c/0/0/0").stat().st_mtime_ns for name in written} == written


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [
        (DiskArray, "__setitem__", 7),
        (Group, "write", 0),
        (Group, "write", 2),
        (Group, "write", 4),
    ],
)
def test_a_full_disk_is_one_line_and_the_same_command_finishes(
    job_file, job_result, tmp_path, monkeypatch, command, owner, name, count
):
    inject_failure(monkeypatch, owner, name, count)
    arguments = ["reconstruct", job_file, tmp_path / "a.zarr", *jobs.OPTIONS, *jobs.MODEL]
    status, _, error = command(*arguments)
    assert (status, error.splitlines()[-1]) == (1, "largerecon: [Errno 28] No space left on device")
    assert command(*arguments, "--threads", 3)[0] == 0
    jobs.assert_same_fields(tmp_path / "a.zarr", job_result)


def test_a_command_that_overwrites_resumes_in_its_correction_too(job_file, job_result, tmp_path, monkeypatch, command):
    inject_failure(monkeypatch, publishing, "publish", 1)
    arguments = ["reconstruct", job_file, tmp_path / "a.zarr", *jobs.OPTIONS, *jobs.MODEL, "--overwrite"]
    assert command(*arguments)[0] == 1
    monkeypatch.setattr(DiskArray, "__setitem__", None)  # nothing is left to write
    assert command(*arguments)[0] == 0
    jobs.assert_same_fields(tmp_path / "a.zarr", job_result)


def test_a_survey_resumes_from_any_write(clustered, tmp_path):
    randoms = lr.Catalog(np.random.default_rng(0).random((30_000, 3)) * clustered.boxsize + clustered.origin)
    options = {
        "nmesh": 12,
        "bias": 2,
        "f": 0.8,
        "randoms": randoms,
        "los": "local",
        "niterations": 2,
        "engine": lr.Threads(1),
    }
    failures = 0
    while failures < 50:
        with pytest.MonkeyPatch.context() as patch:
            inject_failure(patch, DiskArray, "__setitem__", 4)
            try:
                lr.reconstruct(clustered, store=tmp_path / "a.zarr", **options)
                break
            except OSError:
                failures += 1
    assert 5 < failures < 50
    jobs.assert_same_fields(tmp_path / "a.zarr", lr.reconstruct(clustered, **options))


def test_unfinished_work_of_another_layout_starts_again(clustered, tmp_path):
    store, options = tmp_path / "a.zarr", {"nmesh": 12, "bias": 2, "engine": lr.Threads(1)}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(work, "WORK_LAYOUT", work.WORK_LAYOUT - 1)
        inject_failure(patch, DiskArray, "__setitem__", 1)
        lr.reconstruct(clustered, store=store, **options)
    mesh = DiskArray(next(store.glob("work/*/delta_g")), (12,) * 3, (12,) * 3, np.dtype("f4"))
    mesh[(slice(0, 12),) * 3] = np.ones(mesh.shape)
    lr.reconstruct(clustered, store=store, **options)
    jobs.assert_same_fields(store, lr.reconstruct(clustered, **options))
