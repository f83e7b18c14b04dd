"""Recover the initial density field from halo and galaxy catalogues."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `import largerecon` and `largerecon --help` cost nothing.
_EXPORTS = {
    "errors": ["InputError"],
    "cosmology": ["Cosmology"],
    "engine": ["Threads"],
    "engine.store": ["open_run"],
    "catalog": ["Catalog"],
    "catalog.linear": ["read_linear"],
    "catalog.reading": ["read_catalog", "read_survey"],
    "jobs.bao": ["measure_bao"],
    "jobs.catalog_power": ["catalog_power"],
    "jobs.correct": ["correct"],
    "jobs.cut_sky": ["make_cut_sky"],
    "jobs.reconstruct": ["displacement", "paint", "plan", "reconstruct"],
    "jobs.shifted_files": ["write_shifted"],
    "jobs.shifts": ["shifts"],
    "jobs.workflow": ["reconstruct_and_correct"],
    "mocks": ["ELGHOD", "HOD", "populate", "simulate", "simulate_suite"],
    "networks.modelfile": ["load_model"],
    "stats": [
        "bao_error",
        "bao_information",
        "compare",
        "correlation_function",
        "deconvolve",
        "fit_bias",
        "pool",
        "power_spectrum",
    ],
    "stats.bao.fit": ["fit_bao"],
    "stats.exchange": ["read_multipoles", "write_multipoles"],
    "stats.multipoles.combination": ["combine_multipoles"],
    "stats.multipoles.covariance": ["add_covariance"],
    "stats.multipoles.fields": ["measure_multipoles"],
    "stats.multipoles.measurement": ["make_multipoles"],
    "stats.multipoles.window_matrix": ["add_window_matrix"],
    "training.train": ["train"],
    "training.setting": ["Setting"],
    "training.pairs": ["make_pair"],
    "training.evaluation": ["evaluate"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("largerecon.plot")
    if name in _MODULES:
        return getattr(import_module(f"largerecon.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'largerecon' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plot"]
