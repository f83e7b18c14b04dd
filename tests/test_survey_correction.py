"""A survey's footprint and mean density, and its correction."""

import numpy as np
import pytest
import reference

import largerecon as lr
from largerecon.engine import Threads
from largerecon.engine.computation import Computation
from largerecon.engine.field import Field
from largerecon.engine.store import Workspace
from largerecon.grid import Grid
from largerecon.line_of_sight import compute_radial_gradient
from largerecon.networks import inference, tiling

CENTER, RADIUS, HOLE_RADIUS = np.array([500.0, -250.0, 750.0]), 170, 25
PARAMETERS = {"bias": 1.8, "f": 0.7629, "smoothing_radius": 10, "cellsize": 250 / 64}
BINS = {"dk": 0.05, "kmax": 0.5}


def compute_edge_distance(position):
    """Positive inside a sphere that has a hole along z."""
    offset = position - CENTER
    return np.minimum(RADIUS - np.linalg.norm(offset, axis=-1), np.hypot(offset[..., 0], offset[..., 1]) - HOLE_RADIUS)


def get_node_positions(run):
    return np.stack(np.meshgrid(run.x, run.y, run.z, indexing="ij"), -1)


@pytest.fixture(scope="module")
def catalogs(halos):
    """Tiles of the packaged box with radial distortions, on a mesh whose nodes are those of its linear field."""
    corners = CENTER + 250 * (np.array(list(np.ndindex(2, 2, 2))) - 1)
    position, velocity = (halos.position + corners[:, None]).reshape(-1, 3), np.tile(halos.velocity, (8, 1))
    direction = reference.normalize_vectors(position)
    position += direction * np.sum(velocity * direction, 1, keepdims=True) * 1.5 / 132.44
    randoms = CENTER + np.random.default_rng(0).uniform(-250, 250, (20 * len(position), 3))
    data = lr.Catalog(position[compute_edge_distance(position) > 0], 104 * 250 / 64, origin=CENTER - 52 * 250 / 64)
    return data, lr.Catalog(randoms[compute_edge_distance(randoms) > 0])


@pytest.fixture(scope="module")
def survey(catalogs):
    return lr.correct(lr.reconstruct(catalogs[0], randoms=catalogs[1], los="local", **PARAMETERS))


def test_the_footprint_follows_the_edges_and_holes(survey):
    distance = compute_edge_distance(get_node_positions(survey))
    assert survey.footprint.values[distance > 0].mean() > 0.998
    assert survey.footprint.values[distance < -8].max() == 0
    np.testing.assert_array_equal(survey.delta_lin.isnull(), survey.footprint == 0)


def test_sparse_randoms_leave_no_holes_in_the_footprint(catalogs):
    data, randoms = catalogs[0].take(slice(None, None, 10)), catalogs[1].take(slice(None, None, 20))
    run = lr.reconstruct(data, randoms=randoms, los="local", **PARAMETERS | {"smoothing_radius": 15, "cellsize": 8})
    distance = compute_edge_distance(get_node_positions(run))
    assert run.footprint.values[distance > 0].mean() > 0.99
    assert run.footprint.values[distance < -15].max() == 0


def test_the_mean_density_counts_tracers_whatever_their_weights(catalogs):
    def add_weights(catalog):
        return lr.Catalog(catalog.position, weight=(np.linalg.norm(catalog.position, axis=1) / 900) ** 4)

    run = lr.reconstruct(add_weights(catalogs[0]), randoms=add_weights(catalogs[1]), **PARAMETERS | {"cellsize": 8})
    position = get_node_positions(run)
    is_inner, is_near = compute_edge_distance(position) > 30, np.linalg.norm(position, axis=-1) < 935
    for half in (is_near, ~is_near):
        assert run.mean_density.values[is_inner & half].mean() == pytest.approx(5e-4, rel=0.06)
    assert 0.75 * 5e-4 < run.density < 5e-4  # the edges lower it
    assert run.randoms_per_tracer == pytest.approx(20, rel=0.05)


def test_the_correction_beats_standard_reconstruction_in_the_footprint(survey, truth):
    linear = survey.delta_rec.copy(data=truth.values[np.ix_(*[(np.arange(104) - 52) % 64] * 3)])
    standard, corrected = (
        lr.compare(survey[name], linear, mask=survey.footprint, **BINS).r for name in ("delta_rec", "delta_lin")
    )
    assert (corrected > standard - 0.005).all()
    assert corrected.sel(k=0.3) > standard.sel(k=0.3) + 0.13


