"""The figures of the reproduction as Markdown tables. A ± is the standard deviation between boxes."""

import itertools
import subprocess
import sys

import numpy as np
from figures import METHODS, evaluate_mass_scatter
from study import DENSITIES, SPACES, TRACERS

import largerecon as lr
from largerecon.engine.store import choose_chunks
from largerecon.jobs.correct import Correction, CorrectionOptions

PAPER_DAMPING = 5.6  # Mpc/h: the paper multiplies the signal of standard reconstruction by exp(−k² 5.6²)


def format_table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def get_r03(score):
    return score.r.sel(k=0.3).item()


def compute_sigma(score, damping=0.0):
    return 100 * lr.bao_error(score, damping=damping)


def format_cell(result, method, function):
    return "{:.3f} ± {:.3f}".format(*result.measure(method, function))


def tabulate_settings(study):
    rows = []
    for tracer, density, space in itertools.product(TRACERS, DENSITIES, SPACES):
        result = study.evaluate(tracer, density, space)
        cells = [format_cell(result, method, function) for function in (get_r03, compute_sigma) for method in METHODS]
        rows.append([tracer, f"{density:g}", space, *cells, f"{result.compute_minimum_gain():+.4f}"])
    header = [
        "Tracer",
        "n",
        "Space",
        "r(0.3) standard",
        "r(0.3) corrected",
        "σ % standard",
        "σ % corrected",
        "Minimum gain",
    ]
    return format_table(header, rows)


def tabulate_bao_errors(study):
    """The errors, and how much smaller the corrected one is than each of standard reconstruction's."""
    error_rows, gain_rows = [], []
    for tracer, density in itertools.product(TRACERS, DENSITIES):
        result = study.evaluate(tracer, density)
        by_radius = {
            radius: compute_sigma(study.evaluate(tracer, density, model=None, smoothing_radius=radius)["standard"])
            for radius in study.scale.radii
        }
        radius, corrected = min(by_radius, key=by_radius.get), compute_sigma(result["corrected"])
        damped, undamped = (compute_sigma(result["standard"], damping) for damping in (PAPER_DAMPING, 0.0))
        cells = [f"{damped:.3f}", f"{undamped:.3f}", f"{by_radius[radius]:.3f} (R = {radius})", f"{corrected:.3f}"]
        error_rows.append([tracer, f"{density:g}", *cells])
        gains = [f"{1 - corrected / error:.0%}" for error in (damped, undamped, by_radius[radius])]
        gain_rows.append([tracer, f"{density:g}", *gains])
    standard_columns = ["Standard, paper's convention", "Standard, same formula", "Standard, best R"]
    error_table = format_table(["Tracer", "n", *standard_columns, "Corrected"], error_rows)
    gain_table = format_table(["Tracer", "n", "Paper's convention", "Same formula", "Best R"], gain_rows)
    return f"{error_table}\n\n{gain_table}"


def tabulate_crossover(study):
    """The scatter at which mass weights stop beating number weights."""
    (noisy, number), row = evaluate_mass_scatter(study), []
    for k in (0.1, 0.2, 0.3, 0.4):
        loss = [(number.r - score.r).sel(k=k).item() for score in noisy]
        row.append(f"{np.interp(0, loss, study.scale.scatters):.2f}")
    return format_table(["k", 0.1, 0.2, 0.3, 0.4], [["Crossover, dex", *row]])


def tabulate_larger_box(study):
    rows = []
    for tracer in TRACERS:
        small, large = (study.evaluate(tracer, pairs=pairs) for pairs in (study.coarse, study.large))
        lowest = " → ".join(f"{large[method].r[0]:.4f}" for method in METHODS)
        rows.append(
            [
                tracer,
                format_cell(small, "corrected", get_r03),
                f"{get_r03(large['corrected']):.3f}",
                lowest,
                f"{large.compute_minimum_gain():+.4f}",
            ]
        )
    return format_table(
        ["Tracer", "r(0.3), small boxes", "r(0.3), larger box", "r below k = 0.025", "Minimum gain"], rows
    )


