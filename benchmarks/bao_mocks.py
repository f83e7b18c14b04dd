"""The scatter, the errors and the bias of fit_bao, on independent mocks with random amplitudes.

python benchmarks/bao_mocks.py DIRECTORY [gain bias]. Simulations and measurements are kept in DIRECTORY, so the same
command resumes. The full suite takes about four hours of one core.
"""

import argparse
import itertools
import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from common import report_figure

import largerecon as lr
from largerecon.cosmology import load_fiducial_table
from largerecon.stats.bao.template import Template
from largerecon.tables.fiducial import create_distances

SIDE, PARTICLES, DENSITY, FIRST_SEED = 500.0, 256, 5e-4, 10_001
GROUP_COUNT = 10  # of mocks whose mean spectra are fitted, which gives a mean α and its error
RD_RATIO, RD_FRACTION = 1.05, 0.2  # of the second suite's sound horizon, and of the seeds that it repeats
OTHER_HOD = "z07ab"
ALPHAS = ["alpha_iso", "alpha_ap"]


@dataclass(frozen=True)
class Case:
    tracer: str
    geometry: str = "box"
    smoothing_radius: float = 15.0
    stretch: tuple[float, float] = (1.0, 1.0)  # along and across the line of sight
    bias_factor: float = 1.0
    hod: str | None = None
    rd_ratio: float = 1.0

    @property
    def true_alphas(self):
        along, across = self.stretch
        return np.array([(along * across**2) ** (-1 / 3) / self.rd_ratio, across / along])


def simulate_boxes(args, rd_ratio):
    count, options = args.count, {}
    if rd_ratio != 1:
        k = load_fiducial_table()[:, 0]
        template = Template.from_table(load_fiducial_table(), 0.01, 1)
        wiggles = template.compute_wiggles(k * rd_ratio) / template.compute_smooth(k * rd_ratio)
        count, options = round(RD_FRACTION * count), {"spectrum": np.c_[k, template.compute_smooth(k) * (1 + wiggles)]}
    seeds = range(FIRST_SEED, FIRST_SEED + max(count, GROUP_COUNT))
    return lr.simulate_suite(
        args.directory / f"rd_{rd_ratio:g}",
        boxsize=SIDE,
        nparticles=args.particles,
        seeds=seeds,
        min_particles=8,
        **options,
    )


def describe_sky():
    """A cone with holes and a falling n(z) that fits in one box, so that no volume repeats."""
    zrange = 0.62, 0.84
    half_width = 0.98 * np.degrees(SIDE / 2 / create_distances().compute_distance(zrange[1]))
    nz = [(zrange[0], 0.98 * DENSITY), (0.75, 0.95 * DENSITY), (zrange[1], 0.6 * DENSITY)]
    angles = {"ra": (-half_width, half_width), "dec": (-half_width, half_width)}
    return angles | {"zrange": zrange, "nz": nz, "holes": 15, "hole_radius": 0.3, "completeness": (0.85, 1)}


def measure_mock(case, path, seed):
    """The multipoles of the standard field, and for R = 15 those of the corrected and of the true field."""
    halos, linear = lr.read_catalog(path), lr.read_linear(path).load()
    if case.tracer == "halos":
        tracers = halos.select(DENSITY)
    else:
        tracers = lr.populate(halos, case.hod, density=DENSITY, seed=seed, max_unresolved=0.25)
    bias = case.bias_factor * lr.fit_bias(lr.paint(tracers), linear)
    options = {"bias": bias, "f": lr.Cosmology().growth_rate(halos.redshift), "smoothing_radius": case.smoothing_radius}
    if case.geometry == "survey":
        mock = lr.make_cut_sky(tracers, seed=seed, randoms_per_tracer=20, **describe_sky())
        run = lr.reconstruct(mock.data, randoms=mock.randoms, cellsize=5, **options).assign_attrs(
            redshift=halos.redshift
        )
    else:
        observed, scale = tracers.to_redshift_space("z"), np.take(case.stretch, [1, 1, 0])
        observed = replace(observed, position=observed.position * scale, boxsize=observed.boxsize * scale)
        run = lr.reconstruct(observed, nmesh=linear.shape, **options)
    if case.smoothing_radius != 15:
        return {"standard": lr.measure_multipoles(run.delta_rec)}
    run = lr.correct(run, case.tracer)
    fields = {"standard": run.delta_rec, "corrected": run.delta_lin}
    fields |= {"true": run.delta_lin.copy(data=linear.data)} if case == Case(case.tracer) else {}
    return {method: lr.measure_multipoles(field) for method, field in fields.items()}


