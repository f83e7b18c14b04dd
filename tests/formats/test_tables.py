import gzip
import io
import pickle
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table
from format_files import (
    BOX,
    TABLES,
    assert_columns_equal,
    assert_rejected,
    create_halos,
    split_vectors,
    to_records,
    write_table,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.catalog.summary import summarize_catalog
from largerecon.cli.inputs import parse_column_names
from largerecon.formats.binary import create_opener
from largerecon.formats.compression import DeflateOpener
from largerecon.tables.columns import load_rows
from largerecon.tables.table import concatenate_tables, filter_rows, wrap_arrays

DATA = create_halos()


@pytest.mark.parametrize("name", TABLES)
def test_every_table_format_gives_its_values_whole_or_streamed(tmp_path, name):
    path = write_table(tmp_path, name, DATA)
    path = path.rename(tmp_path / "no_suffix")
    whole, streamed = (lr.read_catalog(path, boxsize=BOX, stream=stream) for stream in (None, True))
    assert streamed.lazy and not whole.lazy
    assert whole.space is None and whole.attrs["source"] == str(path)
    assert_columns_equal(whole, DATA)
    assert_columns_equal(streamed, DATA)
    np.testing.assert_array_equal(load_rows(streamed.position, slice(65, 213)), DATA["position"][65:213])
    np.testing.assert_array_equal((streamed.velocity[100:] * 2).compute(), DATA["velocity"][100:] * 2)
    assert_columns_equal(pickle.loads(pickle.dumps(whole)), DATA)


@pytest.mark.parametrize("name", [name for name in TABLES if not name.endswith(("csv", "txt"))])
@pytest.mark.parametrize("stream", [False, True])
def test_a_truncated_file_is_rejected_when_it_is_opened(tmp_path, name, stream):
    path = write_table(tmp_path, name, DATA)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert_rejected(path, "truncated", boxsize=BOX, stream=stream)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TABLES)
def test_a_damaged_file_gives_a_catalogue_or_an_input_error(tmp_path, name):
    path, rng, rejection_count = write_table(tmp_path, name, create_halos(20)), np.random.default_rng(5), 0
    clean = np.frombuffer(path.read_bytes(), np.uint8)
    for trial in range(24):
        damaged = clean.copy()
        damaged[rng.integers(len(clean), size=3)] = rng.integers(256, size=3)
        path.write_bytes(damaged[: rng.integers(len(clean))] if trial % 3 == 0 else damaged)
        try:
            assert np.isfinite(lr.read_catalog(path, boxsize=BOX).position).all()
        except lr.InputError as error:
            assert name in str(error) and "\n" not in str(error)
            rejection_count += 1
    assert rejection_count


def test_a_damaged_float_type_in_a_compound_dataset_is_rejected(tmp_path):
    path = write_table(tmp_path, "compound.hdf5", DATA)
    layout, bias = bytes([52, 11, 0, 52]), (1023).to_bytes(4, "little")  # of a float64's exponent and mantissa
    path.write_bytes(path.read_bytes().replace(layout + bias, layout + (2000).to_bytes(4, "little"), 1))
    assert_rejected(path, "overlap")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_with_a_wrong_checksum_is_rejected(tmp_path, save):
    save(path := tmp_path / "a.npz", position=DATA["position"])
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\x01\x02") + 16] ^= 1
    path.write_bytes(content)
    assert_rejected(path, "damaged", boxsize=BOX)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_large_file_streams_in_a_fraction_of_its_size(tmp_path, monkeypatch, save):
    for module in "tables.assembly", "formats.npy":
        monkeypatch.setattr(f"largerecon.{module}.STREAM_THRESHOLD_BYTES", 2**20)
    position = np.tile(DATA["position"][:64], (2**14, 1))
    save(tmp_path / "big", position)
    tracemalloc.start()
    catalog = lr.read_catalog(next(tmp_path.iterdir()), boxsize=BOX)
    rows = load_rows(catalog.position, slice(1_000_000, 1_010_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert catalog.lazy and catalog.resident_bytes == 0 and peak < position.nbytes / 5
    np.testing.assert_array_equal(rows, position[1_000_000:1_010_000])


def test_a_streamed_catalogue_reconstructs_like_one_in_memory(tmp_path):
    path = write_table(tmp_path, "t.fits", DATA)
    one, other = (
        lr.reconstruct(
            lr.read_catalog(path, boxsize=BOX, redshift=1, stream=stream).select(2e-5).to_redshift_space(),
            nmesh=16,
            bias=2,
            f=0.8,
        )
        for stream in (False, True)
    )
    np.testing.assert_array_equal(one.delta_rec, other.delta_rec)


def test_a_compressed_stream_reads_any_range_in_any_order(tmp_path):
    rng = np.random.default_rng(0)
    content = rng.bytes(3_000_000) + bytes(2_000_000)
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(content[:99_999], 1) + gzip.compress(content[99_999:], 1))
    source = create_opener(path)
    for start, count in rng.integers(1, [len(content), 400_000], (20, 2)).tolist():
        with source() as file:
            file.seek(start)
            assert file.read(count) == content[start : start + count]
    assert isinstance(source, DeflateOpener) and len(source.checkpoints) > 2
    with pickle.loads(pickle.dumps(source))() as file:
        assert file.seek(0, io.SEEK_END) == len(content)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 4), st.integers(0, 40), st.integers(0, 40))
