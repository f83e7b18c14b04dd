"""`make_cut_sky`: a mock survey from a periodic box."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.catalog import Catalog
from largerecon.catalog.linear import read_linear
from largerecon.catalog.reading import read_catalog
from largerecon.catalog.stored import list_sources
from largerecon.engine.store import get_grid
from largerecon.errors import InputError, parse_choice, parse_integer, parse_number
from largerecon.grid import parse_triple
from largerecon.jobs.cut_sky_files import CutSkyOutput
from largerecon.jobs.settings import MAX_RANDOMS, Options
from largerecon.mocks.cutsky.footprint import create_footprint
from largerecon.mocks.cutsky.mock import CutSky, create_cut_sky
from largerecon.mocks.cutsky.radial import DESI_TRACERS, create_radial_density
from largerecon.mocks.cutsky.selection import SkySelection, compute_fkp_weight
from largerecon.mocks.cutsky.template import estimate_selection
from largerecon.mocks.galaxies import read_source_linear
from largerecon.mocks.simulation import Simulation
from largerecon.tables.fiducial import create_distances
from largerecon.tables.presets import get_preset

DEFAULT_P0 = 10_000.0  # (Mpc/h)³


def make_cut_sky(
    box: Catalog | Simulation | str | os.PathLike,
    output_directory: str | os.PathLike | None = None,
    *,
    seed: int,
    linear: xr.DataArray | str | os.PathLike | None = None,
    preset: str | None = None,
    randoms: Any = None,
    ra: Sequence[float] | None = None,
    dec: Sequence[float] | None = None,
    holes: int = 0,
    hole_radius: float = 0.5,
    completeness: float | Sequence[float] | Callable | None = None,
    footprint_seed: int = 0,
    zrange: Sequence[float] | None = None,
    nz: Any = None,
    density: float | None = None,
    p0: float | None = None,
    thinning: str = "random",
    space: str = "redshift",
    observer: ArrayLike | None = None,
    randoms_per_tracer: float = 10.0,
    cosmology: object = None,
    name: str | None = None,
    nmesh: ArrayLike | None = None,
    cellsize: float | None = None,
    smoothing_radius: float | None = None,
    overwrite: bool = False,
) -> CutSky:
    """Tile a periodic box around an observer, shift its tracers radially, and apply a survey's selection.

    box: tracers in real space with velocities: a `Catalog`, a simulation, or a path for `read_catalog`.
    output_directory: where to write NAME_clustering.dat.fits, NAME_0_clustering.ran.fits and NAME_linear.zarr.
    seed: of the observer, the thinning and the randoms.
    linear: the box's linear field or its path; by default, that of the simulation or store that `box` is.
    preset: desi-bgs, desi-lrg, desi-elg or desi-qso gives the defaults of `zrange`, `nz`, `p0`, `name` and
        `smoothing_radius`. With `randoms`, any preset says how to read them.
    randoms: a survey's randoms, as a `Catalog` or paths. The footprint, completeness, n(z) and FKP weights are
        copied from them. They need a column NX or NZ, unless `density` or `nz` is given.
    ra, dec: the footprint's ranges in degrees, instead of `randoms`. To cross RA = 0, start below zero.
    holes, hole_radius: the number of circular holes, and their radius in degrees.
    completeness: the fraction of the targets that are observed, 1 by default: a number, a (minimum, maximum)
        between which it varies over about 10 degrees, or a function of RA and DEC.
    footprint_seed: of the holes and the completeness, so that mocks with different seeds share a footprint.
    zrange: by default, that of the preset, the randoms or the table `nz`.
    nz: the targets' density in (h/Mpc)³: rows of z and n or a text file of them, a function of z, or a DESI preset.
    density: rescales n(z) to this maximum. Without `nz`, it is a constant density.
    p0: of the FKP weight 1 / (1 + NX × `p0`), in (Mpc/h)³; 10,000 by default.
    thinning: "random", or "mass" to keep the heaviest tracers at each redshift.
    space: "real" omits the redshift-space distortions.
    observer: a position in the box; by default, `seed` draws one.
    cosmology: converts distances to redshifts, as in `read_catalog`; DESI's by default.
    name: the files' prefix, such as LRG_NGC.
    nmesh, cellsize, smoothing_radius: the stored linear field is on the mesh that `reconstruct` chooses for these.
    """
    seed, survey = parse_integer("seed", seed), get_preset(preset)
    preset = preset and preset.lower()
    keep_heaviest = parse_choice("thinning", thinning, ("random", "mass")) == "mass"
    space = parse_choice("space", space, ("real", "redshift"))
    randoms_per_tracer = parse_number("randoms_per_tracer", randoms_per_tracer, minimum=1)
    if randoms_per_tracer > MAX_RANDOMS:
        raise InputError(f"randoms_per_tracer must be at most {MAX_RANDOMS}, not {randoms_per_tracer:g}")
    p0 = None if p0 is None else parse_number("p0", p0, minimum=0)
    zrange, distances = survey.zrange if zrange is None else zrange, create_distances(cosmology)
    tracers, linear = _read_box(box, linear)
    if randoms is not None and not isinstance(randoms, Catalog):
        randoms = read_catalog(randoms, preset=preset, zrange=zrange, cosmology=cosmology)

    output = None
    if output_directory is not None:
        if name is None:
            name = f"{preset.removeprefix('desi-').upper() if preset else 'MOCK'}_NGC"
        if smoothing_radius is None:
            smoothing_radius = survey.parameters.get("smoothing_radius", Options.smoothing_radius)
        inputs = list_sources(tracers) + ([] if randoms is None else list_sources(randoms))
        output = CutSkyOutput.prepare(output_directory, name, nmesh, cellsize, smoothing_radius, inputs, overwrite)
    elif any(value is not None for value in (name, nmesh, cellsize, smoothing_radius)):
        raise InputError(
            "name, nmesh, cellsize and smoothing_radius apply only to the files in output_directory: "
            "in memory, call get_linear(run) on the result"
        )

    if randoms is None:
        completeness = 1.0 if completeness is None else completeness
        footprint_seed = parse_integer("footprint_seed", footprint_seed)
        footprint = create_footprint(ra, dec, holes, hole_radius, completeness, footprint_seed)
        if tracer := DESI_TRACERS.get(preset or (nz.lower() if isinstance(nz, str) else "")):
            nz, p0 = preset if nz is None else nz, tracer.p0 if p0 is None else p0
        fkp_weight = partial(compute_fkp_weight, DEFAULT_P0 if p0 is None else p0)
        selection = SkySelection(footprint, create_radial_density(nz, zrange, density, distances), fkp_weight)
    elif holes or any(value is not None for value in (ra, dec, completeness)):
        raise InputError("randoms give the footprint, so omit ra, dec, holes and completeness")
    else:
        selection = estimate_selection(randoms, nz, zrange, density, p0, distances)

    if observer is None:
        observer = tracers.origin + tracers.boxsize * np.random.default_rng([seed, 9]).random(3)
    mock = create_cut_sky(
        tracers,
        linear,
        selection,
        observer=np.array(parse_triple("observer", observer)),
        keep_heaviest=keep_heaviest,
        space=space,
        randoms_per_tracer=randoms_per_tracer,
        seed=seed,
    )
    if output is not None:
        output.write(mock)
    return mock


def _read_box(box: Any, linear: Any) -> tuple[Catalog, xr.DataArray | None]:
    """The tracers and their linear field, validated against each other."""
    if isinstance(box, Simulation):
        box, linear = box.halos, box.linear if linear is None else linear
    tracers = box if isinstance(box, Catalog) else read_catalog(box)
    boxsize = tracers.require("boxsize", "a cut sky")
    if tracers.space == "redshift":
        raise InputError("the box is in redshift space: a cut sky applies radial distortions to a box in real space")
    if linear is None:
        linear = read_source_linear(tracers)
    elif isinstance(linear, str | os.PathLike):
        linear = read_linear(linear, boxsize=boxsize, origin=tracers.origin)
    if linear is None:
        return tracers, None
    if not isinstance(linear, xr.DataArray) or linear.ndim != 3:
        raise InputError("linear must be a path or a DataArray over x, y and z, such as read_linear returns")
    if not np.allclose(linear_boxsize := get_grid(linear).boxsize, boxsize, rtol=1e-5):
        raise InputError(f"linear has the boxsize {list(linear_boxsize)}, and the tracers have {boxsize.tolist()}")
    linear_redshift = linear.attrs.get("redshift")
    if linear_redshift is not None and tracers.redshift is not None and abs(linear_redshift - tracers.redshift) > 0.01:
        raise InputError(f"linear is at redshift {linear_redshift:g}, and the tracers are at {tracers.redshift:g}")
    return tracers, linear
