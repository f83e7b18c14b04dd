import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import reference
import torch

import largerecon as lr
from largerecon.grid import Block, Grid
from largerecon.networks.fast import FastNetwork
from largerecon.networks.general import GeneralNetwork
from largerecon.networks.layers import convolve
from largerecon.networks.modelfile import save_model
from largerecon.networks.paper import PaperNetwork
from largerecon.networks.parameters import RunParameters
from largerecon.networks.soap import Soap
from largerecon.training import augmentation, loop, samples, workspace
from largerecon.training.coverage import Coverage
from largerecon.training.dataset import Pairs
from largerecon.training.optimizer import Sample, Trainer, compute_fourier_loss, compute_paper_weights
from largerecon.training.prefetch import prefetch_samples, stream_step_samples
from largerecon.training.ranges import Range
from largerecon.training.validity import split_pairs

OPTIONS = {"density": 3e-4, "bias": 2.0, "validations": 1}
EMPTY_CARD = {"training": {}, "valid": {}}


@pytest.fixture
def parameters(run):
    return RunParameters.from_attrs(run.attrs)


def create_sampler(suite, network, tmp_path, **options):
    coverage = Coverage(**{"density": Range.parse("density", 3e-4), "bias": 2.0} | options)
    return samples.Sampler(Pairs(suite, 10**8), [0, 1], coverage, network, 19, 0, lr.Threads(1), tmp_path)


def draw_samples(suite, network, tmp_path, steps, **options):
    return list(create_sampler(suite, network, tmp_path, **options).stream_samples(steps))


@pytest.mark.parametrize(("cycles", "weight"), [(1, 1), (2, 10), (9, 10), (10, 1), (16, 1)])
def test_the_loss_weights_modes_from_008_to_05_tenfold(cycles, weight):
    for axis in (0, 2):
        wave = np.cos(2 * np.pi * cycles * reference.compute_node_positions((32,) * 3, np.ones(3), 0)[..., axis])
        loss = compute_fourier_loss(torch.tensor(wave + 0.0), np.full(3, 3.90625), compute_paper_weights)
        assert float(loss) == pytest.approx(weight * np.mean(wave**2), rel=1e-4)


