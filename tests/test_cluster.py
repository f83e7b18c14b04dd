import os
import shutil
import signal
import time
from functools import partial

import dask.dataframe as dd
import jobs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, get_task_stream, wait

import largerecon as lr
from largerecon.engine import open_engine
from largerecon.engine.cluster import Cluster
from largerecon.engine.store.meshes import DiskArray


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"dashboard_address": None, "host": "127.0.0.1", "memory_limit": "3GB", "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        client.run(os.chdir, tmp_path_factory.mktemp("elsewhere"))
        yield client


def test_the_command_runs_on_workers_that_have_another_directory(
    client, job_file, job_result, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    with get_task_stream(client) as stream:
        status, *_ = command(
            "reconstruct", job_file, "a.zarr", *jobs.OPTIONS, *jobs.MODEL, "--scheduler", client.scheduler.address
        )
    assert status == 0
    assert len({task["worker"] for task in stream.data}) == 2
    jobs.assert_same_fields(tmp_path / "a.zarr", job_result)
    assert len(client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))) < 5


def test_the_active_client_is_used_and_never_gives_a_stale_result(client, job_file, job_result, tmp_path):
    catalog, store = lr.read_catalog(job_file), tmp_path / "a.zarr"
    with Client(client.scheduler.address), open_engine(None, None, shared=True) as engine:
        assert isinstance(engine, Cluster)
        assert engine.memory == 2_400_000_000
        first = lr.reconstruct(catalog, store=store, **jobs.PARAMETERS | {"bias": 3}).delta_rec.persist()
        stale = lr.power_spectrum(lr.open_run(store).delta_rec)
        run = lr.reconstruct(catalog, store=store, overwrite=True, **jobs.PARAMETERS)
        xr.testing.assert_allclose(run.delta_rec, job_result.delta_rec, atol=1e-4)
        xr.testing.assert_allclose(lr.power_spectrum(run.delta_rec), lr.power_spectrum(job_result.delta_rec), rtol=1e-4)
        xr.testing.assert_allclose(lr.reconstruct(catalog, **jobs.PARAMETERS).delta_g, job_result.delta_g, atol=1e-4)
        assert abs(first - run.delta_rec).max() > 1
        assert not np.allclose(stale.power, lr.power_spectrum(run.delta_rec).power)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


def test_a_catalogues_multipoles_on_workers(client, clustered, tmp_path):
    options = {"los": "local", "nmesh": (20, 18, 16), "edges": [0.02, 0.1, 0.2]}
    poles, expected = (
        lr.catalog_power(clustered, engine=engine, scratch=tmp_path, **options) for engine in (client, "threads")
    )
    np.testing.assert_allclose(poles.power, expected.power, atol=1e-4 * expected.power.max())


def test_a_survey_is_corrected_on_workers(client, job_file, tmp_path):
    catalog = lr.read_catalog(job_file)
    randoms = lr.Catalog(np.random.default_rng(0).random((40000, 3)) * catalog.boxsize)
    options = {"nmesh": 24, "bias": 2, "f": 0.7, "randoms": randoms, "los": "local", "allow_mismatch": True}
    run = lr.reconstruct_and_correct(catalog, tmp_path / "a.zarr", chunks=12, engine=client, **options)
    jobs.assert_same_fields(run.encoding["source"], lr.correct(lr.reconstruct(catalog, **options), allow_mismatch=True))


