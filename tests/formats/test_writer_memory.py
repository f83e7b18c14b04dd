import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.table import Table

import largerecon as lr
from largerecon.catalog.writers import WRITER_BYTES, estimate_writer_bytes

# Prints the growth of the peak RSS while each table is read and written.
SCRIPT = """
import ctypes, re, sys
from pathlib import Path
import largerecon as lr
from largerecon.catalog.writers import ShiftedPositions

def get_memory_bytes(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

for path in map(Path, sys.argv[1:]):
    ctypes.CDLL(None).malloc_trim(0)  # so that freed memory cannot hide the next peak
    Path("/proc/self/clear_refs").write_text("5")
    baseline = get_memory_bytes("VmRSS")
    catalog = lr.read_catalog(path, boxsize=1, stream=False)
    shifted = ShiftedPositions.save(path.with_name("scratch"), catalog.files, None, [catalog.position / 2], None)
    shifted.write(0, catalog.files[0], path.with_name("out"), {})
    print(get_memory_bytes("VmHWM") - baseline)
"""


def write_hdf5(path, records):
    with h5py.File(path, "w") as file:
        file["table"] = records


def write_dataframe(path, records):
    with h5py.File(path, "w") as file:
        file["df/block0_items"] = np.array(records.dtype.names, "S")
        file["df/block0_values"] = records.view(float).reshape(len(records), -1)
        file["df"].attrs["pandas_type"] = "frame"


WRITERS = {
    "a.parquet": lambda path, records: pq.write_table(pa.table({n: records[n] for n in records.dtype.names}), path),
    "a.npy": np.save,
    "a.fits": lambda path, records: Table(records).write(path),
    "a.h5": write_hdf5,
    "pandas.h5": write_dataframe,  # which is written as a simulation's format is
}


@pytest.mark.skipif(sys.platform != "linux", reason="the peak RSS is reset through /proc")
def test_a_wide_table_is_copied_in_bounded_memory(tmp_path):
    dtype = [(column, float) for column in ("x", "y", "z", *(f"c{index}" for index in range(197)))]
    records = np.random.default_rng(0).random((50_000, 200)).view(dtype)[:, 0]
    assert records.nbytes > 1.3 * WRITER_BYTES
    for name, write in WRITERS.items():
        write(tmp_path / f"small_{name}", records[:10])  # loads the format's library before the measurement
        write(tmp_path / name, records)
    paths = [tmp_path / f"{prefix}{name}" for name in WRITERS for prefix in ("small_", "")]
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *paths])
    for path, peak_bytes in zip(paths[1::2], map(int, output.split()[1::2]), strict=True):
        assert peak_bytes < estimate_writer_bytes(lr.read_catalog(path, stream=True)) < 1.2 * WRITER_BYTES, path.name


def test_parquet_columns_of_any_type_are_preserved_in_small_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("largerecon.tables.table.BATCH_BYTES", 2000)
    rng = np.random.default_rng(0)
    others = {
        "category": pa.array([f"type {index // 40}" for index in range(300)]).dictionary_encode(),
        "list": pa.array([list(range(index % 4)) if index % 7 else None for index in range(300)]),
        "struct": pa.array([{"a": index, "b": str(index)} for index in range(300)]),
        "mass": rng.permutation(300) + 1.0,
    }
    table = pa.table({axis: rng.random(300) * 100 for axis in "xyz"} | others)
    (directory := tmp_path / "parts").mkdir()
    for index, (start, length) in enumerate([(0, 130), (130, 0), (130, 170)]):
        pq.write_table(table.slice(start, length), directory / f"part.{index}.parquet", row_group_size=70)
    catalog = lr.read_catalog(directory, boxsize=100).select(2e-4)
    path = lr.write_shifted(catalog, tmp_path / "out", nmesh=8, bias=2, randoms=1)[0]
    assert pq.read_metadata(path).num_row_groups > 5 and pq.read_schema(path) == pq.read_schema(
        directory / "part.0.parquet"
    )
    assert (
        pq.read_table(path, columns=list(others)).to_pylist()
        == table.select(list(others)).filter(others["mass"] > 100).to_pylist()
    )
