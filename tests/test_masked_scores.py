from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import largerecon as lr
from largerecon.stats import fields

BINS = {"dk": 0.1, "kmax": 0.5}


def create_field(values, **attrs):
    return xr.DataArray(values.astype("f4"), dict.fromkeys("xyz", np.arange(32) * 5.0), ("x", "y", "z"), attrs=attrs)


@pytest.fixture(scope="module")
def inputs():
    """A survey's field that is NaN outside its mask, the truth, and a mask with two levels."""
    rng = np.random.default_rng(0)
    truth, noise = rng.standard_normal((2, 32, 32, 32))
    mask = np.zeros_like(truth)
    mask[4:20], mask[20:28] = 1, 0.5
    field = np.where(mask > 0, 2 * (truth + noise), np.nan)
    return create_field(field, geometry="survey", los="local", window="cic"), create_field(truth), create_field(mask)


def test_masked_white_noise_keeps_its_power_and_correlation(inputs):
    field, truth, mask = inputs
    score = lr.compare(field, truth, mask=mask, edges=[0.1, 0.6])
    assert (score.power_truth.item(), score.r.item(), score.transfer.item()) == pytest.approx(
        (125, 0.5**0.5, 8**0.5), rel=0.03
    )
    expected = lr.compare((field.fillna(0) * mask).drop_attrs(), truth * mask, **BINS)
    score = lr.compare(field, truth, mask=3 * mask.values, **BINS)
    np.testing.assert_allclose(score.power_cross, expected.power_cross / (18 / 32), rtol=1e-4)
    xr.testing.assert_allclose(
        lr.compare(field, truth, mask=mask > 0, **BINS), lr.compare(field, truth, mask=np.sign(mask), **BINS)
    )


def test_the_result_is_the_same_out_of_core(inputs, tmp_path, monkeypatch):
    field, truth, mask = inputs
    expected = lr.compare(field, truth, mask=mask, **BINS)
    xr.Dataset({"field": field, "mask": mask}).to_zarr(tmp_path / "a.zarr", consolidated=False, encoding={
        name: {"compressors": None, "chunks": (8, 16, 32)} for name in ("field", "mask")
    })  # fmt: skip
    stored = xr.open_zarr(tmp_path / "a.zarr", consolidated=False)
    plan_computation = fields.plan_computation

    def plan_over_budget_in_memory(*args, is_stored):
        plan = plan_computation(*args, is_stored=is_stored)
        return plan if is_stored else SimpleNamespace(memory=1, budget=0)

    monkeypatch.setattr(fields, "plan_computation", plan_over_budget_in_memory)
    score = lr.compare(stored.field, truth.chunk(16), mask=stored.mask, scratch=tmp_path, **BINS)
    xr.testing.assert_allclose(score, expected, rtol=1e-4)


def test_invalid_masks_are_refused(inputs):
    field, truth, mask = inputs
    for invalid_mask, cause in [
        (None, "give compare a mask"),
        (0 * mask, "not 0 everywhere"),
        (mask.where(mask > 0), "must be finite"),
        (mask + 1, "NaN or infinite values where mask is not 0"),
        (mask[:16], "different meshes"),
    ]:
        with pytest.raises(lr.InputError, match=cause):
            lr.compare(field, truth, mask=invalid_mask)
