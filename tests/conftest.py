from pathlib import Path

import jobs
import numpy as np
import pytest

import largerecon as lr
from largerecon.cli import main

SHARED = Path(__file__).parents[2] / "shared" / "data"
BOX = Path(lr.__file__).parent / "data" / "demo_box.npz"


@pytest.fixture(scope="session")
def shared():
    """The directory of reference data that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared/data is absent")
    return SHARED


@pytest.fixture(scope="session")
def clustered():
    """Weighted clumps in a box that is not a cube and does not start at zero."""
    rng = np.random.default_rng(1)
    boxsize, origin = np.array([210.0, 170.0, 190.0]), np.array([-40.0, 15.0, -300.0])
    centres = rng.random((400, 3)) * boxsize
    position = (centres[rng.integers(400, size=5000)] + rng.normal(0, 6, (5000, 3))) % boxsize + origin
    return lr.Catalog(position, boxsize, weight=rng.uniform(0.5, 2, 5000), origin=origin)


@pytest.fixture(scope="session")
def halos():
    """The packaged box, in real space."""
    return lr.read_catalog(BOX)


@pytest.fixture(scope="session")
def truth():
    return lr.read_linear(BOX)


@pytest.fixture(scope="session")
def run(halos):
    """A run in memory that the shipped model fits."""
    return lr.reconstruct(halos.to_redshift_space("z"), nmesh=64, bias=1.8, f=0.7629)


@pytest.fixture(scope="session")
def corrected(run):
    return lr.correct(run, "halos")


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and gives its status, output and errors."""

    def call(*arguments):
        try:
            status = main([str(word) for word in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def tiny_suite(tmp_path_factory):
    """Three simulations whose meshes are 32³."""
    directory = tmp_path_factory.mktemp("suite")
    lr.simulate_suite(directory, boxsize=125, nparticles=64, seeds=[1, 2, 3], steps=6)
    return directory


@pytest.fixture(scope="session")
def job_file(halos, tmp_path_factory):
    return jobs.save_catalog(halos, tmp_path_factory.mktemp("job") / "halos.npz")


@pytest.fixture(scope="session")
def job_result(job_file):
    """What every engine must make of that file."""
    run = lr.reconstruct(lr.read_catalog(job_file), engine=lr.Threads(1), **jobs.PARAMETERS)
    return lr.correct(run, "halos", allow_mismatch=True)
