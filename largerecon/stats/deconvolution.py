"""Dividing a field by its transfer function."""

import hashlib
import os
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from largerecon.engine import open_engine
from largerecon.engine.computation import Computation, plan_computation
from largerecon.engine.field import Field
from largerecon.engine.store import (
    Array,
    DiskArray,
    Output,
    Workspace,
    choose_chunks,
    compute_fingerprint,
    is_lazy_array,
    read_block,
)
from largerecon.engine.store.datasets import INHERITED, to_builtin_attrs
from largerecon.engine.store.reading import find_input_stores
from largerecon.errors import InputError, resolve_path
from largerecon.grid import Grid, parse_direction
from largerecon.modes import Modes
from largerecon.stats.fields import parse_fields, reserve_inputs


def _compute_inverse_transfer(
    k: np.ndarray, transfer: np.ndarray, kmax: float, los: tuple[float, ...], modes: Modes
) -> np.ndarray:
    """1 / T, linear between the centres of the bins of k, and constant within each bin of μ."""
    k_norm = np.sqrt(modes.k2)
    column = np.minimum((np.sqrt(abs(modes.compute_mu2(los))) * len(transfer)).astype(int), len(transfer) - 1)
    result = np.zeros_like(k_norm)
    for index, values in enumerate(transfer):
        in_bin, is_valid = (column == index) & (k_norm <= kmax), np.isfinite(values) & (values > 0)
        result[in_bin] = 1 / np.interp(k_norm[in_bin], k[is_valid], values[is_valid])
    return result


def _compute_digest(source: Array, grid: Grid) -> str:
    """What identifies a field's values. A store of format 2 records that, which saves a pass over the mesh."""
    if isinstance(source, DiskArray) and source.version and source.version.fingerprint:
        return compute_fingerprint(source.version.fingerprint, source.path.name)
    digest = hashlib.sha256()
    for block in grid.block.split((*choose_chunks(grid.shape)[:2], grid.shape[2])):
        digest.update(np.ascontiguousarray(read_block(source, block), np.float32).data)
    return compute_fingerprint(digest.hexdigest(), grid.shape)


def deconvolve(
    field: xr.DataArray,
    score: xr.Dataset,
    *,
    store: str | os.PathLike | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    engine: Any = None,
) -> xr.DataArray:
    """The field divided by the T(k) of `score`, so that it has the linear field's power. r(k) does not change.

    score: from `compare` or `evaluate`, on mocks with this field's setting; with bins of μ, T(k, μ) is used.
        Modes past its last bin are set to zero.
    store, overwrite: as in `reconstruct`. The field's own store is never replaced.
    """
    if not isinstance(score, xr.Dataset) or "transfer" not in score or not (score.transfer > 0).any("k").all():
        raise InputError("deconvolve needs the Dataset that compare returns, with a T(k) above zero")
    if not set(score.transfer.dims) <= {"k", "mu"}:
        raise InputError(f"deconvolve needs one T(k), and the score has the dimensions {score.transfer.dims}: pool it")
    inputs = find_input_stores(field)  # before its values are loaded
    grid, (source,) = parse_fields([field])
    los, transfer = parse_direction(field.attrs.get("los", "z")), np.atleast_2d(score.transfer.data.T)
    k, kmax = score.k.data, float(score.k_high[-1])
    factor = partial(_compute_inverse_transfer, k, transfer, kmax, los)
    chunks, path = choose_chunks(grid.shape), None if store is None else resolve_path(store)
    attrs = to_builtin_attrs({key: field.attrs[key] for key in INHERITED if key in field.attrs})
    shared = path is not None and (isinstance(source, DiskArray) or (engine == "mpi" and is_lazy_array(source)))

    def divide_field(computation: Computation) -> None:
        Field.wrap(computation, source).filter(factor).evaluate("deconvolved")

    with open_engine(engine, memory, shared) as opened:
        opened = reserve_inputs(opened, [source])
        plan = plan_computation(divide_field, opened, grid, chunks, is_stored=path is not None, outputs=["deconvolved"])
        opened.run_on_root(lambda: plan.check(path))
        source_digest = None if path is None else opened.run_on_root(lambda: _compute_digest(source, grid))
        table = k.tolist(), transfer.tolist(), kmax
        digest = compute_fingerprint(source_digest, grid.boxsize, grid.origin, attrs, table)
        output = Output(grid, chunks, {"deconvolved": ()}, attrs, digest, "field", scratch=plan.scratch, inputs=inputs)

        def fill(workspace: Workspace, outputs: dict[str, Array]) -> None:
            divide_field(Computation(opened, workspace, grid, chunks, outputs))

        result = output.in_memory(fill) if path is None else output.in_store(path, fill, overwrite, opened.run_on_root)
    return result["deconvolved"]
