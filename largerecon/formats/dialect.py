"""Detecting the delimiter, header and units of a text table from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from largerecon.errors import InputError
from largerecon.tables.naming import KNOWN_NAMES, split_label
from largerecon.tables.units import ANGLE, LENGTH, MASS, VELOCITY

DELIMITERS = (";", "\t", ",", "|", None)  # None is any run of white space
BLANK = ' \t\n,;|"'
_ERROR_CELLS = ("#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NAME?", "#NULL!")  # of a spreadsheet
_NUMBER = re.compile(r"[-+−]?(?:(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[-+−]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE)
PLAIN_POINT = re.compile(r"\.(?!\d*[eE])")  # beside decimal commas it may separate thousands, as 1.6e+13 cannot
_UNIT = re.compile(rf"[(\[]?({LENGTH.pattern}|{VELOCITY.pattern}|{MASS.pattern}|{ANGLE.pattern})[)\]]?", re.IGNORECASE)


def is_row(line: str) -> bool:
    """Whether a line is neither empty nor a comment."""
    text = line.lstrip(BLANK)
    return text[:1] not in "#" or text.startswith(_ERROR_CELLS)


def split_line(line: str, delimiter: str | None) -> list[str]:
    """The cells of a line as they are written, including quotes."""
    if '"' not in line:
        return line.split(delimiter)
    if delimiter is None:
        return re.findall(r'(?:"[^"]*"|\S)+', line)
    return re.findall(f'((?:"[^"]*"|[^{delimiter}])*)[{delimiter}]', line + delimiter)


def parse_cells(line: str, delimiter: str | None) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in split_line(line, delimiter)]


def _count_numbers(row: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row)


def _count_known_names(names: Sequence[str]) -> int:
    return sum(split_label(name)[0] in KNOWN_NAMES for name in names)


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None
    first_data_line: int
    sample: list[list[str]]  # the cells of the first rows
    names: list[str]
    header_line: int | None = None
    header: str | None = None  # the text of that line
    units: dict[str, str] = field(default_factory=dict)

    @cached_property
    def has_decimal_comma(self) -> bool:
        numbers = " ".join(cell for row in self.sample for cell in row if _NUMBER.fullmatch(cell))
        return "," in numbers and not PLAIN_POINT.search(numbers) and self.delimiter != ","


def require_closed_quotes(line_number: int, line: str) -> None:
    if line.count('"') % 2:
        raise InputError(
            f"line {line_number} has a quote that it does not close: remove the quote, or the line break inside it"
        )


def _is_unit_row(line: str, row: Sequence[str]) -> bool:
    """Below the header, any row without numbers has units. A comment has them only if it is mostly units."""
    words = [cell for cell in row if any(map(str.isalpha, cell))]
    return is_row(line) or 2 * sum(bool(_UNIT.fullmatch(word)) for word in words) > len(words)


def _parse_names(line: str, delimiter: str | None, row: Sequence[str]) -> list[str] | None:
    """The names in a line, if there is one for each cell of `row`. A comment may separate them in its own way."""
    line = re.sub(r"^\s*#+ *(?:(?:columns?|fields|units?)\s*[:=] *)?", "", line, flags=re.IGNORECASE)
    for names in (parse_cells(line, delimiter), re.findall(r"[^\s,;]+(?:\s+[(\[][^)\]]*[)\]])?", line)):
        padded = [*names, *[""] * (len(row) - len(names))]
        has_same_width = not any(row[len(names) :]) and not any(names[len(row) :])
        if has_same_width and not _count_numbers(names) and any(map(str.isalpha, line)):
            return padded[: len(row)]
    return None


def _make_unique(names: Sequence[str]) -> list[str]:
    """Trailing spaces make equal names distinct, so that a search matches both and reports the ambiguity."""
    return [name + " " * names[:index].count(name) for index, name in enumerate(names)]


def _create_dialect(delimiter: str | None, lines: Sequence[str]) -> Dialect | None:
    rows = {index: parse_cells(line, delimiter) for index, line in enumerate(lines) if is_row(line)}
    rows = {index: row for index, row in rows.items() if _count_numbers(row) >= 3}
    if not rows:
        return None
    width = Counter(len(row) for row in reversed(rows.values())).most_common(1)[0][0]
    first_line = next(index for index, row in rows.items() if len(row) == width)
    sample = [row for row in rows.values() if len(row) == width]
    headers = {
        index: names for index in range(first_line) if (names := _parse_names(lines[index], delimiter, sample[0]))
    }
    if not headers:
        return Dialect(delimiter, first_line, sample, [str(index) for index in range(width)])
    header_line = max(headers, key=lambda index: (_count_known_names(headers[index]), is_row(lines[index]), index))
    names = _make_unique(headers[header_line])
    unit_rows = [row for index, row in headers.items() if index > header_line and _is_unit_row(lines[index], row)]
    units = dict(zip(names, unit_rows[0], strict=True)) if unit_rows else {}
    return Dialect(delimiter, first_line, sample, names, header_line, lines[header_line], units)


def _score_dialect(dialect: Dialect) -> tuple[int, int, int]:
    return _count_known_names(dialect.names), _count_numbers(dialect.sample[0]), len(dialect.sample)


def detect_dialect(lines: Sequence[str]) -> Dialect:
    """The dialect that gives the most known column names. It has no columns if no line has three numbers."""
    candidates = [dialect for delimiter in DELIMITERS if (dialect := _create_dialect(delimiter, lines))]
    best = max(candidates, key=_score_dialect, default=Dialect(None, len(lines), [], []))
    # A title may precede the header. Numbers after it are a damaged row, which must not be skipped.
    for index in range(0 if best.header_line is None else best.header_line + 1, best.first_data_line):
        if best.names and is_row(lines[index]):
            row = parse_cells(lines[index], best.delimiter)
            if best.header is not None:
                require_closed_quotes(index + 1, lines[index])
            if _count_numbers(row) > (0 if best.header is not None else (len(row) - 1) // 2):
                raise InputError(f"line {index + 1} is not a row of {len(best.names)} values: {lines[index][:60]!r}")
    return best
