"""File operations that every output shares: locks, atomic replacement, and the checks before writing."""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import filelock

from largerecon.errors import InputError, format_bytes

LOCK = "lock"
LOCK_TIMEOUT = 3.0  # seconds: the processes of a killed job can outlive its launcher by a moment


class LockTimeoutError(InputError):
    """Another process or thread holds the lock."""


@contextmanager
def hold_lock(directory: Path, name: str = LOCK, timeout: float | None = None) -> Iterator[None]:
    """Exclude other jobs from `directory`. Where there is flock, a process's death releases the lock."""
    lock_file = directory / name
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock_file, timeout=LOCK_TIMEOUT if timeout is None else timeout))
        except filelock.Timeout:
            raise LockTimeoutError(
                f"{directory} is in use by another run: wait for it to end. If that run has died on a filesystem "
                f"without flock, delete {lock_file} and run the same command again"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot write to {directory} ({error.strerror}): choose a writable directory that has file locks"
            ) from error
        stack.callback(lock_file.unlink, missing_ok=True)
        yield


def sync_tree(path: Path) -> None:
    """Flush a file, or a directory with all its contents, to the disk."""
    for entry in (path, *path.rglob("*")):
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replace_file(target: Path) -> Iterator[Path]:
    """A temporary path to write, which then becomes `target` in one step. After an error, `target` is unchanged."""
    for abandoned in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        abandoned.unlink(missing_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid4().hex}.partial")
    try:
        yield temporary_path
        if target.exists():  # otherwise a power loss could destroy both versions
            sync_tree(temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def count_bytes(paths: Iterable[Path]) -> int:
    """The total size of these files and directory trees."""
    return sum(entry.stat().st_size for path in paths for entry in (path, *path.rglob("*")) if entry.is_file())


def find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def get_free_disk(path: Path) -> int:
    return shutil.disk_usage(find_existing_ancestor(path)).free


def check_disk_space(path: Path, required_bytes: int, available_bytes: int, replacing: bool = False) -> None:
    if required_bytes > available_bytes:
        reason, remedy = "", "use a smaller mesh"
        if replacing:
            reason = ". The old result is kept until the new one is whole, and the disk cannot hold both"
            remedy = "delete the old result first"
        raise InputError(
            f"this job needs {format_bytes(required_bytes)} of disk and {path.parent} has "
            f"{format_bytes(available_bytes)} free{reason}: write to a larger disk, or {remedy}"
        )


def check_directory_writable(directory: Path) -> None:
    """`directory` need not exist yet."""
    ancestor = find_existing_ancestor(directory)
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise InputError(f"cannot write to {directory}: {ancestor} is not a writable directory")


def check_not_input(target: Path, inputs: Iterable[Path]) -> None:
    for path in inputs:
        if target.exists() and path.exists() and target.samefile(path):
            raise InputError(f"{target} is the input {path}, which is never replaced: choose another output path")
