"""SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of each parameter's gradient covariances.

The inputs of a convolution are strongly correlated between nodes, and that basis removes the correlation.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

MOMENTUM, SECOND_MOMENT_DECAY = 0.95, 0.99
BASIS_INTERVAL = 20  # steps between updates of the bases
RELATIVE_EPSILON = 1e-4  # of the mean second moment


def _rotate(values: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """The components along the columns of each axis's basis."""
    for basis in bases:
        values = torch.tensordot(values, basis, ([0], [0]))
    return values


def _initialize_state(parameter: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.tensor(0.0), "mean": torch.zeros_like(parameter), "square": torch.zeros_like(parameter)}
    for axis, size in enumerate(parameter.shape):
        state[f"covariance {axis}"] = parameter.new_zeros(size, size)
        state[f"basis {axis}"] = torch.eye(size, device=parameter.device)
    return state


def _update_basis(state: dict[str, Tensor], axis: int) -> None:
    """One step of orthogonal iteration. The second moments follow their vectors as those are sorted by eigenvalue."""
    covariance, basis = state[f"covariance {axis}"], state[f"basis {axis}"]
    product = covariance @ basis / (covariance.trace() + 1e-30)
    order = (product * basis).sum(0).argsort(descending=True, stable=True)
    state["square"] = state["square"].index_select(axis, order)
    state[f"basis {axis}"] = torch.linalg.qr((product + 1e-6 / len(basis) * basis)[:, order])[0]


def _compute_update(state: dict[str, Tensor], gradient: Tensor) -> Tensor:
    step, axes = int(state["step"].add_(1)), range(gradient.ndim)
    bases = [state[f"basis {axis}"] for axis in axes]
    mean = _rotate(state["mean"].lerp_(gradient, 1 - MOMENTUM), bases) / (1 - MOMENTUM**step)
    state["square"].lerp_(_rotate(gradient, bases).square(), 1 - SECOND_MOMENT_DECAY)
    square = state["square"] / (1 - SECOND_MOMENT_DECAY**step)
    # After a change of basis, a second moment can be far too small for its new direction.
    update = (mean / (square + RELATIVE_EPSILON * square.mean() + 1e-20).sqrt()).clamp_(-1, 1)
    for axis in axes:
        rows = gradient.movedim(axis, 0).reshape(gradient.shape[axis], -1)
        state[f"covariance {axis}"].addmm_(rows, rows.T, beta=SECOND_MOMENT_DECAY)
        if step % BASIS_INTERVAL == 0 or step in (1, 3, 6, 10):
            _update_basis(state, axis)
    return _rotate(update, [basis.T for basis in bases])


class Soap(Optimizer):
    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in (item for item in group["params"] if item.grad is not None):
                if parameter not in self.state:
                    self.state[parameter] = _initialize_state(parameter)
                update = _compute_update(self.state[parameter], parameter.grad)
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