def test_persisted_inputs_give_the_same_results(client, job_file, job_result, tmp_path):
    catalog, store = lr.read_catalog(job_file), tmp_path / "a.zarr"
    with Client(client.scheduler.address):
        frame = dd.from_pandas(pd.DataFrame(catalog.position, columns=list("xyz")), npartitions=3).persist()
        position = frame.to_dask_array(lengths=True).persist()
        for persisted, path in (position, None), (frame, store):
            run = lr.reconstruct(lr.Catalog(persisted, catalog.boxsize, redshift=0.5), store=path, **jobs.PARAMETERS)
            xr.testing.assert_allclose(run.delta_rec, job_result.delta_rec, atol=1e-4)
        wait(run := run.persist())
        shutil.rmtree(store)
        xr.testing.assert_allclose(lr.correct(run, allow_mismatch=True).delta_lin, job_result.delta_lin, atol=1e-4)
        np.testing.assert_allclose(lr.shifts(run, position), lr.shifts(job_result, catalog.position), atol=1e-4)
        score = lr.compare(run.delta_rec, job_result.delta_lin)
        expected = lr.deconvolve(job_result.delta_rec, score)
        xr.testing.assert_allclose(lr.deconvolve(run.delta_rec, score, store=store), expected, atol=1e-3)


def test_a_worker_that_finds_damaged_work_restarts_the_job(client, job_file, job_result, tmp_path):
    catalog, options = lr.read_catalog(job_file), jobs.PARAMETERS | {"store": tmp_path, "chunks": jobs.CHUNKS}
    with jobs.interrupt_at(DiskArray, "read"):
        lr.reconstruct(catalog, engine=lr.Threads(1), **options)
    jobs.zero_bytes(next(tmp_path.glob("work/*/delta_g/c/0/0/0")))
    lr.reconstruct(catalog, engine=client, **options)
    jobs.assert_same_fields(tmp_path, job_result, ["delta_g", "delta_rec"])


def test_the_clients_catalogue_does_not_count_against_the_workers(client):
    catalog = lr.Catalog(np.broadcast_to(np.float32([1, 2, 3]), (30_000_000, 3)), 1000)
    plans = [lr.plan(catalog, bias=2, store="a", memory="700MB", engine=engine) for engine in (client, "threads")]
    assert plans[0].memory <= 700e6 < plans[1].memory


def test_a_survey_on_a_cluster(client, clustered, tmp_path):
    randoms = lr.Catalog(np.random.default_rng(0).random((50_000, 3)) * clustered.boxsize + clustered.origin)
    options = {"nmesh": 20, "bias": 2, "f": 0.8, "randoms": randoms, "los": "local", "niterations": 2}
    lr.reconstruct(clustered, store=tmp_path / "a.zarr", chunks=12, engine=client, **options)
    jobs.assert_same_fields(tmp_path / "a.zarr", lr.reconstruct(clustered, **options))


def test_the_scheduler_holds_few_tasks_however_many_there_are(client):
    engine = Cluster(client)
    stage, most = engine.plan_stage("count", (300,), (1,), 0), 0
    for index, _ in enumerate(engine.run(partial(str), stage.blocks, 1)):
        if index % 50 == 0:
            most = max(most, client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert index == 299
    assert most < 140


def test_no_task_outlives_an_interrupted_stage(client, tmp_path):
    def task(block):
        time.sleep(0.02)
        (tmp_path / str(block)).touch()

    engine = Cluster(client)
    results = engine.run(task, engine.plan_stage("slow", (20,), (1,), 0).blocks, 1)
    next(results)
    results.close()
    assert len(list(tmp_path.iterdir())) == 20


def test_a_worker_that_is_killed_costs_only_its_task(client, job_file, job_result, tmp_path):
    def arm(trigger):
        write = DiskArray.__setitem__

        def fatal(self, key, values):
            if self.path.name in ("delta_rec", "delta_lin") and not (flag := trigger / self.path.name).exists():
                flag.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            write(self, key, values)

        DiskArray.__setitem__ = fatal

    client.run(arm, tmp_path)
    run = lr.reconstruct(
        lr.read_catalog(job_file), store=tmp_path / "a.zarr", chunks=jobs.CHUNKS, engine=client, **jobs.PARAMETERS
    )
    client.wait_for_workers(2, timeout=60)
    client.run(arm, tmp_path)
    lr.correct(run, allow_mismatch=True, engine=client)
    assert {"delta_rec", "delta_lin"} < {path.name for path in tmp_path.iterdir()}
    jobs.assert_same_fields(tmp_path / "a.zarr", job_result)
