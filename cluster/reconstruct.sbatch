#!/usr/bin/env bash
# Standard reconstruction on MPI ranks: sbatch reconstruct.sbatch CATALOG STORE --nmesh N --bias B --f F
# Submit it again, with the same arguments, to finish a job that ran out of time.
#SBATCH --job-name=reconstruct
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=32
#SBATCH --mem-per-cpu=3G
#SBATCH --time=01:00:00
set -euo pipefail

read -ra launch <<< "${LAUNCH:-srun}"
"${launch[@]}" largerecon reconstruct "$@" --engine mpi
