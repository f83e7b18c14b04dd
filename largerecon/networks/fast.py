"""A network for periodic boxes with a line of sight along an axis, at one redshift, cell and smoothing radius."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from largerecon.networks.base import Boundary, FilteredInput, Layer, TrainingRecipe
from largerecon.networks.layers import crop
from largerecon.networks.parameters import RunParameters
from largerecon.networks.residual import ResidualNetwork, asinh, create_zero_layer

CONDITION_COUNT = 4


def encode_conditions(run: RunParameters) -> list[float]:
    """Each is of order one. Model files do not record this encoding, so it must never change."""
    return [
        math.log(run.density / 6e-4) / 0.4,
        run.f / 0.4 - 1,
        math.log(run.bias / 2) / 0.25,
        0.0 if isinstance(run.randoms, str) else 20 / run.randoms,  # the lattice has no shot noise
    ]


class FastNetwork(ResidualNetwork):
    """It corrects a filtered delta_rec.

    It does not read delta_g: bulk flows offset that field from the initial one, and it adds no accuracy.
    """

    kind = "fast"
    inputs = ("delta_rec", FilteredInput(radius=4.0))
    recipe = TrainingRecipe(
        count_default_steps=lambda pair_count: 1500,
        step_bytes=400 * 10**6,
        density_spread=1.15,
        max_gradient_norm=2.0,  # a rare sample with a rich cluster has a gradient a thousand times the usual one
        allows_bfloat16=True,
    )

    def __init__(self, width: int = 32, depth: int = 8) -> None:
        super().__init__(4, width, depth)
        self.activation_bytes = 56 + 3 * width
        self.setting = nn.Linear(CONDITION_COUNT, 32)
        self.modulation = create_zero_layer(32, 2 * width * (depth + 1) + 1)

    def build_layers(self, fields: Tensor, run: RunParameters, boundary: Boundary) -> tuple[list[Layer], Tensor]:
        is_periodic = boundary == "periodic"
        with torch.autocast(fields.device.type, enabled=False):
            coefficients = self.modulation(functional.silu(self.setting(fields.new_tensor(encode_conditions(run)))))
        gain = 1 + coefficients[0]
        stem_modulation, *modulations = coefficients[1:].view(len(self.spatial) + 1, 2, -1)

        def apply_stem(x: Tensor) -> Tensor:
            raw, filtered = x[0]
            # Three ranges of delta_rec: the faint randoms, single tracers, and massive clusters.
            x = torch.stack([filtered, asinh(4 * raw) / 2, asinh(raw), 4 * asinh(raw / 8)], -1)
            return self.stem(x[None].movedim(-1, 1), is_periodic, stem_modulation)

        blocks = (partial(self.apply_block, *block, is_periodic) for block in enumerate(modulations))
        layers: list[Layer] = [apply_stem, *blocks, partial(self.apply_head, is_periodic)]
        return layers, gain * crop(fields[1], 0 if is_periodic else self.radius)
