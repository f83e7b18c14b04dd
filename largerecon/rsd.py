"""The shift of one tracer. It is branch-free arithmetic, so that every back end can compile it."""

from typing import TypeVar

import numpy as np

Value = TypeVar("Value", np.float32, np.ndarray)
Vector = tuple[Value, Value, Value]


def compute_shift(psi: Vector, direction: Vector, displacement_scale: Value, f: Value) -> Vector:
    """`displacement_scale` × Ψ + f (Ψ·r̂) r̂, for the unit vector r̂ = `direction`."""
    radial = f * (psi[0] * direction[0] + psi[1] * direction[1] + psi[2] * direction[2])
    return (
        displacement_scale * psi[0] + radial * direction[0],
        displacement_scale * psi[1] + radial * direction[1],
        displacement_scale * psi[2] + radial * direction[2],
    )
