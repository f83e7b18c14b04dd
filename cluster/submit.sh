#!/usr/bin/env bash
# Both jobs, the second after the first: submit.sh MODEL CATALOG STORE --nmesh N --bias B --f F
# They are two jobs because ranks that run a Dask cluster cannot also take part in an MPI transform.
set -euo pipefail
script_directory=$(dirname "$0") model=$1
shift

first_job=$(sbatch --parsable "$script_directory/reconstruct.sbatch" "$@")
sbatch --dependency="afterok:${first_job%%;*}" "$script_directory/correct.sbatch" "$2" --model "$model"
