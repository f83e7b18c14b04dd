"""`Distances` for the keyword `cosmology`: DESI's model, a value of Ωm, a cosmology object or a distance table."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.cosmology import Cosmology, compute_desi_efunc
from largerecon.errors import InputError, resolve_path
from largerecon.tables.columns import Column
from largerecon.tables.frames import get_labels
from largerecon.tables.sky import HUBBLE_DISTANCE, MAX_REDSHIFT, NODES, Distances, tabulate_distances
from largerecon.tables.source import wrap_read_errors
from largerecon.tables.units import LENGTH, convert_quantity, find_factor, get_unit, strip_unit

MIN_ROWS = 4
_CHOICES = "cosmology must be desi, a value of omega_m, a Cosmology, an Astropy cosmology or a distance table"


def create_distances(cosmology: Any = None, h: float | None = None) -> Distances:
    """`h` converts a distance table in Mpc."""
    if cosmology is None or (isinstance(cosmology, str) and cosmology.lower() == "desi"):
        return tabulate_distances(compute_desi_efunc)
    if isinstance(cosmology, str):
        with suppress(ValueError):
            cosmology = float(cosmology)
    if isinstance(cosmology, str | os.PathLike):
        cosmology = _load_table_file(resolve_path(cosmology))
    if hasattr(cosmology, "efunc"):  # ours or Astropy's; distances in Mpc/h do not depend on its H0
        return tabulate_distances(cosmology.efunc)
    if np.iterable(cosmology) or hasattr(cosmology, "column_names"):
        return _interpolate_table(_parse_table(cosmology, h))
    if not hasattr(cosmology, "__float__"):
        raise InputError(f"{_CHOICES}, not {cosmology!r}")
    return tabulate_distances(Cosmology(omega_m=cosmology).efunc)


def list_numeric_lines(path: Path) -> list[str]:
    """The lines of a small text table that start with a number, with spaces for commas."""
    lines = path.read_text("utf-8-sig", "replace").replace(",", " ").splitlines()
    return [line for line in lines if re.match(r"\s*[-+.\d]", line)]


def _load_table_file(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{_CHOICES}, and {path} is not a file")
    with wrap_read_errors(path):
        if path.suffix == ".npy":
            return np.load(path)
        try:
            return np.array([line.split() for line in list_numeric_lines(path)], float)
        except ValueError:
            raise InputError("is not a distance table: its rows must be numbers, equally many in each") from None


def _convert_column(column: Column, h: float | None) -> Column:
    unit = get_unit(column)
    if unit and (find_factor(unit, "Mpc") or find_factor(unit, LENGTH.standard_unit)):
        return convert_quantity("the distance of cosmology", column, LENGTH, h)
    return strip_unit(column)


def _parse_table(table: Any, h: float | None) -> np.ndarray:
    """The columns of a table, an array of rows or a sequence of columns, sorted by the first, which is z."""
    if labels := get_labels(table):
        table = [table[label] for label in labels]
    if isinstance(table, list | tuple):
        table = [_convert_column(column, h) for column in table]
    try:
        columns = np.array(table, float)
    except (TypeError, ValueError):
        columns = np.empty(0)
    if columns.ndim != 2 or min(columns.shape) < 2 or max(columns.shape) < MIN_ROWS:
        raise InputError(f"a distance table as cosmology needs columns of z and distance, in {MIN_ROWS} or more rows")
    columns = columns.T if len(columns) > columns.shape[1] else columns
    if not np.isfinite(columns).all():
        raise InputError("the distance table of cosmology has NaN or infinite values: remove those rows")
    return columns[:, np.unique(columns[0], return_index=True)[1]]


def _interpolate_table(columns: np.ndarray) -> Distances:
    """The distance is the column that lies between those of Ωm = 1 and 0.02, which E(z) and distances in Mpc do not."""
    from scipy.interpolate import CubicSpline

    redshift_range = max(columns[0, 0], 0.0), min(columns[0, -1], MAX_REDSHIFT)
    z, *candidates = columns[:, columns[0] > 0]
    lower, upper = (create_distances(omega_m).compute_distance(np.minimum(z, MAX_REDSHIFT)) for omega_m in (1.0, 0.02))
    for distance in candidates:
        is_bounded = (distance > 0.95 * lower - 1) & (distance < 1.05 * upper + 1) | (z > MAX_REDSHIFT)
        if len(z) > 1 and is_bounded.all() and (np.diff(distance) >= 0).all():
            u = np.log1p(z)
            spline = CubicSpline(np.append(0, u), np.append(HUBBLE_DISTANCE, distance / u))
            # A shift can move a tracer past the last row, so extrapolate linearly for up to 0.1 in ln(1 + z).
            extrapolation = spline(u[-1], 1) * np.clip(NODES - u[-1], 0, 0.1)
            return Distances(spline(np.minimum(NODES, u[-1])) + extrapolation, redshift_range)
    raise InputError(
        "the distance table of cosmology needs z in its first column and the comoving distance in Mpc/h in another, "
        "and has no such column: if its distances are in Mpc, multiply them by h"
    )
