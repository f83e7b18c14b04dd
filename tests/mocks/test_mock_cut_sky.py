import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.cli import main
from largerecon.grid import Grid
from largerecon.jobs import cut_sky_files
from largerecon.mocks.cutsky import tiling
from largerecon.mocks.cutsky.footprint import SkyRectangle, compute_directions
from largerecon.tables.fiducial import create_distances

DISTANCES = create_distances()
PATCH = {"ra": (-12, 12), "dec": (20, 40), "zrange": (0.2, 0.3), "randoms_per_tracer": 2}
FALLING_NZ = [(0.2, 1e-3), (0.3, 2e-4)]
BOXSIZE, ORIGIN = np.array([100.0, 120.0, 300.0]), np.array([-50.0, 0.0, 10.0])


def compute_waves(x, y, z):
    """A periodic field with one long and one short mode."""
    return np.sin(2 * np.pi * (x / 100 - 2 * y / 120 + z / 300) + 0.3), np.cos(2 * np.pi * 7 * x / 100) + 0 * y * z


def create_field(values, grid):
    return xr.DataArray(values, {name: grid.get_coordinates(axis) for axis, name in enumerate("xyz")}, ("x", "y", "z"))


def get_nodes(grid):
    return np.ix_(*map(grid.get_coordinates, range(3)))


@pytest.fixture(scope="module")
def box():
    """Unclustered tracers at n = 2e-3."""
    rng, count = np.random.default_rng(0), 7200
    position, velocity = ORIGIN + BOXSIZE * rng.random((count, 3)), rng.normal(0, 300, (count, 3))
    extra = {"index": np.arange(count), "satellite": rng.random(count) < 0.2}
    mass = 1e12 * (1 + rng.permutation(count))
    return lr.Catalog(position, BOXSIZE, None, velocity, mass, ORIGIN, 1.0, space="real", omega_m=0.3, extra=extra)


@pytest.fixture(scope="module")
def linear():
    grid = Grid.create((16, 15, 10), BOXSIZE, ORIGIN)
    return create_field(sum(compute_waves(*get_nodes(grid))), grid)


def compute_volume(ra_width, dec, zrange):
    radial = np.diff(DISTANCES.compute_distance(zrange) ** 3) / 3
    return np.radians(ra_width) * np.ptp(np.sin(np.radians(dec))) * radial


def assert_poisson(observed, expected):
    assert (abs(observed - expected) < 4 * np.sqrt(expected)).all()


def test_tracers_are_copies_of_the_box_shifted_along_the_radius(box):
    mock = lr.make_cut_sky(box, seed=1, **PATCH, density=5e-4, observer=(5, 6, 7))
    rows, position = mock.data.extra["index"], mock.data.position
    direction = position / np.linalg.norm(position, axis=1, keepdims=True)
    shift = (box.velocity[rows] * direction).sum(1, keepdims=True) * 2 / (100 * (0.3 * 8 + 0.7) ** 0.5)
    periods = (position - shift * direction + (5, 6, 7) - box.position[rows]) / BOXSIZE
    np.testing.assert_allclose(periods, periods.round(), atol=1e-7)
    np.testing.assert_array_equal(mock.data.mass, box.mass[rows])
    assert (mock.data.redshift, mock.data.space, mock.data.boxsize) == (1.0, "redshift", None)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.floats(-180, 360), st.floats(10, 360), st.floats(-90, 70), st.floats(20, 180), st.sampled_from([0, 0.06]))
def test_skipping_tiles_loses_no_tracer(box, ra_min, ra_width, dec_min, dec_width, z_min):
    box, dec = box.take(slice(300)), (dec_min, min(dec_min + dec_width, 90))
    options = {"ra": (ra_min, ra_min + ra_width - 1e-9), "dec": dec, "zrange": (z_min, 0.1), "randoms_per_tracer": 1}
    mock = lr.make_cut_sky(box, seed=0, **options, density=box.density, observer=(1, 2, 3))
    offsets = (np.indices((9, 9, 5)).reshape(3, -1).T - (4, 4, 2)) * BOXSIZE
    position = box.position - (1, 2, 3) + offsets[:, None]
    factor = 2 / (100 * 3.1**0.5) * (position * box.velocity).sum(-1) / (position**2).sum(-1)
    ra, declination, z = DISTANCES.to_sky((position * (1 + factor[..., None])).reshape(-1, 3)).T
    inside = ((ra - ra_min) % 360 < ra_width) & (declination > dec[0]) & (declination < dec[1])
    np.testing.assert_allclose(np.sort(mock.data_table["Z"]), np.sort(z[inside & (z > z_min) & (z < 0.1)]))


