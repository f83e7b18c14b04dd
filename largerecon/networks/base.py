"""What an architecture declares. Inference and training read these declarations, and never test its kind.

A network takes the axes in the run's `axis_order`. No network pads by default or normalises over its input, so a
voxel's value does not depend on the tile that contains it.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from largerecon.errors import parse_choice, parse_integer
from largerecon.networks import ARCHITECTURES
from largerecon.networks.layers import concatenate_slabs, crop
from largerecon.networks.parameters import RunParameters

TILE_PADDING = 20  # voxels read on each side of a tile: the maximum radius of a network
TILE_ALIGNMENT = 2  # tiles start at multiples of this, which every network's total stride must divide
SLAB_OVERLAP = 2  # planes of its input that a layer consumes

# "valid" crops the network's radius, "periodic" wraps a whole box, and "zeros" crops the padding of its `patches`.
Boundary = Literal["valid", "periodic", "zeros"]
Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FilteredInput:
    """delta_rec smoothed at `radius` Mpc/h, without its linear redshift-space distortion."""

    radius: float
    variable = "delta_rec"


@dataclass(frozen=True)
class DistortionInput:
    """The linear redshift-space distortion of the smoothed field, from the displacement at adjacent nodes."""

    variable = "displacement"


Input = str | FilteredInput | DistortionInput  # a string names a variable of the run


@dataclass(frozen=True)
class PatchLayout:
    """Outputs of `size` nodes a side, from inputs with `padding` more on each side, that start every `stride` nodes."""

    size: int
    padding: int
    stride: int


@dataclass(frozen=True)
class FixedRuns:
    """Train on patches of runs that are reconstructed once, with `randoms` uniform randoms for each tracer."""

    patches_per_epoch: int  # from each pair
    hod_count: int  # runs of each pair, for galaxies
    randoms: float


@dataclass(frozen=True)
class TrainingRecipe:
    """How an architecture is trained, apart from its optimisers."""

    count_default_steps: Callable[[int], int]  # from the number of training pairs
    step_bytes: int  # the peak memory of one step
    fixed_runs: FixedRuns | None = None  # None trains on crops of new runs, with augmentation
    density_spread: float = 1.0  # training for one density covers this factor on either side
    sample_use_count: int = 1  # steps that take each sample, under different symmetries
    max_gradient_norm: float | None = None
    allows_bfloat16: bool = False
    validation_draws: int = 3


class Network(nn.Module, ABC):
    """A chain of layers that each consume `SLAB_OVERLAP` planes of their input, unless the boundary is padded."""

    kind: ClassVar[str]  # its key in ARCHITECTURES
    inputs: ClassVar[tuple[Input, ...]]
    survey_inputs: ClassVar[tuple[Input, ...]] = ()  # which follow `inputs` in a survey
    # Whether it takes any geometry, line of sight and cell, and estimates δ_lin × the true bias over the given one.
    is_general: ClassVar[bool] = False
    recipe: ClassVar[TrainingRecipe]
    patches: ClassVar[PatchLayout | None] = None  # of a network that supports the boundary "zeros"
    radius: int  # of the receptive field, in voxels
    activation_bytes: int  # for each voxel that passes through at once, at the peak of inference
    overlap_bytes: int  # for each node of a plane, kept from one slab to the next

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.config = {"kind": self.kind, **sizes}

    @classmethod
    def list_inputs(cls, run: RunParameters) -> tuple[Input, ...]:
        return cls.inputs + cls.survey_inputs if run.is_survey else cls.inputs

    @classmethod
    def list_variables(cls, run: RunParameters) -> list[str]:
        """Those of the run that its inputs come from."""
        return list(dict.fromkeys(item if isinstance(item, str) else item.variable for item in cls.list_inputs(run)))

    def compute_active_radius(self, run: RunParameters) -> int:
        """The part of `radius` that the layers consume for this run."""
        return self.radius

    @abstractmethod
    def build_layers(self, fields: Tensor, run: RunParameters, boundary: Boundary) -> tuple[list[Layer], Tensor]:
        """The layers, from (1, inputs, X, Y, Z) to (1, 1, x, y, z), and a new tensor that their output is added to."""

    @abstractmethod
    def create_optimizers(self, is_fine_tuning: bool) -> list[Optimizer]:
        """Optimisers that together update each parameter once."""

    @abstractmethod
    def create_scheduler(self, optimizer: Optimizer, step_count: int) -> LRScheduler:
        """The learning-rate schedule of one of those optimisers."""

    def forward(
        self, fields: Tensor, run: RunParameters, boundary: Boundary = "valid", slab_planes: int | None = None
    ) -> Tensor:
        """Map (inputs, X, Y, Z) to (X, Y, Z), less what `boundary` crops. The first node is at `run.grid.origin`.

        With `slab_planes`, that many planes of x pass through at a time. The result is the same, but activations stay
        in cache, which doubles the speed of a CPU.
        """
        if boundary == "valid" and (unused_width := self.radius - self.compute_active_radius(run)):
            fields, run = crop(fields, unused_width), run.translate((unused_width,) * 3)
        layers, result = self.build_layers(fields, run, boundary)
        overlaps: dict[int, Tensor] = {}  # the last planes that each layer has received
        start, buffer = 0, fields.new_empty(0)
        for x in fields[None].split(slab_planes or fields.shape[1], 2):
            for index, layer in enumerate(layers):
                if slab_planes:
                    x = concatenate_slabs(overlaps[index], x, buffer) if index in overlaps else x
                    overlaps[index] = x[:, :, -SLAB_OVERLAP:].clone(memory_format=torch.channels_last_3d)
                    if x.shape[2] <= SLAB_OVERLAP:
                        break  # this layer has no output until the next slab
                x = layer(x)
            else:
                result[start : start + x.shape[2]].add_(x[0, 0])
                start += x.shape[2]
        return result


def get_architecture(kind: str) -> type[Network]:
    return pkgutil.resolve_name(ARCHITECTURES[parse_choice("network", kind, ARCHITECTURES)])


def build_network(kind: str, **sizes: object) -> Network:
    """A network with random weights, from the entries of its `config`."""
    return get_architecture(kind)(**{name: parse_integer(name, size, minimum=1) for name, size in sizes.items()})
