import h5py
import numpy as np
import pytest
from astropy.io import fits
from format_files import (
    BOX,
    TABLES,
    assert_rejected,
    create_halos,
    create_sky_table,
    read_table,
    split_vectors,
    write_fastpm,
    write_gadget_binary,
    write_quijote,
    write_rockstar,
    write_table,
)

import largerecon as lr
from largerecon.catalog.writers import ShiftedPositions
from largerecon.cli import main

DATA = create_halos()
PARAMETERS = {"nmesh": 16, "bias": 1.5, "f": 0.8}
SURVEY = PARAMETERS | {"smoothing_radius": 20, "niterations": 2}
ARGUMENTS = ["--boxsize", "200", "--nmesh", "16", "--bias", "1.5", "--f", "0.8"]


def compute_shifted(catalog, points=None, kind="disp+rsd", **options):
    position = np.asarray((points or catalog).position)
    shift = lr.shifts(lr.displacement(catalog, **PARAMETERS | options), position, kind)
    assert shift.std() > 0.5
    return position - shift


def assert_wrapped(actual, expected, atol=1e-9, corner=0):
    np.testing.assert_allclose((actual - expected + BOX / 2) % BOX - BOX / 2, 0, atol=atol)
    assert corner <= actual.min() and actual.max() < corner + BOX


def assert_other_columns_unchanged(actual, original, changed, rows=slice(None)):
    assert set(actual) == set(original)
    for name in set(original) - set(changed):
        np.testing.assert_array_equal(actual[name], original[name][rows], err_msg=name)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_keeps_its_format_columns_and_order(tmp_path, name):
    path = write_table(
        tmp_path, name, DATA | {"label": np.array([f"halo {i}" for i in range(300)], "S" if "h" in name else "U")}
    )
    catalog, before = lr.read_catalog(path, boxsize=BOX, stream=len(name) % 2).select(2.5e-5), path.read_bytes()
    data, randoms = lr.write_shifted(catalog, tmp_path / "out", randoms=2, **PARAMETERS)
    assert sorted((tmp_path / "out").iterdir()) == sorted([data, randoms]) and path.read_bytes() == before
    assert data.read_bytes()[:2] == before[:2]
    actual = read_table(data)
    assert_other_columns_unchanged(actual, read_table(path), "xyz", np.sort(np.argsort(-DATA["mass"])[:200]))
    assert_wrapped(np.column_stack([actual[axis] for axis in "xyz"]), compute_shifted(catalog))
    assert len(lr.read_catalog(randoms)) == 400


