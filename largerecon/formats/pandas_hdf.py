"""The numeric columns of a DataFrame in HDF5, in pandas's formats "fixed" and "table"."""

import pickletools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

# For each dataset, the function that takes each of its columns from an array of its rows.
Extractors = dict[str, dict[str, Callable[[np.ndarray], np.ndarray]]]


def is_dataframe(node: Any) -> bool:
    return node.attrs.get("pandas_type") in (b"frame", b"frame_table", "frame", "frame_table")


def _parse_labels(pickled: bytes) -> list[str]:
    """The labels in a pickled list. Its opcodes are parsed, and never run."""
    return [str(value) for opcode, value, _ in pickletools.genops(pickled) if opcode.name in ("UNICODE", "INT")]


def _extract_column(field: str | None, index: int, rows: np.ndarray) -> np.ndarray:
    block = rows if field is None else rows[field]
    return block if block.ndim == 1 else block[:, index]


def find_extractors(group: Any) -> Extractors:
    extractors: Extractors = {}
    if "table" in group:
        dataset = group["table"]
        blocks = [
            (dataset, field, _parse_labels(dataset.attrs[f"{field}_kind"]))
            for field in dataset.dtype.names[1:]  # the first is the index
            if dataset.dtype[field].base.kind in "fiub"
        ]
    else:
        blocks = [
            (dataset, None, np.char.decode(group[name.replace("values", "items")][:].astype("S")).tolist())
            for name, dataset in group.items()
            if name.endswith("_values") and dataset.ndim == 2 and dataset.dtype.kind in "fiub"
        ]
    for dataset, field, labels in blocks:
        for index, label in enumerate(labels):
            extractors.setdefault(dataset.name, {})[label] = partial(_extract_column, field, index)
    return extractors
