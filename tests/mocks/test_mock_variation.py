import numpy as np
import pytest
import xarray as xr
from scipy.stats import kstest

import largerecon as lr
from largerecon.cli import main
from largerecon.cosmology import load_fiducial_table
from largerecon.mocks.settings import Settings
from largerecon.mocks.variation import draw_settings

TINY = {"boxsize": 37.5, "nparticles": 24, "steps": 4}
ARGUMENTS = ["--boxsize", "37.5", "--nparticles", "24", "--steps", "4"]


def test_draws_are_uniform_and_independent_of_other_ranges():
    settings, ranges = Settings(**TINY), {"sigma8": (0.7, 0.9), "redshift": (1.0, 2.0)}
    draws = [draw_settings(settings, ranges, seed) for seed in range(200)]
    sigma8, redshift = np.array([(draw.cosmology.sigma8, draw.redshift) for draw in draws]).T
    assert kstest(sigma8, "uniform", (0.7, 0.2)).pvalue > 0.01
    assert kstest(redshift, "uniform", (1, 1)).pvalue > 0.01
    assert abs(np.corrcoef(sigma8, redshift)[0, 1]) < 0.2
    assert draw_settings(settings, {"redshift": (1.0, 2.0)}, 7).redshift == redshift[7]


def test_a_varied_suite_records_its_values_and_extends(tmp_path, monkeypatch):
    pytest.importorskip("camb")
    vary = {"omega_m": (0.28, 0.34), "n_s": (0.92, 1.0), "redshift": (0, 1)}
    paths = lr.simulate_suite(tmp_path, **TINY, seeds=range(3), vary=vary, engine=lr.Threads(3))
    catalogs = [lr.read_catalog(path) for path in paths]
    assert len({halos.omega_m for halos in catalogs}) == len({halos.redshift for halos in catalogs}) == 3
    cosmology = lr.Cosmology(**catalogs[2].attrs["cosmology"])
    expected = lr.simulate(**TINY, seed=2, cosmology=cosmology, redshift=catalogs[2].redshift)
    xr.testing.assert_equal(xr.open_zarr(paths[2]).linear, expected.linear)

    evolve, seeds_run = Settings.evolve, []
    monkeypatch.setattr(Settings, "evolve", lambda *args: seeds_run.append(args[1]) or evolve(*args))
    options = ["--vary", "redshift=0,1", "--vary", "omega-m=0.28,0.34", "--vary", "n_s=0.92,1"]
    assert main(["simulate", str(tmp_path), *ARGUMENTS, "--seeds", "1-3", *options]) == 0
    assert seeds_run == [3]
    assert main(["simulate", str(tmp_path), *ARGUMENTS, "--seeds", "4", *options, "--n-s", "1"]) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vary": {"w0": (-1, 0)}}, "must be one of omega_m"),
        ({"vary": {"h": 0.7}}, "a minimum and a maximum"),
        ({"vary": {"h": (0.7, 0.6)}}, "minimum first"),
        ({"vary": {"omega_m": (0.3, 1.1)}}, "at most 1"),
        ({"vary": {"redshift": (-0.1, 1)}}, "at least 0"),
        ({"vary": {"redshift": (0, 1)}, "redshift": 1}, "both as a value and in vary"),
        ({"vary": {"sigma8": (0.7, 0.9)}, "spectrum": load_fiducial_table()}, "sigma8 cannot vary"),
        ({"vary": ["h"]}, "must map"),
    ],
)
def test_invalid_ranges_are_refused(tmp_path, options, cause):
    with pytest.raises(lr.InputError, match=cause):
        lr.simulate_suite(tmp_path, **TINY, seeds=[0], **options)
