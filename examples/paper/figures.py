"""The paper's Figures 1 to 9, and the learning curves."""

from matplotlib.figure import Figure
from study import DENSITIES, FORWARD_FLOP, TRACERS

import largerecon as lr
from largerecon.plot import COLORS

METHODS = ("standard", "corrected")
NAMES = {"halos": "number-weighted halos", "halos-mass": "mass-weighted halos", "galaxies": "galaxies"}
BLUE = "#0072B2"


def create_panels(rows, columns):
    figure = Figure((4.2 * columns, 3.3 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plot_transfer_and_correlation(axes, scores, **style):
    """T(k) and r(k), with a legend on the second alone."""
    lr.plot.transfer(scores, axes[-2], **style).get_legend().remove()
    lr.plot.correlation(scores, axes[-1], **style)


def plot_spectra(axes, scores, **style):
    lr.plot.power(scores, axes[0], **style).get_legend().remove()
    plot_transfer_and_correlation(axes, scores, **style)


def plot_error_bands(axes, result, method, color):
    """One standard deviation between boxes, around T(k) and r(k)."""
    score, deviation = result[method], result.compute_deviation(method)
    for ax, name in zip(axes[-2:], ("transfer", "r"), strict=True):
        low, high = score[name] - deviation[name], score[name] + deviation[name]
        ax.fill_between(score.k, low, high, color=color, alpha=0.25, linewidth=0)


def plot_true_power(ax, score):
    ax.plot(score.k, score.power_truth, color="black", label="linear")
    ax.legend(handles=ax.lines[-1:], frameon=False)


def plot_halos(study):
    figure, rows = create_panels(2, 3)
    for axes, density in zip(rows, DENSITIES[::-1], strict=True):
        for tracer, linestyle in (("halos-mass", "-"), ("halos", "--")):
            result = study.evaluate(tracer, density, "real")
            for method in METHODS:
                label = f"{method}, {NAMES[tracer].split()[0]}"
                plot_spectra(axes, {label: result[method]}, color=COLORS[method], linestyle=linestyle)
                plot_error_bands(axes, result, method, COLORS[method])
        plot_true_power(axes[0], result["standard"])
        axes[1].set_title(f"halos in real space, n = {density:g}")
    return figure


def plot_mu_bins(study, tracers):
    figure, rows = create_panels(len(tracers), 2)
    for axes, tracer in zip(rows, tracers, strict=True):
        plot_transfer_and_correlation(axes, {method: study.evaluate(tracer).pool_boxes(method) for method in METHODS})
        plot_transfer_and_correlation(
            axes, {"corrected, real space": study.evaluate(tracer, space="real")["corrected"]}, color=BLUE
        )
        plot_error_bands(axes, study.evaluate(tracer, space="real"), "corrected", BLUE)
        axes[1].legend(frameon=False, fontsize="x-small")
        axes[0].set_title(f"{NAMES[tracer]}, n = 0.0005")
    return figure


def evaluate_mass_scatter(study):
    """The mass-weighted model's scores at each scatter, and the number-weighted model's on the same runs."""
    noisy = [
        study.evaluate("halos-mass", scatter=s, model="halos-mass", draws=1)["corrected"] for s in study.scale.scatters
    ]
    return noisy, study.evaluate("halos", draws=1)["corrected"]


def plot_mass_scatter(study):
    (figure, (axes,)), (noisy, number) = create_panels(1, 2), evaluate_mass_scatter(study)
    for ax, name, label in zip(axes, ("transfer", "r"), ("$T(k)$", "$r(k)$"), strict=True):
        for k in (0.1, 0.2, 0.3, 0.4):
            (line,) = ax.plot(
                study.scale.scatters, [score[name].sel(k=k) for score in noisy], "o-", markersize=3, label=f"k = {k}"
            )
            ax.axhline(number[name].sel(k=k), color=line.get_color(), linestyle=":")
        ax.set(xlabel="mass scatter [dex]", ylabel=label, ylim=(0, 1.4 if name == "transfer" else 1.02))
    axes[1].plot([], [], "k:", label="number-weighted")
    axes[1].legend(frameon=False, fontsize="small")
    return figure


def plot_galaxies(study):
    draw_count = study.scale.hod_draws
    figure, rows = create_panels(2, 3)
    for axes, density in zip(rows, DENSITIES[::-1], strict=True):
        result = study.evaluate("galaxies", density, "real", pairs=study.test[:1] * draw_count, draws=1)
        for method in METHODS:
            for draw in result.list_boxes(method):
                score = lr.pool([draw.isel(mu=index, drop=True) for index in range(3)])
                plot_spectra(axes, {method: score}, linewidth=1)
        axes[2].legend(handles=axes[2].lines[::draw_count], frameon=False)
        plot_true_power(axes[0], score)
        axes[1].set_title(f"{draw_count} HOD draws in real space, n = {density:g}")
    return figure


def plot_larger_box(study):
    figure, rows = create_panels(3, 2)
    side = study.scale.side
    for axes, tracer in zip(rows, TRACERS, strict=True):
        for pairs, size, linestyle in ((study.coarse, side, "-"), (study.large, study.scale.factor * side, ":")):
            for method in METHODS:
                score = study.evaluate(tracer, pairs=pairs)[method]
                plot_transfer_and_correlation(
                    axes, {f"{method}, {size:g} Mpc/h": score}, color=COLORS[method], linestyle=linestyle
                )
        for method in METHODS:
            plot_error_bands(axes, study.evaluate(tracer, pairs=study.coarse), method, COLORS[method])
        axes[0].set_title(NAMES[tracer])
    return figure


def plot_misspecified(matched, other, labels):
    figure, (axes,) = create_panels(1, 2)
    plot_transfer_and_correlation(axes, {"standard": matched["standard"]})
    plot_transfer_and_correlation(axes, {labels[0]: matched["corrected"]}, color=COLORS["corrected"])
    plot_transfer_and_correlation(axes, {labels[1]: other["corrected"]}, color=BLUE, linestyle="--")
    plot_error_bands(axes, matched, "standard", COLORS["standard"])
    plot_error_bands(axes, matched, "corrected", COLORS["corrected"])
    plot_error_bands(axes, other, "corrected", BLUE)
    return figure


def plot_other_hod(study):
    matched, other = (study.evaluate("galaxies", hod="z07", model=model) for model in (study.z07_model, "own"))
    return plot_misspecified(matched, other, ("Z07 model on Z07", "Z07AB model on Z07"))


def plot_halos_to_galaxies(study):
    matched, other = (study.evaluate("galaxies", model=model) for model in ("own", "halos"))
    return plot_misspecified(matched, other, ("galaxy model on galaxies", "halo model on galaxies"))


def plot_fisher(study):
    figure, (axes,) = create_panels(1, 3)
    for ax, tracer in zip(axes, TRACERS, strict=True):
        for density, linestyle in zip(DENSITIES, (":", "-"), strict=True):
            for method in METHODS:
                score = study.evaluate(tracer, density)[method]
                lr.plot.fisher({f"{method}, n = {density:g}": score}, ax=ax, color=COLORS[method], linestyle=linestyle)
        lr.plot.fisher({"truth": score.assign(r=score.r * 0 + 1)}, ax=ax).set_title(NAMES[tracer])
        ax.legend(frameon=False, fontsize="small")
    return figure


def plot_learning(study):
    figure, ((ax,),) = create_panels(1, 1)
    labels = {"paper": "the paper's network and recipe", "fast": "the fast network"}
    for network, model in study.learning.items():
        history = model.card["history"]
        step_tflop = 3 * FORWARD_FLOP[network] / 1e12  # the backward pass costs twice the forward one
        work = [entry["step"] * step_tflop for entry in history]
        ax.plot(work, [entry["r(0.3)"] for entry in history], "o-", label=labels[network])
    ax.axhline(model.card["validation"][0]["r(0.3)"][0], color=COLORS["standard"], label="standard")
    ax.set(xlabel="training work [TFLOP]", ylabel="validation $r(0.3)$")
    ax.legend(frameon=False, fontsize="small")
    return figure


FIGURES = {
    "figure1_halos": plot_halos,
    "figure2_halos_mu": lambda study: plot_mu_bins(study, ["halos-mass", "halos"]),
    "figure3_mass_scatter": plot_mass_scatter,
    "figure4_galaxies": plot_galaxies,
    "figure5_galaxies_mu": lambda study: plot_mu_bins(study, ["galaxies"]),
    "figure6_larger_box": plot_larger_box,
    "figure7_other_hod": plot_other_hod,
    "figure8_halos_to_galaxies": plot_halos_to_galaxies,
    "figure9_fisher": plot_fisher,
    "learning": plot_learning,
}
