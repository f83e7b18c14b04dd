"""The header keywords of Gadget, which SWIFT, MP-Gadget and FastPM follow in part."""

import math
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_number
from largerecon.tables.headers import Header
from largerecon.tables.source import ReadOptions

MPC = 3.085678e24  # cm
SOLAR_MASS = 1.989e33  # g
KM = 1e5  # cm
_SWIFT_UNIT_KEYS = ("Unit length in cgs (U_L)", "Unit mass in cgs (U_M)", "Unit time in cgs (U_t)")


def _round_unit(factor: float) -> float:
    """Codes differ in the last digits of the megaparsec and the solar mass."""
    power_of_ten = 10.0 ** round(math.log10(parse_number("a unit in the header", factor, above=0)))
    return power_of_ten if abs(factor / power_of_ten - 1) < 1e-3 else factor


def _translate_swift(header: Header, options: ReadOptions) -> dict[str, Any]:
    """SWIFT's keywords under Gadget's names. Its units have no h, and its velocities are peculiar."""
    if (h := header.get("h", options.h)) is None or not header.keys() >= set(_SWIFT_UNIT_KEYS):
        raise InputError("has SWIFT's units, which have no h, and lacks Units or Cosmology/h: give h= (--h)")
    length, mass, time = (header[key] for key in _SWIFT_UNIT_KEYS)
    translated = {"UnitLength_in_cm": length, "UnitMass_in_g": mass, "UnitVelocity_in_cm_per_s": length / time}
    translated |= {"UnitH": parse_number("h", h, above=0), "VelocityExponent": 0.0}
    densities = (header.get(key, 0.0) for key in ("Omega_cdm", "Omega_b", "Omega_nu_0"))
    translated["Omega0"] = sum(densities) if "Omega_cdm" in header else header.get("Omega_m", 0.0)
    if header.get("H0 [internal units]") and header.get("H [internal units]"):
        translated["HubbleE"] = header["H [internal units]"] / header["H0 [internal units]"]
    return translated


def read_hdf5_header(file: Any, options: ReadOptions) -> dict[str, Any]:
    """The keywords of an open HDF5 file. "UnitH" is h where the units lack it."""
    groups = [file[name].attrs for name in ("Parameters", "Cosmology", "Units", "Header") if name in file]
    header: dict[str, Any] = {key: np.asarray(value).squeeze()[()] for attrs in groups for key, value in attrs.items()}
    if header.get("Code") in (b"SWIFT", "SWIFT") or _SWIFT_UNIT_KEYS[0] in header:
        return header | _translate_swift(header, options)
    if header.get("Hubble") and "UnitLength_in_cm" in header:
        # Gadget-4's Hubble is H0 in the code's units: 100 km/s for each Mpc/h, and so 100 h for each Mpc.
        hubble = header["Hubble"] * header.get("UnitVelocity_in_cm_per_s", KM) / KM
        header["UnitH"] = _round_unit(hubble / _round_unit(header["UnitLength_in_cm"] / MPC) / 100)
    return header


def get_length_unit(header: Header) -> float | None:
    """Mpc/h in the length unit, if the header states one."""
    if "UnitLength_in_cm" not in header:
        return None
    return _round_unit(float(header["UnitLength_in_cm"]) / MPC) * float(header.get("UnitH", 1))


def get_metadata(header: Header) -> dict[str, Any]:
    if "Redshift" in header:
        redshift = float(header["Redshift"])
    else:
        redshift = 1 / parse_number("the scale factor", header.get("ScalingFactor", header.get("Time")), above=0) - 1
    metadata = {"boxsize": header["BoxSize"], "origin": 0.0, "space": "real", "redshift": redshift}
    omega_m = header.get("OmegaM", header.get("Omega0", 0))  # FastPM's Omega0 is the dark matter alone
    if 0 < omega_m <= 1:
        metadata["omega_m"] = float(omega_m)
    if header.get("HubbleE") and (length_unit := get_length_unit(header)):
        metadata["rsd_factor"] = (1 + redshift) / (100 * float(header["HubbleE"])) / length_unit
    return metadata


def get_scales(header: Header, redshift: float, velocity_exponent: float) -> dict[str, float]:
    """The peculiar velocity is that stored times a to `velocity_exponent`, unless the header has its own."""
    speed = _round_unit(float(header.get("UnitVelocity_in_cm_per_s", KM)) / KM)
    exponent = header.get("VelocityExponent", velocity_exponent)
    mass = _round_unit(float(header.get("UnitMass_in_g", 1e10 * SOLAR_MASS)) / SOLAR_MASS)
    redshift = parse_number("redshift", redshift, above=-1)
    return {"velocity": speed * (1 + redshift) ** -exponent, "mass": mass * float(header.get("UnitH", 1))}
