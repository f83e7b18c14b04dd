"""Spectra, and the scores and forecasts that come from them."""

from largerecon.stats.bias import fit_bias
from largerecon.stats.correlation import correlation_function
from largerecon.stats.deconvolution import deconvolve
from largerecon.stats.fisher import bao_error, bao_information
from largerecon.stats.spectra import compare, pool, power_spectrum

__all__ = [
    "bao_error",
    "bao_information",
    "compare",
    "correlation_function",
    "deconvolve",
    "fit_bias",
    "pool",
    "power_spectrum",
]
