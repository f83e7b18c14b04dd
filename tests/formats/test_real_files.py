"""Files that other people's codes wrote."""

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from format_files import assert_rejected

import largerecon as lr
from largerecon.cli import main
from largerecon.cosmology import compute_desi_efunc
from largerecon.tables.fiducial import create_distances
from largerecon.training.pairs import check_pair


@pytest.fixture
def files(shared):
    return shared / "files"


def test_an_nbody_pair(files):
    pytest.importorskip("bigfile")
    halos = lr.read_catalog(files / "nbody_pair/fof_log10M_13.8_15.1.hdf5")
    assert (len(halos), halos.boxsize[0], halos.redshift) == (3303, 500, pytest.approx(0.6))
    assert 10**13.8 <= halos.mass.min() < halos.mass.max() <= 10**15.1
    path, options = files / "nbody_pair/IC_LinearMesh_z0_Ng64", {"nmesh": 64, "linear_redshift": 0}
    linear = lr.make_pair(halos, path, **options).linear
    assert abs(linear.mean()) < 1e-5
    assert linear.std() / lr.read_linear(path).std() == pytest.approx(0.73, abs=0.005)
    painted = lr.reconstruct(halos, nmesh=64, bias=3).delta_g
    r = lr.compare(painted, linear, edges=[0.01, 0.05, 0.1, 0.15, 0.2, 0.3]).r
    np.testing.assert_allclose(r, [0.896, 0.747, 0.584, 0.430, 0.246], atol=0.003)
    with pytest.raises(lr.InputError, match="offset"):
        lr.make_pair(halos, path, **options, linear_origin=500 / 128)


def test_true_pairs_pass_and_swapped_ones_do_not(shared):
    paths = sorted((shared / "boxes").glob("train_*.npz"))
    for path, other in zip(paths, np.roll(paths, 1), strict=True):
        halos = lr.read_catalog(path).select(1e-4).to_redshift_space()
        assert check_pair(halos, lr.read_linear(path)) > 0.8
        assert_rejected(
            path, "same seed", call=lambda _, halos=halos, other=other: check_pair(halos, lr.read_linear(other))
        )


def test_rockstar(files):
    halos = lr.read_catalog(files / "rockstar/out_163.list")
    assert (len(halos), halos.boxsize[0], halos.redshift, halos.mass[0]) == (4764, 25, 0, 1.2482e11)
    assert halos.position[0].tolist() == [3.14842, 4.08677, 1.44239]
    assert halos.velocity[0].tolist() == [-194.94, 4.07, -39.48]
    assert halos.extra["concentration"][0] == 101.650 / 7.221


def test_gadget4_snapshot(files):
    snapshot = lr.read_catalog(files / "gadget/snapshot_002.hdf5")
    assert (len(snapshot), snapshot.boxsize[0]) == (32768, 50)
    a = 1 / (1 + snapshot.redshift)
    assert a == pytest.approx(0.3311182)
    assert snapshot.position[0] == pytest.approx([26.658668, 18.88016, 11.562612])
    assert snapshot.velocity[0] / a**0.5 == pytest.approx([707.3448, 847.0735, -238.81508])


def test_gadget2_shards(files):
    snapshot = lr.read_catalog(files / "gadget/test_g2_snap")
    assert (len(snapshot), snapshot.boxsize[0], snapshot.redshift) == (2050 + 2046, 3, pytest.approx(2.6))
    assert snapshot.position.min() >= 0 and 2.99 < snapshot.position.max() <= 3


def test_one_shard_of_gadget4_groups_is_not_a_catalogue(files, tmp_path):
    assert_rejected(shard := files / "gadget/fof_subhalo_tab_264.19.hdf5", "missing 19 of its 20", "264.0.hdf5")
    (whole := tmp_path / "fof_subhalo_tab_264.hdf5").write_bytes(shard.read_bytes())
    with h5py.File(whole, "a") as file:
        file["Header"].attrs["NumFiles"] = 1
    assert_rejected(whole, "1904 rows", "38115")
    with h5py.File(whole, "a") as file:
        file["Header"].attrs["Ngroups_Total"] = 1904
    groups = lr.read_catalog(whole)
    assert groups.boxsize[0] == 500 and 490 < groups.position.max() <= 500 and 1e12 < groups.mass.min() < 1e14


