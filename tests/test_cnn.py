import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import xarray as xr

import largerecon as lr
from largerecon import correction
from largerecon.engine import Threads
from largerecon.grid import Grid
from largerecon.modes import Modes
from largerecon.networks import fast, general, modelfile, tiling
from largerecon.networks.base import TILE_PADDING
from largerecon.networks.fast import FastNetwork
from largerecon.networks.general import GeneralNetwork
from largerecon.networks.inference import predict_array
from largerecon.networks.paper import PaperNetwork
from largerecon.networks.parameters import RunParameters
from largerecon.networks.weights import SHIPPED

PARAMETERS = {"bias": 1.8, "f": 0.7629}
BINS = {"dk": 0.05, "kmax": 0.5}


def select_corner(halos, shape):
    """The halos in the corner of the box that a mesh of `shape` covers."""
    box = np.multiply(shape, 250 / 64)
    inside = halos.take((halos.position < box).all(1))
    return replace(inside, boxsize=box).to_redshift_space("z")


@pytest.fixture(scope="module")
def paper_model(tmp_path_factory):
    torch.manual_seed(0)
    return modelfile.save_model(
        tmp_path_factory.mktemp("model") / "paper.safetensors", PaperNetwork(), {"training": {}, "valid": {}}
    )


def test_the_correction_beats_standard_reconstruction(corrected, truth):
    before, after = (lr.compare(corrected[name], truth, **BINS) for name in ("delta_rec", "delta_lin"))
    assert (after.r > before.r - 0.005).all()
    assert after.r.sel(k=0.3) > before.r.sel(k=0.3) + 0.15
    np.testing.assert_allclose(after.transfer, after.r, atol=0.1)  # it is a conditional mean
    assert (corrected.delta_lin.dtype, corrected.model) == (np.float32, "halos")


def test_tiles_equal_one_pass_over_the_periodic_box(run):
    psi = run.displacement.sel(component="z").values
    distortion = -run.f / run.bias * (np.roll(psi, -1, 2) - np.roll(psi, 1, 2)) / (2 * 250 / 64)
    fields, network = np.stack([run.delta_rec, distortion]).astype("f4"), lr.load_model("halos-general").network()
    expected = predict_array(network, RunParameters.from_attrs(run.attrs), fields, boundary="periodic")
    np.testing.assert_allclose(lr.correct(run, "halos-general").delta_lin, expected, atol=1e-4)


def test_the_fast_network_reads_a_filtered_field_and_needs_an_axis(run):
    parameters, fast_model = RunParameters.from_attrs(run.attrs), lr.load_model("halos")
    factor = correction.compute_input_filter(4.0, parameters, Modes.from_grid(Grid.create(64, 250)))
    fields = np.stack([run.delta_rec, np.fft.irfftn(np.fft.rfftn(run.delta_rec) * factor)]).astype("f4")
    expected = predict_array(fast_model.network(), parameters, fields, boundary="periodic")
    np.testing.assert_allclose(lr.correct(run, fast_model).delta_lin, expected, atol=1e-4)
    with pytest.raises(lr.InputError, match="along a mesh axis"):
        lr.correct(run.assign_attrs(los=[0.6, 0.0, 0.8]), fast_model, allow_mismatch=True)


@pytest.mark.parametrize("cell", [3.0, 3.90625, 5.0, 8.0])
def test_the_receptive_radius_is_under_80(run, cell):
    parameters = RunParameters.from_attrs(run.attrs | {"boxsize": [64 * cell] * 3})
    network, fields = GeneralNetwork(), torch.zeros(2, 40, 40, 40, requires_grad=True)
    network(fields, parameters)[0, 0, 0].backward()
    planes = np.flatnonzero(fields.grad.abs().sum((0, 2, 3)))
    assert 55 < cell * np.ptp(planes) / 2 < 80


