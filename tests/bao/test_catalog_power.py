import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import eval_legendre

import largerecon as lr
from largerecon.backends import cic, resampling
from largerecon.backends.points import encode_points
from largerecon.engine.field import coarsen_field
from largerecon.grid import Grid
from largerecon.stats.fields import compute_statistic
from largerecon.stats.multipoles.estimator import Assignment, Estimator
from largerecon.stats.options import SpectrumOptions

EDGES = np.arange(0, 0.21, 0.04)


@pytest.fixture(scope="module")
def survey(clustered):
    """Data and randoms in a box of their own that is not periodic."""
    randoms = lr.Catalog(np.random.default_rng(0).random((30_000, 3)) * clustered.boxsize + clustered.origin)
    return replace(clustered, boxsize=None, origin=0), randoms


@pytest.mark.parametrize(("name", "resampler", "interlacing"), [("cic", "cic", 0), ("tsc2", "tsc", 2)])
@pytest.mark.parametrize("state", ["plain", "shifted"])
def test_multipoles_equal_pypowers(shared, name, resampler, interlacing, state):
    expected, inputs = (np.load(shared / code / "survey_local.npz") for code in ("pypower", "pyrecon"))
    position = expected["data_shifted"] if state == "shifted" else inputs["data_positions"]
    origin = expected["boxcenter"] - expected["boxsize"] / 2
    poles = lr.catalog_power(
        lr.Catalog(position, expected["boxsize"], inputs["data_weights"], origin=origin),
        randoms=lr.Catalog(inputs["randoms_positions"], weight=inputs["randoms_weights"]),
        shifted=lr.Catalog(expected["randoms_shifted"], weight=inputs["randoms_weights"])
        if state == "shifted"
        else None,
        **{"los": "local", "nmesh": expected["nmesh"], "edges": expected["edges"]},
        **{"resampler": resampler, "interlacing": interlacing, "window": False},
    )
    power = expected[f"power_{name}_{state}"]
    np.testing.assert_allclose(poles.power.T, power, atol=1e-5 * power[0].max())
    np.testing.assert_array_equal(poles.modes, expected["nmodes"])
    np.testing.assert_allclose(poles.k_mean, expected["k"])
    assert (poles.norm, poles.shot_noise) == pytest.approx(
        [float(expected[f"{key}_{name}_{state}"]) for key in ("norm", "shotnoise")]
    )


@pytest.mark.parametrize(
    ("order", "offset", "expected"),
    [(3, 0, [1 / 8, 3 / 4, 1 / 8]), (3, 0.5, [0, 0.5, 0.5]), (2, 0.25, [0, 0.75, 0.25])],
)
def test_one_particle_at_the_origin_has_the_resamplers_weights(order, offset, expected):
    grid = Grid.create((4, 5, 6), 60.0)
    patch = cic.allocate_paint_buffer(grid.block, grid)
    resampling.paint_resampled_points(patch, encode_points(np.zeros((1, 3)), grid), order, offset)
    values = np.roll(cic.get_painted_values(patch), 1, (0, 1, 2))[:3, :3, :3]
    np.testing.assert_allclose(values, np.einsum("i,j,k->ijk", *[expected] * 3), atol=1e-6)


@pytest.mark.parametrize("shape", [(6, 8, 10), (7, 5, 9)])
def test_local_multipoles_equal_the_direct_sum(shape):
    grid, ells = Grid.create(shape, (60, 70, 80), (-20, 30, -100)), (0, 2, 4, 6)
    values, edges = np.random.default_rng(0).standard_normal(shape).astype("f4"), np.array([0.05, 0.12, 0.2])
    estimator = Estimator(edges, ells, (0, 0, 0), Assignment(0))
    estimate = compute_statistic(estimator.estimate_power, grid, [values], SpectrumOptions())
    x = np.array(list(itertools.product(*map(grid.get_coordinates, range(3)))))
    k = np.array(
        list(itertools.product(*(2 * np.pi * np.fft.fftfreq(n, d) for n, d in zip(shape, grid.cell, strict=True))))
    )[1:]
    terms, length = np.exp(-1j * k @ x.T) * values.ravel(), np.linalg.norm(k, axis=1)
    mu = k @ x.T / np.outer(length, np.linalg.norm(x, axis=1))
    power = np.array(
        [(2 * ell + 1) * (terms * eval_legendre(ell, mu)).sum(1) * terms.sum(1).conj() for ell in ells]
    ).real
    expected = [power[:, (length >= low) & (length < high)].mean(1) for low, high in itertools.pairwise(edges)]
    np.testing.assert_allclose(estimate.power, expected, atol=2e-4 * values.size)


