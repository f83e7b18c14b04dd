"""The network and the training recipe of Parker, Bayer and Seljak 2025, Sections 2.2.1 and 2.4."""

import itertools
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from largerecon.networks.base import Boundary, FixedRuns, Layer, Network, PatchLayout, TrainingRecipe
from largerecon.networks.layers import convolve, crop, pad_periodic
from largerecon.networks.parameters import RunParameters

PATCHES = PatchLayout(size=32, padding=9, stride=10)
EPOCHS, PATCHES_PER_EPOCH = 100, 80
INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE = 1e-4, 1e-8


class PaperNetwork(Network):
    """Nine pairs of 3³ convolutions, then one channel. In a patch, the first of each pair is padded with zeros."""

    kind = "paper"
    inputs = ("delta_g", "delta_rec")
    patches = PATCHES
    radius, activation_bytes, overlap_bytes = 18, 2400, 10_000
    recipe = TrainingRecipe(
        count_default_steps=lambda pair_count: EPOCHS * PATCHES_PER_EPOCH * pair_count,
        step_bytes=900 * 10**6,
        fixed_runs=FixedRuns(PATCHES_PER_EPOCH, hod_count=5, randoms=20.0),
        validation_draws=1,
    )

    def __init__(self) -> None:
        super().__init__()
        widths = [len(self.inputs), *(width for width in (32, 64, 128) for _ in range(6))]
        layers = [nn.Conv3d(input_width, output_width, 3) for input_width, output_width in itertools.pairwise(widths)]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")  # torch's default vanishes over 18 layers
            nn.init.zeros_(layer.get_parameter("bias"))
        self.layers, self.head = nn.ModuleList(layers), nn.Conv3d(widths[-1], 1, 1)
        nn.init.normal_(self.head.weight, std=1e-3)

    def build_layers(self, fields: Tensor, run: RunParameters, boundary: Boundary) -> tuple[list[Layer], Tensor]:
        def apply_layer(index: int, x: Tensor) -> Tensor:
            layer = self.layers[index]
            x = pad_periodic(x, 1) if boundary == "periodic" else x
            x = x.contiguous(memory_format=torch.channels_last_3d)
            padding = 1 if boundary == "zeros" and index % 2 == 0 else 0
            x = convolve(x, layer.get_parameter("weight"), layer.get_parameter("bias"), padding=padding).relu_()
            return self.head(x) if layer is self.layers[-1] else x

        cropped_width = {"valid": self.radius, "periodic": 0, "zeros": PATCHES.padding}[boundary]
        layers: list[Layer] = [partial(apply_layer, index) for index in range(len(self.layers))]
        return layers, torch.zeros_like(crop(fields[0], cropped_width))

    def create_optimizers(self, is_fine_tuning: bool) -> list[Optimizer]:
        return [Adam(self.parameters(), INITIAL_LEARNING_RATE)]

    def create_scheduler(self, optimizer: Optimizer, step_count: int) -> LRScheduler:
        return CosineAnnealingLR(optimizer, max(step_count - 1, 1), FINAL_LEARNING_RATE)
