"""An overwrite keeps the old result until the new one is whole, and replaces nothing else."""

import errno
import fcntl
import json
import shutil
from dataclasses import replace

import jobs
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr
from jobs import interrupt_at, read_tree

import largerecon as lr
from largerecon.catalog import stored
from largerecon.engine.store import files, publishing
from largerecon.engine.store.checksums import encode_record
from largerecon.engine.store.meshes import DiskArray
from largerecon.jobs.correct import Correction
from largerecon.jobs.job import Job
from largerecon.jobs.workflow import reconstruct_and_correct
from largerecon.mocks.settings import Settings
from largerecon.networks.inference import check_output
from largerecon.networks.weights import SHIPPED

OPTIONS = {"nmesh": 12, "bias": 2, "engine": lr.Threads(1)}
NEW_OPTIONS = OPTIONS | {"bias": 3, "overwrite": True}
OVERRIDE = {"allow_mismatch": True}


@pytest.fixture(scope="module")
def catalog(halos):
    side = 12 * 250 / 64
    return lr.Catalog(halos.position[(halos.position < side).all(1)], side, redshift=0.5)


@pytest.fixture(scope="module")
def original_store(catalog, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "run.zarr"
    reconstruct_and_correct(catalog, path, **OPTIONS, **OVERRIDE)
    return path


@pytest.fixture
def store(original_store, tmp_path):
    return shutil.copytree(original_store, tmp_path / "run.zarr")


@pytest.fixture(scope="module")
def old_run(original_store):
    return lr.open_run(original_store).load()


@pytest.fixture(params=["reconstruct", "correct", "both"])
def overwrite_store(request, catalog):
    return {
        "reconstruct": lambda path: lr.reconstruct(catalog, store=path, **NEW_OPTIONS),
        "correct": lambda path: lr.correct(path, "galaxies", overwrite=True, **OVERRIDE),
        "both": lambda path: reconstruct_and_correct(catalog, path, **NEW_OPTIONS, **OVERRIDE),
    }[request.param]


def test_an_interrupted_overwrite_keeps_the_old_result_and_resumes(store, old_run, overwrite_store, monkeypatch):
    with interrupt_at(publishing, "publish"):
        overwrite_store(store)
    xr.testing.assert_identical(lr.open_run(store), old_run)
    xr.testing.assert_equal(xr.open_zarr(store), old_run)
    monkeypatch.setattr(DiskArray, "__setitem__", None)  # nothing is left to compute
    assert not overwrite_store(store).equals(old_run)
    assert not (store / "work").exists()


def test_a_kill_at_any_rename_leaves_the_old_result_or_the_new(store, old_run, overwrite_store, tmp_path):
    with jobs.record_kill_states(store, tmp_path / "kills") as copies:
        new_run = overwrite_store(store).load()
    outcomes = set()
    for copy in copies[::2]:
        plain = xr.open_zarr(copy).load()
        assert any(plain.equals(run[list(plain)]) for run in (old_run, new_run)) or not plain.data_vars
        found = lr.open_run(copy).load()
        outcomes.add(is_new := found.identical(new_run))
        assert is_new or found.identical(old_run)
    assert outcomes == {False, True}


def test_the_rerun_of_a_job_killed_in_its_swap_only_completes_it(catalog, store, tmp_path, monkeypatch):
    with jobs.record_kill_states(store, tmp_path / "kills") as copies:
        lr.reconstruct(catalog, store=store, **NEW_OPTIONS)
    monkeypatch.setattr(DiskArray, "__setitem__", None)
    for copy in copies[::5]:
        lr.reconstruct(catalog, store=copy, **NEW_OPTIONS)
        assert read_tree(copy) == read_tree(store)


def test_a_refused_overwrite_changes_nothing(store, overwrite_store, monkeypatch):
    def refuse(*_):
        raise lr.InputError("refused")

    before = read_tree(store)
    monkeypatch.setattr(DiskArray, "read", refuse)
    with pytest.raises(lr.InputError, match="refused"):
        overwrite_store(store)
    assert read_tree(store) == before


def test_the_old_correction_survives_a_failure_of_the_new(catalog, store, monkeypatch):
    before = read_tree(store)
    monkeypatch.setattr(Correction, "fill", lambda *_: check_output(np.full((1, 1, 1), np.nan), None, 1))
    with pytest.raises(lr.InputError, match="NaN"):
        reconstruct_and_correct(catalog, store, **NEW_OPTIONS, **OVERRIDE)
    assert read_tree(store) == before


def test_a_disk_that_cannot_hold_both_is_refused(catalog, store, overwrite_store, monkeypatch):
    before = read_tree(store)
    jobs.limit_free_disk(monkeypatch, 1000)
    with pytest.raises(lr.InputError, match="cannot hold both"):
        overwrite_store(store)
    assert "delta_lin" in reconstruct_and_correct(catalog, store, **OPTIONS, **OVERRIDE)  # opening needs no space
    assert read_tree(store) == before


def test_a_correction_and_an_interrupted_overwrite_keep_each_others_work(catalog, store, monkeypatch):
    with interrupt_at(publishing, "publish"):
        lr.reconstruct(catalog, store=store, **NEW_OPTIONS)
    assert lr.correct(store, "galaxies", overwrite=True, **OVERRIDE).bias == 2
    monkeypatch.setattr(DiskArray, "__setitem__", None)
    assert "model" not in lr.reconstruct(catalog, store=store, **NEW_OPTIONS).attrs


def test_a_users_files_in_a_store_are_kept(store, overwrite_store):
    xr.Dataset({"a": ("x", [1.0, 2.0])}).to_zarr(store / "mine.zarr", consolidated=False)
    zarr.create_array(store / "mask", data=np.ones(3))
    (store / "work").mkdir()
    for name in ("notes.txt", "work/notes.txt", "delta_lin/notes.txt"):
        (store / name).write_text("mine")

    def read_user_files():
        tree = read_tree(store)
        return {path: tree[path] for path in tree if {"mine.zarr", "mask", "notes.txt"} & set(path.parts)}

    before = read_user_files()
    assert "mask" not in overwrite_store(store)
    assert read_user_files() == before


def test_a_users_store_that_has_a_needed_name_is_refused(catalog, tmp_path):
    lr.displacement(catalog, store=tmp_path, **OPTIONS)
    zarr.create_group(tmp_path / "delta_g")
    before = read_tree(tmp_path)
    with pytest.raises(lr.InputError, match="delta_g is not part of the old result"):
        lr.reconstruct(catalog, store=tmp_path, **NEW_OPTIONS)
    assert read_tree(tmp_path) == before


def test_a_journal_never_reaches_outside_its_store(store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (staging := store / "work/largerecon.swap").mkdir(parents=True)
    (staging / "journal").write_bytes(encode_record([["../notes.txt", None]]))
    with pytest.raises(lr.InputError, match="leads out of"):
        lr.open_run(store)
    assert (tmp_path / "notes.txt").exists()


def test_deconvolve_resumes_and_never_replaces_its_input(store, tmp_path, monkeypatch):
    run, path = lr.open_run(store), tmp_path / "field.zarr"
    score = lr.compare(run.delta_rec, run.delta_lin)
    first = lr.deconvolve(run.delta_rec, score, store=path)
    expected = first.values
    for own in (first, 2 * first, xr.open_zarr(path).deconvolved, xr.open_zarr(path, chunks=None).deconvolved):
        with pytest.raises(lr.InputError, match="is the input"):
            lr.deconvolve(own, score, store=path, overwrite=True)
    for other_field, other_score in (run.delta_g, score), (run.delta_rec, score.assign(transfer=2 * score.transfer)):
        with pytest.raises(lr.InputError, match="other input"):
            lr.deconvolve(other_field, other_score, store=path)
    with interrupt_at(publishing, "publish"):
        lr.deconvolve(2 * run.delta_rec, score, store=path, overwrite=True)
    np.testing.assert_array_equal(first, expected)
    monkeypatch.setattr(DiskArray, "__setitem__", None)
    np.testing.assert_allclose(lr.deconvolve(2 * run.delta_rec, score, store=path, overwrite=True), 2 * expected)


def test_a_catalog_store_survives_an_interrupted_overwrite_and_is_never_its_own_input(catalog, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "STREAM_THRESHOLD_BYTES", 0)
    options = {"kind": "pair", "attrs": {}, "overwrite": True}
    stored.write_stored_catalog(
        tmp_path, replace(catalog, extra={"host": np.zeros(len(catalog), int)}), digest="old", **options
    )
    lazy = lr.read_catalog(tmp_path)
    for own in (lazy.take(slice(9)), lr.Catalog(lazy.position + 1)):
        with pytest.raises(lr.InputError, match="is the input"):
            stored.write_stored_catalog(tmp_path, own, digest="new", **options)
    with interrupt_at(DiskArray, "__setitem__"):
        stored.write_stored_catalog(tmp_path, catalog.take(slice(9)), digest="new", **options)
    np.testing.assert_array_equal(lazy.position, catalog.position)
    stored.write_stored_catalog(tmp_path, catalog.take(slice(9)), digest="new", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["component", "position", "zarr.json"]
    with pytest.raises(lr.InputError, match="replaced since"):
        lazy.position.compute()


def test_an_interrupted_overwrite_of_a_suite_resumes(tmp_path, monkeypatch):
    options = {"boxsize": 37.5, "nparticles": 24, "seeds": [1, 2], "engine": lr.Threads(1), "overwrite": True}
    paths = lr.simulate_suite(tmp_path, steps=5, **options)
    with interrupt_at(Settings, "evolve", 1):
        lr.simulate_suite(tmp_path, steps=6, **options)
    assert [lr.read_catalog(path).attrs["steps"] for path in paths] == [6, 5]
    jobs.inject_failure(monkeypatch, Settings, "evolve", 1)
    lr.simulate_suite(tmp_path, steps=6, **options)
    assert lr.read_catalog(paths[1]).attrs["steps"] == 6


@pytest.mark.parametrize(("suffix", "method"), [("csv", "to_csv"), ("nc", "to_netcdf"), ("zarr", "to_zarr")])
def test_a_table_survives_a_failed_overwrite(store, tmp_path, command, monkeypatch, suffix, method):
    def write_partially(_, path, **options):
        path.write_bytes(b"k,")
        raise OSError(errno.ENOSPC, "No space left on device")

    (directory := tmp_path / "tables").mkdir()
    arguments = ["power", store, "--output", directory / f"p.{suffix}", "--overwrite"]
    assert command(*arguments)[0] == 0
    before = read_tree(directory)
    with monkeypatch.context() as patch:
        patch.setattr(f"{'pandas.DataFrame' if suffix == 'csv' else 'xarray.Dataset'}.{method}", write_partially)
        assert command(*arguments, "--ells", "0,2")[0] == 1
    assert read_tree(directory) == before
    assert command(*arguments, "--ells", "0,2")[0] == 0
    assert read_tree(directory) != before


def test_a_table_never_replaces_another_programs_file(store, tmp_path, command):
    (tmp_path / "catalogue.csv").write_text("x,y,z\n1,2,3\n")
    (tmp_path / "binary.csv").write_bytes(bytes(range(256)))
    (tmp_path / "notes.nc").write_text("mine")
    xr.Dataset({"modes": ("k", [1]), "fit": ("k", [2])}, {"k": [0.1]}).to_netcdf(tmp_path / "fit.nc")
    before = read_tree(tmp_path)
    for name in ("catalogue.csv", "binary.csv", "notes.nc", "fit.nc"):
        status, _, error = command("power", store, "--output", tmp_path / name, "--overwrite")
        assert status == 2 and "not a table" in error
    assert read_tree(tmp_path) == before


def test_a_job_of_one_variable_never_replaces_a_full_run(catalog, store, old_run, tmp_path):
    before = read_tree(store)
    options = {"nmesh": 12, "overwrite": True}
    with pytest.raises(lr.InputError, match="which delta_g alone never replaces"):
        lr.paint(catalog, store=store, **options)
    with pytest.raises(lr.InputError, match="which displacement alone never replaces"):
        lr.displacement(catalog, store=store, bias=3, **options)
    supplied = lr.displacement(catalog, store=store, bias=2, **options, **OVERRIDE)
    xr.testing.assert_equal(supplied, old_run[["displacement"]])
    assert read_tree(store) == before
    with interrupt_at(DiskArray, "__setitem__", 1):  # its scratch delta_g is not a variable of the store
        lr.displacement(catalog, store=tmp_path / "a.zarr", bias=2, **options)
    assert list(lr.displacement(catalog, store=tmp_path / "a.zarr", bias=2, **options)) == ["displacement"]


def test_a_zarr_table_replaces_only_a_table(store, tmp_path, command):
    (unrelated := tmp_path / "results.zarr").mkdir()
    (unrelated / "thesis.txt").write_text("mine")
    xr.Dataset({"modes": ("k", [1]), "fit": ("k", [2])}, {"k": [0.1]}).to_zarr(tmp_path / "a.zarr", consolidated=False)
    before = read_tree(tmp_path)
    for path, cause in (unrelated, "not a table"), (tmp_path / "a.zarr", "not a table"), (store, "is the input"):
        status, _, error = command("power", store, "--output", path, "--overwrite")
        assert status == 2 and cause in error
    assert read_tree(tmp_path) == before

    arguments = ["power", store, "--overwrite", "--output"]
    command(*arguments, table := tmp_path / "p.zarr")
    shutil.copytree(tmp_path / "a.zarr", table / "nested.zarr")
    with jobs.record_kill_states(table, tmp_path / "kills") as copies:
        assert command(*arguments, table, "--field", "delta_g")[0] == 0
    assert "delta_rec" not in xr.open_zarr(table, consolidated=False) and (table / "nested.zarr/fit").exists()
    for copy in copies[-20::6]:
        assert command(*arguments, copy, "--field", "delta_g")[0] == 0
        assert read_tree(copy) == read_tree(table)


def test_train_replaces_only_a_model_that_is_not_its_input(tiny_suite, tmp_path):
    options = {"density": 3e-4, "bias": 2, "steps": 1, "overwrite": True}
    model = shutil.copy(SHIPPED / "halos.safetensors", tmp_path)
    safetensors.numpy.save_file({"a": np.ones(2)}, unrelated := tmp_path / "other.safetensors")
    before = read_tree(tmp_path)
    for path, cause in (model, "is the input"), (unrelated, "another program"):
        with pytest.raises(lr.InputError, match=cause):
            lr.train(tiny_suite, path, start=model, **options)
    assert read_tree(tmp_path) == before


def test_the_demo_keeps_a_figure_that_it_did_not_draw(tmp_path, command):
    (tmp_path / "demo.png").write_text("mine")
    assert command("demo", tmp_path)[0] == 2
    assert list(read_tree(tmp_path).values()) == [b"mine"]


def test_one_lock_covers_reconstruction_and_correction(catalog, tmp_path, monkeypatch):
    is_unlock_call, store, flock = [], tmp_path / "run.zarr", fcntl.flock

    def start_rival(original):
        def run_after_rival(*args):
            with pytest.raises(lr.InputError, match="in use by another run"):
                lr.reconstruct(catalog, store=store, **NEW_OPTIONS)
            return original(*args)

        return run_after_rival

    def count_unlocks(descriptor, operation):
        is_unlock_call.append(operation == fcntl.LOCK_UN)
        flock(descriptor, operation)

    monkeypatch.setattr(files, "LOCK_TIMEOUT", 0)
    monkeypatch.setattr(fcntl, "flock", count_unlocks)
    monkeypatch.setattr(Job, "run", start_rival(Job.run))
    monkeypatch.setattr(Correction, "fill", start_rival(Correction.fill))
    assert reconstruct_and_correct(catalog, store, **OPTIONS, **OVERRIDE).bias == 2
    assert sum(is_unlock_call) == 1


@pytest.mark.filterwarnings("ignore:.*flock")
def test_without_flock_the_error_names_the_lock_to_delete(catalog, store, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setattr(files, "LOCK_TIMEOUT", 0.1)
    (store / "lock").write_text("4242\nanother-node\n")
    with pytest.raises(lr.InputError, match=f"without flock, delete {store / 'lock'}"):
        lr.reconstruct(catalog, store=store, **NEW_OPTIONS)
    (store / "lock").unlink()
    assert lr.reconstruct(catalog, store=store, **NEW_OPTIONS).bias == 3


def test_a_replaced_store_raises_in_every_reader(catalog, store):
    run, plain, eager = lr.open_run(store), xr.open_zarr(store), xr.open_zarr(store, chunks=None)
    derived = 2 * run.delta_rec[:4]
    lr.reconstruct(catalog, store=store, **NEW_OPTIONS)
    readers = [run.compute, derived.compute, lambda: run.delta_g.values, lambda: run.delta_lin.values]
    readers += [lambda: lr.power_spectrum(2 * plain.delta_g)]
    for stale in (run, plain, eager):
        readers += [
            lambda stale=stale: lr.power_spectrum(stale.delta_rec),
            lambda stale=stale: lr.shifts(stale, catalog.position),
            lambda stale=stale: lr.correct(stale, **OVERRIDE),
        ]
    for read in readers:
        with pytest.raises(lr.InputError, match="replaced since"):
            read()


def test_a_correction_invalidates_only_the_old_correction(catalog, old_run, tmp_path):
    bare = lr.reconstruct(catalog, store=tmp_path, **OPTIONS)
    first = lr.correct(bare, **OVERRIDE)
    lr.correct(first, "galaxies", overwrite=True, **OVERRIDE)
    for run in (bare, first):
        xr.testing.assert_equal(run.delta_rec, old_run.delta_rec)
    with pytest.raises(lr.InputError, match="replaced since"):
        first.delta_lin.compute()


@pytest.mark.parametrize("url", ["s3://bucket/run.zarr", "gs://bucket/run.zarr", "simplecache::s3://bucket/run.zarr"])
def test_a_url_is_refused_before_anything_is_made(catalog, store, job_file, tmp_path, monkeypatch, command, url):
    monkeypatch.chdir(tmp_path)
    before = read_tree(tmp_path)
    for arguments in (
        ["reconstruct", job_file, url, "--bias", 2],
        ["shift", job_file, url, "--bias", 2],
        ["shift", job_file, "out", "--bias", 2, "--store", url],
        ["power", store, "--output", url],
        ["power", store, "--scratch", url],
        ["simulate", url, "--boxsize", 40, "--nparticles", 24, "--seeds", "1-2"],
        ["train", "pairs", url],
        ["demo", url],
    ):
        status, _, error = command(*arguments)
        assert status == 2 and "is a URL" in error
    with pytest.raises(lr.InputError, match="is a URL"):
        lr.reconstruct(catalog, store=url, **OPTIONS)
    assert read_tree(tmp_path) == before


def test_an_override_is_recorded_and_never_returned_without_it(catalog, old_run, tmp_path, monkeypatch):
    mismatched = lr.correct(old_run, "halos-mass", **OVERRIDE)
    assert "weighting is number" in mismatched.delta_lin_allow_mismatch
    assert "delta_lin_allow_mismatch" not in lr.correct(mismatched, **OVERRIDE).attrs

    lr.reconstruct(catalog, store=tmp_path, **OPTIONS)
    monkeypatch.setattr("largerecon.correction.MAX_ABS_DELTA_LIN", 0.1)
    with interrupt_at(publishing, "publish"):
        lr.correct(tmp_path, **OVERRIDE)
    for _ in ("unfinished", "finished"):
        with pytest.raises(lr.InputError, match="made with allow_mismatch"):
            lr.correct(tmp_path)
        assert "above the limit of 0.1" in lr.correct(tmp_path, **OVERRIDE).delta_lin_allow_mismatch


def test_a_correction_carries_the_reconstructions_override(store):
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["allow_mismatch"] = "empty slab"
    (store / "zarr.json").write_text(json.dumps(metadata))
    for run in (store, lr.open_run(store).load()):
        assert lr.correct(run, "galaxies", overwrite=True, **OVERRIDE).allow_mismatch == "empty slab"
