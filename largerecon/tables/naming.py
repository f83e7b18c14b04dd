"""Finding the columns of each role, such as position or mass, by name."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from largerecon.errors import InputError, parse_choice
from largerecon.tables.source import ReadOptions

Names = tuple[str, ...]


def _expand_spellings(*patterns: str) -> list[Names]:
    """A pattern with {} expands to three columns, one for each axis."""
    return [tuple(map(pattern.format, "xyz")) if "{}" in pattern else (pattern,) for pattern in patterns]


ROLE_SPELLINGS: dict[str, list[Names]] = {
    "position": _expand_spellings("position", "positions", "pos", "coordinates")
    + _expand_spellings("{}", "pos_{}", "position_{}", "halo_{}"),
    "sky": [("ra", "dec", "redshift"), ("ra", "dec", "z"), ("ra", "dec", "cz")],
    "velocity": _expand_spellings("velocity", "velocities", "vel", "v{}", "v_{}", "vel_{}", "velocity_{}", "halo_v{}"),
    "weight": _expand_spellings("weight", "weights"),
    "mass": _expand_spellings("mass", "masses", "halo_mass", "mvir", "halo_mvir"),
    "log_mass": _expand_spellings("log10m", "log10mass", "log10_mass"),
    "concentration": _expand_spellings("concentration"),
}
KNOWN_NAMES = {name for spellings in ROLE_SPELLINGS.values() for names in spellings for name in names}
_COMPONENTS = ("x", "y", "z", "vx", "vy", "vz", "ra", "dec")
_LABEL = re.compile(r"\s*(.*?)\s*(?:[(\[](.*)[)\]])?\s*", re.DOTALL)


def split_label(label: str) -> tuple[str, str]:
    """The lower-case name and the bracketed suffix of a label such as `X [Mpc/h]` or `mvir(10)`."""
    match = _LABEL.fullmatch(label)
    assert match is not None
    return match[1].lower(), match[2] or ""


def match_labels(labels: Iterable[str], name: str) -> list[str]:
    """The labels that equal `name` in any letter case, with or without their bracketed suffix."""
    return [label for label in labels if name.lower() in (label.lower(), split_label(label)[0])]


def format_names(names: Collection[str], limit: int = 20) -> str:
    listed = ", ".join(name[:40] for name in itertools.islice(names, limit))
    return f"{listed}, ..." if len(names) > limit else listed


def require_unique(labels: Sequence[str]) -> None:
    if len(set(labels)) < len(labels):
        raise InputError(f"the column {max(labels, key=labels.count)} is ambiguous: there are two of that name")


def has_position(labels: Iterable[str], columns: Mapping[str, Any] | None) -> bool:
    """Whether `labels` include Cartesian or sky coordinates."""
    finder = ColumnFinder(dict.fromkeys(labels, np.dtype(float)), columns)
    assigned = [finder.assigned[role] or () for role in ("position", "sky") if role in finder.assigned]
    spellings = assigned or ROLE_SPELLINGS["position"] + ROLE_SPELLINGS["sky"]
    return any(all(map(finder.match_labels, names)) for names in spellings)


def parse_columns(columns: Mapping[str, Any] | None) -> dict[str, Names | None]:
    """The keyword `columns`, with a tuple of names or None for each role or component."""
    if not isinstance(columns, Mapping | None):
        raise InputError(f'columns must be a mapping such as {{"mass": "M200c"}}, not {columns!r}')
    parsed = {}
    for key, value in (columns or {}).items():
        role = parse_choice("a key of columns", key, [*ROLE_SPELLINGS, *_COMPONENTS])
        names = value if isinstance(value, list | tuple) else [value]
        parsed[role] = None if value is None else tuple(map(str, names))
    return parsed


def select_table(tables: Mapping[str, Collection[str]], options: ReadOptions) -> str:
    """Of the `tables` in a file, each with its labels: the one that the user named, or the only one with positions."""
    if options.table is not None:
        names = [name for name in tables if name.strip("/").lower() == str(options.table).strip("/").lower()]
        if not names:
            raise InputError(f"has no table {options.table}, but {format_names(tables) or 'none'}")
    elif not tables:
        raise InputError("holds no table")
    else:
        names = [name for name, labels in tables.items() if has_position(labels, options.columns)]
        names = names or [max(tables, key=lambda name: len(tables[name]))]  # a later error names its missing column
    if len(names) > 1:
        raise InputError(f"is ambiguous, as it holds the tables {format_names(names)}: choose with table= (--table)")
    return names[0]


def select_arrays(shapes: Mapping[str, tuple[int, ...]], columns: Mapping[str, Any] | None) -> list[str]:
    """Of separately stored arrays, the table's columns: those with a role, and others of the same length."""
    assigned = {split_label(name)[0] for names in parse_columns(columns).values() for name in names or ()}
    with_role = [name for name in shapes if split_label(name)[0] in {*KNOWN_NAMES, "weight_fkp", *assigned}]
    length = shapes[with_role[0]][0] if with_role else max(shape[0] for shape in shapes.values())
    return [name for name, shape in shapes.items() if name in with_role or (shape[0] == length and len(shape) < 3)]


