"""The options of a fit that do not depend on the measurement's values, so that a job can check them before it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from largerecon.errors import InputError, parse_choice, parse_number
from largerecon.mocks.spectrum import parse_table
from largerecon.stats.bao.model import Prior
from largerecon.stats.binning import parse_ells

FIT_KEYWORDS = ("spectrum", "rd", "priors", "ells", "kmin", "kmax", "smin", "smax")
DAMPINGS = ("sigma_par", "sigma_perp", "sigma_s")
RD_RANGE = (70.0, 130.0)  # Mpc/h; the same length in Mpc is about 147


@dataclass(frozen=True)
class FitOptions:
    """None stands for the default."""

    table: np.ndarray | None
    rd: float | None
    priors: Mapping[str, Prior]
    ells: list[int] | None
    low: float | None
    high: float | None

    @classmethod
    def parse(cls, axis: str, given: Mapping[str, Any]) -> Self:
        """From `fit_bao`'s arguments that `FIT_KEYWORDS` names. `axis` is "k" or "s"."""
        given = {name: value for name, value in given.items() if value is not None}
        names, ells = (f"{axis}min", f"{axis}max"), sorted(set(parse_ells(given.get("ells", 0))))
        if unused := given.keys() & {"kmin", "kmax", "smin", "smax"} - set(names):
            raise InputError(f"{min(unused)} does not apply to bins of {axis}: give {' and '.join(names)}")
        low, high = (parse_number(name, given[name], minimum=0) if name in given else None for name in names)
        if low is not None and high is not None and low >= high:
            raise InputError(f"{names[0]}={low:g} must be below {names[1]}={high:g}")
        if ells[0] != 0 or ells[-1] > 4:
            raise InputError(f"ells must be 0, with or without 2 and 4, not {ells}")
        table = parse_table(given["spectrum"]) if "spectrum" in given else None
        rd = _parse_rd(given["rd"], table is not None) if "rd" in given else None
        return cls(table, rd, _parse_priors(given.get("priors", {})), ells if "ells" in given else None, low, high)


def _parse_rd(value: Any, has_spectrum: bool) -> float:
    if not has_spectrum:
        raise InputError("rd is the sound horizon of spectrum: give that too, or neither for a packaged template")
    if not RD_RANGE[0] <= (rd := parse_number("rd", value)) <= RD_RANGE[1]:
        raise InputError(f"rd must be in Mpc/h, which is about 100, not {rd:g}")
    return rd


def _parse_priors(priors: Any) -> dict[str, Prior]:
    if not isinstance(priors, Mapping) or any(np.shape(values) != (2,) for values in priors.values()):
        raise InputError(f"priors must map names to a mean and a standard deviation, not {priors!r}")
    return {
        parse_choice("a key of priors", name, DAMPINGS): Prior(
            parse_number(name, center, minimum=0), parse_number(f"the width of {name}", width, above=0)
        )
        for name, (center, width) in priors.items()
    }
