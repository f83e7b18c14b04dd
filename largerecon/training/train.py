"""`train`: its arguments, and the files that it writes."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from largerecon.engine import Engine, open_engine
from largerecon.engine.store import compute_fingerprint, files
from largerecon.errors import InputError, format_bytes, parse_choice, parse_integer, resolve_path
from largerecon.mocks.galaxies import HOD_NAMES
from largerecon.networks.base import get_architecture
from largerecon.networks.devices import inspect_device, use_torch_threads
from largerecon.networks.modelfile import Model, is_foreign_model, load_model
from largerecon.networks.weights import TRACERS
from largerecon.training.coverage import Coverage, parse_choices
from largerecon.training.dataset import Pairs, Paths
from largerecon.training.loop import TrainingLoop, resume_training
from largerecon.training.optimizer import Trainer
from largerecon.training.ranges import Range
from largerecon.training.samples import Sampler
from largerecon.training.validity import check_pairs, split_pairs
from largerecon.training.workspace import SCRATCH_PREFIX

VALIDATION_BYTES, WORKER_BYTES = 400 * 10**6, 3 * 10**9


def train(
    pairs: Paths,
    out: str | os.PathLike,
    *,
    tracer: str = "halos",
    density: ArrayLike | None = None,
    space: str = "redshift",
    bias: float | None = None,
    smoothing_radius: ArrayLike = 10.0,
    cellsize: ArrayLike | None = None,
    geometry: str = "box",
    los: str = "axis",
    convention: str = "recsym",
    hod: str | Sequence[str] = "z07ab",
    network: str = "general",
    start: str | os.PathLike | Model | None = None,
    steps: int | None = None,
    validations: int = 5,
    seed: int = 0,
    device: str = "cpu",
    overwrite: bool = False,
    memory: int | str | None = None,
    engine: Any = None,
) -> Model:
    """Train a model and write it to `out`. The same call again resumes from the last checkpoint.

    pairs: stores from `simulate`, `populate` or `make_pair`, `.npz` catalogues with a `linear` field, or directories
        of those. A tenth of the simulations is held out for validation.
    tracer, bias: as in `Setting`.
    density, smoothing_radius, cellsize: one value, the two ends of a range, or (low, typical, high). Training
        concentrates on the typical value, and validates there. None keeps each pair's whole catalogue, or its mesh.
    space, convention, geometry: as in `Setting`, or "both".
    los: "axis", or "any" for boxes with an oblique line of sight too.
    hod: as in `Setting`, or several, of which the first is drawn most often.
    network: "general"; "fast", which needs boxes at one setting; or "paper" for the paper's network and recipe.
    start: a model whose network and weights to begin from.
    steps: by default 1,500, or the paper's 100 epochs for its network.
    validations: how many times r(k) is measured and logged. The curve is kept in the model's card.
    """
    out, start = resolve_path(out), None if start is None else load_model(start)
    if out.suffix != ".safetensors" or out.is_dir():
        raise InputError(f"the model's file, the last argument, must end in .safetensors: not {out}")
    architecture = get_architecture(start.config["kind"] if start else network)
    validations = parse_integer("validations", validations, minimum=1)
    coverage = Coverage(
        tracer=parse_choice("tracer", tracer, TRACERS),
        bias=bias,
        density=None if density is None else Range.parse("density", density, architecture.recipe.density_spread),
        smoothing_radius=Range.parse("smoothing_radius", smoothing_radius),
        cellsize=None if cellsize is None else Range.parse("cellsize", cellsize),
        spaces=parse_choices("space", space, ("redshift", "real")),
        conventions=parse_choices("convention", convention, ("recsym", "reciso")),
        hods=[parse_choice("hod", name, HOD_NAMES) for name in np.ravel(hod).tolist()],
        geometries=parse_choices("geometry", geometry, ("box", "survey")),
        has_oblique_boxes=parse_choice("los", los, ("axis", "any")) == "any",
    )
    if not architecture.is_general:
        _check_single_setting(coverage, architecture.kind)
    with open_engine(engine, memory, shared=False) as opened:
        opened = opened.reserve_memory(architecture.recipe.step_bytes)
        free_bytes = _count_free_bytes(opened, device)
        # A GPU takes a step in a twentieth of the time that a core takes to draw its sample.
        worker_count = 1 if device == "cpu" else max(min(opened.threads - 1, free_bytes // WORKER_BYTES), 1)
        dataset = Pairs(pairs, cache_bytes=free_bytes // (3 * worker_count))
        check_pairs(dataset, coverage, architecture.is_general)
        training, validation = split_pairs(dataset, coverage, parse_integer("seed", seed))
        if steps is None:
            steps = architecture.recipe.count_default_steps(len(training))
        steps = parse_integer("steps", steps, minimum=1)

        description = {"tracer": coverage.tracer, "network": architecture.kind, "steps": steps, "seed": seed}
        if start:
            description["started from"] = Path(start.name).name
        digests = [pair.digest for pair in dataset]
        fingerprint = compute_fingerprint(description, asdict(coverage), digests, start and start.digest)
        if out.exists() and not overwrite:
            existing_model = load_model(out)
            if existing_model.card.get("fingerprint") == fingerprint:
                return existing_model
            raise InputError(f"{out} exists: choose another path, or replace it with overwrite=True (--overwrite)")
        _check_replaceable(out, start)
        card = {"fingerprint": fingerprint, "training": description | _describe_pairs(dataset, training, validation)}

        scratch = out.with_name(f"{out.name}.training")
        checkpoint = scratch / "checkpoint.safetensors"
        with files.hold_lock(scratch), use_torch_threads(opened.cores):
            trainer = Trainer(architecture.kind, start, steps, seed, device)
            progress = resume_training(trainer, checkpoint, fingerprint, overwrite)
            if start and start.card["training"].get("tracer") == coverage.tracer and "bias" in start.card["valid"]:
                progress.seen.setdefault("bias", start.card["valid"]["bias"])  # which a short run would not cover
            for stale_directory in scratch.glob(f"{SCRATCH_PREFIX}*"):
                shutil.rmtree(stale_directory)
            sampler = Sampler(
                dataset, training, coverage, type(trainer.network), trainer.network.radius, seed, opened, scratch
            )
            model = TrainingLoop(trainer, sampler, validation, card, progress).run(
                validations, checkpoint, worker_count
            )
            files.sync_tree(Path(model.name))
            Path(model.name).replace(out)
            checkpoint.unlink(missing_ok=True)
        files.remove_if_empty(scratch)
    return load_model(out)


def _count_free_bytes(engine: Engine, device: str) -> int:
    """The memory that is left for pairs. Raises `InputError` if the budget is too small to train."""
    required_bytes = engine.reserved_bytes + inspect_device(device, engine).resident_bytes + VALIDATION_BYTES
    if required_bytes > engine.memory:
        raise InputError(f"training needs {format_bytes(required_bytes)} of memory: raise memory= (--memory)")
    return engine.memory - required_bytes


def _check_replaceable(out: Path, start: Model | None) -> None:
    if not out.exists():
        return
    files.check_not_input(out, [Path(start.name)] if start else [])
    if is_foreign_model(out):
        raise InputError(f"{out} holds another program's weights, which are never replaced: choose another path")
    model_bytes = out.stat().st_size  # the checkpoint has the optimiser's state too
    files.check_disk_space(out, 4 * model_bytes, files.get_free_disk(out), replacing=True)


def _check_single_setting(coverage: Coverage, kind: str) -> None:
    varies = {
        "smoothing_radius": len(set(coverage.smoothing_radius)) > 1,
        "cellsize": len(set(coverage.cellsize or ())) > 1,
        "convention": len(coverage.conventions) > 1,
        "geometry": "survey" in coverage.geometries,
        "los": coverage.has_oblique_boxes,
    }
    if names := [name for name, is_varied in varies.items() if is_varied]:
        raise InputError(f"the network {kind} cannot cover this {' or '.join(names)}: use the network general")


def _describe_pairs(pairs: Pairs, training: list[int], validation: list[int]) -> dict[str, str]:
    simulations = {pairs[index].simulation_id: pairs[index] for index in training}.values()
    validation_count = len({pairs[index].simulation_id for index in validation})
    volume = sum(pair.grid.volume for pair in simulations) / 1e9
    entries = {"simulations": f"{len(simulations)}, of {volume:.3g} (Gpc/h)³ in all, and {validation_count} held out"}
    masses = sorted(filter(None, {pair.catalog.attrs.get("particle_mass") for pair in simulations}))
    if masses:
        entries["particle masses"] = " to ".join(dict.fromkeys([f"{masses[0]:.2g}", f"{masses[-1]:.2g}"])) + " Msun/h"
    return entries
