"""Slow, plain float64 versions of the method, which fraction no code with the package."""

import itertools

import numpy as np


def iterate_corners(position, boxsize, origin, shape):
    cells = (position - origin) / boxsize * shape
    below = np.floor(cells).astype(int)
    for corner in itertools.product((0, 1), repeat=3):
        yield tuple(((below + corner) % shape).T), np.prod(1 - abs(cells - below - corner), axis=1)


def paint_cic(position, weight, boxsize, origin, shape):
    mesh = np.zeros(shape)
    for index, fraction in iterate_corners(position, boxsize, origin, shape):
        np.add.at(mesh, index, fraction * weight)
    return mesh


def interpolate_cic(mesh, position, boxsize, origin):
    return sum(mesh[index] * fraction for index, fraction in iterate_corners(position, boxsize, origin, mesh.shape))


def compute_contrast(*arguments):
    mesh = paint_cic(*arguments)
    return mesh / mesh.mean() - 1


def compute_wavenumbers(shape, boxsize):
    return np.meshgrid(
        *(2 * np.pi * np.fft.fftfreq(n, side / n) for n, side in zip(shape, boxsize, strict=True)), indexing="ij"
    )


def compute_node_positions(shape, boxsize, origin):
    return np.stack(np.indices(shape), -1) * boxsize / shape + origin


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def reconstruct_box(catalog, shape, bias, f, los, radius, niterations, rsd_randoms=True):
    """The shifts of the data and delta_rec in a box, by iterating in real space. `los` None is local."""
    box, origin = catalog.boxsize, catalog.origin
    k = compute_wavenumbers(shape, box)
    k2 = sum(component**2 for component in k)
    smoothing, k2[0, 0, 0] = np.exp(-k2 * radius**2 / 2), np.inf
    observed = (
        np.fft.ifftn(
            np.fft.fftn(compute_contrast(catalog.position, catalog.weight, box, origin, shape)) * smoothing
        ).real
        / bias
    )
    line_of_sight = normalize_vectors(
        compute_node_positions(shape, box, origin) if los is None else np.array(los, float)
    )
    delta, beta = observed, f / bias
    for n in range(niterations):
        modes = np.fft.fftn(delta) / k2
        radial = sum(
            line_of_sight[..., i] * line_of_sight[..., j] * np.fft.ifftn(k[i] * k[j] * modes).real
            for i in range(3)
            for j in range(3)
        )
        delta = observed - (beta if n else beta / (1 + beta)) * radial
    psi = [np.fft.ifftn(1j * component * np.fft.fftn(delta) / k2).real for component in k]

    def compute_shift(position, f):
        vector = np.stack([interpolate_cic(component, position, box, origin) for component in psi], -1)
        direction = normalize_vectors(position) if los is None else line_of_sight
        return vector + f * np.sum(vector * direction, -1, keepdims=True) * direction

    fine = 2 * np.array(shape)
    lattice = compute_node_positions(fine, box, origin + box / fine / 2).reshape(-1, 3)
    data = compute_contrast(catalog.position - compute_shift(catalog.position, f), catalog.weight, box, origin, shape)
    randoms = compute_contrast(lattice - compute_shift(lattice, f * rsd_randoms), 1.0, box, origin, shape)
    return compute_shift(catalog.position, f), (data - randoms) / bias


def decode_points(points, grid):
    """The (n, 3) positions of fixed-point records, in Mpc/h."""
    return points.view("u4").reshape(-1, 4)[:, :3] * (np.array(grid.boxsize) / 2**32) + grid.origin
