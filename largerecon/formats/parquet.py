"""Parquet files, and directories of them."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from largerecon.formats.shards import require_consecutive
from largerecon.tables.headers import create_source, parse_arrow_schema
from largerecon.tables.source import ReadOptions, Source
from largerecon.tables.table import concatenate_tables


def recognize(path: Path, prefix: bytes) -> bool:
    return prefix.startswith(b"PAR1") or any(path.glob("*.parquet"))


def _list_files(directory: Path) -> list[Path]:
    """In natural order, in which part.2 precedes part.10."""
    paths = sorted(directory.glob("*.parquet"), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))
    indices = [int(match[1]) for path in paths if (match := re.fullmatch(r"part\.(\d+)\.parquet", path.name))]
    if len(indices) == len(paths):
        require_consecutive(indices, "part.{}.parquet")
    return paths


def open_source(path: Path, options: ReadOptions) -> Source:
    from pyarrow.parquet import read_schema

    from largerecon.formats.parquet_io import estimate_footer_bytes, open_table, rewrite_parquet

    paths = _list_files(path) if path.is_dir() else [path]
    table, schema = concatenate_tables(list(map(open_table, paths))), read_schema(paths[0])
    source = create_source(table, parse_arrow_schema(schema), partial(rewrite_parquet, paths, schema, table.length))
    return replace(source, estimate_footer_bytes=partial(estimate_footer_bytes, paths, table.length))
