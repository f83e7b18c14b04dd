"""`write_shifted`: reconstruction that ends in catalogues, for pipelines that count pairs or paint their own mesh."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from largerecon.catalog import Catalog
from largerecon.catalog.writers import (
    ShiftedPositions,
    check_writable,
    estimate_writer_bytes,
    get_output_name,
    list_source_files,
    resembles_shifted_copy,
)
from largerecon.checks.override import OVERRIDE_ATTRIBUTE
from largerecon.engine import Engine, Plan, Threads
from largerecon.engine.store.files import check_not_input
from largerecon.engine.store.filesets import FileSet
from largerecon.errors import InputError, resolve_path
from largerecon.grid import Grid
from largerecon.jobs.job import Job
from largerecon.jobs.reconstruct import open_job, run_job
from largerecon.jobs.settings import Settings
from largerecon.jobs.shifts import shifts
from largerecon.line_of_sight import FixedLineOfSight
from largerecon.tables.assembly import OpenedFile
from largerecon.tables.columns import load_rows, make_lazy_column, split_rows

SCRATCH_ROW_BYTES = 25  # of disk for each row, in the file of new positions
ROW_BYTES = 200  # of memory for each row of a batch: its copies here and in `shifts`
MIN_BATCH_ROWS, MAX_BATCH_ROWS = 2**16, 2**24


def write_shifted(
    catalog: Catalog,
    out: str | os.PathLike,
    *,
    randoms: Any = 20,
    store: str | os.PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Reconstruct, and write the shifted data and randoms in the directory `out`. Returns their paths, data first.

    Each table that `read_catalog` read is written under its own name and in its own format, with its other
    columns and its order of rows. Anything else becomes an HDF5 table. Positions in a periodic box are wrapped.

    randoms: a survey's Catalog; for a box, the number to draw for each tracer, or "lattice".
    store: keeps the displacement on disk, for a mesh that does not fit in memory and for other processes.
        A run of the same inputs there supplies its displacement, and no other run is replaced.
    overwrite: replace the files of an earlier call in `out`, all or none of them. An input is never replaced,
        nor is a file that is not recognisable as an earlier output.
    The other keywords are `reconstruct`'s.
    """
    directory, store = resolve_path(out), None if store is None else resolve_path(store)
    with open_job(catalog, until="displacement", randoms=randoms, store=store, **options) as job:
        settings, engine = job.settings, job.engine
        data = list_source_files(catalog, "data")
        if not settings.survey:
            randoms = _make_box_randoms(settings, len(catalog))
        files = (
            data,
            list_source_files(
                randoms, "randoms" if settings.survey else f"{get_output_name(data[0]).split('.')[0]}_randoms"
            ),
        )
        data_names, randoms_names = engine.run_on_root(lambda: _name_outputs(files, directory))
        sources = {
            get_output_name(file): (points, file)
            for points, group in zip((catalog, randoms), files, strict=True)
            for file in group
        }
        file_set = FileSet(
            directory,
            data_names,
            randoms_names,
            overwrite,
            lambda path: resembles_shifted_copy(path, *sources[path.name]),
        )
        # Only the result is broadcast, since the callback cannot be pickled.
        file_set = replace(file_set, overwrite=engine.run_on_root(file_set.prepare_directory))
        engine.run_on_root(lambda: file_set.check_disk_space(SCRATCH_ROW_BYTES * max(len(catalog), len(randoms))))
        threads = Threads(engine.threads).with_memory(engine.memory)
        threads = threads.reserve_memory(catalog.resident_bytes + randoms.resident_bytes)
        row_count = _plan_batches(threads, job, estimate_writer_bytes(catalog, randoms), store)
        field = run_job(job, store, overwrite)
        periodic = catalog.boxsize is not None and isinstance(settings.line_of_sight, FixedLineOfSight)
        box = (catalog.origin, catalog.boxsize) if periodic or not settings.survey else None
        shift_terms = "disp+rsd", "disp+rsd" if settings.parameters.convention == "recsym" else "disp"

        def write_files() -> None:
            with file_set.stage() as staging:
                for points, source_files, terms in zip((catalog, randoms), files, shift_terms, strict=True):
                    row = points.row if source_files is points.files else None
                    positions = ShiftedPositions.save(
                        staging.parent / "positions",
                        source_files,
                        row,
                        _iterate_shifted_positions(field, points, terms, threads, row_count),
                        box,
                    )
                    for index, file in enumerate(source_files):
                        positions.write(index, file, staging / get_output_name(file), _build_attrs(catalog, job, field))

        engine.run_on_root(write_files)
    return file_set.paths


