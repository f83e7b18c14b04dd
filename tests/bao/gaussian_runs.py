"""Runs whose delta_rec is a Gaussian field with a known spectrum."""

import numpy as np
import xarray as xr

from largerecon.cosmology import compute_fiducial_power
from largerecon.engine.store.datasets import link_fields_to_run

DENSITY = 5e-4


def compute_power(k, mu, alpha=1.0):
    """With a quadrupole about z, and a noise of 2,000."""
    return 4 * (1 + 0.4 * mu**2) ** 2 * compute_fiducial_power(np.maximum(k / alpha, 1e-4), 0.5) + 1 / DENSITY


def make_run(seed, n=32, cell=12.0, is_survey=False, distance=1e5, alpha=1.0):
    """A survey is a sphere with a gradient of n̄, so far away along z that its line of sight is nearly z."""
    frequency = np.fft.fftfreq(n)
    kx, ky, kz = np.ix_(*(2 * np.pi / cell * f for f in (frequency, frequency, np.fft.rfftfreq(n))))
    k = np.sqrt(kx**2 + ky**2 + kz**2)
    cic_power = np.prod(np.broadcast_arrays(*(1 - 2 / 3 * np.sin(q * cell / 2) ** 2 for q in (kx, ky, kz))), 0)
    amplitude = np.sqrt(compute_power(k, kz / np.maximum(k, 1e-9), alpha) * cic_power / cell**3) * (k > 0)
    noise = np.fft.rfftn(np.random.default_rng(seed).standard_normal((n, n, n)))
    delta = np.fft.irfftn(noise * amplitude / 2, (n, n, n), (0, 1, 2)).astype("f4")
    axis, dims = cell * (np.arange(n) - n / 2), ("x", "y", "z")
    attrs = {"nmesh": [n] * 3, "bias": 2.0, "f": 0.8, "los": "z", "geometry": "box", "redshift": 0.5}
    run = xr.Dataset({"delta_rec": (dims, delta)}, {"x": axis, "y": axis, "z": axis + distance * is_survey}, attrs)
    if is_survey:
        x, y, z = np.ix_(axis, axis, axis)
        run["footprint"] = dims, (x**2 + y**2 + z**2 < (0.42 * n * cell) ** 2).astype("f4")
        run["mean_density"] = run.footprint * (DENSITY * (1 + run.x / (n * cell))).astype("f4")
        run.attrs |= {"geometry": "survey", "los": "local", "randoms_per_tracer": 1e9}
    return link_fields_to_run(run)
