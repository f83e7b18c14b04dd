from dataclasses import replace

import numpy as np
import pytest
import reference
from scipy.ndimage import gaussian_filter, minimum_filter
from scipy.spatial.transform import Rotation

import largerecon as lr

USUAL = {"bias": 2.0, "f": 0.8, "smoothing_radius": 15, "cellsize": 10, "los": "local"}


def make_octant(count, seed):
    """Uniform points in a shell of the octant whose edges lie on the axes, with a hole in it."""
    position = np.random.default_rng(seed).random((count, 3)) * 300
    radius = np.linalg.norm(position, axis=1)
    return position[(radius < 300) & (np.linalg.norm(position - 120, axis=1) > 40)]


@pytest.mark.parametrize("stored", [False, True])
def test_shifts_match_pyrecon(shared, tmp_path, stored):
    case = np.load(shared / "pyrecon" / "survey_local.npz")
    origin = case["boxcenter"] - case["boxsize"] / 2
    data = lr.Catalog(case["data_positions"], case["boxsize"], case["data_weights"], origin=origin)
    randoms = lr.Catalog(case["randoms_positions"], weight=case["randoms_weights"])
    options = {key: case[key] for key in ("nmesh", "bias", "f", "smoothing_radius", "niterations", "ran_min")}
    field = lr.displacement(
        data, randoms=randoms, los="local", store=tmp_path / "a.zarr" if stored else None, **options
    )
    for name, position in (("", data.position), ("randoms_head_", randoms.position[:1000])):
        np.testing.assert_allclose(lr.shifts(field, position), case[f"{name}shifts_disp_rsd"], atol=5e-4)
        np.testing.assert_allclose(lr.shifts(field, position, "disp"), case[f"{name}shifts_disp"], atol=5e-4)


def test_randoms_that_fill_a_box_give_the_boxs_result(clustered):
    shape, box, origin = np.array((20, 16, 18)), clustered.boxsize, clustered.origin
    lattice = reference.compute_node_positions(2 * shape, box, origin + box / shape / 4).reshape(-1, 3)
    options = {"nmesh": shape, "bias": 2.0, "f": 0.8, "los": "x"}
    survey = lr.reconstruct(clustered, randoms=lr.Catalog(lattice, weight=np.full(len(lattice), 3.0)), **options)
    for name, values in lr.reconstruct(clustered, **options).items():
        np.testing.assert_allclose(survey[name], values, atol=1e-3)


def test_the_box_is_chosen_around_the_survey():
    data, randoms = (
        lr.Catalog(make_octant(5000, 0) * [2, 1, 1] - 500),
        lr.Catalog(make_octant(50_000, 1) * [2, 1, 1] - 500),
    )
    run = lr.displacement(data, randoms=randoms, bias=2, smoothing_radius=24)
    assert np.diff(run.x) == pytest.approx(8)
    assert 1.19 * 600 <= run.boxsize[0] <= 1.3 * 600
    assert (np.add(run.origin, 60) < -500).all()
    assert (run.los, run.geometry) == ("local", "survey")


def test_an_observer_on_a_node_is_stable_under_a_small_rotation():
    rng = np.random.default_rng(2)
    data, randoms = make_octant(20_000, 0), make_octant(200_000, 1)
    weight = 1 + 0.5 * np.sin(data @ rng.normal(0, 0.03, 3))

    def compute_shifts(rotation):
        catalog = lr.Catalog(rotation.apply(data), 400, weight, origin=-50)
        field = lr.displacement(catalog, randoms=lr.Catalog(rotation.apply(randoms)), **USUAL)
        assert np.isfinite(lr.shifts(field, [[0.0, 0, 0]])).all()
        return rotation.inv().apply(lr.shifts(field, catalog.position))

    plain, rotated = compute_shifts(Rotation.identity()), compute_shifts(Rotation.from_rotvec([1e-3, 2e-3, -1e-3]))
    assert plain.std() > 1
    assert abs(plain - rotated).max() < 0.05 * abs(plain).max()


def test_unclustered_data_in_a_holey_mask_has_no_net_shift_at_the_edges():
    data, randoms = make_octant(60_000, 0), make_octant(120_000, 1)
    shifts = lr.shifts(lr.displacement(lr.Catalog(data), randoms=lr.Catalog(randoms), **USUAL), data, "disp")
    for centre, near in ((0, np.linalg.norm(data, axis=1) > 285), (120, np.linalg.norm(data - 120, axis=1) < 55)):
        outward = np.sum(shifts[near] * reference.normalize_vectors(data[near] - centre), 1)
        assert abs(outward.mean()) < shifts.std()  # the mask alone would push them by 10 Mpc/h
    assert shifts.std() < 1


def test_convergence_holds_where_plain_passes_would_diverge(clustered):
    options = {"nmesh": 24, "bias": 0.6, "f": 0.9}
    far = replace(
        clustered, position=clustered.position + np.array([0, 0, 1e6]), origin=clustered.origin + np.array([0, 0, 1e6])
    )
    local, fixed = (lr.displacement(far, los=los, **options).displacement for los in ("local", "z"))
    np.testing.assert_allclose(local, fixed, atol=0.02)