def _name_outputs(files: Sequence[Sequence[OpenedFile]], directory: Path) -> list[list[str]]:
    """The output name of each of the data's files and the randoms', once it is certain that no input would be lost."""
    all_files = [file for group in files for file in group]
    targets = [directory / get_output_name(file) for file in all_files]
    inputs = [path for file in all_files for path in (Path(file.path), *file.source.shards) if path.is_absolute()]
    for file, target in zip(all_files, targets, strict=True):
        check_writable(file)
        if targets.count(target) > 1:
            raise InputError(f"{file.path} and another input would both be written as {target}: rename one")
        check_not_input(target, inputs)
        for path in inputs:
            if target.resolve().is_relative_to(path.resolve()):
                raise InputError(f"{target} is the input {path}, or lies in it: write to another directory")
    return [list(map(get_output_name, group)) for group in files]


def _draw_uniform(grid: Grid, seed: int, rows: slice) -> np.ndarray:
    return np.random.default_rng([seed, 2, rows.start]).random((rows.stop - rows.start, 3)) * grid.boxsize + grid.origin


def _list_lattice_sites(grid: Grid, rows: slice) -> np.ndarray:
    index = np.unravel_index(np.arange(rows.start, rows.stop), [2 * n for n in grid.shape])
    return (np.column_stack(index) + 0.5) * grid.cell / 2 + grid.origin


def _make_box_randoms(settings: Settings, tracer_count: int) -> Catalog:
    grid = settings.grid
    if isinstance(settings.box_randoms, str):
        count, draw = 8 * grid.size, partial(_list_lattice_sites, grid)
    else:
        count, draw = round(settings.box_randoms * tracer_count), partial(_draw_uniform, grid, settings.seed)
    return Catalog(make_lazy_column(draw, split_rows(count), (3,), float), grid.boxsize, origin=grid.origin)


def _plan_batches(threads: Engine, job: Job, writer_bytes: int, store: Path | None) -> int:
    """The rows to shift at a time. Raises `InputError` if the files cannot be written within the memory budget."""
    threads = threads.reserve_memory(0 if store else 12 * job.settings.grid.size)
    stage = threads.plan_stage("write", (1,), (1,), writer_bytes + ROW_BYTES * MIN_BATCH_ROWS)
    Plan((stage,), threads.memory).check(store)
    # Each batch reads all of a displacement that is on disk, so batches take half of what the budget leaves.
    return int(np.clip((threads.memory - stage.memory) // (2 * ROW_BYTES), MIN_BATCH_ROWS, MAX_BATCH_ROWS))


def _iterate_shifted_positions(
    field: xr.Dataset, catalog: Catalog, terms: str, threads: Engine, row_count: int
) -> Iterator[np.ndarray]:
    for rows in split_rows(len(catalog), row_count):
        position = load_rows(catalog.position, rows)
        engine = threads.reserve_memory(ROW_BYTES // 2 * len(position))
        # The job has checked these positions against its mesh, with a tolerance for velocities.
        yield position.astype(float) - shifts(field, position, terms, allow_mismatch=True, engine=engine)


def _build_attrs(catalog: Catalog, job: Job, field: xr.Dataset) -> dict[str, Any]:
    attrs = {name: getattr(catalog, name) for name in ("boxsize", "origin", "redshift", "omega_m", "rsd_factor")}
    attrs |= {name: job.attrs[name] for name in ("bias", "f", "smoothing_radius", "convention", "nmesh")}
    attrs[OVERRIDE_ATTRIBUTE] = field.attrs.get(OVERRIDE_ATTRIBUTE)
    return {name: value for name, value in attrs.items() if value is not None}
