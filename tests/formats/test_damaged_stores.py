import json
import pickle

import numcodecs.pickles
import numpy as np
import pytest
import xarray as xr
import zarr
from format_files import BOX, assert_rejected, create_halos

import largerecon as lr
from largerecon.catalog import stored

FIELD = xr.DataArray(
    np.random.default_rng(0).normal(size=(16,) * 3).astype("f4"), dict.fromkeys("xyz", np.arange(16) * BOX / 16)
)


@pytest.fixture
def store(tmp_path):
    data, path = create_halos(40), tmp_path / "pair.zarr"
    catalog = lr.Catalog(data["position"], BOX, mass=data["mass"])
    stored.write_stored_catalog(path, catalog, kind="pair", attrs={}, digest="a", linear=FIELD)
    return path


@pytest.fixture
def write_pickled(tmp_path, monkeypatch):
    """Makes an array of format 2 whose chunk is a pickle, and fails the test if that is ever loaded."""
    loaded = []
    monkeypatch.setattr(numcodecs.pickles.Pickle, "decode", lambda *_, **__: loaded.append(True))

    def write(path, shape, dims):
        array = {"zarr_format": 2, "shape": shape, "chunks": shape, "dtype": "|O", "fill_value": None, "order": "C"}
        array |= {"filters": [{"id": "vlen-utf8"}], "compressor": {"id": "pickle"}}
        path.mkdir(exist_ok=True)
        (path / "zarr.json").unlink(missing_ok=True)
        (path / ".zarray").write_text(json.dumps(array))
        (path / ".zattrs").write_text(json.dumps({"_ARRAY_DIMENSIONS": dims}))
        (path / ".".join("0" * len(shape))).write_bytes(pickle.dumps(0))

    yield write
    assert not loaded


def test_a_pickled_column_is_never_loaded(store, write_pickled):
    write_pickled(store / "mass", [40], ["row"])
    assert_rejected(store, "damaged")


def test_a_pickled_mesh_is_never_loaded(tmp_path, write_pickled):
    write_pickled(path := tmp_path / "mesh.zarr", [4, 4, 4], list("xyz"))
    assert_rejected(path, "pickled", call=lr.read_linear, boxsize=BOX)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("consolidated_only", [False, True])
def test_a_pickled_part_of_a_group_is_never_loaded(tmp_path, write_pickled, consolidated_only):
    zarr.create_group(path := tmp_path / "group.zarr", zarr_format=2)
    write_pickled(path / "linear", [4, 4, 4], list("xyz"))
    if consolidated_only:
        (path / "linear" / ".zattrs").unlink()
        zarr.consolidate_metadata(path)
        (path / "linear" / ".zarray").unlink()
    assert_rejected(path, call=lr.read_linear, boxsize=BOX)


@pytest.mark.parametrize(("chunk", "call"), [("position/c/0/0", lr.read_catalog), ("linear/c/0/0/0", lr.read_linear)])
def test_a_truncated_or_missing_chunk_is_rejected_when_the_store_is_opened(store, monkeypatch, chunk, call):
    monkeypatch.setattr(stored, "STREAM_THRESHOLD_BYTES", 0)
    (store / chunk).write_bytes((store / chunk).read_bytes()[:-5])
    assert_rejected(store, "truncated", call=call)
    (store / chunk).unlink()
    assert_rejected(store, "truncated", call=call)


def test_a_truncated_chunk_that_streams_is_named(store, monkeypatch):
    monkeypatch.setattr(stored, "STREAM_THRESHOLD_BYTES", 0)
    (store / "mass/c/0").write_bytes(bytes(5))
    assert_rejected(store, "mass", "truncated", call=lambda path: lr.read_catalog(path).select(1e-6))


@pytest.mark.parametrize("name", ["position", "mass"])
def test_an_excessive_stated_length_is_rejected_immediately(store, name):
    metadata = json.loads((file := store / name / "zarr.json").read_text())
    metadata["shape"][0] = 10**12
    file.write_text(json.dumps(metadata))
    assert_rejected(store, "damaged")


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_store_gives_a_pair_or_an_input_error(store):
    files, rng = sorted(file for file in store.rglob("*") if file.is_file()), np.random.default_rng(0)
    for trial, file in enumerate(files * 2):
        damaged = bytearray(clean := file.read_bytes())
        damaged[rng.integers(len(clean))] = rng.integers(256)
        file.write_bytes(damaged if trial < len(files) else clean[: rng.integers(len(clean))])
        try:
            lr.read_catalog(store), lr.read_linear(store).load()
        except lr.InputError as error:
            assert store.name in str(error)
        file.write_bytes(clean)
