"""What the residual networks share: convolutions that a run's parameters modulate, and their optimisers."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LinearLR, LRScheduler

from largerecon.errors import InputError
from largerecon.networks.base import TILE_PADDING, Network
from largerecon.networks.layers import add_in_place, convolve, crop
from largerecon.networks.soap import Soap

LEARNING_RATE, FINE_TUNING_LEARNING_RATE, WEIGHT_DECAY = 4e-3, 2e-3, 0.02
WARM_UP_STEPS = 20


def asinh(x: Tensor) -> Tensor:
    """torch's own is not vectorised on a CPU, where it takes a fifth of the network's time."""
    return (x.abs() + (x * x + 1).sqrt_()).log_().copysign_(x)


class Convolution(nn.Module):
    """A convolution whose weight is a matrix, as the optimiser requires, with the channels last."""

    def __init__(self, input_width: int, output_width: int, size: int, stride: int = 1, scale: float = 1.0) -> None:
        super().__init__()
        self.shape = (output_width, size, size, size, input_width)
        self.stride, self.padding = stride, (size - stride) // 2
        fan_in = input_width * size**3
        self.weight = nn.Parameter(torch.randn(output_width, fan_in) * scale / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(output_width))

    def forward(self, x: Tensor, is_periodic: bool, modulation: Tensor | None = None) -> Tensor:
        """`modulation` is a gain and an offset for each channel. Applied to the weights, it costs nothing.

        Input channels that `x` lacks, which are the last, count as zero.
        """
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if modulation is not None:
            weight, bias = weight * (1 + modulation[0, :, None]), bias + modulation[1]
        weight = weight.view(self.shape)[..., : x.shape[1]].movedim(-1, 1)
        return convolve(x, weight, bias, self.stride, self.padding * is_periodic, is_periodic)


class ResidualNetwork(Network):
    """A strided stem, `depth` residual blocks at half resolution, and a head that returns to full resolution."""

    def __init__(self, input_width: int, width: int, depth: int) -> None:
        super().__init__(width=width, depth=depth)
        self.radius = 3 + 2 * depth
        self.overlap_bytes = 2 * width * (depth + 2)
        if self.radius > TILE_PADDING:
            raise InputError(f"depth={depth} gives a radius of {self.radius}, above the tile padding of {TILE_PADDING}")
        self.stem = Convolution(input_width, width, 4, stride=2)
        self.spatial = nn.ModuleList(Convolution(width, width, 3) for _ in range(depth))
        self.mixing = nn.ModuleList(Convolution(width, width, 1, scale=0.3) for _ in range(depth))
        self.head = Convolution(width, 8, 3, scale=0.01)  # one channel for each voxel of a 2³ cell

    def apply_block(self, index: int, modulation: Tensor, is_periodic: bool, x: Tensor) -> Tensor:
        update = functional.silu(self.spatial[index](x, is_periodic, modulation), inplace=not torch.is_grad_enabled())
        return add_in_place(self.mixing[index](update, is_periodic), x if is_periodic else crop(x, 1))

    def apply_head(self, is_periodic: bool, x: Tensor, modulation: Tensor | None = None) -> Tensor:
        cells = self.head(x, is_periodic, modulation)[0]
        nx, ny, nz = cells.shape[1:]
        return cells.reshape(2, 2, 2, nx, ny, nz).permute(3, 0, 4, 1, 5, 2).reshape(1, 1, 2 * nx, 2 * ny, 2 * nz)

    def create_optimizers(self, is_fine_tuning: bool) -> list[Optimizer]:
        return [Soap(self.parameters(), FINE_TUNING_LEARNING_RATE if is_fine_tuning else LEARNING_RATE, WEIGHT_DECAY)]

    def create_scheduler(self, optimizer: Optimizer, step_count: int) -> LRScheduler:
        warm_up = LinearLR(optimizer, 1 / WARM_UP_STEPS, 1.0, total_iters=WARM_UP_STEPS - 1)
        decay = LinearLR(optimizer, 1.0, 0.0, total_iters=step_count)
        return ChainedScheduler([warm_up, decay])


def create_zero_layer(input_width: int, output_width: int) -> nn.Linear:
    layer = nn.Linear(input_width, output_width)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
