"""The options that statistics share. The `TypedDict`s type a function's keywords, which it parses into the record."""

import os
from dataclasses import dataclass
from typing import Any, TypedDict

from numpy.typing import ArrayLike

from largerecon.errors import InputError


class EngineKeywords(TypedDict, total=False):
    memory: int | str | None
    engine: Any
    scratch: str | os.PathLike | None


ENGINE_KEYWORDS = EngineKeywords.__optional_keys__


class FieldKeywords(EngineKeywords, total=False):
    boxsize: ArrayLike | None
    los: ArrayLike | None


class SpectrumKeywords(FieldKeywords, total=False):
    dk: float | None
    kmax: float | None
    edges: ArrayLike | None
    mu: int | None


@dataclass(frozen=True)
class SpectrumOptions:
    """`power_spectrum` describes each field."""

    boxsize: ArrayLike | None = None
    los: ArrayLike | None = None
    memory: int | str | None = None
    engine: Any = None
    scratch: str | os.PathLike | None = None
    dk: float | None = None
    kmax: float | None = None
    edges: ArrayLike | None = None
    mu: int | None = None
    ells: ArrayLike | None = None


def parse_engine_keywords(edges: ArrayLike | None, keywords: EngineKeywords) -> SpectrumOptions:
    if unknown := keywords.keys() - ENGINE_KEYWORDS:
        raise InputError(f"there is no option {min(unknown)}: bins are given by edges")
    return SpectrumOptions(edges=edges, **keywords)
