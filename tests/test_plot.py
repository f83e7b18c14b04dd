import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import largerecon as lr


def test_curves_are_drawn_on_the_axes_given_with_labels(run, truth):
    score = lr.compare(run.delta_rec, truth, dk=0.05, kmax=0.5, mu=2)
    xi = lr.correlation_function(run.delta_rec)
    poles = lr.power_spectrum(run.delta_rec, ells=(0, 2))
    for draw, result, expected in (
        (lr.plot.correlation, score, score.r[:, 0]),
        (lr.plot.transfer, score, score.transfer[:, 0]),
        (lr.plot.power, score, score.power[:, 0]),
        (lr.plot.power, poles, poles.k * poles.power[:, 0]),
        (lr.plot.peak, xi, xi.s**2 * xi.xi),
        (lr.plot.fisher, score, lr.bao_information(score)),
    ):
        ax = Figure().subplots()
        assert draw({"standard": result}, ax=ax) is ax
        np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)
        assert "Mpc" in ax.get_xlabel()
        assert ax.get_legend().get_texts()[0].get_text().startswith("standard")


def test_a_slice_has_the_first_remaining_axis_horizontal(run):
    ax = lr.plot.field_slice(run.delta_rec, "x", at=8.0, thickness=2, ax=Figure().subplots())
    np.testing.assert_allclose(ax.collections[0].get_array(), run.delta_rec.values[2:4].mean(0).T)
    assert ax.get_xlabel().startswith("$y$")


def test_a_stack_gives_a_curve_for_each_mock_and_no_image(run, truth):
    stack = xr.concat([run.delta_rec, run.delta_g], "mock")
    score, binned = (lr.compare(stack, truth, dk=0.05, kmax=0.5, mu=mu) for mu in (None, 2))
    for draw, result, label_count in (
        (lr.plot.power, lr.power_spectrum(stack, ells=(0, 2)), 2),
        (lr.plot.peak, lr.correlation_function(stack, shot_noise=0, smax=20), 1),
        (lr.plot.fisher, score, 1),
        (lr.plot.power, score, 1),
        (lr.plot.correlation, binned, 2),
    ):
        ax = draw({"a": result}, ax=Figure().subplots())
        assert (len(ax.lines), len(ax.get_legend().get_texts())) == (2 * label_count, label_count)
        assert len({line.get_color() for line in ax.lines}) == 1
    np.testing.assert_allclose(ax.lines[1].get_ydata(), binned.r.isel(mock=1, mu=0))
    for draw in (lr.plot.field_slice, lambda field: lr.plot.overview({"a": field}, {"a": score})):
        with pytest.raises(lr.InputError, match="dimension mock"):
            draw(stack)
