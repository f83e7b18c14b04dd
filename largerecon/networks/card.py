"""A model's card: what it was trained on, where it is valid, and how it scored."""

import logging
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from largerecon.errors import InputError
from largerecon.networks.parameters import RunParameters

logger = logging.getLogger(__name__)
Card = Mapping[str, Any]  # the JSON of a model file
CELL_TOLERANCE = 0.03  # relative: a card accepts cells this far outside those that were trained on
Value = str | float | np.ndarray


def _get_constrained_values(run: RunParameters) -> dict[str, Value]:
    """The values that a card's `valid` constrains, without those that are unknown or have no effect on this run."""
    is_redshift_space = run.space == "redshift"
    values: dict[str, Value | None] = {
        "geometry": run.geometry,
        "line of sight": None if not run.f else "axis" if run.is_axis_aligned_box else "any",
        "space": run.space,
        "redshift": run.redshift,
        "density": run.density,
        # A survey's weights correct for its selection, so they do not show whether they include the masses.
        "weighting": None if run.is_survey and run.weighting == "other" else run.weighting,
        "bias": run.bias,
        "cell size": run.grid.cell,
        "smoothing_radius": run.smoothing_radius,
        "f": run.f if is_redshift_space else None,
        "convention": run.convention if is_redshift_space else None,
        "randoms": None if run.randoms == "lattice" else run.randoms,
    }
    return {name: value for name, value in values.items() if value is not None}


def _format_value(value: Value) -> str:
    return value if isinstance(value, str) else " × ".join(dict.fromkeys(f"{v:.4g}" for v in np.ravel(value)))


def _format_allowed(allowed: list) -> str:
    """`allowed` is a list of names, or the two ends of a range."""
    if all(isinstance(name, str) for name in allowed):
        return " or ".join(allowed)
    low, high = allowed
    return " to ".join(dict.fromkeys((f"{low:.4g}", f"{high:.4g}")))


def _is_allowed(value: Value, allowed: list) -> bool:
    if isinstance(value, str):
        return value in allowed
    tolerance = 1e-6 * np.abs(value)
    return bool(np.all((allowed[0] - tolerance <= value) & (value <= allowed[1] + tolerance)))


def find_mismatches(card: Card, run: RunParameters) -> list[str]:
    """A message for each parameter that is outside the card's valid ranges."""
    valid = card["valid"]
    mismatches = [
        f"{name} is {_format_value(value)}, not {_format_allowed(valid[name])}"
        for name, value in _get_constrained_values(run).items()
        if name in valid and not _is_allowed(value, valid[name])
    ]
    if run.f and run.niterations == 0:
        mismatches.append("niterations is 0, not converged")
    return mismatches


def _format_training_commands(run: RunParameters) -> str:
    """Commands that train a model for this run."""
    redshift = "Z" if run.redshift is None else f"{run.redshift:g}"
    boxsize = 64 * run.grid.cell.min()
    simulate = f"mocks --boxsize {boxsize:g} --nparticles 160 --nmesh 64 --redshift {redshift} --seeds 1-24"
    train = ["--tracer", "halos-mass" if run.weighting == "mass" else "halos", "--density", f"{run.density:.3g}"]
    train += ["--space", run.space, "--bias", f"{run.bias:g}", "--convention", run.convention]
    train += ["--smoothing-radius", f"{run.smoothing_radius:g}", "--start", "halos-general"]
    if np.ptp(run.grid.cell) > CELL_TOLERANCE * run.grid.cell.min():
        train += ["--cellsize", f"{run.grid.cell.min():g},{run.grid.cell.max():g}"]
    if not run.is_axis_aligned_box:
        train += ["--geometry", "survey"] if run.is_survey else ["--los", "any"]
    return f"largerecon simulate {simulate} && largerecon train mocks model.safetensors {shlex.join(train)}"


def check_run(model_name: str, card: Card, run: RunParameters, allow_mismatch: bool) -> list[str]:
    """Refuse a run that the model would correct wrongly. Returns the refusals that `allow_mismatch` overrides."""
    overridden = []
    if run.space == "redshift" and not run.f:
        message = "the catalogue is in redshift space but f is 0"
        if not allow_mismatch:
            raise InputError(f"{message}: give the growth rate as f= (--f)")
        overridden.append(message)
    if mismatches := find_mismatches(card, run):
        message = f"the model {model_name} does not fit this run: {'; '.join(mismatches)}"
        if not allow_mismatch:
            has_other_cell = any(mismatch.startswith("cell size") for mismatch in mismatches)
            remedy = "Reconstruct with a cellsize in that range, or train" if has_other_cell else "Train"
            raise InputError(
                f"{message}. {remedy} a model that fits (use --tracer galaxies for galaxies): "
                f"{_format_training_commands(run)}; or, to experiment, set allow_mismatch=True (--allow-mismatch)"
            )
        logger.warning(message)
    return overridden + mismatches


def format_card(card: Card) -> str:
    lines = ["trained on:", *(f"  {key}: {value}" for key, value in card["training"].items())]
    lines += ["valid for:", *(f"  {key}: {_format_allowed(allowed)}" for key, allowed in card["valid"].items())]
    for title in ("validation", "test"):
        if scores := card.get(title):
            lines.append(f"{title} scores, standard → corrected:")
            for score in scores:
                r, sigma = (" → ".join(f"{value:.3f}" for value in score[key]) for key in ("r(0.3)", "sigma"))
                lines.append(f"  {score['setting']}: r(0.3) {r}, BAO error {sigma} %")
    return "\n".join(lines)
