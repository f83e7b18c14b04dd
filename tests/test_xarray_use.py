"""Statistics of fields that have passed through ordinary xarray operations."""

import numpy as np
import pytest
import xarray as xr

import largerecon as lr

BINS = {"dk": 0.05, "kmax": 0.4}


@pytest.fixture(scope="module")
def runs(halos):
    """Two runs with different shot noise."""
    return [lr.reconstruct(halos.select(density), nmesh=64, bias=2) for density in (4e-4, 1e-4)]


@pytest.fixture(scope="module")
def stack(runs):
    return xr.concat([run.delta_rec for run in runs], xr.DataArray([7, 9], dims="mock", name="mock"))


@pytest.mark.parametrize("name", ["delta_g", "delta_rec"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_recorded_shot_noise_is_used_only_while_the_values_are_unchanged(halos, tmp_path, name, stored):
    field = lr.reconstruct(halos, nmesh=32, bias=2, store=tmp_path / "a.zarr" if stored else None)[name]
    expected = lr.power_spectrum(field, shot_noise=field.shot_noise).power
    field.to_netcdf(tmp_path / "copy.nc")
    for same in (field, field.compute(), field.roll(x=3), xr.load_dataarray(tmp_path / "copy.nc")):
        np.testing.assert_allclose(lr.power_spectrum(same, shot_noise=True).power, expected, rtol=1e-3, atol=0.1)
    in_place = field.compute().copy()
    in_place *= 1.01
    for changed in (3 * field, in_place, field.where(field.x < 200, 0), field.isel(x=slice(16))):
        with pytest.raises(lr.InputError, match=r"shot noise.*shot_noise=NUMBER"):
            lr.power_spectrum(changed.assign_attrs(field.attrs), shot_noise=True)
    with pytest.raises(lr.InputError, match="values have changed"):
        lr.correlation_function((3 * field).assign_attrs(field.attrs))
    relabelled = (3 * field).assign_attrs(field.attrs, shot_noise=9 * field.shot_noise)
    np.testing.assert_allclose(lr.power_spectrum(relabelled, shot_noise=True).power, 9 * expected, rtol=1e-3, atol=1)


def test_concatenated_fields_never_take_the_first_ones_shot_noise(runs, stack):
    for field in (stack, stack.sel(mock=9), stack.mean("mock", keep_attrs=True)):
        with pytest.raises(lr.InputError, match="values have changed"):
            lr.power_spectrum(field, shot_noise=True)
    shot_noise = xr.DataArray([run.delta_rec.shot_noise for run in runs], {"mock": [7, 9]})
    spectra = lr.power_spectrum(stack, shot_noise=shot_noise, ells=(0, 2))
    functions = lr.correlation_function(stack, shot_noise=shot_noise)
    for label, run in zip((7, 9), runs, strict=True):
        np.testing.assert_allclose(
            spectra.power.sel(mock=label), lr.power_spectrum(run.delta_rec, shot_noise=True, ells=(0, 2)).power
        )
        np.testing.assert_allclose(functions.xi.sel(mock=label), lr.correlation_function(run.delta_rec).xi)


def test_scores_with_a_mock_dimension_pool_and_forecast(runs, stack, truth):
    scores = [lr.compare(run.delta_rec, truth, mu=2, **BINS) for run in runs]
    for stacked in (lr.compare(stack, truth, mu=2, **BINS), xr.concat(scores, "mock")):
        xr.testing.assert_allclose(lr.pool(stacked), lr.pool(scores))
        np.testing.assert_allclose(lr.bao_error(stacked), [lr.bao_error(score) for score in scores])
        with pytest.raises(lr.InputError, match="pool"):
            lr.deconvolve(runs[0].delta_rec, stacked)
    with pytest.raises(lr.InputError, match="differ in their dimension mock"):
        lr.compare(stack, stack.assign_coords(mock=[1, 2]))


@pytest.mark.parametrize("bins", [{}, {"mu": 3}, {"ells": (0, 2)}])
def test_spectra_pool_to_their_mean(runs, bins):
    first, second = (lr.power_spectrum(run.delta_rec, **BINS, **bins) for run in runs)
    pooled = lr.pool([first, second])
    xr.testing.assert_allclose(pooled.power, (first.power + second.power) / 2)
    xr.testing.assert_equal(pooled.modes, 2 * first.modes)


def test_results_that_cannot_be_pooled_are_refused(runs, truth):
    spectrum, score = lr.power_spectrum(runs[0].delta_rec, **BINS), lr.compare(runs[0].delta_rec, truth, **BINS)
    for results in ([], [runs[0]], [spectrum, score], [spectrum, lr.power_spectrum(runs[0].delta_rec)]):
        with pytest.raises(lr.InputError, match="pool"):
            lr.pool(results)


def test_a_correlation_function_takes_edges_of_separation(runs):
    fine = lr.correlation_function(runs[0].delta_rec, ds=10, smax=60).xi
    coarse = lr.correlation_function(runs[0].delta_rec, edges=[10, 20, 60]).xi
    np.testing.assert_allclose(coarse.s, [15, 40])
    volumes = np.diff(np.arange(20, 61, 10) ** 3)
    np.testing.assert_allclose(coarse, [fine[1], np.average(fine[2:], weights=volumes)], rtol=1e-3)
    for edges in ([20, 10], [0, 200], [5]):
        with pytest.raises(lr.InputError, match="edges"):
            lr.correlation_function(runs[0].delta_rec, edges=edges)
