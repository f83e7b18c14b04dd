"""Files that a release wrote must open in every later one. Never regenerate tests/data/format1.zip."""

import json
import shutil
from pathlib import Path

import jobs
import pytest
import xarray as xr

import largerecon as lr


@pytest.fixture(autouse=True)
def unpack_format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "data" / "format1.zip", tmp_path)


def reconstruct_again(directory, **options):
    halos = lr.read_catalog(directory / "simulation.zarr").to_redshift_space()
    return lr.reconstruct(halos, store=directory / "run.zarr", **{"bias": 2, "f": 0.7, "chunks": 6} | options)


def test_format_1_opens_and_equals_a_new_run(tmp_path):
    stored, halos = lr.open_run(tmp_path / "run.zarr"), lr.read_catalog(tmp_path / "simulation.zarr")
    recomputed = lr.correct(lr.reconstruct(halos.to_redshift_space(), bias=2, f=0.7), tmp_path / "model.safetensors")
    xr.testing.assert_allclose(stored, recomputed, atol=1e-4)
    assert recomputed.attrs.items() <= stored.attrs.items()
    assert lr.compare(stored.delta_rec, lr.read_linear(tmp_path / "simulation.zarr"), edges=[0.1, 0.4]).r > 0.4


def test_the_same_calls_only_open_a_finished_store(tmp_path):
    before = jobs.read_tree(tmp_path)
    assert lr.correct(reconstruct_again(tmp_path), tmp_path / "model.safetensors").largerecon_format == 1
    assert jobs.read_tree(tmp_path) == before


def test_format_1_is_corrected_and_replaced_on_disk(tmp_path):
    old, options = lr.open_run(tmp_path / "run.zarr"), {"allow_mismatch": True, "overwrite": True}
    corrected = lr.correct(old, **options)
    xr.testing.assert_allclose(corrected, lr.correct(old.drop_vars("delta_lin").compute(), **options), atol=1e-4)
    assert xr.open_zarr(tmp_path / "run.zarr").model == "halos-general"
    assert reconstruct_again(tmp_path, bias=3, overwrite=True).largerecon_format == 2
    with pytest.raises(lr.InputError, match="replaced since"):
        old.delta_rec.compute()


def test_an_unfinished_store_starts_again(tmp_path):
    store, expected = tmp_path / "run.zarr", lr.open_run(tmp_path / "run.zarr").drop_vars("delta_lin").load()
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["complete"] = False
    (store / "zarr.json").write_text(json.dumps(metadata))
    (store / "work").mkdir()
    (store / "work" / f"{expected.fingerprint}.2.job").touch()
    (store / "delta_rec").rename(store / "work/delta_rec")
    reconstruct_again(tmp_path)
    jobs.assert_same_fields(store, expected)
