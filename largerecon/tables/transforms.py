"""How each column of a catalogue is computed from a file's columns: their names, a formula and a scale."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from largerecon.errors import InputError
from largerecon.tables.columns import BATCH_ROWS, split_rows
from largerecon.tables.fiducial import create_distances
from largerecon.tables.naming import ColumnFinder, Names, parse_columns
from largerecon.tables.presets import get_preset
from largerecon.tables.scales import Scale, find_scale, find_stated_scale, get_column_unit, get_redshift_scale
from largerecon.tables.sky import Distances
from largerecon.tables.source import ReadOptions, Source, wrap_read_errors
from largerecon.tables.table import Arrays, Table, offset_rows, slice_arrays
from largerecon.tables.units import ANGLE, MASS, is_logarithmic
from largerecon.tables.weights import find_weights

ROW_COLUMN = "\0row"  # row numbers, under a name that no file uses
FORMULA_BATCH_ROWS = BATCH_ROWS // 4  # limits the temporary arrays of a formula
VECTOR_ROLES = ("position", "velocity")


@dataclass(frozen=True)
class ColumnTransform:
    """`scale` times `formula` of the columns `names`. With no formula, the columns are stacked."""

    names: Names
    scale: Scale = 1.0
    formula: Callable[..., np.ndarray] | None = None
    is_unit_assumed: bool = False

    def split_components(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Views of stacked `values`, one for each of `names`."""
        return dict(zip(self.names, values.T if len(self.names) > 1 else [values], strict=True))


@dataclass(frozen=True)
class SkyFormula:
    """Positions from RA, DEC and Z. `scales` convert the three columns to degrees and redshift."""

    distances: Distances
    scales: tuple[Scale, Scale, Scale]

    def __call__(self, *columns: np.ndarray) -> np.ndarray:
        pairs = zip(columns, self.scales, strict=True)
        scaled = (column if scale == 1 else np.multiply(column, scale, dtype=float) for column, scale in pairs)
        return self.distances.to_cartesian(*scaled)

    def to_sky(self, position: np.ndarray) -> np.ndarray:
        return self.distances.to_sky(position) / self.scales


def _require_width(finder: ColumnFinder, role: str, names: Names, width: int) -> Names:
    """Raises unless the columns have `width` values in each row. Only a vector may be a single (N, 3) column."""
    shapes = [finder.dtypes[name].shape for name in names]
    is_vector = role in VECTOR_ROLES
    if shapes != [()] * width and not (is_vector and shapes == [(3,)]):
        expected = "three columns, or one of shape (N, 3)" if is_vector else "one number in each row"
        actual = ", ".join(f"{name} of shape {('N', *finder.dtypes[name].shape)}".replace("'", "") for name in names)
        raise InputError(f"{role} needs {expected}, not {actual}")
    return names


def _create_sky_transform(source: Source, options: ReadOptions, finder: ColumnFinder, names: Names) -> ColumnTransform:
    if len(names) != 3 or any(finder.dtypes[name].shape for name in names):
        raise InputError(f"sky needs the three columns of RA, DEC and Z, not {', '.join(names)}")
    ra_scale, dec_scale = (find_stated_scale(source, options, (name,), ANGLE) or 1.0 for name in names[:2])
    redshift_scale = get_redshift_scale(source, options, names[2], "sky" in finder.assigned or "z" in finder.aliases)
    distances = create_distances(options.omega_m if options.cosmology is None else options.cosmology, options.h)
    return ColumnTransform(names, formula=SkyFormula(distances, (ra_scale, dec_scale, redshift_scale)))


def _create_position_transform(source: Source, options: ReadOptions, finder: ColumnFinder) -> ColumnTransform:
    has_boxsize = options.boxsize is not None or "boxsize" in source.metadata
    has_sky_option = any(value is not None for value in (options.preset, options.zrange, options.cosmology))
    is_sky_assigned = "sky" in finder.assigned or finder.aliases.keys() & {"ra", "dec"}
    is_cartesian_assigned = "position" in finder.assigned or finder.aliases.keys() & {"x", "y"}
    cartesian = None if is_sky_assigned else finder.find_columns("position")
    sky = finder.find_columns("sky") if is_sky_assigned or not is_cartesian_assigned else None
    if cartesian and sky and has_boxsize == has_sky_option:
        raise InputError(
            f"has both {','.join(cartesian)} and {','.join(sky)}, so its positions are ambiguous: "
            f"choose with --columns position={','.join(cartesian)} or --columns sky={','.join(sky)}"
        )
    if sky and not (cartesian and has_boxsize):
        return _create_sky_transform(source, options, finder, sky)
    if not cartesian and list(finder.dtypes) == ["0", "1", "2"] and has_boxsize:
        cartesian = tuple(finder.dtypes)
    if not cartesian:
        if list(finder.dtypes)[:3] == ["0", "1", "2"]:
            raise InputError(
                f"has {len(finder.dtypes)} columns and no header that names them: assign their roles, as in "
                "--columns position=0,1,2,weight=3 with --boxsize, or --columns sky=0,1,2"
            )
        expected = ("RA", "DEC", "Z") if finder.match_labels("ra") or finder.match_labels("dec") else ("x", "y", "z")
        finder.require_columns("the positions (position, or x, y, z, or RA, DEC, Z)", expected)
        raise InputError("columns excludes the positions")
    if options.zrange is not None or options.cosmology is not None:
        raise InputError("zrange and cosmology are for RA, DEC and Z, and it has Cartesian positions")
    return ColumnTransform(_require_width(finder, "position", cartesian, 3))


