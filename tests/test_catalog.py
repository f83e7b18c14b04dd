import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad

import largerecon as lr

POSITION = np.random.default_rng(0).random((100, 3)) * 250


def replace_row(value, array=POSITION):
    result = array.copy()
    result[17] = value
    return result


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"position": replace_row(np.nan)}, "position has NaN .* row 17"),
        ({"weight": replace_row(np.inf, np.ones(100))}, "weight has NaN or infinite"),
        ({"position": np.empty((0, 3))}, "empty"),
        ({"position": POSITION.T}, "shape"),
        ({"weight": np.ones(99)}, "shape"),
        ({"weight": np.zeros(100)}, "sum to zero"),
        ({"weight": np.resize([1, -1], 100)}, "sum to zero"),
        ({"position": POSITION * 1000}, "kpc/h"),
        ({"position": POSITION * 1000, "boxsize": 250_000}, "kpc/h"),
        ({"position": POSITION / 250}, "fractions"),
        ({"position": POSITION * 4}, "check boxsize"),
        ({"position": POSITION * 2}, "check boxsize"),
        ({"boxsize": -1}, "boxsize must be positive"),
    ],
)
def test_invalid_catalogues_are_rejected(fields, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.Catalog(**{"position": POSITION, "boxsize": 250} | fields)


def test_a_clusters_fastest_galaxies_may_lie_far_outside_the_box():
    position = np.concatenate([POSITION, [[5, 5, -90], [5, 5, 340]]])
    wrapped, plain = (lr.paint(lr.Catalog(x, 250), nmesh=8).delta_g for x in (position % 250, position))
    np.testing.assert_allclose(plain, wrapped, atol=1e-5)


def test_a_lazy_catalogue_is_checked_before_a_store_is_made(tmp_path):
    with pytest.raises(lr.InputError, match="NaN"):
        lr.reconstruct(lr.Catalog(da.from_array(replace_row(np.nan), 30), 250), nmesh=8, bias=2, store=tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_redshift_space_shifts_by_velocity_over_a_h():
    catalog = lr.Catalog([[10.0, 20, 30]], 250, velocity=[[100.0, -300, 600]], redshift=0.5)
    unit = 1.5 / (100 * 1.32441)
    np.testing.assert_allclose(catalog.to_redshift_space("y").position, [[10, 20 - 300 * unit, 30]], rtol=1e-5)
    along = catalog.to_redshift_space((3, 0, 4)).position - catalog.position
    np.testing.assert_allclose(along, [[0.6 * 540 * unit, 0, 0.8 * 540 * unit]], rtol=1e-5)
    with pytest.raises(lr.InputError, match="already"):
        catalog.to_redshift_space().to_redshift_space()
    with pytest.raises(lr.InputError, match="velocity"):
        lr.Catalog(POSITION, 250, redshift=0.5).to_redshift_space()


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 100), st.integers(1, 200), st.booleans())
def test_selection_keeps_the_most_massive(count, levels, lazy):
    mass = np.random.default_rng(levels).integers(1, levels + 1, 100) * 3e12
    wrap = (lambda column: da.from_array(column, 30)) if lazy else np.asarray
    chosen = lr.Catalog(wrap(POSITION), 250, mass=wrap(mass)).select(count / 250**3, "mass")
    np.testing.assert_array_equal(np.sort(np.asarray(chosen.weight)), np.sort(mass)[-count:])
    rows = [np.flatnonzero(POSITION[:, 0] == x)[0] for x in np.asarray(chosen.position)[:, 0]]
    np.testing.assert_array_equal(mass[rows], chosen.mass)


def test_ties_in_mass_do_not_favour_one_side_of_the_box():
    ordered = np.sort(POSITION, 0)
    chosen = lr.Catalog(ordered, 250, mass=np.full(100, 1e13)).select(50 / 250**3)
    assert chosen.position.mean() == pytest.approx(ordered.mean(), abs=3)


def test_a_density_above_the_catalogues_is_rejected(halos):
    with pytest.raises(lr.InputError, match="cannot select"):
        halos.select(1e-3)


@pytest.mark.parametrize("omega_m", [0.1, 0.5, 1.0])
def test_growth_matches_heaths_integral(omega_m):
    cosmology = lr.Cosmology(omega_m=omega_m)

    def integrate_growth(z):
        return cosmology.efunc(z) * quad(lambda x: (1 + x) / cosmology.efunc(x) ** 3, z, np.inf)[0]

    assert cosmology.growth(2) == pytest.approx(integrate_growth(2) / integrate_growth(0), rel=1e-6)
    slope = np.log(integrate_growth(0.99) / integrate_growth(1.01)) / np.log(2.01 / 1.99)
    assert cosmology.growth_rate(1) == pytest.approx(slope, rel=1e-4)


def test_the_fiducial_background():
    cosmology = lr.Cosmology()
    values = cosmology.growth(0.5), cosmology.growth_rate(0.5), cosmology.efunc(0.5)
    assert values == pytest.approx((0.76823, 0.76290, 1.32441), abs=1e-5)
