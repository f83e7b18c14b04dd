import re
import sys

import jobs
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from conftest import BOX

import largerecon as lr
from largerecon.engine import progress


def test_the_demo_leaves_a_store_and_a_figure_and_prints_the_gain(tmp_path, command):
    status, text, _ = command("demo", tmp_path / "out")
    assert status == 0
    box_gain, survey_gain = map(float, re.findall(r"r\(0.3\) \+(\S+),", text))
    assert box_gain > 0.15 and survey_gain > 0.12
    assert "delta_lin" in xr.open_zarr(tmp_path / "out" / "demo.zarr")
    assert matplotlib.image.imread(tmp_path / "out" / "demo.png").std() > 0.1
    assert command("demo", tmp_path / "out")[:2] == (0, text)


def test_the_commands_give_what_the_functions_give(tmp_path, command, halos, truth):
    store = tmp_path / "a run; $x.zarr"
    selection = ["--density", 4e-4, "--weight", "mass", "--to-redshift-space", "--los", "y"]
    assert command("reconstruct", BOX, store, "--nmesh", 64, "--bias", 2.5, "--f", 0.76, *selection)[0] == 0
    assert command("correct", store, "--model", "halos-mass")[0] == 0
    catalog = halos.select(4e-4, "mass").to_redshift_space("y")
    expected = lr.correct(lr.reconstruct(catalog, bias=2.5, f=0.76), "halos-mass")
    jobs.assert_same_fields(store, expected, ["displacement", "delta_lin"])

    assert command("power", store, "--field", "delta_rec", "--ells", "0,2", "--output", tmp_path / "p.nc")[0] == 0
    poles = lr.power_spectrum(expected.delta_rec, ells=(0, 2), los="y")
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "p.nc").delta_rec, poles.power, rtol=1e-3, atol=0.1)
    assert command("power", store, "--output", tmp_path / "p.nc")[0] == 2

    score = lr.compare(expected.delta_lin, truth, dk=0.05, kmax=0.5)
    assert f"delta_lin {lr.bao_error(score):.3%}" in command("evaluate", store, BOX)[1]
    assert "weighting: mass" in command("info", store)[1]
    assert "7,812 tracers" in command("info", BOX)[1]
    assert "valid for" in command("info", "halos")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--bias", "0"], "bias must be positive"),
        ([], "--bias"),
        (["--bias", "two"], "invalid float"),
        (["--bias", 2, "--nmesh", 16, "--model", "halos"], "cell size"),
        (["--bias", 2, "--weight", "mass", "--model", "halos"], "weighting"),
        (["--bias", 2, "--model", "halos", "--device", "cuda:99"], "GPU"),
        (["--bias", 2, "--model", "halos", "--memory", "500MB"], "needs .* of memory"),
        (["--bias", 2, "--threads", 2, "--engine", "mpi"], "choose one"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(tmp_path, command, arguments, cause):
    status, _, error = command("reconstruct", BOX, tmp_path / "a.zarr", *arguments)
    assert status == 2
    assert len(error.splitlines()) == 1
    assert re.search(cause, error)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["csv", "nc", "zarr"])
@pytest.mark.parametrize("arguments", [["power"], ["evaluate", BOX]], ids=["power", "evaluate"])
def test_a_saved_table_records_an_overridden_check(run, tmp_path, command, arguments, suffix):
    def save_table(name, field):
        field.to_dataset().assign_attrs(run.attrs).to_netcdf(tmp_path / "run.nc")
        path = tmp_path / f"{name}.{suffix}"
        assert command(arguments[0], tmp_path / "run.nc", *arguments[1:], "--allow-mismatch", "--output", path)[0] == 0
        if suffix == "csv":
            return pd.read_csv(path).iloc[-1]
        return (xr.load_dataset(path) if suffix == "nc" else xr.open_zarr(path, consolidated=False)).attrs

    assert "allow_mismatch" not in save_table("box", run.delta_rec)
    assert "periodic boxes" in save_table("survey", run.delta_rec.assign_attrs(geometry="survey"))["allow_mismatch"]


def test_a_dry_run_reports_and_writes_nothing(tmp_path, command):
    status, text, _ = command("reconstruct", BOX, tmp_path / "a.zarr", "--bias", 2, "--model", "halos", "--dry-run")
    assert status == 0
    assert all(f"\n{word}" in text for word in ("correct", "peak memory:", "disk: 6.3 MB", "scratch:", "tasks:"))
    assert not list(tmp_path.iterdir())


def test_importing_and_asking_for_help_load_nothing_heavy():
    code = "import sys, largerecon.cli; largerecon.cli.build_parser(); print(*sys.modules)"
    assert not {"numpy", "torch", "mpi4py", "matplotlib"} & set(
        jobs.launch_command(program=("-c", code)).stdout.split()
    )
    code = "import sys, largerecon as lr; lr.reconstruct, lr.compare, lr.read_catalog; print(*sys.modules)"
    loaded = set(jobs.launch_command(program=("-c", code)).stdout.split())
    assert "numba" in loaded
    assert not {"torch", "mpi4py", "matplotlib"} & loaded


def test_a_missing_extra_names_its_install_command(tmp_path, command, monkeypatch):
    monkeypatch.delitem(sys.modules, "largerecon.engine.mpi", raising=False)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    status, _, error = command("reconstruct", BOX, tmp_path / "a.zarr", "--bias", 2, "--engine", "mpi")
    assert status == 2
    assert 'pip install ".[mpi]"' in error


@pytest.mark.parametrize(
    ("terminal", "switch", "expected"),
    [(False, "1", r"paint: 4/4 in \d+ s, about 0 s left\n"), (True, "1", "100%"), (True, "0", "^$")],
)
def test_progress_suits_where_it_goes(capsys, monkeypatch, terminal, switch, expected):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setenv("LARGERECON_PROGRESS", switch)
    with progress.show_progress("paint", 4, done=2) as update:
        update()
        update()
    assert re.search(expected, capsys.readouterr().err)


def test_a_list_of_catalogues_gives_a_store_each(tmp_path, command, halos):
    for seed in (1, 2):
        (tmp_path / str(seed)).mkdir()
        np.savez(tmp_path / str(seed) / "halos.npz", position=halos.position[::seed], boxsize=250)
    paths = sorted(tmp_path.glob("*/halos.npz"))
    assert command("reconstruct", *paths, tmp_path / "out", "--nmesh", 16, "--bias", 2)[0] == 0
    assert [lr.open_run(tmp_path / "out" / f"{seed}_halos.zarr").tracers for seed in (1, 2)] == [7812, 3906]
    assert command("reconstruct", paths[0], *paths, "--bias", 2, "--overwrite")[0] == 2
