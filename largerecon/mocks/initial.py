"""The Gaussian linear field, and particles displaced by it to second order."""

import itertools
from functools import partial

import numpy as np

from largerecon.backends.points import PERIOD, compile_kernel
from largerecon.cosmology import Cosmology, interpolate_power
from largerecon.engine.in_place import Cube, map_slices
from largerecon.grid import Grid
from largerecon.mocks.gravity import Particles, compute_linear_momentum
from largerecon.modes import Modes


def _mask_nyquist(modes: Modes) -> np.ndarray:
    """False on the Nyquist planes, where a wave has no direction to displace particles in."""
    x, y, z = (2 * abs(m) < modes.grid.shape[0] for m in np.ix_(*modes.numbers))
    return x & y & z


def draw_field(delta: Cube, table: np.ndarray, seed: int) -> None:
    """Fill `delta` with the Fourier coefficients of a Gaussian field whose spectrum has the rows (k, P)."""
    n, grid = delta.n, delta.grid
    # |k| takes few values in a cube, so the table is read once for each.
    k = 2 * np.pi / grid.boxsize[0] * np.sqrt(np.arange(1, 3 * (n // 2) ** 2 + 1))
    amplitude = np.r_[0, np.sqrt(interpolate_power(table, k) / (grid.volume * grid.size))].astype(np.float32)

    def draw_noise(slab: slice) -> None:
        for plane in range(slab.start, slab.stop):
            delta.real[plane] = np.random.default_rng([seed, 0, plane]).standard_normal((n, n), np.float32)

    map_slices(delta.engine, n, draw_noise)
    delta.forward(lambda modes: amplitude[sum(m**2 for m in np.ix_(*modes.numbers))] * _mask_nyquist(modes))


def resample_field(delta: Cube, nmesh: int, scale: float) -> np.ndarray:
    """The field times `scale` at the nodes of another mesh, from the modes below both Nyquist frequencies."""
    out = Cube(Grid.create(nmesh, delta.grid.boxsize), delta.engine)
    max_mode = (min(delta.n, nmesh) - 1) // 2
    mode_numbers = np.arange(-max_mode, max_mode + 1)
    out.modes[:] = 0
    for i in mode_numbers:
        out.modes[i, mode_numbers, : max_mode + 1] = delta.modes[i, mode_numbers, : max_mode + 1]
    out.backward(out, lambda modes: np.array(scale, np.float32))
    return out.real.copy()


def _compute_tidal_factor(i: int, j: int, modes: Modes) -> np.ndarray:
    return modes.compute_product(i, j) * modes.inverse_k2


def _compute_displacement_factor(axis: int, modes: Modes) -> np.ndarray:
    """The displacement whose divergence is minus the field."""
    return 1j * modes.k[axis] * modes.inverse_k2


def compute_second_order_source(delta: Cube, source: Cube, scratch: Cube) -> None:
    """Fill `source` with the coefficients of (δ² − Σ φ,ᵢⱼ²) / 2, where ∇²φ = δ."""
    source.backward(delta, lambda modes: np.array(0.5**0.5, np.float32))
    np.square(source.real, out=source.real)
    for i, j in itertools.combinations_with_replacement(range(3), 2):
        scratch.backward(delta, partial(_compute_tidal_factor, i, j))
        for total, tidal in zip(source.real, scratch.real, strict=True):
            total -= (0.5 if i == j else 1.0) * tidal**2
    source.forward(lambda modes: _mask_nyquist(modes) * np.float32(1 / source.grid.size))


def displace_particles(
    particles: Particles, delta: Cube, scratch_cubes: list[Cube], cosmology: Cosmology, a: float
) -> None:
    """Move particles off their lattice by 2LPT at scale factor `a`. `delta` holds the field at z = 0."""
    source, first, second = scratch_cubes
    compute_second_order_source(delta, source, first)
    z = 1 / a - 1
    growth, matter = cosmology.growth(z), cosmology.omega_m / (a**3 * cosmology.efunc(z) ** 2)
    # The second order's growth and rate, as fitted by Bouchet et al. 1995.
    growth2, rate2 = 3 / 7 * growth**2 * matter ** (-1 / 143), 2 * matter ** (6 / 11)
    displacement_scales = np.array([growth, growth2]) * PERIOD / delta.grid.boxsize[0]
    momenta = np.array([compute_linear_momentum(cosmology, a), a**2 * cosmology.efunc(z) * rate2 * growth2])
    coordinates = particles.points.view(np.uint32).reshape(*delta.grid.shape, 4)
    momentum = particles.momentum.reshape(*delta.grid.shape, 3)

    def displace_slab(axis: int, slab: slice) -> None:
        _displace_lattice(
            coordinates,
            momentum,
            first.padded,
            second.padded,
            displacement_scales,
            momenta,
            axis,
            slab.start,
            slab.stop,
        )

    for axis in range(3):
        first.backward(delta, partial(_compute_displacement_factor, axis))
        second.backward(source, partial(_compute_displacement_factor, axis))
        map_slices(delta.engine, delta.n, partial(displace_slab, axis))
    particles.points["weight"] = 1


@compile_kernel
def _displace_lattice(
    coordinates: np.ndarray,
    momentum: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    displacement_scales: np.ndarray,
    momenta: np.ndarray,
    axis: int,
    start: int,
    stop: int,
) -> None:
    n = len(first)
    for i in range(start, stop):
        for j in range(n):
            for k in range(n):
                one, two = first[i, j, k], second[i, j, k]
                site = ((i if axis == 0 else j if axis == 1 else k) + 0.25) * (PERIOD / n)
                coordinates[i, j, k, axis] = np.int64(
                    site + displacement_scales[0] * one + displacement_scales[1] * two
                )
                momentum[i, j, k, axis] = momenta[0] * one + momenta[1] * two
