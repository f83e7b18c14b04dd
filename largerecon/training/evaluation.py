"""Standard and corrected reconstruction against the truth, over a set of pairs."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from largerecon.engine import Engine, open_engine
from largerecon.grid import AXES
from largerecon.jobs.correct import correct
from largerecon.networks.modelfile import Model
from largerecon.stats import bao_error, compare, pool
from largerecon.training.dataset import Pair, Pairs, Paths
from largerecon.training.setting import Setting
from largerecon.training.workspace import open_pair_workspace

DEFAULT_BINS: dict[str, Any] = {"dk": 0.05, "kmax": 0.5}
VARIABLES = {"tracers": "delta_g", "standard": "delta_rec", "corrected": "delta_lin"}
Scores = dict[str, list[xr.Dataset]]


def evaluate(
    pairs: Paths,
    setting: Setting,
    model: str | os.PathLike | Model | None = None,
    *,
    draws: int = 3,
    device: str = "cpu",
    patches: bool = False,
    allow_mismatch: bool = False,
    memory: int | str | None = None,
    engine: Any = None,
    **bins: Any,
) -> Scores:
    """For "tracers", "standard" and, with a model, "corrected": one score for each pair. `pool` sums them.

    draws: runs of each pair, which take the three lines of sight in turn, each with its own HOD and mass scatter.
    device, patches, allow_mismatch: as in `correct`.
    The other keywords are `compare`'s bins.
    """
    correct_run = None
    if model is not None:
        correct_run = partial(correct, model=model, device=device, patches=patches, allow_mismatch=allow_mismatch)
    compare_field = partial(compare, **(bins if "edges" in bins else DEFAULT_BINS | bins))
    with open_engine(engine, memory, shared=False) as opened:
        evaluator = Evaluator(correct_run, compare_field, draws, opened)
        return evaluator.score_pairs(Pairs(pairs, cache_bytes=0), setting)


@dataclass(frozen=True)
class Evaluator:
    """The two functions are `correct` and `compare`, with their options bound."""

    correct_run: Callable[..., xr.Dataset] | None
    compare_field: Callable[..., xr.Dataset]
    draw_count: int
    engine: Engine
    scratch: Path | None = None

    def score_pairs(self, pairs: Iterable[Pair], setting: Setting) -> Scores:
        draws_differ = setting.space == "redshift" or setting.tracer == "galaxies" or setting.scatter
        draws_differ = draws_differ or setting.geometry == "survey"
        scores: Scores = defaultdict(list)
        for index, pair in enumerate(pairs):
            pair = pair.resample(setting.cellsize)
            draws = [
                self._score_draw(pair, setting, seed=index * self.draw_count + draw, los="zxy"[draw % 3])
                for draw in range(self.draw_count if draws_differ else 1)
            ]
            for name in draws[0]:
                scores[name].append(pool([draw[name] for draw in draws]))
        return dict(scores)

    def _score_draw(self, pair: Pair, setting: Setting, seed: int, los: str) -> dict[str, xr.Dataset]:
        with open_pair_workspace(pair, self.engine, pair.grid.size, self.scratch) as workspace:
            tracers = setting.select_tracers(pair, seed)
            # Scatter in the masses does not change the bias, but makes a fit to it noisy.
            exact_tracers = replace(setting, scatter=0.0).select_tracers(pair, 0) if setting.scatter else tracers
            bias = workspace.estimate_bias(exact_tracers, setting)
            observation = setting.observe_tracers(pair, tracers, los, np.random.default_rng([seed, 4]))
            run = workspace.reconstruct(observation, setting, bias, setting.get_growth_rate(pair))
            if self.correct_run is not None:
                run = self.correct_run(run, engine=self.engine)
            # Only the tracers must correlate with the truth: the output of an untrained network need not.
            truth = pair.linear.assign_coords({axis: run[axis] for axis in AXES})  # a survey's box has been moved
            keywords = {"mask": run.get("footprint"), "engine": self.engine}
            return {
                name: self.compare_field(run[variable], truth, allow_mismatch=name != "tracers", **keywords)
                for name, variable in VARIABLES.items()
                if variable in run
            }


def summarize_scores(setting: Setting, scores: Scores) -> dict[str, Any]:
    """A row of a model's card: r(k), r(0.3) and the BAO error in percent for 1 (Gpc/h)³, before and after."""
    pooled = [pool(scores[name]) for name in ("standard", "corrected")]
    correlations = [score.r.dropna("k") for score in pooled]
    return {
        "setting": str(setting),
        "k": correlations[1].k.values.tolist(),
        "r": [r.values.round(4).tolist() for r in correlations],
        "r(0.3)": [round(float(r.sel(k=0.3, method="nearest")), 4) for r in correlations],
        "sigma": [round(100 * bao_error(score), 4) for score in pooled],
    }
