import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.cli import main
from largerecon.mocks import nfw
from largerecon.mocks.halos import compute_median_split

# halotools 0.9.5, for a halo of 1e14 Msun/h at z = 0.5: the comoving virial radius and the virial velocity.
RADIUS, SPEED = 1.5 * 0.705184, 780.961


def make_halos(count=60_000, **changes):
    """Halos with n(> M) ∝ 1 / M, whose concentrations fall with mass."""
    rng = np.random.default_rng(0)
    mass = 2e12 / rng.uniform(1e-3, 1, count)
    extra = {"concentration": rng.lognormal(1.8, 0.25, count) * (mass / 1e13) ** -0.2}
    position, velocity = rng.random((count, 3)) * 300, rng.normal(0, 300, (count, 3))
    return replace(lr.Catalog(position, 300, None, velocity, mass, redshift=0.5, extra=extra), **changes)


@pytest.fixture(scope="module")
def halos():
    return make_halos()


def test_mean_occupations_are_halotools():
    centrals, satellites = lr.HOD(a_bias=0.4).occupation(np.repeat([12.8, 13.4, 14.5], 2), np.tile([-1, 1], 3))
    np.testing.assert_allclose(centrals, [0.1176041, 0.2744095, 0.8820409, 0.9494461, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(satellites, [0, 0, 0.05981875, 0.1395771, 1.194868, 2.788025], rtol=1e-6)


def test_the_profile_is_halotools():
    assert nfw.compute_virial_scales(1e14, lr.Cosmology(), 0.5) == pytest.approx((RADIUS, SPEED), rel=1e-4)
    sigma = nfw.compute_dispersion(np.array([0.05, 0.3, 1]), np.array(5.0), 0.6)
    np.testing.assert_allclose(sigma, [0.695756, 0.714307, 0.581435], rtol=3e-4)


def test_centrals_are_bernoulli_and_satellites_poisson(halos):
    hod = lr.HOD(log_m1=13.3, alpha=1)
    galaxies = lr.populate(halos, hod, seed=1)
    host, satellite = galaxies.extra["host"], galaxies.extra["satellite"]
    centrals, satellites = (np.bincount(host[kind], minlength=len(halos)) for kind in (~satellite, satellite))
    mean_centrals, mean_satellites = hod.occupation(np.log10(halos.mass))
    assert centrals.max() == 1
    bins = np.digitize(halos.mass, [5e12, 1e13, 3e13, 1e14])
    for drawn, mean in ((centrals, mean_centrals), (satellites, mean_satellites)):
        expected = np.bincount(bins, mean)
        assert (abs(np.bincount(bins, drawn) - expected) <= 4 * expected**0.5).all()
    rich = mean_satellites > 0.5
    assert np.mean((satellites - mean_satellites)[rich] ** 2 / mean_satellites[rich]) == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(galaxies.position[~satellite], halos.position[host[~satellite]])
    np.testing.assert_allclose(galaxies.velocity[~satellite], halos.velocity[host[~satellite]], atol=1e-3)


def test_satellites_follow_nfw_across_the_edge_and_velocities_their_biases():
    ones = np.ones(4000)
    position, velocity = np.outer(ones, [-50, 49.9, 0]), np.outer(ones, [100, -200, 0])
    halos = lr.Catalog(position, 100, None, velocity, 1e14 * ones, -50, 0.5, extra={"concentration": 5 * ones})
    hod = lr.HOD(log_m0=10, log_m1=12.5, alpha=1, eta_conc=0.6, eta_cent=0.3, eta_sat=1.5)
    galaxies = lr.populate(halos, hod, seed=0, max_unresolved=1)
    satellite, motion = galaxies.extra["satellite"], galaxies.velocity - velocity[0]
    assert -50 <= galaxies.position.min() < galaxies.position.max() < 50
    offset = ((galaxies.position - position[0] + 50) % 100 - 50)[satellite] / RADIUS
    radius, edges = np.linalg.norm(offset, axis=1), np.array([0.05, 0.2, 0.5, 0.8, 1])
    enclosed = np.log(1 + 3 * edges) - 3 * edges / (1 + 3 * edges)
    np.testing.assert_allclose((radius[:, None] < edges).mean(0), enclosed / enclosed[-1], atol=0.005)
    np.testing.assert_allclose(np.cov((offset / radius[:, None]).T), np.eye(3) / 3, atol=0.005)
    assert motion[~satellite].std() == pytest.approx(0.3 * SPEED, rel=0.03)
    for shell, sigma in ((abs(radius - 0.3) < 0.05, 0.7143), (radius > 0.96, 0.5814)):
        assert motion[satellite][shell].std() == pytest.approx(1.5 * sigma * SPEED, rel=0.025)


def test_satellites_use_the_catalogues_omega_m_and_the_median_concentration_at_its_redshift():
    position, mass = np.full((500, 3), 50.0), np.full(500, 1e14)
    halos = lr.Catalog(position, 100, mass=mass, redshift=1.0, omega_m=1.0)
    galaxies = lr.populate(halos, lr.HOD(log_m0=10, log_m1=12, alpha=1), seed=0, max_unresolved=1)
    radius = np.linalg.norm(galaxies.position[galaxies.extra["satellite"]] - 50, axis=1)
    virial_radius = np.cbrt(3e14 / (4 * np.pi * 18 * np.pi**2 * 2.77537e11))  # comoving, for omega_m = 1
    assert radius.max() == pytest.approx(virial_radius, rel=1e-3)
    x = 10 ** (0.775 - 0.073 * 2) * np.array([0.3, 1])
    enclosed = np.log(1 + x) - x / (1 + x)
    assert np.mean(radius < 0.3 * virial_radius) == pytest.approx(enclosed[0] / enclosed[1], abs=0.006)


@pytest.mark.parametrize("a_bias", [-0.8, 0.8])
def test_assembly_bias_moves_galaxies_to_where_concentrated_halos_are_at_a_fixed_mean(halos, a_bias):
    wave = np.cos(2 * np.pi * halos.position[:, 0] / 300)
    halos = replace(halos, extra={"concentration": halos.extra["concentration"] * np.exp(wave)})
    plain, biased = (lr.populate(halos, lr.HOD(log_m1=13.5, a_bias=a), seed=2) for a in (0, a_bias))
    for kind in (False, True):
        before, after = (g.extra["host"][g.extra["satellite"] == kind] for g in (plain, biased))
        assert len(after) == pytest.approx(len(before), rel=0.04)
        assert (wave[after].mean() - wave[before].mean()) / a_bias > 0.2


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6), count=st.integers(1, 200), levels=st.sampled_from([2, 5, 10**6]))
def test_the_split_keeps_the_mean_in_every_mass_bin_and_rises_with_concentration(seed, count, levels):
    rng = np.random.default_rng(seed)
    bins, values = rng.integers(6, size=count), rng.integers(levels, size=count).astype(float)
    side = compute_median_split(values, 13 + 0.05 * (bins + rng.uniform(0.01, 0.99, count)))
    np.testing.assert_allclose(np.bincount(bins, side), 0, atol=1e-9)
    for b in range(6):
        assert (np.diff(side[bins == b][np.argsort(values[bins == b])]) >= 0).all()


