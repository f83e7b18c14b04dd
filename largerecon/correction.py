"""The CNN correction: from the fields of a standard reconstruction to the linear field.

A network is local, and is trained to minimise a squared error. Its output is therefore the mean of the linear field
given the tracers nearby, which has T(k) ≈ r(k). The method is that of Parker, Bayer and Seljak 2025, arXiv:2504.01092.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from largerecon.engine.field import Field
from largerecon.engine.stencils import LocalField
from largerecon.line_of_sight import compute_radial_gradient
from largerecon.modes import Modes
from largerecon.networks.base import DistortionInput, FilteredInput, Input, Network
from largerecon.networks.inference import Inference, apply_network
from largerecon.networks.parameters import RunParameters

# A linear field stays under 7 on the paper's mesh, and its conditional mean under 4. Far outside its training set,
# a network gives values in the hundreds.
MAX_ABS_DELTA_LIN = 25.0


def compute_delta_lin(
    fields: Mapping[str, Field], run: RunParameters, inference: Inference, allow_mismatch: bool
) -> Field:
    """The estimate of the linear field at the run's redshift. It is NaN outside a survey's footprint."""
    return apply_network(
        fields["delta_rec"].computation,
        "delta_lin",
        inference,
        run,
        inputs=compute_network_inputs(type(inference.model.network()), fields, run),
        footprint=fields["footprint"] if run.is_survey else None,
        max_abs_value=np.inf if allow_mismatch else MAX_ABS_DELTA_LIN,
    )


def compute_network_inputs(
    network: type[Network], fields: Mapping[str, Field], run: RunParameters
) -> list[Field | LocalField]:
    """The network's input channels, for inference and for training."""

    def compute_input(channel: Input) -> Field | LocalField:
        if isinstance(channel, DistortionInput):  # β μ² δ, since ∂∥Ψ∥ = −μ² δ
            return compute_radial_gradient(fields["displacement"], run.direction, scale=-run.f / run.bias)
        if isinstance(channel, FilteredInput):
            return fields["delta_rec"].filter(partial(compute_input_filter, channel.radius, run)).evaluate("filter")
        return fields[channel]

    return list(map(compute_input, network.list_inputs(run)))


def compute_input_filter(radius: float, run: RunParameters, modes: Modes) -> np.ndarray:
    """Smooth at `radius`, and divide by the linear redshift-space distortion that reconstruction leaves in delta_rec.

    That distortion has a longer range than any receptive field. As a factor in k, it is the same in a box of any size.
    """
    smoothing = modes.compute_gaussian(radius)
    if not run.f:
        return smoothing
    distortion = run.f / run.bias * modes.compute_mu2(run.direction)
    if run.convention == "reciso":  # which has removed the distortion of the smoothed field
        distortion *= 1 - modes.compute_gaussian(run.smoothing_radius)
    return smoothing / (1 + distortion)