def _select_unambiguous(role: str, candidates: Sequence[Names]) -> Names | None:
    if len(candidates) > 1:
        first, second = (",".join(names) for names in candidates[:2])
        raise InputError(
            f"{role} is ambiguous, as it could be {first} or {second}: name one, as in --columns {role}={first}"
        )
    return candidates[0] if candidates else None


class ColumnFinder:
    """Finds the columns of a role. `columns` is the user's keyword, and the columns that it names must exist."""

    def __init__(self, dtypes: Mapping[str, np.dtype], columns: Mapping[str, Any] | None) -> None:
        self.dtypes = dtypes
        self.assigned = parse_columns(columns)
        self.aliases = {key: names[0] for key in _COMPONENTS if (names := self.assigned.pop(key, None))}

    def match_labels(self, name: str) -> list[str]:
        return match_labels(self.dtypes, self.aliases.get(name, name))

    def require_columns(self, role: str, names: Sequence[str]) -> Names:
        labels = self._match_spelling(role, names, prefer_exact_case=True)
        if labels is None:
            missing = next(name for name in names if not self.match_labels(name))
            raise InputError(
                f"has no column {self.aliases.get(missing, missing)} for {role}: its columns are "
                f"{format_names(self.dtypes)}; name others with columns= (--columns)"
            )
        return self._require_numeric(labels)

    def find_columns(self, role: str) -> Names | None:
        """The columns that the user assigned to `role`, or else those with one of its `ROLE_SPELLINGS`."""
        if role in self.assigned:
            assigned = self.assigned[role]
            return None if assigned is None else self.require_columns(role, assigned)
        alias_counts = {names: len(self.aliases.keys() & names) for names in ROLE_SPELLINGS[role]}
        spellings = [names for names, count in alias_counts.items() if count == max(alias_counts.values())]
        candidates = [labels for names in spellings if (labels := self._match_spelling(role, names))]
        if not candidates and alias_counts[spellings[0]] and role != "position" and self.aliases.keys() != {"z"}:
            return self.require_columns(role, spellings[0])
        if role in ("mass", "sky"):  # spellings are in order of preference: z beside redshift is a magnitude
            candidates = candidates[:1]
        # A galaxy table may also have the columns of each galaxy's halo.
        candidates = [labels for labels in candidates if not labels[0].lower().startswith("halo_")] or candidates
        labels = _select_unambiguous(role, candidates)
        return labels and self._require_numeric(labels)

    def _match_spelling(self, role: str, names: Sequence[str], prefer_exact_case: bool = False) -> Names | None:
        candidates = list(itertools.product(*map(self.match_labels, names)))
        exact = tuple(self.aliases.get(name, name) for name in names)
        if exact in candidates and (prefer_exact_case or self.aliases.keys() & names):
            return exact
        # Z beside RA and DEC is a redshift, and z beside x and y is a coordinate.
        same_case = [labels for labels in candidates if len({label.isupper() for label in labels}) == 1]
        return _select_unambiguous(role, same_case or candidates)

    def _require_numeric(self, labels: Names) -> Names:
        for label in labels:
            if self.dtypes[label].base.kind not in "fiub":
                raise InputError(f"the column {label} must hold real numbers, not {self.dtypes[label].base}")
        return labels
