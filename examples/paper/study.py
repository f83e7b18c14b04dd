"""The simulations and scores of the reproduction. Each is saved when it is made, so the command resumes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xarray as xr

import largerecon as lr

TRACERS, DENSITIES, SPACES = ("halos", "halos-mass", "galaxies"), (5e-4, 1e-3), ("real", "redshift")
EDGES = np.array([0.001, *np.arange(0.025, 0.55, 0.05)])  # the first bin is empty in a box of 250 Mpc/h
FORWARD_FLOP = {"paper": 316e9, "fast": 64**3 * 62e3}  # of one training sample
VALIDATIONS = {"paper": 4, "fast": 8}  # points on each learning curve


@dataclass(frozen=True)
class Scale:
    """Boxes are `side` Mpc/h wide. The larger box is `factor` times as wide as the coarse ones, at their resolution."""

    side: float
    particles: int
    coarse_particles: int
    boxes: int
    factor: int
    draws: int
    scatters: tuple[float, ...]
    radii: tuple[float, ...]
    range_ends: tuple[tuple[float, float], ...]  # density and factor of the bias
    hod_draws: int  # on one box, in Figure 4
    tuning_steps: int
    learning_steps: dict[str, int]  # by network
    meshes: tuple[int, ...]
    measured_steps: tuple[tuple[str, str, int, int], ...]  # network, boundary, input size and output size


FULL = Scale(
    side=250.0,
    particles=256,
    coarse_particles=160,
    boxes=8,
    factor=3,
    draws=3,
    scatters=(0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0, 1.3),
    radii=(3, 5, 7, 15),
    range_ends=((3e-4, 0.85), (3e-4, 1.15), (1.2e-3, 0.85), (1.2e-3, 1.15)),
    hod_draws=5,
    tuning_steps=300,
    learning_steps={"paper": 40, "fast": round(40 * FORWARD_FLOP["paper"] / FORWARD_FLOP["fast"])},
    meshes=(256, 768, 2048),
    measured_steps=(("paper", "zeros", 50, 32), ("fast", "periodic", 64, 64)),
)
QUICK = Scale(
    side=93.75,
    particles=72,
    coarse_particles=60,
    boxes=2,
    factor=2,
    draws=1,
    scatters=(0, 1.0),
    radii=(5,),
    range_ends=((3e-4, 0.85),),
    hod_draws=2,
    tuning_steps=1,
    learning_steps={"fast": 2},
    meshes=(256,),
    measured_steps=(("general", "periodic", 16, 16),),
)


def pool_mu_bins(score):
    return lr.pool([score.isel(mu=index, drop=True) for index in range(score.sizes["mu"])])


@dataclass(frozen=True)
class Result:
    """The scores of one setting, in bins of k and μ, for each method and box."""

    scores: xr.Dataset

    def list_boxes(self, method):
        return [self.scores.sel({"method": method, "box": box}, drop=True) for box in self.scores.box.values]

    def pool_boxes(self, method):
        return lr.pool(self.list_boxes(method))

    def __getitem__(self, method):
        return pool_mu_bins(self.pool_boxes(method))

    def measure(self, method, function):
        """A figure of the summed spectra, and its standard deviation between boxes."""
        return float(function(self[method])), float(
            np.std([function(pool_mu_bins(box)) for box in self.list_boxes(method)], ddof=1)
        )

    def compute_deviation(self, method):
        """The standard deviation of the scores between boxes, over k."""
        return xr.concat([pool_mu_bins(box)[["r", "transfer"]] for box in self.list_boxes(method)], "box").std(
            "box", ddof=1
        )

    def compute_minimum_gain(self):
        """The minimum of corrected r − standard r, over every bin of k and μ."""
        return float((self.pool_boxes("corrected").r - self.pool_boxes("standard").r).min())


@dataclass(frozen=True)
class Study:
    output_directory: Path
    scale: Scale

    def _simulate_suite(self, name, first, count, side, particles):
        seeds = range(first, first + count)
        return lr.simulate_suite(
            self.output_directory / name, boxsize=side, nparticles=particles, seeds=seeds, min_particles=8
        )

    # The shipped models were trained on seeds from 1001, so none of these.
    @cached_property
    def test(self):
        return self._simulate_suite("test", 1, self.scale.boxes, self.scale.side, self.scale.particles)

    @cached_property
    def coarse(self):
        return self._simulate_suite("coarse", 21, self.scale.boxes, self.scale.side, self.scale.coarse_particles)

    @cached_property
    def large(self):
        scale = self.scale
        return self._simulate_suite("large", 41, 1, scale.factor * scale.side, scale.factor * scale.coarse_particles)

    @cached_property
    def fiducial_galaxies(self):
        """The test boxes filled by the fiducial Z07."""
        paths = [self.output_directory / "z07" / path.name for path in self.test]
        for seed, (halos, path) in enumerate(zip(self.test, paths, strict=True)):
            lr.populate(lr.read_catalog(halos), lr.HOD(), density=5e-4, seed=seed, store=path)
        return paths

    def evaluate(self, tracer, density=5e-4, space="redshift", *, model="own", pairs=None, draws=None, **setting):
        """With `model` "own", the tracer's shipped model, which must accept the run; with None, no correction."""
        setting, pairs = lr.Setting(tracer, density, space, **setting), pairs or self.test
        options = {"draws": draws or self.scale.draws, "allow_mismatch": model != "own" or self.scale is QUICK}
        model = model and lr.load_model(tracer if model == "own" else model)
        key = repr(
            (setting, model and model.card["fingerprint"], [Path(pair).parts[-2:] for pair in pairs], options["draws"])
        )
        path = self.output_directory / "scores" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.nc"
        if not path.exists():
            print("scoring", setting, flush=True)
            scores = lr.evaluate(pairs, setting, model, edges=EDGES, mu=3, **options)
            stacked = xr.concat([xr.concat(boxes, "box") for boxes in scores.values()], "method")
            path.parent.mkdir(exist_ok=True)
            stacked.assign_coords(method=list(scores), box=np.arange(len(pairs))).to_netcdf(
                path.with_suffix(".partial")
            )
            path.with_suffix(".partial").replace(path)
        return Result(xr.load_dataset(path))

    def train_model(self, name, **options):
        """A model trained on the coarse boxes, which are apart from the test boxes."""
        return lr.train(self.coarse, self.output_directory / f"{name}.safetensors", density=5e-4, **options)

    @cached_property
    def z07_model(self):
        options = {"tracer": "galaxies", "hod": "z07", "start": "galaxies", "validations": 1}
        return self.train_model("z07", steps=self.scale.tuning_steps, **options)

    @cached_property
    def learning(self):
        """Short runs of the paper's network and recipe, and of the fast network, with equal floating-point work."""
        models = {}
        for network, steps in self.scale.learning_steps.items():
            validations = min(steps, VALIDATIONS[network])
            models[network] = self.train_model(network, network=network, steps=steps, validations=validations, bias=1.8)
        return models
