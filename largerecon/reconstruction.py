"""Standard reconstruction (Eisenstein et al. 2007), in the conventions of pyrecon, for a box or a survey."""

from typing import NamedTuple

import numpy as np

from largerecon.catalog.painting import ShiftedParticles
from largerecon.catalog.particles import Particles
from largerecon.engine.field import Field
from largerecon.errors import InputError
from largerecon.geometry import Geometry
from largerecon.line_of_sight import compute_inverse_k2
from largerecon.parameters import Parameters


class Solution(NamedTuple):
    delta_g: Field  # the tracers' contrast
    displacement: Field  # Ψ in Mpc/h


class Reconstruction(NamedTuple):
    delta_g: Field
    displacement: Field
    delta_rec: Field  # the estimate of the linear contrast


def solve_displacement(data: Particles, geometry: Geometry, parameters: Parameters) -> Solution:
    """The Zel'dovich displacement, Ψ = i k δ / k², of the smoothed matter contrast δ in real space."""
    delta_g, delta = geometry.selection.compute_contrasts(data, parameters, scale=1 / parameters.bias)
    delta = geometry.line_of_sight.remove_rsd(delta, parameters)
    displacement = delta.filter(compute_inverse_k2).compute_gradient("displacement")
    if not np.isfinite(displacement.max_abs_values).all():
        raise InputError(
            f"RSD iteration diverged for niterations={parameters.niterations}, f/bias={parameters.beta:g}; "
            "set niterations=None"
        )
    return Solution(delta_g, displacement)


def compute_shifted_contrast(
    name: str, data: Particles, displacement: Field, geometry: Geometry, parameters: Parameters
) -> Field:
    """(δ of the shifted data − δ of the shifted randoms) / b. Each moves by −Ψ − f (Ψ·r̂) r̂."""
    selection, line_of_sight, scale = geometry.selection, geometry.line_of_sight, 1 / parameters.bias
    shifted_data = ShiftedParticles(data, scale, line_of_sight.make_shift(parameters.f))
    shifted_randoms = ShiftedParticles(selection.randoms, -scale, line_of_sight.make_shift(parameters.randoms_f))
    return selection.paint_contrast(name, displacement, [shifted_data, shifted_randoms])


def reconstruct_standard(data: Particles, geometry: Geometry, parameters: Parameters) -> Reconstruction:
    delta_g, displacement = solve_displacement(data, geometry, parameters)
    delta_rec = compute_shifted_contrast("delta_rec", data, displacement, geometry, parameters)
    return Reconstruction(delta_g, displacement, delta_rec)
