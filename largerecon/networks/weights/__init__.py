"""The shipped models. Their names are here so that they are available without importing torch."""

from pathlib import Path

SHIPPED = Path(__file__).parent
TRACERS = ("halos", "halos-mass", "galaxies")
# A tracer's own model is specialised to the paper's setting, and this one serves every other run.
GENERAL_MODELS = {tracer: f"{tracer}-general" for tracer in TRACERS}
NAMES = (*TRACERS, *GENERAL_MODELS.values())
