import jobs
import numpy as np
import pandas as pd
import pytest

import largerecon as lr
from largerecon.engine.store.meshes import DiskArray

pytestmark = [pytest.mark.mpi, jobs.needs_mpi]
MPI = ["--engine", "mpi"]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_number_of_ranks_writes_the_same_store(job_file, job_result, tmp_path, ranks):
    model = jobs.MODEL if ranks == 2 else []
    result = jobs.launch_command("reconstruct", job_file, tmp_path / "a.zarr", *jobs.OPTIONS, *model, *MPI, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("wrote") == 1
    jobs.assert_same_fields(
        tmp_path / "a.zarr", job_result, None if model else ["delta_g", "displacement", "delta_rec"]
    )


SCRIPT = """
import sys, numpy as np, largerecon as lr
from functools import partial
from largerecon.engine.mpi import Ranks
catalog, directory = lr.read_catalog(sys.argv[1]), sys.argv[2]
randoms = lr.Catalog(np.random.default_rng(0).random((40000, 3)) * catalog.boxsize)
selection = {"randoms": randoms, "los": "local", "nmesh": 14}
cases = {
    "ten planes": {"nmesh": 10, "chunks": 4},
    "more ranks than planes": {"nmesh": (2, 9, 8), "randoms": 5},
    "one chunk": {"nmesh": (13, 11, 9), "los": (1, 2, 3)},
    "survey": {"nmesh": 14, "chunks": 6, "randoms": randoms, "los": "local", "niterations": 2},
}
for name, options in cases.items():
    options |= {"bias": 2, "f": 0.7}
    run = lr.reconstruct(catalog, store=f"{directory}/{name}", engine="mpi", **options)
    expected = lr.reconstruct(catalog, **options)
    if name == "survey":
        run, expected = lr.correct(run, allow_mismatch=True, engine="mpi"), lr.correct(expected, allow_mismatch=True)
        bins = {"edges": [0.02, 0.1, 0.2], "scratch": directory}
        for measure in (partial(lr.measure_multipoles, run.delta_lin), partial(lr.catalog_power, catalog, **selection)):
            poles, in_threads = measure(engine="mpi", **bins), measure(engine="threads", **bins)
            np.testing.assert_allclose(poles.power, in_threads.power, atol=1e-4 * in_threads.power.max())
            np.testing.assert_allclose(poles.get("window", 0), in_threads.get("window", 0), atol=1e-4)
    for variable in expected:
        np.testing.assert_allclose(run[variable], expected[variable], atol=2e-4, err_msg=name)
    np.testing.assert_allclose(lr.shifts(run, catalog.position), lr.shifts(expected, catalog.position), atol=2e-4)
for memory, name in (("8GB", "displacement: mpi4py-fft"), ("1GB", "displacement: x")):
    assert name in str(lr.plan(catalog, nmesh=768, bias=2, smoothing_radius=0, store="x", engine="mpi", memory=memory))
"""


def test_awkward_meshes_and_a_survey_on_three_ranks(job_file, tmp_path):
    result = jobs.launch_command(job_file, tmp_path, ranks=3, program=("-m", "mpi4py", "-c", SCRIPT))
    assert result.returncode == 0, result.stderr


def test_spectra_on_three_ranks(job_file, job_result, tmp_path):
    lr.reconstruct(lr.read_catalog(job_file), store=tmp_path / "a.zarr", **jobs.PARAMETERS)
    result = jobs.launch_command(
        "power", tmp_path / "a.zarr", "--cross", "delta_g", "--output", tmp_path / "p.csv", *MPI, ranks=3
    )
    assert result.returncode == 0, result.stderr
    table, expected = pd.read_csv(tmp_path / "p.csv"), lr.power_spectrum(job_result.delta_rec, job_result.delta_g)
    np.testing.assert_array_equal(table["modes"], expected.modes)
    np.testing.assert_allclose(table["delta_rec"], expected.power, rtol=1e-4)


FAILING = """
import errno, sys
from mpi4py import MPI
from largerecon.cli import main
from largerecon.engine.store.meshes import DiskArray
write, name = DiskArray.__setitem__, sys.argv.pop(1)
def call_or_fail(self, key, values):
    if MPI.COMM_WORLD.rank == 1 and self.path.name == name:
        raise OSError(errno.ENOSPC, "No space left on device")
    write(self, key, values)
DiskArray.__setitem__ = call_or_fail
sys.exit(main())
"""


@pytest.mark.parametrize("variable", ["displacement", "delta_rec"])
def test_an_error_on_one_rank_ends_the_job_and_threads_finish_it(job_file, job_result, tmp_path, command, variable):
    arguments = ["reconstruct", job_file, tmp_path / "a.zarr", *jobs.OPTIONS]
    result = jobs.launch_command(variable, *arguments, *MPI, ranks=2, program=("-c", FAILING))
    assert result.returncode != 0
    assert "No space left on device (rank 1)" in result.stderr
    status, _, error = command(*arguments, *jobs.MODEL)
    assert status == 0, error
    jobs.assert_same_fields(tmp_path / "a.zarr", job_result)


def test_ranks_report_damaged_work_and_then_replace_a_corrected_store(job_file, job_result, tmp_path):
    catalog, options = lr.read_catalog(job_file), jobs.PARAMETERS | {"store": tmp_path, "chunks": jobs.CHUNKS}
    old = lr.correct(lr.reconstruct(catalog, **options | {"bias": 3}), allow_mismatch=True)
    with jobs.interrupt_at(DiskArray, "read"):
        lr.reconstruct(catalog, overwrite=True, engine=lr.Threads(1), **options)
    jobs.zero_bytes(next(tmp_path.glob("work/*/delta_g/c/3/0/0")))
    arguments = ["reconstruct", job_file, tmp_path, *jobs.OPTIONS, *jobs.MODEL, "--overwrite", *MPI]
    assert "run the same command again" in jobs.launch_command(*arguments, ranks=2).stderr
    assert old.load().delta_lin.notnull().all()
    result = jobs.launch_command(*arguments, ranks=2)
    assert result.returncode == 0, result.stderr
    jobs.assert_same_fields(tmp_path, job_result)


def test_bad_input_is_reported_once(job_file, tmp_path):
    result = jobs.launch_command("reconstruct", job_file, tmp_path / "a.zarr", "--bias", "-1", *MPI, ranks=2)
    assert result.returncode == 2
    assert result.stderr.count("bias must be positive") == 1
    assert not list(tmp_path.iterdir())
