import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import map_coordinates
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

import largerecon as lr
from largerecon.cli import main
from largerecon.cosmology import compute_fiducial_power, interpolate_power, load_fiducial_table
from largerecon.mocks import scatter_mass, spectrum
from largerecon.mocks.settings import Settings

TINY = {"boxsize": 37.5, "nparticles": 24, "steps": 4}
ARGUMENTS = ["--boxsize", "37.5", "--nparticles", "24", "--steps", "4"]


@pytest.fixture(scope="module")
def box():
    return lr.simulate(boxsize=150, nparticles=96, seed=7, nmesh=64)


@pytest.fixture
def forbid_simulation(monkeypatch):
    """Call it to make any later simulation fail the test."""
    return lambda: monkeypatch.setattr(Settings, "evolve", lambda *_: pytest.fail("a simulation ran"))


def assert_same_columns(a, b):
    for name, column in {**a.columns, **a.extra}.items():
        np.testing.assert_array_equal(column, {**b.columns, **b.extra}[name])


def test_abundance_is_gadgets_and_masses_are_counts_of_particles(box):
    counts = box.halos.mass / (2.77537e11 * 0.3175 * (150 / 96) ** 3)
    np.testing.assert_allclose(counts, counts.round(), rtol=1e-5)
    assert counts.round().min() == 10
    for mass, density in {1.3e13: 3.18e-4, 3.3e13: 1.01e-4, 6.6e13: 3.76e-5}.items():
        assert (box.halos.mass >= mass).sum() / 150**3 == pytest.approx(density, rel=0.2)
    expected = spectrum.compute_abundance(load_fiducial_table(), lr.Cosmology(), 0.5, box.halos.mass.min())
    assert box.halos.density == pytest.approx(expected, rel=0.1)


def test_halos_are_linked_at_a_fifth_of_the_mean_spacing():
    settings, engine = Settings(**TINY), lr.Threads(1)
    particles, _, _ = settings.evolve(0, engine)
    fractions = np.column_stack([particles.points[axis] for axis in "xyz"]) / 2**32
    pairs = KDTree(fractions, boxsize=1).query_pairs(0.2 / 24, output_type="ndarray")
    _, labels = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (24**3, 24**3)), directed=False)
    sizes = np.sort(np.bincount(labels))[::-1]
    np.testing.assert_allclose(settings.run(0, engine)[0].mass / settings.particle_mass, sizes[sizes >= 10], rtol=1e-5)


def test_halos_come_heaviest_first_with_ties_in_no_spatial_order(box):
    assert (np.diff(box.halos.mass) <= 0).all()
    tied = box.halos.position[box.halos.mass == box.halos.mass.min()]
    assert abs(np.corrcoef(np.arange(len(tied)), tied.T)[0, 1:]).max() < 0.2


def test_the_linear_field_is_at_the_halos_redshift_and_aligned_with_them(box):
    power = lr.power_spectrum(box.linear, edges=np.arange(0.5, 1.2, 0.1))
    np.testing.assert_allclose(power.power, compute_fiducial_power(power.k_mean.values) * 0.76823**2, rtol=0.06)
    run = lr.reconstruct(box.halos, nmesh=64, bias=1.5, smoothing_radius=5)
    assert lr.compare(run.delta_rec, box.linear, edges=[0.05, 0.2]).r > 0.9
    # An offset between the two would turn the phases of their cross spectrum.
    cross = np.fft.fftn(run.delta_rec.values) * np.fft.fftn(box.linear.values).conj()
    k = np.array(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(64, 150 / 64)] * 3, indexing="ij"))
    k *= np.linalg.norm(k, axis=0) < 0.5
    offset = (k * cross.imag).sum((1, 2, 3)) / (k**2 * cross.real).sum((1, 2, 3))
    assert abs(offset).max() < 0.2


def test_halos_move_with_the_linear_flow(box):
    k = np.array(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(64, 150 / 64)] * 3, indexing="ij"))
    k2 = (k**2).sum(0)
    potential = np.fft.fftn(box.linear.values) * (k2 < 0.08**2) / np.where(k2, k2, 1)
    flow = np.fft.ifftn(1j * k * potential, axes=(1, 2, 3)).real * 100 * 1.32441 * 0.76290 / 1.5
    linear = np.array([map_coordinates(part, box.halos.position.T * 64 / 150, mode="grid-wrap") for part in flow]).T
    assert (linear * box.halos.velocity).sum() / (linear**2).sum() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("nparticles", [24, 27])
