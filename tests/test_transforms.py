import multiprocessing
import time
from functools import partial

import numpy as np
import pytest
import reference

import largerecon as lr
from largerecon.backends.fft import Planes
from largerecon.engine.computation import Computation, plan_computation
from largerecon.engine.field import Field, combine_fields
from largerecon.engine.store import DiskWorkspace, Workspace, read_block
from largerecon.grid import Block, Grid
from largerecon.modes import GRADIENT, Modes


def differentiate(values, grid, orders, kmax):
    spectrum = np.fft.fftn(values)
    for axis, (n, order) in enumerate(zip(grid.shape, orders, strict=True)):
        k = 2 * np.pi * np.fft.fftfreq(n, grid.cell[axis])
        weight = (1j * k) ** order * np.exp(-(k**2) / 8) * (abs(k) <= kmax)
        weight *= (2 * np.arange(n) != n) | (order != 1)
        spectrum *= np.expand_dims(weight, [other for other in range(3) if other != axis])
    return np.fft.ifftn(spectrum).real


@pytest.mark.parametrize("seed", range(16))
def test_derivatives_equal_numpys_on_any_mesh(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 20, 3).tolist())
    grid, values = Grid.create(shape, shape * rng.uniform(0.8, 1.2, 3), rng.uniform(-9, 3, 3)), rng.normal(size=shape)
    workspace, chunks = DiskWorkspace(tmp_path) if seed % 2 else Workspace(), tuple(rng.integers(1, 9, 3).tolist())
    kmax, computation = (np.inf, 2.0)[seed % 3 == 0], Computation(lr.Threads(1 + seed % 3), workspace, grid, chunks)
    field = Field.wrap(computation, values.astype("f4"))
    filtered = field.filter(lambda modes: modes.compute_gaussian(0.3), kmax).filter(lambda m: m.compute_gaussian(0.4))

    gradient, expected = filtered.compute_gradient("gradient"), [differentiate(values, grid, n, kmax) for n in GRADIENT]
    np.testing.assert_allclose(read_block(gradient.array, grid.block), expected, atol=2e-5)
    np.testing.assert_allclose(gradient.max_abs_values, np.abs(expected).max((1, 2, 3)), atol=2e-5)

    direction = reference.normalize_vectors(
        reference.compute_node_positions(shape, np.array(grid.boxsize), np.array(grid.origin))
    )
    expected = 3 * values
    for i, j in np.ndindex(3, 3):
        orders = np.add(GRADIENT[i], GRADIENT[j])
        expected += 0.5 * direction[..., i] * direction[..., j] * differentiate(values, grid, orders, kmax)
    radial = filtered.add_radial_derivative("radial", 0.5, [(1.0, field), (2.0, field)])
    np.testing.assert_allclose(read_block(radial.array, grid.block), expected, atol=1e-4)


def double_repeatedly(computation, repeat_count=4):
    field = Field.wrap(computation, np.ones(computation.grid.shape, "f4"))
    for _ in range(repeat_count):
        field = combine_fields("double", partial(np.multiply, 2), field)
    return combine_fields("result", np.negative, field)


def test_scratch_fields_are_freed_after_their_last_reader_as_the_dry_run_predicts(tmp_path):
    grid, chunks, engine = Grid.create(16, 1.0), (8, 8, 8), lr.Threads(1)
    plan = plan_computation(double_repeatedly, engine, grid, chunks, is_stored=True, outputs=["result"])
    assert [stage.name for stage in plan.stages] == ["double", "double 2", "double 3", "double 4", "result"]
    assert (plan.disk, plan.scratch) == (4 * grid.size, 4 * grid.size)
    result = double_repeatedly(Computation(engine, DiskWorkspace(tmp_path), grid, chunks))
    np.testing.assert_array_equal(read_block(result.array, grid.block), -16)
    assert sorted(path.parent.name for path in tmp_path.glob("*/c")) == ["double 4", "result"]
    plans = (
        plan_computation(partial(double_repeatedly, repeat_count=n), engine, grid, chunks, is_stored=False)
        for n in (2, 9)
    )
    assert len({plan.memory for plan in plans}) == 1


def test_the_peak_shows_a_nan():
    grid = Grid.create((2, 5, 6), 1.0)
    modes = np.ones((2, 5, 4), np.complex64)
    modes[0, 1, 1] = np.nan
    assert np.isnan(Planes(Modes.from_grid(grid)).backward(modes, np.empty(grid.shape, np.float32)))


def count(task=lambda block: block.size):
    return sum(lr.Threads(2).run(task, Block.from_shape([6]).split([1]), 2))


def test_a_task_can_run_tasks():
    assert count(lambda _: count()) == 36


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_threads_of_its_own():
    count()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count).get(30) == 6


def test_after_a_failure_no_task_is_running_or_waiting():
    begun, ended = [], []

    def task(block):
        if block.lo == (1,):
            raise KeyError
        begun.append(block)
        time.sleep(0.05)
        ended.append(block)

    with pytest.raises(KeyError):
        list(lr.Threads(2).run(task, Block.from_shape([200]).split([1]), 2))
    assert set(begun) == set(ended)
    assert len(begun) < 100
