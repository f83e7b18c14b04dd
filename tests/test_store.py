import json
import pickle
import subprocess
import sys

import filelock
import numpy as np
import pytest
import xarray as xr
import zarr

import largerecon as lr
from largerecon.engine import planning
from largerecon.engine.store import find_store, get_array, lazy
from largerecon.engine.store.meshes import DiskArray
from largerecon.engine.store.reading import find_input_stores

OPTIONS = {"nmesh": (20, 18, 22), "bias": 1.7, "f": 0.8, "chunks": 8}


@pytest.fixture
def store(clustered, tmp_path):
    lr.reconstruct(clustered, store=tmp_path / "run.zarr", **OPTIONS)
    return tmp_path / "run.zarr"


def read_modification_times(path):
    return {file: file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}


def test_plain_xarray_opens_a_store_lazily_with_labels_and_parameters(clustered, store, recwarn):
    run = xr.open_zarr(store)
    assert not recwarn.list
    assert sorted(path.name for path in store.iterdir()) == sorted([*run.variables, "zarr.json"])
    assert run.delta_rec.chunks == ((8, 8, 4), (8, 8, 2), (8, 8, 6))
    assert (run.delta_rec.dtype, run.x.units, run.displacement.units) == (np.float32, "Mpc/h", "Mpc/h")
    assert (run.largerecon_format, run.bias, run.los, run.origin) == (2, 1.7, "z", [-40, 15, -300])
    xr.testing.assert_allclose(run, lr.reconstruct(clustered, **OPTIONS), atol=1e-4)
    np.testing.assert_allclose(
        lr.shifts(run, clustered.position), lr.shifts(run.compute(), clustered.position), atol=1e-6
    )


def test_a_slice_reads_only_its_chunks(store):
    expected = xr.open_zarr(store).delta_rec.sel(z=-290, method="nearest").compute()
    for chunk in store.glob("delta_rec/c/*/*/[12]"):
        chunk.write_bytes(b"unreadable")
    xr.testing.assert_equal(xr.open_zarr(store).delta_rec.sel(z=-290, method="nearest"), expected)


def test_a_missing_chunk_is_nan_to_xarray_and_an_error_to_a_job(store):
    (store / "delta_rec/c/1/0/2").unlink()
    assert int(lr.open_run(store).delta_rec.isnull().sum()) == 8 * 8 * 6
    (store / "delta_g/c/1/0/2").write_bytes(b"short")
    for name, cause in (("delta_rec", "1/0/2 is missing"), ("delta_g", "1/0/2 is truncated")):
        with pytest.raises(lr.InputError, match=cause):
            lr.power_spectrum(lr.open_run(store)[name])


@pytest.mark.parametrize(
    "options", [{"zarr_format": 2}, {"encoding": {"delta_rec": {"chunks": (4, 6, 11), "shards": (20, 18, 22)}}}, {}]
)
def test_a_store_saved_again_with_a_codec_reads_the_same(store, tmp_path, options):
    run = lr.open_run(store)[["delta_rec"]]
    run.compute().drop_encoding().to_zarr(tmp_path / "copy.zarr", consolidated=False, **options)
    copy = xr.open_zarr(tmp_path / "copy.zarr", consolidated=False)
    xr.testing.assert_allclose(lr.power_spectrum(copy.delta_rec), lr.power_spectrum(run.delta_rec))


def test_the_same_call_again_changes_nothing(clustered, store):
    before = read_modification_times(store)
    lr.reconstruct(clustered, store=store, **OPTIONS)
    assert read_modification_times(store) == before


