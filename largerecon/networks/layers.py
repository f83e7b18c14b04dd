"""Operations that the architectures share. Tensors are (1, channels, x, y, z), with the channels last in memory."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv3d_weight

Values = TypeVar("Values", Tensor, np.ndarray)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1, padding: int = 0, is_periodic: bool = False
) -> Tensor:
    """`conv3d`. For a small input on a CPU, torch would replace oneDNN by a kernel that is five times slower."""
    uses_onednn, is_training = x.is_cpu and torch.backends.mkldnn.is_available(), not torch.is_inference_mode_enabled()
    if uses_onednn and is_training and weight.shape[-1] == 3 and stride == 1 and (is_periodic or not padding):
        return _OneDnnConvolution.apply(x, weight, bias, is_periodic)
    if is_periodic and padding:
        x, padding = pad_periodic(x, padding), 0
    if uses_onednn and not is_training:
        return _run_onednn(x, weight, bias, stride, padding)
    if uses_onednn and weight.shape[-1] == 1:
        return functional.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    return functional.conv3d(x, weight, bias, stride, padding)


def _run_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0) -> Tensor:
    return torch.mkldnn_convolution(x, weight, bias, [padding] * 3, [stride] * 3, [1] * 3, 1)


class _OneDnnConvolution(torch.autograd.Function):
    """A 3³ convolution, periodic or unpadded, whose backward pass runs in oneDNN too."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.bfloat16)
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, is_periodic: bool) -> Tensor:
        x, context.is_periodic = pad_periodic(x, 1) if is_periodic else x, is_periodic
        context.save_for_backward(x, weight)
        return _run_onednn(x, weight, bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = context.saved_tensors
        adjoint, gradient = weight.flip(2, 3, 4).transpose(0, 1), gradient.movedim(1, -1).contiguous().movedim(-1, 1)
        if context.is_periodic:
            x_gradient = _run_onednn(pad_periodic(gradient, 1), adjoint, None)
        else:
            x_gradient = _run_onednn(gradient, adjoint, None, padding=2)
        # torch selects oneDNN for any batch of two, so an even number of planes goes as two halves.
        x, gradient, half = x.movedim(1, -1), gradient.movedim(1, -1), gradient.shape[2] // 2
        if 2 * half == gradient.shape[1]:
            x, gradient = torch.cat([x[:, : half + 2], x[:, half:]]), gradient[0].unflatten(0, (2, half))
        weight_gradient = conv3d_weight(x.movedim(-1, 1), weight.shape, gradient.movedim(-1, 1))
        return x_gradient, weight_gradient, gradient.flatten(0, 3).sum(0), None


def crop(x: Values, width: int) -> Values:
    """A view without the outermost `width` nodes of the last three axes."""
    return x[..., width:-width, width:-width, width:-width] if width else x


def pad_periodic(x: Tensor, width: int) -> Tensor:
    """Periodic padding that keeps the channels last in memory, which torch's own does not."""
    padded = x.new_empty(len(x), *(size + 2 * width for size in x.shape[2:]), x.shape[1]).movedim(-1, 1)
    crop(padded, width).copy_(x)
    for axis, size in enumerate(x.shape[2:], 2):
        padded.narrow(axis, 0, width).copy_(padded.narrow(axis, size, width))
        padded.narrow(axis, -width, width).copy_(padded.narrow(axis, width, width))
    return padded


def add_in_place(x: Tensor, other: Tensor) -> Tensor:
    """In inference only: under autograd, an update of a view copies the whole tensor twice."""
    return x + other if torch.is_grad_enabled() else x.add_(other)


def concatenate_slabs(first: Tensor, second: Tensor, buffer: Tensor) -> Tensor:
    """Join along x, which is two contiguous copies. `buffer` is reused, because page faults are slow."""
    return torch.cat([first.movedim(1, -1), second.movedim(1, -1)], 1, out=buffer.resize_(0)).movedim(-1, 1)