def test_draws_follow_the_priors():
    rng = np.random.default_rng(0)
    draws = np.array([list(asdict(lr.HOD.draw(rng)).values()) for _ in range(2000)])
    uniform = np.delete(draws, 5, axis=1)
    np.testing.assert_allclose(uniform.min(0), [12, 0.1, 13, 13, 0, 0.2, 0, 0.2], atol=0.01)
    np.testing.assert_allclose(uniform.max(0), [14, 0.6, 15, 15, 1.5, 2, 0.7, 2], atol=0.01)
    assert (draws[:, 5].mean(), draws[:, 5].std()) == pytest.approx((0, 0.2), abs=0.015)
    assert lr.HOD.draw(1, "z07") == replace(lr.HOD.draw(1), a_bias=0, eta_conc=1, eta_cent=0, eta_sat=1)


@pytest.mark.parametrize("seed", range(8))
def test_a_draw_reaches_the_density_with_resolved_hosts(halos, seed):
    galaxies = lr.populate(halos, "z07ab", seed=seed, density=1e-3)
    assert galaxies.density == pytest.approx(1e-3, rel=0.025)
    expected = np.sum(lr.HOD(**galaxies.attrs["hod"]).occupation(np.log10(halos.mass)))
    assert expected == pytest.approx(1e-3 * 300**3, rel=2e-3)
    assert galaxies.attrs["unresolved"] <= 0.05


def test_the_shift_moves_the_three_masses_together_and_is_recorded(halos):
    attrs = lr.populate(halos, seed=0, density=2e-4).attrs
    change = np.subtract(list(attrs["hod"].values()), list(asdict(lr.HOD()).values()))
    assert attrs["shift"] > 0.2
    np.testing.assert_allclose(change, attrs["shift"] * np.array([1, 0, 1, 1, 0, 0, 0, 0, 0]), atol=1e-12)


