"""The default network, for a box or a survey, with any line of sight, density, cell and smoothing radius.

It maps the tracers' contrast to b δ_lin, and divides that by the given bias, as standard reconstruction does. It is
not told the cosmology. Model files do not record how its inputs and conditions are encoded, so those must never change.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from largerecon.networks.base import Boundary, DistortionInput, Layer, TrainingRecipe
from largerecon.networks.layers import add_in_place, crop, pad_periodic
from largerecon.networks.parameters import RunParameters
from largerecon.networks.residual import ResidualNetwork, asinh, create_zero_layer

MAX_RECEPTIVE_RADIUS = 80.0  # Mpc/h: below the BAO scale, so that it cannot learn the peak of its training set
REFERENCE_DENSITY, REFERENCE_CELL = 5e-4, 1000 / 256
MAX_SCALED_CONTRAST = 4000.0  # of one node, which a halo of 3e15 Msun/h reaches with mass weights
MAX_DIRECT_CONTRAST = 64.0  # of one node, in the term that bypasses the layers: that of one sparse tracer
SCALE_COUNT = 4  # of the smoothed contrasts
CONDITION_COUNT, CONDITION_WIDTH = 17, 64


def encode_conditions(run: RunParameters) -> list[float]:
    """Each is of order one."""
    log_density = math.log(run.density / REFERENCE_DENSITY)
    return [
        log_density / 1.2,
        math.tanh(log_density),
        2 * run.f / run.bias,
        float(run.f > 0),
        float(run.f > 0 and run.convention == "reciso"),
        2 * math.log(run.bias / 2),
        2 * math.log(run.smoothing_radius / 10) if run.smoothing_radius else -2.0,
        *(3 * math.log(cell / REFERENCE_CELL) for cell in run.grid.cell),
        0.0 if isinstance(run.randoms, str) else math.sqrt(8 / run.randoms),  # the lattice has no shot noise
        math.tanh(math.log(run.excess_shot_noise) / 2),
        float(run.is_survey),
        run.direction[2] ** 4 if run.f and not run.is_survey else 0.0,
        6 * (run.f - 0.76) if run.f else 0.0,
        float(run.redshift is not None),
        0.0 if run.redshift is None else 3 * math.log((1 + run.redshift) / 1.5),
    ]


def _compute_quadrupole(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """The five components of r̂ᵢr̂ⱼ that differ between directions, along a new first axis."""
    xx, yy, zz = x * x, y * y, z * z
    products = torch.broadcast_tensors(xx - yy, (2 * zz - xx - yy) / math.sqrt(3), 2 * x * y, 2 * x * z, 2 * y * z)
    return torch.stack(products).div_(xx + yy + 1e-6 + zz)


def _add_maps(x: Tensor, maps: Tensor, weights: Tensor) -> Tensor:
    """Add each of the maps, which are (map, X, Y, Z) or else constants, to the channels by its row of `weights`."""
    rows = x.movedim(1, -1)
    if maps.ndim == 1:
        return add_in_place(rows, maps @ weights).movedim(-1, 1)
    add_product = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
    return add_product(rows.flatten(0, 3), maps.flatten(1).T, weights).view(rows.shape).movedim(-1, 1)


def _compute_directions(run: RunParameters, first_plane: int, like: Tensor) -> Tensor:
    """The quadrupole of the line of sight at the 2³ cells of `like`, which starts at the node (`first_plane`, 0, 0)."""
    if any(run.direction):
        return _compute_quadrupole(*like.new_tensor(run.direction, dtype=torch.float32))
    x, y, z = (
        float(origin + (start + 0.5) * cell) + float(2 * cell) * torch.arange(count, device=like.device)
        for origin, start, cell, count in zip(
            run.grid.origin, (first_plane, 0, 0), run.grid.cell, like.shape[2:], strict=True
        )
    )
    return _compute_quadrupole(x[:, None, None], y[:, None], z)


def _scale_contrast(contrast: Tensor, density: Tensor | None, run: RunParameters, limit: float) -> Tensor:
    """delta_rec × 2 b n̄ / (n̄ + a constant), within ±`limit`. One tracer then has a similar value at any n̄."""
    if density is None:
        return (contrast * (2 * run.bias * run.density / (run.density + REFERENCE_DENSITY))).clamp_(-limit, limit)
    weight = (density + REFERENCE_DENSITY).reciprocal_().mul_(density)
    return weight.mul_(contrast).mul_(2 * run.bias).clamp_(-limit, limit)


def _get_density(fields: Tensor, run: RunParameters) -> Tensor | None:
    return fields[3] if run.is_survey else None


def _compute_smoothed_contrasts(fields: Tensor, run: RunParameters, is_periodic: bool, count: int) -> list[Tensor]:
    """At the cells of the stem and of the first blocks, each under a binomial kernel of that layer's radius.

    They are compressed after the sums. The stem's input is compressed before, which loses a cluster's total weight.
    """

    def pad(values: Tensor) -> Tensor:
        return pad_periodic(values[None, None], 1)[0, 0] if is_periodic else values

    x, contrasts = pad(fields[0]), []
    for axis in range(3):
        a, b, c, d = x.unfold(axis, 4, 2).unbind(-1)
        x = (b + c).mul_(3).add_(a).add_(d)
    nodes = slice(None, None, 2) if is_periodic else slice(1, -1, 2)
    x = _scale_contrast(x / 8**3, _get_density(fields[:, nodes, nodes, nodes], run), run, MAX_SCALED_CONTRAST / 16)
    for index in range(count):
        if index:
            x = pad(x)
            for axis in range(3):
                a, b, c = x.unfold(axis, 3, 1).unbind(-1)
                x = (a + c).add_(b, alpha=2).mul_(0.25)
        contrasts.append(asinh(x * (0.5 + index / 2)))
    return contrasts


def _compute_features(fields: Tensor, run: RunParameters) -> Tensor:
    """The stem's input. A box has none of the last two channels, which are zero where a survey is uniform."""
    contrast, distortion = run.bias * fields[0], run.bias * fields[1]
    scaled = _scale_contrast(fields[0], _get_density(fields, run), run, MAX_SCALED_CONTRAST)
    # Three ranges of delta_rec: the faint randoms, single tracers, and massive clusters.
    features = [
        contrast * (contrast * contrast + 1).rsqrt_(),
        asinh(scaled / 2),
        4 * asinh(scaled / 16),
        distortion * (distortion * distortion / 16 + 0.25).rsqrt_(),
    ]
    if run.is_survey:
        features += [1 - fields[2], (fields[3] / run.density).clamp_(0.02, 50).log_()]
    return torch.stack(features)[None].contiguous(memory_format=torch.channels_last_3d)


