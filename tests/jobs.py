"""The job that the engine and resume tests run, and ways to run and check it."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import largerecon as lr

SHAPE = (50, 43, 38)  # divides by neither the chunks nor three ranks
CHUNKS = (16, 24, 20)
PARAMETERS = {"nmesh": SHAPE, "bias": 1.8, "f": 0.7629}
OPTIONS = ["--nmesh", "50,43,38", "--chunks", "16,24,20", "--bias", "1.8", "--f", "0.7629"]
MODEL = ["--model", "halos", "--allow-mismatch"]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py_fft")), reason="MPI and the mpi extra are absent")


def save_catalog(halos, path):
    box = np.multiply(SHAPE, 250 / 64)
    catalog = replace(halos.take((halos.position < box).all(1)), boxsize=box).to_redshift_space()
    np.savez(path, position=catalog.position, boxsize=box, redshift=0.5)
    return path


def launch_command(*arguments, ranks=None, program=("-m", "largerecon"), **options):
    launcher = [] if ranks is None else [MPIEXEC, "-n", ranks]
    arguments = [str(word) for word in (*launcher, sys.executable, *program, *arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=240, check=False, **options)


def assert_same_fields(store, expected, names=None):
    run = lr.open_run(store)
    assert sorted(path.name for path in Path(store).iterdir()) == sorted([*run.variables, "zarr.json"])
    for name in names or expected:
        np.testing.assert_allclose(run[name], expected[name], atol=2e-4, err_msg=name)


def inject_failure(monkeypatch, owner, name, count):
    """Make the `count`th call fail as a full disk does."""
    original, calls = getattr(owner, name), iter(range(10**6))

    def call_or_fail(*args, **options):
        if next(calls) == count:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args, **options)

    monkeypatch.setattr(owner, name, call_or_fail)


@contextmanager
def interrupt_at(owner, name, count=0):
    """The block must fail at the `count`th call of this function."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        inject_failure(patch, owner, name, count)
        yield


@contextmanager
def record_kill_states(directory, copies_directory):
    """Yields a list that gains a copy of `directory` as a kill would leave it at each rename of a result's file."""
    copies, rename, lock = [], os.replace, threading.Lock()

    def copy_and_rename(source, target):
        with lock:  # Zarr renames from several threads
            if Path(target).suffix not in (".record", ".npy"):
                copies.append(shutil.copytree(directory, copies_directory / str(len(copies)) / directory.name))
            rename(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", copy_and_rename)
        yield copies


def read_tree(directory):
    """The contents of every file, and None for each directory, by relative path."""
    return {path.relative_to(directory): path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def zero_bytes(file, start=0):
    contents = file.read_bytes()
    file.write_bytes(contents[:start] + bytes(len(contents) - start))


def limit_free_disk(monkeypatch, free_bytes):
    usage = shutil.disk_usage(".")._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
