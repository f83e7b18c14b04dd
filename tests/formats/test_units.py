import subprocess
import sys

import astropy.units as u
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from astropy.cosmology.units import littleh
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from format_files import (
    BOX,
    assert_columns_equal,
    assert_rejected,
    create_halos,
    create_sky_table,
    split_vectors,
    write_table,
)

import largerecon as lr
from largerecon.tables.units import ANGLE, LENGTH, MASS, VELOCITY, get_factor

DATA = create_halos()
KPC_H = u.kpc / littleh
QUANTITIES = {
    "position": DATA["position"] * 1e3 * KPC_H,
    "velocity": DATA["velocity"] * 1e3 * u.m / u.s,
    "mass": DATA["mass"] / 1e10 * u.Unit(1e10 * u.Msun / littleh),
    "weight": DATA["weight"],
}
ASTROPY_FILES = {"a.fits": {}, "a.ecsv": {}, "a.parquet": {}, "a.h5": {"path": "a/b", "serialize_meta": True}}
SPEED_OF_LIGHT = 299_792.458


def write_astropy(directory, name, table, **options):
    table.write(path := directory / name, **ASTROPY_FILES[name], **options)
    return path


def write_text(directory, header, columns):
    np.savetxt(path := directory / "a.txt", np.column_stack(columns), header=header)
    return path


@pytest.mark.parametrize(
    ("dimension", "factor", "spellings"),
    [
        (LENGTH, 1, ["Mpc/h", "MPC/H", "mpc / h", "cMpc/h", "h^-1 Mpc", "h-1Mpc", "Mpc.h-1", "Mpc h**(-1)", "Mpch-1"]),
        (LENGTH, 1, [r"$h^{-1}\,\mathrm{Mpc}$", "h⁻¹ Mpc", "comoving Mpc/h", "Mpc/h (comoving)", "(Mpc/h)"]),
        (LENGTH, 1e-3, ["kpc/h", "ckpc/h", KPC_H, "kpc littleh-1", "10**-3 Mpc/h"]),
        (LENGTH, 1e-6, ["pc/h"]),
        (VELOCITY, 1, ["km/s", "KM/S", "km s-1", "km.s-1", "kms^-1", "km/sec", "kilometer / second"]),
        (VELOCITY, 1e-5, ["cm/s"]),
        (MASS, 1, ["Msun/h", "M_sun/h", r"$h^{-1} M_\odot$", "solMass / littleh", "dex(solMass / littleh)"]),
        (MASS, 1e10, ["1e10 Msun/h", "10^10 Msun/h", "1e+10 solMass / littleh", "10^{10} h^-1 Msun"]),
        (ANGLE, 180 / np.pi, ["rad", "Radians"]),
        (ANGLE, 15, ["h", "hours", "hourangle"]),
        (ANGLE, 1 / 60, ["arcmin"]),
    ],
)
def test_spellings(dimension, factor, spellings):
    assert [get_factor("x", unit, dimension) for unit in spellings] == pytest.approx([factor] * len(spellings))


@pytest.mark.parametrize("unit", ["Mpc", "Mpc h", "pMpc/h", "km/s", "code units", "Mpc/h^2"])
def test_other_units_are_not_lengths(unit):
    with pytest.raises(lr.InputError, match="--unit"):
        get_factor("x", unit, LENGTH)


def test_quantities_in_memory():
    boxsize = BOX * 1e3 * KPC_H
    labelled = {
        name: xr.DataArray(q.value, attrs={"units": str(q.unit)})
        for name, q in QTable(QUANTITIES).items()
        if name != "weight"
    }
    catalogs = [
        lr.Catalog(**QUANTITIES, boxsize=boxsize),
        lr.Catalog(**labelled, weight=DATA["weight"], boxsize=[boxsize] * 3),
        lr.Catalog(**{name: da.from_array(q, 70, asarray=False) for name, q in QUANTITIES.items()}, boxsize=BOX),
        lr.read_catalog(QUANTITIES | {"boxsize": boxsize}),
        lr.read_catalog(QTable(QUANTITIES, meta={"boxsize": BOX * u.Mpc / littleh})),
        *(make(kind(QUANTITIES), boxsize=boxsize) for make in (lr.Catalog, lr.read_catalog) for kind in (Table, dict)),
    ]
    for catalog in catalogs:
        assert_columns_equal(catalog, DATA, rtol=1e-13)
        assert catalog.boxsize == pytest.approx([BOX] * 3) and type(catalog.boxsize) is np.ndarray