@pytest.mark.parametrize("bias", [1.5, 2.2])
def test_the_amplitude_follows_a_wrong_bias(halos, truth, run, bias):
    wrong = lr.reconstruct(halos.to_redshift_space(), bias=bias, f=0.7629)
    runs, ratios = [lr.correct(item, "halos-general") for item in (wrong, run)], {}
    for name in ("delta_rec", "delta_lin"):
        changed, expected = (lr.compare(item[name], truth, **BINS).transfer.sel(k=0.1) for item in runs)
        ratios[name] = float(changed / expected)
    assert ratios["delta_lin"] == pytest.approx(ratios["delta_rec"], rel=0.05)


def test_an_oblique_line_of_sight_is_corrected(halos, truth, run):
    corrected = lr.correct(run, "halos-general")
    run = lr.correct(lr.reconstruct(halos.to_redshift_space((1, -2, 2)), **PARAMETERS))
    oblique, along_z = (lr.compare(item.delta_lin, truth, **BINS).r.sel(k=0.3) for item in (run, corrected))
    assert oblique > along_z - 0.025


@pytest.mark.parametrize(
    ("shape", "chunks"), [((64, 40, 50), (32, 16, 64)), ((41, 35, 30), (23, 17, 19)), ((12, 7, 16), 5)]
)
def test_the_result_does_not_depend_on_chunks_or_tiles(halos, tmp_path, monkeypatch, shape, chunks):
    catalog = select_corner(halos, shape)
    expected = lr.correct(lr.reconstruct(catalog, **PARAMETERS), allow_mismatch=True).delta_lin
    monkeypatch.setattr(tiling, "CPU_TILES", (32,))
    lr.reconstruct(catalog, store=tmp_path / "a.zarr", chunks=chunks, **PARAMETERS)
    lr.correct(tmp_path / "a.zarr", allow_mismatch=True)
    assert expected.shape == shape
    assert expected.std() > 0.3
    np.testing.assert_allclose(xr.open_zarr(tmp_path / "a.zarr").delta_lin, expected, atol=1e-4)


def test_a_window_of_several_tiles_equals_one_tile(halos, tmp_path, monkeypatch, corrected):
    monkeypatch.setattr(tiling, "CPU_TILES", (32,))
    run = lr.reconstruct(halos.to_redshift_space(), store=tmp_path / "a.zarr", chunks=64, **PARAMETERS)
    np.testing.assert_allclose(lr.correct(run).delta_lin, corrected.delta_lin, atol=1e-4)


def test_a_repeated_box_gives_the_repeated_field(halos, corrected):
    position = halos.to_redshift_space().position
    double = lr.Catalog(np.concatenate([position, position + np.array([0, 250, 0])]), (250, 500, 250), redshift=0.5)
    result = lr.correct(lr.reconstruct(double, **PARAMETERS))
    np.testing.assert_allclose(result.delta_lin[:, 64:], corrected.delta_lin, atol=1e-4)


def test_a_line_of_sight_along_x_is_the_same_problem_transposed(halos, corrected):
    transposed = replace(halos, position=halos.position[:, [2, 0, 1]], velocity=halos.velocity[:, [2, 0, 1]])
    result = lr.correct(lr.reconstruct(transposed.to_redshift_space("x"), **PARAMETERS))
    np.testing.assert_allclose(result.delta_lin.values.transpose(1, 2, 0), corrected.delta_lin, atol=1e-3)


def test_the_filter_removes_the_linear_distortion_that_each_convention_leaves(run):
    attrs = run.attrs | {"f": 0.8, "bias": 2.0, "los": "x", "smoothing_radius": 10}
    k, modes = 2 * np.pi / 1000 * 3, Modes.from_grid(Grid.create(8, 1000.0))
    for convention, distortion in (("recsym", 0.4), ("reciso", 0.4 * (1 - np.exp(-50 * k**2)))):
        parameters = RunParameters.from_attrs(attrs | {"convention": convention})
        factor = correction.compute_input_filter(4, parameters, modes) * np.exp(8 * k**2)
        assert (factor[3, 0, 0], factor[0, 3, 0]) == pytest.approx((1 / (1 + distortion), 1), rel=1e-5)


