"""Figures. Each function draws on the `ax` that it is given, or on a new one, and returns it.

A curve's argument is one result, or a mapping from labels to results. Other keywords go to matplotlib.
A result with a further dimension, such as `mock`, gives a curve for each index; `pool` gives their mean.
"""

from largerecon.plot.bao import bao_contours, bao_signal, bao_summary
from largerecon.plot.curves import COLORS, correlation, fisher, peak, power, transfer
from largerecon.plot.images import field_slice, overview

__all__ = [
    "COLORS",
    "bao_contours",
    "bao_signal",
    "bao_summary",
    "correlation",
    "field_slice",
    "fisher",
    "overview",
    "peak",
    "power",
    "transfer",
]
