"""nbodykit's HDF5 subsamples: positions are fractions of the box, and the unit of velocities is not recorded."""

import json
from dataclasses import replace
from pathlib import Path

from largerecon.formats import hdf5
from largerecon.tables.source import ReadOptions, Source


def recognize(path: Path, prefix: bytes) -> bool:
    return "Ntot" in hdf5.read_attrs(path, prefix, "Subsample")


def open_source(path: Path, options: ReadOptions) -> Source:
    with hdf5.open_file(path) as file:
        node = hdf5.select_node(file, options)
        source = hdf5.open_node(path, node, options)
        if node.name != "/Subsample":
            return source
        scale_factor = json.loads(node.attrs.get("bigfile_attrs", "{}")).get("Time")
    metadata = {**source.metadata, "space": "real"} | ({"redshift": 1 / scale_factor[0] - 1} if scale_factor else {})
    return replace(source, metadata=metadata, roles={} if options.velocity_unit else {"velocity": None}, unit="box")