def test_tiles_outside_the_footprint_are_skipped_and_the_others_are_seamless(catalogs, tmp_path, monkeypatch):
    options = PARAMETERS | {"randoms": catalogs[1], "los": "local", "cellsize": 7.8125}
    expected = lr.correct(lr.reconstruct(catalogs[0], **options))
    predict_array, corners = inference.predict_array, []

    def record_corner(network, run, fields, corner, **options):
        corners.append(corner)
        return predict_array(network, run, fields, corner, **options)

    monkeypatch.setattr(inference, "predict_array", record_corner)
    monkeypatch.setattr(tiling, "CPU_TILES", (52,))
    stored = lr.reconstruct_and_correct(catalogs[0], tmp_path / "a.zarr", chunks=(27, 51, 52), **options)
    np.testing.assert_allclose(stored.delta_lin, expected.delta_lin, atol=1e-4)
    assert len(corners) == 2  # of four windows

    stored.to_zarr(tmp_path / "copy.zarr", consolidated=False)  # which omits the chunks that are all NaN
    copy = lr.open_run(tmp_path / "copy.zarr")
    assert lr.compare(copy.delta_lin, expected.delta_lin, mask=copy.footprint, dk=0.05, kmax=0.3).r.min() > 0.999


def test_a_model_chooses_a_cell_that_it_accepts(catalogs, tmp_path):
    data = lr.Catalog(catalogs[0].position)
    run = lr.reconstruct_and_correct(data, tmp_path / "a", randoms=catalogs[1], bias=1.8, f=0.76, smoothing_radius=30)
    assert run.boxsize[0] / run.nmesh[0] == pytest.approx(8)


def test_an_overwrite_replaces_a_surveys_own_variables(catalogs, halos, tmp_path):
    options = {"bias": 1.8, "nmesh": 16, "store": tmp_path / "a.zarr", "overwrite": True}
    for smoothing_radius in (10, 15):
        run = lr.reconstruct(catalogs[0], randoms=catalogs[1], smoothing_radius=smoothing_radius, **options)
    assert run.smoothing_radius == 15
    lr.reconstruct(halos, **options)
    assert not {"footprint", "mean_density"} & {path.name for path in options["store"].iterdir()}


def test_a_survey_of_an_earlier_release_is_refused_with_the_remedy(survey):
    earlier = survey.drop_vars(["footprint", "mean_density", "delta_lin"])
    earlier.attrs = {key: value for key, value in survey.attrs.items() if key != "density"}
    with pytest.raises(lr.InputError, match="reconstruct it again"):
        lr.correct(earlier)


@pytest.mark.parametrize("direction", [(0.0, 0.0, 0.0), (1.0, 0.0, 0.0), (0.48, -0.6, 0.64)])
def test_the_radial_gradient_of_a_linear_vector_field(direction):
    grid, matrix = Grid.create((8, 9, 10), (24, 36, 50), (-40, 10, 25)), np.random.default_rng(0).normal(size=(3, 3))
    position = reference.compute_node_positions(grid.shape, np.array(grid.boxsize), grid.origin)
    computation = Computation(Threads(1), Workspace(), grid, grid.shape)
    vector = Field.wrap(computation, np.moveaxis(position @ matrix, -1, 0).astype("f4"))
    block = grid.block.pad([-1] * 3)
    compute_radial_gradient(vector, direction, -0.4).read(block, values := np.empty(block.shape, "f4"))
    r = reference.normalize_vectors(np.array(direction) if any(direction) else position[block.slices])
    expected = -0.4 * np.einsum("...i,ij,...j", r, matrix, r)
    np.testing.assert_allclose(values, np.broadcast_to(expected, block.shape), atol=1e-4)


def test_a_distant_survey_is_corrected_as_with_a_fixed_line_of_sight(survey):
    """This ties the local line of sight, which training never uses, to the fixed one."""
    direction = reference.normalize_vectors(CENTER)
    part = survey.drop_vars("delta_lin")
    distant = lr.correct(part.assign_attrs(origin=(survey.origin + 1e5 * direction).tolist()))
    fixed = lr.correct(part.assign_attrs(los=direction.tolist()))
    assert abs(distant.delta_lin - fixed.delta_lin).max() < 0.01 < abs(survey.delta_lin - fixed.delta_lin).max()
