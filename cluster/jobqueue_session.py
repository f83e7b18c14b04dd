"""The whole job on workers that dask-jobqueue asks SLURM for. Adapt `create_slurm_cluster` to your site."""

import argparse
import sys

from dask_jobqueue import SLURMCluster
from distributed import Client, LocalCluster

import largerecon as lr

# Credentials are made for this session, since anyone who can reach an open scheduler can run code as you.
TLS_OPTIONS = {"security": True, "protocol": "tls://"}


def create_slurm_cluster() -> SLURMCluster:
    """One single-threaded worker and one GPU for each job. `memory` is a job's, and `processes` must be set."""
    return SLURMCluster(
        cores=1,
        processes=1,
        memory="16GB",
        walltime="01:00:00",
        job_extra_directives=["--gpus=1"],
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
        shared_temp_directory=".",
        **TLS_OPTIONS,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalog")
    parser.add_argument("store")
    parser.add_argument("--bias", type=float, required=True)
    parser.add_argument("--f", type=float, default=0.0)
    parser.add_argument("--model", default="halos")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rehearse", action="store_true", help="print the job script, and use local CPU workers")
    args = parser.parse_args()

    cluster = create_slurm_cluster()
    if args.rehearse:
        print(cluster.job_script(), file=sys.stderr)
        cluster.close()
        cluster = LocalCluster(
            n_workers=0, threads_per_worker=1, memory_limit="3GB", dashboard_address=None, **TLS_OPTIONS
        )
    with cluster, Client(cluster):
        cluster.scale(args.workers)
        run = lr.reconstruct(lr.read_catalog(args.catalog), bias=args.bias, f=args.f, store=args.store)
        print(lr.correct(run, args.model, device="cpu" if args.rehearse else "cuda"))
