from dataclasses import replace

import numpy as np
import pytest
import reference

import largerecon as lr
from largerecon.catalog.channels import WEIGHT_CHANNELS, WeightChannel
from largerecon.catalog.particles import UniformRandoms
from largerecon.grid import Grid

SHAPE = (36, 27, 32)
USUAL = {"nmesh": SHAPE, "bias": 1.7, "f": 0.8, "smoothing_radius": 12}


@pytest.mark.parametrize(("los", "boost"), [("x", 0.8), ("z", 0.0), ((1, 1, 0), 0.4)])
def test_a_plane_wave_gives_the_zeldovich_displacement(los, boost):
    """δ = A cos kx has Ψ = −A sin(kx) / k, divided by b (1 + βμ²) and smoothed."""
    position = reference.compute_node_positions((32, 4, 4), np.full(3, 400.0), 0).reshape(-1, 3)
    k = 2 * np.pi / 200
    catalog = lr.Catalog(position, 400.0, weight=1 + 0.3 * np.cos(k * position[:, 0]))
    field = lr.displacement(catalog, nmesh=(32, 4, 4), bias=2.0, f=0.8, los=los)
    expected = -0.3 * np.sin(k * position[:, 0]) / k * np.exp(-50 * k**2) / (2 + boost)
    np.testing.assert_allclose(lr.shifts(field, position, "disp"), np.outer(expected, [1, 0, 0]), atol=1e-4)


@pytest.mark.parametrize(
    ("los", "vector", "convention", "niterations"),
    [
        ("z", (0, 0, 1), "recsym", 3),
        ("x", (1, 0, 0), "reciso", 1),
        ((1, -2, 2), (1, -2, 2), "RecSym", None),
        ("y", (0, 1, 0), "recsym", 0),
        ("local", None, "recsym", 3),
        ("local", None, "reciso", None),
    ],
)
def test_shifts_and_field_match_a_plain_iteration(clustered, los, vector, convention, niterations):
    run = lr.reconstruct(clustered, los=los, convention=convention, niterations=niterations, **USUAL)
    passes = 22 if niterations is None else niterations
    shifts, field = reference.reconstruct_box(clustered, SHAPE, 1.7, 0.8, vector, 12, passes, convention != "reciso")
    assert abs(shifts).max() > 5
    np.testing.assert_allclose(lr.shifts(run, clustered.position), shifts, atol=1e-3)
    np.testing.assert_allclose(run.delta_rec, field, atol=2e-3)


@pytest.mark.parametrize("radius", [0, 5, 25])
def test_the_cut_in_k_follows_the_smoothing_radius(clustered, radius):
    field = lr.displacement(clustered, nmesh=(45, 37, 41), bias=2, smoothing_radius=radius)
    shifts, _ = reference.reconstruct_box(clustered, (45, 37, 41), 2, 0, (0, 0, 1), radius, 0)
    np.testing.assert_allclose(lr.shifts(field, clustered.position), shifts, atol=2e-4)


@pytest.mark.parametrize("name", ["box_real", "box_rsd", "box_noncubic"])
def test_shifts_match_pyrecon(shared, name):
    case = np.load(shared / "pyrecon" / f"{name}.npz")
    position, origin = case["data_positions"], case["boxcenter"] - case["boxsize"] / 2
    catalog = lr.Catalog(position, case["boxsize"], case["data_weights"], origin=origin)
    options = {key: case[key] for key in ("nmesh", "bias", "f", "smoothing_radius")} | {"los": str(case["los"])}
    iterated, converged = (lr.displacement(catalog, niterations=n, **options) for n in (3, None))
    np.testing.assert_allclose(lr.shifts(iterated, position), case["shifts_disp_rsd"], atol=1e-4)
    np.testing.assert_allclose(lr.shifts(iterated, position, "disp"), case["shifts_disp"], atol=1e-4)
    np.testing.assert_allclose(lr.shifts(converged, position), case["shifts_disp_rsd_converged"], atol=1e-4)


def test_the_parts_of_a_shift_add_up(clustered):
    field = lr.displacement(clustered, los="y", **USUAL)
    disp, rsd, both = (lr.shifts(field, clustered.position, part) for part in ("disp", "rsd", "disp+rsd"))
    np.testing.assert_allclose(rsd, disp * [0, 0.8, 0], atol=1e-5)
    np.testing.assert_allclose(disp + rsd, both, atol=1e-5)
    assert lr.shifts(field, np.empty((0, 3))).shape == (0, 3)


def test_translating_by_whole_cells_rolls_the_fields(clustered):
    run = lr.reconstruct(clustered, **USUAL)
    step = np.array([3, -2, 5])
    moved = replace(clustered, position=clustered.position + step * clustered.boxsize / SHAPE)
    np.testing.assert_allclose(
        lr.reconstruct(moved, **USUAL).delta_rec, np.roll(run.delta_rec, step, (0, 1, 2)), atol=1e-3
    )
    np.testing.assert_allclose(run.z[[0, -1]], [-300, -110 - 190 / 32])


def test_uniform_randoms_are_poisson_and_the_same_for_any_block():
    grid = Grid.create((20, 13, 8), 100.0)
    randoms = UniformRandoms(grid, 2e5, seed=3)
    points = np.concatenate(list(randoms.iterate_points(grid.block)))
    counts, _ = np.histogramdd(reference.decode_points(points, grid), 10, [(0, 100)] * 3)
    assert len(points) == randoms.total_weight
    assert counts.var() / counts.mean() == pytest.approx(1, abs=0.15)
    halves = [np.concatenate(list(randoms.iterate_points(block))) for block in grid.block.split((16, 13, 8))]
    np.testing.assert_array_equal(np.concatenate(halves), points)