def test_only_tiles_near_the_survey_are_visited(box, monkeypatch):
    calls, observe_rows = [], tiling._observe_rows
    monkeypatch.setattr(tiling, "_observe_rows", lambda *args: calls.append(1) or observe_rows(*args))
    lr.make_cut_sky(box, seed=0, ra=(10, 12), dec=(0, 2), zrange=(1, 1.05), density=1e-4)
    assert len(calls) < 60  # of 60,000 in the enclosing cube


@pytest.mark.parametrize("thinning", ["random", "mass"])
def test_weighted_counts_follow_nz(box, thinning):
    mock = lr.make_cut_sky(box, seed=1, **PATCH, nz=FALLING_NZ, completeness=(0.8, 1), p0=5000, thinning=thinning)
    edges = np.linspace(0.2, 0.3, 6)
    expected = compute_volume(24, PATCH["dec"], edges) * np.interp(edges[:-1] + 0.01, *np.transpose(FALLING_NZ))
    data, randoms = mock.data_table, mock.randoms_table
    assert_poisson(np.histogram(data["Z"], edges, weights=data["WEIGHT"])[0], expected)
    assert_poisson(np.histogram(randoms["Z"], edges)[0], expected / expected.sum() * 2 * len(mock.data))
    np.testing.assert_allclose(data["NX"] * data["WEIGHT_COMP"], np.interp(data["Z"], *np.transpose(FALLING_NZ)))
    np.testing.assert_allclose(mock.data.weight, data["WEIGHT_COMP"] / (1 + 5000 * data["NX"]))
    np.testing.assert_allclose(mock.randoms.weight, 1 / (1 + 5000 * randoms["NX"]))
    assert 1 <= data["WEIGHT_COMP"].min() < 1.02 and 1.22 < data["WEIGHT_COMP"].max() <= 1.25
    rank_fraction = 1 - mock.data.mass / box.mass.max()
    assert (rank_fraction < data["NX"] * data["WEIGHT_COMP"] / 2e-3).all() == (thinning == "mass")


@pytest.mark.parametrize("thinning", ["random", "mass"])
def test_the_weights_of_a_box_have_a_mean_of_one_at_each_redshift(box, thinning):
    mock = lr.make_cut_sky(box.select(weight="mass"), seed=1, **PATCH, nz=FALLING_NZ, thinning=thinning)
    weight, is_near = mock.data_table["WEIGHT"], mock.data_table["Z"] < 0.25
    assert (weight[is_near].mean(), weight[~is_near].mean()) == pytest.approx((1, 1), abs=0.03)
    assert np.corrcoef(weight, mock.data.mass)[0, 1] > 0.8


def test_holes_have_their_radius_and_depend_on_the_footprint_seed_alone(box):
    options = PATCH | {"density": 1e-3, "holes": 1, "hole_radius": 2.0, "footprint_seed": 3}
    centre = compute_directions(*SkyRectangle(-12, 24, 20, 40).draw_points(1, np.random.default_rng([3, 6])))[0]
    first, repeat, second = (lr.make_cut_sky(box, seed=seed, **options) for seed in (1, 1, 2))
    for table in (first.data_table, first.randoms_table, second.data_table):
        angle = np.degrees(np.arccos(compute_directions(table["RA"], table["DEC"]) @ centre))
        assert 2 < angle.min() < 2.05
    np.testing.assert_array_equal(first.data.position, repeat.data.position)
    np.testing.assert_array_equal(first.randoms.position, repeat.randoms.position)
    assert not np.allclose(first.observer, second.observer)


def test_nz_may_be_a_function_a_file_or_a_name(box, tmp_path):
    np.savetxt(tmp_path / "nz.txt", [[0.225, 0.2, 0.25, 4e-4, 9, 9], [0.275, 0.25, 0.3, 4e-4, 9, 9]])
    for nz, expected in [(lambda z: 0 * z + 3e-4, 3e-4), (tmp_path / "nz.txt", 4e-4), ("desi-bgs", 5e-4)]:
        np.testing.assert_allclose(lr.make_cut_sky(box, seed=0, **PATCH, nz=nz).data_table["NX"], expected)
    table = lr.make_cut_sky(box, seed=0, ra=(0, 2), dec=(0, 2), preset="desi-qso", density=1e-4).data_table
    assert (table["Z"].min(), table["Z"].max(), table["NX"].max() * 1e4) == pytest.approx((0.8, 2.1, 1), abs=0.03)
    np.testing.assert_allclose(table["WEIGHT_FKP"], 1 / (1 + 6000 * table["NX"]))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("cell", "has_short_mode"), [(7.0, True), (7.3, False)])
