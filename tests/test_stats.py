import re

import numpy as np
import pytest
import reference
import xarray as xr

import largerecon as lr
from largerecon.cosmology import compute_fiducial_power
from largerecon.engine.store import DiskArray

BINS = {"dk": 0.05, "kmax": 0.5}


def draw_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("n", [16, 32])
def test_a_wave_has_the_same_power_on_any_mesh(n):
    wave = 0.4 * np.cos(2 * np.pi * reference.compute_node_positions((n,) * 3, np.ones(3), 0) @ [3, 0, 4])
    pk = lr.power_spectrum(wave, boxsize=200, mu=4, kmax=0.2)
    total = (pk.power * pk.modes).fillna(0)
    assert total.sum() == pytest.approx(0.4**2 / 2 * 200**3, rel=1e-4)
    assert total.sel(k=5 * 2 * np.pi / 200, mu=0.8, method="nearest") == pytest.approx(float(total.sum()), rel=1e-4)


@pytest.mark.parametrize("shape", [(12, 10, 14), (9, 15, 11)])
def test_bins_match_a_sum_over_the_full_complex_grid(shape):
    box, (a, b) = np.array([100.0, 130, 90]), draw_noise((2, *shape))
    k = np.stack(reference.compute_wavenumbers(shape, box), -1)
    length = np.linalg.norm(k, axis=-1)
    mu = abs(k[..., 0]) / np.maximum(length, 1e-9)
    cross = (np.fft.fftn(a) * np.fft.fftn(b).conj()).real * box.prod() / a.size**2
    edges = [np.array([0.01, 0.11, 0.23, 0.4, 0.9]), np.linspace(0, 1, 4)]
    counts, sums = (np.histogram2d(length.ravel(), mu.ravel(), edges, weights=w)[0] for w in (None, cross.ravel()))
    pk = lr.power_spectrum(a, b, boxsize=box, edges=edges[0], mu=3, los="x")
    np.testing.assert_array_equal(pk.modes, counts)
    np.testing.assert_allclose((pk.power * pk.modes).fillna(0), sums, atol=0.1)
    poles = lr.power_spectrum(a, b, boxsize=box, edges=edges[0], ells=(0, 2, 4), los="x")
    for ell, legendre in ((0, 1), (2, 1.5 * mu**2 - 0.5), (4, (35 * mu**4 - 30 * mu**2 + 3) / 8)):
        expected = (2 * ell + 1) * np.histogram(length, edges[0], weights=cross * legendre)[0]
        np.testing.assert_allclose(poles.power.sel(ell=ell) * poles.modes, expected, atol=0.5)


def test_empty_bins_are_marked_without_warnings(recwarn):
    score = lr.compare(draw_noise((8, 8, 8)), draw_noise((8, 8, 8), 1), boxsize=100, dk=0.01, mu=10)
    assert (score.modes == 0).any()
    np.testing.assert_array_equal(score.r.isnull(), score.modes == 0)
    assert not recwarn.list


def test_r_and_transfer_of_a_scaled_noisy_copy():
    signal = draw_noise((48, 48, 48))
    score = lr.compare(3 * signal + 4 * draw_noise(signal.shape, 1), signal, boxsize=100, edges=[0.3, 1.0, 1.5])
    np.testing.assert_allclose(score.r, 0.6, atol=0.01)
    np.testing.assert_allclose(score.transfer, 5, rtol=0.02)


@pytest.mark.parametrize("field", ["delta_g", "delta_rec"])
def test_poisson_points_have_no_power_once_shot_noise_and_window_are_handled(field):
    rng = np.random.default_rng(0)
    catalog = lr.Catalog(rng.random((50_000, 3)) * 200, 200, rng.uniform(0, 2, 50_000))
    delta = lr.reconstruct(catalog, nmesh=48, bias=2, randoms=2, smoothing_radius=100)[field]
    edges = [0.2, 0.5, 0.75]
    raw, clean = (lr.power_spectrum(delta, edges=edges, compensate=on, shot_noise=on).power for on in (False, True))
    assert raw[-1] < 0.4 * delta.shot_noise
    np.testing.assert_allclose(clean / delta.shot_noise, 0, atol=0.03)


def test_compensation_undoes_the_cic_window():
    position = reference.compute_node_positions((256, 4, 4), np.full(3, 100.0), 0).reshape(-1, 3)
    delta = lr.paint(
        lr.Catalog(position, 100, 1 + 0.5 * np.cos(position[:, 0] * 0.1 * np.pi)), nmesh=(16, 4, 4)
    ).delta_g
    pk = lr.power_spectrum(delta, edges=[0.01, 1], compensate=True)
    assert (pk.power * pk.modes).item() == pytest.approx(0.5**2 / 2 * 100**3, rel=0.01)