@pytest.mark.parametrize("name", ["position", "boxsize", "mass"])
def test_a_quantity_without_h_is_rejected(name):
    columns = {"position": DATA["position"], "mass": DATA["mass"]} | ({"boxsize": BOX} if name == "boxsize" else {})
    columns[name] = columns[name] / 0.7 * (u.Msun if name == "mass" else u.Mpc)
    assert_rejected(columns, name, "needs h", call=lambda columns: lr.Catalog(**columns))
    assert_rejected(columns, name, "needs h", "--h")
    catalog = lr.read_catalog(columns, h=0.7, boxsize=BOX)
    assert_columns_equal(catalog, DATA, ["position", "mass"], rtol=1e-13)
    assert catalog.boxsize[0] == pytest.approx(BOX)


@pytest.mark.filterwarnings("ignore:.*littleh")
@pytest.mark.parametrize("name", ASTROPY_FILES)
def test_astropy_files_are_converted_and_shifted_in_their_own_units(tmp_path, name):
    path = write_astropy(tmp_path, name, QTable(split_vectors(QUANTITIES)))
    catalog = lr.read_catalog(path, boxsize=BOX)
    assert_columns_equal(catalog, DATA, rtol=1e-13)
    options = {"nmesh": 8, "bias": 2}
    expected = (DATA["position"] - lr.shifts(lr.displacement(catalog, **options), DATA["position"])) % BOX
    shifted_path = lr.write_shifted(catalog, tmp_path / "out", randoms=1, **options)[0]
    assert_columns_equal(lr.read_catalog(shifted_path), DATA | {"position": expected}, rtol=1e-7)
    assert np.mean(Table.read(shifted_path)["x"].value) > 1e4


@pytest.mark.parametrize("name", ASTROPY_FILES)
def test_angles_and_cz_in_astropy_files(tmp_path, name):
    columns = create_sky_table(50, 0)
    table = QTable(columns | {"RA": (columns["RA"] * u.deg).to("rad"), "DEC": columns["DEC"] * 60 * u.arcmin})
    table["Z"] = columns["Z"] * SPEED_OF_LIGHT * u.km / u.s
    actual = lr.read_catalog(write_astropy(tmp_path, name, table), zrange=(0.12, 0.15))
    np.testing.assert_allclose(actual.position, lr.read_catalog(columns, zrange=(0.12, 0.15)).position, atol=1e-9)


def test_units_in_other_metadata(tmp_path):
    position = DATA["position"] * 1e3
    path = write_astropy(
        tmp_path, "a.parquet", Table(split_vectors({"position": position * KPC_H}), meta={"boxsize": BOX * 1e3})
    )
    schema = pa.schema([pa.field(axis, pa.float64(), metadata={"unit": "kpc/h"}) for axis in "xyz"])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["position"], file.attrs["length_unit"] = position, "kpc/h"
    records = fits.BinTableHDU.from_columns([fits.Column("pos", "3D", unit="kpc/h", array=position)]).data
    for source in (
        pq.read_table(path),
        pa.table(split_vectors({"position": position}), schema),
        tmp_path / "a.h5",
        records,
    ):
        assert_columns_equal(lr.read_catalog(source, boxsize=BOX), DATA, ["position"], rtol=1e-13)


def test_logarithmic_masses():
    mass = np.log10(DATA["mass"] / 1e10) * u.dex(u.Unit(1e10 * u.Msun / littleh))
    for catalog in lr.Catalog(DATA["position"], mass=mass), lr.Catalog({"position": DATA["position"], "mass": mass}):
        assert_columns_equal(catalog, DATA, ["mass"], rtol=1e-13)