def test_a_seed_gives_the_same_bits_on_any_number_of_threads(nparticles):
    options = TINY | {"nparticles": nparticles}
    one, *others = (lr.simulate(**options, seed=1, engine=lr.Threads(n)) for n in (1, 2, 5))
    for other in others:
        assert_same_columns(one.halos, other.halos)
        xr.testing.assert_identical(one.linear, other.linear)
    assert abs(np.corrcoef(one.linear.values.ravel(), lr.simulate(**options, seed=2).linear.values.ravel())[0, 1]) < 0.5


def test_the_memory_projection_is_a_close_bound(box):
    settings = Settings(125, 80, steps=2)
    tracemalloc.start()
    settings.run(0, lr.Threads(1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.9 * settings.memory < peak < settings.memory + 4e6  # a transform's buffers count as the task's overhead
    assert Settings(1000, 640).memory < 19e9


def test_the_command_writes_a_store_that_is_kept(tmp_path, forbid_simulation, capsys):
    path, expected = tmp_path / "box.zarr", lr.simulate(**TINY, seed=3)
    assert main(["simulate", str(path), *ARGUMENTS, "--seed", "4"]) == 0
    assert main(["simulate", str(path), *ARGUMENTS, "--seed", "3", "--overwrite"]) == 0
    forbid_simulation()
    assert main(["simulate", str(path), *ARGUMENTS, "--seed", "3"]) == 0
    assert main(["simulate", str(path), *ARGUMENTS, "--seed", "4"]) == 2
    assert "other seed" in capsys.readouterr().err
    halos = lr.read_catalog(path)
    assert_same_columns(expected.halos, halos)
    assert (halos.space, halos.redshift, halos.attrs["seed"], halos.attrs["min_particles"]) == ("real", 0.5, 3, 10)
    xr.testing.assert_equal(xr.open_zarr(path).linear, expected.linear)
    np.testing.assert_allclose(expected.linear.x, np.arange(10) * 3.75)


def test_a_suite_resumes(tmp_path, monkeypatch):
    evolve, seeds_run = Settings.evolve, []

    def evolve_or_interrupt(self, seed, engine):
        seeds_run.append(seed)
        if len(seeds_run) == 2:
            raise KeyboardInterrupt
        return evolve(self, seed, engine)

    monkeypatch.setattr(Settings, "evolve", evolve_or_interrupt)
    command = ["simulate", str(tmp_path), *ARGUMENTS, "--seeds", "3-4,9", "--threads", "1"]
    assert (main(command), main(command)) == (130, 0)
    assert seeds_run == [3, 4, 4, 9]
    assert_same_columns(lr.read_catalog(tmp_path / "seed_0009.zarr"), lr.simulate(**TINY, seed=9).halos)


def test_a_suite_runs_on_a_cluster(tmp_path):
    from distributed import Client

    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
        paths = lr.simulate_suite(tmp_path, **TINY, seeds=range(3), engine=client, memory="2GB")
    assert_same_columns(lr.read_catalog(paths[2]), lr.simulate(**TINY, seed=2).halos)


@pytest.mark.mpi
def test_a_suite_runs_on_mpi_ranks(tmp_path):
    pytest.importorskip("mpi4py_fft")
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")):
        pytest.skip("mpiexec is absent")
    expected = lr.simulate(**TINY, seed=1).halos
    command = [sys.executable, "-m", "largerecon", "simulate", tmp_path, *ARGUMENTS, "--seeds", "0-2"]
    subprocess.run([mpiexec, "-n", "2", *command, "--engine", "mpi"], check=True, timeout=120)
    assert len(list(tmp_path.iterdir())) == 3
    assert_same_columns(lr.read_catalog(tmp_path / "seed_0001.zarr"), expected)


def test_sigma8_and_a_table_scale_the_field_with_no_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "camb", None)
    np.savetxt(tmp_path / "pk.txt", load_fiducial_table() * [1, 1.21])
    fiducial = lr.simulate(**TINY, seed=0).linear
    for option in ({"spectrum": tmp_path / "pk.txt"}, {"cosmology": lr.Cosmology(sigma8=1.1 * 0.834)}):
        np.testing.assert_allclose(lr.simulate(**TINY, seed=0, **option).linear, 1.1 * fiducial, atol=1e-5)
    with pytest.raises(lr.InputError, match=r"\[camb\]"):
        lr.simulate(**TINY, seed=0, cosmology=lr.Cosmology(omega_m=0.3))


def test_camb_gives_the_packaged_table_times_a_tilt():
    pytest.importorskip("camb")
    k = np.geomspace(0.005, 3, 50)
    ratio = interpolate_power(Settings(250, 160, cosmology=lr.Cosmology(n_s=1.0)).table, k) / compute_fiducial_power(k)
    pivot = 0.2  # roughly the k that σ₈ holds fixed
    np.testing.assert_allclose(ratio, (k / pivot) ** (1 - 0.9624), rtol=0.015)


def test_density_keeps_the_heaviest_and_is_checked_again_at_the_end(tmp_path):
    all_halos = lr.simulate(**TINY, seed=0).halos
    np.testing.assert_array_equal(lr.simulate(**TINY, seed=0, density=4e-4).halos.mass, all_halos.mass[:21])
    with pytest.raises(lr.InputError, match="beyond this resolution"):
        lr.simulate(tmp_path / "box.zarr", **TINY, seed=0, density=1.05 * all_halos.density)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"density": 5e-3}, "density of 0.005 is beyond this resolution"),
        ({"boxsize": 2000}, "no halo forms"),
        ({"spectrum": [[0.2, 1e3], [10, 1]]}, "covers k from 0.2 to 10"),
        ({"spectrum": [[0.01, 1e3], [3, 1]]}, "modes from 0.168 to 3.48"),
        ({"spectrum": [[10, 1], [0.01, 1e3]]}, "k rising"),
        ({"spectrum": [1, 2, 3]}, "rows of k and P"),
        ({"spectrum": "absent.txt"}, "absent.txt cannot be read"),
        ({"nparticles": 640, "boxsize": 1000, "memory": "8GB"}, r"need 16\.\d+ GB of memory"),
        ({"nparticles": 160**3}, "one side"),
        ({"boxsize": 250_000}, "kpc/h"),
        ({"boxsize": [100, 100, 200]}, "cube"),
        ({"seed": -1}, "seed"),
        ({"steps": 0}, "steps"),
        ({"redshift": float("nan")}, "redshift"),
        ({"cosmology": 0.3}, "Cosmology"),
        ({"cosmology": lr.Cosmology(h=67)}, "such as 0.67"),
        ({"nstep": 3}, "no option nstep"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, forbid_simulation, options, cause):
    forbid_simulation()
    with pytest.raises(lr.InputError, match=cause):
        lr.simulate(tmp_path / "box.zarr", **TINY | {"seed": 0} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seeds", [5, [], [1, 1], [0.5], "12"])
def test_bad_seeds_are_refused(tmp_path, seeds):
    with pytest.raises(lr.InputError, match="seed"):
        lr.simulate_suite(tmp_path, **TINY, seeds=seeds)


def test_mass_scatter_is_in_dex_and_reaches_mass_weights_only(box):
    noisy = scatter_mass(box.halos.select(weight="mass"), 0.3, seed=1)
    error = np.log10(noisy.mass / box.halos.mass)
    assert (error.mean(), error.std()) == pytest.approx((0, 0.3), abs=0.015)
    np.testing.assert_array_equal(noisy.weight, noisy.mass)
    assert scatter_mass(noisy, 0.4, seed=2).attrs["mass_scatter"] == pytest.approx(0.5)
    np.testing.assert_array_equal(scatter_mass(box.halos, 0.3, seed=1).mass, noisy.mass)
    weighted = lr.Catalog(box.halos.position, 150, np.arange(len(error)) + 1.0, mass=box.halos.mass)
    np.testing.assert_array_equal(scatter_mass(weighted, 0.3, seed=1).weight, weighted.weight)
