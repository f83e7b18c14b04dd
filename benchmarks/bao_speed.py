"""The speed of multipoles, of a fit, and of a whole survey from its files.

python benchmarks/bao_speed.py [multipoles fit survey]. jax-power is timed beside us where it can be imported.
"""

import argparse
import importlib.util
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import BOX, CELL, make_tiled_positions, measure_command, report_figure, time_best

import largerecon as lr

ELLS = (0, 2, 4)


def compute_jax_multipoles(data, randoms, nmesh, side, center, edges, resampler, interlacing):
    import jax
    import jaxpower

    mesh = jaxpower.MeshAttrs(meshsize=nmesh, boxsize=side, boxcenter=center)
    fkp = jaxpower.FKPField(*(jaxpower.ParticleField(position, attrs=mesh) for position in (data, randoms)))
    bins = jaxpower.BinMesh2SpectrumPoles(mesh, edges=edges, ells=ELLS)
    norm, noise = jaxpower.compute_fkp2_normalization(fkp, bin=bins), jaxpower.compute_fkp2_shotnoise(fkp, bin=bins)
    field = fkp.paint(resampler=resampler, interlacing=interlacing, compensate=True, out="real")
    spectrum = jax.jit(jaxpower.compute_mesh2_spectrum, static_argnames=["los"])(field, bin=bins, los="firstpoint")
    spectrum = spectrum.clone(norm=norm, num_shotnoise=noise)
    return np.reshape(spectrum.value(), (len(ELLS), -1)).T * np.mean(norm)


def time_multipoles(args):
    for nmesh in args.sizes:
        side, center = nmesh * CELL, np.array([0.3, -0.2, 1.5], "f4") * np.float32(nmesh * CELL)
        data = (make_tiled_positions(nmesh) - np.float32(side / 2)) / np.float32(1.2) + center
        randoms = (np.random.default_rng(1).random((20 * len(data), 3), "f4") - 0.5) * np.float32(side / 1.2) + center
        edges, repeats = np.arange(0.0101, np.pi / CELL, 0.005), 2 if nmesh < 400 else 1
        for resampler, interlacing in (("cic", 0), ("tsc", 2)):
            options = {"nmesh": nmesh, "edges": edges, "resampler": resampler, "interlacing": interlacing}

            def measure(options=options, data=data, randoms=randoms, side=side, center=center):
                catalog = lr.Catalog(data, side, origin=center - side / 2)
                return lr.catalog_power(catalog, randoms=lr.Catalog(randoms), los="local", **options)

            name, (ours, poles) = f"{nmesh}³ {resampler}, {interlacing or 1} meshes", time_best(measure, repeats)
            if importlib.util.find_spec("jaxpower") is None:
                report_figure(name, f"{ours:.2f} s with the window; jax-power cannot be imported")
                continue
            peer = partial(compute_jax_multipoles, data, randoms, side=side, center=center, **options)
            theirs, expected = time_best(peer, 1)
            error = np.nanmax(abs(poles.power.data * poles.norm - expected)) / np.nanmax(expected)
            figure = f"{ours:.2f} s against {theirs:.1f} s: {theirs / ours:.1f} times; answers differ by {error:.0e}"
            report_figure(name, figure, "8 times, 1e-3", theirs >= 8 * ours and error < 1e-3)


def time_fit(args):
    """The first fit of a process, with its window matrix and its covariance, after the imports."""
    fit_bao = lr.fit_bao
    run = lr.reconstruct(lr.Catalog(make_tiled_positions(64), 250, redshift=0.5), bias=1.8, f=0.76)
    measurement, start = lr.measure_multipoles(run.delta_rec), time.perf_counter()
    fit_bao(measurement)
    report_figure("a fit", f"{(seconds := time.perf_counter() - start):.2f} s", "0.5 s", seconds < 0.5)


def time_survey(args):
    """DESI's LRGs from z = 0.4 to 1.1, over the area that holds a million."""
    sky = {"ra": (150, 216), "dec": (-8, 32), "holes": 200, "completeness": (0.8, 1), "randoms_per_tracer": 20}
    mock = lr.make_cut_sky(lr.read_catalog(BOX), args.directory, seed=1, preset="desi-lrg", density=4.9e-4, **sky)
    data, randoms = args.directory / "LRG_NGC_clustering.dat.fits", args.directory / "LRG_NGC_0_clustering.ran.fits"
    name = f"{len(mock.data):,} galaxies and {len(mock.randoms):,} randoms, from FITS files to both fits"
    del mock
    seconds, peak, _ = measure_command(
        "bao", data, args.directory / "out", "--randoms", randoms, "--preset", "desi-lrg", "--memory", "4GB"
    )
    report_figure(name, f"{seconds:.0f} s, {peak / 1e9:.2f} GB", "180 s, 4 GB", seconds <= 180 and peak <= 4e9)


SECTIONS = {"fit": time_fit, "multipoles": time_multipoles, "survey": time_survey}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--sizes", type=lambda text: json.loads(f"[{text}]"), default=[256, 512])
    arguments = parser.parse_args()
    os.environ["LARGERECON_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory() as directory:
        arguments.directory = Path(directory)
        for section in arguments.sections or SECTIONS:
            SECTIONS[section](arguments)
