#!/usr/bin/env bash
# The CNN on a Dask cluster with one worker for each GPU: sbatch correct.sbatch STORE --model halos
# Submit it again, with the same arguments, to finish a job that ran out of time.
#SBATCH --job-name=correct
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=01:00:00
set -euo pipefail

# This directory must be on a disk that every node sees. Only its owner can read it.
private_directory=$(mktemp -d "$PWD/dask-XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$private_directory"' EXIT

# Anyone who can reach a scheduler can run code as its owner, so it accepts only holders of this key.
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=largerecon \
  -keyout "$private_directory/key.pem" -out "$private_directory/cert.pem" 2>/dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$private_directory/cert.pem"
for role in SCHEDULER WORKER CLIENT; do
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$private_directory/key.pem"
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$private_directory/cert.pem"
done

common=(--scheduler-file "$private_directory/scheduler.json" --protocol tls --no-dashboard --dashboard-address 127.0.0.1:0)
[ -z "${INTERFACE:-}" ] || common+=(--interface "$INTERFACE")
dask scheduler "${common[@]}" --port 0 &
until [ -s "$private_directory/scheduler.json" ]; do kill -0 $! && sleep 0.2 || exit 1; done
address=$(python -c 'import json, sys; print(json.load(open(sys.argv[1]))["address"])' "$private_directory/scheduler.json")

# srun shows each task only its own GPU.
read -ra launch <<< "${LAUNCH:-srun}"
"${launch[@]}" dask worker "${common[@]}" --nworkers 1 --nthreads 1 --memory-limit "${WORKER_MEMORY:-16GB}" \
  --local-directory "$private_directory" &

largerecon correct "$@" --scheduler "$address" --device "${DEVICE:-cuda}"
