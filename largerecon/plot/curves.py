"""Spectra and scores as curves."""

from collections.abc import Mapping
from typing import Any

import xarray as xr
from matplotlib.axes import Axes

from largerecon.stats import bao_information

COLORS = {"tracers": "#56B4E9", "standard": "#6E6E6E", "corrected": "#D55E00", "truth": "black"}
K_LABEL = r"$k$ [$h\,$Mpc$^{-1}$]"
LINE_STYLES = ("-", "--", ":", "-.")
Results = xr.Dataset | Mapping[str, xr.Dataset]


def get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def to_mapping(results: Results) -> Mapping[str, xr.Dataset]:
    return {"": results} if isinstance(results, xr.Dataset) else results


def _draw_curves(
    curves: Mapping[str, xr.DataArray], x: str, ax: Axes | None, style: dict[str, Any], **labels: Any
) -> Axes:
    """One colour for each result, and one line style for each of its bins of μ or multipoles."""
    ax = get_axes(ax)
    for name, curve in curves.items():
        other = next((dim for dim in curve.dims if dim in ("mu", "ell")), None)
        options: dict[str, Any] = {"color": COLORS.get(name)}
        for index, part in enumerate([curve] if other is None else curve.transpose(other, ...)):
            detail = "" if other is None else f"{'μ' if other == 'mu' else 'ℓ'} = {float(part[other]):.2g}"
            options |= {
                "label": ", ".join(filter(None, (name, detail))),
                "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
            }
            for entry, values in enumerate(part.transpose(..., x).values.reshape(-1, part.sizes[x])):
                legend: dict[str, Any] = {"label": "_nolegend_"} if entry else {}  # a stack has one label
                options["color"] = ax.plot(part[x], values, **options | style | legend)[0].get_color()
    ax.set(**labels)
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False)
    return ax


def power(spectra: Results, ax: Axes | None = None, **style: Any) -> Axes:
    """P(k), from `power_spectrum` or `compare`. Multipoles, which can be negative, are drawn as k P(k)."""
    curves = {name: spectrum["power"] for name, spectrum in to_mapping(spectra).items()}
    if any("ell" in curve.dims for curve in curves.values()):
        curves = {name: curve * curve.k for name, curve in curves.items()}
        return _draw_curves(curves, "k", ax, style, xlabel=K_LABEL, ylabel=r"$k\,P_\ell(k)$ [$h^{-2}$Mpc$^2$]")
    return _draw_curves(curves, "k", ax, style, xlabel=K_LABEL, ylabel=r"$P(k)$ [$h^{-3}$Mpc$^3$]", yscale="log")


def transfer(scores: Results, ax: Axes | None = None, **style: Any) -> Axes:
    """T(k), from `compare`."""
    curves = {name: score["transfer"] for name, score in to_mapping(scores).items()}
    ax = _draw_curves(curves, "k", ax, style, xlabel=K_LABEL, ylabel="$T(k)$")
    ax.axhline(1, color="black", linewidth=0.6)
    return ax


def correlation(scores: Results, ax: Axes | None = None, **style: Any) -> Axes:
    """r(k), from `compare`."""
    curves = {name: score["r"] for name, score in to_mapping(scores).items()}
    return _draw_curves(curves, "k", ax, style, xlabel=K_LABEL, ylabel="$r(k)$", ylim=(0, 1.02))


def peak(functions: Results, ax: Axes | None = None, **style: Any) -> Axes:
    """s² ξ(s), from `correlation_function`, in which the BAO peak stands at about 100 Mpc/h."""
    curves = {name: function["xi"] * function.s**2 for name, function in to_mapping(functions).items()}
    return _draw_curves(curves, "s", ax, style, xlabel=r"$s$ [$h^{-1}$Mpc]", ylabel=r"$s^2\,\xi(s)$ [$h^{-2}$Mpc$^2$]")


def fisher(scores: Results, volume: float = 1e9, ax: Axes | None = None, **style: Any) -> Axes:
    """The Fisher information on the BAO scale below each k, from `compare`."""
    curves = {name: bao_information(score, volume) for name, score in to_mapping(scores).items()}
    return _draw_curves(curves, "k", ax, style, xlabel=r"$k_\mathrm{max}$ [$h\,$Mpc$^{-1}$]", ylabel=r"$F_{\ln s_0}$")
