"""Particle-mesh gravity, with FastPM's time steps (Feng et al. 2016), which keep linear growth exact."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from largerecon.backends import cic
from largerecon.backends.points import PERIOD, POINT, compile_inline, compile_kernel, locate_coordinate
from largerecon.cosmology import Cosmology
from largerecon.engine import Engine
from largerecon.engine.in_place import Cube, map_slices
from largerecon.engine.progress import show_progress
from largerecon.grid import Grid
from largerecon.modes import Factor


@dataclass(frozen=True)
class Particles:
    """n³ particles, in the order of the lattice that they began on.

    `grid` is the force mesh, with two cells for each lattice spacing. Its origin puts the lattice's sites, which
    are multiples of the spacing, at the centres of cells, where the painted density is linear in a small displacement.
    `momentum` is a² dx/dt / H₀, in Mpc/h.
    """

    n: int
    grid: Grid
    points: np.ndarray
    momentum: np.ndarray

    @classmethod
    def allocate(cls, n: int, boxsize: float) -> Self:
        grid = Grid.create(2 * n, boxsize, -boxsize / (4 * n))
        return cls(n, grid, np.empty(n**3, POINT), np.empty((n**3, 3), np.float32))


def compute_linear_momentum(cosmology: Cosmology, a: float) -> float:
    """The momentum of a particle that moves as D(a)."""
    z = 1 / a - 1
    return a**2 * cosmology.efunc(z) * cosmology.growth_rate(z) * cosmology.growth(z)


def count_mesh_floats(n: int) -> int:
    """The force mesh of n³ particles, and one extra plane."""
    return Cube.count_floats(2 * n) // (2 * n) * (2 * n + 1)


def evolve_particles(
    particles: Particles, memory: np.ndarray, cosmology: Cosmology, times: np.ndarray, engine: Engine
) -> None:
    """Kick, drift and kick from each scale factor of `times` to the next. `memory` has `count_mesh_floats` values."""
    mesh, n = Cube(particles.grid, engine, memory), particles.n
    halves = np.r_[times[0], (times[:-1] + times[1:]) / 2, times[-1]]
    momenta = [compute_linear_momentum(cosmology, a) for a in halves]
    growths = [cosmology.growth(1 / a - 1) for a in [*times, times[-1]]]

    def move_particles(kick: float, drift: float, planes: slice) -> None:
        rows = slice(planes.start * n * n, planes.stop * n * n)
        _kick_and_drift(
            mesh.padded, particles.points[rows], particles.momentum[rows], np.float32(kick), np.float32(drift)
        )

    with show_progress("gravity", len(times), show=engine.is_root) as update:
        for step in range(len(times)):
            paint_force_mesh(particles, memory, engine)
            mesh.convolve(_make_green_function(particles.grid, n**3))
            kick = (momenta[step + 1] - momenta[step]) / growths[step] / (2 * particles.grid.cell[0])
            drift = (growths[step + 1] - growths[step]) / momenta[step + 1] * PERIOD / particles.grid.boxsize[0]
            map_slices(engine, n, partial(move_particles, kick, drift))
            update()


def _make_green_function(grid: Grid, count: int) -> Factor:
    """From the painted counts to minus the potential, undoing the windows of both the paint and the read."""
    frequencies = np.fft.fftfreq(grid.shape[0])
    second_difference = ((2 * np.sin(np.pi * frequencies) / grid.cell[0]) ** 2).astype(np.float32)
    gain = (np.sinc(frequencies) ** -4 / np.cbrt(count)).astype(np.float32)
    return lambda modes: _evaluate_green_function(modes.numbers, second_difference, gain)


@compile_kernel
def _evaluate_green_function(numbers: tuple[np.ndarray, ...], second: np.ndarray, gain: np.ndarray) -> np.ndarray:
    x, y, z = numbers
    out = np.zeros((len(x), len(y), len(z)), np.complex64)
    for i in range(len(x)):
        for j in range(len(y)):
            across, weight, row = second[x[i]] + second[y[j]], gain[x[i]] * gain[y[j]], out[i, j]
            for k in range(len(z)):
                row[k] = weight * gain[k] / (across + second[k])
            if across == 0:
                row[0] = 0
    return out


def paint_force_mesh(particles: Particles, memory: np.ndarray, engine: Engine) -> None:
    """Count the particles onto the force mesh at the start of `memory`.

    A thread owns a slab and adds to it in the particles' order, so the sums do not depend on the threads.
    """
    size = 2 * particles.n
    values = memory[: count_mesh_floats(particles.n)].reshape(size + 1, size, -1)[..., :size]
    nodes = np.arange(size + 1, dtype=np.uint32) % size
    if engine.threads == 1:
        values[:] = 0
        cic.paint_points(cic.Patch(values, nodes, nodes), particles.points)
        return
    sheets = particles.points.reshape(particles.n, -1)
    is_occupied = np.zeros((particles.n, size), bool)
    map_slices(engine, particles.n, lambda part: _mark_occupied_layers(sheets[part], is_occupied[part]))
    values[size] = 0

    def task(slab: slice) -> None:
        values[slab] = 0
        is_local = (nodes >= slab.start) & (nodes < slab.stop)
        # Nodes of other slabs go to the extra plane.
        patch = cic.Patch(values, np.where(is_local, nodes, size).astype(np.uint32), nodes)
        near, selected = is_local[:-1] | is_local[1:], np.empty_like(sheets[0])
        for sheet in np.flatnonzero(is_occupied[:, near].any(1)):
            cic.paint_points(patch, selected[: _select_points(sheets[sheet], near, selected)])

    map_slices(engine, size, task)


@compile_kernel
def _mark_occupied_layers(sheets: np.ndarray, is_occupied: np.ndarray) -> None:
    """Mark the layers of cells along x that hold a particle of each sheet."""
    for sheet in range(len(sheets)):
        for point in sheets[sheet]:
            is_occupied[sheet, locate_coordinate(point.x, is_occupied.shape[1])[0]] = True


@compile_kernel
def _select_points(points: np.ndarray, near: np.ndarray, selected: np.ndarray) -> int:
    count = 0
    for point in points:
        selected[count] = point
        count += near[locate_coordinate(point.x, len(near))[0]]
    return count


@compile_inline
def _locate_stencil(coordinate: int, n: int, stride: int) -> tuple:
    """The offsets of the four nodes around a coordinate, and its distance from the second."""
    node, t = locate_coordinate(coordinate, n)
    one, size, step = np.uint64(1), np.uint64(n), np.uint64(stride)
    below = (node if node else size) - one
    above = node + one if node + one < size else np.uint64(0)
    beyond = above + one if above + one < size else np.uint64(0)
    return (below * step, node * step, above * step, beyond * step), t


@compile_inline
def _interpolate_difference(values: np.ndarray, base: int, along: tuple, t: np.float32) -> np.float32:
    """The central differences at the two middle nodes of a line, interpolated."""
    lower = values[base + along[2]] - values[base + along[0]]
    return lower + t * (values[base + along[3]] - values[base + along[1]] - lower)


@compile_inline
def _compute_force(
    values: np.ndarray, along: tuple, t: np.float32, js: tuple, v: np.float32, ks: tuple, w: np.float32
) -> np.float32:
    a = _interpolate_difference(values, js[1] + ks[1], along, t)
    b = _interpolate_difference(values, js[1] + ks[2], along, t)
    c = _interpolate_difference(values, js[2] + ks[1], along, t)
    d = _interpolate_difference(values, js[2] + ks[2], along, t)
    near, far = a + w * (b - a), c + w * (d - c)
    return near + v * (far - near)


@compile_kernel
def _kick_and_drift(
    mesh: np.ndarray, points: np.ndarray, momentum: np.ndarray, kick: np.float32, drift: np.float32
) -> None:
    """The force is differenced from the potential at each particle, so that it needs no mesh of its own."""
    n, row, values = len(mesh), mesh.shape[2], mesh.reshape(-1)
    for p in range(len(points)):
        point = points[p]
        xs, u = _locate_stencil(point.x, n, n * row)
        ys, v = _locate_stencil(point.y, n, row)
        zs, w = _locate_stencil(point.z, n, 1)
        px = momentum[p, 0] + kick * _compute_force(values, xs, u, ys, v, zs, w)
        py = momentum[p, 1] + kick * _compute_force(values, ys, v, xs, u, zs, w)
        pz = momentum[p, 2] + kick * _compute_force(values, zs, w, xs, u, ys, v)
        momentum[p, 0], momentum[p, 1], momentum[p, 2] = px, py, pz
        point.x += np.int64(drift * px)
        point.y += np.int64(drift * py)
        point.z += np.int64(drift * pz)
