"""Inputs that contradict each other are refused with their cause, and valid inputs never are."""

from dataclasses import replace

import numpy as np
import pytest
import random_mocks
import reference
import xarray as xr
from astropy.table import Table

import largerecon as lr
from largerecon.catalog.sampling import SAMPLE_ROWS
from largerecon.catalog.summary import summarize_catalog
from largerecon.checks.catalogs import find_weight_mismatches
from largerecon.cosmology import load_fiducial_table

PARAMETERS = {"bias": 2.0, "f": 0.76, "nmesh": 16}
SURVEY = {"size": 700, "density": 3e-4, "bias": 2, "ratio": 4, "holes": 3, "shuffled": False, "tiled": False}


@pytest.fixture(scope="module")
def survey():
    """Clustered data and randoms, with a falling n(z) and FKP weights."""
    return random_mocks.make_cut_sky(1, **SURVEY, decline=2, fkp=True)[:2]


@pytest.fixture(scope="module")
def box(halos):
    """Redshift-space positions along z, in a box of 250 Mpc/h."""
    return halos.to_redshift_space("z").position % 250


def cut_sky_range(catalog, reference_catalog, axis, fraction):
    """The rows in the lowest `fraction` of the reference's range of distance, RA or DEC."""
    values, limits = (random_mocks.convert_to_sky(c.position)[axis] for c in (catalog, reference_catalog))
    return catalog.take(values < limits.min() + fraction * np.ptp(limits))


def write_sky_table(path, catalog, **columns):
    distance, ra, dec = random_mocks.convert_to_sky(catalog.position)
    Table({"RA": ra % 360, "DEC": dec, "Z": distance / 3000} | columns).write(path)
    return path


@pytest.mark.parametrize("seed", range(15))
def test_valid_boxes_and_cut_skies_are_not_refused(seed):
    """benchmarks/checks.py runs hundreds more."""
    catalog, parameters = random_mocks.make_box(seed)
    data, randoms, survey_parameters = random_mocks.make_cut_sky(seed)
    for run in (
        lr.displacement(catalog, nmesh=8, **parameters),
        lr.displacement(data, randoms=randoms, nmesh=24, niterations=0, **survey_parameters),
    ):
        assert "allow_mismatch" not in run.attrs
        assert run.displacement.std() > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d, r: (cut_sky_range(d, r, 0, 0.7), r), "do not match.* distance from .*redshift range"),
        (lambda d, r: (cut_sky_range(d, r, 2, 0.8), r), "do not match.* DEC from .*footprint"),
        (lambda d, r: (d, cut_sky_range(r, r, 1, 0.9)), "do not cover.* RA from .*footprint"),
        (lambda d, r: (d, cut_sky_range(r, r, 0, 0.8)), "do not cover.* distance from"),
        (lambda d, r: (d, replace(r, weight=None)), "weighted differently.*WEIGHT_FKP"),
        (lambda d, r: (d.select(weight="number"), r), "weighted differently"),
        (lambda d, r: (r, d), "swapped"),
        (lambda d, r: (d, replace(r, position=r.position * 0.68)), "do not (cover|match)"),
    ],
)
def test_randoms_that_contradict_the_data_are_refused(survey, change, cause, tmp_path):
    data, randoms = change(*survey)
    with pytest.raises(lr.InputError, match=f"{cause}.*allow_mismatch"):
        lr.displacement(data, randoms=randoms, store=tmp_path / "a.zarr", **PARAMETERS)
    assert not list(tmp_path.iterdir())


def test_flat_randoms_are_refused_for_a_falling_density(survey):
    _, flat, _ = random_mocks.make_cut_sky(1, **SURVEY, decline=0, fkp=False)
    with pytest.raises(lr.InputError, match=r"distance from .*n\(z\)"):
        lr.displacement(replace(survey[0], weight=None), randoms=flat, **PARAMETERS)


def test_the_reference_cases(shared):
    def run_survey(name):
        data, randoms, _ = lr.read_survey(shared / "cases/nz_data.npy", shared / f"cases/nz_randoms_{name}.npy")
        field = lr.displacement(data, randoms=randoms, bias=2, f=0.8, smoothing_radius=15, niterations=3)
        return np.sum(lr.shifts(field, data.position) * reference.normalize_vectors(data.position), 1).mean()

    assert abs(run_survey("matched")) < 0.5
    with pytest.raises(lr.InputError, match=r"nz_randoms_flat.npy do not match.*n\(z\)"):
        run_survey("flat")
    assert lr.paint(lr.read_catalog(shared / "cases/box400.txt", boxsize=400), nmesh=8).tracers == 20_000
    with pytest.raises(lr.InputError, match="do not fit in it: check boxsize"):
        lr.paint(lr.read_catalog(shared / "cases/box400.txt", boxsize=300), nmesh=8)
    with pytest.raises(lr.InputError, match=r"σ₈ = 18.*transfer function"):
        lr.simulate(boxsize=100, nparticles=32, seed=1, spectrum=shared / "cases/transfer.txt")


