"""The parameters of a reconstruction that its correction depends on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from largerecon.engine.store.datasets import to_builtin_attrs
from largerecon.errors import InputError
from largerecon.grid import Grid, Shape
from largerecon.line_of_sight import parse_line_of_sight


@dataclass(frozen=True)
class RunParameters:
    """With the names and the values of the run's attributes."""

    grid: Grid
    geometry: str  # "box" or "survey"
    space: str
    redshift: float | None
    density: float  # (h/Mpc)³; in a survey, the median at the tracers
    weighting: str
    excess_shot_noise: float  # that of a box's weights, over that of equal weights
    bias: float
    f: float
    direction: tuple[float, ...]  # of the line of sight; zeros where it is local
    smoothing_radius: float  # Mpc/h
    niterations: int | str
    convention: str
    randoms: str | float  # "lattice", or the number for each tracer

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> Self:
        attrs = to_builtin_attrs(dict(attrs))
        if "density" not in attrs:
            raise InputError(
                "this survey was reconstructed by an earlier release, without the footprint and mean_density that the "
                "correction needs: reconstruct it again"
            )
        return cls(
            grid=Grid.create(attrs["nmesh"], attrs["boxsize"], attrs["origin"]),
            geometry=attrs["geometry"],
            space=attrs["space"],
            redshift=attrs.get("redshift"),
            density=attrs["density"],
            weighting=attrs["weighting"],
            excess_shot_noise=attrs["shot_noise"] * attrs["density"] if "shot_noise" in attrs else 1.0,
            bias=attrs["bias"],
            f=attrs["f"],
            direction=parse_line_of_sight(attrs["los"] if attrs["f"] else "z").direction,  # real space is isotropic
            smoothing_radius=attrs["smoothing_radius"],
            niterations=attrs["niterations"],
            convention=attrs["convention"],
            randoms=attrs.get("randoms_per_tracer", attrs["randoms"]),
        )

    @property
    def is_survey(self) -> bool:
        return self.geometry == "survey"

    @property
    def is_axis_aligned_box(self) -> bool:
        return not self.is_survey and np.count_nonzero(self.direction) == 1

    @property
    def axis_order(self) -> Shape:
        """The order in which a network takes the axes. In a box, the last is the nearest to the line of sight."""
        last = 2 if self.is_survey else 2 - int(np.argmax(np.abs(self.direction[::-1])))
        return *(axis for axis in range(3) if axis != last), last

    def transpose(self, order: Sequence[int]) -> Self:
        """These parameters, for arrays whose axes are in `order`."""

        def permute(values: tuple) -> tuple:
            return tuple(values[axis] for axis in order)

        grid = Grid(permute(self.grid.shape), permute(self.grid.boxsize), permute(self.grid.origin))
        return replace(self, grid=grid, direction=permute(self.direction))

    def translate(self, corner: Shape) -> Self:
        """These parameters, for arrays that start at the node `corner`."""
        origin = tuple((self.grid.origin + self.grid.cell * corner).tolist())
        return replace(self, grid=replace(self.grid, origin=origin))
