"""The `Catalog`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from largerecon.catalog.selection import create_mass_selector
from largerecon.catalog.values import ValueChecker
from largerecon.cosmology import Cosmology, compute_rsd_factor
from largerecon.errors import InputError, parse_choice, parse_number
from largerecon.formats.registry import open_table
from largerecon.grid import parse_direction, parse_triple
from largerecon.tables.assembly import OpenedFile, assemble_catalog
from largerecon.tables.columns import Column, is_lazy, load_rows, make_row_indices, parse_column
from largerecon.tables.frames import get_labels
from largerecon.tables.masks import check_array_mask
from largerecon.tables.naming import has_position
from largerecon.tables.scales import require_peculiar_velocities
from largerecon.tables.source import ReadOptions, wrap_read_errors
from largerecon.tables.table import SAMPLE_ROWS
from largerecon.tables.units import LENGTH, MASS, VELOCITY, convert_quantity

MAX_BOXSIZE = 30_000.0  # wider than the observable universe
_ROW_SHAPES = {"weight": (), "velocity": (3,), "mass": ()}
_DIMENSIONS = {"position": LENGTH, "boxsize": LENGTH, "origin": LENGTH, "velocity": VELOCITY, "mass": MASS}


def _take_rows(columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, Column]:
    return {name: (column if is_lazy(column) else np.asanyarray(column))[rows] for name, column in columns.items()}


@dataclass(frozen=True, eq=False, repr=False)
class Catalog:
    """Tracers, as NumPy arrays or as Dask arrays that stream. The arrays are neither copied nor changed.

    A value with a unit, such as an Astropy Quantity, is converted to the unit below. Masked values are refused.

    position: (N, 3), in Mpc/h. Positions a little outside a periodic box wrap. It may also be a table with
        named columns, such as a DataFrame or an astropy Table, which then supplies what is not given.
    boxsize, origin: the periodic box's size and lower corner, one value or three.
    weight: what is painted; 1 for each tracer by default.
    velocity: (N, 3), peculiar, in km/s.
    mass: in Msun/h. It changes nothing until `select` uses it.
    space: "real" or "redshift" where that is known, and then `los` is the direction of the shift.
    omega_m: of the flat cosmology that turns velocities into distances; Quijote's by default.
    rsd_factor: the redshift-space shift in Mpc/h for 1 km/s, which takes precedence over `redshift` and `omega_m`.
    extra: other columns, such as "concentration", which follow their rows.
    attrs: JSON values that say where the catalogue came from.
    files, row: set by `read_catalog`, so that `write_shifted` can find each tracer in its file.
    is_velocity_unit_assumed: set for a table that states no unit, so that `to_redshift_space` checks for km/s.
    """

    position: Column
    boxsize: Any = None
    weight: Column | None = None
    velocity: Column | None = None
    mass: Column | None = None
    origin: Any = 0.0
    redshift: float | None = None
    _: KW_ONLY
    space: str | None = None
    los: Any = None
    omega_m: float | None = None
    rsd_factor: float | None = None
    extra: Mapping[str, Column] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    files: tuple[OpenedFile, ...] = ()
    row: Column | None = None  # None while the catalogue has every row of its files
    is_velocity_unit_assumed: bool = False

    def __post_init__(self) -> None:
        for name in ("position", *_ROW_SHAPES):
            object.__setattr__(self, name, check_array_mask(name, getattr(self, name)))
        if (labels := get_labels(self.position)) and (len(labels) != 3 or has_position(map(str, labels), None)):
            self._unpack_table()
        for name, dimension in _DIMENSIONS.items():
            object.__setattr__(self, name, convert_quantity(name, getattr(self, name), dimension))
        position = parse_column("position", self.position, (None, 3))
        if not len(position):
            raise InputError("the catalogue is empty")
        validated: dict[str, object] = {"position": position, "origin": np.array(parse_triple("origin", self.origin))}
        for name, shape in _ROW_SHAPES.items():
            if (column := getattr(self, name)) is not None:
                validated[name] = parse_column(name, column, (len(position), *shape))
        for name, column in self.extra.items():
            if len(column) != len(position):
                raise InputError(f"{name} has {len(column)} rows, and position has {len(position)}")
        if self.boxsize is not None:
            validated["boxsize"] = boxsize = np.array(parse_triple("boxsize", self.boxsize, above=0))
            if boxsize.max() > MAX_BOXSIZE:
                raise InputError(f"boxsize {boxsize.max():g} is evidently in kpc/h: give lengths in Mpc/h")
        if self.redshift is not None:
            validated["redshift"] = parse_number("redshift", self.redshift, above=-1)
        if self.space is not None:
            validated["space"] = parse_choice("space", self.space, ("real", "redshift"))
        if self.los is not None:
            validated["los"] = parse_direction(self.los)
        if self.omega_m is not None:
            validated["omega_m"] = Cosmology(omega_m=self.omega_m).omega_m
        if self.rsd_factor is not None:
            validated["rsd_factor"] = parse_number("rsd_factor", self.rsd_factor, above=0)
        for name, value in validated.items():
            object.__setattr__(self, name, value)
        if not self.lazy:  # a lazy catalogue is checked by the job that first reads it
            ValueChecker(self.columns, self.boxsize, self.origin).check()

    def _unpack_table(self) -> None:
        given = {name: column for name in _ROW_SHAPES if (column := getattr(self, name)) is not None}
        origin = convert_quantity("origin", self.origin, LENGTH)
        origin = origin if np.any(origin) else None
        options = ReadOptions(self.boxsize, origin, self.redshift, dict.fromkeys(given), omega_m=self.omega_m)
        keywords = assemble_catalog([("the table", open_table(self.position, options))], options)
        if keywords["row"] is not None:  # subhalos were removed, so remove the same rows of the given columns
            rows = np.asarray(keywords["row"])
            keywords |= _take_rows(given, rows)
            keywords["extra"] |= _take_rows(self.extra, rows)
        else:
            keywords["extra"] |= self.extra
        replaced = ("position", "origin", "extra", "is_velocity_unit_assumed", *given)
        for name, value in keywords.items():
            if name in replaced or getattr(self, name) is None:
                object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"files": (), "row": None}  # readers are closures, which cannot be pickled

    def __len__(self) -> int:
        return len(self.position)

    def __repr__(self) -> str:
        parts = [f"{len(self):,} tracers"]
        if self.boxsize is not None:
            parts.append(f"box {' × '.join(f'{side:g}' for side in self.boxsize)} Mpc/h, n = {self.density:.3g}")
        if self.redshift is not None:
            parts.append(f"z = {self.redshift:g}")
        if self.space is not None:
            parts.append(f"{self.space} space")
        return f"<Catalog: {', '.join(parts)}; {', '.join([*self.columns, *self.extra])}>"

    @property
    def columns(self) -> dict[str, Column]:
        """Position, and whichever of weight, velocity and mass there are."""
        return {name: column for name in ("position", *_ROW_SHAPES) if (column := getattr(self, name)) is not None}

    @property
    def lazy(self) -> bool:
        return any(map(is_lazy, self.columns.values()))

    @property
    def resident_bytes(self) -> int:
        columns = [*self.columns.values(), *self.extra.values(), self.row]
        return sum(int(column.nbytes) for column in columns if column is not None and not is_lazy(column))

    def _map_columns(self, select_rows: Callable[[Column], Column]) -> "Catalog":
        """A subset of the rows, with the row numbers that map it to its files."""
        columns: dict[str, Any] = self.columns
        if self.files:
            columns["row"] = make_row_indices(self.position) if self.row is None else self.row
        extra = {name: select_rows(column) for name, column in self.extra.items()}
        columns = {name: select_rows(column) for name, column in columns.items()}
        return replace(self, **columns, extra=extra)

    @property
    def density(self) -> float:
        """Tracers in each (Mpc/h)³ of the box."""
        return len(self) / float(np.prod(self.require("boxsize", "a number density")))

    def require(self, name: str, purpose: str) -> Any:
        """An attribute that must be present."""
        if (value := getattr(self, name)) is None:
            hint = f": give it as {name}= (--{name})" if name in ("boxsize", "redshift") else ""
            source = self.attrs.get("source", "it")
            raise InputError(f"{purpose} needs the catalogue's {name}, and {source} has none{hint}")
        return value

    def take(self, rows: Any) -> "Catalog":
        """The rows that a slice, a mask or an array of indices selects."""
        return self._map_columns(lambda column: column[rows])

    def select(self, density: float | None = None, weight: str | None = None) -> "Catalog":
        """The most massive tracers down to a number density, in their order, weighted by "number" or "mass".

        Either argument may be left out, which keeps every row or the weights that are there.
        """
        result = self
        if density is not None:
            count = int(len(self) * parse_number("density", density, above=0) / self.density + 1e-6)
            if not 0 < count <= len(self):
                raise InputError(f"cannot select a density of {density:g} from a catalogue of {self.density:.4g}")
            if count < len(self):
                mass = self.require("mass", "selection by density")
                result = self._map_columns(create_mass_selector(mass, count))
        if weight is not None:
            by_mass = parse_choice("weight", weight, ("number", "mass")) == "mass"
            result = replace(result, weight=result.require("mass", "weighting by mass") if by_mass else None)
        return result

    def to_redshift_space(self, los: Any = "z") -> "Catalog":
        """Move each tracer along `los` by v × `rsd_factor`, or v (1 + z) / (100 E(z)). Positions are not wrapped."""
        if self.space == "redshift":
            raise InputError("the catalogue is in redshift space already")
        direction = np.array(parse_direction(los))
        velocity = self.require("velocity", "to_redshift_space")
        factor = self.rsd_factor or compute_rsd_factor(self.require("redshift", "to_redshift_space"), self.omega_m)
        if self.is_velocity_unit_assumed:
            with wrap_read_errors(self.attrs.get("source", "the table")):
                require_peculiar_velocities(load_rows(velocity, slice(min(len(self), SAMPLE_ROWS))))
        speed: Any = sum(velocity[:, axis] * direction[axis] for axis in np.flatnonzero(direction))
        shift = speed[:, None] * (direction * factor)
        return replace(self, position=self.position + shift, space="redshift", los=direction)