def test_the_filter_only_smooths_in_real_space(run):
    parameters, modes = RunParameters.from_attrs(run.attrs | {"f": 0.0}), Modes.from_grid(Grid.create(8, 100.0))
    np.testing.assert_allclose(correction.compute_input_filter(4, parameters, modes), np.exp(-8 * modes.k2), rtol=1e-5)


def test_a_patch_is_padded_before_the_first_convolution_of_each_pair(paper_model, run):
    network, fields = paper_model.network(), np.random.default_rng(0).normal(size=(2, 20, 20, 20)).astype("f4")
    x = torch.from_numpy(fields)[None]
    for first, second in zip(network.layers[::2], network.layers[1::2], strict=True):
        x = second(first(torch.nn.functional.pad(x, [1] * 6)).relu()).relu()
    expected = network.head(x)[0, 0].numpy()
    output = predict_array(network, RunParameters.from_attrs(run.attrs), fields, boundary="zeros")
    np.testing.assert_allclose(output, expected, atol=1e-3 * expected.std())


def test_the_papers_network_is_as_described():
    network = PaperNetwork()
    assert sum(p.numel() for p in network.parameters()) == 3_182_721
    with torch.device("meta"):
        shapes = [PaperNetwork()(torch.zeros(2, 50, 50, 50), None, boundary).shape for boundary in ("zeros", "valid")]
    assert shapes == [(32, 32, 32), (14, 14, 14)]
    assert max(network.radius, FastNetwork().radius) <= TILE_PADDING


def test_the_papers_network_runs_seamlessly(halos, paper_model):
    run = lr.reconstruct(select_corner(halos, (10, 12, 8)), **PARAMETERS)
    fields = np.stack([run.delta_g, run.delta_rec])
    expected = predict_array(paper_model.network(), RunParameters.from_attrs(run.attrs), fields, boundary="periodic")
    np.testing.assert_allclose(lr.correct(run, paper_model).delta_lin, expected, atol=1e-3 * expected.std())


def test_patches_start_every_ten_nodes_and_are_averaged(halos, paper_model, monkeypatch, tmp_path):
    """A stub network returns its input plus each voxel's x index in the patch."""
    calls = []

    def forward(self, fields, run, boundary, slab_planes):
        calls.append((boundary, tuple(fields.shape)))
        return fields[1, 9:-9, 9:-9, 9:-9] + torch.arange(32.0)[:, None, None]

    monkeypatch.setattr(PaperNetwork, "forward", forward)
    run = lr.reconstruct(select_corner(halos, (44, 20, 20)), store=tmp_path / "a.zarr", chunks=16, **PARAMETERS)
    result = lr.correct(run, paper_model, patches=True, allow_mismatch=True)
    indices = (np.arange(44)[:, None] - np.arange(0, 44, 10)) % 44
    expected = np.mean(indices, 1, where=indices < 32)[:, None, None] + run.delta_rec.values
    np.testing.assert_allclose(result.delta_lin, expected, atol=1e-3)
    assert set(calls) == {("zeros", (2, 50, 50, 50))}
    with pytest.raises(lr.InputError, match="paper's zero-padded network"):
        lr.correct(run, "halos", patches=True, allow_mismatch=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"boxsize": [640.0] * 3}, "cell size is 10"),
        ({"redshift": 3.0}, "redshift is 3, not"),
        ({"density": 1e-2}, "density is 0.01"),
        ({"weighting": "mass"}, "weighting is mass, not number"),
        ({"smoothing_radius": 3.0}, "smoothing_radius is 3"),
        ({"bias": 0.2}, "bias is 0.2"),
        ({"f": 0.2}, "f is 0.2"),
        ({"randoms": 1.0}, "randoms is 1"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_a_remedy(run, change, cause):
    with pytest.raises(lr.InputError, match=f"{cause}.*largerecon simulate.*largerecon train.*allow_mismatch"):
        lr.correct(run.assign_attrs(change), "halos")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"redshift": None}, "halos"),
        ({"redshift": None, "f": 0.0, "space": "real"}, "halos-general"),
        ({"redshift": 1.0}, "halos-general"),
        ({"convention": "reciso"}, "halos-general"),
        ({"los": [0.6, 0.0, 0.8]}, "halos-general"),
    ],
)
def test_a_tracers_name_selects_the_model_that_fits(run, change, expected):
    assert modelfile.select_model("halos", RunParameters.from_attrs(run.attrs | change)).name == expected


