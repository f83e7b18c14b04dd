"""Surveys that can be named: their weights, redshift ranges and reconstruction parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from largerecon.errors import parse_choice


@dataclass(frozen=True)
class Preset:
    survey: str
    zrange: tuple[float, float] | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)
    columns: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # for files without a header


def _create_desi_preset(zmin: float, zmax: float, f: float, bias: float, smoothing_radius: float) -> Preset:
    return Preset("desi", (zmin, zmax), {"bias": bias, "f": f, "smoothing_radius": smoothing_radius})


PRESETS = {
    "desi-bgs": _create_desi_preset(0.1, 0.4, f=0.682, bias=1.5, smoothing_radius=15.0),
    "desi-lrg": _create_desi_preset(0.4, 1.1, f=0.834, bias=2.0, smoothing_radius=15.0),
    "desi-elg": _create_desi_preset(0.8, 1.6, f=0.9, bias=1.2, smoothing_radius=15.0),
    "desi-qso": _create_desi_preset(0.8, 2.1, f=0.928, bias=2.1, smoothing_radius=30.0),
    "boss": Preset("boss"),
    "eboss": Preset("eboss"),
    "patchy": Preset("patchy", columns={"sky": (0, 1, 2)}),
}


def get_preset(name: str | None) -> Preset:
    return Preset("") if name is None else PRESETS[parse_choice("preset", name, PRESETS)]
