"""Check the HOD against halotools, which must be installed for this alone."""

import numpy as np
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from halotools import empirical_models as models
from mocks import report_result

import largerecon as lr
from largerecon.mocks import nfw
from largerecon.mocks.halos import compute_median_split

FLAT = FlatLambdaCDM(H0=100, Om0=lr.Cosmology().omega_m)


def compute_halotools_occupation(hod, table):
    """Decorated centrals, and decorated satellites that follow the centrals' undecorated mean."""
    names = {"logMmin": hod.log_m_min, "sigma_logM": hod.sigma_log_m, "logM0": hod.log_m0, "logM1": hod.log_m1}
    centrals = models.AssembiasZheng07Cens(assembias_strength=hod.a_bias)
    satellites = models.AssembiasZheng07Sats(
        assembias_strength=hod.a_bias, modulate_with_cenocc=True, cenocc_model=models.Zheng07Cens()
    )
    for model in (centrals, satellites):
        model.param_dict.update(names | {"alpha": hod.alpha})
    return centrals.mean_occupation(table=table), satellites.mean_occupation(table=table)


def check_occupations():
    rng = np.random.default_rng(0)
    log_mass = np.repeat(np.arange(12.025, 15.3, 0.05), 100)
    concentration = rng.lognormal(1.7, 0.3, len(log_mass))
    table = Table({"halo_mvir": 10**log_mass, "halo_nfw_conc": concentration})
    table["halo_nfw_conc_percentile"] = (concentration.reshape(-1, 100).argsort().argsort().ravel() + 0.5) / 100
    for model in ("z07", "z07ab"):
        max_error = 0.0
        for seed in range(100):
            hod = lr.HOD.draw(seed, model)
            ours, theirs = (
                hod.occupation(log_mass, compute_median_split(concentration, log_mass)),
                compute_halotools_occupation(hod, table),
            )
            max_error = max(max_error, (abs(np.subtract(ours, theirs)) / np.maximum(theirs, 1e-3)).max())
        report_result(
            f"{model}: largest relative error of the means, in 100 draws", f"{max_error:.1e}", "1e-6", max_error < 1e-6
        )


def check_satellites():
    mass, c, eta, count = 1e14, 5.0, 0.6, 10_000
    theirs = models.BiasedNFWPhaseSpace(cosmology=FLAT, redshift=0.5, mdef="vir")
    position, ones = np.full((count, 3), 50.0), np.ones(count)
    halos = lr.Catalog(position, 100, None, 0 * position, mass * ones, redshift=0.5, extra={"concentration": c * ones})
    mock = lr.populate(halos, lr.HOD(log_m0=0, log_m1=12, alpha=1, eta_conc=eta), seed=0, max_unresolved=1)
    mock = mock.take(mock.extra["satellite"])
    radius = np.linalg.norm(mock.position - 50, axis=1) / (1.5 * theirs.halo_mass_to_halo_radius(mass))
    edges = np.array([0.05, 0.1, 0.2, 0.4, 0.7, 1.0])
    difference = abs((radius[:, None] < edges).mean(0) - theirs.cumulative_gal_PDF(edges, c, eta)).max()
    report_result(
        f"largest error of the fraction of {len(mock):,} satellites within a radius",
        f"{difference:.4f}",
        "0.002",
        difference < 0.002,
    )
    nodes = np.geomspace(1e-3, 1, 60)
    scaled = theirs.dimensionless_radial_velocity_dispersion(nodes, c, eta)
    difference = abs(nfw.compute_dispersion(nodes, np.array(c), eta) / scaled - 1).max()
    report_result("largest relative error of the Jeans dispersion", f"{difference:.1e}", "1e-3", difference < 1e-3)
    ratio = (mock.velocity / (theirs.virial_velocity(mass) * np.interp(radius, nodes, scaled))[:, None]).std()
    report_result(
        "dispersion of the drawn velocities / halotools'", f"{ratio:.4f}", "1 ± 0.005", abs(ratio - 1) < 0.005
    )


if __name__ == "__main__":
    check_occupations()
    check_satellites()
