import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from format_files import assert_rejected, create_sky_table, write_table
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.cosmology import compute_desi_efunc
from largerecon.tables.fiducial import create_distances

DATA = create_sky_table(200, 0, (0.05, 2.5))
SDSS = {name: DATA[name] for name in ("RA", "DEC", "Z", "WEIGHT_FKP")}
SDSS |= {"WEIGHT_SYSTOT": np.full(200, 1.1), "WEIGHT_CP": np.full(200, 2.0), "WEIGHT_NOZ": np.full(200, 3.0)}


def test_distances():
    assert create_distances().compute_distance([0.5, 1, 2]) == pytest.approx(
        [1315.09256, 2292.00601, 3579.24117], rel=1e-6
    )
    z = np.geomspace(1e-4, 100, 30)
    expected = FlatLambdaCDM(100, 0.25).comoving_distance(z).value
    for cosmology in 0.25, "0.25", lr.Cosmology(omega_m=0.25):
        assert create_distances(cosmology).compute_distance(z) == pytest.approx(expected, rel=1e-7)


def test_desi_distances_include_the_massive_neutrino_at_high_redshift():
    assert compute_desi_efunc(np.array([100.0])) == pytest.approx(577.57657, rel=1e-5)  # the last row of DESI's table


def test_the_axes_have_the_documented_directions():
    catalog = lr.read_catalog({"ra": np.array([0.0, 90, 0, 180]), "dec": np.array([0.0, 0, 90, -30]), "z": np.ones(4)})
    expected = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [-(0.75**0.5), 0, -0.5]]
    np.testing.assert_allclose(catalog.position / 2292.00601, expected, atol=1e-6)
    assert catalog.boxsize is None and catalog.space == "redshift"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.floats(1e-6, 359.999), st.floats(-89.9, 89.9), st.floats(1e-4, 100))
def test_sky_coordinates_round_trip(ra, dec, z):
    distances = create_distances()
    assert distances.to_sky(distances.to_cartesian([ra], [dec], [z]))[0] == pytest.approx(
        [ra, dec, z], rel=1e-7, abs=1e-9
    )


def test_radians_and_a_coordinate_called_z():
    table = Table(DATA | {"RA": np.radians(DATA["RA"]), "x": DATA["Z"], "y": DATA["Z"], "z": DATA["DEC"]})
    table["RA"].unit = "rad"
    assert_rejected(table, "ambiguous")
    np.testing.assert_allclose(lr.read_catalog(table, cosmology="desi").position, lr.read_catalog(DATA).position)
    np.testing.assert_array_equal(lr.read_catalog(table, boxsize=50).position[:, 2], DATA["DEC"])


@pytest.mark.parametrize(("name", "value"), [("Z", -0.01), ("Z", 15_000), ("Z", np.nan), ("DEC", 91)])
def test_coordinates_out_of_range(tmp_path, name, value):
    path = write_table(tmp_path, "t.fits", DATA | {name: np.append(DATA[name][:-1], value)})
    assert_rejected(path, f"{value:g} is outside")
    if name == "Z":
        assert len(lr.read_catalog(path, zrange=(0, 3))) == 199
        assert_rejected(path, "none of its 200 rows", zrange=(4, 5))


@pytest.mark.parametrize(
    ("tracer", "low", "high", "parameters"),
    [
        ("bgs", 0.1, 0.4, (1.5, 0.682, 15)),
        ("lrg", 0.4, 1.1, (2.0, 0.834, 15)),
        ("elg", 0.8, 1.6, (1.2, 0.9, 15)),
        ("QSO", 0.8, 2.1, (2.1, 0.928, 30)),
    ],
)
def test_desi_presets(tmp_path, tracer, low, high, parameters):
    paths = [write_table(tmp_path / name, "t.fits", DATA) for name in "abc"]
    survey = lr.read_survey(paths[0], paths[1:], preset=f"desi-{tracer}")
    kept = (DATA["Z"] > low) & (DATA["Z"] < high)
    np.testing.assert_array_equal(survey.data.weight, (DATA["WEIGHT"] * DATA["WEIGHT_FKP"])[kept])
    np.testing.assert_array_equal(survey.randoms.position, np.tile(lr.read_catalog(DATA).position[kept], (2, 1)))
    assert survey.parameters == dict(zip(("bias", "f", "smoothing_radius"), parameters, strict=True))


def test_boss_and_eboss_must_be_named(tmp_path):
    data, full = (write_table(tmp_path / name, "t.fits.gz", SDSS) for name in "ab")
    fkp_only = write_table(tmp_path, "t.fits", {name: SDSS[name] for name in ("RA", "DEC", "Z", "WEIGHT_FKP")})
    assert_rejected(data, "boss or eboss")
    for preset, randoms, factors in ("boss", fkp_only, (4.4, 1)), ("boss", full, (4.4, 1)), ("eboss", full, (6.6, 6.6)):
        for catalog, factor in zip(lr.read_survey(data, randoms, preset=preset)[:2], factors, strict=True):
            np.testing.assert_allclose(catalog.weight, factor * SDSS["WEIGHT_FKP"])
    assert_rejected(fkp_only, "WEIGHT_SYSTOT", call=lr.read_survey, randoms=full, preset="boss")
    assert_rejected(data, "no column WEIGHT ", preset="desi-lrg")
    assert_rejected(data, "both as data and as randoms", call=lr.read_survey, randoms=data, preset="boss")
