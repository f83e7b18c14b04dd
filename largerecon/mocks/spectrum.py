"""The linear spectrum of a simulation, as rows of k in h/Mpc and P in (Mpc/h)³ at z = 0."""

import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.cosmology import Cosmology, interpolate_power, load_fiducial_table
from largerecon.errors import InputError, import_extra
from largerecon.tables.fiducial import list_numeric_lines

CRITICAL_DENSITY = 2.77536627e11  # today, in (Msun/h) / (Mpc/h)³
PLAUSIBLE_SIGMA8, SIGMA8_TOLERANCE = (0.4, 1.5), 0.02
_CAMB_LOCK = threading.Lock()  # CAMB has global Fortran state, and releases the GIL


def parse_table(spectrum: Any) -> np.ndarray:
    """A validated table, from an array or from the first two columns of a text file."""
    is_file = isinstance(spectrum, str | os.PathLike)
    name = os.fspath(spectrum) if is_file else "spectrum"
    try:
        with warnings.catch_warnings(action="ignore"):  # an empty file is refused below
            table = (
                np.loadtxt(list_numeric_lines(Path(spectrum)), usecols=(0, 1), ndmin=2)
                if is_file
                else np.array(spectrum, float)
            )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be read as rows of k and P: {error}") from error
    if table.ndim != 2 or table.shape[1] != 2 or len(table) < 2:
        raise InputError(f"{name} must be two or more rows of k and P, not an array of shape {table.shape}")
    if not (np.isfinite(table).all() and (table > 0).all() and (np.diff(table[:, 0]) > 0).all()):
        raise InputError(f"{name} must have k and P finite and positive, not their logarithms, and k rising")
    return table


def compute_sigma8(table: np.ndarray) -> float:
    """The rms in spheres of 8 Mpc/h. The fiducial spectrum's shape continues the table beyond its ends."""
    k, fiducial = load_fiducial_table().T
    ratio = table[:, 1] / interpolate_power(load_fiducial_table(), table[:, 0])
    power = fiducial * interpolate_power(np.c_[table[:, 0], ratio], k)
    return float(np.sqrt(_compute_variance(k, power, np.array([8.0]))[0]))


def _compute_variance(k: np.ndarray, power: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """σ² in a sphere of each radius."""
    x = np.outer(radii, k)
    window = 3 * (np.sin(x) - x * np.cos(x)) / x**3
    return np.trapezoid(k**3 * power * window**2, np.log(k)) / (2 * np.pi**2)


def find_amplitude_mismatches(table_sigma8: float, given_sigma8: float) -> Iterator[str]:
    """`given_sigma8` is the cosmology's, whose default value says nothing about the table."""
    if abs(table_sigma8 / given_sigma8 - 1) <= SIGMA8_TOLERANCE:
        return
    measured = f"spectrum has σ₈ = {table_sigma8:.3g}"
    expected = "its rows must be k in h/Mpc and the linear P(k) in (Mpc/h)³ at z = 0"
    if not PLAUSIBLE_SIGMA8[0] <= table_sigma8 <= PLAUSIBLE_SIGMA8[1]:
        yield f"{measured}: {expected}, not a transfer function, Δ²(k) or an unnormalised table"
    elif given_sigma8 != Cosmology.sigma8:
        yield f"{measured}, and sigma8 is {given_sigma8:g}: a table is not rescaled, and {expected}"


def compute_default_table(cosmology: Cosmology, kmin: float, kmax: float) -> np.ndarray:
    """The packaged table if only σ₈ differs from its cosmology's, and otherwise CAMB's."""
    fiducial = Cosmology()
    if replace(cosmology, sigma8=fiducial.sigma8) == fiducial:
        return load_fiducial_table() * [1, (cosmology.sigma8 / fiducial.sigma8) ** 2]
    return compute_camb_table(cosmology, kmin, kmax)


def build_camb_parameters(cosmology: Cosmology, kmax: float, redshifts: list[float]) -> Any:
    """CAMB's settings, with massless neutrinos and its own default amplitude."""
    if cosmology.omega_b >= cosmology.omega_m:
        raise InputError(f"omega_b {cosmology.omega_b:g} must be below omega_m {cosmology.omega_m:g}")
    h, baryons, dark = cosmology.h, cosmology.omega_b, cosmology.omega_m - cosmology.omega_b
    settings = {"H0": 100 * h, "ombh2": baryons * h**2, "omch2": dark * h**2, "ns": cosmology.n_s, "mnu": 0}
    return import_extra("camb", "camb").set_params(**settings, redshifts=redshifts, kmax=1.1 * kmax * h, WantCls=False)


def compute_camb_table(cosmology: Cosmology, kmin: float, kmax: float) -> np.ndarray:
    camb, kmin, kmax = import_extra("camb", "camb"), min(kmin / 1.01, 1e-4), max(1.01 * kmax, 10.0)
    with _CAMB_LOCK:
        # A table takes 0.1 s on one thread. The engine's threads already occupy the cores.
        thread_count, camb.config.ThreadNum = camb.config.ThreadNum, 1
        try:
            results = camb.get_results(build_camb_parameters(cosmology, kmax, [0.0]))
            k, _, (power,) = results.get_matter_power_spectrum(kmin, kmax, 800)
            return np.c_[k, power * (cosmology.sigma8 / results.get_sigma8_0()) ** 2]
        except (camb.CAMBError, camb.CAMBValueError) as error:
            raise InputError(f"CAMB cannot compute {cosmology}: {error}") from error
        finally:
            camb.config.ThreadNum = thread_count


def check_range(table: np.ndarray, kmin: float, kmax: float) -> None:
    first, last = table[[0, -1], 0]
    if first > kmin * (1 + 1e-6) or last < kmax * (1 - 1e-6):
        raise InputError(
            f"the spectrum table covers k from {first:.3g} to {last:.3g} h/Mpc, and this box has modes "
            f"from {kmin:.3g} to {kmax:.3g}: give a wider table as spectrum= (--spectrum)"
        )


def compute_abundance(table: np.ndarray, cosmology: Cosmology, redshift: float, mass: float) -> float:
    """The number density of halos above a mass, from Sheth and Tormen 1999."""
    matter = CRITICAL_DENSITY * cosmology.omega_m
    masses, k = np.geomspace(mass, 1e3 * mass, 100), np.geomspace(table[0, 0], table[-1, 0], 1000)
    variance = _compute_variance(k, interpolate_power(table, k), (3 * masses / (4 * np.pi * matter)) ** (1 / 3))
    peak = 0.707 * 1.686**2 / (variance * cosmology.growth(redshift) ** 2)
    fraction = 0.3222 * (1 + peak**-0.3) * np.sqrt(peak / (2 * np.pi)) * np.exp(-peak / 2)
    return float(np.trapezoid(matter / masses * fraction, np.log(peak)))
