# Sourced by tools/demo, tools/test and .ci/run, with $root set to the checkout.
#
# The Python environment is .venv in the checkout, made on first use. If CHUNKSTORE_ENV names an
# existing one, that is used as it is and nothing is installed.

environment=${CHUNKSTORE_ENV:-$root/.venv}
case $environment in
    /*) ;;
    *) environment=$PWD/$environment ;;
esac
python=$environment/bin/python

fail() {
    echo "error: $*" >&2
    exit 1
}

make_environment() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "Making a Python environment in $environment" >&2
            "$candidate" -m venv --clear "$environment"
            return
        fi
    done
    fail "chunkstore needs Python 3.11 or newer. Put it on PATH, or name it in PYTHON."
}

pip_install() {
    "$python" -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# install_once FUNCTION: run it, unless it has succeeded in this checkout since the requirements last changed.
install_once() {
    if [ -n "${CHUNKSTORE_ENV:-}" ]; then
        [ -x "$python" ] || fail "CHUNKSTORE_ENV is $CHUNKSTORE_ENV, which has no bin/python."
        return
    fi
    "$python" -c 'import pip' 2>/dev/null || make_environment
    wanted="$root $(cat "$root/pyproject.toml" "$root/tools/environment.sh" | cksum)"
    if [ "$(cat "$environment/$1.done" 2>/dev/null)" != "$wanted" ]; then
        "$1"
        echo "$wanted" >"$environment/$1.done"
    fi
}

# As an install does. Under PYTHONDONTWRITEBYTECODE, each new process would otherwise compile the package again.
write_bytecode() {
    "$python" -m compileall -q "$root/chunkstore" "$root/benchmarks" "$root/tools" || true
}

install_package() {
    echo "Installing chunkstore" >&2
    pip_install --editable "$root"
}

install_development() {
    echo "Installing chunkstore and what its tests need; this takes a few minutes" >&2
    pip_install torch==2.13.0
    pip_install --editable "$root[dev]"
    # Left to itself, wids would replace the pinned torch.
    pip_install --no-deps wids
}
