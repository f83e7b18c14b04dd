"""The multipoles that `save_txt` writes in pypower and in pycorr."""

import re
from pathlib import Path

import numpy as np

from largerecon.errors import InputError
from largerecon.stats.exchange.poles import Pole, Poles
from largerecon.stats.multipoles.measurement import STATISTICS

_POLE_LABELS = {"power": r"p(\d+)\(k\)", "xi": r"corr(\d+)\(s\)"}
_SEPARATOR = re.compile(r"[\s,;]+")


def read_text_poles(path: Path) -> Poles:
    lines = [line.strip("#\t \"',;").lower() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    for statistic, pattern in _POLE_LABELS.items():
        if (start := next((index for index, line in enumerate(lines) if re.search(pattern, line)), None)) is not None:
            return _parse_table(statistic, lines[:start], lines[start], list(filter(None, lines[start + 1 :])))
    raise InputError("has no header with P0(k) or corr0(s): save multipoles with save_txt, or use make_multipoles")


def _parse_table(statistic: str, preamble: list[str], header: str, rows: list[str]) -> Poles:
    labels, axis = _SEPARATOR.split(header.replace('"', "")), STATISTICS[statistic]
    cells = [_SEPARATOR.split(row.replace('"', "")) for row in rows]
    if len(cells) < 2 or any(len(row) != len(labels) for row in cells):
        raise InputError(f"must have two or more rows, each with the header's {len(labels)} columns")
    columns = dict(zip(labels, np.array(cells).astype(complex).real.T, strict=True))
    centers = columns[f"{axis}mid"]
    if not np.allclose(np.diff(centers), width := np.ptp(centers) / (len(centers) - 1), rtol=1e-3):
        raise InputError("has bins of unequal widths, whose edges it does not state: use make_multipoles")
    edges = (centers[0] + width * (np.arange(len(centers) + 1) - 0.5)).round(9).clip(0)
    weights = columns.get("nmodes", np.diff(edges**3))
    poles = {
        int(match[1]): Pole(edges[:-1], edges[1:], columns[f"{axis}avg"], values, weights)
        for label, values in columns.items()
        if (match := re.fullmatch(_POLE_LABELS[statistic], label))
    }
    attrs = {
        name: float(match[1])
        for name, key in (("shot_noise", "shotnoise"), ("norm", "wnorm"))
        if (match := re.search(rf"^{key}[\s,;]*=[\s,;]*([-+.\de]+)$", "\n".join(preamble), re.MULTILINE))
    }
    return Poles(statistic, poles, attrs)