@pytest.mark.parametrize(
    "header",
    [
        "x[kpc/h] y[kpc/h] z[kpc/h] vx[m/s] vy[m/s] vz[m/s] mass[Msun/h]",
        "x y z vx vy vz mass\nkpc/h kpc/h kpc/h m/s m/s m/s Msun/h",
        "Positions are in comoving kpc/h and velocities in m/s. Minimum mass = 1e13 Msun/h\nx y z vx vy vz mass",
        "units: h^-1 kpc, m/s\nx y z vx vy vz mass",
    ],
)
def test_units_in_a_text_header(tmp_path, header):
    columns = DATA["position"] * 1e3, DATA["velocity"] * 1e3, DATA["mass"]
    for box in "BOX_SIZE=200000 , NUM_GRID=64", "Box size: 200 Mpc/h", "Lbox [Gpc/h] = 0.2":
        catalog = lr.read_catalog(path := write_text(tmp_path, f"{box}\n{header}", columns))
        assert_columns_equal(catalog, DATA, ["position", "velocity", "mass"], rtol=1e-13)
        assert catalog.boxsize == pytest.approx([BOX] * 3)
        assert_rejected(path, "boxsize is 200, not the 220", boxsize=220)


def test_an_option_corrects_a_mislabelled_unit(tmp_path):
    path = write_text(tmp_path, "boxsize = 200 Mpc\nx[Mpc] y[Mpc] z[Mpc] mass[Msun]", [DATA["position"], DATA["mass"]])
    assert_rejected(path, "is in Msun", "--mass-unit", unit="Mpc/h")
    assert_rejected(path, "is in Mpc", "--unit", mass_unit="Msun/h")
    catalog = lr.read_catalog(path, unit="Mpc/h", mass_unit="Msun/h")
    assert_columns_equal(catalog, DATA, ["position", "mass"])
    assert catalog.boxsize[0] == BOX


def test_cz_is_read_and_written_as_a_velocity(tmp_path):
    columns, randoms = create_sky_table(400, 1), lr.read_catalog(create_sky_table(4000, 2), columns={"weight": None})
    values = [columns["RA"], columns["DEC"], columns["Z"] * SPEED_OF_LIGHT]
    expected = lr.read_catalog(columns).position
    assert_rejected(path := write_text(tmp_path, "ra dec z", values), "not redshifts", "--velocity-unit")
    np.testing.assert_allclose(lr.read_catalog(path, velocity_unit="km/s").position, expected)
    catalog = lr.read_catalog(write_text(tmp_path, "ra dec cz", values))
    np.testing.assert_allclose(catalog.position, expected)
    shifted_path = lr.write_shifted(catalog, tmp_path / "out", randoms=randoms, nmesh=16, bias=2, f=0.8, niterations=1)[
        0
    ]
    assert 1 < np.std(np.loadtxt(shifted_path)[:, 2] - values[2]) < 1000


def test_velocities_in_an_unstated_unit(tmp_path, command):
    options = {"boxsize": BOX, "redshift": 1, "omega_m": 0.25}
    expected = lr.read_catalog(DATA, **options).to_redshift_space().position
    shift = DATA["velocity"] * 2 / (100 * 2.75**0.5)
    path = write_table(tmp_path, "t.npz", {"position": DATA["position"] / BOX, "velocity": shift / BOX})
    assert_rejected(path, "not km/s", "--velocity-unit", unit="box", **options)
    assert_rejected(path, "--redshift", unit="box", velocity_unit="box", boxsize=BOX)
    catalog = lr.read_catalog(path, unit="box", velocity_unit="box", **options)
    np.testing.assert_allclose(catalog.to_redshift_space().position, expected, atol=1e-9)
    assert command("info", path, "--boxsize=200", "--unit=box", "--velocity-unit=km/s")[0] == 0
    for unit, velocity in ("Mpc/h", shift), ("m/s", DATA["velocity"] * 1e3):
        path = write_table(tmp_path, "t.npz", DATA | {"velocity": velocity})
        catalog = lr.read_catalog(path, **options)  # which is valid until its velocities are used
        assert_rejected(path, "not km/s", call=lambda _, catalog=catalog: catalog.to_redshift_space())
        assert_columns_equal(lr.read_catalog(path, velocity_unit=unit, **options), DATA, rtol=1e-13)


