"""BAO fits."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from largerecon.plot.curves import COLORS, K_LABEL, Results, get_axes, to_mapping
from largerecon.stats.bao.result import MEASURED, get_scalar

CONTOUR_CHI2 = {2.30: 0.45, 6.18: 0.2}  # which hold 68% and 95% in two dimensions, and the opacity of each
ALPHA_PAIR = ["alpha_perp", "alpha_par"]


def _get_color(name: str, index: int) -> str:
    return COLORS.get(name, f"C{index}")


def bao_signal(fits: Results, ell: int = 0, ax: Axes | None = None) -> Axes:
    """The measured wiggles or peak with error bars, and the best fit, each less the fit's smooth part."""
    ax = get_axes(ax)
    for index, (name, fit) in enumerate(to_mapping(fits).items()):
        axis, color = "k" if "k" in fit.dims else "s", _get_color(name, index)
        curves = fit[["observed", "observed_error", "best_fit", "smooth"]].sel(ell=ell).dropna(axis)
        x = curves[axis].data
        scale, offset = x if axis == "k" else x**2, 0.15 * index * (x[1] - x[0])  # so that error bars do not coincide
        signal, model = (scale * (curves[key] - curves.smooth).data for key in ("observed", "best_fit"))
        style: dict = {"color": color, "markersize": 2.5, "elinewidth": 0.7, "alpha": 0.8}
        ax.errorbar(x + offset, signal, scale * curves.observed_error.data, fmt="o", **style)
        ax.plot(x, model, color=color, label=name)
    ax.axhline(0, color="black", linewidth=0.6)
    if axis == "k":
        ax.set(xlabel=K_LABEL, ylabel=rf"$k\,\Delta P_{ell}(k)$ [$h^{{-2}}$Mpc$^2$]")
    else:
        ax.set(xlabel=r"$s$ [$h^{-1}$Mpc]", ylabel=rf"$s^2\,\Delta\xi_{ell}(s)$ [$h^{{-2}}$Mpc$^2$]")
    return ax


def bao_contours(fits: Results, ax: Axes | None = None) -> Axes:
    """The 68% and 95% regions of α⊥ and α∥, from each fit's covariance. A fit that is no measurement has none."""
    ax, angles = get_axes(ax), np.linspace(0, 2 * np.pi, 200)
    for index, (name, fit) in enumerate(to_mapping(fits).items()):
        color, status = _get_color(name, index), get_scalar(fit, "status")
        ax.fill([], [], color=color, alpha=0.6, label=name if status == MEASURED else f"{name}: {status}".lstrip(": "))
        if status == MEASURED and "alpha_ap" in fit.parameter:
            pair = fit.sel(parameter=ALPHA_PAIR, parameter_2=ALPHA_PAIR)
            ellipse = np.linalg.cholesky(pair.covariance.data) @ [np.cos(angles), np.sin(angles)]
            for chi2, opacity in CONTOUR_CHI2.items():
                ax.fill(*(pair.value.data[:, None] + np.sqrt(chi2) * ellipse), color=color, alpha=opacity, linewidth=0)
    ax.axhline(1, color="black", linewidth=0.6)
    ax.axvline(1, color="black", linewidth=0.6)
    ax.set(xlabel=r"$\alpha_\perp$", ylabel=r"$\alpha_\parallel$")
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False)
    return ax


def bao_summary(fits: xr.Dataset) -> Figure:
    """For `measure_bao`'s fits: each multipole's signal and the contours, in a row for each redshift bin.

    `delta_lin` estimates the matter's contrast, so its signal is drawn at the amplitude of the standard fit.
    """
    row_count, ells = fits.sizes["zbin"], fits["ell"].data
    figure = Figure((4.2 * len(ells) + 3.6, 3.4 * row_count), layout="constrained")
    rows = figure.subplots(row_count, len(ells) + 1, squeeze=False, width_ratios=[1.2] * len(ells) + [1])
    for axes, zbin in zip(rows, fits.zbin.data, strict=True):
        by_method = {method: fits.sel({"zbin": zbin, "method": method}) for method in fits.method.data}
        bias = by_method["standard"].value.sel(parameter="bias").item()
        for name, fit in by_method.items():
            curves = fit[["observed", "observed_error", "best_fit", "smooth"]]
            by_method[name] = fit.assign(curves * (bias / fit.value.sel(parameter="bias").item()) ** 2)
        for ax, ell in zip(axes, ells, strict=False):
            bao_signal(by_method, ell, ax)
        bao_contours(by_method, axes[-1])
        axes[0].set_title("" if zbin == "all" else zbin.replace("-", " < z < "), loc="left")
    return figure
