"""Which columns make a table's weight, and by what formula."""

import re
from collections.abc import Callable
from functools import reduce

import numpy as np

from largerecon.errors import InputError
from largerecon.tables.masks import MASK_SUFFIX
from largerecon.tables.naming import ColumnFinder, Names, format_names, split_label
from largerecon.tables.presets import get_preset
from largerecon.tables.source import ReadOptions

Formula = Callable[..., np.ndarray]
_SDSS_FACTORS = ("WEIGHT_SYSTOT", "WEIGHT_CP", "WEIGHT_NOZ")
_EBOSS_TOTAL = "WEIGHT_ALL_NOFKP"
_FKP = "WEIGHT_FKP"
_WEIGHT_NAME = re.compile(
    r".*(?<!bit)weight(?!ed).*|(.*[_ ])?(wt|wgt|wght|fkp)s?([_ ].*)?"
    r"|w(_?(fkp|sys|comp|tot|all|cp|noz|rf|fc|zfail|star|see|col|veto|ang|rad).*)?"
)
# DESI's WEIGHT is the product of some of these, and the others are alternatives to them.
_DESI_FACTOR_NAME = re.compile(r"weight_(sys|comp|zfail|sn|rf|imlin|iip|pip|nt|ntile|ntmp|fkp)(_.*)?")


def _multiply(*factors: np.ndarray) -> np.ndarray:
    return reduce(np.multiply, factors[1:], factors[0].astype(float))


def _combine_boss(systot: np.ndarray, close_pair: np.ndarray, failure: np.ndarray, fkp: np.ndarray) -> np.ndarray:
    return _multiply(systot, close_pair.astype(float) + failure - 1, fkp)


def _combine_patchy(number_density: np.ndarray, veto: np.ndarray, fibre: np.ndarray) -> np.ndarray:
    return _multiply(veto, fibre) / (1 + 1e4 * number_density)


def is_weight_name(label: str) -> bool:
    return not label.endswith(MASK_SUFFIX) and bool(_WEIGHT_NAME.fullmatch(split_label(label)[0]))


def _find_preset_weights(survey: str, finder: ColumnFinder, is_randoms: bool | None) -> tuple[Names, Formula]:
    role = f"the weights of {survey}"
    if survey == "desi":
        return finder.require_columns(role, ("WEIGHT", _FKP)), _multiply
    if survey == "patchy":
        if (column_count := len(finder.dtypes)) not in (7, 8):
            raise InputError(
                f"has {column_count} columns, but Patchy's data have 8 and its randoms 7: "
                "name the weights with --columns weight=A,B"
            )
        *_, number_density, _, veto, fibre = finder.dtypes
        return finder.require_columns(role, (number_density, veto, fibre)), _combine_patchy
    if finder.match_labels(_EBOSS_TOTAL):
        if survey == "boss":
            raise InputError(f"has eBOSS's {_EBOSS_TOTAL}, which the preset boss would drop: give preset=eboss")
        return finder.require_columns(role, (_EBOSS_TOTAL, _FKP)), _multiply
    if is_randoms is None:
        is_randoms = not any(map(finder.match_labels, _SDSS_FACTORS))
    if survey == "boss" and is_randoms:
        return finder.require_columns(role, (_FKP,)), _multiply
    return finder.require_columns(role, (*_SDSS_FACTORS, _FKP)), _combine_boss if survey == "boss" else _multiply


def _find_default_weights(finder: ColumnFinder, used_names: Names) -> Names:
    """WEIGHT × WEIGHT_FKP, of which either may be absent. Any other weight column is an error."""
    total = finder.find_columns("weight") or ()
    names = total + (finder.require_columns("weight", (_FKP,)) if finder.match_labels(_FKP) else ())
    if finder.match_labels("u") and finder.match_labels("v"):  # u, v and w are a velocity
        used_names += tuple(finder.match_labels("w"))
    unused = [
        label
        for label, dtype in finder.dtypes.items()
        if label not in names + used_names and dtype.kind in "fiub" and is_weight_name(label)
        if not (total and _DESI_FACTOR_NAME.fullmatch(split_label(label)[0]))
    ]
    if not unused:
        return names
    remedy = f"name all factors, as in --columns weight={','.join([*unused[:5], *names])}, or none with weight="
    if any(map(finder.match_labels, (*_SDSS_FACTORS, _EBOSS_TOTAL))):
        remedy = "give preset= (--preset) as boss or eboss, which combine them differently, or use --columns weight=A,B"
    raise InputError(f"has weight columns that would not be used ({format_names(unused)}): {remedy}")


def find_weights(finder: ColumnFinder, options: ReadOptions, used_names: Names) -> tuple[Names, Formula]:
    """The weight's columns, which may be none, and its formula. `used_names` are the columns of other roles."""
    if "weight" in finder.assigned:
        return finder.find_columns("weight") or (), _multiply
    if survey := get_preset(options.preset).survey:
        return _find_preset_weights(survey, finder, options.is_randoms)
    return _find_default_weights(finder, used_names), _multiply
