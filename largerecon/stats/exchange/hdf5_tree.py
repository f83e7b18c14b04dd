"""The HDF5 layout of lsstypes: nested groups, each with the `name` of its type."""

from typing import Any

import h5py
import numpy as np

Node = dict[str, Any]  # of arrays and further nodes; the key "attrs" holds the group's attributes


def write_node(group: h5py.Group, node: Node) -> None:
    for key, item in node.items():
        if key == "attrs":
            group.attrs.update(item)
        elif isinstance(item, dict):
            write_node(group.create_group(key, track_order=True), item)
        else:
            values = np.asarray(item)
            group[key] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values


def read_node(group: h5py.Group) -> Node:
    node: Node = {"attrs": dict(group.attrs)}
    for key, item in group.items():
        if isinstance(item, h5py.Group):
            node[key] = read_node(item)
        else:
            node[key] = (item.asstr() if h5py.check_string_dtype(item.dtype) else item)[()]
    return node


def list_branches(tree: Node) -> dict[str, Node]:
    """By label, in the order of the tree's vector."""
    return {label: tree[label] for label in tree["labels_values"]}
