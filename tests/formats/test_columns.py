"""Which columns and rows of a table are used."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import Flatw0waCDM
from astropy.table import QTable
from format_files import (
    BOX,
    TABLES,
    assert_columns_equal,
    assert_rejected,
    create_halos,
    create_sky_table,
    split_vectors,
    to_records,
    write_table,
)

import largerecon as lr

DATA = create_halos()
SKY = create_sky_table(100, 0)
COORDINATES = {name: SKY[name] for name in ("RA", "DEC", "Z")}
IS_HOST = np.arange(300) % 4 > 0


@pytest.mark.parametrize("name", ["WEIGHT_SYS", "WEIGHT_ALL_NOFKP", "sys_weight", "w", "w_comp", "wt", "WEIGHT2"])
@pytest.mark.parametrize("positions", [COORDINATES, {"position": DATA["position"][:100]}], ids=["sky", "cartesian"])
def test_an_unused_weight_is_rejected_until_it_is_named(name, positions):
    table = positions | {name: np.full(100, 1.25), "WEIGHT_FKP": np.full(100, 0.5)}
    assert_rejected(table, name, "--columns")
    assert_rejected(table, name, call=lr.Catalog)
    assert lr.read_catalog(table, columns={"weight": [name, "WEIGHT_FKP"]}).weight[0] == 0.625
    assert lr.read_catalog(table, columns={"weight": None}).weight is None
    assert lr.Catalog(table, weight=np.full(100, 3.0)).weight[0] == 3


def test_other_columns_are_not_detected_as_weights():
    names = ("WEIGHT_SYS", "WEIGHT_COMP", "WEIGHT_ZFAIL", "WEIGHT_SN", "BITWEIGHTS", "W1", "mass_weighted_age", *"uvw")
    table = SKY | dict.fromkeys(names, np.full(100, 2.0))
    np.testing.assert_array_equal(lr.read_catalog(table).weight, SKY["WEIGHT"] * SKY["WEIGHT_FKP"])
    assert_rejected(table | {"WEIGHT_MINE": SKY["Z"]}, "(WEIGHT_MINE)")


def test_read_catalog_and_read_survey_have_the_same_weights(tmp_path):
    table = {"position": DATA["position"][:100], "WEIGHT": SKY["WEIGHT"], "WEIGHT_FKP": SKY["WEIGHT_FKP"]}
    shifted_path = lr.write_shifted(lr.Catalog(table, BOX), tmp_path, nmesh=8, bias=2, randoms=1)[0]
    for catalog in lr.read_catalog(table), *lr.read_survey(table, table)[:2], lr.read_catalog(shifted_path):
        np.testing.assert_array_equal(catalog.weight, SKY["WEIGHT"] * SKY["WEIGHT_FKP"])


def test_the_combined_eboss_sample():
    factors = {"WEIGHT_ALL_NOFKP": 1.25, "WEIGHT_FKP": 0.5, "WEIGHT_SYSTOT": 2, "WEIGHT_CP": 2, "WEIGHT_NOZ": 2}
    table = COORDINATES | {name: np.full(100, value) for name, value in factors.items()}
    assert [catalog.weight[0] for catalog in lr.read_survey(table, table, preset="eboss")[:2]] == [0.625, 0.625]
    assert_rejected(table, "WEIGHT_ALL_NOFKP", preset="boss")


def test_the_patchy_weight_includes_the_veto(tmp_path):
    rows = [[10, 20, 0.5, 11.3, 3e-4, 2, veto, 3] for veto in (1, 0, 1)]
    np.savetxt(path := tmp_path / "data.dat", rows)
    assert lr.read_catalog(path, preset="patchy").weight == pytest.approx([0.75, 0, 0.75])


def test_randoms_have_their_own_columns(tmp_path, command):
    paths = [tmp_path / "data.dat", tmp_path / "randoms.dat"]
    for path, count, values in zip(paths, (400, 4000), ([11.3, 3e-4, 2, 1, 3], [3e-4, 2, 1, 3]), strict=True):
        np.savetxt(
            path, np.column_stack([*list(create_sky_table(count, count).values())[:3], np.tile(values, (count, 1))])
        )
    assert [catalog.weight.sum() for catalog in lr.read_survey(*paths, preset="patchy")[:2]] == pytest.approx(
        [300, 3000]
    )
    assert "sum of weights: 300\n" in command("info", paths[0], "--preset", "patchy")[1]
    arguments = ["shift", paths[0], tmp_path / "out", "--randoms", paths[1], "--bias=2", "--f=0.8", "--nmesh=16"]
    status, _, error = command(*arguments, "--columns=sky=0,1,2,weight=6")
    assert status == 2 and "--randoms-columns" in error
    assert command(*arguments, "--columns=sky=0,1,2,weight=7", "--randoms-columns=sky=0,1,2,weight=6")[0] == 0


@pytest.mark.parametrize("name", TABLES)
def test_subhalos_are_excluded_from_any_table(tmp_path, name):
    path = write_table(tmp_path, name, DATA | {"upid": np.where(IS_HOST, -1, 5)})
    assert_columns_equal(lr.read_catalog(path), {key: values[IS_HOST] for key, values in DATA.items()})
    assert len(lr.read_catalog(path, subhalos=True)) == 300


@pytest.mark.parametrize(
    ("columns", "row_count"),
    [
        ({"PID": np.where(IS_HOST, -1, 0)}, 225),
        ({"hostHalo(2)": np.where(IS_HOST, 0, 5)}, 225),
        ({"hostHalo": np.where(IS_HOST, -1, 0).astype("u8")}, 225),
        ({"pid": np.arange(300)}, 300),  # particle IDs
        ({"upid": np.where(IS_HOST, -1, 5), "sm": DATA["mass"]}, 300),  # galaxies
        ({"halo_upid": np.where(IS_HOST, -1, 5)}, 300),
    ],
)
def test_subhalo_markers(columns, row_count):
    assert len(lr.Catalog(DATA | columns, weight=DATA["weight"]).weight) == row_count


def test_preferred_columns():
    table = split_vectors(DATA)
    halo_columns = {f"halo_{name}": table[name] + 1 for name in ("x", "y", "z", "vx", "vy", "vz")}
    assert_columns_equal(lr.read_catalog(halo_columns | table), DATA)
    photometry = {"ra": SKY["RA"], "dec": SKY["DEC"], "z": SKY["Z"] + 17}
    expected = lr.read_catalog(COORDINATES).position
    np.testing.assert_array_equal(lr.read_catalog(photometry | {"redshift": SKY["Z"]}).position, expected)
    assert_rejected(photometry | {"zspec": SKY["Z"]}, "column z", "not redshifts")
    renamed = {"alpha": SKY["RA"], "dec": SKY["DEC"], "redshift": SKY["Z"]}
    np.testing.assert_array_equal(lr.read_catalog(renamed, columns={"ra": "alpha"}).position, expected)


@pytest.mark.parametrize("pandas_type", ["frame", "frame_table"])
def test_a_dataframe_in_hdf5(tmp_path, pandas_type):
    blocks = {
        ("z", "weight", "x", "y"): np.column_stack([split_vectors(DATA)[name] for name in ("z", "weight", "x", "y")])
    }
    blocks["id",] = DATA["id"][:, None]
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        (group := file.create_group("df")).attrs["pandas_type"] = np.bytes_(pandas_type)
        if pandas_type == "frame":
            for index, (labels, values) in enumerate(blocks.items()):
                group[f"block{index}_items"], group[f"block{index}_values"] = np.array(labels, "S"), values
        else:
            fields = {f"values_block_{index}": values for index, values in enumerate(blocks.values())}
            group["table"] = to_records({"index": np.arange(300)} | fields)
            for field, labels in zip(fields, blocks, strict=True):
                group["table"].attrs[f"{field}_kind"] = np.bytes_(pickle.dumps(list(labels), 0))
    catalog = lr.read_catalog(path, boxsize=BOX)
    assert_columns_equal(catalog, DATA, ["position", "weight"])
    with h5py.File(lr.write_shifted(catalog, tmp_path / "out", nmesh=8, bias=2, randoms=1)[0]) as file:
        np.testing.assert_array_equal(file["id"], DATA["id"])


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_hdf5_file_that_the_caller_has_open(tmp_path, mode):
    with h5py.File(path := write_table(tmp_path, "group.h5", DATA), mode) as file:
        for catalog in *map(lr.read_catalog, [path, file, file["halos"]]), lr.Catalog(file["halos"]):
            assert_columns_equal(catalog, DATA)
        assert len(file["halos/id"]) == 300


def test_astropy_cosmologies_and_distance_tables(tmp_path, command):
    model = Flatw0waCDM(67, 0.32, w0=-0.7, wa=-1, Tcmb0=2.7255, m_nu=[0, 0, 0.06])
    z = np.linspace(0, 0.2, 21)
    distance = model.comoving_distance(z)
    rows = np.column_stack([z, model.efunc(z), distance.value * 0.67])
    pd.DataFrame(rows[:, ::2], columns=["z", "chi"]).to_csv(tmp_path / "a.csv", index=False)
    np.savetxt(tmp_path / "a.dat", rows, header="z E(z) distance")
    expected = model.comoving_distance(SKY["Z"]).value * 0.67
    tables = rows, rows[5:], rows[::-1].tolist(), (z, rows[:, 2]), QTable({"z": z, "d": distance}), *tmp_path.iterdir()
    for cosmology in model, *tables:
        catalog = lr.read_catalog(SKY, cosmology=cosmology, h=0.67)
        np.testing.assert_allclose(np.linalg.norm(catalog.position, axis=1), expected, rtol=1e-7)
    flat_positions = [lr.read_catalog(SKY, **{option: 0.2}).position for option in ("omega_m", "cosmology")]
    np.testing.assert_array_equal(*flat_positions)
    assert_rejected(SKY, "needs h", cosmology=(z, distance))
    assert_rejected(SKY, "Mpc/h", cosmology=(z, distance.value))
    assert_rejected(SKY, "outside", "0.12", "--zrange", cosmology=rows[:13])
    assert_rejected(SKY, "cosmology must be", cosmology="planck")
    assert command("info", write_table(tmp_path, "t.fits", SKY), "--cosmology", tmp_path / "a.dat")[0] == 0
