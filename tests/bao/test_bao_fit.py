import numpy as np
import pytest
import xarray as xr
from gaussian_runs import make_run
from scipy.ndimage import gaussian_filter1d
from scipy.special import eval_legendre

import largerecon as lr
from largerecon.cosmology import compute_fiducial_power
from largerecon.stats.bao.result import format_fits, stack_fits

K = np.geomspace(1e-4, 5, 3000)
TABLE = np.column_stack([K, compute_fiducial_power(K, 0.5)])
SMOOTH = np.exp(gaussian_filter1d(np.log(TABLE[:, 1]), 0.25 / np.log(K[1] / K[0])))
OPTIONS = {"spectrum": TABLE, "f": 0.76}
DESILIKE = {  # alpha_iso, alpha_ap, their errors and χ²
    "boss_dr12_z1_xi": (0.9972, 1.0356, 0.0093, 0.0339, 36.3),
    "boss_dr12_z3_xi": (0.9821, 0.9640, 0.0090, 0.0283, 26.7),
    "eboss_dr16_lrg_pk": (0.9958, 0.9329, 0.0104, 0.0284, 44.0),
}


def make_measurement(stretch=(1, 1), wiggle_amplitude=1.0, volume=1e10, **options):
    """Of a catalogue whose distances are stretched along and across the line of sight."""
    edges, (mu, weights) = np.arange(0.02, 0.301, 0.005), np.polynomial.legendre.leggauss(20)
    k = (edges[:-1] + edges[1:])[:, None] / 2
    parallel, transverse = k * mu * stretch[0], k * np.sqrt(1 - mu**2) * stretch[1]
    true_k = np.hypot(parallel, transverse)
    wiggles = np.interp(true_k, K, TABLE[:, 1] - SMOOTH) * np.exp(-18 * parallel**2 - 4.5 * transverse**2)
    power = (2 + 0.76 * (parallel / true_k) ** 2) ** 2 * (np.interp(true_k, K, SMOOTH) + wiggle_amplitude * wiggles)
    poles = np.array([(2 * ell + 1) / 2 * power @ (weights * eval_legendre(ell, mu)) for ell in (0, 2)])
    variance = (poles[0] + 2000) ** 2 * 12 * np.pi**2 / (volume * np.diff(edges**3))
    keywords = {"power": poles, "edges": edges, "covariance": np.diag(np.concatenate([variance, 5 * variance]))}
    return lr.make_multipoles(**keywords | options)


def get_values(fit, *names):
    return fit.value.sel(parameter=list(names)).data


@pytest.mark.parametrize("name", DESILIKE)
def test_fits_equal_desilikes(shared, name):
    file = np.load(shared / "bao" / f"{name}.npz")
    values = {"xi": file["data"].reshape(2, -1)}
    if name.endswith("pk"):
        values = {"power": values["xi"], "window": file["window_poles"], "window_s": file["window_s"]}
    measurement = lr.make_multipoles(
        **values, edges=file["edges"], covariance=file["cov"], nmocks=1000, redshift=file["z"]
    )
    table, fiducial = np.c_[file["template_k"], file["template_pk"]], {"cosmology": 0.31, "rd": file["rd"]}
    fit = lr.fit_bao(measurement, spectrum=table, f=file["f"], convention="reciso", smoothing_radius=15, **fiducial)
    alphas, errors, chi2 = DESILIKE[name][:2], DESILIKE[name][2:4], DESILIKE[name][4]
    assert (abs(get_values(fit, "alpha_iso", "alpha_ap") - alphas) < 0.1 * np.array(errors)).all()
    np.testing.assert_allclose(fit.error[:2], errors, rtol=0.04)
    assert fit.chi2 == pytest.approx(chi2, abs=0.3)
    ratios = get_values(fit, "DM_over_rd", "DH_over_rd") / get_values(fit, "alpha_perp", "alpha_par")
    np.testing.assert_allclose(ratios, [file["DM_over_rd"], file["DH_over_rd"]], rtol=3e-4)


@pytest.mark.parametrize("stretch", [(1, 1), (1.04, 0.96), (0.96, 0.96), (1.12, 1.12)])
def test_alpha_is_the_inverse_of_the_stretch(stretch):
    fit = lr.fit_bao(make_measurement(stretch), **OPTIONS)
    np.testing.assert_allclose(get_values(fit, "alpha_par", "alpha_perp") * stretch, 1, atol=2e-3)
    assert fit.status == "measured"


