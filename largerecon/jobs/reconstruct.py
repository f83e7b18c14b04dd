"""`reconstruct`, `displacement`, `paint` and `plan`."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from largerecon.catalog import Catalog
from largerecon.catalog.channels import apply_weight_channels
from largerecon.catalog.summary import summarize_catalog
from largerecon.checks.override import refuse_mismatches, refuse_overridden_result
from largerecon.engine import Plan, open_engine
from largerecon.engine.store import choose_chunks, open_run
from largerecon.engine.store.datasets import link_fields_to_run
from largerecon.engine.store.metadata import METADATA_FILE, complete_store_swap
from largerecon.errors import parse_integer, resolve_path
from largerecon.grid import Shape, parse_triple
from largerecon.jobs.job import VARIABLES, Job
from largerecon.jobs.settings import Options, resolve_settings
from largerecon.jobs.validation import find_parameter_mismatches

StorePath = str | os.PathLike | None


def reconstruct(
    catalog: Catalog,
    *,
    bias: float,
    nmesh: ArrayLike | None = None,
    cellsize: float | None = None,
    f: float | None = None,
    los: ArrayLike | None = None,
    smoothing_radius: float = Options.smoothing_radius,
    niterations: int | None = None,
    randoms: Catalog | str | float | None = Options.randoms,
    ran_min: float | None = None,
    convention: str = Options.convention,
    seed: int = Options.seed,
    allow_mismatch: bool = False,
    store: StorePath = None,
    overwrite: bool = False,
    chunks: ArrayLike | None = None,
    memory: int | str | None = None,
    engine: Any = None,
) -> xr.Dataset:
    """Standard reconstruction: a Dataset of `delta_g`, `displacement` and `delta_rec`.

    nmesh: nodes a side, one value or three; or give `cellsize` in Mpc/h. By default a cell is 3.90625 in a box,
        which the shipped models need, and a third of the smoothing radius in a survey.
    bias, f: the tracers' linear bias, and the growth rate. A catalogue that is known to be in redshift space needs
        f; for any other it is 0 by default, for real space.
    los: "x", "y", "z", a vector, or "local" for an observer at the coordinates' zero. By default, the one that the
        catalogue was shifted along, or else "z" in a box and "local" in a survey.
    smoothing_radius: R of exp(−k²R²/2), in Mpc/h.
    niterations: passes that remove redshift-space distortions. None is their limit; pyrecon makes 3.
    randoms: in a box, "lattice", or the number of uniform randoms for each tracer, which `seed` draws.
        A Catalog makes the run a survey, masked where a cell has no more than `ran_min` smoothed randoms:
        by default 0.01, or less where the randoms are so sparse that this would mask the footprint.
    convention: "recsym" moves the randoms as it moves the data; "reciso" moves them by Ψ alone.
    allow_mismatch: run on inputs that contradict each other, for experiments. The result's attribute
        `allow_mismatch` then holds each refusal that was overridden.
    store: a Zarr store to write, or None to work in memory. The same call again finishes an interrupted
        store or opens a finished one. Any other result there is an error, unless `overwrite` is set.
    chunks: of the store, one value or three.
    memory: the peak resident memory of one process, such as "2GB". By default, 80% of what it is allowed.
    engine: "dask" (the active Client, or else threads), "threads", `Threads(n)`, a Client,
        a scheduler's address, or "mpi".
    """
    options = Options(bias, nmesh, cellsize, f, los, smoothing_radius, niterations, randoms, ran_min, convention, seed)
    with _open_job(catalog, options, "delta_rec", allow_mismatch, store, chunks, memory, engine) as job:
        return run_job(job, store, overwrite)


def displacement(catalog: Catalog, *, store: StorePath = None, overwrite: bool = False, **keywords: Any) -> xr.Dataset:
    """The solve alone: a Dataset of `displacement`, to give to `shifts`. The keywords are `reconstruct`'s."""
    with open_job(catalog, until="displacement", store=store, **keywords) as job:
        return run_job(job, store, overwrite)


