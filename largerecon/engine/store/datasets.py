"""The labels and coordinates of results as xarray objects."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from largerecon.errors import InputError
from largerecon.grid import AXES, Grid

_LABELS = {
    "delta_g": ("tracer density contrast", "1"),
    "displacement": ("displacement", "Mpc/h"),
    "delta_rec": ("standard reconstruction", "1"),
    "footprint": ("footprint", "1"),
    "mean_density": ("mean number density", "(h/Mpc)³"),
    "delta_lin": ("corrected linear density contrast", "1"),
    "deconvolved": ("density contrast divided by its transfer function", "1"),
    "linear": ("true linear density contrast", "1"),
}
CHANNEL_PREFIX = "delta_rec_"  # of the variable of each weight channel
INHERITED = ("los", "redshift")  # what statistics need of a field that is taken out of its Dataset
RUN_KEY = "run"  # in the encoding of a field in memory
SHOT_NOISE_REFERENCE = "shot_noise_reference"  # the recorded shot noise, and the mean square of the field that has it


def link_fields_to_run(run: xr.Dataset) -> xr.Dataset:
    """Give each density field the run's attributes and selection, which a fit needs once it is taken out of the run.

    As coordinates, they would be compared in all arithmetic. A stored field finds them through its `source`.
    """
    selection = run[[name for name in ("footprint", "mean_density") if name in run]]
    for name in {"delta_g", "delta_rec", "delta_lin"} & set(run):
        run.variables[name].encoding[RUN_KEY] = selection
    return run


def get_dimensions(ndim: int) -> tuple[str, ...]:
    return ("component", *AXES)[-ndim:]


def is_periodic(attrs: Mapping[str, Any]) -> bool:
    """Whether the tracers of a run, or of one of its fields, fill the mesh."""
    return attrs.get("geometry") != "survey" or bool(attrs.get("periodic"))


def get_geometry_attrs(run_attrs: Mapping[str, Any]) -> dict[str, str]:
    """What marks a field as masked once it is taken out of its Dataset."""
    return {} if is_periodic(run_attrs) else {"geometry": "survey"}


def build_variable_attrs(name: str, attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a variable in a Dataset whose own are `attrs`."""
    is_channel = name.startswith(CHANNEL_PREFIX)
    long_name, units = _LABELS["delta_rec" if is_channel else name]
    result = {"long_name": long_name, "units": units} | {key: attrs[key] for key in INHERITED if key in attrs}
    result |= get_geometry_attrs(attrs)
    if name not in ("delta_g", "delta_rec"):
        return result | {"window": "cic" if is_channel else "none"}
    if "shot_noise" in attrs:
        result["shot_noise"] = attrs["shot_noise"]
        if name == "delta_rec":
            randoms = 0 if attrs["randoms"] == "lattice" else 1 / (attrs["randoms"] * attrs["density"])
            result["shot_noise"] = (attrs["shot_noise"] + randoms) / attrs["bias"] ** 2
    return result | {"window": "cic"}


def build_coordinates(grid: Grid) -> dict[str, Any]:
    axes = {name: (name, grid.get_coordinates(axis), {"units": "Mpc/h"}) for axis, name in enumerate(AXES)}
    return axes | {"component": ("component", np.array(AXES, object))}


@lru_cache(maxsize=16)
def build_indexed_coordinates(grid: Grid, names: tuple[str, ...]) -> xr.Coordinates:
    """Cached, because building the indexes takes a twentieth of a job at 128³. A Dataset copies them."""
    return xr.Coordinates({name: axis for name, axis in build_coordinates(grid).items() if name in names})


def to_builtin_attrs(attrs: dict[Any, Any]) -> dict[str, Any]:
    """Attributes as JSON values. NetCDF returns NumPy scalars and arrays."""
    return {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value for key, value in attrs.items()
    }


def get_grid(field: xr.DataArray | xr.Dataset) -> Grid:
    """The grid that the x, y and z coordinates describe."""
    indexes = field.indexes
    if not all(axis in indexes and len(indexes[axis]) > 1 for axis in AXES):
        raise InputError("a field needs the coordinates x, y and z, in Mpc/h")
    axes = [indexes[axis].to_numpy(float) for axis in AXES]
    cells = [(axis[-1] - axis[0]) / (len(axis) - 1) for axis in axes]
    if not all(cell > 0 and abs(np.diff(a) / cell - 1).max() <= 1e-3 for a, cell in zip(axes, cells, strict=True)):
        raise InputError("the coordinates x, y and z must rise in even steps")
    shape = [len(axis) for axis in axes]
    return Grid.create(shape, np.multiply(cells, shape).round(9), [axis[0] for axis in axes])
