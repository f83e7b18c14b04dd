"""The general models' accuracy on surveys and on boxes, on simulations that they have not seen.

python benchmarks/models.py DIRECTORY [CHECK ...]. The simulations are kept in DIRECTORY, which may be the one of
examples/paper/reproduce.py. It needs the extra camb.
"""

import argparse
import itertools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import report_figure
from scipy.ndimage import distance_transform_edt

import largerecon as lr
from largerecon.networks.weights import TRACERS

BINS = {"dk": 0.05, "kmax": 0.5}
FIELDS = ("delta_rec", "delta_lin")
EDGE_WIDTH = 20  # Mpc/h
SKY = {"ra": (150, 170), "dec": (-10, 10), "holes": 25, "completeness": (0.8, 1), "randoms_per_tracer": 20}
# The redshift of the box, the HOD, its density and the width of the footprint in degrees.
DESI_TRACERS = {
    "desi-bgs": (0.3, lr.HOD(), 6e-4, 30),
    "desi-lrg": (0.75, lr.HOD(), 6e-4, 12),
    "desi-elg": (1.2, "elg", 1.1e-3, 10),
    "desi-qso": (1.5, "elg", 2e-4, 20),
}


def simulate_boxes(args, name="test", count=8, nparticles=256, **options):
    seeds = range(1, count + 1)
    return lr.simulate_suite(
        args.directory / name, boxsize=250.0, nparticles=nparticles, seeds=seeds, min_particles=8, **options
    )


def get_model(args, name):
    return args.models / f"{name}.safetensors" if args.models else f"{name}-general"


def get_r(scores, k=0.3):
    return lr.pool(scores).r.sel(k=k).item()


def format_scores(standard, corrected):
    """r at three k, and the smallest gain in any bin."""
    minimum_gain = float((lr.pool(corrected).r - lr.pool(standard).r).min())
    columns = [f"r({k}) {get_r(standard, k):.3f} → {get_r(corrected, k):.3f}" for k in (0.1, 0.2, 0.3)]
    return f"{', '.join(columns)}, minimum gain {minimum_gain:+.4f}", minimum_gain


def correct_cut_sky(tracers, linear, model, smoothing_radius, **sky):
    mock = lr.make_cut_sky(tracers, linear=linear, **sky)
    run = lr.reconstruct(
        mock.data,
        randoms=mock.randoms,
        bias=lr.fit_bias(lr.paint(tracers, nmesh=linear.shape), linear),
        f=lr.Cosmology().growth_rate(tracers.redshift),
        smoothing_radius=smoothing_radius,
        cellsize=min(smoothing_radius / 3, 8),
    )
    return lr.correct(run, model), mock.get_linear(run)


def score_fields(run, truth, mask):
    return [lr.compare(run[name], truth, mask=mask, allow_mismatch=True, **BINS) for name in FIELDS]


def check_cut_skies(args):
    for name, smoothing_radius in (("halos", 10), ("galaxies", 15)):
        inside, near_edge = [], []
        for seed, path in enumerate(simulate_boxes(args)[:4]):
            halos = lr.read_catalog(path)
            tracers = halos.select(7e-4) if name == "halos" else lr.populate(halos, density=7e-4, seed=seed)
            sky = SKY | {"nz": [(0.42, 6.9e-4), (0.5, 6.5e-4), (0.6, 3e-4)], "seed": seed, "footprint_seed": seed}
            run, truth = correct_cut_sky(tracers, lr.read_linear(path), get_model(args, name), smoothing_radius, **sky)
            distance = distance_transform_edt(run.footprint, smoothing_radius / 3)
            inside.append(score_fields(run, truth, run.footprint))
            near_edge.append(score_fields(run, truth, run.footprint * (distance < EDGE_WIDTH)))
        for region, scores, target in (("in the footprint", inside, 0.15), ("near an edge", near_edge, 0.1)):
            standard, corrected = map(list, zip(*scores, strict=True))
            figure, minimum_gain = format_scores(standard, corrected)
            is_met = get_r(corrected) - get_r(standard) >= target and minimum_gain >= -0.005
            report_figure(f"{name}, R = {smoothing_radius}, {region}", figure, f"+{target}, -0.005", is_met)


def check_desi_tracers(args):
    for preset, (redshift, hod, density, width) in DESI_TRACERS.items():
        (path,) = simulate_boxes(args, preset, 1, redshift=redshift)
        tracers = lr.populate(lr.read_catalog(path), hod, density=density, seed=1, max_unresolved=0.2)
        sky = SKY | {"ra": (150, 150 + width), "dec": (-width / 2, width / 2), "holes": width, "preset": preset}
        smoothing_radius = 30 if preset == "desi-qso" else 15
        model = get_model(args, "galaxies")
        run, truth = correct_cut_sky(tracers, lr.read_linear(path), model, smoothing_radius, seed=1, **sky)
        figure, minimum_gain = format_scores(*([score] for score in score_fields(run, truth, run.footprint)))
        name = f"{preset}, z = {redshift}, n = {run.density:.1e}, b = {run.bias:.1f}"
        report_figure(name, figure, "-0.005", minimum_gain >= -0.005)


