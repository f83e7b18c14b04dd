"""Filling halos with galaxies."""

import hashlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from largerecon.catalog import Catalog, stored
from largerecon.cosmology import Cosmology
from largerecon.engine import Threads
from largerecon.engine.planning import format_bytes
from largerecon.engine.store import compute_fingerprint, read_attrs
from largerecon.errors import InputError, parse_choice, parse_integer, parse_number
from largerecon.mocks import nfw
from largerecon.mocks.elg import ELGHOD, fit_amplitudes, fit_draw
from largerecon.mocks.halos import compute_median_concentration, compute_median_split, wrap_positions
from largerecon.mocks.hod import HOD, MODELS, MassFunction
from largerecon.mocks.simulation import Simulation
from largerecon.tables.columns import load_rows, parse_column

HOD_NAMES = (*MODELS, "elg")
MAX_DRAWS = 1000
PEAK_BYTES_PER_OBJECT = 160  # for each halo and each galaxy


def populate(
    halos: Catalog | Simulation,
    hod: HOD | ELGHOD | str | None = None,
    *,
    seed: int,
    density: float | None = None,
    max_unresolved: float = 0.05,
    store: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> Catalog:
    """Fill host halos in real space with galaxies: centrals first, and then satellites.

    hod: an `HOD`, by default `HOD()`, or an `ELGHOD`; or "z07", "z07ab" or "elg" for a draw from that model's priors
        that these halos resolve.
    density: the expected number density, reached by moving an `HOD`'s three mass scales together, or by scaling
        an `ELGHOD`'s two amplitudes.
    max_unresolved: the largest fraction of the galaxies that may belong in halos lighter than the catalogue's.
    store: where to keep the galaxies too, with the linear field of the halos' simulation if there is one.

    The result has the extra columns "satellite" and "host", a row of `halos`. Its `attrs` hold the "hod" that was
    used, the "shift" in dex that is part of it, the "unresolved" fraction and the "seed".
    """
    linear = None
    if isinstance(halos, Simulation):
        linear, halos = halos.linear, halos.halos
    if not isinstance(hod, HOD | ELGHOD):
        hod = HOD() if hod is None else parse_choice("hod", hod, HOD_NAMES)
    seed, max_unresolved = parse_integer("seed", seed), parse_number("max_unresolved", max_unresolved, above=0)
    density = None if density is None else parse_number("density", density, above=0)
    has_assembly_bias = hod == "z07ab" if isinstance(hod, str) else hod.a_bias != 0
    columns = _load_halo_columns(halos, has_assembly_bias)
    log_mass, rng = np.log10(columns["mass"]), np.random.default_rng([seed, 3])
    # A count of N particles stands for the masses from N − ½.
    lightest = halos.attrs.get("particle_mass", 0) * (halos.attrs.get("min_particles", 0) - 0.5)
    mass_function = MassFunction(log_mass, np.log10(max(lightest, columns["mass"].min())))
    count = None if density is None else density * len(halos) / halos.density
    shifted_hod, shift = _choose_hod(hod, mass_function, count, max_unresolved, rng)
    _check_memory(len(halos), mass_function.compute_expected_count(shifted_hod))
    attrs = {
        "hod": asdict(shifted_hod),
        "shift": shift,
        "unresolved": mass_function.compute_unresolved_fraction(shifted_hod),
        "seed": seed,
        "density": density,
        "halos": {key: value for key, value in halos.attrs.items() if key != "linear_store"},
    }
    galaxies = _draw_galaxies(halos, columns, log_mass, shifted_hod, rng, attrs)
    if store is None:
        return galaxies
    digest = compute_fingerprint(
        attrs, *(hashlib.sha256(np.asarray(column).tobytes()).hexdigest() for column in galaxies.columns.values())
    )
    if linear is None:
        linear = read_source_linear(halos)
    stored.write_stored_catalog(
        store, galaxies, kind="galaxies", attrs=attrs, digest=digest, linear=linear, overwrite=overwrite
    )
    return Catalog(**stored.read_stored_catalog(store))


def _check_memory(halo_count: int, galaxy_count: float) -> None:
    required_bytes = PEAK_BYTES_PER_OBJECT * (halo_count + galaxy_count)
    if required_bytes > 10**8 and required_bytes > Threads().memory:
        raise InputError(
            f"{halo_count:,} halos and {galaxy_count:.3g} galaxies need {format_bytes(min(required_bytes, 1e18))} "
            f"of memory, and this process has {format_bytes(Threads().memory)}: check the HOD's masses, "
            "or fill a part of the catalogue at a time"
        )


def _load_halo_columns(halos: Catalog, has_assembly_bias: bool) -> dict[str, np.ndarray]:
    """The checked columns, in memory."""
    if not isinstance(halos, Catalog):
        raise InputError(f"halos must be a Catalog, such as read_catalog gives, not {type(halos).__name__}")
    if halos.space == "redshift":
        raise InputError("these halos are in redshift space: fill them in real space, and then shift the galaxies")
    halos.require("mass", "an HOD")
    redshift = halos.require("redshift", "an HOD")
    _check_memory(len(halos), 0)
    columns = {name: load_rows(column, slice(None)) for name, column in halos.columns.items() if name != "weight"}
    columns["mass"] = columns["mass"].astype(float)
    if "concentration" in halos.extra:
        column = parse_column("concentration", halos.extra["concentration"], (len(halos),))
        columns["concentration"] = load_rows(column, slice(None)).astype(float)
    for name in ("mass", "concentration"):
        values = columns.get(name, np.ones(1))
        valid = np.isfinite(values) & (values > 0)
        if not valid.all():
            raise InputError(f"{name} must be finite and positive, and is not in row {valid.argmin()}: drop such rows")
    if columns["mass"].max() < 1e8:
        raise InputError(f"the heaviest halo has a mass of {columns['mass'].max():g}: give masses in Msun/h")
    if has_assembly_bias and np.ptp(columns.get("concentration", 0)) == 0:
        raise InputError(
            "Z07AB's assembly bias needs each halo's own concentration, and this catalogue has none: "
            'give it as the extra column "concentration", or use Z07 or a_bias = 0'
        )
    if "concentration" not in columns:
        columns["concentration"] = compute_median_concentration(columns["mass"], redshift)
    return columns


def _fit_hod(
    hod: HOD | ELGHOD | str,
    mass_function: MassFunction,
    count: float | None,
    max_unresolved: float,
    rng: np.random.Generator,
) -> tuple[HOD | ELGHOD, float] | None:
    """`hod`, or one draw of that model, adjusted to give `count` galaxies, and the shift of its masses."""
    if isinstance(hod, ELGHOD):
        scaled = fit_amplitudes(hod, mass_function, count)
        return None if scaled is None else (scaled, 0.0)
    if hod == "elg":
        return fit_draw(ELGHOD.draw(rng), mass_function, count, max_unresolved)
    chosen = HOD.draw(rng, hod) if isinstance(hod, str) else hod
    shift = 0.0 if count is None else mass_function.solve_shift(chosen, count)
    return None if shift is None else (chosen.shifted(shift), shift)


def _choose_hod(
    hod: HOD | ELGHOD | str,
    mass_function: MassFunction,
    count: float | None,
    max_unresolved: float,
    rng: np.random.Generator,
) -> tuple[HOD | ELGHOD, float]:
    """An HOD that has `count` galaxies in resolved hosts, and the shift of its masses."""
    limit = f"the catalogue's limit of {10**mass_function.log_mass_limit:.2g} Msun/h"
    for _ in range(MAX_DRAWS if isinstance(hod, str) else 1):
        fitted = _fit_hod(hod, mass_function, count, max_unresolved, rng)
        if fitted is None:
            continue
        unresolved = mass_function.compute_unresolved_fraction(fitted[0])
        if unresolved <= max_unresolved:
            return fitted
    if isinstance(hod, str):
        cause = f"none of {MAX_DRAWS} draws from the prior has its hosts resolved above {limit}"
    elif fitted is None:
        adjustment = "amplitude" if isinstance(hod, ELGHOD) else "shift"
        cause = f"no {adjustment} of this HOD reaches that density with the halos above {limit}"
    else:
        cause = (
            f"this HOD's hosts are unresolved: {unresolved:.1%} of its galaxies belong in halos below {limit}, "
            f"and max_unresolved allows {max_unresolved:.1%}"
        )
    remedy = "raise log_m_min" if count is None else "lower the density"
    if isinstance(hod, ELGHOD) and fitted is not None:
        remedy = "raise log_m_c and log_m0"
    raise InputError(f"{cause}; {remedy}, or use halos of a higher resolution")


def _draw_galaxies(
    halos: Catalog,
    columns: dict[str, np.ndarray],
    log_mass: np.ndarray,
    hod: HOD | ELGHOD,
    rng: np.random.Generator,
    attrs: dict[str, Any],
) -> Catalog:
    side = compute_median_split(columns["concentration"], log_mass) if hod.a_bias else 0.0
    mean_centrals, mean_satellites = hod.occupation(log_mass, side)
    centrals = np.flatnonzero(rng.random(len(halos)) < mean_centrals)
    satellite_hosts = np.repeat(np.arange(len(halos)), rng.poisson(mean_satellites))
    host, central_count = np.r_[centrals, satellite_hosts], len(centrals)
    if not len(host):
        raise InputError(f"this HOD puts no galaxy in halos of up to {columns['mass'].max():.2g} Msun/h")
    cosmology = Cosmology() if halos.omega_m is None else Cosmology(omega_m=halos.omega_m)
    redshift = halos.require("redshift", "an HOD")
    virial_radius, speed = nfw.compute_virial_scales(columns["mass"][host], cosmology, redshift)
    concentration = columns["concentration"][satellite_hosts]
    radius = nfw.compute_enclosing_radius(rng.random(len(satellite_hosts)), hod.eta_conc * concentration)
    direction = rng.standard_normal((len(satellite_hosts), 3))
    position = columns["position"][host].astype(float)
    distance = radius * virial_radius[central_count:]
    position[central_count:] += direction * (distance / np.linalg.norm(direction, axis=1))[:, None]
    if halos.boxsize is not None:
        dtype = np.result_type(columns["position"], np.float32)
        position = wrap_positions(position, halos.boxsize, halos.origin, dtype)
    velocity = None
    if "velocity" in columns:
        speed[:central_count] *= hod.eta_cent
        speed[central_count:] *= hod.eta_sat * nfw.compute_dispersion(radius, concentration, hod.eta_conc)
        velocity = rng.standard_normal((len(host), 3), np.float32) * speed.astype(np.float32)[:, None]
        velocity += columns["velocity"][host]
    metadata = {name: getattr(halos, name) for name in ("boxsize", "origin", "redshift", "omega_m", "rsd_factor")}
    extra = {"satellite": np.arange(len(host)) >= central_count, "host": host}
    return Catalog(position, velocity=velocity, **metadata, space="real", extra=extra, attrs=attrs)


def read_source_linear(halos: Catalog) -> xr.DataArray | None:
    path = halos.attrs.get("linear_store")
    if path is None:
        return None
    if read_attrs(Path(path)).get("fingerprint") != halos.attrs.get("fingerprint"):
        raise InputError(f"{path} has been replaced since these halos were read from it: read them again")
    return stored.read_stored_linear(path)
