"""A new format is one module and one entry of `FORMATS`."""

from pathlib import Path

import numpy as np
import pytest
from format_files import BOX, assert_columns_equal, assert_rejected, create_halos

import largerecon as lr
from largerecon.formats import registry
from largerecon.tables.columns import load_rows

DATA = create_halos()
PARAMETERS = {"nmesh": 16, "bias": 2, "f": 0.8}


@pytest.fixture
def toy_path(tmp_path):
    values = np.column_stack([DATA["position"] * 1e3, DATA["velocity"] / 2])
    (path := tmp_path / "halos.toy").write_bytes(b"TOY1" + np.float64(BOX * 1e3).tobytes() + values.tobytes())
    return path


def test_an_unregistered_format_is_rejected(toy_path):
    assert_rejected(toy_path, "unknown format")


@pytest.mark.parametrize("stream", [False, True])
def test_a_registered_format_is_read_streamed_reconstructed_and_shifted(toy_path, monkeypatch, stream):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(registry, "FORMATS", ["toy_format", *registry.FORMATS])
    catalog = lr.read_catalog(toy_path, redshift=1, stream=stream)
    assert catalog.lazy == stream and catalog.boxsize.tolist() == [BOX] * 3
    assert_columns_equal(catalog, DATA, ["position", "velocity"], rtol=1e-14)
    np.testing.assert_array_equal(load_rows(catalog.velocity, slice(70, 90)), DATA["velocity"][70:90])

    in_memory = lr.Catalog(DATA["position"], BOX, velocity=DATA["velocity"], redshift=1)
    actual, expected = (lr.reconstruct(tracers.to_redshift_space(), **PARAMETERS) for tracers in (catalog, in_memory))
    np.testing.assert_allclose(actual.delta_rec, expected.delta_rec, atol=1e-5)
    shifted_path = lr.write_shifted(catalog.to_redshift_space(), toy_path.parent / "out", randoms=1, **PARAMETERS)[0]
    assert_columns_equal(lr.read_catalog(shifted_path), DATA, ["velocity"])