def test_the_linear_field_is_interpolated_exactly_below_the_nyquist_frequency(box, linear, lazy, cell, has_short_mode):
    mock = lr.make_cut_sky(box, seed=0, **PATCH, density=1e-5, linear=linear, observer=(5, 6, 7))
    grid = Grid.create((40, 70, 9), np.multiply((40, 70, 9), cell), (503.3, -211.0, 40.0))
    x, y, z = get_nodes(grid)
    long_mode, short_mode = compute_waves(x + 5, y + 6, z + 7)
    result = mock.get_linear(create_field(np.zeros(grid.shape), grid), lazy=lazy)
    assert (result.chunks is not None) == lazy
    np.testing.assert_allclose(result, long_mode + has_short_mode * short_mode, atol=1e-5)


def test_the_linear_field_on_its_own_mesh_is_unchanged(box, linear):
    noise = linear.copy(data=np.random.default_rng(0).standard_normal(linear.shape))
    mock = lr.make_cut_sky(box, seed=0, **PATCH, density=1e-5, linear=noise, observer=0)
    np.testing.assert_allclose(mock.get_linear(noise), noise, atol=1e-5)


def test_the_linear_field_is_written_in_bounded_memory(box, linear, tmp_path):
    options = PATCH | {"density": 1e-5, "linear": linear}
    lr.make_cut_sky(box, tmp_path / "imports", seed=0, **options, nmesh=8)
    tracemalloc.start()
    lr.make_cut_sky(box, tmp_path, seed=0, **options, nmesh=(320, 320, 128))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 320 * 320 * 128 / 3


def test_files_give_the_same_catalogs_and_mesh_and_are_not_replaced(box, linear, tmp_path, monkeypatch):
    monkeypatch.setattr(cut_sky_files, "FITS_BATCH_ROWS", 5000)
    options = PATCH | {"preset": "desi-bgs", "completeness": (0.7, 1), "holes": 5, "linear": linear, "cellsize": 15}
    mock = lr.make_cut_sky(box, tmp_path, seed=1, **options)
    paths = [tmp_path / f"BGS_NGC_{name}" for name in ("0_clustering.ran.fits", "clustering.dat.fits", "linear.zarr")]
    assert sorted(tmp_path.iterdir()) == paths
    data, randoms, parameters = lr.read_survey(paths[1], paths[0], preset="desi-bgs")
    for catalog, expected in ((data, mock.data), (randoms, mock.randoms)):
        for name, column in expected.columns.items():
            np.testing.assert_array_equal(catalog.columns[name], column)
    with fits.open(paths[1]) as file:
        file.verify("exception")
        for name, column in mock.data.extra.items():
            np.testing.assert_array_equal(file["LSS"].data[name.upper()], column)
    run = lr.paint(data, randoms=randoms, cellsize=15, smoothing_radius=parameters["smoothing_radius"])
    xr.testing.assert_allclose(lr.read_linear(paths[2]), mock.get_linear(run), atol=1e-5)

    with pytest.raises(lr.InputError, match="overwrite"):
        lr.make_cut_sky(box, tmp_path, seed=2, **options)
    with pytest.raises(lr.InputError, match="is the input"):
        lr.make_cut_sky(box, tmp_path, seed=2, preset="desi-bgs", randoms=paths[0], overwrite=True)
    other = lr.make_cut_sky(box, tmp_path, seed=2, **options, overwrite=True)
    assert len(Table.read(paths[1])) == len(lr.read_catalog(paths[2])) == len(other.data) != len(data)


@pytest.mark.parametrize("has_nx", [True, False])
def test_a_selection_is_copied_from_randoms(box, tmp_path, has_nx):
    def compute_completeness(ra, dec):
        return np.where(ra > 180, 0.5, 1.0) * ((abs(ra - 6) > 3) | (abs(dec - 30) > 3))

    options = PATCH | {"nz": FALLING_NZ, "completeness": compute_completeness, "p0": 3000, "randoms_per_tracer": 20}
    original = lr.make_cut_sky(box, seed=1, **options)
    table = Table(original.randoms_table)
    if not has_nx:  # as in BOSS, where the randoms' own density follows the completeness
        table = table[np.random.default_rng(0).random(len(table)) < compute_completeness(table["RA"], table["DEC"])]
        table["WEIGHT_FKP"] = 1 / (1 + 3000 * np.interp(table["Z"], *np.transpose(FALLING_NZ)))
        del table["NX"]
    paths = [tmp_path / "0.fits", tmp_path / "1.fits"]
    table[:5000].write(paths[0]), table[5000:].write(paths[1])
    copy = lr.make_cut_sky(box, seed=2, randoms=paths, density=None if has_nx else 1e-3).data_table
    ra, dec, z = copy["RA"], copy["DEC"], copy["Z"]
    assert not ((abs(ra - 6) < 2.5) & (abs(dec - 30) < 2.5)).any()
    for name, edges in {"RA": [0, 12, 348, 360], "DEC": [20, 30, 40], "Z": [0.2, 0.23, 0.27, 0.3]}.items():
        observed, expected = (np.histogram(columns[name], edges)[0] for columns in (copy, original.data_table))
        np.testing.assert_allclose(observed, expected, rtol=0.08 if has_nx else 0.15)
    assert np.median(copy["WEIGHT_COMP"][ra > 180]) == pytest.approx(2, rel=0.1)
    density = copy["NX"] if has_nx else np.interp(z, *np.transpose(FALLING_NZ))
    np.testing.assert_allclose(copy["WEIGHT_FKP"], 1 / (1 + 3000 * density), rtol=0.02)
    if not has_nx:
        with pytest.raises(lr.InputError, match="no column NX or NZ"):
            lr.make_cut_sky(box, seed=2, randoms=paths)


