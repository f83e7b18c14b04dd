"""`catalog_power`: the multipoles of a box or a survey, from its catalogues."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.catalog import Catalog
from largerecon.catalog.particles import SortedParticles, sort_catalog
from largerecon.catalog.summary import summarize_catalog
from largerecon.checks.override import refuse_mismatches
from largerecon.engine.computation import Computation
from largerecon.errors import InputError, parse_choice, parse_integer
from largerecon.jobs.settings import Options, Settings, Summarize, resolve_settings
from largerecon.jobs.validation import find_mismatches
from largerecon.stats.binning import make_edges, parse_ells
from largerecon.stats.fields import run_method
from largerecon.stats.multipoles.bins import choose_edges
from largerecon.stats.multipoles.catalogs import compute_norm, make_norm_grid, paint_fkp_field
from largerecon.stats.multipoles.estimator import Assignment, Estimate, Estimator
from largerecon.stats.multipoles.fields import build_power
from largerecon.stats.multipoles.redshifts import Fiducial
from largerecon.stats.options import EngineKeywords, parse_engine_keywords
from largerecon.tables.columns import load_rows, split_rows

RESAMPLERS = {"cic": 2, "tsc": 3}
MAX_INTERLACING = 4
SURVEY_CELL = 6.0  # the default, in Mpc/h


def catalog_power(
    data: Catalog,
    *,
    randoms: Catalog | None = None,
    shifted: Catalog | None = None,
    los: ArrayLike | None = None,
    nmesh: ArrayLike | None = None,
    cellsize: float | None = None,
    edges: ArrayLike | None = None,
    ells: ArrayLike = (0, 2, 4),
    resampler: str = "tsc",
    interlacing: int = 2,
    window: bool = True,
    zrange: Sequence[float] | None = None,
    cosmology: object = None,
    allow_mismatch: bool = False,
    **keywords: Unpack[EngineKeywords],
) -> xr.Dataset:
    """The power spectrum's multipoles in pypower's conventions: `power` over k and ell, without the shot noise.

    data: the tracers, which after reconstruction are the shifted ones.
    randoms: a survey's, never shifted. Without them, the data fill a periodic box.
    shifted: the shifted randoms, after reconstruction.
    los: as in `reconstruct`. "local" is the direction to each pair's first point.
    nmesh, cellsize: the mesh, in the catalogues' box if they have one. A cell is 6 Mpc/h in a survey by default.
    edges: of the bins of k, in h/Mpc. The default is `measure_multipoles`'s, up to the Nyquist frequency.
    resampler: "cic" or "tsc".
    interlacing: the number of interlaced meshes, or 0.
    window: add a survey's window and effective redshift, which a fit needs.
    zrange, cosmology: as in `measure_multipoles`. Each catalogue is cut by its own positions.
    allow_mismatch: as in `reconstruct`.
    memory, engine, scratch: as in `power_spectrum`.
    """
    order, mesh_count = RESAMPLERS[parse_choice("resampler", resampler, RESAMPLERS)], _parse_interlacing(interlacing)
    orders, options = parse_ells(ells), parse_engine_keywords(edges, keywords)
    catalogs = _list_catalogs(data, randoms, shifted)
    fiducial = Fiducial.from_catalog(data, cosmology)
    if distance_range := fiducial.to_distance_range(zrange):
        catalogs = {role: _select_shell(catalog, *distance_range) for role, catalog in catalogs.items()}
    summarize = cache(summarize_catalog)
    settings, overridden = _resolve_settings(catalogs, los, nmesh, cellsize, summarize, allow_mismatch)
    summaries, grid = {role: summarize(catalog) for role, catalog in catalogs.items()}, settings.grid
    k_edges = choose_edges(grid, np.inf) if edges is None else make_edges(grid, options)
    estimator = Estimator(k_edges, orders, settings.line_of_sight.direction, Assignment(order, mesh_count > 1))
    subtracted = next((role for role in ("shifted", "randoms") if role in catalogs), None)
    catalog_bytes = sum(catalog.resident_bytes for catalog in catalogs.values())

    def sort(computation: Computation, role: str) -> SortedParticles:
        return sort_catalog(computation, role, catalogs[role], lambda: summaries[role].mean_weight)

    def estimate_power(computation: Computation) -> Estimate:
        particles = sort(computation, "data"), sort(computation, subtracted) if subtracted else None
        return estimator.estimate_power(paint_fkp_field(computation, *particles, order, mesh_count))

    estimate = _count_zero_mode(run_method(estimate_power, grid, options, catalog_bytes=catalog_bytes), k_edges)
    # Weights are in units of the data's mean weight, until the norm is recorded.
    count, coarse, is_periodic = len(catalogs["data"]), None, settings.survey is None or settings.survey.fills_box
    norm = count**2 / grid.volume
    if "randoms" in catalogs:
        pair = summaries["data"], summaries["randoms"]
        norm, coarse = run_method(
            lambda run: compute_norm(run, sort(run, "data"), sort(run, "randoms"), window and not is_periodic),
            make_norm_grid(np.minimum(*(item.low for item in pair)), np.maximum(*(item.high for item in pair))),
            options,
            catalog_bytes=catalog_bytes,
        )
        if not norm > 0:
            raise InputError("the data and the randoms share no cell of 10 Mpc/h, so the norm is 0: use more randoms")
    noisy = [summaries[role].weights for role in ("data", subtracted) if role]
    shot_noise = count**2 * sum(weights.squares / weights.total**2 for weights in noisy) / norm

    measurement = build_power(estimator, estimate, 1 / norm, shot_noise)
    measurement.attrs |= {"norm": norm * summaries["data"].mean_weight ** 2, "los": settings.line_of_sight.name}
    measurement.attrs |= {"resampler": resampler.lower(), "interlacing": mesh_count if mesh_count > 1 else 0}
    measurement.attrs |= {"nmesh": list(grid.shape), "nyquist": np.pi / grid.cell.max()} | fiducial.attrs | overridden
    measurement.attrs |= {"boxsize": list(grid.boxsize)} if is_periodic else {"mesh_volume": grid.volume}
    measurement.attrs |= {} if "shifted" in catalogs else {"convention": "none"}
    measurement.attrs |= {} if data.redshift is None else {"redshift": data.redshift}
    measurement.attrs |= {"f": 0.0} if data.space == "real" else {}
    return coarse.describe(measurement, norm, estimator.direction, fiducial.distances) if coarse else measurement


def _parse_interlacing(interlacing: int) -> int:
    """The number of meshes."""
    count = 2 if interlacing is True else parse_integer("interlacing", interlacing)
    if count > MAX_INTERLACING:
        raise InputError(f"interlacing is the number of meshes, at most {MAX_INTERLACING}, not {count}")
    return max(count, 1)


def _list_catalogs(data: Catalog, randoms: Catalog | None, shifted: Catalog | None) -> dict[str, Catalog]:
    """By role. The data take the box of another catalogue if they have none."""
    catalogs = {"data": data} | {role: c for role, c in (("randoms", randoms), ("shifted", shifted)) if c is not None}
    for role, catalog in catalogs.items():
        if not isinstance(catalog, Catalog):
            raise InputError(f"{role} must be a Catalog, not {type(catalog).__name__}: see Catalog and read_catalog")
    boxed = next((catalog for catalog in catalogs.values() if catalog.boxsize is not None), data)
    return catalogs if boxed is data else catalogs | {"data": replace(data, boxsize=boxed.boxsize, origin=boxed.origin)}


def _select_shell(catalog: Catalog, near: float, far: float) -> Catalog:
    distances = (np.linalg.norm(load_rows(catalog.position, rows), axis=1) for rows in split_rows(len(catalog)))
    is_inside = np.concatenate([(distance >= near) & (distance < far) for distance in distances])
    if not is_inside.any():
        raise InputError(f"zrange holds no row of a catalogue: none is {near:.0f} to {far:.0f} Mpc/h from the observer")
    return catalog.take(is_inside)


def _resolve_settings(
    catalogs: Mapping[str, Catalog],
    los: ArrayLike | None,
    nmesh: ArrayLike | None,
    cellsize: float | None,
    summarize: Summarize,
    allow_mismatch: bool,
) -> tuple[Settings, dict[str, str]]:
    """The mesh, the line of sight and the checks of a reconstruction, and the record of those that were overridden."""
    data, randoms = catalogs["data"], catalogs.get("randoms")
    if randoms is not None and nmesh is None and cellsize is None:
        cellsize = SURVEY_CELL
    # f decides only whether the line of sight must agree with the catalogue's.
    options = Options(1.0, nmesh, cellsize, float(data.space != "real"), los, smoothing_radius=15.0, randoms=randoms)
    settings = resolve_settings(data, options, summarize)
    # Reconstruction moves the data off their randoms, and the shifted ones with them.
    checked = [data] if randoms is None else [data, catalogs.get("shifted", randoms)]
    without_axis = replace(settings, parameters=replace(settings.parameters, f=0.0))
    mismatches = find_mismatches(without_axis, checked, list(map(summarize, checked)))
    return settings, refuse_mismatches(mismatches, allow_mismatch)


def _count_zero_mode(estimate: Estimate, edges: np.ndarray) -> Estimate:
    """pypower counts k = 0 in its bin, with no power."""
    modes = estimate.modes + (edges[:-1] == 0)
    fraction = estimate.modes / np.where(modes, modes, np.nan)
    return Estimate(modes, np.nan_to_num(estimate.k_mean) * fraction, np.nan_to_num(estimate.power) * fraction[:, None])
