import h5py
import hdf5plugin
import numpy as np
import pytest
from astropy.table import Table
from format_files import (
    BOX,
    assert_columns_equal,
    assert_rejected,
    compute_particle_mass,
    create_halos,
    split_vectors,
    to_records,
    write_fastpm,
    write_gadget_binary,
    write_gadget_hdf5,
    write_quijote,
    write_rockstar,
)

import largerecon as lr

DATA = create_halos()
PHASE_SPACE = ["position", "velocity"]
SPLITS = (0, 40, 40, *range(100, 300, 20))  # the first and third shards are empty, and there are more than ten


def assert_metadata(catalog, redshift, box=BOX):
    assert catalog.boxsize == pytest.approx([box] * 3) and not catalog.origin.any()
    assert catalog.redshift == pytest.approx(redshift) and catalog.space == "real"


def assert_shift(catalog, rsd_factor):
    shift = np.asarray(catalog.to_redshift_space().position - catalog.position)
    np.testing.assert_allclose(shift[:, 2], DATA["velocity"][:, 2] * rsd_factor, atol=1e-4)


@pytest.mark.parametrize(("snapshot", "z", "extra_bytes"), [(0, 3, 0), (1, 2, 4), (2, 1, 8), (3, 0.5, 0), (4, 0, 0)])
def test_quijote(tmp_path, snapshot, z, extra_bytes):
    data = create_halos(1000, box=1000)
    data["position"][0] = 1000
    directory = write_quijote(tmp_path, data, SPLITS, snapshot, z, extra_bytes)
    for path in directory, directory / f"group_tab_{snapshot:03d}.3":
        catalog = lr.read_catalog(path, stream=path == directory)
        assert_columns_equal(catalog, data, [*PHASE_SPACE, "mass"], rtol=3e-7)
        assert_metadata(catalog, z, 1000)


def test_quijote_runs_of_another_box_or_redshift_need_options(tmp_path):
    directory = write_quijote(tmp_path, DATA, snapshot=7, z=1.5)
    assert_rejected(directory, "--redshift")
    assert_rejected(directory, "--boxsize", redshift=1.5)
    catalog = lr.read_catalog(directory, boxsize=BOX, redshift=1.5)
    assert_columns_equal(catalog, DATA, PHASE_SPACE, rtol=3e-7)
    assert_metadata(catalog, 1.5)
    with pytest.raises(lr.InputError, match="to_redshift_space"):
        lr.displacement(catalog, nmesh=8, bias=2, f=0.8)
    assert lr.read_catalog(write_quijote(tmp_path, DATA), boxsize=BOX, redshift=0.7).redshift == 0.7


@pytest.mark.parametrize("suite", ["BSQ", "latin_hypercube", "latin_hypercube_HR", "nwLH"])
def test_quijote_suites_with_their_own_redshifts_or_omega_m(tmp_path, suite, command):
    redshift = 3 if suite == "BSQ" else 0.5
    directory = write_quijote(tmp_path / suite / "12", DATA, z=redshift)
    assert_rejected(directory, suite, "--omega-m", boxsize=BOX, redshift=redshift)
    if suite == "BSQ":
        assert_rejected(directory, "--redshift", boxsize=BOX, omega_m=0.2)
    catalog = lr.read_catalog(directory, boxsize=BOX, omega_m=0.2, redshift=3 if suite == "BSQ" else None)
    assert_shift(catalog, (1 + redshift) / (100 * (0.2 * (1 + redshift) ** 3 + 0.8) ** 0.5))
    assert command("info", directory, "--boxsize", BOX, "--redshift", redshift, "--omega-m", 0.2)[0] == 0


