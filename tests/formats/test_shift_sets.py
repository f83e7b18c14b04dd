"""What `shift` does to an output directory, or a store, that is already in use."""

import os
from contextlib import nullcontext

import jobs
import numpy as np
import pytest
from format_files import BOX, assert_rejected, create_halos, write_table

import largerecon as lr
from largerecon.catalog.writers import ShiftedPositions
from largerecon.engine.store.meshes import DiskArray

PARAMETERS = {"nmesh": 16, "bias": 1.5, "f": 0.8}


@pytest.fixture
def shift(tmp_path):
    """Shifts the mock of this file name, in a box or with randoms of these file names."""

    def read_table(name, row_count):
        position = np.random.default_rng(list(name.encode())).random((row_count, 3)) * BOX
        return write_table(tmp_path / "in", "t.npz", {"position": position}).rename(tmp_path / "in" / name)

    def shift_mock(name, *randoms_names, out=tmp_path / "out", **options):
        paths = [read_table(randoms_name, 20_000) for randoms_name in randoms_names]
        randoms = {"randoms": lr.read_catalog(paths), "los": "z"} if paths else {"randoms": 2}
        return lr.write_shifted(
            lr.read_catalog(read_table(name, 300), boxsize=BOX), out, **PARAMETERS | randoms | options
        )

    return shift_mock


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ([("a.npz", "r.npz")], ("b.npz", "r.npz")),
        ([("mock.1.npz",)], ("mock.2.npz",)),
        ([("a.npz", "r.npz", "s.npz")], ("a.npz", "r.npz")),
        ([("a.npz", "r.npz")], ("a.npz", "s.npz")),
        ([("a.npz", "r.npz"), ("b.npz", "s.npz")], ("a.npz", "s.npz")),
    ],
)
def test_one_mocks_files_are_never_left_beside_anothers(shift, tmp_path, earlier, later, overwrite):
    for names in earlier:
        shift(*names)
    before = jobs.read_tree(tmp_path / "out")
    with pytest.raises(lr.InputError, match="belongs with the shifted"):
        shift(*later, overwrite=overwrite)
    assert jobs.read_tree(tmp_path / "out") == before


def test_files_with_other_timestamps_are_still_kept_together(shift):
    for index, path in enumerate(shift("a.npz", "r.npz")):
        os.utime(path, (index, index))
    with pytest.raises(lr.InputError, match="belongs with the shifted data of another mock"):
        shift("b.npz", "r.npz", overwrite=True)
    shift("a.npz", "r.npz", overwrite=True)


@pytest.mark.parametrize("suffix", ["csv", "fits"])
@pytest.mark.parametrize("is_survey", [False, True])
def test_only_an_earlier_output_is_replaced(tmp_path, suffix, is_survey):
    def write_mock(directory, name, row_count, **columns):
        position = np.random.default_rng(row_count).random((row_count, 3)) * BOX
        path = write_table(tmp_path / directory, f"t.{suffix}", {"position": position, **columns})
        return path.rename(path.with_stem(name))

    def shift_into(directory):
        return lr.write_shifted(data, tmp_path / directory, overwrite=True, **PARAMETERS | options)

    data = lr.read_catalog(write_mock("in", "m", 300), boxsize=BOX).take(np.arange(300) % 10 > 0)
    options = {"randoms": lr.read_catalog(write_mock("in", "r", 5000)), "los": "z"} if is_survey else {"randoms": 2}
    for directory, row_count, columns in ("alone", 300, {}), ("rows", 290, {}), ("columns", 300, {"id": np.ones(300)}):
        write_mock(directory, "m", row_count, **columns)
        if directory != "alone":
            write_mock(directory, "r", 5000)
        before = jobs.read_tree(tmp_path / directory)
        with pytest.raises(lr.InputError, match="not recognisable as an earlier output"):
            shift_into(directory)
        assert jobs.read_tree(tmp_path / directory) == before

    for path in shift_into("out"):
        os.utime(path, (0, 0))  # without the marker, as in a copy or an output of release 0.1.0
    shift_into("out")[1].unlink()
    assert len(shift_into("out")) == 2


def test_two_concurrent_jobs_share_a_directory(shift, tmp_path, monkeypatch):
    write = ShiftedPositions.write

    def start_concurrent_job(*args):
        monkeypatch.setattr(ShiftedPositions, "write", write)
        shift(concurrent_name)
        write(*args)

    for name, concurrent_name in ("a.npz", "b.npz"), ("c.1.npz", "c.2.npz"):  # noqa: B007
        monkeypatch.setattr(ShiftedPositions, "write", start_concurrent_job)
        with pytest.raises(lr.InputError, match="belongs with") if name == "c.1.npz" else nullcontext():
            shift(name)
    shift("a.npz", overwrite=True)
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["a.npz", "a_randoms.h5", "b.npz", "b_randoms.h5", "c.2.npz", "c_randoms.h5"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_never_mixes_files_and_the_rerun_leaves_no_hidden_files(shift, tmp_path, overwrite):
    def read_positions(directory):
        return {path.name: lr.read_catalog(path).position.tobytes() for path in directory.glob("a*")}

    (out := tmp_path / "out").mkdir()
    if overwrite:
        shift("a.npz", bias=3)
    old = read_positions(out)
    with jobs.record_kill_states(out, tmp_path / "kills") as copies:
        shift("a.npz", overwrite=overwrite)
    new = read_positions(out)
    assert len(copies) > 2
    for copy in copies:
        assert any(read_positions(copy).items() <= whole.items() for whole in (old, new))
        assert any(copy.glob(".*"))
        shift("a.npz", out=copy, overwrite=overwrite)
        assert read_positions(copy) == new and not any(copy.glob(".*"))


def test_a_disk_that_cannot_hold_both_sets_is_rejected(shift, monkeypatch):
    shift("a.npz")
    jobs.limit_free_disk(monkeypatch, 20_000)
    with pytest.raises(lr.InputError, match="cannot hold both"):
        shift("a.npz", overwrite=True)


def test_a_store_with_more_variables_supplies_its_displacement_and_is_never_replaced(tmp_path, monkeypatch):
    catalog, store = lr.Catalog(create_halos()["position"], BOX), tmp_path / "run.zarr"
    lr.correct(lr.reconstruct(catalog, store=store, chunks=8, **PARAMETERS), allow_mismatch=True)
    options = PARAMETERS | {"convention": "reciso", "seed": 4, "overwrite": True}
    expected = [lr.read_catalog(path).position for path in lr.write_shifted(catalog, tmp_path / "a", **options)]
    before = jobs.read_tree(store)
    monkeypatch.setattr(DiskArray, "__setitem__", None)
    for path, position in zip(lr.write_shifted(catalog, tmp_path / "b", store=store, **options), expected, strict=True):
        np.testing.assert_allclose(lr.read_catalog(path).position, position, atol=1e-3)
    for other, change in (catalog, {"bias": 3}), (lr.Catalog(catalog.position[::-1], BOX), {}):
        assert_rejected(
            other, "never replaces", call=lr.write_shifted, out=tmp_path / "b", store=store, **options | change
        )
    assert jobs.read_tree(store) == before
