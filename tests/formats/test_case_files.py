"""The reference values of small inputs that are easy to misread."""

import numpy as np
import pytest
from format_files import assert_rejected

import largerecon as lr


@pytest.fixture
def cases(shared):
    return shared / "cases"


@pytest.mark.parametrize(
    ("name", "row_count", "first_position", "tolerance"),
    [
        ("sky_radians.parquet", None, (-1349.29, 562.34, 273.85), 5e-3),
        ("swift.hdf5", 4096, (32.368, 149.685, 184.841), 6e-4),
        ("cz.txt", 2000, (22.833, 17.394, 15.095), 6e-4),
        ("z_band.csv", 200, (394.186, 212.749, 71.533), 6e-4),
        ("galaxy_table.csv", 100, (127.955, 237.616, 36.040), 6e-4),
        ("pandas.h5", 100, (38.815, 58.494, 51.455), 6e-4),
    ],
)
def test_first_position(cases, name, row_count, first_position, tolerance):
    catalog = lr.read_catalog(cases / name)
    assert catalog.position[0] == pytest.approx(first_position, abs=tolerance)
    assert row_count in (None, len(catalog))


def test_headers(cases):
    swift = lr.read_catalog(cases / "swift.hdf5")
    assert (swift.boxsize[0], swift.redshift, swift.omega_m) == pytest.approx((340, 1, 0.31))
    assert swift.velocity[0] == pytest.approx([300] * 3)
    assert lr.read_catalog(cases / "gadget4_without_h.hdf5").boxsize == pytest.approx([678] * 3)
    assert lr.read_catalog(cases / "box_size_header.dat").boxsize.tolist() == [250] * 3
    assert_rejected(cases / "box_size_header.dat", "boxsize is 250, not the 220", boxsize=220)
    assert len(lr.read_catalog(cases / "subhalos.h5")) == 300


def test_rejections(cases):
    assert_rejected(cases / "masked_weight.fits", "weight has missing values, first in row")
    assert_rejected(cases / "box_velocities.h5", "km/s", "--velocity-unit", unit="box")
    assert_rejected(
        cases / "weight_sys.csv", "WEIGHT_SYS", call=lr.read_survey, randoms=cases / "weight_sys_randoms.csv"
    )
    assert (
        lr.read_catalog(cases / "weight_sys.csv", columns={"weight": ["WEIGHT_SYS", "WEIGHT_FKP"]}).weight[0] == 0.625
    )


def test_patchy(cases):
    paths = cases / "patchy_data.dat", cases / "patchy_randoms.dat"
    columns, randoms_columns = ({"sky": [0, 1, 2], "weight": weight} for weight in ([6, 7], [5, 6]))
    for options, expected in [
        ({"preset": "patchy"}, [750, 5000]),
        ({"columns": columns, "randoms_columns": randoms_columns}, [3000, 20000]),
    ]:
        assert [catalog.weight.sum() for catalog in lr.read_survey(*paths, **options)[:2]] == pytest.approx(expected)


def test_info_on_boss(cases, command):
    status, output, _ = command("info", cases / "boss.txt", "--preset", "boss")
    assert status == 0 and "100 tracers" in output and "sum of weights: 30\n" in output


def test_light_cone(cases):
    data, randoms, _ = lr.read_survey(cases / "lightcone/galaxies_rsd/LRGs.dat", cases / "lightcone/randoms.npy")
    options = {"nmesh": 16, "bias": 2, "f": 0.8, "smoothing_radius": 60, "niterations": 1}
    assert lr.displacement(data, randoms=randoms, **options).attrs["los"] == "local"


def test_desi_distance_table(shared):
    path = shared / "files/desi/desi_fiducial_cosmology.dat"
    table = {"ra": np.zeros(4), "dec": np.zeros(4), "z": np.array([0.5, 1, 2, 0])}
    for cosmology in str(path), np.loadtxt(path):
        distances = lr.read_catalog(table, cosmology=cosmology).position[:, 0]
        assert distances == pytest.approx([1315.09256, 2292.00601, 3579.24117, 0], rel=3e-8)
