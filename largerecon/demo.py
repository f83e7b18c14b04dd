"""The whole job on one packaged box, which no model was trained on, and on a small survey cut from it."""

import os
from collections.abc import Mapping
from pathlib import Path

import xarray as xr
from matplotlib.figure import Figure

from largerecon import plot
from largerecon.catalog.linear import read_linear
from largerecon.catalog.reading import read_catalog
from largerecon.engine.store.files import replace_file
from largerecon.errors import InputError, resolve_path
from largerecon.jobs.correct import correct
from largerecon.jobs.cut_sky import make_cut_sky
from largerecon.jobs.reconstruct import reconstruct
from largerecon.jobs.workflow import reconstruct_and_correct
from largerecon.stats import bao_error, compare

BOX = Path(__file__).parent / "data" / "demo_box.npz"
FIELDS = {"tracers": "delta_g", "standard": "delta_rec", "corrected": "delta_lin"}
PARAMETERS: dict = {"bias": 1.8, "f": 0.7629}
BINS: dict = {"dk": 0.05, "kmax": 0.5}
SKY: dict = {"ra": (-6, 6), "dec": (-4, 4), "holes": 6, "nz": [(0.45, 4.9e-4), (0.56, 3.5e-4)]}


def run_demo(out: str | os.PathLike, overwrite: bool = False) -> str:
    """Write demo.zarr, demo.png and survey.png in the directory `out`. Returns the report."""
    store, box_path, survey_path = (Path(out, name) for name in ("demo.zarr", "demo.png", "survey.png"))
    for path in (box_path, survey_path):
        if resolve_path(path).exists() and not (overwrite or resolve_path(store).exists()):
            raise InputError(
                f"{path} exists without its store: choose another directory, or replace it with --overwrite"
            )
    lines = [*_run_box(store, box_path, overwrite), "", *_run_survey(survey_path)]
    return "\n".join([*lines, f"wrote {store}, {box_path} and {survey_path}"])


def _run_box(store: Path, figure_path: Path, overwrite: bool) -> list[str]:
    halos, truth = read_catalog(BOX).to_redshift_space("z"), read_linear(BOX)
    run = reconstruct_and_correct(halos, store, "halos", nmesh=64, overwrite=overwrite, **PARAMETERS).load()
    fields = {name: run[variable] for name, variable in FIELDS.items()}
    scores = {name: compare(field, truth, **BINS) for name, field in fields.items()}
    _save_figure(plot.overview(fields | {"truth": truth}, scores), figure_path)
    return [f"{len(halos):,} halos in redshift space, in a box of {halos.boxsize[0]:g} Mpc/h", *_format_scores(scores)]


def _run_survey(figure_path: Path) -> list[str]:
    mock = make_cut_sky(BOX, seed=1, linear=BOX, **SKY)
    run = correct(reconstruct(mock.data, randoms=mock.randoms, smoothing_radius=15, **PARAMETERS), "halos")
    fields, truth = {name: run[variable] for name, variable in FIELDS.items()}, mock.get_linear(run)
    scores = {name: compare(field, truth, mask=run.footprint, **BINS) for name, field in fields.items()}
    masked = {name: field.where(run.footprint) for name, field in (fields | {"truth": truth}).items()}
    _save_figure(plot.overview(masked, scores), figure_path)
    return [f"{len(mock.data):,} halos in a survey with holes, from z = 0.45 to 0.56", *_format_scores(scores)]


def _save_figure(figure: Figure, path: Path) -> None:
    with replace_file(resolve_path(path)) as temporary_path:
        figure.savefig(temporary_path, dpi=130, format="png")


def _format_scores(scores: Mapping[str, xr.Dataset]) -> list[str]:
    lines = [f"{'':<12}{'r(0.2)':>8}{'r(0.3)':>8}{'BAO error in 1 (Gpc/h)^3':>27}"]
    for name, score in scores.items():
        r = "".join(f"{float(score.r.sel(k=k)):>8.3f}" for k in (0.2, 0.3))
        lines.append(f"{name:<12}{r}{bao_error(score):>27.2%}")
    standard, corrected = scores["standard"], scores["corrected"]
    gain, ratio = float((corrected.r - standard.r).sel(k=0.3)), bao_error(corrected) / bao_error(standard)
    return [*lines, f"gain over standard reconstruction: r(0.3) {gain:+.3f}, BAO error {ratio - 1:+.0%}"]
