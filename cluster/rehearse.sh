#!/usr/bin/env bash
# Run submit.sh on this machine, with two ranks and two CPU workers. The arguments are the same.
set -euo pipefail

sbatch() {
  while [[ $1 == --* ]]; do shift; done
  bash "$@" >&2 && echo 1
}
export -f sbatch
LAUNCH="mpiexec -n 2" DEVICE=cpu WORKER_MEMORY=3GB INTERFACE=${INTERFACE:-lo} bash "$(dirname "$0")/submit.sh" "$@"