def list_learning_rates(trainer):
    """The rate of each optimiser at each step."""
    rates = []
    for _ in range(trainer.step_count):
        rates.append([optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers])
        for optimizer, scheduler in zip(trainer.optimizers, trainer.schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    return np.array(rates)


@pytest.mark.parametrize(("start", "peak"), [(None, 4e-3), ("halos-general", 2e-3)])
def test_the_default_learning_rates_warm_up_and_decay_linearly(start, peak):
    trainer, step = Trainer("general", start and lr.load_model(start), 50, 0, "cpu"), np.arange(50)
    fraction = np.minimum((step + 1) / 20, 1) * (1 - step / 50)
    np.testing.assert_allclose(list_learning_rates(trainer)[:, 0], peak * fraction, rtol=1e-12)


def test_the_papers_recipe(tiny_suite, tmp_path):
    trainer = Trainer("paper", None, 101, 0, "cpu")
    assert [type(optimizer) for optimizer in trainer.optimizers] == [torch.optim.Adam]
    expected_rates = [1e-4, 1e-4 * (1 + math.sqrt(0.5)) / 2, 1e-8]
    assert list_learning_rates(trainer)[[0, 25, 100], 0] == pytest.approx(expected_rates, rel=1e-3)
    epoch = draw_samples(tiny_suite, PaperNetwork, tmp_path, range(160), bias=None)
    layouts = {(sample.fields.shape, sample.target.shape, sample.boundary) for sample in epoch}
    assert layouts == {((2, 50, 50, 50), (32, 32, 32), "zeros")}
    assert {sample.run.randoms for sample in epoch} == {20}
    assert list(Counter(sample.run.bias for sample in epoch).values()) == [80, 80]


def test_a_step_of_the_papers_network_lowers_its_loss(parameters):
    trainer, rng = Trainer("paper", None, 10, 0, "cpu"), np.random.default_rng(0)
    sample = Sample(rng.random((2, 20, 20, 20), "f4"), np.ones((2, 2, 2), "f4"), parameters, "zeros")
    assert trainer.run_step(sample) > trainer.run_step(sample)


@pytest.mark.parametrize("crop", [32, 16])
def test_augmented_samples_stay_aligned_with_their_truth(tiny_suite, tmp_path, monkeypatch, crop):
    monkeypatch.setattr(samples, "CROP_SIZE", crop)
    drawn = draw_samples(tiny_suite, FastNetwork, tmp_path, range(16))
    padding = 0 if crop == 32 else 19

    def compute_correlation(shift):
        filtered = [sample.fields[1][(slice(padding, padding + crop),) * 3] for sample in drawn]
        targets = [np.roll(sample.target, shift, (0, 1, 2)) for sample in drawn]
        return np.corrcoef(np.ravel(filtered), np.ravel(targets))[0, 1]

    assert {sample.boundary for sample in drawn} == {"periodic" if crop == 32 else "valid"}
    shifted = [compute_correlation(sign * shift) for sign in (1, -1) for shift in np.eye(3, dtype=int)]
    assert compute_correlation(0) > max(0.3, *shifted)


def test_a_sample_has_the_line_of_sight_last(run):
    x_index = SimpleNamespace(array=np.indices((4, 4, 4), "f4")[0])
    training_run = samples.TrainingRun(
        [x_index], x_index, 1.0, None, RunParameters.from_attrs(run.attrs | {"los": "x"})
    )
    sample = training_run.read_sample(Block.from_shape((4, 4, 4)), 0, "periodic")
    for values in (sample.fields[0], sample.target):
        np.testing.assert_array_equal(values, np.indices((4, 4, 4))[2])


def test_augmentation_draws_the_16_symmetries_that_keep_the_line_of_sight(parameters):
    target, rng = np.arange(24.0).reshape(2, 3, 4), np.random.default_rng(0)
    drawn = [
        augmentation.apply_random_symmetry(Sample(target[None], target, parameters, "periodic"), rng)
        for _ in range(200)
    ]
    assert {sample.target.shape for sample in drawn} == {(2, 3, 4), (3, 2, 4)}
    assert len({sample.target.tobytes() for sample in drawn}) == 16
    assert all(np.array_equal(sample.fields[0], sample.target) for sample in drawn)


def test_augmentation_varies_the_bias_and_f(tiny_suite, tmp_path):
    runs = [sample.run for sample in draw_samples(tiny_suite, FastNetwork, tmp_path, range(12))]
    bias_factors = np.array([run.bias for run in runs]) / 2
    f_errors = np.array([run.f for run in runs]) - lr.Cosmology().growth_rate(0.5)
    assert 0.8 <= bias_factors.min() < 0.95 < 1.1 < bias_factors.max() <= 1.35
    assert -0.06 <= f_errors.min() < -0.02 < 0.02 < f_errors.max() <= 0.06


def test_the_default_recipe_clips_the_gradient(parameters):
    trainer, norms = Trainer("fast", None, 10, 0, "cpu"), []

    def record_norm(*_):
        gradients = [parameter.grad for parameter in trainer.network.parameters()]
        norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    trainer.optimizers[0].register_step_pre_hook(record_norm)
    trainer.run_step(Sample(np.ones((2, 8, 8, 8), "f4"), np.full((8, 8, 8), 1e3, "f4"), parameters, "periodic"))
    assert norms == [pytest.approx(2, rel=1e-3)]


def test_some_runs_have_scattered_weights_and_keep_their_density(tiny_suite, tmp_path, monkeypatch):
    monkeypatch.setattr(augmentation, "SCATTERED_WEIGHTS_FRACTION", 0.5)
    monkeypatch.setattr(augmentation, "CLUSTER_FRACTION", 0)
    drawn = draw_samples(tiny_suite, FastNetwork, tmp_path, range(12))
    maxima = {"number": [], "other": []}
    for sample in drawn:
        maxima[sample.run.weighting].append(sample.fields[0].max())
    assert max(maxima["other"]) > 3 * max(maxima["number"])
    assert len({sample.run.density for sample in drawn}) == 1


def test_translation_samples_the_field_at_the_moved_nodes(tiny_suite, tmp_path, monkeypatch):
    def compute_covariance():
        drawn = draw_samples(tiny_suite, FastNetwork, tmp_path, range(6))
        return np.mean([np.mean(sample.fields[1] * sample.target) for sample in drawn])

    covariance, translation = compute_covariance(), samples.compute_translation
    monkeypatch.setattr(samples, "compute_translation", lambda offset, modes: translation(-offset, modes))
    assert compute_covariance() < 0.9 * covariance


def test_pairs_too_large_for_memory_give_the_same_samples_from_disk(tiny_suite, tmp_path, monkeypatch):
    (expected,) = draw_samples(tiny_suite, GeneralNetwork, tmp_path, range(3, 4), bias=None)
    monkeypatch.setattr(workspace, "BYTES_PER_VOXEL", 10**9)
    (sample,) = draw_samples(tiny_suite, GeneralNetwork, tmp_path, range(3, 4), bias=None)
    np.testing.assert_allclose(sample.fields, expected.fields, atol=1e-3)
    np.testing.assert_allclose(sample.target, expected.target, atol=1e-3)
    assert not list(tmp_path.iterdir())


def test_worker_processes_draw_the_same_samples(tiny_suite, tmp_path):
    sampler = create_sampler(tiny_suite, GeneralNetwork, tmp_path, geometries=("box", "survey"))
    expected, drawn = (list(prefetch_samples(sampler, range(3, 9), worker_count)) for worker_count in (1, 2))
    assert [sample.run for sample in drawn] == [sample.run for sample in expected]
    np.testing.assert_array_equal(drawn[-1].fields, expected[-1].fields)


def test_each_sample_serves_three_steps_wherever_training_resumes(tiny_suite, tmp_path):
    sampler = create_sampler(tiny_suite, GeneralNetwork, tmp_path)
    drawn, resumed = (list(stream_step_samples(sampler, range(start, 26), 1)) for start in (0, 19))
    assert list(Counter(sample.run.bias for sample in drawn).values()) == [3] * 8 + [1] * 2
    assert len({sample.fields.tobytes() for sample in drawn}) > 20
    np.testing.assert_array_equal([s.fields for s in resumed], [s.fields for s in drawn[19:]])


def test_soap_solves_a_problem_with_correlated_inputs_that_adam_does_not():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12, generator=generator))[0]
    inputs, expected = torch.logspace(-1.3, 0, 12)[:, None] * rotation, torch.randn(12, 3, generator=generator) / 4
    errors = []
    for create in (lambda weights: Soap(weights, 0.02, 0), lambda weights: torch.optim.Adam(weights, 0.02)):
        weight = torch.zeros(12, 3, requires_grad=True)
        optimizer = create([weight])
        for _ in range(150):
            optimizer.zero_grad()
            (inputs @ (weight - expected)).square().sum().backward()
            optimizer.step()
        errors.append((weight - expected).norm().item())
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize(("is_periodic", "plane_count"), [(True, 6), (True, 7), (False, 6)])
def test_a_convolutions_gradients_are_torchs(is_periodic, plane_count):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((1, 4, plane_count, 5, 6), (3, 4, 3, 3, 3), (3,))]
    padded = torch.nn.functional.pad(inputs[0], [int(is_periodic)] * 6, "circular")
    outputs = convolve(*inputs, 1, int(is_periodic), is_periodic), torch.nn.functional.conv3d(padded, *inputs[1:])
    gradient = torch.randn_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, gradient) for x in outputs), atol=1e-4, rtol=1e-4)


