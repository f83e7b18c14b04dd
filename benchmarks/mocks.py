"""Check the mocks against theory and other codes, and measure their cost. Each figure is printed with its tolerance."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.ndimage import map_coordinates

import largerecon as lr
from largerecon.backends import cic
from largerecon.backends.points import PERIOD, encode_points
from largerecon.cosmology import compute_fiducial_power
from largerecon.engine.base import IMPORT_BYTES, TASK_OVERHEAD_BYTES
from largerecon.grid import Grid
from largerecon.mocks import initial
from largerecon.mocks.settings import Settings
from largerecon.mocks.spectrum import build_camb_parameters
from largerecon.modes import Modes, list_mode_numbers
from largerecon.stats.spectra import pool

BOX = {"boxsize": 250.0, "nparticles": 160}
FIRST_SEED = 101
# Gadget-4, TreePM with 128³ particles in 250 Mpc/h, FoF 0.2, z = 0.5: the number density above each mass.
GADGET = {1.3e13: 3.18e-4, 3.3e13: 1.01e-4, 6.6e13: 3.76e-5}
# r at k = 0.05, 0.1, ..., 0.5 on two boxes of another particle-mesh code, by (density, weight, bias, f).
RECONSTRUCTED = {
    (5e-4, "number", 1.8, 0.7629): [0.969, 0.944, 0.891, 0.799, 0.668, 0.548, 0.446, 0.355, 0.264, 0.214],
    (5e-4, "mass", 2.5, 0.7629): [0.981, 0.934, 0.850, 0.729, 0.578, 0.443, 0.322, 0.244, 0.176, 0.127],
    (1e-3, "mass", 2.25, 0.0): [0.987, 0.956, 0.890, 0.797, 0.681, 0.555, 0.442, 0.356, 0.274, 0.209],
}


def report_result(name, figure, tolerance, passed):
    print(f"{name}: {figure}  (expected: {tolerance}) {'ok' if passed else 'FAILED'}", flush=True)


def get_peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def load_suite(args):
    """The suite of small boxes, made once in --directory."""
    seeds = range(FIRST_SEED, FIRST_SEED + args.boxes)
    paths = lr.simulate_suite(args.directory, **BOX, seeds=seeds, engine=args.engine)
    return [lr.simulate(path, **BOX, seed=seed) for path, seed in zip(paths, seeds, strict=True)]


def compare_matter_with_linear(settings, seed, engine, edges):
    """The spectra of the particles, with the painting window removed, and of their linear field."""
    particles, linear, _ = settings.evolve(seed, engine)
    grid = settings.grid
    paint_buffer = cic.allocate_paint_buffer(grid.block, grid)
    fractions = np.column_stack([particles.points[axis] for axis in "xyz"]) / PERIOD
    cic.paint_points(paint_buffer, encode_points(fractions * settings.boxsize + particles.grid.origin, grid))
    x, y, z = (np.sinc(m / settings.nmesh) ** 2 for m in np.ix_(*list_mode_numbers(grid)))
    matter = (
        np.fft.irfftn(np.fft.rfftn(cic.get_painted_values(paint_buffer)) / (x * y * z))
        * grid.size
        / len(particles.points)
    )
    return lr.compare(matter - 1, linear, boxsize=settings.boxsize, edges=edges, engine=engine)


def check_growth(args):
    """Large-scale matter power against linear growth on the same phases."""
    settings = Settings(1000, 128, nmesh=128)
    score = compare_matter_with_linear(settings, FIRST_SEED, args.engine, [0.001, 0.02, 0.03, 0.04, 0.05])
    ratio = (score.power / score.power_truth).values
    report_result(
        f"P / P_linear at k = {score.k_mean.values.round(3)}", ratio.round(3), "1 ± 0.02", abs(ratio - 1).max() < 0.02
    )


def check_halofit(args):
    """Matter power against CAMB's halofit (Takahashi), each over its own linear spectrum."""
    import camb

    cosmology, settings, edges = lr.Cosmology(), Settings(**BOX, nmesh=160), np.arange(0.025, 0.53, 0.05)
    parameters = build_camb_parameters(cosmology, 20.0, [0.5, 0.0])
    parameters.InitPower.As *= (cosmology.sigma8 / camb.get_results(parameters).get_sigma8_0()) ** 2
    parameters.NonLinear = camb.model.NonLinear_pk
    parameters.NonLinearModel.set_params("takahashi")
    nonlinear = camb.get_results(parameters).get_matter_power_interpolator()
    k = np.sqrt(Modes(settings.grid, (list_mode_numbers(settings.grid)[0],) * 3).k2)
    k = k[(k > edges[0]) & (k < edges[-1])].astype(float)
    values, counts = np.unique(k, return_counts=True)
    spectra = nonlinear.P(0.5, values), compute_fiducial_power(values, 0.5)
    boost = np.divide(*(np.histogram(values, edges, weights=counts * power)[0] for power in spectra))
    seeds = range(FIRST_SEED, FIRST_SEED + args.boxes)
    score = pool([compare_matter_with_linear(settings, seed, args.engine, edges) for seed in seeds])
    ratio = (score.power / score.power_truth).values / boost
    report_result("P / P_halofit at k = 0.05 to 0.5", ratio.round(3), "1 ± 0.1", abs(ratio - 1).max() < 0.1)