def test_concatenating_and_filtering_tables_matches_arrays(lengths, step, start, count):
    values = np.arange(sum(lengths))
    table = concatenate_tables([wrap_arrays({"a": part}) for part in np.split(values, np.cumsum(lengths)[:-1])])
    rows = slice(start, start + count)
    cut = filter_rows(table, "a", lambda a: a % step == 0)
    np.testing.assert_array_equal(cut.read(["a"], rows)["a"], values[::step][rows])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [">f8", ">f4", "<f4"])
def test_plain_arrays_in_any_layout(tmp_path, order, dtype):
    position = DATA["position"].astype(dtype, order=order)
    np.save(tmp_path / "a.npy", position)
    np.savez_compressed(tmp_path / "a.npz", Position=position, BoxSize=BOX, redshift=0.5, linear=np.zeros((4, 4, 4)))
    np.testing.assert_array_equal(lr.read_catalog(tmp_path / "a.npy", boxsize=BOX).position, position)
    catalog = lr.read_catalog(tmp_path / "a.npz", stream=True)
    np.testing.assert_array_equal(load_rows(catalog.position, slice(7, 90)), position[7:90])
    assert catalog.redshift == 0.5 and catalog.boxsize.tolist() == [BOX] * 3


def test_columns_without_names_must_be_named(tmp_path):
    np.save(path := tmp_path / "a.npy", np.column_stack([DATA["weight"], DATA["position"]]))
    assert_rejected(path, "4 columns", "--columns", boxsize=BOX)
    catalog = lr.read_catalog(path, boxsize=BOX, columns={"position": [1, 2, 3], "weight": 0})
    assert_columns_equal(catalog, DATA, ["position", "weight"])
    np.save(path, DATA["position"])
    assert_rejected(path, "sky=0,1,2")  # with no box, three columns could be RA, DEC and Z


def test_pickles_are_never_loaded(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.save(tmp_path / "a.npy", np.array([FileCreator()]))
    assert_rejected(tmp_path / "a.npy", "pickled")
    np.savez(tmp_path / "a.npz", position=DATA["position"], notes=np.array([FileCreator()]))
    assert len(lr.read_catalog(tmp_path / "a.npz")) == 300
    assert not (tmp_path / "ran").exists()


def test_unknown_empty_and_absent_files(tmp_path):
    assert_rejected(tmp_path / "absent.fits", "does not exist")
    assert_rejected(tmp_path, "unknown format")
    for content, cause in (b"", "empty"), (bytes(range(256)), "unknown format"), (b"Dear all,\n", "unknown format"):
        (path := tmp_path / "a.dat").write_bytes(content)
        assert_rejected(path, cause)
    assert_rejected(write_table(tmp_path, "t.fits", {name: values[:0] for name, values in DATA.items()}), "empty")


def test_columns_are_found_in_any_case_or_named(tmp_path):
    plain = split_vectors(DATA)
    assert_columns_equal(lr.read_catalog({name.title(): values for name, values in plain.items()}), DATA)
    path = write_table(tmp_path, "t.csv", {f"my_{name}": values for name, values in plain.items()})
    assert_rejected(path, "no column x", "my_x")
    names = parse_column_names("position=my_x,MY_Y,my_z,vx=my_vx,vy=my_vy,vz=my_vz,mass=my_mass,weight=my_weight")
    assert_columns_equal(lr.read_catalog(path, columns=names), DATA)
    assert_rejected(path, "no column m200", columns=names | {"mass": "m200"})
    product = lr.read_catalog(path, columns=names | {"weight": ["my_weight", "my_mass"], "mass": None})
    assert product.mass is None
    np.testing.assert_array_equal(product.weight, DATA["weight"] * DATA["mass"])
    assert_columns_equal(lr.read_catalog(path, columns=names | {"weight": "my_mass"}), DATA | {"weight": DATA["mass"]})
    assert_columns_equal(
        lr.read_catalog(path, columns={a: f"my_{a}" for a in "xyz"} | {"weight": None}), DATA, ["position"]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"MASS": DATA["mass"] * 2}, "mass is ambiguous"),
        ({"pos": DATA["position"][::-1]}, "position is ambiguous"),
        ({"RA": DATA["mass"] * 0, "DEC": DATA["mass"] * 0}, "ambiguous"),
        ({"z": None}, "no column z"),
        ({"weight": DATA["weight"][:5]}, "weight has 5 rows"),
        ({"weight": DATA["position"]}, "one number in each row"),
        ({"mass": DATA["mass"].astype(str)}, "real numbers"),
        ({"y": np.where(np.arange(300) == 17, np.nan, 1)}, "row 17"),
    ],
)
def test_absent_ambiguous_and_invalid_columns(tmp_path, change, cause):
    np.savez(path := tmp_path / "a.npz", **{k: v for k, v in (split_vectors(DATA) | change).items() if v is not None})
    assert_rejected(path, cause)
    assert_rejected(path, cause, call=lambda path: summarize_catalog(lr.read_catalog(path, stream=True)))