def tabulate_mismatches(study):
    cases = {
        "Z07 galaxies, Z07 model": study.evaluate("galaxies", hod="z07", model=study.z07_model),
        "Z07 galaxies, Z07AB model": study.evaluate("galaxies", hod="z07"),
        "Z07AB galaxies, halo model": study.evaluate("galaxies", model="halos"),
        "Fiducial Z07 galaxies, galaxy model": study.evaluate("galaxies", pairs=study.fiducial_galaxies),
        "Fiducial Z07 galaxies, halo model": study.evaluate("galaxies", pairs=study.fiducial_galaxies, model="halos"),
    }
    rows = [[name, *(format_cell(result, method, get_r03) for method in METHODS)] for name, result in cases.items()]
    return format_table(["Case", "r(0.3) standard", "r(0.3) corrected"], rows)


def tabulate_ranges(study):
    """The ends of the shipped models' ranges, which they must accept."""
    cases, rows = study.scale.range_ends, []
    for tracer in TRACERS:
        results = [study.evaluate(tracer, density, bias_factor=factor, draws=1) for density, factor in cases]
        rows.append([tracer, *(" → ".join(f"{get_r03(result[m]):.3f}" for m in METHODS) for result in results)])
    return format_table(["r(0.3)", *(f"n = {density:g}, bias × {factor}" for density, factor in cases)], rows)


STEP_SCRIPT = """
import sys, numpy as np, largerecon as lr
from largerecon.networks.parameters import RunParameters
from largerecon.training.optimizer import Sample, Trainer
kind, boundary, inputs, outputs = *sys.argv[1:3], *map(int, sys.argv[3:5])
run = RunParameters.from_attrs(lr.reconstruct(lr.read_catalog(sys.argv[5]).select(5e-4), bias=1.8).attrs)
fields, target = np.ones((2, *[inputs] * 3), "f4"), np.ones([outputs] * 3, "f4")
Trainer(kind, None, 1, 0, "cpu").run_step(Sample(fields, target, run, boundary))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def tabulate_memory(study):
    """Table 2. Training takes one sample at a time, so its memory does not depend on the volume."""
    rows = []
    for kind, boundary, input_size, output_size in study.scale.measured_steps:
        command = [sys.executable, "-c", STEP_SCRIPT, kind, boundary, str(input_size), str(output_size), study.test[0]]
        peak = subprocess.check_output(command, text=True)
        rows.append([f"Training the {kind} network on {input_size}³, measured", f"{int(peak) * 1024 / 1e9:.2f} GB"])
    attrs = lr.reconstruct(lr.read_catalog(study.test[0]).select(5e-4), bias=1.8).attrs
    for n in study.scale.meshes:
        engine, larger = lr.Threads(2).with_memory("2GB"), attrs | {"nmesh": [n] * 3, "boxsize": [n * 3.90625] * 3}
        plan = Correction.create(
            larger, CorrectionOptions("halos"), engine, choose_chunks((n,) * 3), study.output_directory
        ).plan()
        rows.append([f"Correcting {n}³ within 2 GB, planned", f"{plan.memory / 1e9:.2f} GB"])
    return format_table(["Job", "Peak memory of the process"], rows)


def tabulate_learning(study):
    rows = [
        [network, ", ".join(f"{entry['step']}: {entry['r(0.3)']:.3f}" for entry in model.card["history"])]
        for network, model in study.learning.items()
    ]
    return format_table(["Network", "Step: validation r(0.3)"], rows)


TABLES = {
    "The twelve settings": tabulate_settings,
    "BAO errors in redshift space, in percent for 1 (Gpc/h)³": tabulate_bao_errors,
    "Mass scatter": tabulate_crossover,
    "A larger box": tabulate_larger_box,
    "Misspecification": tabulate_mismatches,
    "The ends of the valid ranges": tabulate_ranges,
    "Memory": tabulate_memory,
    "Learning at equal work": tabulate_learning,
}
