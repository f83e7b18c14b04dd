"""Replacing several files as one transaction.

The renames are listed in a journal before the first is made, so any process can complete them after a kill. Old files
leave before new ones arrive, so a directory never shows a mix of the two.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from largerecon.engine.store.checksums import encode_record, read_record
from largerecon.engine.store.files import LOCK, LockTimeoutError, hold_lock, remove_if_empty, remove_tree, sync_tree
from largerecon.errors import InputError

Move = tuple[Path, Path | None]  # a source and its destination; None deletes the source
HIDDEN_PREFIX = ".largerecon-"
STAGING_PREFIX, DIRECTORY_LOCK = f"{HIDDEN_PREFIX}staging-", f"{HIDDEN_PREFIX}lock"
DIRECTORY_LOCK_TIMEOUT = 30.0  # seconds; a holder only renames, flushes and deletes files


def list_array_entries(array: Path) -> tuple[Path, Path]:
    """A Zarr array's metadata and chunks, in the order of deletion. Other files in its directory are the user's."""
    return array / "zarr.json", array / "c"


def list_deletions(group: Path, names: Iterable[str]) -> list[Move]:
    """The moves that delete these arrays of a group."""
    return [(entry, None) for name in names for entry in list_array_entries(group / name)]


def list_moves(source: Path, target: Path, names: Iterable[str]) -> list[Move]:
    """The moves of these arrays between groups. Chunks go first, so that an array that has metadata is whole."""
    entries = [entry for name in names for entry in reversed(list_array_entries(Path(name)))]
    return [(source / entry, target / entry) for entry in entries]


def check_array_names_free(group: Path, names: Iterable[str]) -> None:
    for array in (group / name for name in sorted(names)):
        if array.is_file() or any(map(os.path.lexists, list_array_entries(array))):
            raise InputError(f"{array} is not part of the old result, and the new result needs its name: move it")


@dataclass(frozen=True)
class Swap:
    """A transaction on the files in `directory`. `staging` lies in it, and holds the journal and deleted files."""

    directory: Path
    staging: Path

    @property
    def journal(self) -> Path:
        return self.staging / "journal"

    def commit(self, moves: Sequence[Move], durable: bool) -> None:
        """Make the renames in order. With `durable`, new files reach the disk before any old one is deleted."""
        self._check_inside(moves)
        entries = [
            [str(source.relative_to(self.directory)), target and str(target.relative_to(self.directory))]
            for source, target in moves
            if os.path.lexists(source)
        ]
        temporary_path = self.journal.with_suffix(".partial")
        temporary_path.write_bytes(encode_record(entries))
        if durable:
            for path in (temporary_path, *(source for source, target in moves if target and source.exists())):
                sync_tree(path)
        temporary_path.replace(self.journal)
        try:
            self.complete()
        except BaseException:  # such as KeyboardInterrupt, which need not leave the result unreadable
            self.complete()
            raise

    def complete(self) -> list[Path]:
        """Make the journal's remaining renames, if there is a journal. Returns the paths that it installs."""
        moves = self._read_journal()
        for index, (source, target) in enumerate(moves):
            deleted_path = self.staging / f"deleted-{index}"
            # Once an old file has been moved away, its name belongs to the new one.
            if os.path.lexists(source) and not os.path.lexists(deleted_path):
                destination = target or deleted_path
                destination.parent.mkdir(exist_ok=True)
                source.replace(destination)
        for parent in {source.parent for source, target in moves if target is None} - {self.directory}:
            remove_if_empty(parent)
        self.journal.unlink(missing_ok=True)
        return [target for _, target in moves if target]

    def _read_journal(self) -> list[Move]:
        try:
            entries = read_record(self.journal)
        except (FileNotFoundError, InputError):  # a journal that replaces anything is flushed before it is used
            return []
        moves = [(self.directory / source, target and self.directory / target) for source, target in entries]
        self._check_inside(moves)
        return moves

    def _check_inside(self, moves: Sequence[Move]) -> None:
        """Reading a store can complete its journal, which must therefore not reach any other file."""
        directory = self.directory.resolve()
        for parent in {path.parent for move in moves for path in move if path}:
            if not parent.resolve().is_relative_to(directory):
                raise InputError(f"{parent} leads out of {self.directory}, so it is not modified: choose another path")


@contextmanager
def hold_directory_lock(directory: Path) -> Iterator[list[Path]]:
    """The lock under which jobs that share an output directory begin and commit their swaps.

    What killed jobs staged there is first completed or deleted. Yields the paths that this installs.
    """
    with hold_lock(directory, DIRECTORY_LOCK, DIRECTORY_LOCK_TIMEOUT):
        installed = []
        for staging in directory.glob(f"{STAGING_PREFIX}*"):
            if os.access(staging, os.W_OK):  # another user's is left to that user
                with suppress(LockTimeoutError):  # its job is alive
                    with hold_lock(staging, timeout=0):
                        installed += Swap(directory, staging).complete()
                    remove_tree(staging)
        yield installed


def complete_swaps(directory: Path) -> list[Path]:
    """Recover from killed jobs, without touching a directory that has had none. Returns the paths installed."""
    if not any(directory.glob(f"{HIDDEN_PREFIX}*")):
        return []
    with hold_directory_lock(directory) as installed:
        return installed


@contextmanager
def open_swap(directory: Path) -> Iterator[Swap]:
    """A swap with a hidden staging directory of its own, for a `directory` that other jobs may be writing to."""
    swap = Swap(directory, directory / f"{STAGING_PREFIX}{uuid4().hex}")
    with ExitStack() as stack:
        with hold_directory_lock(directory):
            stack.enter_context(hold_lock(swap.staging))
        try:
            yield swap
        finally:
            if not swap.journal.exists():  # before taking a lock, which a full disk may not have room for
                for entry in set(swap.staging.iterdir()) - {swap.staging / LOCK}:
                    remove_tree(entry)
            with hold_directory_lock(directory):
                stack.close()
                remove_if_empty(swap.staging)
