"""The error for bad input, and the checks that every part shares."""

import math
import os
import re
from collections.abc import Collection, Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # one slash is enough, since `Path` has reduced s3://a to s3:/a


class InputError(ValueError):
    """The input cannot give a right result. The message names the cause, in one line."""


def parse_number(name: str, value: Any, *, above: float = -math.inf, minimum: float = -math.inf) -> float:
    """`value` as a finite float that is greater than `above` and no less than `minimum`."""
    try:
        result = float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}") from None
    if not math.isfinite(result):
        raise InputError(f"{name} must be finite, not {result}")
    if result <= above:
        expected = "positive" if above == 0 else f"above {above:g}"
        raise InputError(f"{name} must be {expected}, not {result:g}")
    if result < minimum:
        raise InputError(f"{name} must be at least {minimum:g}, not {result:g}")
    return result


def parse_integer(name: str, value: Any, *, minimum: int = 0) -> int:
    """`value` as a whole number no less than `minimum`."""
    if not parse_number(name, value, minimum=minimum).is_integer():
        raise InputError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def parse_range(name: str, value: Any) -> tuple[float, float]:
    """`value` as a minimum and a maximum that is not below it."""
    bounds = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else []
    if len(bounds) != 2:
        raise InputError(f"{name} must be a minimum and a maximum, not {value!r}")
    low, high = (parse_number(name, bound) for bound in bounds)
    if low > high:
        raise InputError(f"{name} must have its minimum first, not {low:g}, {high:g}")
    return low, high


def parse_choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """`value` in lower case, which must be one of `allowed`."""
    if not isinstance(value, str) or value.lower() not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value.lower()


def resolve_path(path: str | os.PathLike) -> Path:
    """A user's path, in a form that means the same to a worker in another directory."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path on a mounted filesystem, not a {type(path).__name__}")
    if _URL.match(str(path)):
        raise InputError(f"{path} is a URL: give a path on a mounted filesystem, and copy the data to or from there")
    return Path(path).expanduser().absolute()


def format_bytes(nbytes: float) -> str:
    """Decimal units, rounded up, so that a budget copied from a message is enough."""
    power = min(max(int(math.log10(max(nbytes, 1))) // 3, 2), 4)
    return f"{math.ceil(nbytes / 1000**power * 100) / 100:g} {'MGT'[power - 2]}B"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'{module} is needed ({error}): run pip install ".[{extra}]" in the largerecon checkout'
        ) from error