def test_compaso(files, tmp_path, monkeypatch):
    pytest.importorskip("abacusnbody")
    monkeypatch.setattr("gc.collect", lambda: 0)  # abacusutils collects after each read, which is slow under pytest
    halos = lr.read_catalog(path := files / "abacus/Mini_N64_L32/halos/z0.000")
    assert (len(halos), halos.boxsize[0], halos.origin[0]) == (380, 32, -16) and 15.9 < abs(halos.position).max() <= 16
    assert len(lr.read_catalog(path, table="uncleaned")) == 381
    with h5py.File(lr.write_shifted(halos, tmp_path, nmesh=8, bias=1)[0]) as file:
        np.testing.assert_allclose(file["N"][:] * 10882397390.0, halos.mass)
        assert len(file) > 80 and len(set(file["id"])) == 380


@pytest.mark.parametrize(("name", "count"), [("LRGs", 7), ("ELGs", 101)])
def test_abacus_hod(files, name, count):
    galaxies = lr.read_catalog(files / f"abacus/galaxies_rsd/{name}.dat", boxsize=32)
    assert (len(galaxies), galaxies.origin[0], galaxies.space) == (count, -16, "redshift")
    assert abs(galaxies.position).max() <= 16


def test_desi_distances(files):
    z, efunc, distance = np.loadtxt(files / "desi/desi_fiducial_cosmology.dat").T
    np.testing.assert_allclose(compute_desi_efunc(z), efunc, rtol=1e-5)
    # Within 15 Mpc/h the table itself departs from cz / H0, by 3e-5.
    np.testing.assert_allclose(create_distances().compute_distance(z[z > 0.005]), distance[z > 0.005], rtol=1e-5)
    np.testing.assert_allclose(create_distances().compute_distance(z[z <= 0.005]), distance[z <= 0.005], rtol=3e-5)


def test_desi_quasars(files):
    quasars = lr.read_catalog(files / "desi/QSO_N_clustering.dat.fits", columns={"weight": "WEIGHT"})
    assert len(quasars) == 17609 and quasars.weight.sum() == pytest.approx(17725.2019, abs=1e-4)
    assert create_distances().to_sky(quasars.position[:1])[0] == pytest.approx(
        [214.110449, 53.568467, 1.131962], abs=1e-6
    )


def test_desi_quasars_are_shifted(files, tmp_path):
    data, rng = (
        Table.read(path := files / "desi/QSO_N_clustering.dat.fits", unit_parse_strict="silent"),
        np.random.default_rng(0),
    )
    randoms = [tmp_path / f"QSO_N_{index}_clustering.ran.fits" for index in range(2)]
    for file in randoms:  # the data's directions, blurred, with the redshifts and weights of other rows
        table = data["Z", "WEIGHT", "WEIGHT_FKP"][rng.integers(len(data), size=3 * len(data))]
        for name in "RA", "DEC":
            table[name] = np.tile(data[name], 3) + rng.normal(0, 0.1, len(table))
        table.write(file)
    options = ["--randoms", *map(str, randoms), "--preset", "desi-qso", "--cellsize", "40", "--niterations", "3"]
    out = tmp_path / "out"
    assert main(["shift", str(path), str(out), *options]) == 0
    assert {file.name for file in out.iterdir()} == {path.name, *(file.name for file in randoms)}
    for source in path, *randoms:
        old, new = fits.getdata(source), fits.getdata(out / source.name)
        old = old[(old["Z"] > 0.8) & (old["Z"] < 2.1)]
        assert new.dtype == old.dtype and all((new[n] == old[n]).all() for n in set(old.names) - {"RA", "DEC", "Z"})
        shift = lr.read_catalog(source, preset="desi-qso").position - lr.read_catalog(out / source.name).position
        assert 0.3 < shift.std() < 5 and abs(shift).max() < 40
