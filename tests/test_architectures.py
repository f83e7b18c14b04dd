"""A new architecture takes one class, in a file of its own, and one entry in `ARCHITECTURES`."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import largerecon as lr
from largerecon.networks import ARCHITECTURES, tiling
from largerecon.networks.base import Network, TrainingRecipe
from largerecon.networks.layers import crop, pad_periodic
from largerecon.networks.modelfile import save_model


class ToyNetwork(Network):
    """delta_rec, plus one convolution of delta_g."""

    kind = "toy"
    inputs = ("delta_g", "delta_rec")
    radius, activation_bytes, overlap_bytes = 1, 16, 16
    recipe = TrainingRecipe(count_default_steps=lambda pair_count: 1, step_bytes=10**7, validation_draws=1)

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv3d(1, 1, 3, bias=False)

    def build_layers(self, fields, run, boundary):
        if boundary == "periodic":
            return [lambda x: self.convolution(pad_periodic(x[:, :1], 1))], fields[1].clone()
        return [lambda x: self.convolution(x[:, :1])], crop(fields[1], 1).clone()

    def create_optimizers(self, is_fine_tuning):
        return [torch.optim.Adam(self.parameters(), 0.01)]

    def create_scheduler(self, optimizer, step_count):
        return torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)


@pytest.fixture
def toy_model(monkeypatch, tmp_path):
    monkeypatch.setitem(ARCHITECTURES, "toy", f"{__name__}:ToyNetwork")
    torch.manual_seed(0)
    return save_model(tmp_path / "toy.safetensors", ToyNetwork(), {"training": {}, "valid": {}})


def test_a_new_network_is_saved_loaded_and_corrects_a_run(toy_model, run, monkeypatch):
    monkeypatch.setattr(tiling, "CPU_TILES", (32,))
    kernel = lr.load_model(toy_model.name).network().convolution.weight[0, 0].numpy()
    expected = run.delta_rec + ndimage.correlate(run.delta_g, kernel, mode="wrap")
    np.testing.assert_allclose(lr.correct(run, toy_model.name, allow_mismatch=True).delta_lin, expected, atol=1e-4)


def test_the_command_trains_a_new_network_with_its_own_recipe(toy_model, tiny_suite, tmp_path, command):
    out = tmp_path / "trained.safetensors"
    status, _, _ = command("train", tiny_suite, out, "--network", "toy", "--density", 3e-4, "--bias", 2, "--seed", 0)
    trained = lr.load_model(out)
    assert (status, trained.config["kind"], trained.card["training"]["steps"]) == (0, "toy", 1)
    update = trained.network().convolution.weight - toy_model.network().convolution.weight
    np.testing.assert_allclose(update.abs(), 0.01, rtol=1e-3)  # Adam's first step is its learning rate
