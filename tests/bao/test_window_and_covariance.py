import numpy as np
import pytest
import xarray as xr
from gaussian_runs import compute_power, make_run
from scipy.special import eval_legendre, spherical_jn

import largerecon as lr
from largerecon.stats.bessel import compute_bessel
from largerecon.stats.multipoles.covariance import compute_precision_factor
from largerecon.stats.multipoles.measurement import get_covariance, get_vector
from largerecon.stats.multipoles.window import CoarseSelection

EDGES = np.arange(0.04, 0.17, 0.02)
MOCK_COUNT = 80


def predict(measurement):
    """The expected vector."""
    measurement = lr.add_window_matrix(measurement)
    mu, weights = np.polynomial.legendre.leggauss(10)
    power = compute_power(measurement.k_theory.data[:, None], mu) - measurement.shot_noise
    theory = [(2 * ell + 1) / 2 * power @ (weights * eval_legendre(ell, mu)) for ell in (0, 2, 4)]
    return np.tensordot(measurement.window_matrix.data, theory).ravel()


@pytest.fixture(scope="module", params=[False, True], ids=["box", "survey"])
def mocks(request):
    """The first has the window, which is the same for all."""
    runs = [make_run(seed, is_survey=request.param) for seed in range(MOCK_COUNT)]
    first = lr.measure_multipoles(runs[0].delta_rec, edges=EDGES, ells=(0, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CoarseSelection, "describe", lambda self, measurement, *_: measurement)
        return [first, *(lr.measure_multipoles(run.delta_rec, edges=EDGES, ells=(0, 2)) for run in runs[1:])]


def test_the_mean_of_mocks_is_the_theory_under_the_window_matrix(mocks):
    vectors = np.array([get_vector(mock) for mock in mocks])
    pulls = (vectors.mean(0) - predict(mocks[0])) / vectors.std(0) * np.sqrt(MOCK_COUNT)
    assert np.mean(pulls**2) < 2


def test_the_gaussian_covariance_is_that_of_the_mocks(mocks):
    covariance = get_covariance(lr.add_covariance(mocks[0]))
    sample = lr.add_covariance(mocks[0], xr.concat([mock[["power"]] for mock in mocks], "mock", combine_attrs="drop"))
    assert sample.nmocks == MOCK_COUNT
    assert np.trace(np.linalg.solve(covariance, get_covariance(sample))) == pytest.approx(len(covariance), rel=0.2)


def test_a_surveys_xi_agrees_with_its_window_matrix_and_covariance():
    measurement = lr.measure_multipoles(
        make_run(0, 48, is_survey=True).delta_rec, "xi", edges=np.arange(30, 160, 18), ells=(0, 2)
    )
    expected = predict(measurement)
    residuals = get_vector(measurement) - expected
    assert 5 < residuals @ np.linalg.solve(get_covariance(measurement), residuals) < 30
    box = lr.measure_multipoles(make_run(0, 48).delta_rec, "xi", edges=np.arange(30, 160, 18), ells=(0, 2))
    np.testing.assert_allclose(expected[:7], predict(box)[:7], atol=0.02 * expected[0])  # the window is divided out


def test_caps_combine_by_their_norm():
    parts = [lr.measure_multipoles(make_run(n, n, is_survey=True).delta_rec, edges=EDGES) for n in (24, 32)]
    combined, weights = lr.combine_multipoles(parts), np.array([part.norm for part in parts])
    weights /= weights.sum()
    assert weights[1] / weights[0] == pytest.approx((32 / 24) ** 3, rel=0.02)
    np.testing.assert_allclose(get_vector(combined), weights @ [get_vector(part) for part in parts])
    np.testing.assert_allclose(predict(combined), weights @ [predict(part) for part in parts])
    covariances = [get_covariance(lr.add_covariance(part)) for part in parts]
    np.testing.assert_allclose(get_covariance(combined), np.tensordot(weights**2, covariances, 1))
    with pytest.raises(lr.InputError, match="same ells and edges"):
        lr.combine_multipoles([parts[0], parts[1].isel(k=slice(4))])


def test_inputs_that_do_not_belong_together_are_refused():
    box, survey = (
        lr.measure_multipoles(make_run(0, is_survey=value).delta_rec, edges=EDGES) for value in (False, True)
    )
    for action, cause in (
        (lambda: lr.combine_multipoles([box, survey]), "all be of surveys"),
        (lambda: lr.combine_multipoles([box, box]), "same one twice"),
        (lambda: lr.add_window_matrix(survey.drop_vars("window")), "has no window"),
        (lambda: lr.add_window_matrix(survey, np.geomspace(1e-3, 1, 200)), "steps of at most"),
        (lambda: lr.add_covariance(box, [box.assign_attrs(field="delta_lin")] * 2), "field delta_lin"),
        (lambda: lr.add_covariance(box, [box, box.where(box.k > 0.1)]), "NaN or infinite values at index 1"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            action()


def test_redshift_bins_divide_a_survey():
    field = make_run(0, is_survey=True, distance=1315).delta_rec
    whole, near, far = (
        lr.measure_multipoles(field, zrange=z, cosmology="desi") for z in (None, (0.3, 0.5), (0.5, 0.7))
    )
    assert near.norm + far.norm == pytest.approx(whole.norm, rel=1e-5)
    assert 0.46 < near.redshift < 0.48 < whole.redshift < 0.52 < far.redshift < 0.54
    with pytest.raises(lr.InputError, match="no part of the footprint"):
        lr.measure_multipoles(field, zrange=(1, 2), cosmology="desi")


def test_the_window_matrix_equals_pypowers(shared):
    file = np.load(shared / "bao" / "eboss_dr16_lrg_pk.npz")
    options = {"edges": file["edges"], "window": file["window_poles"], "window_s": file["window_s"]}
    matrix = lr.add_window_matrix(
        lr.make_multipoles(power=file["check_windowed"], **options), file["check_k"]
    ).window_matrix
    difference = np.tensordot(matrix.data, file["check_theory"]) - file["check_windowed"]
    assert abs(difference.ravel() / np.sqrt(np.diag(file["cov"]))).max() < 0.01


def test_the_bessel_functions_are_scipys():
    x, ells = np.geomspace(1e-4, 1e3, 500), np.array([0, 2, 4, 8])
    expected = (-1) ** (ells[:, None] // 2) * spherical_jn(ells[:, None], x)
    np.testing.assert_allclose(compute_bessel(ells.tolist(), x), expected, atol=1e-12)


def test_hartlaps_and_percivals_factors():
    assert compute_precision_factor(100, 40, 10) == pytest.approx(58 / 99 * (3304 + 2 + 58 * 11) / (3304 + 58 * 30))