def check_abundance(args):
    """Halo counts against Gadget-4's."""
    suite = load_suite(args)
    for mass, density in GADGET.items():
        ratios = [(sim.halos.mass >= mass).sum() / BOX["boxsize"] ** 3 / density for sim in suite]
        figure = f"{np.mean(ratios):.3f} ± {np.std(ratios, ddof=1) / len(suite) ** 0.5:.3f}"
        report_result(f"n(> {mass:.2g}) / Gadget-4", figure, "1 ± 0.2", abs(np.mean(ratios) - 1) < 0.2)


def check_velocities(args):
    """The slope of halo velocities against the linear flow of the modes below k = 0.06."""
    cosmology, cross, auto = lr.Cosmology(), 0.0, 0.0
    for sim in load_suite(args):
        grid = Grid.create(sim.linear.shape, BOX["boxsize"])
        modes = Modes.from_grid(grid)
        potential = np.fft.rfftn(sim.linear.values) * modes.inverse_k2 * (modes.k2 < 0.06**2)
        for axis in range(3):
            flow = np.fft.irfftn(1j * modes.k[axis] * potential) * 100 * cosmology.efunc(0.5) / 1.5
            linear = cosmology.growth_rate(0.5) * map_coordinates(
                flow, (sim.halos.position / grid.cell).T, mode="grid-wrap"
            )
            cross, auto = cross + linear @ sim.halos.velocity[:, axis], auto + linear @ linear
    report_result("halo velocity / linear velocity", f"{cross / auto:.3f}", "1 ± 0.05", abs(cross / auto - 1) < 0.05)


def simulate_with_phases(path, seed, engine):
    """A simulation whose modes, up to the Nyquist frequency of an .npz file's `linear`, are that field's."""
    linear, draw = np.load(path)["linear"], initial.draw_field
    top = (len(linear) - 1) // 2
    shared = np.ix_(*[np.arange(-top, top + 1)] * 2, np.arange(top + 1))

    def draw_constrained_field(delta, table, seed):
        draw(delta, table, seed)
        delta.modes[shared] = np.fft.rfftn(linear)[shared] / linear.size / lr.Cosmology().growth(0.5)

    with patch.object(initial, "draw_field", draw_constrained_field):
        return lr.simulate(**BOX, seed=seed, engine=engine)


def check_reconstruction(args):
    """r(k) of standard reconstruction against that on another code's halos."""
    suite = [simulate_with_phases(path, 200 + i, args.engine) for i, path in enumerate(args.phases)] or load_suite(args)
    for (density, weight, bias, f), reference in RECONSTRUCTED.items():
        boxes = []
        for sim in suite:
            halos, scores = sim.halos.select(density, weight), []
            for los in "xyz" if f else "z":
                observed = halos.to_redshift_space(los) if f else halos
                run = lr.reconstruct(observed, nmesh=64, bias=bias, f=f, los=los, engine=args.engine)
                scores.append(
                    lr.compare(run.delta_rec, sim.linear, edges=np.arange(0.025, 0.53, 0.05), engine=args.engine)
                )
            boxes.append(pool(scores))
        difference, scatter = pool(boxes).r.values - reference, np.std([box.r for box in boxes], 0, ddof=1) / 2**0.5
        name = f"n = {density:g}, {weight}-weighted, {'redshift' if f else 'real'} space, r − reference"
        report_result(name, difference.round(3), "0 ± 0.02", abs(difference).max() <= 0.02)
        print(f"  the scatter of a mean of two boxes, such as the reference: {scatter.round(3)}")


