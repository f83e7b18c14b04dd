"""Text tables: CSV, ECSV, and columns separated by white space."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from largerecon.errors import InputError
from largerecon.formats.binary import create_file, create_opener
from largerecon.formats.dialect import (
    PLAIN_POINT,
    detect_dialect,
    is_row,
    parse_cells,
    require_closed_quotes,
    split_line,
)
from largerecon.tables.headers import create_source, parse_astropy_header, parse_comments
from largerecon.tables.masks import MASK_SUFFIX
from largerecon.tables.naming import split_label
from largerecon.tables.source import Edit, ReadOptions, Source
from largerecon.tables.table import Arrays, Table, find_overlaps

BLOCK_CHARACTERS = 2**20  # parsed at a time
MAX_LINE_CHARACTERS = 2**15
MAX_HEAD_LINES, MAX_HEAD_ROWS = 5000, 100  # from which the dialect is detected
_EMPTY_CELL = re.compile(r'(?<!\S)""(?!\S)')
_SUMMARY_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum|mean|average", re.IGNORECASE)


def recognize(path: Path, prefix: bytes) -> bool:
    return bool(prefix) and b"\0" not in prefix


class _Block(NamedTuple):
    offset: int
    first_line: int
    first_row: int
    row_count: int


def _read_line(file: IO[str]) -> str:
    line = file.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(f"has an unknown format: a line of a text table has at most {MAX_LINE_CHARACTERS} characters")
    return line


def _read_block_lines(file: IO[str]) -> list[str]:
    text = file.read(BLOCK_CHARACTERS) + _read_line(file)
    return text.removesuffix("\n").split("\n") if text else []


class TextFile:
    def __init__(self, path: Path) -> None:
        self.opener = create_opener(path)
        self.head: list[str] = []
        row_count = 0
        with self._open() as file:
            while row_count < MAX_HEAD_ROWS and len(self.head) < MAX_HEAD_LINES and (line := _read_line(file)):
                self.head.append(line.removesuffix("\n"))
                row_count += is_row(line)
        self.dialect = detect_dialect(self.head)
        self.preamble = "".join(f"{line}\n" for line in self.head[: self.dialect.first_data_line])

    def _open(self) -> IO[str]:
        return io.TextIOWrapper(self.opener(), "utf-8-sig", "surrogateescape")

    def parse_ecsv_header(self) -> dict[str, Any]:
        lines = self.preamble.splitlines()[1:] if self.preamble.startswith("# %ECSV") else []
        return parse_astropy_header(line[2:] for line in lines if line.startswith("# "))

    def _filter_rows(self, lines: list[str]) -> list[str]:
        """Concatenated files repeat the header."""
        return [line for line in lines if is_row(line) and line != self.dialect.header]

    def _reject_summary_row(self, first_line: int, lines: list[str]) -> None:
        """A last row of totals would be read as a tracer if its label is in an unused column."""
        row_indices = (index for index in reversed(range(len(lines))) if is_row(lines[index]))
        if (index := next(row_indices, None)) is not None:
            for cell in filter(_SUMMARY_LABEL.fullmatch, parse_cells(lines[index], self.dialect.delimiter)):
                if not any(cell in row for row in self.dialect.sample[:-1]):
                    raise InputError(
                        f"line {first_line + index + 1} is a total row ({cell!r}), not a tracer: "
                        "delete it, or start it with #"
                    )

    @cached_property
    def blocks(self) -> list[_Block]:
        """The index of the file, from one pass over it."""
        blocks, line_count, row_count = [], self.dialect.first_data_line, 0
        with self._open() as file:
            for _ in range(line_count):
                file.readline()
            offset = file.tell()
            while self.dialect.names and (lines := _read_block_lines(file)):
                blocks.append(_Block(offset, line_count, row_count, len(self._filter_rows(lines))))
                self._reject_summary_row(line_count, lines)
                offset, line_count, row_count = file.tell(), line_count + len(lines), row_count + blocks[-1].row_count
        return blocks

    def _infer_dtype(self, column_index: int) -> np.dtype:
        """Columns are floats, except masks and identifiers, which may have more digits than a float."""
        name = self.dialect.names[column_index]
        if name.endswith(MASK_SUFFIX):
            return np.dtype("U1")
        is_integer = all(row[column_index].lstrip("-").isdigit() for row in self.dialect.sample)
        return np.dtype(np.int64 if is_integer and split_label(name)[0].endswith("id") else float)

    def _parse_rows(self, rows: list[str], dtype: np.dtype) -> np.ndarray:
        text = "".join(rows)  # one search of a block is much faster than one of each row
        if "−" in text:
            rows = [row.replace("−", "-") for row in rows]
        if self.dialect.delimiter is None and '"' in text:  # NumPy skips the cell "", which is ECSV's masked value
            rows = [_EMPTY_CELL.sub("?", row) for row in rows]
        if self.dialect.has_decimal_comma:
            rows = [PLAIN_POINT.sub("?", row).replace(",", ".") for row in rows]
        return np.loadtxt(rows, dtype, comments=None, delimiter=self.dialect.delimiter, quotechar='"', ndmin=1)

    def _ends_with_newline(self) -> bool:
        with self._open() as file:
            file.seek(self.blocks[-1].offset)
            return file.read().endswith("\n")

    def _describe_invalid_row(self, line: str, row_index: int, used_names: set[str]) -> str:
        cells, names = parse_cells(line, self.dialect.delimiter), self.dialect.names
        if len(cells) != len(names):
            is_truncated = (
                len(cells) < len(names) and row_index == self.table.length - 1 and not self._ends_with_newline()
            )
            advice = "the file ends here, and may be truncated" if is_truncated else "correct it, or start it with #"
            return f"has {len(cells)} values, not {len(names)} ({line[:60]!r}): {advice}"
        for name, cell in zip(names, cells, strict=True):
            if name not in used_names or name.endswith(MASK_SUFFIX):
                continue
            if not cell:
                return f"has a missing value in the column {name} (row {row_index}): fill or remove it"
            try:
                self._parse_rows([f'"{cell}"'], np.dtype(float))
            except ValueError:
                has_separator = re.fullmatch(r"[-+\d\s]*[.,][\d.,]*", cell)
                cause = ": use one decimal mark throughout, and no thousands separator" if has_separator else ""
                return f"has {cell[:40]!r} in the column {name}, which is not a number{cause}"
        return f"cannot be read: {line[:60]!r}"

    def _read_block(self, file: IO[str], block: _Block, used_names: set[str]) -> np.ndarray:
        # Every cell has a field, so that a row with too few or too many is an error.
        dtypes = self.table.dtypes
        dtype = np.dtype([(f"f{i}", dtypes[name] if name in used_names else "U1") for i, name in enumerate(dtypes)])
        file.seek(block.offset)
        lines = _read_block_lines(file)
        try:
            records = self._parse_rows(self._filter_rows(lines), dtype)
            if len(records) != block.row_count:
                raise ValueError(f"a quote is not closed, after line {block.first_line}")
        except ValueError:
            numbered_rows = (item for item in enumerate(lines, block.first_line + 1) if self._filter_rows([item[1]]))
            for row_index, (line_number, line) in enumerate(numbered_rows, block.first_row):
                require_closed_quotes(line_number, line)
                try:
                    self._parse_rows([line], dtype)
                except ValueError:
                    cause = self._describe_invalid_row(line, row_index, used_names)
                    raise InputError(f"line {line_number} {cause}") from None
            raise
        return records

    @cached_property
    def table(self) -> Table:
        names, lengths = self.dialect.names, [block.row_count for block in self.blocks]

        def fill(out: Arrays, rows: slice) -> None:
            with self._open() as file:
                for index, local_rows, output_rows in find_overlaps(lengths, rows):
                    records = self._read_block(file, self.blocks[index], set(out))
                    for name, values in out.items():
                        values[output_rows] = records[f"f{names.index(name)}"][local_rows]

        return Table(sum(lengths), {name: self._infer_dtype(index) for index, name in enumerate(names)}, fill)

    def _edit_rows(self, rows: list[str], keep: np.ndarray, changed: Arrays) -> Iterator[str]:
        column_indices = [self.dialect.names.index(name) for name in changed]
        decimal_mark = "," if self.dialect.has_decimal_comma else "."
        for index, *values in zip(np.flatnonzero(keep), *(column.tolist() for column in changed.values()), strict=True):
            cells = split_line(rows[index], self.dialect.delimiter)
            for column_index, value in zip(column_indices, values, strict=True):
                cells[column_index] = repr(value).replace(".", decimal_mark)
            yield (self.dialect.delimiter or " ").join(cells) + "\n"

    def rewrite(self, target: Path, edit: Edit) -> None:
        """Unchanged cells keep their original text."""
        with self._open() as old, create_file(target, like=self.opener) as new:
            new.write(self.preamble.encode(errors="surrogateescape"))
            for block in self.blocks:
                old.seek(block.offset)
                keep, changed = edit.read_changes(slice(block.first_row, block.first_row + block.row_count))
                lines = self._edit_rows(self._filter_rows(_read_block_lines(old)), keep, changed)
                new.write("".join(lines).encode(errors="surrogateescape"))


def open_source(path: Path, options: ReadOptions) -> Source:
    file = TextFile(path)
    if not file.table.length:
        raise InputError("has an unknown format, or no rows: no line near its top has three numbers")
    if file.preamble.startswith("# %ECSV"):
        return create_source(file.table, [file.parse_ecsv_header()], file.rewrite)
    headers = parse_comments(file.preamble), {"units": file.dialect.units}
    return replace(create_source(file.table, headers, file.rewrite), comments=file.preamble)
