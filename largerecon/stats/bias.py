"""The linear bias (Parker, Bayer and Seljak 2025, Eq. 2.5)."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import xarray as xr

from largerecon.checks.override import refuse_mismatches
from largerecon.cosmology import compute_fiducial_power
from largerecon.errors import InputError, parse_number
from largerecon.stats.fields import FieldLike, get_attrs, parse_fields
from largerecon.stats.options import FieldKeywords, SpectrumOptions
from largerecon.stats.spectra import compare, measure_power
from largerecon.stats.stacks import find_stack_dimension
from largerecon.stats.validation import LARGE_SCALE


def fit_bias(
    run: xr.Dataset,
    truth: FieldLike | None = None,
    *,
    kmax: float = 0.1,
    allow_mismatch: bool = False,
    **keywords: Unpack[FieldKeywords],
) -> float:
    """The b that best fits P_g − shot noise = b² P_linear over the modes below `kmax`.

    In redshift space the model is (b² + 2bf/3 + f²/5) P_linear, with the run's f. The run's own bias plays no part.
    truth: the linear field at the catalogue's redshift. Without it, the fiducial cosmology's spectrum is used.
    allow_mismatch: skip the checks that the truth has the run's redshift, and that it correlates with the run.
    """
    if isinstance(run, xr.Dataset) and run.attrs.get("geometry") == "survey":
        raise InputError(
            "the run is a survey's, with a catalogue of randoms, and fit_bias needs the power spectrum and shot noise "
            "of a periodic box: fit a box of the same tracers, or use an estimator for surveys"
        )
    if not isinstance(run, xr.Dataset) or "delta_g" not in run or "shot_noise" not in run.attrs:
        raise InputError("fit_bias needs the Dataset that reconstruct returns")
    dimension = find_stack_dimension(run.delta_g, truth)
    if dimension is not None:
        raise InputError(f"fit_bias takes one run, and this has the dimension {dimension}: fit each run before concat")
    f = run.attrs["f"]
    if run.attrs["space"] == "redshift" and not f:
        raise InputError("the run is in redshift space with f = 0: the fit needs the true f")
    bin_count = int(np.ceil(parse_number("kmax", kmax, above=0) * max(run.attrs["boxsize"]) / np.pi))
    options = SpectrumOptions(edges=np.linspace(0, kmax, bin_count + 1), **keywords)
    spectrum = measure_power(options, run.delta_g, compensate=True, shot_noise=True, allow_mismatch=allow_mismatch)
    has_modes = spectrum.modes.data > 0
    if truth is not None:
        parse_fields([run.delta_g, truth])  # raises if their meshes differ
        redshifts = [item["redshift"] for item in (run.attrs, get_attrs(truth)) if "redshift" in item]
        if len(redshifts) == 2 and abs(redshifts[0] - redshifts[1]) > 0.02:
            mismatch = f"the run is at z = {redshifts[0]:g} and the truth at z = {redshifts[1]:g}: see make_pair"
            refuse_mismatches([mismatch], allow_mismatch)
        if not allow_mismatch:
            compare(run.delta_g, truth, edges=[0, LARGE_SCALE], **keywords)  # raises for another simulation's truth
        options = replace(options, boxsize=run.attrs["boxsize"])
        linear = measure_power(options, truth, allow_mismatch=allow_mismatch).power.data[has_modes]
    elif "redshift" in run.attrs:
        linear = compute_fiducial_power(spectrum.k_mean.data[has_modes], run.attrs["redshift"])
    else:
        raise InputError("fit_bias needs the true field, or a catalogue that has its redshift")
    if not linear.any():
        raise InputError(f"the box has no linear power below k = {kmax:g}")
    modes = spectrum.modes.data[has_modes]
    ratio = np.sum(modes * spectrum.power.data[has_modes] * linear) / np.sum(modes * linear**2)
    if ratio <= f**2 / 5:
        raise InputError(f"the tracers have no clustering above shot noise below k = {kmax:g}")
    return float(np.sqrt(ratio - 4 * f**2 / 45) - f / 3)
