"""Factors that the tests of whole results are too coarse to notice."""

import numpy as np
import pytest
import xarray as xr

import largerecon as lr
from largerecon.cosmology import compute_fiducial_power
from largerecon.stats import bias


@pytest.mark.parametrize(("z", "growth"), [(0, 1), (0.5, 0.76823)])
def test_the_fiducial_spectrum_has_sigma8_times_the_growth_factor(z, growth):
    k = np.geomspace(1e-3, 10, 2000)
    window = 3 * (np.sin(8 * k) - 8 * k * np.cos(8 * k)) / (8 * k) ** 3
    variance = np.trapezoid(k**2 * compute_fiducial_power(k, z) * window**2, k) / (2 * np.pi**2)
    assert variance**0.5 == pytest.approx(0.834 * growth, rel=2e-3)


def test_the_bias_fit_inverts_kaisers_monopole_exactly(monkeypatch):
    b, f, k = 1.1, 0.9, np.array([0.03, 0.06])
    power = (b**2 + 2 * b * f / 3 + f**2 / 5) * compute_fiducial_power(k, 0.5)
    spectrum = xr.Dataset({"power": ("k", power), "modes": ("k", [10, 40]), "k_mean": ("k", k)})
    monkeypatch.setattr(bias, "measure_power", lambda *_, **__: spectrum)
    assert lr.fit_bias(lr.paint(lr.Catalog([[1.0, 2, 3]], 500, redshift=0.5), nmesh=4, f=f)) == pytest.approx(b)