def test_uniform_randoms_add_their_shot_noise_to_the_lattice(clustered):
    lattice, first, again, other = (
        lr.reconstruct(clustered, randoms=randoms, seed=seed, **USUAL).delta_rec
        for randoms, seed in (("lattice", 0), (20, 0), (20, 0), (20, 1))
    )
    np.testing.assert_array_equal(first, again)
    assert abs(first - other).max() > 0.1
    variance = (2 / 3) ** 3 * np.prod(SHAPE) / (20 * len(clustered)) / 1.7**2
    assert float((first - lattice).var()) == pytest.approx(variance, rel=0.05)


def test_padding_that_is_too_thin_fails_the_weight_check(clustered, monkeypatch, tmp_path):
    monkeypatch.setattr("largerecon.catalog.painting._compute_padding", lambda *_: (0, 0, 0))
    with pytest.raises(RuntimeError, match="painted a weight"):
        lr.reconstruct(clustered, store=tmp_path / "a.zarr", chunks=8, engine=lr.Threads(4), **USUAL)


def test_shifts_larger_than_the_box_still_land(clustered, tmp_path):
    options = USUAL | {"bias": 0.05, "f": 0.0}
    run = lr.reconstruct(clustered, **options)
    assert abs(run.displacement).max() > 210
    stored = lr.reconstruct(clustered, store=tmp_path / "a.zarr", chunks=16, engine=lr.Threads(4), **options)
    np.testing.assert_allclose(stored.delta_rec, run.delta_rec, atol=0.05)


def test_only_weight_is_painted_and_inputs_are_not_changed(clustered):
    position, mass = clustered.position.astype(">f4"), np.linspace(1e13, 1e15, len(clustered))
    before = position.copy()
    position.flags.writeable = mass.flags.writeable = False
    plain, massive, weighted, scaled = (
        lr.reconstruct(lr.Catalog(position, clustered.boxsize, origin=clustered.origin, **columns), **USUAL)
        for columns in ({}, {"mass": mass}, {"mass": mass, "weight": mass}, {"weight": mass / 1e14})
    )
    np.testing.assert_array_equal(position, before)
    np.testing.assert_array_equal(plain.delta_rec, massive.delta_rec)
    np.testing.assert_allclose(weighted.delta_rec, scaled.delta_rec, atol=1e-4)
    assert [run.weighting for run in (massive, weighted, scaled)] == ["number", "mass", "other"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bias": 0}, "bias must be positive"),
        ({"bias": np.nan}, "bias must be finite"),
        ({"f": -1}, "f must be at least 0"),
        ({"nmesh": 5000}, "limit of 4096"),
        ({"nmesh": (8, 8)}, "one value or three"),
        ({"nmesh": 8.5}, "whole number"),
        ({"cellsize": 4}, "not both"),
        ({"nmesh": 4096}, "disk|memory"),
        ({"los": "w"}, "los must be"),
        ({"los": (0, 0, 0)}, "length of los"),
        ({"convention": "iso"}, "recsym, reciso"),
        ({"randoms": 1e7}, "at most"),
        ({"randoms": np.zeros((5, 3))}, "Catalog"),
        ({"memory": "lots"}, "memory must be"),
        ({"memory": "100MB"}, "needs .* of memory"),
        ({"engine": "spark"}, "engine must be"),
    ],
)
def test_bad_parameters_are_refused_and_leave_nothing(clustered, tmp_path, options, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.reconstruct(clustered, store=tmp_path / "a.zarr", **USUAL | options)
    assert not list(tmp_path.iterdir())


def test_the_catalogues_space_is_respected(halos):
    with pytest.raises(lr.InputError, match=r"to_redshift_space \(--to-redshift-space\)"):
        lr.reconstruct(replace(halos, space="real"), **USUAL)
    with pytest.raises(lr.InputError, match="shifted along x"):
        lr.reconstruct(halos.to_redshift_space("x"), los="z", **USUAL)
    assert lr.displacement(halos.to_redshift_space("x"), **USUAL).los == "x"


@pytest.mark.parametrize("stored", [False, True])
def test_a_registered_weight_channel_is_painted_with_the_same_shifts(clustered, monkeypatch, tmp_path, stored):
    monkeypatch.setitem(WEIGHT_CHANNELS, "left", WeightChannel(("side",), lambda side: 1.0 * (side < 0.5)))
    monkeypatch.setitem(WEIGHT_CHANNELS, "right", WeightChannel(("side",), lambda side: 1.0 * (side >= 0.5)))
    side, options = np.random.default_rng(0).random(len(clustered)), USUAL | {"store": tmp_path if stored else None}
    run = lr.reconstruct(replace(clustered, extra={"side": side}), **options)
    fraction = clustered.weight[side < 0.5].sum() / clustered.weight.sum()
    np.testing.assert_allclose(
        fraction * run.delta_rec_left + (1 - fraction) * run.delta_rec_right, run.delta_rec, atol=1e-4
    )
    assert abs(run.delta_rec_left - run.delta_rec_right).max() > 1
    assert set(lr.reconstruct(clustered, overwrite=True, **options)) == {"delta_g", "displacement", "delta_rec"}