def test_the_general_target_follows_the_given_bias(tiny_suite, tmp_path):
    """With a true bias of 2, bias × target / 2 is the linear field, whose variance a translation keeps."""
    drawn = draw_samples(tiny_suite, GeneralNetwork, tmp_path, range(8))
    deviations = [lr.read_linear(path).values.std() for path in sorted(tiny_suite.glob("*.zarr"))[:2]]
    assert np.ptp([sample.run.bias for sample in drawn]) > 0.5
    np.testing.assert_allclose([s.run.bias * s.target.std() / 2 for s in drawn], np.mean(deviations), rtol=0.08)


def test_a_symmetry_moves_the_line_of_sight_and_the_cell_with_the_fields(parameters):
    run = replace(parameters, grid=Grid.create(4, (12, 16, 20)), direction=(0.48, -0.6, 0.64))
    distance = reference.compute_node_positions((4, 4, 4), np.array(run.grid.boxsize), 0) @ run.direction
    for seed in range(20):
        sample = Sample(distance[None], distance, run, "periodic")
        sample = augmentation.apply_random_symmetry(sample, np.random.default_rng(seed))
        gradient = np.mean(np.gradient(sample.target, *sample.run.grid.cell), (1, 2, 3))
        np.testing.assert_allclose(gradient, sample.run.direction)


def test_draws_cover_the_ranges_and_concentrate_on_the_typical_setting():
    ranges = {"density": Range(2e-5, 5e-4, 2e-3), "smoothing_radius": Range(7, 10, 30), "cellsize": Range(3, 4, 8)}
    coverage = Coverage(conventions=("recsym", "reciso"), geometries=("box", "survey"), **ranges)
    rng = np.random.default_rng(0)
    settings = [coverage.draw_setting(rng, max_density=1e-3) for _ in range(400)]
    for name, (low, _, high) in (ranges | {"density": (2e-5, 0, 1e-3)}).items():
        values = np.hstack([getattr(setting, name) for setting in settings])
        assert low <= values.min() < 1.2 * low and high / 1.2 < values.max() <= high
    assert 0.35 < np.mean([setting.smoothing_radius == 10 for setting in settings]) < 0.55
    assert len({(setting.geometry, setting.convention) for setting in settings}) == 4


