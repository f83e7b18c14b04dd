import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import decode_points
from scipy.sparse.csgraph import connected_components

import largerecon as lr
from largerecon.backends.points import encode_points
from largerecon.grid import Grid
from largerecon.mocks import fof, halos
from largerecon.mocks.gravity import Particles

UNIT = Grid.create(2, 1.0)


def find_groups(points, length, min_size, threads=1):
    return fof.find_groups(
        points, length, min_size, np.empty(fof.WORDS_PER_POINT * len(points), np.float32), lr.Threads(threads)
    )


def to_row_sets(groups):
    return {frozenset(rows.tolist()) for rows in np.split(groups.rows, groups.starts[1:-1]) if len(rows)}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(1, 300),
    length=st.sampled_from([0.003, 0.02, 0.05, 0.1, 0.125, 0.3, 0.45]),
    spread=st.sampled_from([0.01, 0.1, 10]),
    min_size=st.integers(1, 5),
    threads=st.integers(1, 4),
)
def test_groups_equal_a_brute_force_grouping(seed, count, length, spread, min_size, threads):
    rng = np.random.default_rng(seed)
    centres = rng.choice([0, 0, 0.37, 0.5], (5, 3))  # on the faces, edges and corners of the box
    points = encode_points(centres[rng.integers(5, size=count)] + rng.normal(0, spread, (count, 3)), UNIT)
    position = decode_points(points, UNIT)
    distance = np.linalg.norm((position[:, None] - position + 0.5) % 1 - 0.5, axis=2)
    _, labels = connected_components(distance <= length, directed=False)
    large = np.flatnonzero(np.bincount(labels) >= min_size)
    assert to_row_sets(find_groups(points, length, min_size, threads)) == {
        frozenset(np.flatnonzero(labels == g)) for g in large
    }


def test_a_long_column_is_one_chain_but_for_its_gaps():
    z = np.random.default_rng(0).permutation(np.delete(np.arange(3000), [700, 1900])) / 3000
    groups = find_groups(encode_points(np.c_[0 * z, 0 * z, z], UNIT), 1.5 / 3000, 2)
    assert sorted(np.diff(groups.starts)) == [1199, 1799]


def test_halos_across_the_corner_have_their_centre_velocity_mass_and_order_of_size():
    rng, grid = np.random.default_rng(1), Grid.create(8, 100.0, -0.5)
    ball = rng.normal(size=(30, 3))
    ball -= ball.mean(0)
    clumps = [([99.99, 0.01, 0.02], 0.1, 1), ([50, 20, 70], 0.05, 1), ([10, 80, 30], 0.1, 2)]
    position = np.concatenate([centre + size * np.tile(ball, (copies, 1)) for centre, size, copies in clumps])
    momentum = np.repeat(np.float32([[1, 2, 3], [0, -1, 0], [4, 0, 0]]), [30, 30, 60], axis=0)
    points = encode_points(position, grid)
    columns = halos.measure_halos(
        Particles(4, grid, points, momentum), find_groups(points, 0.005, 10), 1e12, z=1.0, seed=0
    )
    np.testing.assert_allclose(columns["mass"], [6e13, 3e13, 3e13], rtol=1e-6)
    order = np.argsort(-columns["position"][:, 0])
    np.testing.assert_allclose(columns["position"][order], [centre for centre, _, _ in clumps], atol=1e-4)
    np.testing.assert_allclose(columns["velocity"][order], 200 * momentum[[0, 30, 60]], atol=1e-3)
    diffuse, compact, alone = columns["concentration"][order]
    assert np.log10(compact / diffuse) == pytest.approx(0.11 * 2 * 0.67449, rel=1e-3)  # the quartiles of the scatter
    assert alone == pytest.approx(10 ** (0.775 - 0.073 * np.log10(60)), rel=1e-3)