class GeneralNetwork(ResidualNetwork):
    """Its inputs are local, so a tile needs no transform of the whole mesh."""

    kind = "general"
    inputs = ("delta_rec", DistortionInput())
    survey_inputs = ("footprint", "mean_density")
    is_general = True
    recipe = TrainingRecipe(
        count_default_steps=lambda pair_count: 1500,
        step_bytes=550 * 10**6,
        sample_use_count=3,
        density_spread=1.15,
        max_gradient_norm=2.0,
        allows_bfloat16=True,
    )

    def __init__(self, width: int = 16, depth: int = 8) -> None:
        super().__init__(6, width, depth)
        self.activation_bytes = 100 + 3 * width
        self.direction = nn.Linear(5, width, bias=False)
        self.smoothed_weights = nn.Parameter(0.8 * torch.randn(SCALE_COUNT, width))
        self.setting = nn.Sequential(nn.Linear(CONDITION_COUNT, CONDITION_WIDTH), nn.SiLU())
        self.modulation = create_zero_layer(CONDITION_WIDTH, 2 * width * (depth + 1) + 2)

    def count_active_blocks(self, run: RunParameters) -> int:
        """As many as keep the receptive radius under `MAX_RECEPTIVE_RADIUS`."""
        radius = math.ceil(MAX_RECEPTIVE_RADIUS / run.grid.cell.max()) - 1
        return min(max((radius - 3) // 2, 0), len(self.spatial))

    def compute_active_radius(self, run: RunParameters) -> int:
        return 3 + 2 * self.count_active_blocks(run)

    def build_layers(self, fields: Tensor, run: RunParameters, boundary: Boundary) -> tuple[list[Layer], Tensor]:
        is_periodic, block_count = boundary == "periodic", self.count_active_blocks(run)
        with torch.autocast(fields.device.type, enabled=False):
            coefficients = self.modulation(self.setting(fields.new_tensor(encode_conditions(run))))
        direct_gain, head_gain = coefficients[0] / (100 * run.bias), coefficients[1].exp() / run.bias
        stem_modulation, *modulations = coefficients[2:].view(len(self.spatial) + 1, 2, -1)
        smoothed_contrasts = _compute_smoothed_contrasts(fields, run, is_periodic, min(SCALE_COUNT, block_count + 1))
        first_planes = [0] * len(smoothed_contrasts)  # of the next slab of each layer, which receives them in order
        inner_run = run.translate((0 if is_periodic else 1,) * 3)

        def add_smoothed_contrast(index: int, x: Tensor) -> Tensor:
            if index < len(smoothed_contrasts):
                planes = smoothed_contrasts[index].narrow(0, first_planes[index], x.shape[2])
                x = _add_maps(x, planes[None], self.smoothed_weights[index, None])
                first_planes[index] += len(planes)
            return x

        def apply_stem(x: Tensor) -> Tensor:
            x = self.stem(_compute_features(x[0], run), is_periodic, stem_modulation)
            if run.f:
                directions = _compute_directions(inner_run, 2 * first_planes[0], like=x)
                x = _add_maps(x, directions, self.direction.weight.T)
            return add_smoothed_contrast(0, x)

        def apply_block(index: int, x: Tensor) -> Tensor:
            return add_smoothed_contrast(index + 1, self.apply_block(index, modulations[index], is_periodic, x))

        layers: list[Layer] = [apply_stem, *(partial(apply_block, index) for index in range(block_count))]
        layers.append(lambda x: self.apply_head(is_periodic, x) * head_gain)
        inner = crop(fields, 0 if is_periodic else self.compute_active_radius(run))
        return layers, _scale_contrast(inner[0], _get_density(inner, run), run, MAX_DIRECT_CONTRAST).mul_(direct_gain)
