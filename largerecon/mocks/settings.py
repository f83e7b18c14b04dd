"""The settings of a simulation: their validation, their memory estimate, and the run."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from largerecon.backends.points import POINT
from largerecon.catalog import Catalog
from largerecon.checks.override import refuse_mismatches
from largerecon.cosmology import Cosmology
from largerecon.engine import Engine
from largerecon.engine.in_place import Cube
from largerecon.engine.store import compute_fingerprint
from largerecon.errors import InputError, parse_integer, parse_number
from largerecon.grid import Grid
from largerecon.mocks import fof, gravity, halos, initial, spectrum

DEFAULT_CELLSIZE = 1000 / 256  # Mpc/h, of the linear field by default
LINKING_LENGTH = 0.2  # of the mean spacing
FIRST_SCALE_FACTOR = 0.1  # or a quarter of the last, if that is earlier
MAX_PARTICLES = 1625  # a side: their rows are numbered in 32 bits
ABUNDANCE_MARGIN = 1.3  # by which a run may find more halos than the mass function predicts


@dataclass(frozen=True, eq=False)
class Settings:
    """All that determines a simulation but its seed. `simulate` describes the fields."""

    boxsize: float
    nparticles: int
    redshift: float = 0.5
    cosmology: Cosmology = field(default_factory=Cosmology)
    spectrum: Any = None
    nmesh: Any = None
    steps: int = 10
    min_particles: int = 10
    density: float | None = None
    allow_mismatch: bool = False
    overridden: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if np.size(self.boxsize) != 1:
            raise InputError("a simulation is a cube: give one boxsize")
        if not isinstance(self.cosmology, Cosmology):
            raise InputError(f"cosmology must be a largerecon.Cosmology, not {self.cosmology!r}")
        if self.cosmology.h > 2:
            raise InputError(f"h is H₀ over 100 km/s/Mpc, such as 0.67, not {self.cosmology.h:g}")
        boxsize = float(Catalog(np.zeros((1, 3)), self.boxsize).require("boxsize", "a simulation")[0])
        nmesh = max(2, round(boxsize / DEFAULT_CELLSIZE)) if self.nmesh is None else self.nmesh
        checked = {
            "boxsize": boxsize,
            "nparticles": parse_integer("nparticles", self.nparticles, minimum=4),
            "redshift": parse_number("redshift", self.redshift, minimum=0),
            "spectrum": None if self.spectrum is None else spectrum.parse_table(self.spectrum),
            "nmesh": parse_integer("nmesh", nmesh, minimum=2),
            "steps": parse_integer("steps", self.steps, minimum=1),
            "min_particles": parse_integer("min_particles", self.min_particles, minimum=2),
            "density": None if self.density is None else parse_number("density", self.density, above=0),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.nparticles > MAX_PARTICLES:
            raise InputError(f"nparticles counts one side of the lattice, up to {MAX_PARTICLES}, not {self.nparticles}")
        if self.spectrum is not None:
            self._adopt_table_amplitude()

    def _adopt_table_amplitude(self) -> None:
        spectrum.check_range(self.spectrum, *self._k_range)
        sigma8 = spectrum.compute_sigma8(self.spectrum)
        mismatches = spectrum.find_amplitude_mismatches(sigma8, self.cosmology.sigma8)
        self.overridden.update(refuse_mismatches(mismatches, self.allow_mismatch))
        object.__setattr__(self, "cosmology", replace(self.cosmology, sigma8=float(f"{sigma8:.3g}")))

    @property
    def _k_range(self) -> tuple[float, float]:
        return 2 * np.pi / self.boxsize, 3**0.5 * np.pi * self.nparticles / self.boxsize

    @property
    def grid(self) -> Grid:
        """The mesh of the stored linear field."""
        return Grid.create(self.nmesh, self.boxsize)

    @property
    def particle_mass(self) -> float:
        return spectrum.CRITICAL_DENSITY * self.cosmology.omega_m * (self.boxsize / self.nparticles) ** 3

    @property
    def memory(self) -> int:
        """The bytes that `run` adds to its process at the peak."""
        count = self.nparticles**3
        catalog_bytes = 20 * count // self.min_particles  # 250 bytes a halo, while halos are measured and sorted
        mesh_bytes = 4 * gravity.count_mesh_floats(self.nparticles) + 8 * self.grid.size
        return (POINT.itemsize + 12) * count + mesh_bytes + catalog_bytes

    @cached_property
    def table(self) -> np.ndarray:
        """The linear spectrum. Raises if it does not cover the box, or cannot give the halos."""
        table = (
            spectrum.compute_default_table(self.cosmology, *self._k_range) if self.spectrum is None else self.spectrum
        )
        spectrum.check_range(table, *self._k_range)
        expected = spectrum.compute_abundance(
            table, self.cosmology, self.redshift, self.min_particles * self.particle_mass
        )
        if expected * self.boxsize**3 < 0.01 or (self.density or 0) > ABUNDANCE_MARGIN * expected:
            raise self._build_resolution_error(expected)
        return table

    def _build_resolution_error(self, reached_density: float) -> InputError:
        cause = "no halo forms at" if self.density is None else f"a density of {self.density:g} is beyond"
        return InputError(
            f"{cause} this resolution: {self.nparticles}³ particles in {self.boxsize:g} Mpc/h give a density of about "
            f"{reached_density:.2g} in halos of {self.min_particles} particles or more at z = {self.redshift:g}, "
            "so raise nparticles or shrink boxsize"
        )

    def build_attrs(self, seed: int) -> dict[str, Any]:
        """The parameters, as they are stored."""
        names = ("nparticles", "redshift", "nmesh", "steps", "min_particles", "density", "particle_mass")
        source = "cosmology" if self.spectrum is None else f"table {compute_fingerprint(self.spectrum.tolist())}"
        return {name: getattr(self, name) for name in names} | {
            "seed": seed,
            "boxsize": [self.boxsize] * 3,
            "cosmology": asdict(self.cosmology),
            "spectrum": source,
            "linking_length": LINKING_LENGTH,
            **self.overridden,
        }

    def evolve(self, seed: int, engine: Engine) -> tuple[gravity.Particles, np.ndarray, np.ndarray]:
        """The final particles, the linear field, and the force mesh's memory, which is then free."""
        n, last = self.nparticles, 1 / (1 + self.redshift)
        times = np.linspace(min(FIRST_SCALE_FACTOR, last / 4), last, self.steps + 1)
        particles, memory = (
            gravity.Particles.allocate(n, self.boxsize),
            np.empty(gravity.count_mesh_floats(n), np.float32),
        )
        delta, *scratch_cubes = (
            Cube(Grid.create(n, self.boxsize), engine, memory[i * Cube.count_floats(n) :]) for i in range(4)
        )
        initial.draw_field(delta, self.table, seed)
        linear = initial.resample_field(delta, self.nmesh, self.cosmology.growth(self.redshift))
        initial.displace_particles(particles, delta, scratch_cubes, self.cosmology, times[0])
        gravity.evolve_particles(particles, memory, self.cosmology, times, engine)
        return particles, linear, memory

    def run(self, seed: int, engine: Engine) -> tuple[Catalog, np.ndarray]:
        """The halos and the linear field."""
        particles, linear, memory = self.evolve(seed, engine)
        groups = fof.find_groups(particles.points, LINKING_LENGTH / self.nparticles, self.min_particles, memory, engine)
        halo_count = len(groups.starts) - 1
        if halo_count < max(1, (self.density or 0) * self.boxsize**3):
            raise self._build_resolution_error(halo_count / self.boxsize**3)
        columns: dict[str, Any] = halos.measure_halos(particles, groups, self.particle_mass, self.redshift, seed)
        columns["extra"] = {"concentration": columns.pop("concentration")}
        catalog = Catalog(
            **columns,
            boxsize=self.boxsize,
            redshift=self.redshift,
            space="real",
            omega_m=self.cosmology.omega_m,
            attrs=self.build_attrs(seed),
        )
        return catalog.select(self.density), linear
