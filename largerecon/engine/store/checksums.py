"""Files that end in the CRC-32C of their contents, as Zarr's crc32c codec writes a chunk."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from crc32c import crc32c  # Zarr's own library holds the GIL on writable buffers

from largerecon.errors import InputError

CHECKSUM_BYTES = 4
JOB_SUFFIX = ".job"  # of the directory that holds one job's unfinished work
DAMAGE_FLAG = "damaged"
Buffer = bytes | memoryview | np.ndarray


def compute_checksum(*buffers: Buffer) -> bytes:
    checksum = 0
    for buffer in buffers:
        checksum = crc32c(buffer.data if isinstance(buffer, np.ndarray) else buffer, checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def report_damage(file: str | Path, problem: str) -> NoReturn:
    """Raise `InputError`. If `file` is unfinished work, flag its job first, so that the next attempt restarts."""
    remedy = "restore it from a backup, or run the command that wrote it again with overwrite=True (--overwrite)"
    job_directory = next((parent for parent in Path(file).parents if parent.suffix == JOB_SUFFIX), None)
    if job_directory:
        # A file, since an error on one MPI rank ends the job before any handler runs.
        with suppress(OSError):
            (job_directory / DAMAGE_FLAG).touch()
        remedy = "run the same command again to recompute it"
    raise InputError(f"{file} {problem}: {remedy}")


def verify_checksum(file: str | Path, contents: Buffer) -> None:
    """`contents` are the bytes of the whole file."""
    if compute_checksum(contents[:-CHECKSUM_BYTES]) != bytes(contents[-CHECKSUM_BYTES:]):
        report_damage(file, "is truncated or damaged, and fails its checksum")


def encode_record(value: Any) -> bytes:
    """A JSON value with its checksum."""
    text = json.dumps(value).encode()
    return text + compute_checksum(text)


def read_record(file: Path) -> Any:
    contents = file.read_bytes()
    verify_checksum(file, contents)
    return json.loads(contents[:-CHECKSUM_BYTES])