def test_a_model_that_is_trained_on_surveys_accepts_them(tiny_suite, tmp_path, command):
    options = ["--geometry", "both", "--smoothing-radius", "8,20", "--cellsize", "4,6", "--density", 3e-4, "--bias", 2]
    assert command("train", tiny_suite, tmp_path / "a.safetensors", "--steps", 4, "--validations", 1, *options)[0] == 0
    card = lr.load_model(tmp_path / "a.safetensors").card
    assert card["valid"]["geometry"] == ["box", "survey"]
    assert card["valid"]["smoothing_radius"] == [7.84, 20.4]
    assert card["valid"]["cell size"] == [3.88, 6.18]
    assert ["survey" in row["setting"] for row in card["validation"]] == [False, True]


def test_draws_of_one_simulation_are_held_out_together(tiny_suite, tmp_path):
    paths = sorted(tiny_suite.glob("*.zarr"))
    for index, path in enumerate(list(paths)):
        lr.populate(lr.read_catalog(path), density=2e-4, seed=1, store=tmp_path / f"{index}.zarr")
        paths.append(tmp_path / f"{index}.zarr")
    training, (first, second) = split_pairs(Pairs(paths, 10**8), Coverage(), 0)
    assert (len(training), second - first) == (4, 3)


def test_training_learns_and_writes_a_card(tiny_suite, tmp_path, tmp_path_factory, command):
    torch.manual_seed(0)
    untrained = save_model(tmp_path_factory.mktemp("start") / "a.safetensors", GeneralNetwork(depth=2), EMPTY_CARD)
    out, options = tmp_path / "model.safetensors", ["--density", 3e-4, "--bias", 2, "--steps", 120, "--validations", 2]
    status, text, _ = command("train", tiny_suite, out, "--start", untrained.name, "--threads", 1, *options)
    card = lr.load_model(out).card
    standard, corrected = card["validation"][0]["r(0.3)"]
    assert status == 0
    assert corrected > standard + 0.04
    assert [entry["step"] for entry in card["history"]] == [60, 120]
    assert "valid for" in text
    assert list(tmp_path.iterdir()) == [out]

    halos = lr.read_catalog(next(tiny_suite.glob("*.zarr"))).select(3e-4)
    assert "delta_lin" in lr.correct(lr.reconstruct(halos.to_redshift_space(), bias=2, f=0.76), out)
    with pytest.raises(lr.InputError, match="space is real, not redshift"):
        lr.correct(lr.reconstruct(halos, bias=2), out)
    with pytest.raises(lr.InputError, match=r"exists.*overwrite"):
        lr.train(tiny_suite, out, steps=3, **OPTIONS)


def test_an_interrupted_run_resumes_to_the_same_weights(tiny_suite, tmp_path, monkeypatch):
    options = OPTIONS | {"tracer": "galaxies", "start": "galaxies-general", "steps": 6, "engine": lr.Threads(1)}
    clean = lr.train(tiny_suite, tmp_path / "clean.safetensors", **options)
    run_step, step_indices = Trainer.run_step, []

    def interrupt_fourth_step(self, sample):
        step_indices.append(self.completed_steps)
        if step_indices == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return run_step(self, sample)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "run_step", interrupt_fourth_step)
    out = tmp_path / "resumed.safetensors"
    with pytest.raises(KeyboardInterrupt):
        lr.train(tiny_suite, out, **options)
    with pytest.raises(lr.InputError, match="another training run"):
        lr.train(tiny_suite, out, **options | {"seed": 1})
    resumed = lr.train(tiny_suite, out, **options)
    assert step_indices == [0, 1, 2, 3, 3, 4, 5]
    torch.testing.assert_close(resumed.network().state_dict(), clean.network().state_dict())
    assert lr.train(tiny_suite, out, **options) == resumed
    assert len(step_indices) == 7


def test_names_may_have_any_letter_case():
    assert lr.Setting("Galaxies", space="Redshift", convention="RecIso") == lr.Setting("galaxies", convention="reciso")


def test_bad_pairs_are_refused_before_training(tiny_suite, tmp_path):
    first, second, _ = sorted(tiny_suite.glob("*.zarr"))
    halos, mismatched = lr.read_catalog(first), tmp_path / "mismatched.npz"
    columns = {name: getattr(halos, name) for name in ("position", "velocity", "mass", "boxsize", "redshift")}
    np.savez(mismatched, linear=lr.read_linear(second).values, **columns)
    for pairs, options, cause in (
        ([first], {}, "at least two simulations"),
        ([first, mismatched], {}, "mismatched.npz.*correlat"),
        (tiny_suite, {"density": 0.1}, "cannot select"),
        (tiny_suite, {"density": (1e-3, 1e-4)}, "low to high"),
        (tiny_suite, {"cellsize": 2}, "cells no larger"),
        (tiny_suite, {"network": "fast", "geometry": "both"}, "use the network general"),
        (Path("nowhere"), {}, "does not exist"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            lr.train(pairs, tmp_path / "a.safetensors", **OPTIONS | options)
    assert list(tmp_path.iterdir()) == [mismatched]
