"""From the fields that users give to `Field`s, and running a statistic on those in memory or through scratch space."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.engine import Engine, open_engine
from largerecon.engine.computation import Computation, plan_computation
from largerecon.engine.field import Field
from largerecon.engine.store import Array, DiskArray, DiskWorkspace, Workspace, choose_chunks, get_array, get_grid
from largerecon.errors import InputError, resolve_path
from largerecon.grid import AXES, Grid
from largerecon.stats.options import SpectrumOptions
from largerecon.tables.columns import parse_column

FieldLike = xr.DataArray | ArrayLike
Result = TypeVar("Result")


def get_attrs(field: FieldLike | None) -> Mapping[str, Any]:
    return getattr(field, "attrs", {})


def parse_fields(fields: Sequence[FieldLike], boxsize: ArrayLike | None = None) -> tuple[Grid, list[Array]]:
    """The grid that the fields must share, and their values, which are not loaded."""
    grids, arrays = [], []
    for field in fields:
        if isinstance(field, xr.Dataset):
            raise InputError(f"give one field of the Dataset: {', '.join(map(str, field.data_vars))}")
        if isinstance(field, xr.DataArray) and set(AXES) <= set(field.dims):
            if field.ndim != 3:
                raise InputError(f"a field has the dimensions x, y and z, not {field.dims}")
            if set(AXES) <= set(field.indexes):
                grids.append(get_grid(field))
            arrays.append(get_array(field))
        else:
            arrays.append(parse_column("a field", field, (None,) * 3))
    if boxsize is not None:
        grids.append(Grid.create(arrays[0].shape, boxsize, grids[0].origin if grids else 0.0))
    if not grids:
        raise InputError("a plain array has no coordinates: give boxsize")
    if any(array.shape != arrays[0].shape for array in arrays):
        raise InputError(f"the fields have different meshes: {arrays[0].shape} and {arrays[1].shape}")
    for name in ("boxsize", "origin"):
        first, *others = (getattr(grid, name) for grid in grids)
        if others and not np.allclose(others, first, rtol=1e-5, atol=1e-3 * grids[0].cell.min()):
            raise InputError(f"the fields differ in {name}: {first} and {others[-1]}")
    return grids[0], arrays


def reserve_inputs(engine: Engine, arrays: Sequence[Array]) -> Engine:
    """The engine, with the memory of the caller's own arrays reserved."""
    return engine.reserve_memory(sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)))


def compute_statistic(
    statistic: Callable[..., Result], grid: Grid, arrays: Sequence[Array], options: SpectrumOptions
) -> Result:
    """`statistic(*fields)`, with a `Field` for each array. It runs in memory if a dry run shows that it fits there."""

    def run_statistic(computation: Computation) -> Result:
        return statistic(*(Field.wrap(computation, array) for array in arrays))

    return run_method(run_statistic, grid, options, arrays)


def run_method(
    method: Callable[[Computation], Result],
    grid: Grid,
    options: SpectrumOptions,
    arrays: Sequence[Array] = (),
    catalog_bytes: int = 0,
) -> Result:
    """A method that writes no result. `arrays` are the meshes that it reads."""
    stored = [array for array in arrays if isinstance(array, DiskArray)]
    chunks = stored[0].chunks if stored else choose_chunks(grid.shape)
    scratch = resolve_path(options.scratch or (stored[0].path.parents[1] if stored else tempfile.gettempdir()))
    # Every MPI rank has the caller's arrays; a Dask worker has only what is in a store.
    shared = options.engine == "mpi" or len(stored) == len(arrays)
    with open_engine(options.engine, options.memory, shared) as engine:
        engine = reserve_inputs(engine, arrays).reserve_memory(catalog_bytes * engine.has_callers_arrays)
        if engine.processes == 1 and engine.get_local_engine() is engine:
            plan = plan_computation(method, engine, grid, chunks, is_stored=False)
            if plan.memory <= plan.budget:
                return method(Computation(engine, Workspace(), grid, chunks))
        plan = plan_computation(method, engine, grid, chunks, is_stored=True)
        with _open_scratch(scratch, engine) as workspace:
            engine.run_on_root(lambda: plan.check(workspace.path))
            return method(Computation(engine, workspace, grid, chunks))


@contextmanager
def _open_scratch(directory: Path, engine: Engine) -> Iterator[DiskWorkspace]:
    def create_directory() -> Path:
        try:
            return Path(tempfile.mkdtemp(prefix="largerecon-scratch-", dir=directory))
        except OSError as error:
            raise InputError(f"cannot write to {directory} ({error.strerror}): give scratch= (--scratch)") from error

    path = engine.run_on_root(create_directory)
    try:
        yield DiskWorkspace(path, engine.run_on_root)
    finally:
        if engine.is_root:
            shutil.rmtree(path, ignore_errors=True)
