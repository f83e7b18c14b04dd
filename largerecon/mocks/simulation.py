"""Running one simulation or a suite of them, in memory or into stores."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from largerecon.catalog import Catalog, stored
from largerecon.engine import Engine, Stage, Threads, open_engine
from largerecon.engine.planning import format_bytes
from largerecon.engine.store import compute_fingerprint, datasets
from largerecon.errors import InputError, parse_integer, resolve_path
from largerecon.grid import AXES, Block
from largerecon.mocks.settings import Settings
from largerecon.mocks.variation import draw_settings, parse_ranges


@dataclass(frozen=True)
class Simulation:
    """Halos in real space, heaviest first, and the linear field at their redshift that they grew from."""

    halos: Catalog
    linear: xr.DataArray


class _Task(NamedTuple):
    settings: Settings
    seed: int
    path: Path


def simulate(
    store: str | os.PathLike | None = None,
    *,
    boxsize: float,
    nparticles: int,
    seed: int,
    vary: Mapping[str, Sequence[float]] | None = None,
    memory: int | str | None = None,
    engine: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> Simulation:
    """Run `nparticles`³ particles in a periodic cube of `boxsize` Mpc/h, and find their halos.

    store: where the result goes; by default it stays in memory. One that holds it already is only opened.
    redshift: 0.5 by default.
    cosmology: a `Cosmology`; Quijote's by default. Changing more than its σ₈ needs `spectrum`, or the extra "camb".
    spectrum: rows of k in h/Mpc and linear P in (Mpc/h)³ at z = 0, or a text file of them. It is not rescaled,
        and the result records its σ₈.
    vary: a (minimum, maximum) for "redshift" or for parameters of the cosmology, such as {"sigma8": (0.7, 0.9)}.
        The seed draws a value uniformly from each range, and the result records it.
    allow_mismatch: accept a spectrum whose σ₈ is implausible, or is not the cosmology's.
    nmesh: of the linear field; by default, the nearest to a cell of 3.90625 Mpc/h.
    steps: time steps, 10 by default.
    min_particles: of the lightest halo kept, 10 by default.
    density: keep only the heaviest halos, down to this number density.
    memory, engine: as in `reconstruct`. A simulation runs in one process, and its result is the same on any engine.
    """
    seed = parse_integer("seed", seed)
    settings = _parse_settings(boxsize, nparticles, options, vary, [seed])[seed]
    if store is None:
        with open_engine(engine, memory, shared=False) as opened:
            _plan_simulations(settings, 1, opened)
            return _simulate_in_memory(settings, seed, opened)
    path = resolve_path(store)
    _simulate_to_stores([_Task(settings, seed, path)], memory, engine, overwrite)
    return Simulation(Catalog(**stored.read_stored_catalog(path)), stored.read_stored_linear(path))


def simulate_suite(
    folder: str | os.PathLike,
    *,
    boxsize: float,
    nparticles: int,
    seeds: Iterable[int],
    vary: Mapping[str, Sequence[float]] | None = None,
    memory: int | str | None = None,
    engine: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """`simulate` each seed into folder/seed_0007.zarr and so on, and return those paths.

    As many run at a time as the engine has threads and memory for. Finished ones are skipped.
    """
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        raise InputError(f"seeds must list whole numbers, as range(10) does, not {seeds!r}")
    seeds = [parse_integer("a seed", seed) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("seeds must list one seed or more, each once")
    tasks = [
        _Task(settings, seed, resolve_path(folder) / f"seed_{seed:04d}.zarr")
        for seed, settings in _parse_settings(boxsize, nparticles, options, vary, seeds).items()
    ]
    _simulate_to_stores(tasks, memory, engine, overwrite)
    return [task.path for task in tasks]


def _parse_settings(
    boxsize: float, nparticles: int, options: dict[str, Any], vary: Any, seeds: list[int]
) -> dict[int, Settings]:
    """The settings of each seed."""
    if unknown := set(options) - {field.name for field in fields(Settings) if field.init}:
        raise InputError(f"a simulation has no option {min(unknown)}")
    settings = Settings(boxsize, nparticles, **options)
    ranges = parse_ranges(vary, settings)
    if "redshift" in ranges and "redshift" in options:
        raise InputError("redshift is given both as a value and in vary: omit one")
    return {seed: draw_settings(settings, ranges, seed) for seed in seeds}


def _plan_simulations(settings: Settings, count: int, engine: Engine) -> Stage:
    """How many of `count` simulations run at a time. Raises if not even one can run."""
    stage = engine.plan_stage("simulations", (count,), (1,), lambda step: settings.memory, max_voxels=1)
    if stage.memory > engine.memory:
        raise InputError(
            f"{settings.nparticles}³ particles need {format_bytes(stage.memory)} of memory and this process has "
            f"{format_bytes(engine.memory)}: raise memory= (--memory) to that, or use fewer particles in a smaller box"
        )
    _ = settings.table  # validated before any task runs, and cached for those that share `settings`
    return stage


def _simulate_in_memory(settings: Settings, seed: int, engine: Engine) -> Simulation:
    halos, linear = settings.run(seed, engine)
    axes = {name: datasets.build_coordinates(settings.grid)[name] for name in AXES}
    return Simulation(
        halos, xr.DataArray(linear, axes, AXES, "linear", datasets.build_variable_attrs("linear", {**halos.attrs}))
    )


def _build_store_keywords(settings: Settings, seed: int, overwrite: bool) -> dict[str, Any]:
    attrs = settings.build_attrs(seed)
    return {"kind": "simulation", "attrs": attrs, "digest": compute_fingerprint(attrs), "overwrite": overwrite}


def _simulate_to_stores(tasks: list[_Task], memory: int | str | None, engine: Any, overwrite: bool) -> None:
    def list_unfinished() -> list[_Task]:
        return [
            _Task(settings, seed, path)
            for settings, seed, path in tasks
            if stored.get_store_state(
                path, **_build_store_keywords(settings, seed, overwrite), keep_intact=len(tasks) > 1
            )
            != "finished"
        ]

    with open_engine(engine, memory, shared=True) as opened:
        pending = opened.run_on_root(list_unfinished)
        if pending:
            stage = _plan_simulations(pending[0].settings, len(pending), opened)
            # With fewer simulations than threads, each simulation gets several threads.
            threads = opened.threads // min(stage.concurrency, -(-len(pending) // opened.processes))
            opened.map(partial(_run_task, pending, threads, overwrite), stage)


def _run_task(pending: list[_Task], threads: int, overwrite: bool, block: Block) -> None:
    (settings, seed, path), engine = pending[block.lo[0]], Threads(threads)
    engine.is_root = len(pending) == 1  # a suite shows its own progress
    result = _simulate_in_memory(settings, seed, engine)
    stored.write_stored_catalog(
        path, result.halos, linear=result.linear, **_build_store_keywords(settings, seed, overwrite)
    )