def check_boxes(args):
    cases = {
        "line of sight along (1, -2, 2)": ({"los": (1, -2, 2)}, 0.72),
        "R = 15": ({"smoothing_radius": 15}, 0.72),
        "cell of 5": ({"cellsize": 5}, 0.71),
        "cell of 8": ({"cellsize": 8}, 0),
        "RecIso": ({"convention": "reciso"}, 0),
        "n = 2e-5": ({"density": 2e-5}, 0),
        "n = 2e-3": ({"density": 2e-3}, 0),
    }
    for name, (options, target) in cases.items():
        scores = lr.evaluate(simulate_boxes(args), lr.Setting(**options), get_model(args, "halos"), draws=1)
        figure, minimum_gain = format_scores(scores["standard"], scores["corrected"])
        is_met = get_r(scores["corrected"]) >= target and minimum_gain >= -0.005
        report_figure(f"halos, {name}", figure, f"{target}, -0.005", is_met)


def check_cosmologies(args):
    gains = {}
    for name, value in ("omega_m", 0.3175), ("omega_m", 0.26), ("omega_m", 0.36), ("sigma8", 0.7), ("sigma8", 0.92):
        boxes = simulate_boxes(args, f"{name}_{value}", 2, 160, cosmology=replace(lr.Cosmology(), **{name: value}))
        scores = lr.evaluate(boxes, lr.Setting(), get_model(args, "halos"))
        gains[name, value] = get_r(scores["corrected"]) - get_r(scores["standard"])
        fraction, transfer = gains[name, value] / gains["omega_m", 0.3175], lr.pool(scores["corrected"]).transfer
        figure = f"{format_scores(scores['standard'], scores['corrected'])[0]}, T(0.1) {transfer.sel(k=0.1):.3f}"
        report_figure(f"{name} = {value}", f"{figure}, {fraction:.0%} of the fiducial gain", "90%", fraction >= 0.9)


def check_amplitudes(args):
    """T(0.1) should be inversely proportional to the given bias, at any redshift, which the catalogue omits."""
    cases = [("test", {}, factor) for factor in (1, 0.83, 1.22)]
    cases += [(f"redshift_{z}", {"redshift": z, "nparticles": 160}, 1) for z in (0, 1.5)]
    ratios = []
    for name, options, factor in cases:
        (path,) = simulate_boxes(args, name, 1, **options)
        halos, truth = lr.read_catalog(path).select(5e-4), lr.read_linear(path)
        bias, f = factor * lr.fit_bias(lr.paint(halos), truth), lr.Cosmology().growth_rate(halos.redshift)
        catalog = replace(halos.to_redshift_space(), redshift=None)
        run = lr.correct(lr.reconstruct(catalog, bias=bias, f=f), get_model(args, "halos"))
        standard, corrected = (lr.compare(run[field], truth, **BINS).transfer.sel(k=0.1).item() for field in FIELDS)
        ratios.append(corrected * factor)
        figure = f"T(0.1) is {standard:.3f} standard and {corrected:.3f} corrected"
        is_met = np.isclose(ratios[-1], ratios[0], rtol=0.05)
        report_figure(f"z = {halos.redshift}, bias × {factor}", figure, "T × factor constant to 5%", is_met)


def check_paper_settings(args):
    for tracer, density, space in itertools.product(TRACERS, (5e-4, 1e-3), ("real", "redshift")):
        setting = lr.Setting(tracer, density, space)
        general, specialised = (
            get_r(lr.evaluate(simulate_boxes(args), setting, model, draws=1)["corrected"])
            for model in (get_model(args, tracer), tracer)
        )
        figure = f"r(0.3) is {general:.3f}, and {specialised:.3f} with the specialised model"
        report_figure(str(setting), figure, "-0.002", general >= specialised - 0.002)


CHECKS = {
    "paper": check_paper_settings,
    "boxes": check_boxes,
    "cut-skies": check_cut_skies,
    "desi": check_desi_tracers,
    "cosmologies": check_cosmologies,
    "amplitudes": check_amplitudes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--models", type=Path, help="a directory of other models, named halos.safetensors and so on")
    arguments = parser.parse_args()
    os.environ["LARGERECON_PROGRESS"] = "0"
    for check in arguments.checks or CHECKS:
        CHECKS[check](arguments)
