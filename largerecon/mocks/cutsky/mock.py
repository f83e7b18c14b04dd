"""`CutSky`: a mock survey, made from a box and a selection."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from largerecon.catalog import Catalog
from largerecon.cosmology import compute_rsd_factor
from largerecon.engine import Threads
from largerecon.engine.store import build_variable_attrs, datasets, get_array, get_grid, read_block
from largerecon.errors import InputError, format_bytes
from largerecon.grid import AXES, Grid
from largerecon.mocks.cutsky.interpolation import interpolate_periodic
from largerecon.mocks.cutsky.selection import SkySelection, SkyTable
from largerecon.mocks.cutsky.tiling import PeriodicTracers, observe_box
from largerecon.tables.columns import load_columns, load_rows, split_rows
from largerecon.tables.scales import require_peculiar_velocities
from largerecon.tables.sky import Distances
from largerecon.tables.table import SAMPLE_ROWS

PEAK_BYTES_PER_RANDOM, PEAK_BYTES_PER_TRACER = 100, 200  # a tracer is one of the data or of the box


@dataclass(frozen=True, eq=False, repr=False)
class CutSky:
    """A mock survey, with the observer at zero.

    data, randoms: for `reconstruct`. Their weight is WEIGHT × WEIGHT_FKP.
    data_table, randoms_table: the columns RA, DEC, Z, WEIGHT, WEIGHT_COMP, WEIGHT_FKP and NX of the same rows.
    observer: the observer's position in the box.
    box_linear: the box's linear field, if it is known.
    """

    data: Catalog
    randoms: Catalog
    data_table: SkyTable
    randoms_table: SkyTable
    observer: np.ndarray
    box_linear: xr.DataArray | None

    def __repr__(self) -> str:
        z = self.data_table["Z"]
        counts = f"{len(self.data):,} tracers and {len(self.randoms):,} randoms"
        return f"<CutSky: {counts}, z = {z.min():.3g} to {z.max():.3g}>"

    def get_linear(self, mesh: xr.Dataset | xr.DataArray | Grid, *, lazy: bool | None = None) -> xr.DataArray:
        """The true linear field at the nodes of a run's mesh, without the modes above its Nyquist frequency.

        It fills the whole mesh, and has the box's redshift everywhere.

        lazy: compute it block by block, on demand; by default, if the run is lazy.
        """
        if self.box_linear is None:
            raise InputError("the linear field of this mock's box is unknown: give linear= (--linear) to make_cut_sky")
        if not isinstance(mesh, xr.Dataset | xr.DataArray | Grid):
            raise InputError(f"get_linear needs a run or one of its fields, not {type(mesh).__name__}")
        source, target = get_grid(self.box_linear), mesh if isinstance(mesh, Grid) else get_grid(mesh)
        if lazy is None:
            fields = mesh.data_vars.values() if isinstance(mesh, xr.Dataset) else [mesh]
            lazy = any(getattr(field, "chunks", None) for field in fields)
        box_values = read_block(get_array(self.box_linear), source.block).astype(np.float32, copy=False)
        source = replace(source, origin=tuple(source.origin - self.observer))
        coordinates = {axis: datasets.build_coordinates(target)[axis] for axis in AXES}
        attrs = build_variable_attrs("linear", {} if self.data.redshift is None else {"redshift": self.data.redshift})
        return xr.DataArray(interpolate_periodic(box_values, source, target, lazy), coordinates, AXES, "linear", attrs)


def create_cut_sky(
    box: Catalog,
    linear: xr.DataArray | None,
    selection: SkySelection,
    *,
    observer: np.ndarray,
    keep_heaviest: bool,
    space: str,
    randoms_per_tracer: float,
    seed: int,
) -> CutSky:
    _check_memory(len(box), selection.estimate_count(), randoms_per_tracer)
    columns: dict[str, Any] = load_columns(box.columns, slice(None))
    box = replace(box, **columns)
    rng = np.random.default_rng([seed, 7])
    tracers = PeriodicTracers(
        (box.position - observer) % box.boxsize,
        box.boxsize,
        _compute_rsd_shift(box) if space == "redshift" else None,
        _rank_by_mass(box, rng) if keep_heaviest else None,
    )
    rows, data_table = observe_box(tracers, selection, rng)
    if box.weight is not None:
        fractions = selection.radial.compute_density(data_table["Z"]) / tracers.density
        mean_weight = _compute_mean_weight(np.asarray(box.weight), tracers.rank_fraction, fractions)
        data_table["WEIGHT"] = data_table["WEIGHT"] * box.weight[rows] / mean_weight
    randoms_table = selection.draw_randoms(round(randoms_per_tracer * len(rows)), np.random.default_rng([seed, 8]))
    attrs = {"seed": seed, "observer": observer.tolist(), "box": _get_box_attrs(box)}
    data = _create_catalog(
        data_table,
        selection.radial.distances,
        mass=None if box.mass is None else box.mass[rows],
        extra={name: np.asarray(load_rows(column, slice(None)))[rows] for name, column in box.extra.items()},
        redshift=box.redshift,
        space=space,
        attrs=attrs,
    )
    randoms = _create_catalog(randoms_table, selection.radial.distances, redshift=box.redshift, space=space)
    return CutSky(data, randoms, data_table, randoms_table, observer, linear)


def _check_memory(box_count: int, data_count: float, randoms_per_tracer: float) -> None:
    randoms_count = randoms_per_tracer * data_count
    required_bytes = PEAK_BYTES_PER_TRACER * (box_count + data_count) + PEAK_BYTES_PER_RANDOM * randoms_count
    if required_bytes > 10**8 and required_bytes > (available_bytes := Threads().memory):
        raise InputError(
            f"a box of {box_count:,} tracers, {data_count:.3g} data and {randoms_count:.3g} randoms need "
            f"{format_bytes(min(required_bytes, 1e18))} of memory, and this process has "
            f"{format_bytes(available_bytes)}: lower density or randoms_per_tracer, or use a smaller footprint"
        )


def _compute_rsd_shift(box: Catalog) -> np.ndarray:
    purpose = "a cut sky in redshift space"
    velocity = box.require("velocity", purpose)
    if box.is_velocity_unit_assumed:
        require_peculiar_velocities(velocity[:SAMPLE_ROWS])
    return velocity * (box.rsd_factor or compute_rsd_factor(box.require("redshift", purpose), box.omega_m))


def _rank_by_mass(box: Catalog, rng: np.random.Generator) -> np.ndarray:
    """Ties are broken at random, because a file's order may follow position."""
    mass = np.asarray(box.require("mass", "thinning by mass"), float)
    fractions = np.empty(len(box))
    fractions[np.lexsort([rng.random(len(box)), -mass])] = (np.arange(len(box)) + 0.5) / len(box)
    return fractions


def _compute_mean_weight(weight: np.ndarray, rank_fraction: np.ndarray | None, fractions: np.ndarray) -> Any:
    """The mean over the targets at each tracer's redshift. Dividing by it keeps the randoms valid."""
    if rank_fraction is None:
        return weight.mean(dtype=float)
    order = np.argsort(rank_fraction)
    return np.interp(fractions, rank_fraction[order], weight[order].cumsum(dtype=float) / np.arange(1, len(order) + 1))


def _get_box_attrs(box: Catalog) -> dict[str, Any]:
    return {key: value for key, value in box.attrs.items() if key not in ("linear_store", "source")}


def _create_catalog(table: SkyTable, distances: Distances, **keywords: Any) -> Catalog:
    """Positions come from the sky columns, so that they equal those that a reader computes from the files."""
    position = np.empty((len(table["Z"]), 3))
    for rows in split_rows(len(position), 2**16):
        position[rows] = distances.to_cartesian(*(table[name][rows] for name in ("RA", "DEC", "Z")))
    return Catalog(position, weight=table["WEIGHT"] * table["WEIGHT_FKP"], **keywords)
