"""Seeded, valid boxes and cut skies, over the range of inputs that users bring. No check may refuse one."""

from functools import cache
from pathlib import Path

import numpy as np
from scipy import fft

import largerecon as lr
from largerecon.cosmology import compute_fiducial_power

GROWTH_RATE = 0.76
MAX_TRACERS = 300_000


def draw_log_uniform(rng, low, high):
    return low * (high / low) ** rng.random()


def make_lognormal_box(rng, boxsize, density, bias):
    """Positions, and the displacements that their velocities give in redshift space."""
    nmesh = int(np.clip(boxsize / 6, 16, 64))
    cell = boxsize / nmesh
    frequency = 2 * np.pi * fft.fftfreq(nmesh, cell)
    k = np.meshgrid(frequency, frequency, abs(frequency[: nmesh // 2 + 1]), indexing="ij", sparse=True)
    k2 = sum(component**2 for component in k)
    k2[0, 0, 0] = np.inf
    power = np.where(np.isfinite(k2), compute_fiducial_power(np.sqrt(k2), 0.5) * np.exp(-k2 * 3**2), 0)
    modes = fft.rfftn(rng.standard_normal((nmesh,) * 3)) * np.sqrt(power / cell**3)
    # The Gaussian field whose exponential has the correlation function b² ξ.
    target = bias**2 * fft.irfftn(power / cell**3, (nmesh,) * 3)
    gain = np.sqrt(
        np.maximum(fft.rfftn(np.log1p(np.maximum(target, -0.9))).real, 0) / np.maximum(power / cell**3, 1e-30)
    )
    intensity = np.exp(fft.irfftn(modes * gain, (nmesh,) * 3)).ravel()
    cells = np.repeat(np.arange(nmesh**3), rng.poisson(intensity / intensity.sum() * density * boxsize**3))
    position = (np.column_stack(np.unravel_index(cells, (nmesh,) * 3)) + rng.random((len(cells), 3))) * cell
    displacement = np.column_stack([fft.irfftn(1j * c * modes / k2, (nmesh,) * 3).ravel()[cells] for c in k])
    return position, GROWTH_RATE * displacement + rng.normal(0, rng.uniform(0, 4), position.shape)


@cache
def read_packaged_halos():
    return lr.read_catalog(Path(lr.__file__).parent / "data" / "demo_box.npz")


def tile_box(position, displacement, copies):
    corners = 250.0 * np.indices((copies,) * 3).reshape(3, -1).T[:, None]
    return (position + corners).reshape(-1, 3), np.tile(displacement, (copies**3, 1))


def make_tracers(rng, boxsize, density, bias, tiled):
    """Positions, velocity displacements and the box's size. A tiled box is rounded up to whole tiles."""
    if not tiled:
        return *make_lognormal_box(rng, boxsize, density, bias), boxsize
    if density <= 5e-4 and rng.random() < 0.5:
        halos = read_packaged_halos().select(min(density, 4.99e-4))
        tile = (halos.position + rng.random(3) * 250) % 250, halos.velocity * 1.5 / 132.44
    else:
        tile = make_lognormal_box(rng, 250.0, density, bias)
    copies = int(np.ceil(boxsize / 250))
    return *tile_box(*tile, copies), 250.0 * copies


def make_box(seed):
    """A Catalog, and the keywords of `reconstruct`."""
    rng = np.random.default_rng([seed, 0])
    boxsize, bias = draw_log_uniform(rng, 100, 2000), rng.uniform(1, 4)
    density = min(draw_log_uniform(rng, 2e-5, 2e-3), MAX_TRACERS / boxsize**3)
    position, displacement, boxsize = make_tracers(rng, boxsize, density, bias, tiled=seed % 3 == 0)
    los = np.eye(3)[rng.integers(3)] if rng.random() < 0.8 else rng.normal(size=3)
    los /= np.linalg.norm(los)
    position = position + np.outer(displacement @ los, los)
    weight = 10 ** rng.normal(0, 0.4, len(position)) if rng.random() < 0.3 else None
    catalog = lr.Catalog(position % boxsize if rng.random() < 0.5 else position, boxsize, weight)
    return catalog, {"bias": bias, "f": GROWTH_RATE, "los": los}


def convert_to_cartesian(distance, ra, dec):
    ra, dec = np.radians(ra), np.radians(dec)
    return distance[:, None] * np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])


def convert_to_sky(position):
    distance, (x, y, z) = np.linalg.norm(position, axis=1), position.T
    return distance, np.degrees(np.arctan2(y, x)), np.degrees(np.arcsin(z / distance))


def make_cut_sky(seed, **fixed):
    """Data, randoms and the keywords of `reconstruct`. `fixed` replaces any of the drawn parameters."""
    rng = np.random.default_rng([seed, 1])
    drawn = {
        "size": draw_log_uniform(rng, 100, 1200),
        "density": draw_log_uniform(rng, 2e-5, 2e-3),
        "bias": rng.uniform(1, 4),
        "ratio": draw_log_uniform(rng, 2, 50),
        "decline": rng.choice([0, rng.uniform(0, 3)]),
        "holes": rng.choice([0, 3, 40]),
        "shuffled": rng.random() < 0.5,
        "fkp": rng.random() < 0.5,
        "tiled": seed % 3 == 0,
    }
    size, density, bias, ratio, decline, holes, shuffled, fkp, tiled = (drawn | fixed).values()
    density = min(density, MAX_TRACERS / (1.5 * size) ** 3)
    position, displacement, boxsize = make_tracers(rng, 1.5 * size, density, bias, tiled)
    near, depth = size * draw_log_uniform(rng, 0.5, 8), size * rng.uniform(0.6, 1)
    half_angles = np.degrees(size / 2 / (near + depth)) * rng.uniform(0.6, 1, 2)
    centres, radii = (
        rng.uniform(-1, 1, (holes, 2)) * half_angles,
        rng.random(holes) * half_angles.min() / (2 + holes / 10),
    )

    def compute_completeness(distance, ra, dec):
        is_inside = (
            (abs(ra) < half_angles[0]) & (abs(dec) < half_angles[1]) & (abs(distance - near - depth / 2) < depth / 2)
        )
        for (hole_ra, hole_dec), radius in zip(centres, radii, strict=True):
            is_inside &= np.hypot(ra - hole_ra, dec - hole_dec) > radius
        return is_inside * np.exp(-decline * np.clip((distance - near) / depth, 0, 1))

    def make_catalog(distance, ra, dec):
        weight = 1 / (1 + 1e4 * density * np.exp(-decline * (distance - near) / depth)) if fkp else None
        return lr.Catalog(convert_to_cartesian(distance, ra, dec), weight=weight)

    position = position - boxsize / 2 + [near + depth / 2, 0, 0]
    distance, ra, dec = convert_to_sky(position)
    sky = np.array([distance + np.sum(displacement * position, 1) / distance, ra, dec])
    data = sky[:, rng.random(len(distance)) < compute_completeness(*sky)]
    count, sine = int(ratio * data.shape[1]), np.sin(np.radians(half_angles[1]))
    parts = []
    while sum(part.shape[1] for part in parts) < count:
        u, v, w, keep = rng.random((4, count + 100))
        candidates = np.array(
            [
                np.cbrt(near**3 + u * ((near + depth) ** 3 - near**3)),
                (2 * v - 1) * half_angles[0],
                np.degrees(np.arcsin((2 * w - 1) * sine)),
            ]
        )
        parts.append(candidates[:, keep < compute_completeness(*candidates)])
    if not count:  # the footprint is too small to hold a tracer
        return make_cut_sky(seed + 3_000_000, **fixed)
    randoms = np.hstack(parts)[:, :count]
    if shuffled:
        randoms[0] = rng.choice(data[0], count)
    return make_catalog(*data), make_catalog(*randoms), {"bias": bias, "f": GROWTH_RATE}
