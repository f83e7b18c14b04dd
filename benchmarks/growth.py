"""Time simulation, the HOD, training steps, each reader and `shift` at a usual size and at ten times it.

Each line gives the time for each unit of work at the larger size over that at the smaller, which should be about 1.
"""

import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from common import BOX, PARAMETERS, report_figure, time_best

import largerecon as lr
from largerecon.networks.parameters import RunParameters
from largerecon.training.optimizer import Sample, Trainer

sys.path.append(str(Path(__file__).parents[1] / "tests" / "formats"))
import format_files as files

MAX_RATIO = 1.5  # sorting, transforms and the end of the cache each cost a little


def report_scaling(name, sizes, prepare):
    """`prepare(size)` returns the function to time and its units of work."""
    seconds, units = np.transpose([(time_best(job, 1)[0], work) for job, work in map(prepare, sizes)])
    ratio = seconds[1] / units[1] / (seconds[0] / units[0])
    report_figure(name, f"{seconds[0]:.3f} s and {seconds[1]:.3f} s: {ratio:.2f}", MAX_RATIO, ratio <= MAX_RATIO)


def prepare_simulation(n):
    return lambda: lr.simulate(boxsize=n * 250 / 160, nparticles=n, seed=1), n**3


def prepare_hod(copies):
    halos = lr.read_catalog(BOX).take(np.tile(np.arange(7812), copies))
    halos = replace(halos, boxsize=250 * np.array([copies, 1, 1]) ** 0.5)
    return lambda: lr.populate(halos, lr.HOD(log_m_min=13.5), seed=1), len(halos)


def prepare_training(size):
    trainer, rng = Trainer("general", None, 10, 0, "cpu"), np.random.default_rng(0)
    run = RunParameters.from_attrs(lr.reconstruct(lr.read_catalog(BOX), bias=1.8).attrs)
    sample = Sample(rng.random((2, *[size] * 3), "f4"), rng.random([size] * 3, "f4"), run, "periodic")
    return lambda: trainer.run_step(sample), size**3


def prepare_reading(parent_directory, write, row_count):
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    path = write(directory, files.create_halos(row_count) | {"id": np.arange(row_count) + 1})
    return lambda: lr.read_catalog(path, boxsize=files.BOX, stream=False), row_count


def prepare_shift(directory, row_count):
    side = (row_count / 5e-4) ** (1 / 3)
    position = np.random.default_rng(0).random((row_count, 3)) * side
    path = files.write_table(directory / f"shift{row_count}", "t.fits", {"position": position})
    options = PARAMETERS | {"overwrite": True, "randoms": 5}
    return lambda: lr.write_shifted(lr.read_catalog(path, boxsize=side), path.parent / "out", **options), row_count


if __name__ == "__main__":
    os.environ["LARGERECON_PROGRESS"] = "0"
    report_scaling("simulation of 80³ and 168³ particles", (80, 168), prepare_simulation)
    report_scaling("HOD on 1.2e5 and 1.2e6 halos", (16, 160), prepare_hod)
    report_scaling("training step on 64³ and 136³", (64, 136), prepare_training)
    writers = {
        "Quijote": files.write_quijote,
        "Gadget binary": lambda directory, data: files.write_gadget_binary(directory / "snap", data),
        "Gadget HDF5": lambda directory, data: files.write_gadget_hdf5(directory / "snap", data),
        "BigFile": lambda directory, data: files.write_fastpm(directory / "fof", data),
        "Rockstar": lambda directory, data: files.write_rockstar(directory / "out_0.list", data),
    }
    for name in ("t.fits", "group.h5", "vectors.parquet", "t.csv", "t.npy", "t.npz", "packed.npz"):
        writers[name] = lambda directory, data, name=name: files.write_table(directory, name, data)
    with tempfile.TemporaryDirectory() as directory:
        for name, write in writers.items():
            report_scaling(
                f"reading 5e4 and 5e5 rows of {name}", (50_000, 500_000), partial(prepare_reading, directory, write)
            )
        report_scaling("shift of 1e5 and 1e6 tracers", (100_000, 1_000_000), partial(prepare_shift, Path(directory)))
