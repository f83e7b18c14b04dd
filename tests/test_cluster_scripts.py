import os
import subprocess
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest

CLUSTER = Path(__file__).parents[1] / "cluster"


@pytest.fixture
def catalog(halos, tmp_path):
    np.savez(tmp_path / "my halos.npz", position=halos.to_redshift_space().position, boxsize=250, redshift=0.5)
    return tmp_path / "my halos.npz"


@pytest.mark.mpi
@jobs.needs_mpi
def test_the_slurm_scripts_begin_under_mpi_and_finish_on_dask(catalog, corrected, tmp_path):
    arguments = [CLUSTER / "rehearse.sh", "halos", catalog, "a run.zarr", "--bias", "1.8", "--f", "0.7629"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "Scheduler at:" in result.stderr and "tcp://" not in result.stderr
    jobs.assert_same_fields(tmp_path / "a run.zarr", corrected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a run.zarr", "my halos.npz"]


def test_the_jobqueue_session(catalog, corrected, tmp_path):
    arguments = [catalog, "a.zarr", "--bias", 1.8, "--f", 0.7629, "--workers", 1, "--rehearse"]
    result = jobs.launch_command(*arguments, program=[CLUSTER / "jobqueue_session.py"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stderr for word in ("#SBATCH --gpus=1", "--nthreads 1", "tls://"))
    jobs.assert_same_fields(tmp_path / "a.zarr", corrected)