def _divide_radii(virial_radius: np.ndarray, scale_radius: np.ndarray) -> np.ndarray:
    return np.divide(virial_radius, scale_radius, out=np.full(len(scale_radius), np.nan), where=scale_radius > 0)


def _exp10(values: np.ndarray) -> np.ndarray:
    return 10 ** values.astype(float)


def _create_mass_transform(
    source: Source, options: ReadOptions, finder: ColumnFinder, role: str
) -> ColumnTransform | None:
    if not (names := finder.find_columns(role)):
        return None
    scale = find_scale(source, options, _require_width(finder, role, names, 1), MASS, source.scales.get("mass"))
    unit = get_column_unit(source, names[0]) if options.mass_unit is None else options.mass_unit
    return ColumnTransform(names, scale or 1.0, _exp10 if role == "log_mass" or is_logarithmic(unit) else None)


def create_transforms(source: Source, options: ReadOptions) -> dict[str, ColumnTransform]:
    """A transform for each column of the catalogue. Position and velocity have no scale yet, as it may need the box."""
    finder = ColumnFinder(source.table.dtypes, options.columns)
    user_roles = set(finder.assigned)
    preset_roles = {} if "position" in user_roles else get_preset(options.preset).columns
    finder.assigned = parse_columns({**source.roles, **preset_roles}) | finder.assigned

    transforms = {"position": _create_position_transform(source, options, finder)}
    if not isinstance(transforms["position"].formula, SkyFormula) and (names := finder.find_columns("velocity")):
        transforms["velocity"] = ColumnTransform(_require_width(finder, "velocity", names, 3))
    for role in [role for role in ("log_mass", "mass") if role in user_roles][:1] or ["mass", "log_mass"]:
        if mass := _create_mass_transform(source, options, finder, role):
            transforms["mass"] = mass
            break
    used_names = tuple(name for transform in transforms.values() for name in transform.names)
    names, formula = find_weights(finder, options, used_names)
    if names:
        _require_width(finder, "weight", names, len(names))
        transforms["weight"] = ColumnTransform(names, formula=formula if len(names) > 1 else None)
    if names := finder.find_columns("concentration"):
        is_ratio = len(names) == 2
        _require_width(finder, "concentration", names, 2 if is_ratio else 1)
        transforms["concentration"] = ColumnTransform(names, formula=_divide_radii if is_ratio else None)
    return transforms


def _fill_transformed(table: Table, transforms: Mapping[str, ColumnTransform], out: Arrays, rows: slice) -> None:
    """Columns are read directly into `out`, unless they need a formula or serve two roles."""
    stored: dict[str, np.ndarray] = {}
    computed_roles = []
    for role, values in out.items():
        transform = transforms[role]
        if transform.formula or len({*transform.names} - stored.keys()) < len(transform.names):
            computed_roles.append(role)
        else:
            stored |= transform.split_components(values)
    for name in {name for role in computed_roles for name in transforms[role].names} - stored.keys():
        stored[name] = table.allocate_column(name, rows.stop - rows.start)
    table.fill(stored, rows)
    for role in computed_roles:
        inputs, formula = [stored[name] for name in transforms[role].names], transforms[role].formula
        out[role][...] = formula(*inputs) if formula else np.column_stack(inputs).reshape(out[role].shape)
    for role, values in out.items():
        if np.any(transforms[role].scale != 1):
            with np.errstate(all="ignore"):  # `Catalog` rejects values that are not finite
                values *= transforms[role].scale


def apply_transforms(path: Path | str, table: Table, transforms: Mapping[str, ColumnTransform]) -> Table:
    """The table of the catalogue's columns, in standard units."""

    def fill(out: Arrays, rows: slice) -> None:
        row_count = rows.stop - rows.start
        has_formula = any(transforms[role].formula for role in out)
        with wrap_read_errors(path):
            for batch in split_rows(row_count, FORMULA_BATCH_ROWS if has_formula else row_count):
                _fill_transformed(table, transforms, slice_arrays(out, batch), offset_rows(batch, rows.start))

    dtypes = {}
    for role, transform in transforms.items():
        stored_dtypes = [table.dtypes[name].base for name in transform.names]
        base = float if transform.formula else np.result_type(np.float32, *stored_dtypes)
        dtypes[role] = np.dtype((np.int64 if role == ROW_COLUMN else base, (3,) if role in VECTOR_ROLES else ()))
    return Table(table.length, dtypes, fill, frozenset(role for role in transforms if len(transforms[role].names) > 1))