@pytest.mark.parametrize("convention", ["recsym", "reciso"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_survey_has_one_file_for_each_input(tmp_path, convention, stream):
    tables = {
        "t.fits": create_sky_table(400, 1),
        "t.parquet": create_sky_table(4000, 2),
        "t.fits.gz": create_sky_table(3000, 3),
        "t.csv": create_sky_table(1000, 4),
    }
    paths = [write_table(tmp_path, name, table) for name, table in tables.items()]
    data, randoms, _ = lr.read_survey(paths[0], paths[1:], zrange=(0.11, 0.15), stream=stream)
    store = tmp_path / "run.zarr" if stream else None
    out = lr.write_shifted(data, tmp_path / "out", randoms=randoms, convention=convention, store=store, **SURVEY)
    for path, (name, table) in zip(out, tables.items(), strict=True):
        assert path.name == name
        assert_other_columns_unchanged(
            read_table(path), table, ["RA", "DEC", "Z"], (table["Z"] > 0.11) & (table["Z"] < 0.15)
        )
    kind = "disp+rsd" if convention == "recsym" else "disp"
    for actual, points, field in (out[0], data, "disp+rsd"), (out[1:], randoms, kind):
        expected = compute_shifted(data, points, field, randoms=randoms, **SURVEY)
        np.testing.assert_allclose(lr.read_catalog(actual).position, expected, atol=1e-4)


def test_the_command_matches_pyrecon_on_a_survey(shared, tmp_path):
    case = np.load(shared / "pyrecon/survey_local.npz")
    for name in "data", "randoms":
        np.savez(tmp_path / name, position=case[f"{name}_positions"], weight=case[f"{name}_weights"])
    values = {name: case[name] for name in ("boxsize", "nmesh", "bias", "f", "los", "smoothing_radius", "niterations")}
    values["origin"] = case["boxcenter"] - case["boxsize"] / 2
    options = [f"--{name.replace('_', '-')}={','.join(map(str, np.ravel(v)))}" for name, v in values.items()]
    data, randoms, out = (str(tmp_path / name) for name in ("data.npz", "randoms.npz", "out"))
    assert main(["shift", data, out, "--randoms", randoms, *options]) == 0
    for name, key in ("data", "shifts_disp_rsd"), ("randoms", "randoms_head_shifts_disp_rsd"):
        shift = case[f"{name}_positions"] - np.load(f"{out}/{name}.npz")["position"]
        np.testing.assert_allclose(shift[: len(case[key])], case[key], atol=2e-3)


def test_randoms_that_do_not_cover_the_data(tmp_path, command):
    data = write_table(tmp_path, "t.fits", create_sky_table(400, 1))
    randoms = write_table(tmp_path, "t.parquet", create_sky_table(4000, 2, (0.3, 0.35)))
    status, _, error = command("shift", data, tmp_path / "out", "--randoms", randoms, "--preset=desi-bgs", "--nmesh=32")
    assert status == 2 and "t.parquet" in error and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("convention", "kind"), [("recsym", "disp+rsd"), ("reciso", "disp")])
def test_a_box_has_randoms_too(tmp_path, convention, kind):
    catalog = lr.Catalog(DATA["position"] - 100, BOX, origin=-100, weight=DATA["weight"])
    data, randoms = map(
        lr.read_catalog, lr.write_shifted(catalog, tmp_path, randoms="lattice", convention=convention, **PARAMETERS)
    )
    lattice = lr.Catalog((np.indices((32,) * 3).reshape(3, -1).T + 0.5) * BOX / 32 - 100)
    assert_wrapped(randoms.position, compute_shifted(catalog, lattice, kind), corner=-100)
    assert_wrapped(data.position, compute_shifted(catalog), corner=-100)
    np.testing.assert_array_equal(data.weight, DATA["weight"])


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda directory: write_quijote(directory, DATA, (100,), 2, 1.0), {"GroupLen": np.arange(300)}),
        (lambda directory: write_gadget_binary(directory / "snap", DATA, (100,)), {"ParticleIDs": DATA["id"]}),
        (lambda directory: write_rockstar(directory / "out.list", DATA), {"ID": DATA["id"], "T_|U|": 1}),
        (lambda directory: write_fastpm(directory / "fof", DATA), {"Length": np.rint(DATA["mass"] / 1e11)}),
    ],
)
def test_a_simulation_becomes_an_hdf5_table(tmp_path, capsys, make, kept):
    path = make(tmp_path)
    assert main(["shift", str(path), str(tmp_path / "out"), *ARGUMENTS, "--to-redshift-space"]) == 0
    data, randoms = (line.removeprefix("wrote ") for line in capsys.readouterr().out.splitlines())
    catalog, actual = lr.read_catalog(path, boxsize=BOX), lr.read_catalog(data)
    assert_wrapped(actual.position, compute_shifted(catalog.to_redshift_space()), atol=2e-5)
    np.testing.assert_array_equal(actual.velocity, catalog.velocity)
    assert actual.redshift == 1 and actual.boxsize.tolist() == [BOX] * 3 and len(lr.read_catalog(randoms)) == 6000
    with h5py.File(data) as file:
        for name, values in kept.items():
            np.testing.assert_array_equal(file[name], values)


def test_plain_arrays_keep_their_unit_and_type(tmp_path):
    values = np.column_stack([DATA["mass"], DATA["position"] * 1000]).astype(">f4", order="F")
    np.save(path := tmp_path / "a.npy", values)
    catalog = lr.read_catalog(path, boxsize=BOX, unit="kpc/h", columns={"position": [1, 2, 3]})
    actual = np.load(lr.write_shifted(catalog, tmp_path / "out", **PARAMETERS)[0])
    assert actual.dtype == values.dtype and (actual[:, 0] == values[:, 0]).all()
    assert_wrapped(actual[:, 1:] / 1000, compute_shifted(catalog), atol=1e-4)


def test_rounding_never_leaves_a_tracer_on_the_upper_face(tmp_path):
    position = np.array([[-1e-9, BOX - 1e-9, BOX], [5, 5, 5]], float)
    catalog = lr.read_catalog(write_table(tmp_path, "t.npz", {"position": position.astype("f4")}), boxsize=BOX)
    shifted = ShiftedPositions.save(
        tmp_path / "scratch", catalog.files, None, [position], (catalog.origin, catalog.boxsize)
    )
    shifted.write(0, catalog.files[0], tmp_path / "out.npz", {})
    assert_wrapped(np.load(tmp_path / "out.npz")["position"], position, atol=2e-5)