def test_the_box_and_redshift_come_from_the_file(tmp_path):
    Table(DATA, meta={"BOXSIZE": BOX, "REDSHIFT": 0.8, "ORIGIN": "NOIRLab"}).write(tmp_path / "a.fits")
    with h5py.File(write_table(tmp_path, "group.h5", DATA), "a") as file:
        file.attrs["BoxSize"], file["halos/redshift"] = [BOX] * 3, 0.8
    frame = pd.DataFrame(split_vectors(DATA))
    frame.attrs = {"boxsize": BOX, "redshift": 0.8}
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"# BoxSize = {BOX} Mpc/h, redshift: 0.8\n{frame.to_csv()}")
    for path in tmp_path.iterdir():
        catalog = lr.read_catalog(path, boxsize=BOX)
        assert lr.read_catalog(path).boxsize.tolist() == [BOX] * 3 and catalog.redshift == 0.8
        assert_rejected(path, "boxsize is 200, not the 300", boxsize=300)
        assert_rejected(path, "redshift is 0.8", redshift=0.5)


def test_one_of_several_tables_is_chosen_by_name(tmp_path):
    other = create_halos(seed=1)
    units = [fits.BinTableHDU(to_records(data), name=name) for name, data in (("A", other), ("B", DATA))]
    fits.HDUList([fits.PrimaryHDU(np.ones((5, 7))), *units]).writeto(tmp_path / "a.fits")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"], file["b"] = to_records(other), to_records(DATA)
    np.savez(tmp_path / "a.npz", a=to_records(other), b=to_records(DATA))
    for path in tmp_path.iterdir():
        assert_rejected(path, "ambiguous", "--table")
        assert_rejected(path, "no table c", table="c")
        assert_columns_equal(lr.read_catalog(path, table="b"), DATA)


def test_a_fits_file_that_ends_in_a_later_header_is_rejected(tmp_path):
    path = write_table(tmp_path, "t.fits", DATA)
    path.write_bytes(path.read_bytes() + path.read_bytes()[2880:3200])
    assert_rejected(path, "truncated")


def test_scaled_fits_columns(tmp_path):
    stored = np.rint(DATA["position"] * 100 - 10_000).astype("i2")
    Table(split_vectors({"position": stored})).write(path := tmp_path / "a.fits")
    for n in (1, 2, 3):
        fits.setval(path, f"TSCAL{n}", value=0.01, ext=1)
        fits.setval(path, f"TZERO{n}", value=100.0, ext=1)
    expected = np.column_stack([fits.getdata(path)[axis] for axis in "xyz"])
    np.testing.assert_allclose(lr.read_catalog(path).position, expected, atol=1e-9)
    np.testing.assert_allclose(expected, DATA["position"], atol=0.006)


