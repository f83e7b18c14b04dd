"""`correct`: the method of `largerecon.correction` on a run in memory or in a store."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import xarray as xr

from largerecon import correction
from largerecon.engine import Engine, Plan, open_engine
from largerecon.engine.computation import Computation, plan_computation
from largerecon.engine.field import Field
from largerecon.engine.store import (
    Array,
    DiskWorkspace,
    Output,
    Workspace,
    choose_chunks,
    compute_fingerprint,
    find_store,
    get_array,
    open_run,
)
from largerecon.engine.store.datasets import INHERITED, link_fields_to_run, to_builtin_attrs
from largerecon.engine.store.meshes import DiskArray
from largerecon.engine.store.metadata import read_group
from largerecon.errors import InputError
from largerecon.grid import Shape
from largerecon.jobs.job import VARIABLES
from largerecon.networks.card import check_run
from largerecon.networks.devices import inspect_device
from largerecon.networks.inference import Inference
from largerecon.networks.modelfile import Model, select_model
from largerecon.networks.parameters import RunParameters

OVERRIDE_KEY = "delta_lin_allow_mismatch"


@dataclass(frozen=True)
class CorrectionOptions:
    """The arguments of `correct` that have these names."""

    model: str | os.PathLike | Model
    device: str = "cpu"
    patches: bool = False
    allow_mismatch: bool = False


def correct(
    run: xr.Dataset | str | os.PathLike,
    model: str | os.PathLike | Model = "halos",
    *,
    device: str = "cpu",
    patches: bool = False,
    allow_mismatch: bool = False,
    overwrite: bool = False,
    memory: int | str | None = None,
    engine: Any = None,
) -> xr.Dataset:
    """The run with `delta_lin` added: the estimate of the linear field at the catalogue's redshift.

    It is a conditional mean, so T(k) ≈ r(k), not 1: see `deconvolve`.

    run: from `reconstruct`, or the path of a store or of a copy of a run. A store gains the variable, and the same
        call again resumes it.
    model: "halos", "halos-mass" or "galaxies", which take the more accurate of the tracer's two models that fits the
        run; one with "-general" added; or a model file or `load_model`'s result, which is used as it is.
    device: "cpu", "cuda" or "cuda:N".
    patches: average zero-padded 50³ patches at stride 10, as the paper does, in place of one seamless pass.
        It needs a model of the paper's network.
    allow_mismatch: use a model outside the valid ranges on its card, and accept whatever it gives, for experiments.
        The attribute `delta_lin_allow_mismatch` records what was overridden.
    overwrite: replace a `delta_lin` that another model put in the store, once the new one is complete.
    memory, engine: as in `reconstruct`.
    """
    dataset = run if isinstance(run, xr.Dataset) else open_run(run)
    with open_correction(dataset, CorrectionOptions(model, device, patches, allow_mismatch), memory, engine) as job:
        plan, run_on_root = job.plan(), job.engine.run_on_root
        run_on_root(lambda: plan.check(job.store))
        output, fill = job.build_output(plan), partial(job.fill, job.inputs)
        if job.store is not None:
            return output.in_store(job.store, fill, overwrite, run_on_root)
        result = output.in_memory(fill)
    corrected = dataset.assign(delta_lin=result["delta_lin"].variable)
    kept_attrs = {key: value for key, value in dataset.attrs.items() if not key.startswith(output.prefix)}
    corrected.attrs = kept_attrs | result.attrs
    return link_fields_to_run(corrected)


@contextmanager
def open_correction(
    run: xr.Dataset, options: CorrectionOptions, memory: int | str | None, engine: Any
) -> Iterator["Correction"]:
    """The correction of a finished run: in its store, or in memory if it has none."""
    if "delta_rec" not in run or "geometry" not in run.attrs:
        raise InputError("the correction needs the result of reconstruct, with its delta_rec and its attributes")
    parameters = RunParameters.from_attrs(run.attrs)
    variables = select_model(options.model, parameters).network().list_variables(parameters)
    if missing := [name for name in variables if name not in run]:
        raise InputError(f"the correction needs the result of reconstruct, and this has no {' or '.join(missing)}")
    store = find_store(run, variables)
    if store is not None and read_group(store).attrs.get("fingerprint") != run.attrs.get("fingerprint"):
        raise InputError(f"{store} has been replaced since this Dataset was opened: open it again")
    inputs = {name: get_array(run[name]) for name in variables}
    delta_rec = inputs["delta_rec"]
    if list(delta_rec.shape) != list(run.attrs["nmesh"]) or run.sizes.get("component", 3) != 3:
        raise InputError("the correction needs the whole periodic mesh, not a slice of it")
    chunks = delta_rec.chunks if store and isinstance(delta_rec, DiskArray) else choose_chunks(delta_rec.shape)
    with open_engine(engine, memory, shared=store is not None) as opened:
        opened = opened.reserve_memory(sum(variable.nbytes for variable in run.values() if not variable.chunks))
        yield Correction.create(run.attrs, options, opened, chunks, store, inputs)


@dataclass(frozen=True)
class Correction:
    """The job that adds delta_lin to a run."""

    run: RunParameters
    inherited_attrs: Mapping[str, Any]
    inputs: Mapping[str, Array]
    inference: Inference
    allow_mismatch: bool
    overridden: list[str]  # the refusals of the card that `allow_mismatch` has overridden
    engine: Engine
    chunks: Shape
    store: Path | None

    @classmethod
    def create(
        cls,
        attrs: Mapping[str, Any],
        options: CorrectionOptions,
        engine: Engine,
        chunks: Shape,
        store: Path | None,
        inputs: Mapping[str, Array] | None = None,
    ) -> Self:
        """Check that the model fits a run with `attrs`. Without `inputs`, the run is yet to be written to `store`."""
        run, device = RunParameters.from_attrs(attrs), inspect_device(str(options.device), engine)
        model = select_model(options.model, run)
        if not (model.network().is_general or run.is_axis_aligned_box):
            raise InputError(
                f"the {model.config['kind']} network of {model.name} needs a periodic box with a line of sight along a "
                "mesh axis (x, y or z): give a tracer's name, such as halos, or train the network general"
            )
        overridden = check_run(model.name, model.card, run, options.allow_mismatch)
        if options.patches and model.network().patches is None:
            raise InputError(f"patches are for the paper's zero-padded network, and {model.name} is not one")
        if inputs is None:
            assert store is not None
            workspace = DiskWorkspace(store)
            inputs = {}
            for name in model.network().list_variables(run):
                leading_shape = VARIABLES.get(name, ())
                shape, unit = (*leading_shape, *run.grid.shape), (*(1 for _ in leading_shape), *chunks)
                inputs[name] = workspace.allocate_array(name, shape, unit)
        inherited_attrs = to_builtin_attrs({key: attrs[key] for key in INHERITED if key in attrs})
        if run.is_survey:  # even one that fills its box may have holes
            inherited_attrs["geometry"] = "survey"
        inference, engine = Inference(model, device, options.patches), engine.reserve_memory(device.resident_bytes)
        return cls(run, inherited_attrs, inputs, inference, options.allow_mismatch, overridden, engine, chunks, store)

    def get_inputs(self, run: xr.Dataset) -> dict[str, Array]:
        return {name: get_array(run[name]) for name in self.inputs}

    def plan(self) -> Plan:
        method, is_stored = partial(self._compute, self.inputs), self.store is not None
        return plan_computation(
            method, self.engine, self.run.grid, self.chunks, is_stored=is_stored, outputs=["delta_lin"]
        )

    def build_output(self, plan: Plan) -> Output:
        model, method = self.inference.model, "patches" if self.inference.uses_patches else "seamless"
        model_attrs = {"model": Path(model.name).name, "model_digest": model.digest, "correction": method}
        return Output(
            self.run.grid,
            self.chunks,
            {"delta_lin": ()},
            {**self.inherited_attrs, **model_attrs},
            compute_fingerprint(model.digest, method),
            adds=True,
            scratch=plan.scratch,
            check_attrs=self._check_override,
        )

    def fill(self, inputs: Mapping[str, Array], workspace: Workspace, outputs: dict[str, Array]) -> dict[str, str]:
        """Write outputs["delta_lin"]. Returns the attribute that records any override."""
        delta_lin = self._compute(inputs, Computation(self.engine, workspace, self.run.grid, self.chunks, outputs))
        overridden, limit = list(self.overridden), correction.MAX_ABS_DELTA_LIN
        if delta_lin.max_abs_values[0] > limit:
            overridden.append(f"|delta_lin| reaches {delta_lin.max_abs_values[0]:.3g}, above the limit of {limit:g}")
        return {OVERRIDE_KEY: "; ".join(overridden)} if overridden else {}

    def _compute(self, inputs: Mapping[str, Array], computation: Computation) -> Field:
        fields = {name: Field.wrap(computation, inputs[name]) for name in self.inputs}
        return correction.compute_delta_lin(fields, self.run, self.inference, self.allow_mismatch)

    def _check_override(self, attrs: Mapping[str, Any]) -> None:
        if OVERRIDE_KEY in attrs and not self.allow_mismatch:
            raise InputError(
                f"this delta_lin was made with allow_mismatch, which overrode: {attrs[OVERRIDE_KEY]}. "
                "Use a model that fits the run, or set allow_mismatch=True (--allow-mismatch) to accept it"
            )
