"""The unfinished work in STORE/work: a directory for each job, named after what it will produce."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from largerecon.engine.store.checksums import DAMAGE_FLAG, JOB_SUFFIX
from largerecon.engine.store.files import remove_if_empty, remove_tree
from largerecon.engine.store.metadata import WORK, get_store_swap

WORK_LAYOUT = 4  # raised when scratch files change their meaning, so that unfinished work of another release restarts
_JOB_NAME = re.compile(rf"(\w+_)?[0-9a-f]{{32}}\.\d+\{JOB_SUFFIX}")


@dataclass(frozen=True)
class JobDirectory:
    """The directory of the work on one output. `version` identifies its values."""

    path: Path
    version: str
    is_resumed: bool

    @property
    def is_damaged(self) -> bool:
        return (self.path / DAMAGE_FLAG).exists()


def find_job(store: Path, prefix: str, version: str) -> JobDirectory:
    directory = store / WORK / f"{prefix}{version}.{WORK_LAYOUT}{JOB_SUFFIX}"
    return JobDirectory(directory, version, directory.exists())


def list_jobs(store: Path, prefix: str = "") -> list[Path]:
    """The directories of unfinished jobs: all of them, or those that add the variable of this attribute `prefix`."""
    return [entry for entry in (store / WORK).glob(f"{prefix}*") if _JOB_NAME.fullmatch(entry.name)]


def delete_jobs(store: Path, job_directories: Iterable[Path] = ()) -> None:
    """Delete these jobs, and what a swap has left. Anything else in the work directory is the user's."""
    swap = get_store_swap(store)
    swap.complete()
    remove_tree(swap.staging)
    for marker in filter(Path.is_file, list_jobs(store)):  # in format 1, the whole work directory was one job's
        for entry in [*set(marker.parent.iterdir()) - set(list_jobs(store)), marker]:
            remove_tree(entry)
    for directory in filter(Path.exists, job_directories):
        remove_tree(directory.replace(swap.staging))  # renamed first, so that a kill leaves no part of it to resume
    remove_if_empty(store / WORK)
