#!/usr/bin/env bash
# Make the specialised models: train_shipped.sh DIRECTORY [MORE_PAIRS ...]. The same command resumes.
# Then copy them to largerecon/networks/weights, and add their test scores with paper/cards.py.
# MORE_PAIRS join the halo models' training. Set DEVICE=cuda to train on a GPU.
set -euo pipefail
out=$1
shift
simulate() { largerecon simulate "$out/$1" --boxsize 250 --nparticles "$2" --seeds "$3"; }
train() { largerecon train "$@" --density 3e-4,1.2e-3 --space both --network fast --device "${DEVICE:-cpu}"; }
tune() { train "${@:5}" "$out/$3.safetensors" --tracer "$1" --start "$out/$2.safetensors" --steps "$4"; }

# A directory that is named again is drawn from more often. Masses and HODs need the finer boxes most.
simulate coarse-1 160 1001-1120
simulate fine-1 240 3001-3024
coarse=$out/coarse-1 fine=$out/fine-1
train "$coarse"/seed_10{01..64}.zarr "$out/base.safetensors" --steps 2500
tune halos base halos-1 6000 "$coarse" "$fine" "$fine" "$@"
tune halos-mass base halos-mass-1 3500 "$coarse" "$fine" "$fine" "$fine" "$fine" "$@"
tune galaxies base galaxies-1 4000 "$coarse" "$fine" "$fine" "$fine" "$fine"

# Further fine-tuning, on other simulations and more of them at the paper's resolution.
simulate coarse-2 160 1121-1220
simulate fine-2 256 3025-3072
coarse=$out/coarse-2 fine=$out/fine-2
tune halos halos-1 halos 8000 "$coarse" "$fine" "$fine" "$@"
tune halos-mass halos-mass-1 halos-mass 14000 "$coarse" "$fine" "$fine" "$fine" "$fine" "$fine" "$@"
tune galaxies galaxies-1 galaxies 8000 "$coarse" "$fine" "$fine" "$fine" "$fine"