def test_other_inputs_never_replace_a_store_unless_asked(clustered, store):
    before, first = read_modification_times(store), lr.open_run(store).delta_rec.values
    position = clustered.position.copy()
    position[3, 1] += 0.01
    moved = lr.Catalog(position, clustered.boxsize, clustered.weight, origin=clustered.origin)
    for catalog, options, cause in ((clustered, {"bias": 2}, "other bias"), (moved, {}, "other input")):
        with pytest.raises(lr.InputError, match=f"{cause}.*overwrite"):
            lr.reconstruct(catalog, store=store, **OPTIONS | options)
    with pytest.raises(lr.InputError, match="bias must be positive"):
        lr.reconstruct(clustered, store=store, overwrite=True, **OPTIONS | {"bias": -1})
    assert read_modification_times(store) == before
    (store / "notes.txt").write_text("mine")
    replaced = lr.reconstruct(clustered, store=store, overwrite=True, **OPTIONS | {"bias": 3})
    assert (replaced.bias, (store / "notes.txt").read_text()) == (3, "mine")
    assert abs(replaced.delta_rec.values - first).max() > 1


def test_unrelated_files_are_never_replaced(clustered, tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    zarr.create_group(tmp_path / "theirs.zarr", attributes={"a": 1})
    before = read_modification_times(tmp_path)
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "theirs.zarr"):
        with pytest.raises(lr.InputError, match="not a largerecon store"):
            lr.reconstruct(clustered, store=path, overwrite=True, **OPTIONS)
    assert read_modification_times(tmp_path) == before


def test_a_store_in_use_is_refused(clustered, store):
    code = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, store / "lock"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(lr.InputError, match="in use by another run"):
            lr.reconstruct(clustered, store=store, overwrite=True, **OPTIONS)
        holder.kill()
    with filelock.FileLock(store / "lock", timeout=0):  # the holder's death freed it
        assert lr.open_run(store).delta_rec.notnull().all()


def test_a_later_format_is_refused(store):
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["largerecon_format"] = 3
    (store / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(lr.InputError, match="format version 3"):
        lr.open_run(store)


def test_a_damaged_store_is_an_input_error_and_pickles_are_never_opened(store):
    (store / "x/c/0").write_bytes(b"broken")
    with pytest.raises(lr.InputError, match="damaged"):
        lr.open_run(store)
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["consolidated_metadata"]["metadata"]["x"] = {"zarr_format": 2, "compressor": {"id": "pickle"}}
    (store / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(lr.InputError, match="not a largerecon store"):
        lr.open_run(store)


def test_a_write_that_would_split_a_chunk_is_stopped(store):
    with pytest.raises(RuntimeError, match="split chunks"):
        get_array(xr.open_zarr(store).delta_g)[slice(0, 4), slice(0, 18), slice(0, 22)] = np.zeros((4, 18, 22))


def test_only_unchanged_variables_are_read_straight_from_the_store(store):
    run = xr.open_zarr(store)
    assert isinstance(get_array(run.delta_g), DiskArray)
    assert find_store(run, ["delta_g", "delta_rec"]) == store
    for changed in (
        run.assign(delta_g=2 * run.delta_g),
        run.roll(x=1),
        run.assign(delta_g=run.delta_rec),
        run.compute(),
    ):
        assert find_store(changed, ["delta_g", "delta_rec"]) is None


def test_a_job_too_large_for_the_disk_is_refused_at_once(clustered, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "get_free_disk", lambda _: 10**6)
    with pytest.raises(lr.InputError, match="of disk"):
        lr.reconstruct(clustered, nmesh=64, bias=2, store=tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())


def test_open_run_identifies_its_store_without_private_names_of_dask(store, monkeypatch):
    monkeypatch.setattr(lazy, "_find_unlabelled_sources", lambda values: {})
    run, names = lr.open_run(store), ["delta_g", "delta_rec"]
    for unchanged in (run, run.copy(deep=True), pickle.loads(pickle.dumps(run))):
        assert find_store(unchanged, names) == store
    for changed in (2 * run, run.isel(x=slice(None, None, -1)), run.persist(), xr.open_zarr(store)):
        assert find_store(changed, names) is None
    assert find_input_stores((run.delta_g + 1)[:4]) == [store]
    assert find_input_stores(run.delta_g.persist()) == []


def test_a_lazily_reversed_variable_is_not_read_straight_from_the_store(store):
    reversed_field = xr.open_zarr(store, chunks=None).delta_g[::-1].chunk()
    assert not isinstance(get_array(reversed_field), DiskArray)
    assert find_input_stores(reversed_field) == [store]
