import numpy as np
import pytest
from scipy.stats import skewnorm

import largerecon as lr
from largerecon.cli import main


def create_halos(density, minimum_mass, boxsize=300.0):
    """Unclustered halos with n(> M) ∝ M^−1.5, as at z = 1.6."""
    rng, count = np.random.default_rng(0), int(density * boxsize**3)
    mass = minimum_mass * (1 + rng.pareto(1.5, count))
    return lr.Catalog(rng.random((count, 3)) * boxsize, boxsize, None, np.zeros((count, 3)), mass, redshift=1.6)


def test_centrals_are_a_skew_normal_and_satellites_a_power_law():
    hod = lr.ELGHOD(a_c=0.2, log_m_c=12, sigma_log_m=0.3, gamma=4, a_s=0.05, log_m0=12, log_m1=13, alpha=0.5)
    log_mass = np.linspace(11, 14, 31)
    np.testing.assert_allclose(hod.occupation(log_mass)[0], 0.2 * skewnorm.pdf(log_mass, 4, 12, 0.3), atol=1e-12)
    np.testing.assert_allclose(hod.occupation(np.log10([9e11, 4.1e13]))[1], [0, 0.1])
    assert hod.scale_amplitudes(10).occupation(log_mass)[0].max() == 1
    np.testing.assert_allclose(hod.shifted(0.5).occupation(log_mass + 0.5), hod.occupation(log_mass), atol=1e-7)


@pytest.mark.parametrize("density", [2e-5, 2e-4, 1e-3])
@pytest.mark.parametrize(("halo_density", "minimum_mass"), [(1.1e-3, 2e12), (3e-3, 8e11)])
def test_a_draw_reaches_the_density_in_resolved_hosts(density, halo_density, minimum_mass):
    halos = create_halos(halo_density, minimum_mass)
    for seed in range(3):
        galaxies = lr.populate(halos, "elg", density=density, seed=seed)
        assert abs(len(galaxies) - density * 300**3) < 4 * len(galaxies) ** 0.5
        assert 0.02 < galaxies.attrs["unresolved"] <= 0.05  # so the shift is no larger than it must be
        centrals, _ = lr.ELGHOD(**galaxies.attrs["hod"]).occupation(np.array([np.log10(minimum_mass) + 0.2, 14.5]))
        assert centrals[1] < 0.1 * centrals[0]


def test_given_parameters_keep_their_masses():
    halos = create_halos(3e-3, 8e11)
    hod = lr.populate(halos, lr.ELGHOD(log_m_c=12.2, log_m0=12.2), density=3e-4, seed=0).attrs["hod"]
    assert (hod["log_m_c"], hod["a_s"] / hod["a_c"]) == pytest.approx((12.2, 0.2))
    with pytest.raises(lr.InputError, match="raise log_m_c"):
        lr.populate(halos, lr.ELGHOD(), density=3e-4, seed=0)
    with pytest.raises(lr.InputError, match="no amplitude"):
        lr.populate(halos, lr.ELGHOD(log_m_c=12.2, a_s=0), density=4e-3, seed=0)


def test_the_command_draws_elgs(tmp_path):
    halos = create_halos(3e-3, 8e11, boxsize=100.0)
    np.savez(tmp_path / "halos.npz", position=halos.position, mass=halos.mass, boxsize=100.0, redshift=1.6)
    paths = [str(tmp_path / name) for name in ("halos.npz", "elg.zarr")]
    assert main(["populate", *paths, "--hod", "elg", "--density", "5e-4", "--seed", "1"]) == 0
    assert "log_m_c" in lr.read_catalog(paths[1]).attrs["hod"]
