"""An example format: b"TOY1", the box size, then records of position in kpc/h and velocity in units of 2 km/s."""

import numpy as np

from largerecon.formats.binary import FileArray, create_opener
from largerecon.tables.source import Source

HEADER = np.dtype([("signature", "S4"), ("boxsize", "f8")])
RECORD = np.dtype([("r", "f8", 3), ("u", "f8", 3)])


def recognize(path, prefix):
    return prefix.startswith(b"TOY1")


def open_source(path, options):
    row_count = (path.stat().st_size - HEADER.itemsize) // RECORD.itemsize
    return Source(
        FileArray(create_opener(path), HEADER.itemsize, RECORD, (row_count,)).as_table(),
        metadata={"boxsize": np.fromfile(path, HEADER, 1)[0]["boxsize"], "space": "real"},
        roles={"position": "r", "velocity": "u"},
        unit=1e-3,
        scales={"velocity": 2.0},
    )