def test_other_bad_input_is_refused(run):
    for bad, options, cause in (
        (run.drop_vars("displacement"), {"model": "halos-general"}, "has no displacement"),
        (run.assign_attrs(f=0.0), {}, "give the growth rate"),
        (run.isel(x=slice(32)), {}, "whole periodic mesh"),
        (run.drop_vars("delta_rec"), {}, "result of reconstruct"),
        (run.where(run.delta_rec < 5), {}, "NaN"),
        (run, {"model": "halo"}, "no model at"),
        (run, {"device": "tpu"}, "device must be"),
        (run, {"device": "cuda:99"}, "GPU"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            lr.correct(bad, **options)


def test_a_stores_correction_is_kept_unless_overwriting_is_asked(halos, tmp_path):
    store = tmp_path / "a.zarr"
    lr.reconstruct(select_corner(halos, (20, 20, 20)), store=store, **PARAMETERS)
    first = lr.correct(store, "halos", allow_mismatch=True).delta_lin.values
    with pytest.raises(lr.InputError, match=r"other model.*overwrite"):
        lr.correct(store, "galaxies", allow_mismatch=True)
    np.testing.assert_array_equal(lr.correct(store, "halos", allow_mismatch=True).delta_lin, first)
    assert abs(lr.correct(store, "galaxies", allow_mismatch=True, overwrite=True).delta_lin - first).max() > 0.01
    stale = xr.open_zarr(store)
    assert stale.model == "galaxies"
    lr.reconstruct(select_corner(halos, (20, 20, 20)), store=store, overwrite=True, bias=4, f=0.76)
    with pytest.raises(lr.InputError, match="replaced since"):
        lr.correct(stale, allow_mismatch=True)


def reconstruct_with_cluster(halos, member_count, **options):
    position = halos.to_redshift_space().position
    cluster = position[0] + np.random.default_rng(0).normal(size=(member_count, 3)) * [0.6, 0.6, 8]
    return lr.reconstruct(lr.Catalog(np.concatenate([position, cluster]), 250), **PARAMETERS, **options)


@pytest.mark.parametrize("model", ["halos", "galaxies"])
def test_a_rich_cluster_does_not_degrade_the_correction(halos, truth, model):
    field = lr.correct(reconstruct_with_cluster(halos, 200), model).delta_lin
    assert lr.compare(field, truth, **BINS).r.sel(k=0.3) > 0.65
    assert abs(field).max() < 8


@pytest.mark.parametrize("model", ["halos-general", "galaxies-general"])
def test_a_cluster_of_2000_tracers_does_no_harm(halos, truth, model):
    run = lr.correct(reconstruct_with_cluster(halos, 2000, allow_mismatch=True), model)
    standard, corrected = (lr.compare(run[name], truth, **BINS).r for name in ("delta_rec", "delta_lin"))
    assert (corrected > standard).all()


def test_an_impossible_field_is_refused_and_leaves_the_store_as_it_was(halos, tmp_path, monkeypatch):
    monkeypatch.setattr(correction, "MAX_ABS_DELTA_LIN", 1.0)
    run = reconstruct_with_cluster(halos, 200, store=tmp_path / "a.zarr")
    with pytest.raises(lr.InputError, match="use the model galaxies"):
        lr.correct(run, "halos")
    assert lr.open_run(tmp_path / "a.zarr").attrs == run.attrs


@pytest.mark.parametrize(
    ("model", "low", "high"), [("halos", 1.03, 2.8), ("halos-mass", 1.53, 3.71), ("galaxies", 1.07, 16.6)]
)
def test_shipped_models_accept_the_runs_that_they_were_released_for(model, low, high):
    valid = lr.load_model(model).card["valid"]
    assert valid["bias"][0] <= low < high <= valid["bias"][1]
    assert valid["density"][0] <= 2.85e-4 < 1.26e-3 <= valid["density"][1]


def test_the_meshes_of_a_run_in_memory_are_not_hashed_for_each_window(run, monkeypatch):
    pickled = []
    monkeypatch.setattr(
        "largerecon.networks.inference.InferenceTask.__getstate__", lambda self: pickled.append(self) or {}
    )
    lr.correct(run)
    assert not pickled


def test_a_task_carries_no_weights_and_the_callers_threads_are_kept(run):
    assert len(pickle.dumps(lr.load_model("halos"))) < 20_000
    before = torch.get_num_threads()
    lr.correct(run, engine=Threads(before + 1))
    assert torch.get_num_threads() == before


def test_damaged_model_files_are_refused(tmp_path):
    contents = (SHIPPED / "halos-general.safetensors").read_bytes()
    tensors, header = modelfile.read_tensors(SHIPPED / "halos-general.safetensors")
    header.pop("crc32c", None)

    def serialize(tensors, **change):
        return safetensors.torch.save(tensors, {"largerecon": json.dumps(header | change)})

    for content, cause in (
        (contents[:-100], "not a largerecon model"),
        (pickle.dumps(tensors), "not a largerecon model"),
        (safetensors.torch.save(tensors), "not a largerecon model"),
        (serialize(tensors, format_version=2), "format version 2"),
        (serialize(tensors, network={"kind": "general", "width": 10**6}), "damaged"),
        (serialize(tensors, network={"kind": "general", "depth": 10**9}), "padding of 20"),
        (serialize(tensors, card={}), "damaged"),
        (serialize(tensors, card={"training": {}, "valid": {"bias": [1]}}), "damaged"),
        (serialize(tensors | {"head.bias": torch.full((8,), np.nan)}), "NaN"),
    ):
        (tmp_path / "bad.safetensors").write_bytes(content)
        with pytest.raises(lr.InputError, match=cause):
            lr.load_model(tmp_path / "bad.safetensors")


def test_conditions_are_encoded_as_trained_models_expect(run):
    """A model file does not record this encoding, so a change would degrade every model without an error."""
    attrs = run.attrs | {"density": 6e-4 * np.exp(0.4), "f": 0.6, "bias": 2 * np.exp(-0.5)}
    for randoms, expected in ((40, 0.5), ("lattice", 0)):
        parameters = RunParameters.from_attrs(attrs | {"randoms": randoms})
        assert fast.encode_conditions(parameters) == pytest.approx([1, 0.5, -2, expected])
    attrs |= {"density": 5e-4 * np.e, "shot_noise": 2000 * np.e, "smoothing_radius": 10 * np.e, "randoms": 32}
    attrs |= {"convention": "reciso", "boxsize": [250, 250, 250 * np.e], "los": [0, 0.6, 0.8]}
    expected = [1 / 1.2, np.tanh(1), 0.6 * np.exp(0.5), 1, 1, -1, 2, 0, 0, 3, 0.5, np.tanh(1), 0, 0.8**4, -0.96, 1, 0]
    assert general.encode_conditions(RunParameters.from_attrs(attrs)) == pytest.approx(expected)