def paint(
    catalog: Catalog, *, f: float = 0.0, store: StorePath = None, overwrite: bool = False, **keywords: Any
) -> xr.Dataset:
    """The tracers' contrast alone: a Dataset of `delta_g`. The keywords are `reconstruct`'s, without `bias`."""
    with open_job(catalog, until="delta_g", bias=1.0, f=f, store=store, **keywords) as job:
        return run_job(job, store, overwrite)


def plan(catalog: Catalog, *, overwrite: bool = False, **keywords: Any) -> Plan:
    """The memory, disk and tasks that `reconstruct` would need for these arguments. Nothing is run."""
    with open_job(catalog, **keywords) as job:
        return job.plan()


def open_job(
    catalog: Catalog,
    *,
    until: str = "delta_rec",
    allow_mismatch: bool = False,
    store: StorePath = None,
    chunks: ArrayLike | None = None,
    memory: int | str | None = None,
    engine: Any = None,
    **keywords: Any,
) -> AbstractContextManager[Job]:
    """The job that `reconstruct`'s keywords describe, with its engine open."""
    return _open_job(catalog, Options(**keywords), until, allow_mismatch, store, chunks, memory, engine)


@contextmanager
def _open_job(
    catalog: Catalog,
    options: Options,
    until: str,
    allow_mismatch: bool,
    store: StorePath,
    chunks: ArrayLike | None,
    memory: int | str | None,
    engine: Any,
) -> Iterator[Job]:
    is_stored = store is not None
    with open_engine(engine, memory, shared=is_stored) as opened:
        # A pass over a catalogue can be long, so it is made once, and only when it is needed.
        summarize = cache(lambda source: opened.run_on_root(lambda: summarize_catalog(source, digest=is_stored)))
        settings = resolve_settings(catalog, options, summarize)
        refuse_mismatches(find_parameter_mismatches(settings.parameters), allow_mismatch)  # the plan depends on them
        channels = apply_weight_channels(catalog) if until == "delta_rec" else {}
        chunks = _parse_chunks(chunks, settings.grid.shape)
        yield Job(catalog, channels, summarize, settings, opened, chunks, is_stored, until, allow_mismatch)


def _parse_chunks(chunks: ArrayLike | None, shape: Shape) -> Shape:
    if chunks is None:
        return choose_chunks(shape)
    return tuple(map(min, (parse_integer("chunks", n, minimum=1) for n in parse_triple("chunks", chunks)), shape))


def run_job(job: Job, store: StorePath, overwrite: bool = False) -> xr.Dataset:
    path, run_on_root = None if store is None else resolve_path(store), job.engine.run_on_root
    if path is not None and job.until == "displacement" and (run := _open_matching_run(job, path)) is not None:
        return run[["displacement"]]
    plan = job.plan()
    run_on_root(lambda: plan.check(path))
    output = job.build_output(plan.scratch)
    if path is None:
        return link_fields_to_run(output.in_memory(job.run))
    return output.in_store(path, job.run, overwrite, run_on_root)


def _holds_full_run(store: Path) -> bool:
    complete_store_swap(store)
    return all((store / name / METADATA_FILE).exists() for name in VARIABLES)


def _open_matching_run(job: Job, store: Path) -> xr.Dataset | None:
    """The full run in `store`, if its displacement is the job's."""
    if not job.engine.run_on_root(lambda: _holds_full_run(store)):
        return None
    run = open_run(store)
    if not ({*VARIABLES} <= {*run} and {"seed", "convention", "randoms"} <= {*run.attrs}):
        return None
    # None of these affects the displacement.
    parameters = replace(job.settings.parameters, convention=run.attrs["convention"])
    settings = replace(job.settings, parameters=parameters, box_randoms=run.attrs["randoms"], seed=run.attrs["seed"])
    full_job = replace(job, settings=settings, chunks=run["delta_rec"].data.chunksize, until="delta_rec")
    if full_job.compute_digest() != run.attrs.get("fingerprint"):
        return None
    refuse_overridden_result(run.attrs, job.allow_mismatch)
    return run
