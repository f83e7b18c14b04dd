import hdf5plugin
import numpy as np
import pytest
import xarray as xr
import zarr
from format_files import assert_rejected, write_gadget_binary, write_gadget_hdf5
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.cli import main
from largerecon.grid import Grid
from largerecon.training.pairs import check_pair
from largerecon.training.pairs.resampling import resample

BOX, N, Z = 320.0, 32, 0.5
COSMOLOGY = lr.Cosmology(omega_m=0.3)
K = np.array(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(N, BOX / N)] * 3, indexing="ij"))
SITES = np.indices((N,) * 3).reshape(3, -1).T


def create_modes(seed):
    """Of a field at z = 0 that a mesh of 24³ holds whole."""
    noise = np.fft.fftn(np.random.default_rng(seed).normal(size=(N,) * 3))
    return 1.5 * noise * K.any(0) * (abs(K).max(0) < 11.5 * 2 * np.pi / BOX) * np.exp(-np.square(K).sum(0) * 20)


def sample_field(values, offset=0.0):
    return np.fft.ifftn(values * np.exp(1j * offset * K.sum(0))).real


def displace_lattice(seed, z, offset=0.0):
    """Zel'dovich particles from a lattice that starts at `offset`."""
    psi = [sample_field(1j * k * create_modes(seed) / np.maximum(np.square(K).sum(0), 1e-9), offset).ravel() for k in K]
    return (SITES * BOX / N + offset + COSMOLOGY.growth(z) * np.column_stack(psi)) % BOX


LINEAR = sample_field(create_modes(0))
HALOS = lr.Catalog(displace_lattice(0, Z), BOX, redshift=Z, omega_m=0.3)
TRUTH = LINEAR * COSMOLOGY.growth(Z)


def _write_bigfile(path, values):
    bigfile = pytest.importorskip("bigfile")
    with bigfile.File(str(path), create=True) as file, file.create_from_array("Field", 1 + values.ravel()) as block:
        block.attrs["ndarray.shape"], block.attrs["BoxSize"] = values.shape, [BOX] * 3


def _write_labelled(path, values):
    coords = dict.fromkeys("xyz", np.arange(N) * BOX / N)
    xr.DataArray(values, coords, tuple("xyz"), "delta").transpose("z", "x", "y").to_zarr(path, consolidated=False)


MESHES = {
    "a.npy": np.save,
    "a.npz": lambda path, values: np.savez(path, linear=values, other=values * 0, boxsize=BOX),
    "plain.zarr": zarr.save_array,
    "labelled.zarr": _write_labelled,
    "bigfile": _write_bigfile,
}


@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_is_grown_to_the_catalogues_redshift(tmp_path, name):
    MESHES[name](path := tmp_path / name, LINEAR)
    np.testing.assert_allclose(lr.read_linear(path, boxsize=BOX), LINEAR, atol=1e-6)
    pair = lr.make_pair(HALOS, path, nmesh=N, linear_redshift=0)
    np.testing.assert_allclose(pair.linear, TRUTH, atol=1e-6)
    assert pair.correlation > 0.9 and pair.linear.redshift == Z
    assert_rejected(path, "--linear-redshift", call=lambda path: lr.make_pair(HALOS, path, nmesh=N))
    assert_rejected(path, "too coarse", call=lambda path: lr.make_pair(HALOS, path, linear_redshift=0))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.tuples(*[st.integers(7, 16)] * 3), st.tuples(*[st.integers(-3, 3)] * 3), st.floats(-150, 150))
def test_resampling_keeps_long_waves_and_drops_short_ones(shape, wave, origin):
    def values(grid, numbers):
        nodes = np.meshgrid(*map(grid.get_coordinates, range(3)), indexing="ij")
        return np.cos(
            1 + sum(2 * np.pi * n * x / side for n, x, side in zip(numbers, nodes, grid.boxsize, strict=True))
        )

    old, new = Grid.create(24, [100, 150, 80], 3.0), Grid.create(shape, [100, 150, 80], origin)
    actual = resample(values(old, wave) + values(old, (1, 9, 0)), old, new)
    np.testing.assert_allclose(actual, values(new, wave), atol=1e-5)


