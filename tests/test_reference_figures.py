"""Figures that other codes give for the reference data."""

import h5py
import numpy as np
import pytest

import largerecon as lr

EXPECTED_R_PERMILLE = {
    (5e-4, "number", 1.8, 0.7629, "lattice"): [969, 944, 891, 799, 668, 548, 446, 355, 264, 214],
    (5e-4, "number", 1.8, 0.7629, 20): [968, 940, 886, 791, 661, 543, 439, 348, 260, 209],
    (5e-4, "mass", 2.5, 0.7629, "lattice"): [981, 934, 850, 729, 578, 443, 322, 244, 176, 127],
    (1e-3, "mass", 2.25, 0.0, "lattice"): [987, 956, 890, 797, 681, 555, 442, 356, 274, 209],
}


def score_test_boxes(shared, density, weight, bias, f, randoms, model=None):
    scores = []
    for path in sorted(shared.glob("boxes/test_*.npz")):
        halos = lr.read_catalog(path).take(slice(int(density * 250**3))).select(weight=weight)
        for catalog in [halos.to_redshift_space(los) for los in "xyz"] if f else [halos]:
            run = lr.reconstruct(catalog, nmesh=64, bias=bias, f=f, randoms=randoms)
            field = lr.correct(run, model).delta_lin if model else run.delta_rec
            scores.append(lr.compare(field, lr.read_linear(path), dk=0.05, kmax=0.5))
    return lr.pool(scores)


@pytest.mark.parametrize("setting", EXPECTED_R_PERMILLE)
def test_standard_reconstruction(shared, setting):
    np.testing.assert_allclose(
        score_test_boxes(shared, *setting).r, np.divide(EXPECTED_R_PERMILLE[setting], 1000), atol=0.005
    )


def test_fisher_errors(shared):
    score = score_test_boxes(shared, 5e-4, "number", 1.8, 0.7629, 20)
    assert (lr.bao_error(score), lr.bao_error(score, damping=5.6)) == pytest.approx((0.0084, 0.0132), abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "minimum_r"), list(zip(EXPECTED_R_PERMILLE, (0.73, 0.72, 0.78, 0.89), strict=True))
)
def test_the_shipped_models_beat_standard_reconstruction(shared, setting, minimum_r):
    r = score_test_boxes(shared, *setting, model="halos-mass" if setting[1] == "mass" else "halos").r
    assert r.sel(k=0.3) >= minimum_r
    assert (r >= np.divide(EXPECTED_R_PERMILLE[setting], 1000) - 0.005).all()


def test_a_real_n_body_pair(shared):
    directory = shared / "files" / "nbody_pair"
    with h5py.File(next(directory.glob("*.hdf5"))) as file:
        position = file["Subsample"]["Position"] * 500
    linear = np.fromfile(directory / "IC_LinearMesh_z0_Ng64" / "Field" / "000000", "<f4").reshape(64, 64, 64) - 1
    run = lr.reconstruct(lr.Catalog(position, 500), nmesh=64, bias=3.5, smoothing_radius=15)
    edges = [0.01, 0.05, 0.1, 0.15, 0.2, 0.3]
    before, after = (lr.compare(run[name], linear, edges=edges).r for name in ("delta_g", "delta_rec"))
    np.testing.assert_allclose(before, [0.896, 0.747, 0.584, 0.430, 0.246], atol=0.003)
    assert (after[2:] > before[2:] + 0.02).all()