def measure_suite(args, case):
    """Each method's measurement of each mock."""
    directory = args.directory / "multipoles" / lr.load_model(case.tracer).digest[:8]
    directory.mkdir(parents=True, exist_ok=True)
    mocks = []
    for index, path in enumerate(simulate_boxes(args, case.rd_ratio)):
        cache = directory / f"{'_'.join(map(str, vars(case).values()))}_{index}.pickle"
        if not cache.exists():
            cache.with_suffix(".partial").write_bytes(pickle.dumps(measure_mock(case, path, index)))
            cache.with_suffix(".partial").replace(cache)
        mocks.append(pickle.loads(cache.read_bytes()))
    return {method: [mock[method] for mock in mocks] for method in mocks[0]}


def fit_alphas(measurements, **options):
    """Values and errors, each as (measurement, α)."""
    fits = [lr.fit_bao(item, **options).sel(parameter=ALPHAS) for item in measurements]
    return np.array([fit.value for fit in fits]), np.array([fit.error for fit in fits])


def format_ratio(first, second):
    """1 − the ratio of two standard deviations on the same mocks, and its bootstrap error."""
    rows = np.random.default_rng(0).integers(len(first), size=(1000, len(first)))
    gain = 1 - first.std() / second.std()
    return gain, f"{gain:.1%} ± {np.std(first[rows].std(1) / second[rows].std(1)):.1%}"


def check_gain(args):
    for tracer, (geometry, target) in itertools.product(("halos", "galaxies"), (("box", 0.25), ("survey", 0.2))):
        suite, name = measure_suite(args, Case(tracer, geometry)), f"{tracer}, {geometry}"
        fits = {
            (method, k): fit_alphas(suite[method], kmax=k) for method in ("standard", "corrected") for k in (0.5, 0.3)
        }
        for radius in (10, 7):
            measurements = measure_suite(args, Case(tracer, geometry, radius))["standard"]
            fits[f"standard at R = {radius}", 0.5] = fit_alphas(measurements, kmax=0.5)
        for (method, kmax), (values, errors) in fits.items():
            has_error = (errors > 0).all(1)  # which a fit at a bound lacks
            pulls = ((values - 1) / errors)[has_error].std(0)
            figure = f"scatter of α_iso {values[:, 0].std():.2%}, pulls {pulls.round(2)} of {has_error.sum()} fits"
            report_figure(f"{name}, {method}, k < {kmax}", figure, "0.85 to 1.15", (abs(pulls - 1) <= 0.15).all())
            if method != "corrected":
                gain, figure = format_ratio(fits["corrected", kmax][0][:, 0], values[:, 0])
                is_headline = (method, kmax) == ("standard", 0.5)
                report_figure(
                    "  the corrected field's gain", figure, *((f"{target:.0%}", gain >= target) if is_headline else ())
                )


def fit_groups(measurements, **options):
    groups = [lr.combine_multipoles(measurements[index::GROUP_COUNT]) for index in range(GROUP_COUNT)]
    return fit_alphas(groups, **options)[0]


def check_bias(args):
    """Each case's mean is the fiducial one plus their difference on the same seeds."""
    for tracer in ("halos", "galaxies"):
        fiducial, suite = Case(tracer), measure_suite(args, Case(tracer))
        offsets = fit_groups(suite["corrected"]) - 1
        # The true field's α is 1 on average and shares the sample variance of the long modes, which this removes.
        damping = dict.fromkeys(("sigma_par", "sigma_perp"), (5.0, 1e-3))
        offsets -= 0.5 * (fit_groups(suite["true"], priors=damping, kmax=0.25) - 1)
        changes = [{"stretch": stretch} for scale in (0.96, 1.04) for stretch in ((scale, 1.0), (1.0, scale))]
        changes += [{"bias_factor": 0.85}, {"bias_factor": 1.15}, {"rd_ratio": RD_RATIO}]
        for change in [{}, *changes, *([{"hod": OTHER_HOD}] if tracer == "galaxies" else [])]:
            case = replace(fiducial, **change)
            measurements = measure_suite(args, case)["corrected"]
            differences = fit_groups(measurements) / case.true_alphas - fit_groups(
                suite["corrected"][: len(measurements)]
            )
            mean = offsets.mean(0) + differences.mean(0)
            error = np.hypot(offsets.std(0, ddof=1), differences.std(0, ddof=1)) / np.sqrt(GROUP_COUNT)
            is_met = (abs(mean) <= np.array([0.002, 0.006]) + 2 * error).all() and (error <= [0.0015, 0.0045]).all()
            figure = ", ".join(
                f"{name} {value:+.2%} ± {sigma:.2%}" for name, value, sigma in zip(ALPHAS, mean, error, strict=True)
            )
            report_figure(f"{tracer}, {change or 'fiducial'}", figure, "0.2% and 0.6% plus twice the error", is_met)


CHECKS = {"gain": check_gain, "bias": check_bias}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--count", type=int, default=200, help="of mocks")
    parser.add_argument("--particles", type=int, default=PARTICLES, help="a side")
    arguments = parser.parse_args()
    os.environ["LARGERECON_PROGRESS"] = "0"
    for check in arguments.checks or CHECKS:
        CHECKS[check](arguments)