def test_wrong_units_are_named_and_stated_ones_converted(tmp_path):
    for factor, unit, cause in (1000, "kpc/h", "kpc/h"), (1 / BOX, "box", "fractions"):
        path = write_table(tmp_path, "t.npz", DATA | {"position": DATA["position"] * factor})
        assert_rejected(path, cause, f"unit={unit}", boxsize=BOX)
        assert_columns_equal(lr.read_catalog(path, boxsize=BOX, unit=unit), DATA, rtol=1e-14)
    table = Table(DATA | {"position": DATA["position"] * 1000, "velocity": DATA["velocity"] * 1000})
    table.write(path := tmp_path / "a.fits")
    fits.setval(path, "TUNIT1", value="h^-1 kpc", ext=1)
    fits.setval(path, "TUNIT2", value="m s-1", ext=1)
    assert_columns_equal(lr.read_catalog(path, boxsize=BOX), DATA, rtol=1e-14)
    fits.setval(path, "TUNIT1", value="Mpc", ext=1)
    assert_rejected(path, "is in Mpc,")


def test_a_centred_box_has_negative_mesh_coordinates(tmp_path):
    catalog = lr.read_catalog(write_table(tmp_path, "t.fits", {"position": DATA["position"] - 100}), boxsize=BOX)
    assert lr.reconstruct(catalog, nmesh=8, bias=2).x[0] == -100
    assert not lr.read_catalog({"position": DATA["position"] - 5}, boxsize=BOX).origin.any()


def test_positions_on_the_faces_wrap_and_keep_their_weight(tmp_path):
    edges = [0, BOX, -1e-9, np.nextafter(np.float32(BOX), np.float32(0))]
    path = write_table(tmp_path, "t.fits", {"position": np.repeat(edges, 3).reshape(4, 3).astype(">f4")})
    delta = lr.reconstruct(lr.read_catalog(path, boxsize=BOX), nmesh=8, bias=2).delta_g.to_numpy()
    assert delta[0, 0, 0] == pytest.approx(511, abs=0.01) and abs(delta.sum()) < 0.01


def test_big_endian_columns_in_memory():
    native = {name: DATA[name] for name in ("position", "weight", "velocity", "mass")}
    one, other = (
        lr.reconstruct(
            lr.Catalog(**data, boxsize=BOX, redshift=1).select(2e-5).to_redshift_space(), nmesh=8, bias=2, f=0.8
        )
        for data in (native, {name: values.astype(">f8") for name, values in native.items()})
    )
    np.testing.assert_array_equal(one.delta_rec, other.delta_rec)


def test_a_list_of_files_is_concatenated(tmp_path):
    parts = [{name: values[rows] for name, values in DATA.items()} for rows in (slice(100), slice(0), slice(100, 300))]
    paths = [write_table(tmp_path, *pair) for pair in zip(("t.csv", "t.fits", "group.h5"), parts, strict=True)]
    assert_columns_equal(lr.read_catalog(paths, boxsize=BOX), DATA)
    assert_rejected([*paths, paths[0]], "t.csv", "twice")
    unweighted = write_table(tmp_path, "t.npz", {"position": DATA["position"]})
    assert_rejected([*paths, unweighted], "t.npz", "weights")
    np.savez(unweighted, **DATA, boxsize=BOX)
    assert_rejected([*paths, unweighted], "t.npz", "boxsize")


def test_a_directory_of_parquet_parts(tmp_path):
    dd.from_pandas(pd.DataFrame(split_vectors(DATA)), npartitions=12).to_parquet(path := tmp_path / "parts")
    assert_columns_equal(lr.read_catalog(path), DATA)
    (path / "part.4.parquet").unlink()
    assert_rejected(path, "part.4.parquet")


@pytest.mark.parametrize("make", [lr.Catalog, lr.read_catalog])
def test_tables_in_memory(make):
    frame = pd.DataFrame(split_vectors(DATA)).assign(label="halo")
    for table in frame, Table(DATA), to_records(DATA), DATA:
        assert_columns_equal(make(table, boxsize=BOX), DATA)
    for table in dd.from_pandas(frame, npartitions=3), {name: da.from_array(v, 70) for name, v in DATA.items()}:
        catalog = make(table, boxsize=BOX)
        assert catalog.lazy
        assert_columns_equal(catalog, DATA)
    assert_columns_equal(make(frame[["z", "y", "x"]], boxsize=BOX), DATA, ["position"])
    masked = Table(DATA, masked=True)
    masked["weight"].mask[3] = True
    assert_rejected(masked, "weight has missing values", call=make)
