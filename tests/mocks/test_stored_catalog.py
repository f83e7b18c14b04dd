import numpy as np
import pytest
import xarray as xr

import largerecon as lr
from largerecon.catalog import stored

STORE_KEYWORDS = {"kind": "pair", "attrs": {"answer": 42}, "digest": "first"}


@pytest.fixture
def catalog():
    rng = np.random.default_rng(0)
    position, extra = rng.random((50, 3)) * 60 - 10, {"concentration": rng.random(50), "host": np.arange(50)}
    metadata = {"origin": -10, "redshift": 0.8, "space": "redshift", "los": "y", "omega_m": 0.3}
    return lr.Catalog(position, [60, 70, 80], rng.random(50).astype(">f4"), extra=extra, attrs={"by": "me"}, **metadata)


@pytest.fixture
def linear():
    shape = {"x": 40, "y": 7, "z": 8}
    axes = {name: np.arange(n) * side / n - 10 for (name, n), side in zip(shape.items(), (60, 70, 80), strict=True)}
    return xr.DataArray(np.random.default_rng(1).random((40, 7, 8), np.float32), axes)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_catalog_round_trips(tmp_path, catalog, linear, monkeypatch, stream):
    monkeypatch.setattr(stored, "STREAM_THRESHOLD_BYTES", 0 if stream else 10**6)
    stored.write_stored_catalog(tmp_path, catalog, linear=linear.chunk(9) if stream else linear, **STORE_KEYWORDS)
    loaded = lr.Catalog(**stored.read_stored_catalog(tmp_path))
    assert loaded.lazy == stream
    for name in ("position", "weight", "velocity", "boxsize", "origin", "redshift", "space", "los", "omega_m"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(catalog, name))
    for name, column in catalog.extra.items():
        np.testing.assert_array_equal(loaded.extra[name], column)
    assert (loaded.attrs["by"], loaded.attrs["answer"]) == ("me", 42)
    xr.testing.assert_allclose(stored.read_stored_linear(tmp_path), linear)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path).position, catalog.position)


def test_a_store_is_replaced_only_when_asked_and_then_wholly(tmp_path, catalog, linear):
    assert stored.get_store_state(tmp_path, **STORE_KEYWORDS) == "new"
    stored.write_stored_catalog(tmp_path, catalog, linear=linear, **STORE_KEYWORDS)
    assert stored.get_store_state(tmp_path, **STORE_KEYWORDS) == "finished"
    other, bare = STORE_KEYWORDS | {"digest": "second", "attrs": {"answer": 43}}, lr.Catalog(catalog.position[:5])
    stored.write_stored_catalog(tmp_path, bare, **STORE_KEYWORDS)
    with pytest.raises(lr.InputError, match="other answer"):
        stored.write_stored_catalog(tmp_path, bare, **other)
    with pytest.raises(lr.InputError, match="is a store of kind 'pair'"):
        stored.get_store_state(tmp_path, **other | {"kind": "galaxies"}, overwrite=True)
    assert len(stored.read_stored_catalog(tmp_path)["position"]) == 50
    stored.write_stored_catalog(tmp_path, bare, **other, overwrite=True)
    assert list(xr.open_zarr(tmp_path).data_vars) == ["position"]
    with pytest.raises(lr.InputError, match="no linear field"):
        stored.read_stored_linear(tmp_path)


def test_an_interrupted_store_is_unreadable_until_it_is_finished(tmp_path, catalog, linear, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(stored, "read_block", interrupt)
        with pytest.raises(KeyboardInterrupt):
            stored.write_stored_catalog(tmp_path, catalog, linear=linear, **STORE_KEYWORDS)
    assert stored.get_store_state(tmp_path, **STORE_KEYWORDS) == "begun"
    assert not xr.open_zarr(tmp_path).data_vars
    with pytest.raises(lr.InputError, match="unfinished"):
        stored.read_stored_catalog(tmp_path)
    stored.write_stored_catalog(tmp_path, catalog, linear=linear, **STORE_KEYWORDS)
    xr.testing.assert_allclose(stored.read_stored_linear(tmp_path), linear)


def test_other_files_are_not_modified(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(lr.InputError, match="not a largerecon store"):
        stored.get_store_state(tmp_path, **STORE_KEYWORDS, overwrite=True)
    with pytest.raises(lr.InputError, match="not a writable directory"):
        stored.get_store_state(tmp_path / "notes.txt" / "box.zarr", **STORE_KEYWORDS)
    with pytest.raises(lr.InputError, match="cannot be called 'x'"):
        stored.write_stored_catalog(
            tmp_path / "new", lr.Catalog(np.ones((2, 3)), extra={"x": np.ones(2)}), **STORE_KEYWORDS
        )
    assert [entry.name for entry in tmp_path.iterdir()] == ["notes.txt"]