def test_the_rest_of_a_file_is_kept(tmp_path):
    lists = np.array([np.arange(i % 4, dtype="i4") for i in range(300)], object)
    columns = [fits.Column(name, "D", array=values) for name, values in split_vectors(DATA).items() if name != "id"]
    table = fits.BinTableHDU.from_columns([*columns, fits.Column("lists", "PJ()", array=lists)], name="LSS")
    table.header["SURVEY"] = "main"
    fits.HDUList([fits.PrimaryHDU(np.eye(3)), table, fits.ImageHDU(np.eye(4))]).writeto(
        tmp_path / "a.fits", checksum=True
    )
    with h5py.File(write_table(tmp_path, "group.h5", DATA), "a") as file:
        file["notes/seed"], file["halos/position"].attrs["unit"], file.attrs["code"] = 7, "Mpc/h", "ours"
    (tmp_path / "a.csv").write_text("A title\nx;y;z;mass;name\n" + '10,5;20;30;1,0E13;"a;b"\n50;60,25;70;2,50E13;007\n')
    for name, density in ("a.fits", 1.25e-5), ("group.h5", 1.25e-5), ("a.csv", None):
        catalog = lr.read_catalog(tmp_path / name, boxsize=BOX).select(density)
        lr.write_shifted(catalog, tmp_path / "out", **PARAMETERS)[1].unlink()
    with fits.open(tmp_path / "out/a.fits", checksum=True) as file:
        file.verify("exception")
        assert file[0].data.shape == (3, 3) and file[1].header["SURVEY"] == "main" and (file[2].data == np.eye(4)).all()
        assert list(map(list, file[1].data["lists"])) == list(
            map(list, lists[np.sort(np.argsort(-DATA["mass"])[:100])])
        )
    with h5py.File(tmp_path / "out/group.h5") as file:
        assert (file["notes/seed"][()], file["halos/position"].attrs["unit"], file.attrs["code"]) == (
            7,
            "Mpc/h",
            "ours",
        )
    title, _, first, second = (tmp_path / "out/a.csv").read_text().splitlines()
    assert title == "A title" and first.endswith(';1,0E13;"a;b"') and second.endswith(";2,50E13;007")
    assert "." not in first and not first.startswith("10,5;")


def test_nothing_is_overwritten_without_overwrite_and_inputs_never_are(tmp_path):
    path = write_table(tmp_path / "in", "t.fits", DATA)
    catalog, before = lr.read_catalog(path, boxsize=BOX), path.read_bytes()

    def shift(out, **options):
        return lr.write_shifted(catalog, out, **PARAMETERS | options)

    (tmp_path / "link").symlink_to(path.parent)
    for out in path.parent, tmp_path / "link", path:
        assert_rejected(out, "is the input", call=shift, overwrite=True)
    first = shift(tmp_path / "out")[0].read_bytes()
    assert_rejected(tmp_path / "out", "--overwrite", call=shift, bias=3)
    assert (tmp_path / "out/t.fits").read_bytes() == first and path.read_bytes() == before
    assert shift(tmp_path / "out", bias=3, overwrite=True)[0].read_bytes() != first
    same_name = lr.read_catalog(write_table(tmp_path, "t.fits", DATA), boxsize=BOX)
    assert_rejected(tmp_path / "new", "both be written", call=shift, randoms=same_name, los="z")


def test_a_failure_leaves_no_files(tmp_path):
    paths = [write_table(tmp_path, name, DATA) for name in ("t.npz", "t.fits")]
    catalog = lr.read_catalog(paths, boxsize=BOX)
    paths[1].write_bytes(paths[1].read_bytes()[:9000])
    assert_rejected(catalog, "t.fits", "truncated", call=lr.write_shifted, out=tmp_path / "out", **PARAMETERS)
    assert not any((tmp_path / "out").iterdir())
    assert_rejected(
        catalog.take(slice(None, None, -1)), "order", call=lr.write_shifted, out=tmp_path / "out", **PARAMETERS
    )
    whole = lr.read_catalog(write_table(tmp_path, "t.npz", {"position": DATA["position"].astype(int)}), boxsize=BOX)
    assert_rejected(whole, "integers", call=lr.write_shifted, out=tmp_path / "out", **PARAMETERS)