def test_errors_follow_the_volume_and_the_number_of_mocks():
    errors = [
        lr.fit_bao(make_measurement(**options), **OPTIONS).error.sel(parameter="alpha_iso").item()
        for options in ({}, {"volume": 4e10}, {"nmocks": 200})
    ]
    assert errors[0] / errors[1] == pytest.approx(2, rel=0.03)
    assert errors[2] / errors[0] == pytest.approx((199 / 86 * (1 + 89 / 84.6) / (1 + 24 / 84.6)) ** 0.5, rel=0.02)


def test_the_monopole_alone_gives_alpha_iso():
    fit = lr.fit_bao(make_measurement((1.03, 1.03)), ells=0, **OPTIONS)
    assert "alpha_ap" not in fit.parameter
    assert get_values(fit, "alpha_iso") == pytest.approx(1 / 1.03, abs=2e-3)


@pytest.mark.parametrize(
    ("options", "status"), [({"stretch": (1.28, 1.28)}, "at a bound"), ({"wiggle_amplitude": 0}, "no peak")]
)
def test_a_failed_fit_says_so_and_is_not_printed(options, status):
    fit = lr.fit_bao(make_measurement(**options), **OPTIONS)
    text = format_fits(stack_fits({("all", "standard"): fit}))
    assert status in fit.status and status in text
    assert "+-" not in text


def test_a_field_carries_what_its_fit_needs():
    fit = lr.fit_bao(make_run(1, 128, 12.0, alpha=0.95).delta_rec, kmax=0.25)
    (value,), error = get_values(fit, "alpha_iso"), fit.error.sel(parameter="alpha_iso")
    assert abs(value - 0.95) < 2.5 * error < 0.02
    assert (fit.f, fit.redshift, fit.status) == (0.8, 0.5, "measured")


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"covariance": np.eye(5)}, {}, "covariance must be 112 × 112"),
        ({"covariance": np.eye(112) - 0.1}, {}, "covariance is not positive definite"),
        ({"covariance": np.ones((112, 112))}, {}, "covariance is not positive definite"),
        ({"covariance": np.triu(np.ones((112, 112)))}, {}, "covariance must be symmetric"),
        ({"covariance": None}, {}, "give covariance="),
        ({"nmocks": 100}, {}, "nmocks is 100"),
        ({"power": np.ones((56, 2))}, {}, "power must be 2 × 56"),
        ({"power": np.full((2, 56), np.nan)}, {}, "power has NaN"),
        ({"xi": np.ones((2, 56))}, {}, "one of power and xi"),
        ({}, {"kmin": 0.1, "kmax": 0.13}, "kmin to kmax has 12 values"),
        ({}, {"kmin": 0.4, "kmax": 0.5}, "kmin=0.4"),
        ({}, {"smin": 60}, "smin does not apply"),
        ({}, {"spectrum": TABLE[K < 0.2]}, "spectrum covers k"),
        ({}, {"spectrum": TABLE[::60]}, "give a finer table"),
        ({}, {"rd": 147}, "rd must be in Mpc/h"),
        ({}, {"rd": 100, "spectrum": None}, "rd is the sound horizon of spectrum"),
        ({}, {"k_max": 0.2}, "no option k_max"),
        ({}, {"convention": "reciso"}, "smoothing_radius"),
        ({}, {"f": None}, "give the growth rate"),
        ({}, {"ells": (0, 4)}, "ells must be"),
        ({}, {"priors": {"bias": (2, 1)}}, "a key of priors"),
    ],
)
def test_bad_input_is_refused_by_name(change, options, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.fit_bao(make_measurement(**change), **OPTIONS | options)


def test_saved_copies_and_a_template_file_give_the_same_fit(tmp_path):
    run = make_run(0, is_survey=True)
    measurement = lr.measure_multipoles(run.delta_rec)
    measurement.to_zarr(tmp_path / "a.zarr", consolidated=False)
    run.to_netcdf(tmp_path / "a.nc")
    np.savetxt(tmp_path / "a.csv", TABLE, delimiter=",", header="k,P", comments="")
    expected = lr.fit_bao(measurement, spectrum=TABLE).chi2
    for source in (xr.open_zarr(tmp_path / "a.zarr", consolidated=False), lr.open_run(tmp_path / "a.nc").delta_rec):
        assert lr.fit_bao(source, spectrum=tmp_path / "a.csv").chi2 == pytest.approx(expected, rel=1e-5)


def test_a_small_boxs_default_bins_can_be_fitted(halos):
    assert lr.fit_bao(lr.catalog_power(halos.to_redshift_space())).convention == "none"


def test_a_changed_or_partial_field_is_refused():
    field = make_run(0).delta_rec
    for bad, cause in (
        (2 * field, "no longer refers"),
        (field.isel(x=slice(8)), "whole mesh"),
        (field.rename("a"), "one of"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            lr.fit_bao(bad)
