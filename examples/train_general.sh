#!/usr/bin/env bash
# Make the general models in DIRECTORY: train_general.sh DIRECTORY. The same command resumes.
# Then copy them to largerecon/networks/weights. It needs the extra camb. Set DEVICE=cuda to train on a GPU.
set -euo pipefail
out=$1

simulate() {
    largerecon simulate "$out/$1" --boxsize 250 --nmesh 84 --min-particles 8 --nparticles "$2" --seeds "$3" \
        --vary redshift="$4" --vary omega_m=0.28,0.34 --vary sigma8=0.74,0.9 --vary h=0.62,0.74 --vary n_s=0.92,1
}
simulate coarse 160 1001-1040 0,1.2
simulate distant 240 2001-2010 0.9,2.1
simulate distant 160 2011-2012 2.05,2.1
simulate fine 240 3001-3024 0.1,0.9
simulate typical 256 4001-4024 0.4,0.6

train() {
    largerecon train "$@" \
        --density 1.5e-5,6e-4,2.2e-3 --smoothing-radius 7,10,30 --cellsize 3,3.90625,8 \
        --space both --convention both --geometry both --los any --validations 1 --device "${DEVICE:-cpu}"
}
# A directory that is named again is drawn from more often. Dense tracers, masses and HODs need the finer boxes.
boxes=("$out"/{coarse,distant,fine,fine,typical,typical,typical})
base=$out/base.safetensors
train "$out"/{coarse,distant,fine} "$base" --steps 8000
train "${boxes[@]}" "$out/halos-mass-general.safetensors" --tracer halos-mass --steps 10500 --seed 2
train "${boxes[@]}" "$out/halos-general.safetensors" --start "$base" --steps 4500 --seed 1
train "${boxes[@]}" "$out/galaxies-general.safetensors" --start "$base" --tracer galaxies --hod z07ab,elg --steps 7500 --seed 3
