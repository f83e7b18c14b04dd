"""The shifted data and randoms of one job: files that belong together, in a directory that other jobs may share.

The files of a set have the same modification time, whose digits below a millisecond are a constant marker. That
identifies the set, and its writer, later with no index file among the user's outputs.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from largerecon.engine.store import files
from largerecon.engine.store.swap import Move, complete_swaps, hold_directory_lock, open_swap
from largerecon.errors import InputError

_SECOND, _MILLISECOND, _MARKER = 10**9, 10**6, 731_000  # nanoseconds


@dataclass(frozen=True)
class FileSet:
    """resembles_output: whether the contents of an existing file could be those of an earlier output of its name."""

    directory: Path
    data_names: Sequence[str]
    randoms_names: Sequence[str]
    overwrite: bool
    resembles_output: Callable[[Path], bool]

    def prepare_directory(self) -> bool:
        """Clean up after killed jobs, and refuse a set that could not be written, or should not.

        Returns the value of `overwrite` to stage the set with.
        """
        files.check_directory_writable(self.directory)
        recovered_names = {path.name for path in complete_swaps(self.directory)}
        # The rerun of a job that was killed as it renamed these files replaces them.
        overwrite = self.overwrite or recovered_names >= {*self.data_names, *self.randoms_names}
        replace(self, overwrite=overwrite)._check_existing()
        return overwrite

    @property
    def paths(self) -> list[Path]:
        return [self.directory / name for name in (*self.data_names, *self.randoms_names)]

    def check_disk_space(self, scratch_bytes: int) -> None:
        """The new files are taken to be as large as those that they replace."""
        old_bytes = files.count_bytes(self.paths)
        files.check_disk_space(
            self.paths[0], scratch_bytes + old_bytes, files.get_free_disk(self.directory), old_bytes > 0
        )

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """A directory to write the files in, whose parent is scratch space. They are swapped in together afterwards."""
        with open_swap(self.directory) as swap:
            staging = swap.staging / "files"
            staging.mkdir()
            yield staging
            moves: list[Move] = [(path, None) for path in self.paths]
            moves += [(staging / path.name, path) for path in self.paths]
            is_replacing = any(map(Path.exists, self.paths))
            if is_replacing:
                files.sync_tree(staging)  # the slow part of a durable swap, done outside the lock
            with hold_directory_lock(self.directory):
                self._check_existing()  # another job may have written here meanwhile
                # Under the lock, so that concurrent jobs do not share a timestamp.
                timestamp = time.time_ns() // _MILLISECOND * _MILLISECOND + _MARKER
                for path in self.paths:
                    os.utime(staging / path.name, ns=(timestamp, timestamp))
                swap.commit(moves, durable=is_replacing)

    def _check_existing(self) -> None:
        existing = [path for path in self.paths if path.exists()]
        if not existing:
            return
        if directories := [path for path in existing if path.is_dir()]:
            raise InputError(f"{directories[0]} exists, and is a directory: write to another directory")
        if companion := self._find_companion(existing):
            raise InputError(
                f"{existing[0]} exists, and belongs with the shifted {companion}, which --overwrite would leave beside "
                "files of another displacement: write each mock to its own directory, or delete the earlier files first"
            )
        if unrelated := self._find_unrelated(existing):
            raise InputError(
                f"{unrelated} exists, and is not recognisable as an earlier output of this command, so it is never "
                "replaced: write to another directory, or delete it first"
            )
        if not self.overwrite:
            raise InputError(f"{existing[0]} exists: write to another directory, or give overwrite=True (--overwrite)")

    def _find_unrelated(self, existing: list[Path]) -> Path | None:
        """An `existing` file that no earlier call wrote. An output of release 0.1.0, or a copy, has no marker."""
        names = {path.name for path in existing}
        has_data_and_randoms = not (names.isdisjoint(self.data_names) or names.isdisjoint(self.randoms_names))
        unmarked = (path for path in existing if path.stat().st_mtime_ns % _MILLISECOND != _MARKER)
        return next((path for path in unmarked if not (has_data_and_randoms and self.resembles_output(path))), None)

    def _find_companion(self, existing: list[Path]) -> str | None:
        """Names a file that was written with the `existing` ones, and that this set would not replace."""
        others = sorted(path for path in self.directory.glob("[!.]*") if path not in self.paths and path.is_file())
        # Whole seconds tell nothing: some filesystems and archives keep no more.
        timestamps = {path.stat().st_mtime_ns for path in existing if path.stat().st_mtime_ns % _SECOND}
        if companions := [path.name for path in others if path.stat().st_mtime_ns in timestamps]:
            return companions[0]
        has_only_randoms = not any(path.name in self.data_names for path in existing)
        return "data of another mock" if has_only_randoms and others else None
