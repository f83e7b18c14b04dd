"""Small files in each format, written from the formats' definitions and their own libraries."""

import gzip
import struct

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table

import largerecon as lr

BOX = 200.0
VECTORS = {"position": ("x", "y", "z"), "velocity": ("vx", "vy", "vz")}


def create_halos(count=300, seed=0, box=BOX):
    rng = np.random.default_rng(seed)
    centres = rng.random((max(count // 10, 1), 3)) * box
    position = (centres[rng.integers(len(centres), size=count)] + rng.normal(0, box / 30, (count, 3))) % box
    return {
        "position": position,
        "velocity": rng.normal(0, 300, (count, 3)),
        "mass": 10 ** rng.uniform(13, 15, count),
        "weight": rng.uniform(0.5, 2, count),
        "id": 2**60 + rng.permutation(count),
    }


def split_vectors(columns):
    """The same table with x, y, z and vx, vy, vz."""
    result = {}
    for name, values in columns.items():
        result |= dict(zip(VECTORS[name], values.T, strict=True)) if name in VECTORS else {name: values}
    return result


def create_sky_table(count, seed, zrange=(0.1, 0.16)):
    rng = np.random.default_rng(seed)
    return {
        "RA": rng.uniform(-10, 15, count) % 360,
        "DEC": rng.uniform(-8, 12, count),
        "Z": rng.uniform(*zrange, count),
        "WEIGHT": rng.uniform(0.8, 1.5, count),
        "WEIGHT_FKP": rng.uniform(0.2, 0.5, count),
        "TARGETID": 2**60 + rng.permutation(count),
    }


def to_records(columns):
    return Table(columns).as_array()


def _write_group(path, columns, name="halos"):
    with h5py.File(path, "w") as file:
        for key, values in columns.items():
            file[f"{name}/{key}"] = values


def _wrap_with_gzip(write):
    def packed(path, columns):
        write(plain := path.with_name(f"plain_{path.stem}"), columns)
        path.write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()

    return packed


def _read_group(path):
    with h5py.File(path) as file:
        return {key: dataset[:] for key, dataset in file["halos"].items()}


def _write_fits(path, columns):
    Table(columns).write(path)


def _write_csv(path, columns, sep=","):
    pd.DataFrame(split_vectors(columns)).to_csv(path, index=False, sep=sep)


def _read_csv(path, sep=","):
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return _read_records(Table.read(file.read(), format="ascii.csv", delimiter=sep))


def _read_records(array):
    return {name: np.asarray(array[name]) for name in array.dtype.names}


def _read_table(path):
    return _read_records(Table.read(path))


# For each name of a file: how its usual library writes it, and reads it.
TABLES = {
    "t.fits": (lambda path, columns: _write_fits(path, split_vectors(columns)), _read_table),
    "vectors.fits": (_write_fits, _read_table),
    "t.fits.gz": (_wrap_with_gzip(_write_fits), _read_table),
    "group.h5": (_write_group, _read_group),
    "flat.h5": (lambda path, columns: _write_group(path, split_vectors(columns)), _read_group),
    "compound.hdf5": (lambda path, columns: Table(columns).write(path, path="a/b"), _read_table),
    "t.parquet": (
        lambda path, columns: pd.DataFrame(split_vectors(columns)).to_parquet(path, row_group_size=70),
        lambda path: dict(pd.read_parquet(path)),
    ),
    "vectors.parquet": (lambda path, columns: Table(columns).write(path), _read_table),
    "t.csv": (_write_csv, _read_csv),
    "t.csv.gz": (_wrap_with_gzip(_write_csv), _read_csv),
    "t.txt": (lambda path, columns: _write_csv(path, columns, " "), lambda path: _read_csv(path, " ")),
    "t.ecsv": (lambda path, columns: Table(split_vectors(columns)).write(path), _read_table),
    "t.npy": (lambda path, columns: np.save(path, to_records(columns)), lambda path: _read_records(np.load(path))),
    "t.npz": (lambda path, columns: np.savez(path, **columns), lambda path: dict(np.load(path))),
    "packed.npz": (
        lambda path, columns: np.savez_compressed(path, **split_vectors(columns)),
        lambda path: dict(np.load(path)),
    ),
}


def write_table(directory, name, columns):
    directory.mkdir(exist_ok=True)
    TABLES[name][0](directory / name, columns)
    return directory / name


def read_table(path):
    return {name: np.asarray(values) for name, values in split_vectors(TABLES[path.name][1](path)).items()}


def _split_rows(splits, count):
    edges = [0, *splits, count]
    return list(map(slice, edges, edges[1:]))


def write_quijote(directory, data, splits=(), snapshot=3, z=0.5, extra_bytes=0):
    directory = directory / f"groups_{snapshot:03d}"
    directory.mkdir(parents=True)
    shard_rows = _split_rows(splits, total := len(data["mass"]))
    for index, rows in enumerate(shard_rows):
        n = rows.stop - rows.start
        floats = data["mass"][rows] / 1e10, data["position"][rows] * 1e3, data["velocity"][rows] / (1 + z)
        body = np.arange(total, dtype="<i4")[rows].tobytes() + bytes(4 * n)
        body += b"".join(values.astype("<f4").tobytes() for values in floats) + bytes((48 + extra_bytes) * n)
        header = struct.pack("<iiiQI", n, total, 0, 0, len(shard_rows))
        (directory / f"group_tab_{snapshot:03d}.{index}").write_bytes(header + body)
    (directory / f"group_ids_{snapshot:03d}.0").write_bytes(bytes(28))
    return directory


def compute_particle_mass(count, box):
    return 0.3 * 27.7537 * box**3 / count


def write_gadget_binary(stem, data, splits=(), z=1.0, box=BOX, unit=1e3, labels=False, order="<", real="f4", gas=0):
    shard_rows = _split_rows(splits, total := len(data["id"]))
    for index, rows in enumerate(shard_rows):
        counts, masses = [gas, rows.stop - rows.start, 0, 0, 0, 0], [1, compute_particle_mass(total, box), 0, 0, 0, 0]
        totals = [gas * len(shard_rows), total, 0, 0, 0, 0]
        values = *counts, *masses, 1 / (1 + z), z, 0, 0, *totals, 0, len(shard_rows), box * unit, 0.3, 0.7, 0.7
        blocks = {"HEAD": struct.pack(f"{order}6i6d2d2i6I2i4d", *values).ljust(256, b"\0")}
        for label, column in ("POS ", data["position"] * unit), ("VEL ", data["velocity"] * (1 + z) ** 0.5):
            blocks[label] = np.vstack([np.zeros((gas, 3)), column[rows]]).astype(order + real).tobytes()
        blocks["ID  "] = np.append(np.zeros(gas, int), data["id"][rows]).astype(f"{order}u8").tobytes()
        with stem.with_name(f"{stem.name}.{index}" if splits else stem.name).open("wb") as file:
            for label, payload in blocks.items():
                size = struct.pack(f"{order}i", len(payload))
                if labels:
                    file.write(struct.pack(f"{order}i4sii", 8, label.encode(), len(payload) + 8, 8))
                file.write(size + payload + size)
    return stem


def write_gadget_hdf5(stem, data, splits=(), z=1.0, box=BOX, unit=1e3, version=4, groups=False, **compression):
    shard_rows, a = _split_rows(splits, total := len(data["id"])), 1 / (1 + z)
    if groups:
        columns = {"GroupPos": data["position"] * unit, "GroupVel": data["velocity"] * a}
        columns |= {"GroupMass": data["mass"] / 1e10, "GroupLen": np.arange(total)}
    else:
        columns = {"Coordinates": data["position"] * unit, "Velocities": data["velocity"] / a**0.5}
        columns["ParticleIDs"] = data["id"]
    for index, rows in enumerate(shard_rows):
        n = rows.stop - rows.start
        with h5py.File(f"{stem}.{index}.hdf5" if splits else f"{stem}.hdf5", "w") as file:
            header = file.create_group("Header").attrs
            header.update(BoxSize=box * unit, Time=a, Redshift=z)
            if groups:
                header.update(NumFiles=len(shard_rows), Ngroups_ThisFile=n, Ngroups_Total=total)
            else:
                header.update(NumFilesPerSnapshot=len(shard_rows), NumPart_ThisFile=[0, n], NumPart_Total=[0, total])
                header["MassTable"] = [0, compute_particle_mass(total, box)]
            if version == 4:
                file.create_group("Parameters").attrs.update(Omega0=0.3, UnitLength_in_cm=3.085678e24 / unit)
            else:
                header["Omega0"] = 0.3
            for name, values in columns.items() if n else ():
                file.create_dataset(f"{'Group' if groups else 'PartType1'}/{name}", data=values[rows], **compression)
    return stem


def write_rockstar(path, data, pid=None, trees=False, comments=""):
    count = len(data["mass"])
    columns = {"ID": data["id"], "Mvir": data["mass"], "Rvir": np.full(count, 900.0), "Rs": np.linspace(90, 300, count)}
    columns |= {name.upper(): values for name, values in split_vectors({key: data[key] for key in VECTORS}).items()}
    columns |= {"A[x]": np.zeros(count), "T/|U|": np.ones(count)} | ({} if pid is None else {"PID": pid})
    notes = f"#a = 0.500000\n#Om = 0.300000; Ol = 0.700000; h = 0.700000\n#Box size: {BOX:f} Mpc/h\n"
    if trees:
        columns = {"scale": np.full(count, 0.5)} | dict(reversed(columns.items()))
        columns = {f"{name.lower()}({i})": values for i, (name, values) in enumerate(columns.items())}
        notes = f"#Omega_M = 0.300000; Omega_L = 0.700000; h0 = 0.700000\n#Full box size = {BOX:f} Mpc/h\n"
    rows = pd.DataFrame(columns).to_csv(sep=" ", index=False, header=False)
    path.write_text(f"#{' '.join(columns)}\n{notes}{comments}#Units: Masses in Msun / h\n{rows}")
    return path


def write_fastpm(path, data, z=1.0, peculiar=0):
    bigfile = pytest.importorskip("bigfile")
    with bigfile.File(str(path), create=True) as file:
        with file.create("Header") as header:
            stated = {"BoxSize": BOX, "Time": 1 / (1 + z), "Omega0": 0.3, "UsePeculiarVelocity": peculiar}
            for key, value in (stated | {"MassTable": [0.0, 10.0], "UnitLength_in_cm": 3.085678e24}).items():
                header.attrs[key] = value
        file.create_from_array("1/Position", data["position"][:7])
        file.create_from_array("LL-0.200/Position", data["position"], Nfile=3)
        file.create_from_array("LL-0.200/Velocity", data["velocity"] / (1 if peculiar else 1 + z))
        file.create_from_array("LL-0.200/Length", np.rint(data["mass"] / 1e11).astype("i4"))
    return path


def assert_columns_equal(catalog, data, names=("position", "velocity", "mass", "weight"), rtol=0.0):
    for name in names:
        np.testing.assert_allclose(np.asarray(getattr(catalog, name)), data[name], rtol=rtol, atol=0, err_msg=name)


def assert_rejected(path, *arguments, call=lr.read_catalog, **options):
    """The error is one line that names the file and has these phrases."""
    with pytest.raises(lr.InputError) as caught:
        call(path, **options)
    message = str(caught.value)
    assert "\n" not in message
    assert all(word in message for word in (getattr(path, "name", ""), *arguments)), message