def test_small_gaps_in_the_randoms_alone_are_refused():
    rng = np.random.default_rng(0)
    data, randoms = (1000 + 300 * rng.random((count, 3)) for count in (1000, 2_000_000))
    randoms = randoms[(randoms % 30 > 22).any(1)]
    with pytest.raises(lr.InputError, match=r"do not cover the data: \d+% of its weight .* ran_min=0.01"):
        lr.paint(lr.Catalog(data), randoms=lr.Catalog(randoms), smoothing_radius=2, cellsize=3)


def test_sparse_randoms_lower_the_default_mask_threshold():
    rng = np.random.default_rng(0)
    data, randoms = (lr.Catalog(1000 + 400 * rng.random((count, 3))) for count in (1280, 2560))
    options = {"randoms": randoms, "smoothing_radius": 15}
    run = lr.paint(data, **options)
    assert run.ran_min == pytest.approx(2560 / 80**3 / 5, rel=0.5)
    assert (run.delta_g[20:-20, 20:-20, 20:-20] > 0).sum() > 0.7 * 1280 * (run.nmesh[0] - 40) ** 3 / 80**3 * 5
    with pytest.raises(lr.InputError, match=r"ran_min=0\.01"):
        lr.paint(data, ran_min=0.01, **options)


@pytest.mark.parametrize(
    ("make_catalog", "cause"),
    [
        (lambda x: lr.Catalog(x, 200), "do not fit in it"),
        (lambda x: lr.Catalog(x, [250, 250, 220]), "do not fit in it"),
        (lambda x: lr.Catalog(x, 280), "do not fill it evenly"),
        (lambda x: lr.Catalog(x, 1000), "do not fill it evenly"),
        (lambda x: lr.Catalog(x[abs(x[:, 1] - 100) > 12], 250), r"0.0% of the data's weight lies at y from 9\d"),
        (lambda x: lr.Catalog(x[(x > 125).any(1)], 250), "x from 0 to 125 Mpc/h, y from 0 to 125"),
    ],
)
def test_a_box_that_its_tracers_do_not_fill_is_refused(box, make_catalog, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.reconstruct(make_catalog(box), **PARAMETERS)


@pytest.mark.parametrize("copies", [1, 2, 3])
def test_distortions_along_another_axis_are_refused(box, copies):
    position = random_mocks.tile_box(box[:, [2, 1, 0]], box, copies)[0]
    catalog = lr.Catalog(position, 250 * copies)
    with pytest.raises(lr.InputError, match=r"los is z, but .* along x"):
        lr.displacement(catalog, **PARAMETERS)
    assert lr.displacement(catalog, los="x", **PARAMETERS).los == "x"


def test_lattices_are_not_taken_for_empty_slabs():
    lattice = reference.compute_node_positions((32,) * 3, np.full(3, 1000.0), 0).reshape(-1, 3)
    np.testing.assert_allclose(lr.paint(lr.Catalog(lattice, 1000), nmesh=32).delta_g, 0, atol=1e-5)


@pytest.mark.parametrize("jitter", [0.1, 1.5])
def test_a_perturbed_lattice_is_refused_only_with_an_empty_slab(jitter):
    lattice = reference.compute_node_positions((32,) * 3, np.full(3, 250.0), 0).reshape(-1, 3)
    position = lattice + np.random.default_rng(0).normal(0, jitter, lattice.shape)
    assert lr.paint(lr.Catalog(position, 250), nmesh=8).tracers == 32**3
    with pytest.raises(lr.InputError, match="do not fill it evenly"):
        lr.paint(lr.Catalog(position[abs(position[:, 0] - 125) > 30], 250), nmesh=8)


def test_the_sample_spans_ordered_rows_and_does_not_depend_on_batches():
    import dask.array as da

    position = np.linspace(0, 1000, 3 * 1_200_000).reshape(-1, 3)
    first, second = (summarize_catalog(lr.Catalog(x)).sample for x in (position, da.from_array(position, 500_000)))
    np.testing.assert_array_equal(first.position, second.position)
    np.testing.assert_allclose(first.position[0], np.linspace(0, 1000, SAMPLE_ROWS), atol=1100 / SAMPLE_ROWS)


@pytest.mark.parametrize(
    ("rows", "value", "is_mass", "cause"),
    [
        ([17], -999, False, r"weight in row 17 is negative \(-999\)"),
        ([17, 40], 999_999, False, "weight in row 17 is 999999"),
        (slice(None, None, 50), -1e13, True, "mass in row 0 is negative"),
        (slice(1500, None), 0, True, "mass is zero in 81% of the rows"),
        (slice(1500, None), 0, False, "weight is zero in 81% of the rows"),
    ],
)
def test_weights_that_stand_for_missing_values_are_refused(halos, rows, value, is_mass, cause):
    column = np.array(halos.mass) if is_mass else np.linspace(0.8, 1.2, len(halos))
    column[rows] = value
    catalog = replace(halos, mass=column).select(weight="mass") if is_mass else replace(halos, weight=column)
    with pytest.raises(lr.InputError, match=cause):
        lr.reconstruct(catalog, bias=2, nmesh=16)


@pytest.mark.parametrize("sentinel", [999, 9999, 999_999])
@pytest.mark.parametrize("row_count", [2, 30])
def test_unequal_sentinel_weights_are_refused(halos, survey, sentinel, row_count):
    def insert_sentinels(catalog):
        weight = np.array(catalog.weight)
        weight[np.random.default_rng(0).choice(len(weight), row_count, replace=False)] *= sentinel
        return replace(catalog, weight=weight)

    data, randoms = survey
    for name, catalog, options in (
        ("data", insert_sentinels(replace(halos, weight=np.linspace(0.2, 0.7, len(halos)))), {}),
        ("data", insert_sentinels(data), {"randoms": randoms}),
        ("randoms", data, {"randoms": insert_sentinels(randoms)}),
    ):
        with pytest.raises(lr.InputError, match=f"the {name}.*: the weight in row .* all but {row_count} of the rows"):
            lr.displacement(catalog, **PARAMETERS, **options)


@pytest.mark.parametrize("row_count", [300, 5000])
def test_long_tails_of_weights_are_not_outliers(halos, row_count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        mass, fkp = rng.choice(halos.mass, row_count), 1 / (1 + 50 * np.exp(-5 * rng.random(row_count)))
        pip = 129 / (1 + rng.binomial(128, rng.beta(1, 0.5, row_count)))
        for weight in (mass, mass * 10 ** rng.normal(0, 1.3, row_count), fkp, pip, pip * fkp):
            summary = summarize_catalog(lr.Catalog(halos.position[:row_count], weight=weight))
            assert not list(find_weight_mismatches(summary, "the data"))


def test_noisy_masses_and_veto_flags_are_valid_weights(halos):
    rng = np.random.default_rng(0)
    for weight in (halos.mass * 10 ** rng.normal(0, 1, len(halos)), rng.random(len(halos)) > 0.2):
        assert lr.paint(replace(halos, weight=weight), nmesh=8).weighting == "other"


def test_the_growth_rate_is_required_in_redshift_space_and_must_be_plausible(survey, halos, tmp_path, command):
    data, randoms = (write_sky_table(tmp_path / f"{i}.fits", catalog) for i, catalog in enumerate(survey))
    arguments = ["reconstruct", data, tmp_path / "a.zarr", "--randoms", randoms, "--bias", 2, "--nmesh", 12]
    for options, cause in (([], "no growth rate was given"), (["--f", 76], "f is 76")):
        status, _, error = command(*arguments, *options)
        assert (status, cause in error) == (2, True)
    assert command(*arguments, "--f", 0)[0] == 0
    with pytest.raises(lr.InputError, match="no growth rate was given"):
        lr.reconstruct(halos.to_redshift_space(), bias=2)


def test_weighting_by_number_applies_to_the_randoms_too(survey, tmp_path, command):
    data, randoms = (write_sky_table(tmp_path / f"{i}.fits", c, WEIGHT_FKP=c.weight) for i, c in enumerate(survey))
    arguments = ["--randoms", randoms, "--bias", 2, "--f", 0, "--nmesh", 16, "--weight", "number"]
    assert command("reconstruct", data, tmp_path / "a.zarr", *arguments)[0] == 0
    data, randoms, _ = lr.read_survey(data, randoms, columns={"weight": None})
    expected = lr.reconstruct(data, randoms=randoms, bias=2, f=0, nmesh=16)
    np.testing.assert_allclose(lr.open_run(tmp_path / "a.zarr").displacement, expected.displacement, atol=1e-3)


def test_an_fkp_column_in_one_file_alone_is_refused_in_a_small_survey(tmp_path):
    data, randoms, _ = random_mocks.make_cut_sky(2, **SURVEY | {"size": 200}, decline=1, fkp=True)
    paths = (
        write_sky_table(tmp_path / "d.fits", data, WEIGHT=np.ones(len(data)), WEIGHT_FKP=data.weight),
        write_sky_table(tmp_path / "r.fits", randoms, WEIGHT=np.ones(len(randoms))),
    )
    data, randoms, _ = lr.read_survey(*paths)
    with pytest.raises(lr.InputError, match=r"d.fits have the weight WEIGHT_FKP, and the randoms in .* do not"):
        lr.displacement(data, randoms=randoms, **PARAMETERS)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_an_fkp_column_that_does_not_follow_the_randoms_redshifts_is_refused(survey, tmp_path, is_sorted):
    data, matched = survey
    flat = random_mocks.make_cut_sky(1, **SURVEY, decline=0, fkp=False)[1]
    distance, flat_distance = (np.linalg.norm(catalog.position, axis=1) for catalog in (matched, flat))
    order = np.argsort(flat_distance) if is_sorted else np.arange(len(flat))
    flat, flat_distance = lr.Catalog(flat.position[order]), flat_distance[order]
    fkp = np.interp(flat_distance, np.sort(distance), np.sort(matched.weight))
    data_path = write_sky_table(tmp_path / "d.fits", data, WEIGHT=np.ones(len(data)), WEIGHT_FKP=data.weight)

    def paint_survey(name, **columns):
        data, randoms, _ = lr.read_survey(data_path, write_sky_table(tmp_path / name, flat, **columns))
        return lr.paint(data, randoms=randoms, nmesh=16)

    assert paint_survey("valid.fits", WEIGHT=1 / fkp - 1, WEIGHT_FKP=fkp).geometry == "survey"  # n(z) is in WEIGHT
    shuffled = np.random.default_rng(0).choice(matched.weight, len(flat))
    if not is_sorted:
        with pytest.raises(lr.InputError, match="WEIGHT_FKP that does not follow their redshift"):
            paint_survey("invalid.fits", WEIGHT=np.ones(len(flat)), WEIGHT_FKP=shuffled)


def test_the_override_is_recorded_and_a_rerun_without_it_is_refused(box, tmp_path, command):
    np.save(tmp_path / "halos.npy", box)
    arguments = [
        "reconstruct",
        tmp_path / "halos.npy",
        tmp_path / "a.zarr",
        "--boxsize",
        300,
        "--bias",
        2,
        "--nmesh",
        8,
    ]
    assert command(*arguments, "--allow-mismatch")[0] == 0
    assert "do not fill it evenly" in lr.open_run(tmp_path / "a.zarr").allow_mismatch
    assert command(*arguments)[0] == 2
    assert command("power", tmp_path / "a.zarr", "--output", tmp_path / "p.csv")[0] == 0
    assert "do not fill it evenly" in (tmp_path / "p.csv").read_text()
    assert "allow_mismatch" not in lr.paint(lr.Catalog(box, 250), nmesh=8, allow_mismatch=True).attrs


def test_an_overridden_mask_check_is_recorded_too(survey, tmp_path):
    options = {"randoms": survey[1], "ran_min": 30, "store": tmp_path / "a.zarr"} | PARAMETERS
    assert "ran_min=30" in lr.displacement(survey[0], allow_mismatch=True, **options).allow_mismatch
    with pytest.raises(lr.InputError, match="ran_min=30"):
        lr.displacement(survey[0], **options)


def test_shifts_outside_a_surveys_mesh_are_refused(survey, run):
    field = lr.displacement(survey[0], randoms=survey[1], **PARAMETERS)
    outside = np.add(survey[0].position[:5], [0, field.boxsize[1], 0])
    with pytest.raises(lr.InputError, match="outside the run's mesh"):
        lr.shifts(field, outside)
    assert np.isfinite(lr.shifts(field, outside, allow_mismatch=True)).all()
    np.testing.assert_allclose(lr.shifts(run, [[-490.0, 760, 20]]), lr.shifts(run, [[10.0, 10, 20]]), atol=1e-4)
    with pytest.raises(lr.InputError, match="outside the run's mesh"):
        lr.shifts(run, [[1e5, 2e5, 1e4]])


def test_a_simulation_records_its_tables_amplitude_and_refuses_an_implausible_one(tmp_path):
    options = {"boxsize": 60, "nparticles": 32, "seed": 1, "steps": 2}
    table = load_fiducial_table() * [1, 1.1**2]
    halos = lr.simulate(tmp_path / "a.zarr", spectrum=table, **options).halos
    assert halos.attrs["cosmology"]["sigma8"] == pytest.approx(1.1 * 0.834, abs=0.002)
    with pytest.raises(lr.InputError, match=r"σ₈ = 0.918, and sigma8 is 0.7"):
        lr.simulate(spectrum=table, cosmology=lr.Cosmology(sigma8=0.7), **options)
    with pytest.raises(lr.InputError, match=r"σ₈ = 1.84.*transfer function"):
        lr.simulate(spectrum=table * [1, 4], **options)
    assert "1.84" in lr.simulate(spectrum=table * [1, 4], allow_mismatch=True, **options).halos.attrs["allow_mismatch"]


@pytest.mark.parametrize("bins", [{}, {"dk": 0.05, "kmax": 0.5, "mu": 2}, {"edges": [0.3, 0.5]}])
def test_another_simulations_truth_is_refused(corrected, truth, bins):
    other = truth.copy(data=truth.values[::-1].transpose(1, 2, 0))
    for name in ("delta_g", "delta_rec", "delta_lin"):
        assert "allow_mismatch" not in lr.compare(corrected[name], truth, **bins).attrs
        with pytest.raises(lr.InputError, match="does not correlate with the truth"):
            lr.compare(corrected[name], other, **bins)
    assert "same simulation" in lr.compare(corrected.delta_rec, other, allow_mismatch=True, **bins).allow_mismatch


def test_the_truth_of_very_sparse_tracers_is_accepted(halos, truth):
    for seed in range(10):
        rows = np.sort(np.random.default_rng(seed).choice(len(halos), 100, replace=False))
        assert lr.compare(lr.paint(halos.take(rows)).delta_g, truth).r[:3].mean() < 0.8


def test_a_bias_fit_refuses_a_truth_at_another_redshift(run, truth):
    with pytest.raises(lr.InputError, match=r"z = 0.5 and the truth at z = 0"):
        lr.fit_bias(run, truth.assign_attrs(redshift=0.0))


def test_a_bias_fit_refuses_another_simulations_truth_and_a_survey(run, truth, survey):
    other = truth.copy(data=truth.values[::-1].transpose(1, 2, 0))
    with pytest.raises(lr.InputError, match="does not correlate with the truth"):
        lr.fit_bias(run, other)
    assert lr.fit_bias(run, other, allow_mismatch=True) == pytest.approx(lr.fit_bias(run, truth), rel=1e-3)
    with pytest.raises(lr.InputError, match=r"a survey's.*periodic box"):
        lr.fit_bias(lr.paint(survey[0], randoms=survey[1], nmesh=16))


def test_periodic_statistics_refuse_a_survey(survey, clustered, tmp_path, command):
    run = lr.reconstruct(survey[0], randoms=survey[1], store=tmp_path / "a.zarr", **PARAMETERS)
    status, _, error = command("power", tmp_path / "a.zarr")
    assert (status, "periodic boxes" in error) == (2, True)
    with pytest.raises(lr.InputError, match="periodic boxes"):
        lr.compare(run.delta_rec, run.delta_g)
    assert command("power", tmp_path / "a.zarr", "--allow-mismatch", "--output", tmp_path / "p.nc")[0] == 0
    with pytest.raises(lr.InputError, match="periodic boxes"):
        lr.correlation_function(2 * run.delta_rec)
    uniform = lr.Catalog(np.random.default_rng(0).random((30_000, 3)) * clustered.boxsize + clustered.origin)
    filled = lr.reconstruct(clustered, randoms=uniform, los="z", **PARAMETERS)
    assert lr.power_spectrum(filled.delta_rec).power.min() > 0


def test_gaps_that_sparse_randoms_leave_by_chance_are_accepted():
    rng = np.random.default_rng(0)
    data, randoms = (lr.Catalog(1000 + 500 * rng.random((count, 3))) for count in (2500, 5000))
    run = lr.paint(data, randoms=randoms, smoothing_radius=7, cellsize=6)
    at_data = run.delta_g.sel(
        {axis: xr.DataArray(data.position[:, i]) for i, axis in enumerate("xyz")}, method="nearest"
    )
    assert (at_data == 0).mean() > 0.2
