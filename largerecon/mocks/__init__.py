"""Mock halos and galaxies, with the linear field that they grew from."""

from largerecon.mocks.elg import ELGHOD
from largerecon.mocks.galaxies import populate
from largerecon.mocks.halos import scatter_mass
from largerecon.mocks.hod import HOD
from largerecon.mocks.simulation import Simulation, simulate, simulate_suite

__all__ = ["ELGHOD", "HOD", "Simulation", "populate", "scatter_mass", "simulate", "simulate_suite"]
