"""Reconstruction and its correction as one job on one store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from largerecon.catalog import Catalog
from largerecon.engine import Plan
from largerecon.engine.store import Array, StoreWriter, Workspace, open_run
from largerecon.errors import parse_number, resolve_path
from largerecon.jobs.grids import CELLS_PER_RADIUS
from largerecon.jobs.job import Job
from largerecon.jobs.reconstruct import open_job
from largerecon.jobs.settings import Options

if TYPE_CHECKING:
    from largerecon.jobs.correct import Correction
    from largerecon.networks.modelfile import Model


def reconstruct_and_correct(
    catalog: Catalog,
    store: str | os.PathLike,
    model: "str | os.PathLike | Model" = "halos",
    *,
    overwrite: bool = False,
    **keywords: Any,
) -> xr.Dataset:
    """`reconstruct` and then `correct` in `store`, under one lock. The keywords are those of the two functions.

    A model that does not fit is refused before any long work. With `overwrite`, the store keeps its old result until
    the new `delta_lin` is complete too.
    """
    with open_workflow(catalog, store, model=model, **keywords) as workflow:
        return workflow.run(overwrite)


@dataclass(frozen=True)
class Workflow:
    """A reconstruction into `store`, and its correction if there is a model."""

    store: Path
    job: Job
    correction: "Correction | None"

    def plan(self) -> Plan:
        return self.job.plan().chain(self.correction.plan()) if self.correction else self.job.plan()

    def run(self, overwrite: bool, keep_intact: bool = False) -> xr.Dataset:
        """The arguments are `StoreWriter`'s."""
        plan, run_on_root = self.plan(), self.job.engine.run_on_root
        run_on_root(lambda: plan.check(self.store))
        outputs, fills = [self.job.build_output(self.job.plan().scratch)], [self.job.run]
        if self.correction:
            outputs.append(self.correction.build_output(self.correction.plan()))
            fills.append(partial(self._correct, self.correction))
        return StoreWriter(self.store, outputs, overwrite, run_on_root, keep_intact).write(fills)

    def _correct(self, correction: "Correction", workspace: Workspace, meshes: dict[str, Array]) -> dict[str, Any]:
        # A reconstruction that replaces another is not in the store until its correction is complete.
        inputs = meshes if "delta_rec" in meshes else correction.get_inputs(open_run(self.store))
        return correction.fill(inputs, workspace, meshes)


def _fit_survey_cell(model: "str | os.PathLike | Model", keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords with a `cellsize` that the model accepts, if a survey's default cell is outside its range."""
    from largerecon.networks.card import CELL_TOLERANCE
    from largerecon.networks.modelfile import load_general_model  # torch is slow to import

    has_mesh = keywords.get("nmesh") is not None or keywords.get("cellsize") is not None
    if has_mesh or not isinstance(keywords.get("randoms"), Catalog):
        return keywords
    limits = load_general_model(model).card["valid"].get("cell size")
    radius = parse_number("smoothing_radius", keywords.get("smoothing_radius", Options.smoothing_radius), minimum=0)
    default = radius / CELLS_PER_RADIUS
    if not limits or limits[0] <= default <= limits[1]:
        return keywords
    # Inside the card's margin, which a box of a given size needs for its whole number of cells.
    cell = limits[0] / (1 - CELL_TOLERANCE) if default < limits[0] else limits[1] / (1 + CELL_TOLERANCE)
    return keywords | {"cellsize": round(cell, 2)}


@contextmanager
def open_workflow(
    catalog: Catalog,
    store: str | os.PathLike,
    *,
    model: "str | os.PathLike | Model | None" = None,
    device: str = "cpu",
    patches: bool = False,
    allow_mismatch: bool = False,
    **keywords: Any,
) -> Iterator[Workflow]:
    path, correction = resolve_path(store), None
    if model is not None:
        keywords = _fit_survey_cell(model, keywords)
    with open_job(catalog, store=path, allow_mismatch=allow_mismatch, **keywords) as job:
        if model is not None:
            from largerecon.jobs.correct import Correction, CorrectionOptions  # torch is slow to import

            options = CorrectionOptions(model, device, patches, allow_mismatch)
            engine = job.engine.reserve_memory(job.resident_bytes)
            correction = Correction.create(job.attrs, options, engine, job.chunks, path)
            job = replace(job, engine=job.engine.reserve_memory(correction.inference.device.resident_bytes))
        yield Workflow(path, job, correction)
