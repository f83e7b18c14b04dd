"""Time `read_catalog` against the plain read of the same columns by each format's seconds library.

    python benchmarks/readers.py [--rows 10000000] [--repeats 5] [--directory DIR]

Both sides end with position, velocity and mass in memory, from a warm page cache. Ours also converts units, and
with stream=False checks every value. The figure is the best of the repeats, which alternate.
"""

import argparse
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from astropy.io import fits

import largerecon as lr

NAMES = ("x", "y", "z", "vx", "vy", "vz", "mass")
SHARD_COUNT = 8
Columns = dict[str, np.ndarray]
Case = tuple[Path, Callable[[], object]]


def write_fits_case(directory: Path, columns: Columns) -> Case:
    fits.BinTableHDU(np.rec.fromarrays(list(columns.values()), names=NAMES)).writeto(path := directory / "a.fits")

    def read_plain() -> object:
        with fits.open(path) as file:  # the data are only mapped until they are copied
            return [file[1].data[name].astype("f4") for name in NAMES]

    return path, read_plain


def write_hdf5_case(directory: Path, columns: Columns) -> Case:
    with h5py.File(path := directory / "a.h5", "w") as file:
        file.update(columns)

    def read_plain() -> object:
        with h5py.File(path) as file:
            return [file[name][:] for name in NAMES]

    return path, read_plain


def write_parquet_case(directory: Path, columns: Columns) -> Case:
    pq.write_table(pa.table(columns), path := directory / "a.parquet")
    return path, lambda: [column.to_numpy() for column in pq.read_table(path, columns=list(NAMES)).columns]


def write_quijote_case(directory: Path, columns: Columns) -> Case:
    (path := directory / "groups_003").mkdir()
    total = len(columns["x"])
    for index, rows in enumerate(np.array_split(np.arange(total), SHARD_COUNT)):
        position, velocity = (np.column_stack([columns[name][rows] for name in NAMES[i : i + 3]]) for i in (0, 3))
        with (path / f"group_tab_003.{index}").open("wb") as file:
            file.write(struct.pack("<iiiQI", len(rows), total, 0, 0, SHARD_COUNT) + bytes(8 * len(rows)))
            for values in columns["mass"][rows] / 1e10, position * 1e3, velocity:
                values.tofile(file)
            file.truncate(24 + 84 * len(rows))

    def read_plain() -> object:
        parts = []
        for index in range(SHARD_COUNT):
            with (path / f"group_tab_003.{index}").open("rb") as file:
                count = np.fromfile(file, "<i4", 1)[0]
                file.seek(24 + 8 * count)
                parts.append([np.fromfile(file, dtype, count) for dtype in ("<f4", "<3f4", "<3f4")])
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    return path, read_plain


def measure_reads(path: Path, plain: Callable[[], object], repeats: int) -> np.ndarray:
    """Wall and CPU seconds, for the plain read, for ours, and for ours with stream=False."""

    def read_catalog(stream: bool | None = None) -> object:
        return [np.asarray(column) for column in lr.read_catalog(path, boxsize=1000, stream=stream).columns.values()]

    times = np.empty((repeats + 1, 3, 2))
    for repeat in times:
        for slot, read in zip(repeat, (plain, read_catalog, lambda: read_catalog(False)), strict=True):
            start = time.perf_counter(), time.process_time()
            read()
            slot[:] = np.subtract((time.perf_counter(), time.process_time()), start)
    return times[1:].min(0)  # the first includes the imports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", help="where the files are written (default: a temporary directory)")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    scales = (1e3,) * 6 + (1e14,)
    columns = {name: rng.random(args.rows, np.float32) * scale for name, scale in zip(NAMES, scales, strict=True)}
    print(f"{args.rows:,} rows. Ratios of wall time, then of CPU time in brackets.")
    print(f"{'format':<10}{'plain read':>12}{'default':>16}{'stream=False':>16}")
    cases = {
        "FITS": write_fits_case,
        "HDF5": write_hdf5_case,
        "Parquet": write_parquet_case,
        "Quijote": write_quijote_case,
    }
    for name, write_case in cases.items():
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            plain, *ours = measure_reads(*write_case(Path(directory), columns), args.repeats)
        ratios = "".join(f"{'{:.2f} ({:.2f})'.format(*(seconds / plain)):>16}" for seconds in ours)
        print(f"{name:<10}{plain[0]:>10.3f} s{ratios}", flush=True)


if __name__ == "__main__":
    main()
