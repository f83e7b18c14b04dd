"""One training step, with the paper's Fourier loss, and checkpoints of the network and its optimisers."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from largerecon.errors import InputError
from largerecon.grid import Grid
from largerecon.modes import Modes
from largerecon.networks.base import Boundary, build_network
from largerecon.networks.modelfile import Model, read_tensors, write_tensors
from largerecon.networks.parameters import RunParameters

BAO_KMIN, BAO_KMAX, BAO_WEIGHT = 0.08, 0.5, 10.0  # k in h/Mpc
LARGE_SCALE_K, SPARSE_DENSITY = 0.15, 1e-4


@dataclass(frozen=True)
class Sample:
    """The arguments of `Network.forward`, and the true field and any footprint on the nodes of its output."""

    fields: np.ndarray
    target: np.ndarray
    run: RunParameters
    boundary: Boundary
    footprint: np.ndarray | None = None


def compute_paper_weights(k: np.ndarray) -> np.ndarray:
    """M(k) of Parker et al., Eq. 2.9."""
    return np.where((k >= BAO_KMIN) & (k <= BAO_KMAX), BAO_WEIGHT, 1)


def compute_general_weights(density: float, k: np.ndarray) -> np.ndarray:
    """M(k) with the long modes included. They are all that sparse tracers constrain, and then have more weight."""
    emphasis = (LARGE_SCALE_K / np.clip(k, 0.04, LARGE_SCALE_K)) ** (1.5 / (1 + (density / SPARSE_DENSITY) ** 2))
    return np.where(k <= BAO_KMAX, BAO_WEIGHT * emphasis, 1)


def compute_fourier_loss(
    error: torch.Tensor, cell: np.ndarray, compute_weights: Callable[[np.ndarray], np.ndarray]
) -> torch.Tensor:
    """Σ M(k) |error(k)|² over every mode (Eq. 2.8), scaled so that M = 1 gives the mean squared error."""
    modes = Modes.from_grid(Grid.create(tuple(error.shape), cell * error.shape))
    squared_error = torch.view_as_real(torch.fft.rfftn(error, norm="forward")).square().sum(-1)
    return (squared_error.new_tensor(compute_weights(np.sqrt(modes.k2)) * modes.copies) * squared_error).sum()


def _has_native_bfloat16(device: torch.device) -> bool:
    """bfloat16 doubles the speed where the hardware has it, and is far slower where it is emulated."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Trainer:
    """A network and its optimisers, after `completed_steps` of a schedule of `step_count`."""

    def __init__(self, kind: str, start: Model | None, step_count: int, seed: int, device: str) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.network = build_network(**start.config) if start else build_network(kind)
        if start:
            self.network.load_state_dict(start.network().state_dict())
        self.network.to(device)
        self.step_count, self.completed_steps, self.device = step_count, 0, torch.device(device)
        self.optimizers = self.network.create_optimizers(is_fine_tuning=start is not None)
        self.schedulers = [self.network.create_scheduler(optimizer, step_count) for optimizer in self.optimizers]
        self.uses_bfloat16 = self.network.recipe.allows_bfloat16 and _has_native_bfloat16(self.device)

    def run_step(self, sample: Sample) -> float:
        """One update. Returns the loss before it."""
        fields, target = (torch.tensor(values, device=self.device) for values in (sample.fields, sample.target))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
            error = self.network(fields, sample.run, sample.boundary) - target
        if sample.footprint is not None:
            error = error * error.new_tensor(sample.footprint)
        if self.network.is_general:  # the logarithm gives settings equal weight, whatever the amplitude of their fields
            compute_weights = partial(compute_general_weights, sample.run.density)
            loss = (compute_fourier_loss(error, sample.run.grid.cell, compute_weights) + 1e-12).log()
        else:
            loss = compute_fourier_loss(error, sample.run.grid.cell, compute_paper_weights)
        loss_value = loss.item()
        if not math.isfinite(loss_value):
            raise InputError(
                f"the loss is {loss_value} at step {self.completed_steps}: check the pairs for NaN or huge values"
            )
        loss.backward()
        if self.network.recipe.max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.network.recipe.max_gradient_norm)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self._advance_schedule()
        return loss_value

    def save_checkpoint(self, path: Path, notes: dict[str, Any]) -> None:
        """`notes` are the caller's own JSON values."""
        tensors = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{optimizer_index}/{parameter_index}/{name}": tensor for name, tensor in state.items()}
        write_tensors(path, tensors, {"done": self.completed_steps, "notes": notes})

    def restore_checkpoint(self, path: Path) -> None:
        tensors, header = read_tensors(path)
        self.network.load_state_dict(_select_prefix(tensors, "network/"))
        for optimizer_index, optimizer in enumerate(self.optimizers):
            states: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
            for key, tensor in _select_prefix(tensors, f"{optimizer_index}/").items():
                parameter_index, name = key.split("/")
                states[int(parameter_index)][name] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        with warnings.catch_warnings():  # the schedule is replayed, so a checkpoint needs no scheduler state
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            while self.completed_steps < header["done"]:
                self._advance_schedule()

    def _advance_schedule(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()
        self.completed_steps += 1


def _select_prefix(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
