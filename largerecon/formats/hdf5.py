"""HDF5 tables: a group with a dataset for each column, one compound dataset, or a pandas DataFrame."""

import posixpath
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from largerecon.errors import InputError
from largerecon.formats.pandas_hdf import find_extractors, is_dataframe
from largerecon.tables.columns import split_rows
from largerecon.tables.headers import Header, create_source, is_metadata, parse_astropy_header
from largerecon.tables.masks import add_null_masks
from largerecon.tables.naming import select_arrays, select_table
from largerecon.tables.source import Edit, ReadOptions, Source
from largerecon.tables.table import (
    BATCH_BYTES,
    Arrays,
    Table,
    get_batch_rows,
    get_row_dtype,
    merge_columns,
    offset_rows,
)
from largerecon.tables.units import get_unit

Node = Any  # an h5py File, Group or Dataset; h5py has no type annotations
MAX_BATCH_ROWS = 2**15  # of a compound dataset, which then stay in the CPU cache
COLUMN_GROUP_BYTES = 2 * BATCH_BYTES


def recognize(path: Path, prefix: bytes) -> bool:
    return prefix.startswith(b"\x89HDF\r\n")


def open_file(path: Path, mode: str = "r") -> Node:
    import h5py
    import hdf5plugin  # noqa: F401 (registers Blosc and other filters in this process)

    try:
        return h5py.File(path, mode, locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(path, mode)  # the caller has the file open, and HDF5 requires the same locking


def read_attrs(path: Path, prefix: bytes, name: str) -> Header:
    """The attributes of the node `name`. They are empty if there is no such node, or the file is not HDF5."""
    if not recognize(path, prefix):
        return {}
    with open_file(path) as file:
        return dict(file[name].attrs) if name in file else {}


def _is_group(node: Node) -> bool:
    return isinstance(node, Mapping)


def get_datasets(group: Node) -> dict[str, Node]:
    return {name: node for name in group if hasattr(node := group.get(name), "shape")}


def create_group_table(path: Path, group: Node, names: Iterable[str]) -> Table:
    """The table whose columns are the datasets `names` of `group`."""
    group_name = group.name

    def fill(out: Arrays, rows: slice) -> None:
        with open_file(path) as file:
            for name, values in out.items():
                if values.flags.c_contiguous and values.dtype.kind in "fiu":
                    file[group_name][name].read_direct(values, rows)
                else:
                    values[...] = file[group_name][name][rows]

    return merge_columns([Table(len(group[name]), {name: get_row_dtype(group[name])}, fill) for name in names])


def _create_dataset_table(path: Path, dataset: Node, extractors: Mapping[str, Callable]) -> Table:
    """The table of a dataset that holds several columns. `extractors[name]` takes a column from its rows."""
    dataset_name, row_dtype = dataset.name, get_row_dtype(dataset)
    batch_rows = max(min(MAX_BATCH_ROWS, get_batch_rows(row_dtype.itemsize)), (dataset.chunks or [0])[0])
    # h5py widens a float whose description is damaged, and would then write past the end of each record.
    spans = sorted((offset, offset + dtype.itemsize) for dtype, offset, *_ in (dataset.dtype.fields or {}).values())
    if any(end > start for (_, end), (start, _) in pairwise([*spans, (dataset.dtype.itemsize, 0)])):
        raise InputError(f"is damaged: the fields of {dataset_name} overlap")

    def fill(out: Arrays, rows: slice) -> None:
        with open_file(path) as file:
            stored = file[dataset_name]
            for batch in split_rows(rows.stop - rows.start, batch_rows):
                records = stored[offset_rows(batch, rows.start)]
                for name, values in out.items():
                    values[batch] = extractors[name](records)

    dtypes = {name: get_row_dtype(extract(np.empty(0, row_dtype))) for name, extract in extractors.items()}
    return Table(len(dataset), dtypes, fill)


def _get_column_shapes(group: Node) -> dict[str, tuple[int, ...]]:
    """The shapes of the datasets that could be columns."""
    shapes = {name: dataset.shape for name, dataset in get_datasets(group).items() if not dataset.dtype.names}
    return {name: shape for name, shape in shapes.items() if shape and not is_metadata(name, shape)}


def select_node(file: Node, options: ReadOptions) -> Node:
    """The group or dataset that holds the table."""
    tables = {"/": list(_get_column_shapes(file))}

    def add_labels(name: str, node: Node) -> None:
        if _is_group(node) and is_dataframe(node):
            tables[name] = [label for extractors in find_extractors(node).values() for label in extractors]
        elif is_dataframe(node.parent):
            return
        elif _is_group(node):
            tables[name] = list(_get_column_shapes(node))
        elif getattr(node, "ndim", None) == 1:
            tables[name] = list(node.dtype.names or ())

    file.visititems(add_labels)
    return file[select_table({name: labels for name, labels in tables.items() if labels}, options)]


def _get_headers(table_node: Node) -> list[Header]:
    """The attributes of the table, of its parents and of a header group, datasets of one value, and Astropy's YAML."""
    file, headers = table_node.file, []
    for node in (file, *(file[name] for name in ("Header", "header") if name in file), table_node.parent, table_node):
        headers.append(node.attrs)
        if _is_group(node):
            headers.append({name: data for name, data in get_datasets(node).items() if is_metadata(name, data.shape)})
    if (lines := file.get(f"{table_node.name}.__table_column_meta__")) is not None:
        headers.append(parse_astropy_header(line.decode() for line in lines[:]))
    return headers


def open_node(path: Path, node: Node, options: ReadOptions) -> Source:
    headers = _get_headers(node)
    if not _is_group(node):
        table = _create_dataset_table(path, node, {name: itemgetter(name) for name in node.dtype.names})
        return create_source(table, headers, partial(_rewrite, path, [node.name]))
    if is_dataframe(node):
        blocks = [_create_dataset_table(path, node.file[name], block) for name, block in find_extractors(node).items()]
        return create_source(merge_columns(blocks), headers)
    datasets = {name: node[name] for name in select_arrays(_get_column_shapes(node), options.columns)}
    null_values = {name: data.attrs["_FillValue"] for name, data in datasets.items() if "_FillValue" in data.attrs}
    return create_source(
        add_null_masks(create_group_table(path, node, datasets), null_values),
        [*headers, {"units": {name: get_unit(dataset) for name, dataset in datasets.items()}}],
        partial(_rewrite, path, [posixpath.join(node.name, name) for name in datasets]),
    )


def open_source(path: Path, options: ReadOptions) -> Source:
    with open_file(path) as file:
        return open_node(path, select_node(file, options), options)


def _copy_group(old: Node, new: Node, edited_paths: list[str], length: int) -> None:
    """Copy a group, but create the datasets at `edited_paths` empty, with `length` rows."""
    from h5py import HardLink

    new.attrs.update(old.attrs)
    for name in old:
        link, node_path = old.get(name, getlink=True), posixpath.join(old.name, name)
        if node_path in edited_paths:
            dataset = old[name]
            shape, compression = (length, *dataset.shape[1:]), "gzip" if dataset.compression else None
            new.create_dataset(name, shape, dataset.dtype, compression=compression).attrs.update(dataset.attrs)
        elif any(edited.startswith(f"{node_path}/") for edited in edited_paths):
            _copy_group(old[name], new.create_group(name), edited_paths, length)
        elif isinstance(link, HardLink):
            old.copy(name, new)
        else:
            new[name] = link


def _rewrite(path: Path, edited_paths: list[str], target: Path, edit: Edit) -> None:
    with open_file(path) as old, open_file(target, "w") as new:
        _copy_group(old, new, edited_paths, edit.length)
        written_count, row_bytes = 0, max(get_row_dtype(old[name]).itemsize for name in edited_paths)
        for rows in split_rows(len(old[edited_paths[0]]), get_batch_rows(row_bytes)):
            keep, changed = edit.read_changes(rows)
            for name in edited_paths:
                kept = old[name][rows][keep]
                if kept.dtype.names:
                    for field in edit.names:
                        kept[field] = changed[field]
                else:
                    kept = changed.get(posixpath.basename(name), kept)
                new[name][written_count : written_count + len(kept)] = kept
            written_count += len(kept)


def write_table(table: Table, min_read_rows: int, attrs: Header, target: Path, edit: Edit) -> None:
    """Write a new file with a dataset for each column, in groups of columns whose `min_read_rows` fit in memory."""
    column_groups: dict[int, list[str]] = {}
    row_bytes = 0
    with open_file(target, "w") as file:
        file.attrs.update(attrs)
        datasets = {}
        for name, dtype in table.dtypes.items():
            row_bytes += dtype.itemsize
            column_groups.setdefault(row_bytes * min_read_rows // COLUMN_GROUP_BYTES, []).append(name)
            dataset_name = name.replace("/", "_")  # a slash would create a group
            datasets[name] = file.create_dataset(dataset_name, (edit.length, *dtype.shape), dtype.base)
        for names in column_groups.values():
            for rows, columns in edit.iter_batches(table, names):
                for name, values in columns.items():
                    datasets[name][rows] = values
