"""A store's metadata: its layout, its root group, and the versions of its arrays."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import zarr

from largerecon.engine.store.checksums import report_damage
from largerecon.engine.store.files import LockTimeoutError, hold_lock, remove_if_empty, remove_tree
from largerecon.engine.store.swap import Swap
from largerecon.errors import InputError

FORMAT_VERSION = 2
VERSION_KEY = "largerecon_format"
ARRAY_VERSION_KEY = "largerecon_fingerprint"
METADATA_FILE = "zarr.json"
WORK = "work"
Metadata = dict[str, Any]  # the contents of one zarr.json


def has_checksums(array: Metadata) -> bool:
    return list(array.get("codecs", ()))[-1:] == [{"name": "crc32c"}]


def _reject_pickle(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("id") == "pickle":
        raise ValueError("opening this array would run code from it")
    return entry


def _read_metadata(node: Path) -> Metadata:
    return json.loads((node / METADATA_FILE).read_bytes(), object_hook=_reject_pickle)


def is_metadata_lost(path: Path) -> bool:
    """Whether the group's metadata file is empty or zeroed, as after a power loss."""
    file = path / METADATA_FILE
    return file.is_file() and b"\0" in (file.read_bytes() or b"\0")


@dataclass(frozen=True)
class Group:
    """A Zarr format 3 group: its attributes, and the metadata of its members by name."""

    attrs: dict[str, Any]
    members: dict[str, Metadata]
    consolidated: bool = True

    @classmethod
    def read(cls, path: Path) -> Self:
        """Any program's group, in a store format that this release reads."""
        if not path.exists():
            raise InputError(f"{path} does not exist")
        try:
            metadata = _read_metadata(path)
            consolidated = metadata.get("consolidated_metadata")
            if consolidated:
                members = consolidated["metadata"]
            else:
                members = {file.parent.name: _read_metadata(file.parent) for file in path.glob(f"*/{METADATA_FILE}")}
            attrs, members = dict(metadata["attributes"]), {name: dict(node) for name, node in members.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            if is_metadata_lost(path):
                report_damage(path / METADATA_FILE, "is damaged")
            raise InputError(f"{path} is not a largerecon store") from None
        version = attrs.get(VERSION_KEY, FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade")
        return cls(attrs, members, bool(consolidated))

    def write(self, file: Path) -> None:
        """Zarr's own consolidation would list a user's nested stores, and takes a tenth of a 128³ job's time."""
        metadata: Metadata = {"attributes": self.attrs, "zarr_format": 3, "node_type": "group"}
        if self.consolidated:
            metadata["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": self.members}
        file.write_text(json.dumps(metadata))

    @property
    def arrays(self) -> set[str]:
        """The names of the members that are arrays, without those of nested groups."""
        return {name for name, node in self.members.items() if node.get("node_type") == "array" and "/" not in name}

    @property
    def is_store(self) -> bool:
        return VERSION_KEY in self.attrs

    @property
    def is_complete(self) -> bool:
        """A copy of a run in memory has no attribute that says so."""
        return bool(self.attrs.get("complete", not self.is_store))

    def check_complete(self, path: Path) -> None:
        if not self.is_complete:
            raise InputError(f"{path} is unfinished: run the command that began it again")


def get_store_swap(path: Path) -> Swap:
    return Swap(path, path / WORK / "largerecon.swap")


def complete_store_swap(path: Path) -> None:
    """Complete any swap that a killed job began in the store."""
    swap = get_store_swap(path)
    if swap.journal.exists():
        try:
            with hold_lock(path):
                swap.complete()
                remove_tree(swap.staging)
                remove_if_empty(path / WORK)
        except LockTimeoutError:  # a live job completes its own swap, and may keep the lock for its next step
            if swap.journal.exists():
                raise


def read_group(path: Path) -> Group:
    complete_store_swap(path)
    return Group.read(path)


def read_attrs(path: Path) -> dict[str, Any]:
    """The attributes of a store that this release can read."""
    group = read_group(path)
    if not group.is_store:
        raise InputError(f"{path} is not a largerecon store")
    return group.attrs


@dataclass(frozen=True)
class ArrayVersion:
    """The array that was at `path` when it was opened. Format 1 and other programs record no `fingerprint`."""

    path: Path
    fingerprint: str | None

    @classmethod
    def from_zarr(cls, array: zarr.Array) -> Self:
        path = (array.store.root / array.path).absolute()  # type: ignore[attr-defined]
        return cls(path, array.metadata.attributes.get(ARRAY_VERSION_KEY))  # type: ignore[arg-type]

    def check_current(self) -> None:
        """A swap removes an array's metadata before its chunks, so chunks read before this check passes are valid."""
        try:
            is_current = _read_metadata(self.path).get("attributes", {}).get(ARRAY_VERSION_KEY) == self.fingerprint
        except (FileNotFoundError, NotADirectoryError):
            is_current = False
        except (ValueError, AttributeError):
            report_damage(self.path / METADATA_FILE, "is damaged")
        if not is_current:
            raise InputError(f"{self.path} has been replaced since it was opened, or deleted: open its store again")
