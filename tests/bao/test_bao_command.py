import numpy as np
import pytest
import xarray as xr

import largerecon as lr


def test_a_survey_goes_from_its_files_to_fits_and_a_figure(halos, tmp_path, command):
    sky = {"ra": (150, 158), "dec": (-4, 4), "zrange": (0.44, 0.54), "density": 3e-4, "name": "LRG"}
    lr.make_cut_sky(halos, tmp_path, seed=1, **sky)
    arguments = [tmp_path / "LRG_clustering.dat.fits", tmp_path / "out", "--preset", "desi-lrg", "--cellsize", 6]
    arguments += ["--randoms", tmp_path / "LRG_0_clustering.ran.fits"]
    status, text, _ = command("bao", *arguments)
    fits = xr.load_dataset(tmp_path / "out" / "fits.nc")
    assert (status, fits.method.data.tolist()) == (0, ["standard", "corrected"])
    assert "DM_over_rd" in text and abs(fits.redshift - 0.49).max() < 0.01
    assert fits.rd == 99.088
    assert (tmp_path / "out" / "bao.pdf").read_bytes().startswith(b"%PDF")

    run = lr.open_run(tmp_path / "out" / "run.zarr")
    in_memory = lr.correct(run.drop_vars("delta_lin").load(), "galaxies")
    saved = lr.read_multipoles(tmp_path / "out" / "multipoles_corrected_all.h5")
    for source in (run.delta_lin, in_memory.delta_lin, saved):
        np.testing.assert_allclose(lr.fit_bao(source).chi2, fits.chi2.sel({"method": "corrected"}), rtol=1e-3)

    other = lr.fit_bao(saved, cosmology=lr.Cosmology(sigma8=0.8))  # only the template changes
    distances = [
        item.value.sel(parameter=["DM_over_rd", "alpha_perp"]).data * [item.rd, 1]
        for item in (other, lr.fit_bao(saved))
    ]
    assert np.divide(*distances[0]) == pytest.approx(np.divide(*distances[1]), rel=1e-6)
    with pytest.raises(lr.InputError, match="cosmology is not the one"):
        lr.fit_bao(saved, cosmology=0.27)

    assert "--overwrite" in command("bao", *arguments)[2]
    store = tmp_path / "out" / "run.zarr"
    assert "same one twice" in command("bao", store, tmp_path / "other", "--combine", store)[2]
    assert "--bias is for a catalogue" in command("bao", store, tmp_path / "other", "--bias", 2)[2]
    result = lr.measure_bao(store, zbins=(0.44, 0.49, 0.54))
    assert (result.fits.redshift.diff("zbin") > 0.04).all()


def test_a_bad_option_is_refused_before_the_reconstruction(halos, tmp_path):
    for options, cause in (
        ({"spectrum": "absent.txt"}, "absent.txt"),
        ({"smin": 60}, "smin"),
        ({"zbins": (0, 1)}, "zbins"),
    ):
        with pytest.raises(lr.InputError, match=cause):
            lr.measure_bao(halos, tmp_path / "a.zarr", bias=2, **options)
    assert not list(tmp_path.iterdir())


def test_another_programs_files_are_never_replaced(tmp_path, command):
    (tmp_path / "bao.pdf").write_text("notes")
    status, _, error = command("bao", "run.zarr", tmp_path, "--overwrite")
    assert (status, (tmp_path / "bao.pdf").read_text()) == (2, "notes")
    assert "never replaced" in error
