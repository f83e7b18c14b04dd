"""Count the false refusals of seeded, valid boxes and cut skies, and time the checks against a whole run.

python benchmarks/checks.py [SEED_COUNT]
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import CELL, PARAMETERS, make_tiled_positions, report_figure, time_best

import largerecon as lr
from largerecon.catalog.summary import summarize_catalog
from largerecon.jobs.reconstruct import open_job
from largerecon.jobs.validation import find_mismatches

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import random_mocks

MAX_NODES = 128**3


def run_valid_inputs(seed):
    """Whole runs, so that the mask's check is made too. A survey has its default cell wherever that is affordable."""
    catalog, parameters = random_mocks.make_box(seed)
    yield partial(lr.displacement, catalog, nmesh=16, **parameters)
    data, randoms, parameters = random_mocks.make_cut_sky(seed)
    radius = (10, 15)[seed % 2]
    cellsize = max(radius / 3, (np.prod(1.2 * np.ptp(randoms.position, axis=0) + 6 * radius) / MAX_NODES) ** (1 / 3))
    options = {"smoothing_radius": radius, "cellsize": cellsize, "niterations": 0}
    yield partial(lr.displacement, data, randoms=randoms, **options, **parameters)


def count_false_refusals(seed_count):
    refusal_count = 0
    for seed in range(seed_count):
        for run in run_valid_inputs(seed):
            try:
                run()
            except lr.InputError as error:
                refusal_count += 1
                print(f"seed {seed}: {error}")
    report_figure(
        f"false refusals of {seed_count} boxes and {seed_count} cut skies", refusal_count, 0, refusal_count == 0
    )


def time_checks(name, catalog, **options):
    def run_checks():
        with open_job(catalog, **options) as job:
            return list(find_mismatches(job.settings, job.catalogs, [job.summarize(item) for item in job.catalogs]))

    catalogs = [catalog, *(value for value in options.values() if isinstance(value, lr.Catalog))]
    seconds = time_best(run_checks, 10)[0] - time_best(lambda: list(map(summarize_catalog, catalogs)), 10)[0]
    fraction = seconds / time_best(lambda: lr.reconstruct(catalog, **options))[0]
    report_figure(f"{name}: checks", f"{1e3 * seconds:.1f} ms, {fraction:.1%} of reconstruct", "5%", fraction <= 0.05)


if __name__ == "__main__":
    os.environ["LARGERECON_PROGRESS"] = "0"
    count_false_refusals(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
    for nmesh in (128, 256):
        position, side = make_tiled_positions(nmesh), nmesh * CELL
        time_checks(f"{nmesh}³ box", lr.Catalog(position, side), **PARAMETERS)
        randoms = lr.Catalog(side * (1 + np.random.default_rng(0).random((20 * len(position), 3), "f4")))
        time_checks(
            f"{nmesh}³ survey", lr.Catalog(position + np.float32(side)), randoms=randoms, nmesh=nmesh, **PARAMETERS
        )