def test_a_footprint_cut_from_a_mock_does_as_well_as_the_box_away_from_its_edges(halos, truth):
    def is_visible(position):
        holes = [np.hypot(*(position[..., :2] - centre).T).T < 18 for centre in ([150, 330], [340, 170])]
        return (np.linalg.norm(position - 250, axis=-1) < 235) & ~np.any(holes, 0)

    def compute_completeness(position):
        return 1 - 0.4 * (np.linalg.norm(position - observer, axis=1) - 1500) / 550

    rng, observer = np.random.default_rng(0), np.array([250, 250, -1500])
    copies = 250 * np.array(list(np.ndindex(2, 2, 2)))[:, None]
    position, velocity = (halos.position + copies).reshape(-1, 3), np.tile(halos.velocity, (8, 1))
    line_of_sight = reference.normalize_vectors(position - observer)
    observed = position + np.sum(velocity * line_of_sight, 1, keepdims=True) * line_of_sight * 1.5 / 132.441
    kept, uniform = rng.random(len(observed)) < compute_completeness(position), rng.random((3_000_000, 3)) * 500
    data = lr.Catalog(observed[kept & is_visible(observed)] - observer, 500, origin=-observer)
    randoms = lr.Catalog(
        uniform[is_visible(uniform) & (rng.random(len(uniform)) < compute_completeness(uniform))] - observer
    )
    survey = lr.reconstruct(
        data, randoms=randoms, nmesh=128, bias=1.8, f=0.7629, los="local", niterations=3
    ).delta_rec.values
    # The box has the same tracers, and so the same shot noise, but no edges.
    whole = lr.Catalog(position[kept], 500, 1 / compute_completeness(position[kept]), velocity[kept], redshift=0.5)
    box = lr.reconstruct(whole.to_redshift_space(), nmesh=128, bias=1.8, f=0.7629).delta_rec.values

    inside = is_visible(reference.compute_node_positions((128,) * 3, np.full(3, 500.0), 0))
    window = gaussian_filter(minimum_filter(inside, 15).astype("f4"), 2)
    linear = np.tile(truth, (2, 2, 2)) * window
    ours, best = (lr.compare(field * window, linear, boxsize=500, dk=0.05, kmax=0.2).r for field in (survey, box))
    assert best.min() > 0.7
    np.testing.assert_allclose(ours, best, atol=0.03)


def test_randoms_that_miss_the_data_are_refused_and_leave_no_store(tmp_path):
    randoms = make_octant(100_000, 1)
    randoms = lr.Catalog(randoms[randoms[:, 0] < 120], attrs={"source": "half.fits"})
    with pytest.raises(lr.InputError, match=r"half.fits do not cover the data"):
        lr.displacement(lr.Catalog(make_octant(5000, 0)), randoms=randoms, store=tmp_path / "a.zarr", **USUAL)
    assert not list(tmp_path.iterdir())


def test_a_survey_needs_randoms_and_a_box_that_holds_it():
    data, randoms = lr.Catalog(make_octant(5000, 0)), lr.Catalog(make_octant(50_000, 1))
    with pytest.raises(lr.InputError, match="no box"):
        lr.reconstruct(data, **USUAL)
    with pytest.raises(lr.InputError, match="outside its box"):
        lr.reconstruct(replace(data, boxsize=400, origin=200), randoms=randoms, **USUAL)
    with pytest.raises(lr.InputError, match="periodic or a survey: give los"):
        lr.reconstruct(replace(data, boxsize=400), randoms=randoms, **USUAL | {"los": None})


def test_a_surveys_fields_are_zero_exactly_where_the_smoothed_randoms_are_below_ran_min():
    data, randoms, box, shape = make_octant(5000, 0), make_octant(50_000, 1), np.full(3, 400.0), (40,) * 3
    run = lr.reconstruct(
        lr.Catalog(data, box, origin=-50), randoms=lr.Catalog(randoms), ran_min=0.3, niterations=1, **USUAL
    )
    counts = (1 + reference.compute_contrast(randoms, np.ones(len(randoms)), box, -50, shape)) * len(randoms) / 40**3
    selection = np.fft.ifftn(
        np.fft.fftn(counts) * np.exp(-sum(k**2 for k in reference.compute_wavenumbers(shape, box)) * 15**2 / 2)
    ).real
    is_masked, is_observed = selection < 0.299, (selection > 0.301) & (counts > 0.01)
    assert (is_masked & (counts > 0.01)).sum() > 10
    for name in ("delta_g", "delta_rec"):
        assert not run[name].values[is_masked].any()
    assert run.delta_g.values[is_observed].all()
    data_counts = (1 + reference.compute_contrast(data, np.ones(len(data)), box, -50, shape)) * len(randoms) / 40**3
    np.testing.assert_allclose(
        run.delta_g.values[is_observed], ((data_counts - counts) / selection)[is_observed], atol=2e-3
    )


@pytest.mark.parametrize(("offset", "bias"), [(0, 2.0), (0, 1.2), (600, 2.0)])
def test_converged_shifts_are_the_limit_of_plain_passes(halos, offset, bias):
    position = halos.position - 125 + [0, offset, 0]
    is_inside = np.linalg.norm(halos.position - 125, axis=1) < 120
    randoms = np.random.default_rng(0).uniform(-120, 120, (80_000, 3))
    randoms = lr.Catalog(randoms[np.linalg.norm(randoms, axis=1) < 120] + [0, offset, 0])
    options = {"randoms": randoms, "bias": bias, "f": 0.8, "cellsize": 7.5, "smoothing_radius": 15}
    converged, limit = (lr.displacement(lr.Catalog(position[is_inside]), niterations=n, **options) for n in (None, 30))
    np.testing.assert_allclose(
        lr.shifts(converged, position[is_inside]), lr.shifts(limit, position[is_inside]), atol=2e-3
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_iteration_that_cannot_converge_is_refused(clustered):
    with pytest.raises(lr.InputError, match="does not converge for f/bias=9"):
        lr.displacement(clustered, nmesh=8, bias=0.1, f=0.9, los="local")
    with pytest.raises(lr.InputError, match="diverged for niterations=60, f/bias=9"):
        lr.displacement(clustered, nmesh=8, bias=0.1, f=0.9, niterations=60)
