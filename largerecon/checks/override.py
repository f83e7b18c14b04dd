"""The refusal of mismatched inputs, and its one override."""

from collections.abc import Iterable, Mapping
from typing import Any

from largerecon.errors import InputError

OVERRIDE_ATTRIBUTE = "allow_mismatch"


def refuse_mismatches(mismatches: Iterable[str], allow_mismatch: bool) -> dict[str, str]:
    """Raise `InputError` for the first mismatch. With `allow_mismatch`, return the attribute that records them all."""
    overridden = []
    for mismatch in mismatches:
        if not allow_mismatch:
            raise InputError(f"{mismatch}. To experiment anyway, set allow_mismatch=True (--allow-mismatch)")
        overridden.append(mismatch)
    return {OVERRIDE_ATTRIBUTE: "; ".join(overridden)} if overridden else {}


def refuse_overridden_result(attrs: Mapping[str, Any], allow_mismatch: bool) -> None:
    """A finished result that needed the override is returned only with it."""
    if OVERRIDE_ATTRIBUTE in attrs:
        refuse_mismatches([attrs[OVERRIDE_ATTRIBUTE]], allow_mismatch)