def test_a_simulated_survey_passes_the_checks_and_correlates_with_its_truth(tmp_path, capsys):
    store, directory = tmp_path / "box.zarr", tmp_path / "mock"
    lr.simulate(store, boxsize=100, nparticles=48, steps=4, seed=1)
    selection = ["--ra=-8,8", "--dec", "0,16", "--zrange", "0.25,0.32", "--density", "3e-4", "--holes", "4"]
    mesh = ["--preset", "desi-bgs", "--cellsize", "8"]
    assert (
        main(["cutsky", str(store), str(directory), "--seed", "1", *selection, "--completeness", "0.8,1", *mesh]) == 0
    )
    randoms, data, truth = map(str, sorted(directory.iterdir()))
    catalogs = lr.read_survey(data, randoms, preset="desi-bgs")
    run = lr.reconstruct(catalogs.data, randoms=catalogs.randoms, **catalogs.parameters, cellsize=8)
    run["footprint"] = (run.delta_g != 0).astype("f4")
    score = lr.compare(run.delta_rec, lr.read_linear(truth), mask=run.footprint, edges=[0.05, 0.15])
    assert score.r > 0.5
    run.to_zarr(tmp_path / "run.zarr", consolidated=False)
    assert main(["evaluate", str(tmp_path / "run.zarr"), truth, "--dk", "0.1", "--kmax", "0.2"]) == 0
    assert f"{score.r.item():.5g}" in capsys.readouterr().out
    assert main(["cutsky", str(store), str(tmp_path / "copy"), "--seed", "2", "--randoms", randoms, *mesh]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"density": 3e-3}, "above the box's density of 0.002"),
        ({"density": None}, "needs a number density"),
        ({"density": 1e-12}, "contains no tracer"),
        ({"zrange": None}, "needs zrange"),
        ({"zrange": (0.1, 0.3), "nz": FALLING_NZ}, "nz covers z from 0.2"),
        ({"nz": lambda z: -z}, "none negative"),
        ({"nz": "absent.txt"}, "absent.txt cannot be read"),
        ({"nz": [1, 2, 3]}, "rows of z and n"),
        ({"ra": None}, "needs a footprint"),
        ({"ra": (350, 10)}, "minimum first"),
        ({"dec": (0, 100)}, "−90 to 90"),
        ({"completeness": 90}, "at most 1"),
        ({"completeness": lambda ra, dec: ra}, "from 0 to 1"),
        ({"randoms": lr.Catalog(np.ones((9, 3)))}, "omit ra, dec"),
        ({"randoms": lr.Catalog(np.ones((9, 3))), "ra": None, "dec": None}, "needs 1000 randoms"),
        ({"cellsize": 5}, "only to the files"),
        ({"linear": create_field(np.zeros((4, 4, 4)), Grid.create(4, 100))}, "linear has the boxsize"),
        ({"ra": (0, 360), "zrange": (0, 9), "randoms_per_tracer": 1000}, "of memory"),
    ],
)
def test_invalid_options_are_refused(box, options, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.make_cut_sky(box, **PATCH | {"seed": 0, "density": 1e-4} | options)


def test_a_box_must_be_in_real_space_and_have_velocities(box):
    options = PATCH | {"seed": 0, "density": 1e-4}
    for catalog, cause in [(box.to_redshift_space(), "real space"), (replace(box, velocity=None), "velocity")]:
        with pytest.raises(lr.InputError, match=cause):
            lr.make_cut_sky(catalog, **options)
    mock = lr.make_cut_sky(replace(box, velocity=None), **options, space="real")
    with pytest.raises(lr.InputError, match="give linear="):
        mock.get_linear(Grid.create(4, 100))
