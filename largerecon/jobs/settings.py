"""The options of a reconstruction, checked against each other and against the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from largerecon.catalog import Catalog
from largerecon.catalog.summary import Summary
from largerecon.checks.clustering import estimate_selection
from largerecon.checks.contrast import choose_mismatch, measure_box_contrasts
from largerecon.errors import InputError, parse_choice, parse_integer, parse_number
from largerecon.grid import Grid
from largerecon.jobs.grids import make_box_grid, make_survey_grid
from largerecon.line_of_sight import FixedLineOfSight, LineOfSight, LocalLineOfSight, parse_line_of_sight
from largerecon.parameters import Parameters

MAX_RANDOMS = 1000  # a tracer
DEFAULT_RAN_MIN = 0.01  # as in pyrecon
SPARSE_RANDOMS = 0.025  # in a cell: with fewer, the default ran_min would mask part of the footprint
Summarize = Callable[[Catalog], Summary]


@dataclass(frozen=True)
class Options:
    """The keywords of `reconstruct` that decide its values, as the user gave them."""

    bias: float
    nmesh: ArrayLike | None = None
    cellsize: float | None = None
    f: float | None = None
    los: ArrayLike | None = None
    smoothing_radius: float = 10.0
    niterations: int | None = None
    randoms: Catalog | str | float | None = "lattice"
    ran_min: float | None = None
    convention: str = "recsym"
    seed: int = 0


@dataclass(frozen=True)
class Survey:
    randoms: Catalog
    ran_min: float
    is_ran_min_given: bool
    fills_box: bool  # whether it is a periodic box that has a catalogue of randoms


@dataclass(frozen=True)
class Settings:
    grid: Grid
    parameters: Parameters
    line_of_sight: LineOfSight
    survey: Survey | None
    box_randoms: str | float  # "lattice", or the number for each tracer
    seed: int

    def build_attrs(self, catalog: Catalog, summary: Summary) -> dict[str, Any]:
        """What a result records. Nothing is None, which NetCDF cannot store."""
        grid, parameters = self.grid, self.parameters
        attrs = {
            "geometry": "survey" if self.survey else "box",
            "nmesh": list(grid.shape),
            "boxsize": list(grid.boxsize),
            "origin": list(grid.origin),
            "bias": parameters.bias,
            "f": parameters.f,
            "los": self.line_of_sight.name,
            "smoothing_radius": parameters.smoothing_radius,
            "niterations": "converged" if parameters.niterations is None else parameters.niterations,
            "randoms": "catalogue" if self.survey else self.box_randoms,
            "convention": parameters.convention,
            "seed": self.seed,
            "space": "redshift" if parameters.f > 0 else catalog.space or "real",
            "tracers": summary.count,
            "weighting": summary.weighting,
        }
        if self.survey:
            attrs["ran_min"] = self.survey.ran_min
        else:
            attrs["density"] = summary.count / grid.volume
            attrs["shot_noise"] = grid.volume * summary.weights.squares / summary.weights.total**2
        return attrs if catalog.redshift is None else attrs | {"redshift": catalog.redshift}


def resolve_settings(catalog: Catalog, options: Options, summarize: Summarize) -> Settings:
    if not isinstance(catalog, Catalog):
        raise InputError(f"expected a Catalog, not {type(catalog).__name__}: see Catalog and read_catalog")
    parameters, seed = _parse_parameters(catalog, options), parse_integer("seed", options.seed)
    line_of_sight = _choose_line_of_sight(catalog, options, parameters.f)
    survey: Survey | None = None
    box_randoms: str | float = "lattice"
    if isinstance(options.randoms, Catalog):
        summaries = [summarize(catalog), summarize(options.randoms)]
        grid = make_survey_grid(catalog, summaries, options.nmesh, options.cellsize, parameters.smoothing_radius)
        survey = _describe_survey(catalog, options.randoms, summaries[1], grid, options.ran_min)
        min_distance = min(np.linalg.norm(summary.sample.position, axis=0).min() for summary in summaries)
    else:
        grid = make_box_grid(catalog, options.nmesh, options.cellsize)
        box_randoms = _parse_box_randoms(options.randoms)
        min_distance = np.linalg.norm(np.clip(0, grid.origin, np.add(grid.origin, grid.boxsize)))
    if isinstance(line_of_sight, LocalLineOfSight):
        line_of_sight = LocalLineOfSight(float(min_distance))
    return Settings(grid, parameters, line_of_sight, survey, box_randoms, seed)


def _parse_parameters(catalog: Catalog, options: Options) -> Parameters:
    if options.f is None and catalog.space == "redshift":
        raise InputError(
            "the catalogue is in redshift space, and no growth rate was given: give f= (--f) or a survey's preset, "
            "or f=0 to leave the redshift-space distortions in"
        )
    return Parameters(
        bias=parse_number("bias", options.bias, above=0),
        f=0.0 if options.f is None else parse_number("f", options.f, minimum=0),
        smoothing_radius=parse_number("smoothing_radius", options.smoothing_radius, minimum=0),
        niterations=None if options.niterations is None else parse_integer("niterations", options.niterations),
        convention=parse_choice("convention", options.convention, ("recsym", "reciso")),
    )


def _choose_line_of_sight(catalog: Catalog, options: Options, f: float) -> LineOfSight:
    is_survey = isinstance(options.randoms, Catalog)
    if options.los is None and catalog.los is None and is_survey and f > 0 and catalog.boxsize is not None:
        raise InputError(
            'a box with a catalogue of randoms could be periodic or a survey: give los, an axis or "local"'
        )
    default = catalog.los or ("local" if is_survey else "z")
    line_of_sight = parse_line_of_sight(default if options.los is None else options.los)
    if f > 0 and catalog.space == "real":
        raise InputError(
            "f > 0 needs a catalogue in redshift space, and this one is in real space: "
            "call to_redshift_space (--to-redshift-space), or set f to 0"
        )
    if f > 0 and catalog.los and abs(np.dot(catalog.los, line_of_sight.direction)) < 1 - 1e-6:
        shifted_along = FixedLineOfSight(catalog.los).name
        raise InputError(f"los is {line_of_sight.name}, but the catalogue was shifted along {shifted_along}")
    return line_of_sight


def _parse_box_randoms(randoms: str | float | None) -> str | float:
    if randoms is None or isinstance(randoms, str):
        return parse_choice("randoms", randoms or "lattice", ["lattice"])
    if np.ndim(randoms):
        raise InputError('randoms must be a Catalog, "lattice" or a number, not an array: use Catalog(position)')
    if (count := parse_number("randoms", randoms, minimum=1)) > MAX_RANDOMS:
        raise InputError(f"randoms is the number for each tracer, at most {MAX_RANDOMS}, not {count:g}")
    return count


def _describe_survey(data: Catalog, randoms: Catalog, summary: Summary, grid: Grid, ran_min: float | None) -> Survey:
    spans_box = data.boxsize is not None and (summary.high - summary.low >= 0.9 * np.array(grid.boxsize)).all()
    fills_box = spans_box and choose_mismatch(measure_box_contrasts(summary.sample, grid)) is None
    threshold = _choose_ran_min(summary, grid) if ran_min is None else parse_number("ran_min", ran_min, minimum=0)
    return Survey(randoms, threshold, ran_min is not None, bool(fills_box))


def _choose_ran_min(randoms: Summary, grid: Grid) -> float:
    """pyrecon's threshold, or a lower one where that would mask the sparsest radial part of the survey."""
    density = estimate_selection(randoms.sample)[np.argsort(np.square(randoms.sample.position).sum(0))]
    shells = np.array_split(density, int(np.clip(len(density) // 500, 1, 8)))
    # A sample that is too sparse to have pairs says nothing, and the mean over the mesh is a lower bound.
    per_cell = randoms.count * max(min(shell.mean() for shell in shells) * grid.volume, 1) / grid.size
    return DEFAULT_RAN_MIN if per_cell >= SPARSE_RANDOMS else float(f"{per_cell / 5:.1g}")