def time_simulation(args, boxsize, nparticles):
    lr.simulate(boxsize=25, nparticles=16, seed=0, engine=args.engine)  # compiles the kernels on a first run
    with tempfile.TemporaryDirectory() as directory:
        start, cpu = time.perf_counter(), time.process_time()
        sim = lr.simulate(
            Path(directory) / "box.zarr", boxsize=boxsize, nparticles=nparticles, seed=1, engine=args.engine
        )
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    projected = IMPORT_BYTES + TASK_OVERHEAD_BYTES + Settings(boxsize, nparticles).memory
    print(f"{nparticles}³ in {boxsize:g} Mpc/h, {args.engine.threads} threads: {len(sim.halos):,} halos")
    print(f"{seconds:.1f} s, and {cpu:.1f} s of CPU")
    report_result(
        "peak RSS",
        f"{get_peak_memory() / 1e9:.2f} GB",
        f"the projected {projected / 1e9:.2f} GB at most",
        get_peak_memory() <= projected,
    )
    return seconds


def check_speed(args):
    """160³ particles in 250 Mpc/h, to a store of halos."""
    seconds = time_simulation(args, **BOX)
    report_result("time", f"{seconds:.1f} s", "under 20 s on two cores", seconds < 20)


def check_memory(args):
    """Peak memory against the projection, by default for 640³ particles in 1 Gpc/h."""
    time_simulation(args, args.nparticles * 250 / 160, args.nparticles)
    if args.nparticles == 640:
        report_result("peak RSS", f"{get_peak_memory() / 1e9:.2f} GB", "20 GB at most", get_peak_memory() <= 20e9)


def check_galaxies(args):
    """A million Z07AB galaxies, in a small box repeated 5³ times."""
    args.boxes = 1
    (sim,) = load_suite(args)
    corners = np.indices((5, 5, 5), np.float32).reshape(3, -1, 1).transpose(1, 2, 0) * BOX["boxsize"]
    small = sim.halos.take(np.tile(np.arange(len(sim.halos)), 125))
    position = (sim.halos.position + corners).reshape(-1, 3)
    halos = lr.Catalog(position, 1250, None, small.velocity, small.mass, redshift=0.5, extra=small.extra)
    start = time.perf_counter()
    result = lr.populate(halos, lr.HOD(a_bias=0.2, eta_conc=0.8, eta_cent=0.3), seed=1, density=5.2e-4)
    seconds = time.perf_counter() - start
    name = f"{len(result):,} galaxies in {len(halos):,} halos"
    report_result(name, f"{seconds:.2f} s, peak RSS {get_peak_memory() / 1e9:.2f} GB", "under 2 s", seconds < 2)


def check_assembly(args):
    """The large-scale bias of galaxies when assembly bias moves them to halos of high or of low concentration."""
    bias, counts = {}, {}
    for sim in load_suite(args):
        for a_bias in (-1, 0, 1):
            for seed in range(4):
                mock = lr.populate(sim.halos, lr.HOD(a_bias=a_bias), seed=seed)
                field = lr.reconstruct(mock, nmesh=64, bias=2, engine=args.engine).delta_g
                score = lr.compare(field, sim.linear, edges=[0.01, 0.1], engine=args.engine)
                bias.setdefault(a_bias, []).append((score.power_cross / score.power_truth).item())
                counts[a_bias] = counts.get(a_bias, 0) + len(mock)
    ratios = np.array([counts[a_bias] / counts[0] for a_bias in (-1, 1)])
    report_result(
        "galaxies at a_bias = −1, 1 over those at 0", ratios.round(4), "1 ± 0.005", abs(ratios - 1).max() < 0.005
    )
    low, middle, high = (np.mean(values) for values in bias.values())
    # Above the nonlinear mass, N-body halos of low concentration are the more clustered (Wechsler et al. 2006).
    report_result("bias at a_bias = −1, 0, 1", np.round([low, middle, high], 3), "falling", low > middle > high)


def main():
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for check in checks:
        command = commands.add_parser(check.__name__.removeprefix("check_"), help=check.__doc__)
        command.set_defaults(check=check)
        command.add_argument("--threads", type=int, help="default: one for each core")
        if check is check_reconstruction:
            command.add_argument("--phases", nargs="+", default=[], metavar="NPZ", help="the reference's own boxes")
        if check is check_memory:
            command.add_argument("--nparticles", type=int, default=640)
        elif check not in (check_growth, check_speed):
            command.add_argument("--boxes", type=int, default=4 if check is check_halofit else 12)
            command.add_argument("--directory", default=Path(tempfile.gettempdir()) / "largerecon-mocks")
    args = parser.parse_args()
    args.engine = lr.Threads(args.threads)
    args.check(args)


if __name__ == "__main__":
    main()