def test_shifts_are_converted_to_velocities_with_the_files_rsd_factor():
    table = DATA | {"velocity": DATA["velocity"] * 0.02, "rsd_factor": 0.02, "redshift": 1.0}
    assert_columns_equal(lr.read_catalog(table, velocity_unit="Mpc/h"), DATA, rtol=1e-13)


@pytest.mark.parametrize("create_catalog", [lr.read_catalog, lr.Catalog])
def test_velocities_of_a_table_in_memory_must_be_in_km_per_s(create_catalog):
    frame = pd.DataFrame(split_vectors(DATA | {"velocity": DATA["velocity"] / 1e4}))
    catalog = create_catalog(frame, boxsize=BOX, redshift=1)
    for subset in catalog, catalog.select(2e-5):
        assert_rejected(subset, "not km/s", call=lr.Catalog.to_redshift_space)
    lr.read_catalog(frame, boxsize=BOX, redshift=1, velocity_unit="km/s").to_redshift_space()
    frame[["x", "y", "z"]] /= BOX
    assert_rejected(frame, "not km/s", boxsize=BOX, unit="box")


def test_text_in_standard_units_imports_no_library_of_another_format(tmp_path):
    path = write_text(tmp_path, "boxsize = 200 Mpc/h\nx[Mpc/h] y[Mpc/h] z[Mpc/h]", [DATA["position"]])
    code = "import sys, largerecon as lr; lr.read_catalog(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert "largerecon.formats.text" in modules
    assert not {"astropy", "h5py", "pyarrow.parquet", "bigfile", "abacusnbody"} & set(modules)


def create_masked_table(dtype):
    columns = create_sky_table(50, 0)
    columns["WEIGHT"] = MaskedColumn(np.ones(50, dtype), mask=np.arange(50) == 17)
    columns["Z"][17] = 0.5
    return Table(columns | {"unused": MaskedColumn(np.arange(50), mask=True)})


@pytest.mark.parametrize("name", ASTROPY_FILES)
@pytest.mark.parametrize("dtype", ["i4", "u2", "f8"])
@pytest.mark.parametrize("options", [{}, {"serialize_method": "data_mask"}], ids=["default", "data_mask"])
def test_a_masked_value_in_a_file_is_rejected_with_its_row(tmp_path, name, dtype, options):
    path = write_astropy(tmp_path, name, create_masked_table(dtype), **options)
    assert_rejected(path, "row 17")
    assert len(lr.read_catalog(path, columns={"weight": "WEIGHT_FKP"})) == 50
    if name != "a.ecsv" or options:
        assert len(lr.read_catalog(path, zrange=(0, 0.3))) == 49


def test_a_masked_value_in_other_containers_is_rejected_with_its_row(tmp_path):
    table = create_masked_table(int)
    weight, position = table["WEIGHT"].data, DATA["position"][:50]
    arrow_table = pa.table(split_vectors({"position": position}) | {"weight": pa.array(weight)})
    pq.write_table(arrow_table, tmp_path / "nulls.parquet", row_group_size=10)
    with h5py.File(tmp_path / "netcdf.h5", "w") as file:
        file["position"], file["weight"] = position, weight.filled(-1)
        file["weight"].attrs["_FillValue"] = [-1]
    quantities = QTable({"position": position, "mass": MaskedColumn(weight, unit=u.Msun / littleh)})
    records = fits.getdata(write_astropy(tmp_path, "a.fits", table))
    for source in table, table.to_pandas(), quantities, records, arrow_table, *tmp_path.iterdir():
        assert_rejected(source, "row 17")
    for column in weight, table["WEIGHT"], quantities["mass"], da.from_array(weight, 10):
        with pytest.raises(lr.InputError, match="row 17"):
            lr.paint(lr.Catalog(position, BOX, column), nmesh=8)
