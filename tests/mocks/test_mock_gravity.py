import numpy as np
import pytest
from reference import decode_points

import largerecon as lr
from largerecon.backends.points import encode_points
from largerecon.engine.in_place import Cube
from largerecon.grid import Grid
from largerecon.mocks import gravity, initial

ONE_THREAD, COSMOLOGY = lr.Threads(1), lr.Cosmology()


def make_cube(values, boxsize):
    cube = Cube(Grid.create(len(values), boxsize), ONE_THREAD)
    cube.modes[:] = np.fft.rfftn(values) / values.size
    return cube


def make_lattice(n, boxsize):
    return np.indices((n, n, n)).reshape(3, -1).T * (boxsize / n)


def displace_lattice(delta, boxsize, a):
    n = len(delta)
    particles = gravity.Particles.allocate(n, boxsize)
    scratch_cubes = [Cube(Grid.create(n, boxsize), ONE_THREAD) for _ in range(3)]
    initial.displace_particles(particles, make_cube(delta, boxsize), scratch_cubes, COSMOLOGY, a)
    return particles


def compute_displacements(particles, boxsize):
    offset = decode_points(particles.points, particles.grid) - make_lattice(particles.n, boxsize)
    return (offset + boxsize / 2) % boxsize - boxsize / 2


@pytest.mark.parametrize("n", [9, 12, 70])
def test_a_cube_transforms_in_place_as_numpy_does(n):
    values = np.random.default_rng(n).standard_normal((n, n, n))
    cube = Cube(Grid.create(n, 10.0), lr.Threads(3))
    cube.real[:] = values
    cube.forward(lambda modes: np.float32(1 / n**3))
    np.testing.assert_allclose(cube.modes, np.fft.rfftn(values) / n**3, atol=1e-6)
    cube.backward(cube, lambda modes: np.float32(2))
    np.testing.assert_allclose(cube.real, 2 * values, atol=1e-4)


def test_the_field_has_the_spectrum_of_its_table():
    delta = Cube(Grid.create(48, 300.0), ONE_THREAD)
    initial.draw_field(delta, np.array([[0.01, 1e4], [1.0, 1e2]]), seed=3)
    spectrum = lr.power_spectrum(initial.resample_field(delta, 48, 0.5), boxsize=300, edges=np.arange(0.2, 0.5, 0.05))
    np.testing.assert_allclose(spectrum.power, 0.25 * 100 / spectrum.k_mean, rtol=0.06)


@pytest.mark.parametrize("nmesh", [7, 8, 24])
def test_resampling_keeps_the_nodes_aligned_and_cuts_sharply(nmesh):
    def make_field(n, short):
        x, y, z = 2 * np.pi * np.indices((n, n, n)) / n
        return np.sin(x - 3 * y + 2 * z + 0.3) + short * np.cos(5 * y)

    result = initial.resample_field(make_cube(make_field(16, 1), 50.0), nmesh, 1.0)
    np.testing.assert_allclose(result, make_field(nmesh, nmesh > 10), atol=1e-5)


@pytest.mark.parametrize("second_wave", [(0, 1, 0), (1, 1, 0), (0, 1, 2)])
def test_two_waves_displace_as_second_order_theory_says(second_wave):
    n, boxsize, a, amplitude = 12, 100.0, 0.01, 30.0  # so early that D₂ = 3/7 D² and grows as a²
    k1, k2 = 2 * np.pi / boxsize * np.array([(1, 0, 0), second_wave])
    q, growth = make_lattice(n, boxsize), amplitude * COSMOLOGY.growth(1 / a - 1)

    def compute_flow(k):
        return -np.outer(np.sin(q @ k), k) / (k @ k)

    first = growth * (compute_flow(k1) + compute_flow(k2))
    second = (
        3
        / 7
        * growth**2
        * (1 - (k1 @ k2) ** 2 / (k1 @ k1) / (k2 @ k2))
        * (compute_flow(k1 + k2) + compute_flow(k1 - k2))
        / 2
    )
    particles = displace_lattice(amplitude * (np.cos(q @ k1) + np.cos(q @ k2)).reshape(n, n, n), boxsize, a)
    assert abs(second).max() > 0.2
    np.testing.assert_allclose(compute_displacements(particles, boxsize), first + second, atol=1e-3)
    np.testing.assert_allclose(particles.momentum / (0.3175 * a) ** 0.5, first + 2 * second, atol=1e-3)


@pytest.mark.parametrize("axis", range(3))
def test_a_pancake_follows_the_exact_solution(axis):
    n, boxsize, k = 64, 200.0, 2 * np.pi / 200  # a lattice adds an error that goes as (k × spacing)²
    q = make_lattice(n, boxsize)[:, axis]
    particles = displace_lattice(0.1 * np.cos(k * q).reshape(n, n, n), boxsize, 0.1)
    memory = np.empty(gravity.count_mesh_floats(n), np.float32)
    gravity.evolve_particles(particles, memory, COSMOLOGY, np.linspace(0.1, 2 / 3, 4), ONE_THREAD)
    exact = np.outer(-0.1 * 0.76823 * np.sin(k * q) / k, np.eye(3)[axis])
    for measured in (
        compute_displacements(particles, boxsize),
        particles.momentum / ((2 / 3) ** 2 * 1.32441 * 0.76290),
    ):
        assert (measured * exact).sum() / (exact**2).sum() == pytest.approx(1, abs=0.01)
        np.testing.assert_allclose(measured, exact, atol=0.1 * particles.grid.cell[0])  # the mesh resolves no finer


def test_one_mass_pulls_as_newton_says_and_not_on_itself():
    n, boxsize, rng = 32, 64.0, np.random.default_rng(0)
    particles, centre = gravity.Particles.allocate(n, boxsize), np.array([63.7, 0.4, 20.1])
    direction = rng.standard_normal((n**3, 3))
    direction /= np.linalg.norm(direction, axis=1)[:, None]
    radius = rng.uniform(4, 8, (n**3, 1))
    weight = np.r_[n**3, np.zeros(n**3 - 1)]
    radius[0] = 0
    particles.points[:] = encode_points(centre + radius * direction, particles.grid, weight)
    particles.momentum[:] = 0
    step = 1e-4
    gravity.evolve_particles(
        particles, np.empty(gravity.count_mesh_floats(n), "f4"), COSMOLOGY, np.array([1 - step, 1]), ONE_THREAD
    )
    # dp/da = 3 Ωm / (2 a² E) × the pull of the overdensity, less that of the mean.
    pull = -(particles.momentum * direction).sum(1)[1:] / (1.5 * 0.3175 * step)
    newton = boxsize**3 / (4 * np.pi * radius[1:, 0] ** 2) - radius[1:, 0] / 3
    assert np.mean(pull / newton) == pytest.approx(1, abs=0.03)
    assert abs(particles.momentum[0]).max() < 1e-3 * abs(particles.momentum[1:]).max()
