#!/usr/bin/env bash
# Installs the last commit as a wheel, an sdist and a git URL, each in a new environment, and runs the demo there.
#
#     benchmarks/installs.sh python3.11 python3.14 lowest:python3.11
#
# The wheel runs from a read-only directory, with and without a writable home, which needs Linux's `unshare`. It then runs the
# tests that lean most on other libraries. `lowest:` checks only the wheel, with every dependency at its lower bound.
# A Python's three environments share one install of the dependencies. TORCH pins torch, as it does in the Makefile.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OMP_NUM_THREADS=1 LARGERECON_PROGRESS=0
unset PYTHONPATH NUMBA_CACHE_DIR XDG_CACHE_HOME XDG_CONFIG_HOME MPLCONFIGDIR
status=0

check() { # NAME COMMAND...: prints the verdict, and the end of a failure's output
    if "${@:2}" >"$work/log" 2>&1; then
        echo "ok      $1"
    else
        echo "FAILED  $1"
        tail -n 40 "$work/log" | sed 's/^/        /'
        status=1
    fi
}

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

install() { # ENVIRONMENT SOURCE
    "$python" -m venv --without-pip "$1" &&
        packages "$here/shared" >"$(packages "$1")/shared.pth" &&
        "$1/bin/python" -m pip install --quiet --no-compile "$2"
}

demo() { # ENVIRONMENT [LAUNCHER...]
    local out
    out=$(mktemp -d -p "$here")
    (cd "$out" && "${@:2}" "$1/bin/largerecon" demo demo) && test -s "$out/demo/demo.png"
}

read_only() { # DIRECTORY COMMAND...: a mount of its own binds even root
    unshare --map-root-user --mount sh -c 'mount --bind -o ro "$0" "$0" && test ! -w "$0" && exec "$@"' "$@"
}

has_cache() { find "$1" -name '*.nbi' | grep -q .; }

run_tests() { (cd "$work/copy" && "$here/wheel/bin/python" -m pytest -q -p no:cacheprovider "$@"); }

git clone --quiet "$checkout" "$work/source"
"${PYTHON:-python3}" -m venv "$work/builder"
"$work/builder/bin/pip" install --quiet --no-compile build
"$work/builder/bin/python" -m build --outdir "$work/dist" "$work/source" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
wheel=$(echo "$work"/dist/*.whl)
check "the wheel is under 20 MB: $(wc -c <"$wheel") bytes" test "$(wc -c <"$wheel")" -lt 20000000
"$work/builder/bin/python" -m zipfile --extract "$wheel" "$work/unpacked"
for model in {halos,halos-mass,galaxies}{,-general}; do
    check "the wheel holds the model $model" test -s "$work/unpacked/largerecon/networks/weights/$model.safetensors"
done

# The tests run away from the source, so that they import what was installed.
mkdir "$work/copy"
cp -r "$work/source/tests" "$work/source/pyproject.toml" "$work/copy"
ln -s "$checkout/../shared" "$work/shared"
mapfile -t required < <(sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)",$/\1/p' "$work/source/pyproject.toml")

for target in "${@:-python3}"; do
    python=${target#lowest:}
    here=$(mktemp -d -p "$work")
    name=$("$python" --version)
    requirements=("${required[@]}" "${TORCH:-torch==2.13.0}")
    if [[ $target == lowest:* ]]; then
        name="$name, lower bounds"
        requirements=("${required[@]/>=/==}")
        [[ -z ${TORCH:-} ]] || requirements=("${requirements[@]/torch==*/$TORCH}")
    fi
    "$python" -m venv "$here/shared"
    "$here/shared/bin/pip" install --quiet --no-compile "${requirements[@]}" hypothesis pytest
    echo "$name: $("$here/shared/bin/pip" freeze | grep -iE '^(dask|numba|numpy|torch|xarray|zarr)==' | xargs)"

    check "$name: the wheel installs" install "$here/wheel" "$wheel"
    if [[ $target == lowest:* ]]; then
        check "$name: the wheel's demo" demo "$here/wheel"
        check "$name: formats" run_tests tests/formats
        check "$name: networks" run_tests tests/test_{cnn,survey_correction}.py -k "tiles or repeated"
        check "$name: Dask clusters and plots" run_tests tests/test_{cluster,plot}.py
    else
        mkdir "$here/home" "$here/wheel/home"
        check "$name: the wheel's demo, read-only" demo "$here/wheel" read_only "$here/wheel" env HOME="$here/home"
        check "$name: its kernels are cached in the home" has_cache "$here/home"
        check "$name: with a read-only home too" demo "$here/wheel" read_only "$here/wheel" env HOME="$here/wheel/home"
        check "$name: the sdist installs" install "$here/sdist" "$work"/dist/*.tar.gz
        check "$name: the sdist's demo" demo "$here/sdist"
        check "$name: the git URL installs" install "$here/git" "git+file://$work/source"
        check "$name: the git URL's demo" demo "$here/git"
    fi
    check "$name: stores, reconstruction and statistics" run_tests tests/test_{store,recon,stats}.py
    rm -rf "$here"
done
exit $status
