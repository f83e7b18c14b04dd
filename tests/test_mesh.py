import errno

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core.caching import IndexDataCacheFile

import largerecon as lr
from largerecon.backends import cic
from largerecon.backends.points import compile_kernel, encode_points, list_tile_ranges, sort_by_tile
from largerecon.engine.store import read_block
from largerecon.grid import Block, Grid

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
shapes = st.tuples(*[st.integers(2, 21)] * 3)


def test_one_particle_shares_its_weight_by_distance():
    delta = lr.paint(lr.Catalog([[12.5, 30.0, 75.0]], 80.0), nmesh=8).delta_g.values
    weights = (delta + 1) / 8**3
    expected = np.zeros((8, 8, 8))
    expected[1, 3, [7, 0]], expected[2, 3, [7, 0]] = 0.375, 0.125
    np.testing.assert_allclose(weights, expected, atol=1e-6)


@quick
@given(shapes, st.integers(0, 1000))
def test_painting_and_reading_match_the_plain_formula(shape, seed):
    rng = np.random.default_rng(seed)
    box, origin = rng.uniform(50, 200, 3), rng.uniform(-300, 300, 3)
    position, weight = origin + box * rng.uniform(-0.1, 1.1, (200, 3)), rng.uniform(0.1, 2, 200)
    delta = lr.paint(lr.Catalog(position, box, weight, origin=origin), nmesh=shape).delta_g
    np.testing.assert_allclose(delta, reference.compute_contrast(position, weight, box, origin, shape), atol=1e-4)

    grid, values, out = Grid.create(shape, box, origin), rng.normal(size=(3, *shape)), np.empty((3, 200), "f4")
    cic.interpolate_points(cic.wrap_vector_field(values, grid.block, grid), encode_points(position, grid), out)
    np.testing.assert_allclose(out, [reference.interpolate_cic(v, position, box, origin) for v in values], atol=1e-5)


@pytest.mark.parametrize("edge", [0.0, 8000.0, -1e-9, -1e-5, np.nextafter(np.float32(8000), np.float32(0))])
def test_positions_at_the_edges_wrap(edge):
    delta = lr.paint(lr.Catalog(np.full((1, 3), edge, "f4"), 8000.0), nmesh=10).delta_g.values
    assert delta[0, 0, 0] == pytest.approx(999, rel=1e-5)
    assert abs(delta.mean()) < 1e-6


def test_the_far_corner_of_the_largest_mesh_is_as_precise_as_the_origin():
    grid = Grid.create(4096, 16000.0)
    position = 16000 - np.random.default_rng(0).random((100, 3))
    assert abs(reference.decode_points(encode_points(position, grid), grid) - position).max() < 4e-6


@quick
@given(shapes, st.tuples(*[st.integers(-50, 30)] * 3), st.tuples(*[st.integers(1, 45)] * 3))
def test_blocks_wrap_any_number_of_times(shape, lo, size):
    mesh = np.arange(np.prod(shape)).reshape(shape)
    block = Block(lo, tuple(np.add(lo, size).tolist()))
    indices = (np.arange(a, b) % n for a, b, n in zip(block.lo, block.hi, shape, strict=True))
    np.testing.assert_array_equal(read_block(mesh, block), mesh[np.ix_(*indices)])


@quick
@given(shapes, st.integers(-30, 30), st.integers(1, 30))
def test_tiles_hold_every_point_of_a_block_once(shape, lo, size):
    grid = Grid.create(shape, shape)
    points, offsets = sort_by_tile(
        encode_points(np.random.default_rng(0).random((500, 3)) * shape, grid, np.arange(500)), shape
    )
    found = np.concatenate(
        [
            points[offsets[a] : offsets[b]]
            for a, b in list_tile_ranges(Block((lo, lo, 0), (lo + size, lo + size, 1)), shape)
        ]
    )
    inside = ((np.floor(reference.decode_points(points, grid)[:, :2]) - lo) % shape[:2] < size).all(1)
    assert len(set(found["weight"])) == len(found)
    assert set(points["weight"][inside]) <= set(found["weight"])


@pytest.mark.parametrize("background_count", [0, 100_000])
def test_millions_of_points_in_one_cell_keep_their_weight(background_count):
    rng = np.random.default_rng(0)
    position = np.concatenate(
        [101.3 + 0.5 * rng.random((4_000_000, 3), "f4"), 250 * rng.random((background_count, 3), "f4")]
    )
    run = lr.reconstruct(lr.Catalog(position, 250), nmesh=16, bias=20)
    expected = reference.compute_contrast(
        position[::50].astype(float), np.ones(len(position[::50])), np.full(3, 250.0), 0, (16,) * 3
    )
    np.testing.assert_allclose(run.delta_g.max(), expected.max(), rtol=1e-3)
    assert abs(run.delta_g.mean(dtype=float)) < 1e-6
    assert abs(run.delta_rec.mean(dtype=float)) < 1e-6


@pytest.mark.parametrize("method", ["save", "load"])
def test_a_kernel_runs_when_its_cache_fails(monkeypatch, method):
    def fail(*args):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    def double(value):
        return 2 * value

    monkeypatch.setattr(IndexDataCacheFile, "load", lambda *args: None)
    monkeypatch.setattr(IndexDataCacheFile, method, fail)
    assert compile_kernel(double)(21) == 42