def test_the_unresolved_fraction_is_what_a_deeper_catalogue_shows(halos):
    deep = lr.populate(halos, seed=0)
    cut = lr.populate(halos.take(halos.mass > 1e13), seed=0, max_unresolved=1)
    assert cut.attrs["unresolved"] == pytest.approx(np.mean(halos.mass[deep.extra["host"]] < 1e13), abs=0.02)


def test_z07_fills_a_bare_catalogue_and_lazy_columns_give_the_same(halos):
    import dask.array as da

    bare = lr.Catalog(halos.position, mass=halos.mass, redshift=0.5)
    galaxies = lr.populate(bare, "z07", seed=5)
    lazy = lr.populate(replace(bare, position=da.from_array(bare.position, (7000, 3))), "z07", seed=5)
    assert (galaxies.velocity, galaxies.boxsize) == (None, None)
    np.testing.assert_array_equal(lazy.position, galaxies.position)
    assert len(lr.populate(bare, "z07", seed=6)) != len(galaxies)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"extra": {}}, {"hod": "z07ab"}, "needs each halo's own concentration"),
        ({"extra": {"concentration": np.full(2000, 5)}}, {"hod": lr.HOD(a_bias=0.1)}, "own concentration"),
        ({"extra": {"concentration": np.zeros(2000)}}, {}, "concentration must be finite and positive"),
        ({"mass": None}, {}, "mass"),
        ({"mass": np.full(2000, 13.0)}, {}, "Msun/h"),
        ({"redshift": None}, {}, "--redshift"),
        ({"space": "redshift"}, {}, "in redshift space"),
        ({"boxsize": None}, {"density": 1e-4}, "boxsize"),
        ({}, {"hod": lr.HOD(log_m_min=12.2)}, "hosts are unresolved"),
        ({"attrs": {"particle_mass": 1e12, "min_particles": 10}}, {}, "limit of 9.5e.12"),
        ({}, {"density": 1e-3}, "unresolved.*lower the density"),
        ({}, {"hod": lr.HOD(alpha=0), "density": 1e-3}, "no shift"),
        ({}, {"hod": "z07", "density": 1e3}, "none of 1000 draws"),
        ({}, {"hod": lr.HOD(log_m_min=20)}, "no galaxy"),
        ({}, {"hod": lr.HOD(log_m1=1, alpha=1.2)}, "of memory"),
        ({}, {"hod": "zheng"}, "z07, z07ab"),
    ],
)
def test_what_cannot_be_filled_is_refused(tmp_path, changes, options, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.populate(make_halos(2000, **changes), seed=0, store=tmp_path / "galaxies.zarr", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change", [{"a_bias": 1.1}, {"a_bias": -2}, {"sigma_log_m": 0}, {"log_m1": 1e14}, {"alpha": -1}]
)
def test_parameters_out_of_range_are_refused(change):
    with pytest.raises(lr.InputError, match=next(iter(change))):
        lr.HOD(**change)


def test_the_command_stores_galaxies_with_their_parameters_and_linear_field(tmp_path, capsys):
    box, path = tmp_path / "box.zarr", tmp_path / "galaxies.zarr"
    sim = lr.simulate(box, boxsize=37.5, nparticles=24, seed=3)
    command = ["populate", str(box), str(path), "--a-bias", "0.3", "--log-m-min", "13.2", "--seed"]
    assert [main([*command, *more]) for more in (["1"], ["1"], ["2"], ["2", "--overwrite"])] == [0, 0, 2, 0]
    assert main([*command, "2", "--hod", "z07"]) == 2
    assert "--hod draws every parameter" in capsys.readouterr().err
    galaxies, hod = lr.read_catalog(path), lr.HOD(a_bias=0.3, log_m_min=13.2)
    assert (galaxies.attrs["hod"], galaxies.attrs["seed"], galaxies.attrs["halos"]["seed"]) == (asdict(hod), 2, 3)
    np.testing.assert_array_equal(galaxies.velocity, lr.populate(sim, hod, seed=2).velocity)
    xr.testing.assert_equal(xr.open_zarr(path).linear, sim.linear)
    shutil.rmtree(path)
    lr.simulate(box, boxsize=37.5, nparticles=24, seed=4, overwrite=True)
    with pytest.raises(lr.InputError, match="has been replaced"):
        lr.populate(sim.halos, seed=0, store=path)
