"""Damaged bytes give an error or a recomputation, and never a wrong field."""

import shutil
from functools import partial
from pathlib import Path

import jobs
import numpy as np
import pytest
import xarray as xr
from jobs import interrupt_at, zero_bytes

import largerecon as lr
from largerecon.catalog import stored
from largerecon.engine.store import publishing
from largerecon.engine.store.meshes import DiskArray
from largerecon.jobs.workflow import reconstruct_and_correct
from largerecon.networks.modelfile import read_tensors, write_tensors
from largerecon.networks.weights import SHIPPED
from largerecon.training.loop import resume_training

OPTIONS = {"nmesh": 12, "bias": 2, "chunks": (8, 12, 12), "engine": lr.Threads(1)}


def test_a_zeroed_chunk_is_an_error_until_it_is_overwritten(clustered, tmp_path):
    expected = lr.reconstruct(clustered, store=tmp_path, **OPTIONS).load()
    zero_bytes(tmp_path / "delta_rec/c/0/0/0", start=4000)
    field = lr.open_run(tmp_path).delta_rec
    for read in (field.compute, field[0].compute, lambda: lr.power_spectrum(field)):
        with pytest.raises(lr.InputError, match=r"0/0/0 .* checksum.*--overwrite"):
            read()
    with pytest.raises(ValueError, match="checksum"):
        xr.open_zarr(tmp_path).load()
    xr.testing.assert_identical(lr.reconstruct(clustered, store=tmp_path, overwrite=True, **OPTIONS), expected)


@pytest.mark.parametrize(
    ("damage", "interruption"),
    [
        (zero_bytes, (DiskArray, "__setitem__", 3)),
        (Path.unlink, (DiskArray, "__setitem__", 3)),
        (zero_bytes, (publishing, "publish")),
    ],
)
def test_a_resumed_job_trusts_no_damaged_file(clustered, tmp_path, damage, interruption):
    expected, store = lr.reconstruct(clustered, **OPTIONS), tmp_path / "a.zarr"
    with interrupt_at(*interruption):
        lr.reconstruct(clustered, store=store, **OPTIONS)
    relative_paths = sorted(file.relative_to(store) for file in store.glob("work/**/*") if file.is_file())
    samples = {path.parts[2]: path for path in relative_paths}  # one file of each mesh, table and checkpoint directory
    assert len(samples) >= 4
    for index, file in enumerate(samples.values()):
        damage((copy := shutil.copytree(store, tmp_path / str(index))) / file)
        lr.reconstruct(clustered, store=copy, **OPTIONS)
        jobs.assert_same_fields(copy, expected)


@pytest.mark.parametrize("damage", [zero_bytes, Path.unlink])
@pytest.mark.parametrize("chunk", ["displacement/c/2/1/0/0", "delta_lin/c/1/0/0"])
def test_a_rerun_on_a_damaged_finished_store_is_an_error(clustered, tmp_path, damage, chunk):
    rerun = partial(reconstruct_and_correct, clustered, tmp_path, allow_mismatch=True, **OPTIONS)
    expected = rerun().load()
    damage(tmp_path / chunk)
    correct = partial(lr.correct, tmp_path, allow_mismatch=True)
    reconstruct = partial(lr.reconstruct, clustered, store=tmp_path, allow_mismatch=True, **OPTIONS)
    for call in (rerun, correct if "delta_lin" in chunk else reconstruct):
        with pytest.raises(lr.InputError, match=f"{chunk} is .*--overwrite"):
            call()
    xr.testing.assert_identical(rerun(overwrite=True), expected)


def test_a_store_whose_every_file_is_zeroed_is_not_stuck(clustered, tmp_path):
    def zero_all_files():
        for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            zero_bytes(file)

    with interrupt_at(publishing, "publish"):
        lr.reconstruct(clustered, store=tmp_path, **OPTIONS)
    zero_all_files()
    expected = lr.reconstruct(clustered, store=tmp_path, **OPTIONS).load()
    zero_all_files()
    with pytest.raises(lr.InputError, match=r"damaged.*--overwrite"):
        lr.reconstruct(clustered, store=tmp_path, **OPTIONS)
    lr.reconstruct(clustered, store=tmp_path, overwrite=True, **OPTIONS)
    jobs.assert_same_fields(tmp_path, expected)


def test_an_overwrite_repairs_a_run_whose_correction_was_interrupted(clustered, tmp_path):
    options = OPTIONS | {"overwrite": True, "allow_mismatch": True}
    with interrupt_at(publishing, "publish", 1):
        reconstruct_and_correct(clustered, tmp_path, **options)
    zero_bytes(tmp_path / "displacement/c/0/0/0/0")
    assert reconstruct_and_correct(clustered, tmp_path, **options).load().displacement.notnull().all()


@pytest.mark.parametrize("stream", [False, True])
def test_a_catalogs_damaged_column_is_an_error(clustered, tmp_path, monkeypatch, stream):
    monkeypatch.setattr(stored, "STREAM_THRESHOLD_BYTES", 0 if stream else 10**9)
    catalog = lr.Catalog(clustered.position, extra={"host": np.zeros(len(clustered), int)})
    stored.write_stored_catalog(tmp_path, catalog, kind="galaxies", attrs={}, digest="a")
    assert not np.any(lr.read_catalog(tmp_path).extra["host"])
    (tmp_path / "host/c/0").unlink()
    with pytest.raises(lr.InputError, match="host/c/0 is missing"):
        np.asarray(lr.read_catalog(tmp_path).extra["host"])
    zero_bytes(tmp_path / "position/c/0/0", start=100_000)
    with pytest.raises(lr.InputError, match="checksum"):
        np.asarray(lr.read_catalog(tmp_path).position)


def test_zeroed_weights_are_refused_in_a_model_and_restart_a_training_run(tmp_path):
    tensors, header = read_tensors(SHIPPED / "halos.safetensors")
    write_tensors(path := tmp_path / "a.safetensors", tensors, header | {"notes": {"fingerprint": "a"}})
    zero_bytes(path, start=path.stat().st_size - 4096)
    with pytest.raises(lr.InputError, match="checksum"):
        lr.load_model(path)
    assert resume_training(None, path, "a", overwrite=False).history == []
