"""The description of the arrays and attributes that one job makes."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from largerecon import __version__
from largerecon.engine.store import datasets
from largerecon.engine.store.meshes import Array
from largerecon.engine.store.metadata import (
    ARRAY_VERSION_KEY,
    FORMAT_VERSION,
    METADATA_FILE,
    VERSION_KEY,
    Group,
    Metadata,
)
from largerecon.engine.store.workspace import Workspace
from largerecon.grid import Grid, Shape


def compute_fingerprint(*parts: Any) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ArraySpec:
    """One array of an output."""

    shape: Shape
    chunks: Shape
    dtype: np.dtype
    dimensions: tuple[str, ...]
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def write_metadata(self, path: Path, version: str, values: np.ndarray | None = None) -> Metadata:
        """Make the chunks in `path` a Zarr array. A coordinate's `values` are written too."""
        files: dict[str, Any] = {}
        array = zarr.create_array(
            files,
            shape=self.shape,
            chunks=self.chunks,
            dtype=str if self.dtype == object else self.dtype,
            fill_value=np.nan if self.dtype.kind == "f" else None,  # so that a missing chunk shows
            compressors=Crc32cCodec(),  # compression would save 8% and read three times slower
            dimension_names=self.dimensions,
            attributes=self.attrs | {ARRAY_VERSION_KEY: version},
            zarr_format=3,
        )
        if values is not None:
            array[:] = values
        for key, contents in files.items():
            (path / key).parent.mkdir(parents=True, exist_ok=True)
            (path / key).write_bytes(contents.to_bytes())
        return json.loads(files[METADATA_FILE].to_bytes())


@dataclass(frozen=True)
class OutputSpec:
    """Arrays that one job makes: a new store of its `kind`, or with `adds`, one more variable of a finished store.

    variables: each mesh's leading shape: () for a scalar field and (3,) for a vector.
    attrs: the parameters.
    digest: a fingerprint of everything that determines the values.
    scratch: the bytes of disk that the job needs besides its arrays.
    columns: arrays that are not on the grid.
    inputs: the paths that the job reads, which it must not replace.
    check_attrs: raises `InputError` unless a finished result with these attributes is acceptable.
    """

    grid: Grid
    chunks: Shape
    variables: dict[str, Shape]
    attrs: dict[str, Any]
    digest: str = ""
    kind: str = "reconstruction"
    adds: bool = False
    scratch: int = 0
    columns: Mapping[str, ArraySpec] = field(default_factory=dict)
    inputs: Sequence[Path] = ()
    check_attrs: Callable[[Mapping[str, Any]], None] = lambda attrs: None

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        meshes = {
            name: ArraySpec(
                (*leading_shape, *self.grid.shape),
                (*(1 for _ in leading_shape), *self.chunks),
                np.dtype(np.float32),
                datasets.get_dimensions(3 + len(leading_shape)),
                datasets.build_variable_attrs(name, self.attrs),
            )
            for name, leading_shape in self.variables.items()
        }
        return {**self.columns, **meshes}

    @property
    def coordinates(self) -> dict[str, Any]:
        used = {dimension for spec in self.arrays.values() for dimension in spec.dimensions}
        return {name: axis for name, axis in datasets.build_coordinates(self.grid).items() if name in used}

    @property
    def names(self) -> list[str]:
        """The names of all arrays that it writes to a store."""
        return [*self.arrays, *(() if self.adds else self.coordinates)]

    @property
    def prefix(self) -> str:
        """The prefix of the store attributes that record its state."""
        return f"{next(iter(self.variables))}_" if self.adds else ""

    def allocate_meshes(self, workspace: Workspace) -> dict[str, Array]:
        return {
            name: workspace.allocate_array(name, spec.shape, spec.chunks, spec.dtype)
            for name, spec in self.arrays.items()
        }

    def compute_version(self, base_digest: str | None) -> str:
        """What identifies its values. Those of an added variable depend on the store's `base_digest`."""
        return compute_fingerprint(self.digest, base_digest if self.adds else self.attrs)

    def build_attrs(self, complete: bool) -> dict[str, Any]:
        """What it contributes to a store's attributes."""
        attrs = self.attrs | {f"{self.prefix}fingerprint": self.digest, f"{self.prefix}complete": complete}
        header = {VERSION_KEY: FORMAT_VERSION, "largerecon_version": __version__, "kind": self.kind}
        return attrs if self.adds else attrs | header

    def is_present(self, group: Group) -> bool:
        """Whether the group has finished arrays of these names, from any inputs."""
        return group.arrays >= self.arrays.keys() and bool(group.attrs.get(f"{self.prefix}complete", True))

    def matches(self, attrs: Mapping[str, Any]) -> bool:
        """Whether a store with `attrs` was made from the same inputs."""
        digest = attrs.get(f"{self.prefix}fingerprint")
        if digest is not None:
            return digest == self.digest
        return self.adds and self.attrs.items() <= attrs.items()  # a copy of a run that was corrected in memory

    def write_metadata(self, directory: Path, version: str, fill_attrs: Mapping[str, Any]) -> dict[str, Metadata]:
        """Describe the filled arrays in `directory`, and write their coordinates there."""
        members = {
            name: replace(spec, attrs=spec.attrs | fill_attrs.get(name, {})).write_metadata(directory / name, version)
            for name, spec in self.arrays.items()
        }
        for name, (_, values, *attrs) in ({} if self.adds else self.coordinates).items():
            spec = ArraySpec(values.shape, values.shape, values.dtype, (name,), *attrs)
            members[name] = spec.write_metadata(directory / name, version, values)
        return members