@pytest.mark.parametrize(("resampler", "interlacing"), [("tsc", 2), ("cic", 3)])
def test_a_boxs_multipoles_equal_the_sum_over_its_particles(clustered, resampler, interlacing):
    options = {"los": (1, -2, 2), "edges": [0.02, 0.06, 0.1], "resampler": resampler, "interlacing": interlacing}
    poles, weight = lr.catalog_power(clustered, nmesh=36, **options), clustered.weight / clustered.weight.sum()
    k = 2 * np.pi * np.array(list(itertools.product(range(-4, 5), repeat=3))) / clustered.boxsize
    k = k[(np.linalg.norm(k, axis=1) >= 0.06) & (np.linalg.norm(k, axis=1) < 0.1)]
    power = clustered.boxsize.prod() * abs(np.exp(1j * k @ clustered.position.T) @ weight) ** 2
    legendre, shot_noise = (
        eval_legendre(2, k @ [1, -2, 2] / 3 / np.linalg.norm(k, axis=1)),
        clustered.boxsize.prod() * weight @ weight,
    )
    expected = [power.mean() - shot_noise, 5 * (power * legendre).mean()]
    np.testing.assert_allclose(poles.power[1, :2], expected, atol=1e-3 * power.mean())


def test_the_result_does_not_depend_on_memory_or_on_the_unit_of_the_weights(survey, tmp_path, monkeypatch):
    data, randoms = survey
    expected = lr.catalog_power(data, randoms=randoms, nmesh=(24, 20, 28), edges=EDGES)
    monkeypatch.setattr(lr.Threads, "get_local_engine", lambda self: lr.Threads(1))  # which selects scratch space
    heavy = replace(data, weight=1e14 * data.weight)
    poles = lr.catalog_power(
        heavy, randoms=randoms, nmesh=(24, 20, 28), edges=EDGES, engine=lr.Threads(2), scratch=tmp_path
    )
    np.testing.assert_allclose(poles.power, expected.power, atol=1e-5 * expected.power.max())
    np.testing.assert_allclose(poles.window, expected.window, atol=1e-4)
    assert poles.norm == pytest.approx(1e28 * expected.norm)
    assert not list(tmp_path.iterdir())


def test_the_window_equals_the_pair_counts_of_the_randoms(survey):
    data, randoms = survey
    window = lr.catalog_power(data, randoms=randoms, nmesh=16, edges=EDGES)
    position, edges = randoms.position[:1500], np.arange(40, 241, 40.0)
    separation = position[:, None] - position
    s = np.linalg.norm(separation, axis=2) + 1e-9
    mu = np.einsum("ijk,ik->ij", separation, position / np.linalg.norm(position, axis=1)[:, None]) / s
    scale = (data.weight.sum() / len(position)) ** 2 / window.norm / (4 / 3 * np.pi * np.diff(edges**3))
    for ell in (0, 2):
        expected = (2 * ell + 1) * np.histogram(s, edges, weights=eval_legendre(ell, mu))[0] * scale
        measured = window.window.sel(ell_window=ell).interp(s_window=0.75 * np.diff(edges**4) / np.diff(edges**3))
        np.testing.assert_allclose(measured, expected, atol=0.025)


def test_a_redshift_bin_equals_the_cut_catalogues(survey):
    near, far = 2997.92458 * 2 * (1 - 1 / np.sqrt([1.06, 1.09]))  # for omega_m = 1
    cut = [
        item.take(abs(np.linalg.norm(item.position, axis=1) - (near + far) / 2) < (far - near) / 2) for item in survey
    ]
    expected = lr.catalog_power(cut[0], randoms=cut[1], nmesh=20, edges=EDGES)
    poles = lr.catalog_power(survey[0], randoms=survey[1], nmesh=20, edges=EDGES, zrange=(0.06, 0.09), cosmology=1.0)
    np.testing.assert_allclose(poles.power, expected.power, rtol=1e-5)
    assert 0.072 < poles.redshift < 0.08


def test_coarsening_sums_incomplete_cubes():
    values = np.random.default_rng(0).random((7, 6, 5)).astype("f4")
    sums = compute_statistic(
        lambda field: coarsen_field("a", field, 3), Grid.create(values.shape, 1), [values], SpectrumOptions()
    )
    np.testing.assert_allclose(
        sums, np.pad(values, [(0, 2), (0, 0), (0, 1)]).reshape(3, 3, 2, 3, 2, 3).sum((1, 3, 5)), 1e-5
    )


def test_bad_input_is_refused(survey, clustered):
    data, randoms = survey
    for catalog, options, cause in (
        (data, {}, "no box"),
        (data.position, {"randoms": randoms}, "data must be a Catalog"),
        (clustered, {"resampler": "pcs"}, "resampler must be"),
        (clustered, {"interlacing": 9}, "interlacing"),
        (clustered, {"ells": (0, 1)}, "ells must be even"),
        (clustered, {"edges": [0.2, 0.1]}, "edges"),
        (data, {"randoms": randoms, "zrange": (0.1, 0.2)}, "cosmology"),
        (data, {"randoms": randoms, "zrange": (1, 2), "cosmology": 0.3}, "zrange holds no row"),
        (data, {"randoms": randoms.take(randoms.position[:, 0] < 30)}, "randoms"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            lr.catalog_power(catalog, **options)
