"""A periodic mesh, and blocks of it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from largerecon.errors import InputError, parse_choice, parse_integer, parse_number

AXES = ("x", "y", "z")
MAX_NMESH = 4096
Shape = tuple[int, ...]


def parse_triple(name: str, value: Any, *, above: float = -math.inf) -> tuple[float, ...]:
    """One value or three, as three finite floats."""
    values = np.asarray(value, dtype=object).ravel()
    if len(values) not in (1, 3):
        raise InputError(f"{name} takes one value or three, not {len(values)}")
    return tuple(parse_number(name, v, above=above) for v in np.broadcast_to(values, 3))


def parse_direction(los: Any) -> tuple[float, ...]:
    """An axis name or a vector, as a unit vector."""
    if isinstance(los, str):
        return tuple(float(axis == parse_choice("los", los, AXES)) for axis in AXES)
    if np.shape(los) != (3,):
        raise InputError(f"los must be x, y, z or a vector of three numbers, not {los!r}")
    vector = parse_triple("los", los)
    length = parse_number("the length of los", math.hypot(*vector), above=0)
    return tuple(v / length for v in vector)


@dataclass(frozen=True)
class Block:
    """The nodes lo ≤ (i, j, k) < hi. Indices outside the mesh stand for their periodic images."""

    lo: Shape
    hi: Shape

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Self:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Shape:
        return tuple(hi - lo for lo, hi in zip(self.lo, self.hi, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.lo, self.hi))

    def __str__(self) -> str:
        return "_".join(f"{lo}-{hi}" for lo, hi in zip(self.lo, self.hi, strict=True))

    def get_slices(self, outer: "Block") -> tuple[slice, ...]:
        """This block's place in an array of a block that contains it."""
        return tuple(slice(lo - start, hi - start) for lo, hi, start in zip(self.lo, self.hi, outer.lo, strict=True))

    def pad(self, padding: Sequence[int]) -> "Block":
        """This block with `padding` more nodes on both sides of each axis."""
        return Block(
            tuple(lo - h for lo, h in zip(self.lo, padding, strict=True)),
            tuple(hi + h for hi, h in zip(self.hi, padding, strict=True)),
        )

    def clip(self, shape: Sequence[int]) -> "Block":
        """The same nodes of a mesh of `shape`, each once: an axis that wraps right round becomes 0..n."""
        spans = [(0, n) if hi - lo >= n else (lo, hi) for lo, hi, n in zip(self.lo, self.hi, shape, strict=True)]
        return Block(*zip(*spans, strict=True))

    def split(self, shape: Sequence[int]) -> list["Block"]:
        """Blocks of `shape` that tile this one, cut short at its far faces."""
        spans = [
            [(start, min(start + step, hi)) for start in range(lo, hi, step)]
            for lo, hi, step in zip(self.lo, self.hi, shape, strict=True)
        ]
        return [Block(*zip(*corner, strict=True)) for corner in itertools.product(*spans)]


@dataclass(frozen=True)
class Grid:
    """A periodic mesh whose node i sits at origin + i × cell, in Mpc/h."""

    shape: Shape
    boxsize: tuple[float, ...]
    origin: tuple[float, ...]

    @classmethod
    def create(cls, nmesh: Any, boxsize: Any, origin: Any = 0.0) -> Self:
        """A checked grid from arguments that each hold one value or three."""
        shape = tuple(parse_integer("nmesh", n, minimum=2) for n in parse_triple("nmesh", nmesh))
        if max(shape) > MAX_NMESH:
            raise InputError(f"nmesh {max(shape)} is past the limit of {MAX_NMESH} a side")
        return cls(shape, parse_triple("boxsize", boxsize, above=0), parse_triple("origin", origin))

    @property
    def cell(self) -> np.ndarray:
        return np.divide(self.boxsize, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def volume(self) -> float:
        return math.prod(self.boxsize)

    @property
    def block(self) -> Block:
        return Block.from_shape(self.shape)

    def get_block_coordinates(self, block: Block) -> list[np.ndarray]:
        return [self.get_coordinates(axis)[span] for axis, span in enumerate(block.slices)]

    def get_coordinates(self, axis: int) -> np.ndarray:
        return self.origin[axis] + np.arange(self.shape[axis]) * self.cell[axis]