TILED = np.ravel_multi_index([*(SITES // 8).T, *(SITES % 8).T], (4, 4, 4, 8, 8, 8))


@pytest.mark.parametrize(
    ("write", "ids", "z", "offset"),
    [
        (write_gadget_binary, np.arange(N**3), 127, 0),
        (write_gadget_binary, SITES @ [1, N, N**2], 5, 5),
        (write_gadget_binary, TILED, 127, 5),
        (lambda *args, **options: write_gadget_hdf5(*args, **options, version=2, **hdf5plugin.Blosc()), TILED, 127, 0),
    ],
    ids=["by rows", "x fastest", "by tiles", "Blosc"],
)
def test_initial_particles_give_the_field_with_no_window(tmp_path, write, ids, z, offset):
    order = np.random.default_rng(0).permutation(N**3)
    position = displace_lattice(0, z, offset)[order]
    data = {"position": position, "velocity": 0 * position, "id": ids[order] + 1}
    write(tmp_path / "ics", data, (1000, 20_000), z=z, box=BOX)
    np.testing.assert_allclose(lr.make_pair(HALOS, tmp_path, nmesh=N).linear, TRUTH, atol=5e-3 * TRUTH.std())


def test_a_catalogue_without_omega_m_takes_that_of_its_initial_particles(tmp_path):
    position = displace_lattice(0, 127)
    particles = {"position": position, "velocity": 0 * position, "id": 1 + np.arange(N**3)}
    path = write_gadget_hdf5(tmp_path / "ics", particles, z=127, box=BOX)
    pair = lr.make_pair(lr.Catalog(HALOS.position, BOX, redshift=Z), path, nmesh=N)
    assert pair.catalog.omega_m == 0.3 and pair.linear.std() == pytest.approx(TRUTH.std(), rel=1e-3)
    with pytest.raises(lr.InputError, match=r"omega_m is 0\.3, not the 0\.2"):
        lr.make_pair(lr.Catalog(HALOS.position, BOX, redshift=Z, omega_m=0.2), path, nmesh=N)


def test_particles_that_move_past_their_neighbours_are_located_by_id(tmp_path):
    q = SITES * BOX / N
    position = (
        q + [[15, 0, 0]] * np.sin(2 * np.pi * q[:, 1:2] / BOX) + displace_lattice(0, 9) - q
    )  # a shear has no divergence
    data = {"position": position % BOX, "velocity": 0 * q, "id": np.arange(N**3) + 1}
    actual = lr.make_pair(HALOS, write_gadget_binary(tmp_path / "ics", data, z=9, box=BOX), nmesh=N).linear
    np.testing.assert_allclose(actual, TRUTH, atol=5e-3 * TRUTH.std())


@pytest.mark.parametrize(("count", "z", "cause"), [(512, 99, "lattice"), (500, 99, "not a cube"), (512, 0, "z = 0")])
def test_other_particles_are_rejected(tmp_path, count, z, cause):
    position = np.random.default_rng(0).random((count, 3)) * BOX
    path = write_gadget_binary(
        tmp_path / "ics", {"position": position, "velocity": position, "id": np.arange(count)}, z=z, box=BOX
    )
    assert_rejected(path, cause, call=lambda path: lr.make_pair(HALOS, path, nmesh=8))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (sample_field(create_modes(1)), "same seed"),
        (-LINEAR, "does not correlate"),
        (LINEAR.T, r"order \(2, 1, 0\)"),
        (LINEAR.swapaxes(0, 1), r"order \(1, 0, 2\)"),
        (np.roll(LINEAR, 16, (0, 1, 2)), "160.0, 160.0, 160.0"),
        (np.roll(LINEAR, 1, 2), "offset"),
        (sample_field(create_modes(0), 5), "offset"),
        (LINEAR / 100, "redshift"),
        (LINEAR + 5, "mean"),
        (LINEAR * np.nan, "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_field_is_rejected_and_nothing_is_written(tmp_path, values, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.make_pair(HALOS, values, tmp_path / "pair.zarr", nmesh=N, linear_redshift=0)
    assert not any(tmp_path.iterdir())


def test_a_field_starts_at_the_corner_of_the_box_by_default():
    centred = lr.Catalog(HALOS.position - BOX / 2, BOX, origin=-BOX / 2, redshift=Z, omega_m=0.3)
    pair = lr.make_pair(centred, LINEAR, nmesh=N, linear_redshift=0)
    assert pair.linear.x[0] == -BOX / 2
    np.testing.assert_allclose(pair.linear, TRUTH, atol=1e-6)
    shifted = lr.make_pair(HALOS, sample_field(create_modes(0), 5), nmesh=N, linear_redshift=0, linear_origin=5)
    np.testing.assert_allclose(shifted.linear, TRUTH, atol=1e-5)


def test_the_command_writes_a_pair_that_reads_back(tmp_path):
    np.savez(catalog := tmp_path / "halos.npz", position=HALOS.position, boxsize=BOX, redshift=Z, omega_m=0.3)
    np.save(linear := tmp_path / "linear.npy", LINEAR)
    command = ["pair", str(catalog), str(linear), str(store := tmp_path / "pair.zarr"), "--linear-redshift", "0"]
    assert main([*command, "--nmesh", "24"]) == 0
    np.testing.assert_array_equal(lr.read_catalog(store).position, HALOS.position)
    assert lr.read_linear(store).std() == pytest.approx(TRUTH.std(), rel=1e-5)
    assert check_pair(lr.read_catalog(store), lr.read_linear(store)) > 0.9
    assert main([*command, "--nmesh", "16"]) == 2 and lr.read_linear(store).shape == (24,) * 3
    assert (
        main(["pair", str(store), str(linear), str(store), "--linear-redshift", "0", "--nmesh", "16", "--overwrite"])
        == 2
    )
    with pytest.raises(lr.InputError, match="is the input"):
        lr.make_pair(lr.read_catalog(catalog), lr.read_linear(store), store, nmesh=16, overwrite=True)
    assert main([*command, "--nmesh", "16", "--overwrite"]) == 0 and lr.read_linear(store).shape == (16,) * 3
