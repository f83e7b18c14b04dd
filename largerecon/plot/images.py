"""Slices of fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from largerecon.engine.store import get_grid
from largerecon.errors import InputError, parse_choice
from largerecon.grid import AXES
from largerecon.plot.curves import correlation, get_axes, transfer
from largerecon.stats.stacks import find_stack_dimension


def _require_single_field(field: xr.DataArray) -> None:
    if (dimension := find_stack_dimension(field)) is not None:
        raise InputError(f"an image shows one field, and this has the dimension {dimension}: select an index with isel")


def field_slice(
    field: xr.DataArray,
    axis: str = "y",
    at: float | None = None,
    thickness: int = 1,
    *,
    colorbar: bool = True,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The mean of `thickness` planes across `axis`, from `at` Mpc/h or the middle. Only their chunks are read."""
    _require_single_field(field)
    nodes = field[parse_choice("axis", axis, AXES)].values
    first = len(nodes) // 2 if at is None else int(abs(nodes - at).argmin())
    horizontal, vertical = (name for name in AXES if name != axis)
    image = field.isel({axis: slice(first, first + thickness)}).mean(axis).transpose(vertical, horizontal).compute()
    limit, ax = float(np.quantile(abs(image).fillna(0), 0.995)), get_axes(ax)
    options: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "rasterized": True}
    mesh = ax.pcolormesh(image[horizontal], image[vertical], image, **options | style)
    ax.set(aspect="equal", xlabel=rf"${horizontal}$ [$h^{{-1}}$Mpc]", ylabel=rf"${vertical}$ [$h^{{-1}}$Mpc]")
    if colorbar:
        ax.figure.colorbar(mesh, ax=ax, label=field.attrs.get("long_name", field.name))
    return ax


def _smooth_field(field: xr.DataArray, radius: float) -> xr.DataArray:
    """It stays NaN outside a survey's footprint."""
    from scipy.ndimage import gaussian_filter

    values = gaussian_filter(field.fillna(0).values.astype("f4"), radius / get_grid(field).cell, mode="wrap")
    return field.copy(data=values).where(field.notnull())


def overview(fields: Mapping[str, xr.DataArray], scores: Mapping[str, xr.Dataset], smoothing: float = 5.0) -> Figure:
    """A slice of each field, smoothed at `smoothing` Mpc/h, above r(k) and T(k). The fields must fit in memory.

    The last field sets the colour scale. One named "tracers" is halved, for its bias.
    """
    for field in fields.values():
        _require_single_field(field)
    figure = Figure((3.1 * len(fields) + 0.8, 7.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.1, 1))[:, 0]
    panels = top.subplots(1, len(fields), sharey=True, squeeze=False)[0]
    smoothed = {name: _smooth_field(field, smoothing) for name, field in fields.items()}
    limit = 3.5 * float(list(smoothed.values())[-1].std())
    for ax, (name, field) in zip(panels, smoothed.items(), strict=True):
        scale = 2 if name == "tracers" else 1
        field_slice(field / scale, colorbar=False, ax=ax, vmin=-limit, vmax=limit, shading="gouraud")
        ax.set_title(name if scale == 1 else f"{name} ÷ {scale}")
        ax.label_outer()
    label = rf"$\delta$, smoothed at {smoothing:g} $h^{{-1}}$Mpc"
    top.colorbar(panels[-1].collections[0], ax=panels, label=label, shrink=0.75, pad=0.01)
    left, right = bottom.subplots(1, 2)
    correlation(scores, left, marker="o", markersize=3)
    transfer(scores, right, marker="o", markersize=3).set_ylim(bottom=0)
    return figure