def test_quijote_suites_are_recognised_by_their_nearest_name_or_their_snapshots(tmp_path):
    assert lr.read_catalog(write_quijote(tmp_path / "BSQ/fiducial/0", DATA), boxsize=BOX).omega_m is None
    assert lr.read_catalog(write_quijote(tmp_path / "Om_p/0", DATA), boxsize=BOX).omega_m == 0.3275
    write_quijote(tmp_path, DATA, snapshot=10)
    assert_rejected(write_quijote(tmp_path, DATA), "BSQ", "--redshift", boxsize=BOX)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"labels": True, "gas": 5},
        {"order": ">", "unit": 1},
        {"order": ">", "labels": True},
        {"real": "f8", "gas": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("splits", [(), SPLITS], ids=["whole", "shards"])
def test_gadget_binary(tmp_path, options, splits):
    catalog = lr.read_catalog(write_gadget_binary(tmp_path / "snap_001", DATA, splits, **options))
    assert_columns_equal(
        catalog, DATA | {"mass": compute_particle_mass(300, BOX) * 1e10}, [*PHASE_SPACE, "mass"], rtol=3e-7
    )
    assert_metadata(catalog, 1)
    assert catalog.omega_m == 0.3


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_header_without_units_has_them_in_its_density(tmp_path, unit):
    box = 3000 / unit
    catalog = lr.read_catalog(write_gadget_binary(tmp_path / "snap", create_halos(box=box), box=box, unit=unit))
    assert_metadata(catalog, 1, box)


@pytest.mark.parametrize("options", [{}, {"unit": 1}, {"version": 2, **hdf5plugin.Blosc()}, {"groups": True}], ids=str)
def test_gadget_hdf5(tmp_path, options):
    stem = write_gadget_hdf5(tmp_path / "snap_001", DATA, SPLITS[:4], **options)
    for path in stem, tmp_path, tmp_path / "snap_001.2.hdf5":
        catalog = lr.read_catalog(path)
        assert_columns_equal(catalog, DATA, PHASE_SPACE + ["mass"] * ("groups" in options), rtol=1e-12)
        assert_metadata(catalog, 1)
    assert_rejected([tmp_path / "snap_001.1.hdf5", path], "same set")


def test_gadgets_stated_units_of_velocity_and_mass_are_converted(tmp_path):
    stem = write_gadget_hdf5(tmp_path / "fof_tab_001", DATA, groups=True)
    with h5py.File(f"{stem}.hdf5", "r+") as file:
        file["Parameters"].attrs.update(UnitVelocity_in_cm_per_s=1e7, UnitMass_in_g=1.989e42)
    converted = {"velocity": DATA["velocity"] * 100, "mass": DATA["mass"] / 10}
    assert_columns_equal(lr.read_catalog(stem), converted, converted, rtol=1e-12)


@pytest.mark.parametrize("unit", [1, 1000])
def test_gadget4_units_without_h(tmp_path, unit):
    stored = DATA | {"position": DATA["position"] / 0.678, "mass": DATA["mass"] / 0.678}
    stem = write_gadget_hdf5(tmp_path / "fof_tab_001", stored, box=BOX / 0.678, unit=unit, groups=True)
    with h5py.File(f"{stem}.hdf5", "r+") as file:
        file["Parameters"].attrs.update(HubbleParam=1.0, Hubble=67.8 / unit)
    assert_columns_equal(catalog := lr.read_catalog(stem), DATA, [*PHASE_SPACE, "mass"], rtol=1e-12)
    assert_metadata(catalog, 1)
    assert_rejected(stem, "omega_m is 0.3, not the 0.25", omega_m=0.25)


def test_gadget4s_hubble_constant_is_in_its_velocity_unit(tmp_path):
    stem = write_gadget_hdf5(tmp_path / "snap", DATA, unit=1)
    with h5py.File(f"{stem}.hdf5", "r+") as file:
        file["Parameters"].attrs.update(UnitVelocity_in_cm_per_s=1e7, Hubble=1.0)
    assert_columns_equal(lr.read_catalog(stem), DATA, ["position"], rtol=1e-12)


def test_swift(tmp_path):
    h, megaparsec = 0.68, 3.08567758e24
    groups = {
        "Header": {"BoxSize": [BOX / h * 1e3] * 3, "Redshift": [1.0], "Time": [0.006], "Code": np.bytes_("SWIFT")},
        "Cosmology": {"h": [h], "Omega_cdm": [0.26], "Omega_b": [0.05], "H0 [internal units]": [68.0]},
        "Units": {"Unit length in cgs (U_L)": [megaparsec / 1e3], "Unit mass in cgs (U_M)": [1.98841e43]},
    }
    groups["Header"] |= {"NumFilesPerSnapshot": [1], "NumPart_ThisFile": [0, 300], "NumPart_Total": [0, 300]}
    groups["Cosmology"] |= {"H [internal units]": [68 * 1.6], "Omega_nu_0": [0.01]}
    groups["Units"]["Unit time in cgs (U_t)"] = [megaparsec / 1e3 / 1e2]  # velocities are in m/s
    with h5py.File(path := tmp_path / "snap.hdf5", "w") as file:
        for name, attrs in groups.items():
            file.create_group(name).attrs.update(attrs)
        file["PartType1/Coordinates"], file["PartType1/Masses"] = DATA["position"] / h * 1e3, DATA["mass"] / h / 1e10
        file["PartType1/Velocities"] = DATA["velocity"] * 1e3
    assert_columns_equal(catalog := lr.read_catalog(path), DATA, [*PHASE_SPACE, "mass"], rtol=1e-12)
    assert_metadata(catalog, 1)
    assert_shift(catalog, 2 / 160)
    assert catalog.omega_m == pytest.approx(0.32)


def test_a_stem_names_a_single_hdf5_file(tmp_path):
    assert len(lr.read_catalog(write_gadget_hdf5(tmp_path / "snap_001", DATA))) == 300
    assert_rejected(tmp_path / "snap_001.hdf5", "no particles", table="PartType0")


SETS = {
    "groups_003/group_tab_003.3": lambda directory: write_quijote(directory, DATA, SPLITS),
    "snap.3": lambda directory: write_gadget_binary(directory / "snap", DATA, SPLITS),
    "snap.3.hdf5": lambda directory: write_gadget_hdf5(directory / "snap", DATA, SPLITS[:5]),
    "fof_tab_001.3.hdf5": lambda directory: write_gadget_hdf5(directory / "fof_tab_001", DATA, SPLITS[:5], groups=True),
}


@pytest.mark.parametrize("name", SETS)
def test_a_truncated_or_missing_shard_is_named(tmp_path, name):
    path, shard = SETS[name](tmp_path), tmp_path / name
    shard.write_bytes(shard.read_bytes()[:-200])
    assert_rejected(path, shard.name, "truncated", boxsize=BOX, stream=True)
    shard.unlink()
    assert_rejected(path, shard.name, "missing", boxsize=BOX)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", list(SETS)[:2])
def test_a_damaged_header_gives_a_catalogue_or_an_input_error(tmp_path, name):
    SETS[name](tmp_path)
    clean, rng, rejection_count = (shard := tmp_path / name).read_bytes(), np.random.default_rng(0), 0
    for offset in rng.integers(24 if "group" in name else 264, size=60):
        shard.write_bytes(clean[:offset] + rng.bytes(2) + clean[offset + 2 :])
        try:
            lr.read_catalog(shard, boxsize=BOX)
        except lr.InputError:
            rejection_count += 1
    assert rejection_count


@pytest.mark.parametrize("trees", [False, True])
def test_rockstar_keeps_hosts(tmp_path, trees):
    pid = np.where(np.arange(300) % 3, -1, 7)
    path = write_rockstar(tmp_path / "a.list", DATA, pid, trees)
    catalog = lr.read_catalog(path, stream=trees)
    assert_columns_equal(catalog, {name: values[pid == -1] for name, values in DATA.items()}, [*PHASE_SPACE, "mass"])
    assert_metadata(catalog, 1)
    assert catalog.omega_m == 0.3
    np.testing.assert_allclose(catalog.extra["concentration"], (900 / np.linspace(90, 300, 300))[pid == -1])
    assert len(lr.read_catalog(path, subhalos=True)) == 300
    path.write_text(path.read_text().replace("T/|U|", "SM"))  # a stellar mass, as in hydrodynamic runs
    assert len(lr.read_catalog(path)) == 200
    path.write_text(path.read_text()[:-60])
    assert_rejected(path, "truncated")


def test_rockstar_shards_must_fill_the_box(tmp_path):
    for index, rows in enumerate([slice(100), slice(0), slice(100, 200), slice(200, 300)]):
        bounds = f"#Bounds: ({50 * index:f}, 0.000000, 0.000000) - ({50 * index + 50:f}, {BOX:f}, {BOX:f})\n"
        write_rockstar(tmp_path / f"halos_0.{index}.ascii", {k: v[rows] for k, v in DATA.items()}, comments=bounds)
    assert_columns_equal(lr.read_catalog(tmp_path), DATA, PHASE_SPACE)
    (tmp_path / "halos_0.3.ascii").unlink()
    assert_rejected(tmp_path, "missing", "number 3")
    (tmp_path / "halos_0.1.ascii").unlink()
    assert_rejected(tmp_path, "halos_0.1.ascii")


@pytest.mark.parametrize("peculiar", [0, 1])
def test_bigfile(tmp_path, peculiar):
    path = write_fastpm(tmp_path / "fof_0.5000", DATA, peculiar=peculiar)
    for catalog in lr.read_catalog(path), lr.read_catalog(path / "LL-0.200", stream=True):
        assert_columns_equal(catalog, DATA, PHASE_SPACE, rtol=1e-12)
        assert_columns_equal(catalog, DATA, ["mass"], rtol=0.006)
        assert_metadata(catalog, 1)
    assert len(lr.read_catalog(path, table="1")) == 7
    (shard := path / "LL-0.200/Position/000001").write_bytes(bytes(8))
    assert_rejected(path, "Position", "truncated")
    shard.unlink()
    assert_rejected(path, "000001")


def write_bigfile(path, header, columns, header_name="Header"):
    with pytest.importorskip("bigfile").File(str(path), create=True) as file:
        with file.create(header_name) as block:
            for key, value in header.items():
                block.attrs[key] = value
        for name, values in columns.items():
            file.create_from_array(name, values)
    return path


@pytest.mark.parametrize("unit", [1000, 1])
@pytest.mark.parametrize("flag", [{}, {"UsePeculiarVelocity": 0}, {"UsePeculiarVelocity": 1}], ids=str)
def test_mp_gadget_halos(tmp_path, unit, flag):
    stored_per_kms = 1 if flag.get("UsePeculiarVelocity") else 0.5
    header = {"BoxSize": BOX * unit, "Time": 0.5, "Omega0": 0.28, "RSDFactor": 0.012 * unit / stored_per_kms} | flag
    columns = {"MassCenterPosition": DATA["position"] * unit, "MassCenterVelocity": DATA["velocity"] * stored_per_kms}
    columns["Mass"] = DATA["mass"] / 1e10
    path = write_bigfile(tmp_path / "PIG_001", header, {f"FOFGroups/{name}": columns[name] for name in columns})
    assert_columns_equal(catalog := lr.read_catalog(path), DATA, [*PHASE_SPACE, "mass"], rtol=1e-12)
    assert_metadata(catalog, 1)
    assert_shift(catalog, 0.012)


@pytest.mark.parametrize(("header_name", "keywords"), [("Header", {"Time": 0.5, "Omega0": 0.26}), ("header", {})])
def test_fastpm_has_its_own_omega_m_and_velocity_factor(tmp_path, header_name, keywords):
    header = {"BoxSize": BOX, "ScalingFactor": 0.5, "OmegaM": 0.31, "RSDFactor": 0.0125} | keywords
    columns = {"1/Position": DATA["position"], "1/Velocity": DATA["velocity"]}
    catalog = lr.read_catalog(write_bigfile(tmp_path / "a", header, columns, header_name))
    assert_metadata(catalog, 1)
    assert_shift(catalog, 0.0125)
    assert catalog.omega_m == 0.31


def test_nbodykit_halos_have_masses_in_msun_under_a_simulations_header(tmp_path):
    columns = {"Halos/Position": DATA["position"], "Halos/Mass": DATA["mass"]}
    path = write_bigfile(tmp_path / "a", {"BoxSize": BOX, "Time": 0.5}, columns)
    assert_columns_equal(lr.read_catalog(path), DATA, ["position", "mass"])


def test_an_nbodykit_subsample(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["Subsample"] = to_records({"Position": DATA["position"] / BOX, "Velocity": DATA["velocity"]})
        file["Subsample"].attrs.update(Ntot=3000, BoxSize=BOX, bigfile_attrs='{"Time": [0.5]}')
    catalog = lr.read_catalog(path)
    assert_columns_equal(catalog, DATA, ["position"], rtol=1e-12)
    assert_metadata(catalog, 1)
    assert catalog.velocity is None


@pytest.mark.parametrize("boxsize", [None, BOX])
@pytest.mark.parametrize("geometry", ["box", "octant", "sphere"])
def test_abacus_hod_is_along_z_only_in_a_box(tmp_path, geometry, boxsize):
    position = np.random.default_rng(0).uniform(-100, 100, (1000, 3))
    position = position[position[:, 0].argsort()]
    if geometry != "box":
        position = position[np.linalg.norm(position, axis=1) < 100]
    table = Table(split_vectors({"position": abs(position) if geometry == "octant" else position}))
    table.meta = {"Ncent": 3, "Gal_type": "LRG"}
    (tmp_path / "galaxies_rsd").mkdir()
    table.write(path := tmp_path / "galaxies_rsd/LRGs.dat", format="ascii.ecsv")
    catalog = lr.read_catalog(path, boxsize=boxsize)
    assert catalog.space == "redshift" and catalog.los == ((0, 0, 1) if geometry == "box" else None)


@pytest.mark.parametrize(("directory", "space"), [("galaxies_rsd", "redshift"), ("galaxies", "real"), ("moved", None)])
def test_abacus_hod(tmp_path, directory, space):
    (tmp_path / directory).mkdir()
    table = Table(split_vectors({"position": DATA["position"][:3] / 2}), meta={"Ncent": 3, "Gal_type": "LRG"})
    table.write(path := tmp_path / directory / "LRGs.dat", format="ascii.ecsv")
    catalog = lr.read_catalog(path, boxsize=BOX)
    assert catalog.origin.tolist() == [-100] * 3 and catalog.space == space


def write_compaso(root, data, count):
    asdf = pytest.importorskip("asdf")
    header = {"BoxSize": BOX, "Redshift": 1.0, "Omega_M": 0.3, "ParticleMassHMsun": 1e11, "VelZSpace_to_kms": 9e3}
    header |= {"CPD": 99, "TimeSliceRedshiftsPrev": [2.0]}
    halos, cleaning = root / "Sim/halos/z1.000/halo_info", root / "cleaning/Sim/z1.000/cleaned_halo_info"
    for index, rows in enumerate(np.array_split(np.arange(len(data["mass"])), count)):
        counts = np.rint(data["mass"][rows] / 1e11).astype("u4")
        uncleaned = {"x_L2com": data["position"][rows] / BOX, "v_L2com": data["velocity"][rows] / 9e3, "N": counts // 2}
        for directory, columns in (halos, uncleaned), (cleaning, {"N_total": counts * (rows != 5)}):
            directory.mkdir(parents=True, exist_ok=True)
            asdf.AsdfFile({"header": header, "data": columns}).write_to(
                directory / f"{directory.name}_{index:03d}.asdf"
            )
    return halos


def test_compaso(tmp_path, monkeypatch):
    pytest.importorskip("abacusnbody")
    monkeypatch.setattr("gc.collect", lambda: 0)  # abacusutils collects after each read, which is slow under pytest
    order = DATA["position"][:, 0].argsort()
    data = {name: values[order] for name, values in (DATA | {"position": DATA["position"] - 100}).items()}
    directory = write_compaso(tmp_path, data, 3)
    catalog, kept = lr.read_catalog(directory.parent, stream=True), {k: np.delete(v, 5, 0) for k, v in data.items()}
    assert_columns_equal(catalog, kept, PHASE_SPACE, rtol=3e-7)
    assert_columns_equal(catalog, kept, ["mass"], rtol=0.006)
    assert catalog.origin.tolist() == [-100] * 3 and (catalog.redshift, catalog.space) == (1, "real")
    assert catalog.rsd_factor == BOX / 9e3
    (directory / "halo_info_002.asdf").unlink()
    assert_rejected(directory, "halo_info_002.asdf")
    (directory / "halo_info_000.asdf").unlink()
    assert_rejected(directory, "halo_info_000.asdf")
