"""Run these with `make test-gpu`. They need nothing outside the repository."""

import numpy as np
import pytest
import torch

import largerecon as lr
from largerecon.networks import inference, tiling

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


def test_the_gpu_agrees_with_the_cpu(run, corrected, truth):
    field = lr.correct(run, device="cuda").delta_lin
    gpu_r, cpu_r = (lr.compare(item, truth, dk=0.05, kmax=0.5).r for item in (field, corrected.delta_lin))
    np.testing.assert_allclose(gpu_r, cpu_r, atol=1e-3)
    np.testing.assert_allclose(field, corrected.delta_lin, atol=0.02)  # convolutions are TF32


def test_the_largest_tile_is_used_and_is_correct_in_its_far_corner(halos, corrected, tmp_path, monkeypatch):
    """It needs 17 GB of GPU memory, and 8 GB on the host."""
    predict_array, output_shapes = inference.predict_array, []

    def record_output_shape(*args, **options):
        output = predict_array(*args, **options)
        output_shapes.append(output.shape)
        return output

    monkeypatch.setattr(inference, "predict_array", record_output_shape)
    copies = tiling.GPU_TILES[0] // 64
    position = halos.to_redshift_space().position + 250 * np.array(list(np.ndindex(*[copies] * 3)))[:, None]
    catalog = lr.Catalog(position.reshape(-1, 3), 250 * copies, redshift=0.5)
    run = lr.reconstruct(catalog, bias=1.8, f=0.7629, store=tmp_path / "a.zarr")
    delta_lin = lr.correct(run, device="cuda", engine="threads").delta_lin
    assert output_shapes == [(tiling.GPU_TILES[0],) * 3]
    np.testing.assert_allclose(delta_lin[-64:, -64:, -64:], corrected.delta_lin, atol=0.02)


def test_a_gpu_worker_corrects_a_store(halos, corrected, tmp_path):
    from distributed import Client

    run = lr.reconstruct(halos.to_redshift_space(), bias=1.8, f=0.7629, store=tmp_path / "a.zarr")
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"):
        np.testing.assert_allclose(lr.correct(run, device="cuda").delta_lin, corrected.delta_lin, atol=0.02)


@pytest.mark.parametrize("network", ["general", "fast", "paper"])
def test_training_on_the_gpu_learns(tiny_suite, tmp_path, network):
    model = lr.train(tiny_suite, tmp_path / "a.safetensors", network=network, steps=200, validations=20, device="cuda")
    history = model.card["history"]
    assert history[-1]["r(0.3)"] > history[0]["r(0.3)"]