def test_only_painted_fields_are_compensated_and_the_correlation_function_does_so_by_default():
    k = 2 * np.pi * 4 / 16
    painted = xr.DataArray(np.cos(k * np.indices((16, 16, 16))[0]), dict.fromkeys("xyz", np.arange(16.0)))
    linear, window = painted.assign_attrs(window="none"), np.sinc(4 / 16) ** 2
    raw = lr.power_spectrum(painted, edges=[1, 2]).power.item()
    for fields, window_count in (([painted], 2), ([painted, linear], 1), ([linear, painted], 1), ([linear], 0)):
        compensated = lr.power_spectrum(*fields, edges=[1, 2], compensate=True)
        assert compensated.power.item() == pytest.approx(raw / window**window_count, rel=1e-4)
        assert compensated.cic_windows_divided == window_count
    np.testing.assert_allclose(
        lr.correlation_function(painted).xi, lr.correlation_function(linear).xi / window**2, 1e-4
    )


def test_mu_is_measured_from_the_fields_own_line_of_sight():
    wave = np.cos(np.pi / 2 * np.indices((8, 8, 8))[0])
    field = xr.DataArray(wave, dict.fromkeys("xyz", np.arange(8.0)), attrs={"los": "x"})
    for options, legendre in (({}, 1), ({"los": "z"}, -0.5)):
        monopole, quadrupole = lr.power_spectrum(field, edges=[1, 2], ells=(0, 2), **options).power.values[0]
        assert quadrupole == pytest.approx(5 * legendre * monopole, rel=1e-4)


def test_pooling_weights_each_spectrum_by_its_modes():
    small, large = (lr.power_spectrum(draw_noise((n, n, n)) * n, boxsize=n, edges=[1, 2]) for n in (8, 16))
    expected = np.average([small.power, large.power], 0, weights=[small.modes, large.modes])
    np.testing.assert_allclose(lr.pool([small, large]).power, expected)


def test_the_correlation_function_matches_a_direct_transform():
    shape, box = (64, 64, 64), np.full(3, 256.0)
    k = reference.compute_wavenumbers(shape, box)
    field = np.fft.ifftn(np.exp(-30 * (k[0] ** 2 + k[1] ** 2) - 70 * k[2] ** 2)).real
    direct = np.fft.ifftn(abs(np.fft.fftn(field)) ** 2).real / field.size
    # The field is a Gaussian, so its ξ is one too, of twice the variance.
    s, mu = np.arange(0.025, 40, 0.05)[:, None], np.linspace(0, 1, 400)
    xi = direct.max() * np.exp(-(s**2) * ((1 - mu**2) / 240 + mu**2 / 560))
    measured = lr.correlation_function(field, boxsize=256, ells=(0, 2), ds=4, smax=40, compensate=False).xi
    for ell, legendre in ((0, 1), (2, 7.5 * mu**2 - 2.5)):
        shells = (np.trapezoid(xi * legendre, mu) * s[:, 0] ** 2).reshape(10, -1).sum(1) / (s**2).reshape(10, -1).sum(1)
        np.testing.assert_allclose(measured.sel(ell=ell), shells, atol=2e-3 * direct.max())


@pytest.mark.parametrize(("mode_number", "taper"), [(7, 1), (12, 0.5), (14, np.cos(3 * np.pi / 8) ** 2)])
def test_the_correlation_function_tapers_modes_past_half_the_nyquist_frequency(mode_number, taper):
    k = 2 * np.pi * mode_number / 32
    wave = np.cos(k * np.indices((32, 32, 32))[0])
    measured = lr.correlation_function(wave, boxsize=32, edges=[0, 1, 16], compensate=False).xi.values[0]
    shell_average = 3 * (np.sin(k) - k * np.cos(k)) / k**3
    assert measured == pytest.approx(taper * shell_average / 2, rel=0.01)


def test_fisher_error_of_a_perfect_field_and_its_scalings(truth):
    perfect = lr.compare(truth, truth, **BINS)
    error = lr.bao_error(perfect, volume=1e9)
    assert error == pytest.approx(0.00480, abs=1e-5)
    assert lr.bao_error(perfect, volume=4e9) == pytest.approx(error / 2)
    assert lr.bao_error(perfect.assign(r=perfect.r / 2)) == pytest.approx(4 * error)
    assert lr.bao_error(perfect, damping=5.6) > 1.5 * error
    assert lr.bao_error(perfect, kmax=0.2) > 1.2 * error
    assert lr.bao_error(perfect.assign(r=-perfect.r)) == np.inf
    by_mu = perfect.r * xr.DataArray([1, 0.5], dims="mu")
    assert lr.bao_error(perfect.assign(r=by_mu)) == pytest.approx(error / np.mean([1, 0.5**4]) ** 0.5)


