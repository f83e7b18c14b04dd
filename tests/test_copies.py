"""Runs that xarray has saved again, and arrays that other programs have written."""

import jobs
import numpy as np
import pytest
import xarray as xr

import largerecon as lr

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
OPTIONS = {"nmesh": (30, 26, 28), "bias": 2, "f": 0.7, "chunks": 16}


@pytest.fixture(scope="module", params=["memory", "store", "corrected"])
def source(request, clustered, tmp_path_factory):
    store = None if request.param == "memory" else tmp_path_factory.mktemp("source") / "run.zarr"
    run = lr.reconstruct(clustered, store=store, **OPTIONS)
    return lr.correct(run, "galaxies", allow_mismatch=True) if request.param == "corrected" else run


@pytest.fixture(scope="module")
def expected(clustered):
    return lr.correct(lr.reconstruct(clustered, **OPTIONS), allow_mismatch=True)


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
def test_a_copy_is_corrected_measured_and_shifted(source, expected, clustered, tmp_path, suffix):
    assert not any(isinstance(value, bool) for value in source.attrs.values())  # which NetCDF 4 refuses
    path = tmp_path / f"copy.{suffix}"
    source.to_zarr(path) if suffix == "zarr" else source.to_netcdf(path)
    before, copy = jobs.read_tree(tmp_path), xr.open_zarr(path) if suffix == "zarr" else xr.open_dataset(path)
    xr.testing.assert_allclose(lr.correct(copy, allow_mismatch=True).delta_lin, expected.delta_lin, atol=1e-4)
    xr.testing.assert_allclose(lr.power_spectrum(copy.delta_rec), lr.power_spectrum(expected.delta_rec), rtol=1e-3)
    np.testing.assert_allclose(*(lr.shifts(run, clustered.position) for run in (copy, expected)), atol=1e-4)
    assert jobs.read_tree(tmp_path) == before

    corrected = lr.correct(path, allow_mismatch=True, overwrite=True)
    xr.testing.assert_allclose(corrected, expected, atol=1e-4)
    if suffix == "zarr":
        xr.testing.assert_allclose(xr.open_zarr(path), expected, atol=1e-4)
    if store := source.encoding.get("source"):
        xr.testing.assert_identical(lr.open_run(store), source)


def test_a_copy_that_lacks_its_correction_gains_one(source, tmp_path, command):
    source[["displacement", "delta_rec"]].to_zarr(tmp_path / "a.zarr", consolidated=False)
    assert command("correct", tmp_path / "a.zarr", "--model", "galaxies", "--allow-mismatch")[0] == 0
    assert "delta_lin" in command("power", tmp_path / "a.zarr")[1]


@pytest.mark.parametrize("fill_value", [0.0, 1.5])
def test_another_programs_omitted_chunk_is_its_fill_value(tmp_path, fill_value):
    values = np.random.default_rng(0).normal(size=(16,) * 3).astype("f4")
    values[:8, :8, :8] = fill_value
    field = xr.DataArray(values, dict.fromkeys("xyz", np.arange(16.0)), name="a")
    encoding = {"chunks": (8,) * 3, "compressors": None, "fill_value": fill_value, "_FillValue": None}
    field.to_zarr(tmp_path, encoding={"a": encoding})
    assert not (tmp_path / "a/c/0/0/0").exists()
    xr.testing.assert_allclose(lr.power_spectrum(xr.open_zarr(tmp_path).a), lr.power_spectrum(field))
