"""Fields that are stacked along further dimensions, such as `mock`."""

from collections.abc import Callable, Hashable

import xarray as xr

from largerecon.errors import InputError
from largerecon.grid import AXES

BIN_DIMENSIONS = ("k", "mu", "ell")


def find_stack_dimension(*fields: object) -> Hashable | None:
    """The first dimension of a labelled field besides x, y and z."""
    labelled = [field for field in fields if isinstance(field, xr.DataArray) and set(AXES) <= set(field.dims)]
    return next((name for field in labelled for name in field.dims if name not in AXES), None)


def map_stack(function: Callable[..., xr.Dataset], *arguments: object) -> xr.Dataset:
    """`function(*arguments)` for each field of a stack. An argument without a stack's dimension serves every index."""
    dimension = find_stack_dimension(*arguments)
    if dimension is None:
        return function(*arguments)
    stacked = [value for value in arguments if isinstance(value, xr.DataArray) and dimension in value.dims]
    try:
        xr.align(*stacked, join="exact", copy=False, exclude=AXES)
    except ValueError:
        raise InputError(f"the arguments differ in their dimension {dimension}: select the same entries") from None

    def select_entry(value: object, index: int) -> object:
        return value.isel({dimension: index}, missing_dims="ignore") if isinstance(value, xr.DataArray) else value

    results = [
        map_stack(function, *(select_entry(value, index) for value in arguments))
        for index in range(stacked[0].sizes[dimension])
    ]
    result = xr.concat(
        results,
        dimension,
        data_vars="all",
        coords="minimal",
        compat="equals",
        join="exact",
        combine_attrs="drop_conflicts",
    )
    return result.assign_coords({dimension: stacked[0][dimension].variable} if dimension in stacked[0].coords else {})


def split_stack(spectra: xr.Dataset) -> list[xr.Dataset]:
    """One Dataset for each index of the dimensions that are not bins."""
    dimension = next((name for name in spectra.dims if name not in BIN_DIMENSIONS), None)
    if dimension is None:
        return [spectra]
    entries = (spectra.isel({dimension: index}, drop=True) for index in range(spectra.sizes[dimension]))
    return [part for entry in entries for part in split_stack(entry)]