@pytest.mark.parametrize("f", [0.0, 0.76])
def test_the_bias_fit_recovers_a_linear_bias(f):
    """Weights on a fine lattice, of which the painted field is known exactly."""
    shape, box = (48, 48, 48), np.full(3, 600.0)
    k = reference.compute_wavenumbers(shape, box)
    k2 = np.maximum(sum(part**2 for part in k), 1e-12)
    modes = (
        np.exp(1j * np.angle(np.fft.fftn(draw_noise(shape))))
        * np.sqrt(compute_fiducial_power(k2**0.5, 0.5) / box.prod())
        * 48**3
    )
    window = np.prod([np.sinc(part * 12.5 / 2 / np.pi) ** 2 for part in k], 0)
    tracers = np.fft.ifftn(modes * (2.2 + f * k[2] ** 2 / k2) * window).real
    run = lr.paint(lr.Catalog([[1.0, 2, 3]], box, redshift=0.5), nmesh=48, f=f)
    run["delta_g"] = run.delta_g.copy(data=tracers).assign_attrs(shot_noise=0.0)
    assert lr.fit_bias(run, np.fft.ifftn(modes).real) == pytest.approx(2.2, rel=0.01)
    assert lr.fit_bias(run) == pytest.approx(2.2, rel=0.02)


@pytest.mark.parametrize("stored", [False, True])
def test_deconvolving_restores_the_power_and_keeps_r(run, truth, tmp_path, stored):
    score = lr.compare(run.delta_rec, truth, mu=2, **BINS)
    field = lr.deconvolve(run.delta_rec, score, store=tmp_path / "a.zarr" if stored else None)
    after = lr.compare(field, truth, mu=2, **BINS)
    assert score.transfer.max() > 1.3
    np.testing.assert_allclose(after.transfer, 1, atol=0.04)
    np.testing.assert_allclose(after.r, score.r, atol=0.005)
    assert lr.power_spectrum(field, edges=[0.53, 0.8]).power.item() < 1e-6  # past the score's last bin


def test_spectra_that_do_not_fit_in_memory_go_through_scratch_space(clustered, tmp_path, monkeypatch):
    run = lr.reconstruct(clustered, nmesh=(80, 66, 74), bias=2, store=tmp_path / "a.zarr", chunks=(4, 48, 48))
    fields, options = (run.delta_rec, run.delta_g), {"mu": 3, "engine": lr.Threads(1)}
    written_paths, write = [], DiskArray.__setitem__

    def record_write(array, *arguments):
        written_paths.append(array.path)
        write(array, *arguments)

    monkeypatch.setattr(DiskArray, "__setitem__", record_write)
    expected = lr.compare(*fields, **options)
    assert not written_paths
    with pytest.raises(lr.InputError, match="of memory") as refusal:
        lr.compare(*fields, memory="100MB", **options)
    min_memory = re.search(r"needs (\S+ MB)", str(refusal.value))[1]
    (tmp_path / "other").mkdir()
    for scratch in (None, tmp_path / "other"):
        written_paths.clear()
        xr.testing.assert_allclose(lr.compare(*fields, memory=min_memory, scratch=scratch, **options), expected)
        assert {path.parents[1] for path in written_paths} == {scratch or tmp_path}
    assert not list(tmp_path.rglob("largerecon-scratch-*"))


def test_stored_lazy_and_plain_fields_have_the_same_spectra(clustered, tmp_path):
    run = lr.reconstruct(clustered, nmesh=(20, 17, 19), bias=2, store=tmp_path / "a.zarr", chunks=16)
    expected = lr.compare(run.delta_rec.compute(), run.delta_g.values, mu=3)
    xr.testing.assert_allclose(lr.compare((run.delta_rec * 1).transpose("z", "x", "y"), run.delta_g, mu=3), expected)


def test_results_save_to_netcdf_and_zarr(run, truth, tmp_path):
    results = lr.compare(run.delta_rec, truth, mu=2), lr.correlation_function(run.delta_rec, ells=(0, 2))
    for index, result in enumerate(results):
        result.to_netcdf(tmp_path / f"{index}.nc")
        result.to_zarr(tmp_path / f"{index}.zarr", consolidated=False)
        xr.testing.assert_equal(xr.load_dataset(tmp_path / f"{index}.nc"), result)
        xr.testing.assert_equal(xr.open_zarr(tmp_path / f"{index}.zarr", consolidated=False), result)


def test_mismatched_or_broken_fields_are_refused(run, truth):
    for other, cause in (
        (truth.values[::2, ::2, ::2], "different meshes"),
        (truth.assign_coords(x=truth.x * 2), "boxsize"),
        (truth.assign_coords(x=truth.x + 2), "origin"),
        (truth.where(truth < 3), "NaN"),
        (run, "one field"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            lr.compare(run.delta_rec, other)
