"""`measure_bao`: from a catalogue or a run to the BAO scale of the standard and of the corrected field."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from largerecon.catalog import Catalog
from largerecon.checks.override import OVERRIDE_ATTRIBUTE
from largerecon.engine.store import open_run
from largerecon.engine.store.datasets import link_fields_to_run
from largerecon.errors import InputError, parse_choice
from largerecon.jobs.workflow import open_workflow
from largerecon.stats.bao.fit import fit_bao
from largerecon.stats.bao.options import FIT_KEYWORDS, FitOptions
from largerecon.stats.bao.result import stack_fits
from largerecon.stats.multipoles.combination import combine_multipoles
from largerecon.stats.multipoles.fields import measure_multipoles
from largerecon.stats.multipoles.measurement import STATISTICS, get_edges, parse_rising
from largerecon.stats.multipoles.redshifts import Fiducial
from largerecon.stats.options import ENGINE_KEYWORDS

METHODS = {"standard": "delta_rec", "corrected": "delta_lin"}
Run = xr.Dataset | str | os.PathLike


@dataclass(frozen=True)
class BaoResult:
    """`fits` is over zbin and method. `multipoles` has each one's measurement, by those two labels."""

    fits: xr.Dataset
    multipoles: Mapping[tuple[str, str], xr.Dataset]


def measure_bao(
    source: Catalog | Run | Sequence[Run],
    store: str | os.PathLike | None = None,
    *,
    statistic: str = "power",
    zbins: Sequence[float] | None = None,
    cosmology: object = None,
    **keywords: Any,
) -> BaoResult:
    """Measure and fit `delta_rec` and, where the run has it, `delta_lin`.

    source: a run or its store; several, such as the two Galactic caps, to combine; or a catalogue.
    store: for a catalogue, where `reconstruct_and_correct` runs first. Its keywords apply, and `model` is "galaxies".
    statistic, cosmology: as in `measure_multipoles`.
    zbins: the edges of a survey's redshift bins. By default it is one bin.
    The other keywords are `fit_bao`'s: spectrum, rd, priors, ells, and the limits of k or s.
    """
    statistic = parse_choice("statistic", statistic, STATISTICS)
    edges = [] if zbins is None else parse_rising("zbins", zbins).tolist()
    zranges: dict = {f"{low:g}-{high:g}": (low, high) for low, high in itertools.pairwise(edges)} or {"all": None}
    fit_options = {name: keywords.pop(name) for name in FIT_KEYWORDS if name in keywords}
    engine_options = {name: keywords.pop(name) for name in ENGINE_KEYWORDS if name in keywords}
    FitOptions.parse(STATISTICS[statistic], fit_options)  # before any long work
    if isinstance(source, Catalog):
        if store is None:
            raise InputError("a catalogue needs a store, in which it is reconstructed")
        if zbins is not None and not isinstance(keywords.get("randoms"), Catalog):
            raise InputError("zbins is for a survey, and this catalogue has no randoms")
        Fiducial.from_catalog(source, cosmology).to_distance_range(edges[:2] or None)  # which needs a cosmology
        overwrite = keywords.pop("overwrite", False)
        keywords = {"model": "galaxies"} | keywords | {k: v for k, v in engine_options.items() if k != "scratch"}
        with open_workflow(source, store, **keywords) as workflow:
            runs = [workflow.run(overwrite, keep_intact=True)]
    elif unused := [*keywords, *(["store"] if store is not None else [])]:
        raise InputError(f"{unused[0]} is for a catalogue, and source is reconstructed already")
    else:
        sources: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
        runs = [link_fields_to_run(item.copy()) if isinstance(item, xr.Dataset) else open_run(item) for item in sources]
    if not runs or not all("delta_rec" in run for run in runs):
        raise InputError("source must be the result of reconstruct, with its delta_rec")
    if len({"delta_lin" in run for run in runs}) > 1:
        raise InputError("only some runs of source have delta_lin: correct the others too")

    multipoles, fits = {}, {}
    for (zbin, zrange), (method, name) in itertools.product(zranges.items(), METHODS.items()):
        if name in runs[0]:
            options = {"zrange": zrange, "cosmology": cosmology} | engine_options
            multipoles[zbin, method] = measurement = _measure_regions([run[name] for run in runs], statistic, options)
            fits[zbin, method] = fit_bao(measurement, cosmology=cosmology, **fit_options)
    records = {run.attrs.get(key) for run in runs for key in (OVERRIDE_ATTRIBUTE, f"delta_lin_{OVERRIDE_ATTRIBUTE}")}
    overrides = "; ".join(sorted(filter(None, records)))
    return BaoResult(stack_fits(fits).assign_attrs({OVERRIDE_ATTRIBUTE: overrides} if overrides else {}), multipoles)


def _measure_regions(fields: Sequence[xr.DataArray], statistic: str, options: dict[str, Any]) -> xr.Dataset:
    """All take the default bins of the smallest, which are the widest."""
    parts, edges = [], None
    for field in sorted(fields, key=lambda field: field.size):
        parts.append(measure_multipoles(field, statistic, edges=edges, **options))
        edges = get_edges(parts[0])
    return parts[0] if len(parts) == 1 else combine_multipoles(parts)
