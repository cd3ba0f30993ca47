# shellcheck shell=bash
# Sourced by the other scripts. Sets `python` to one that has torch and this checkout installed.
# Usage: prepare [extra,...]

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has_torch() {
    "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null
}

prepare() {
    python=${PYTHON:-$(command -v python || command -v python3)}
    if ! has_torch "$python"; then
        [ -x "$root/.venv/bin/python" ] || "$python" -m venv "$root/.venv"
        python=$root/.venv/bin/python
        if ! has_torch "$python"; then
            echo "installing torch 2.13.0 into $root/.venv" >&2
            "$python" -m pip install --quiet torch==2.13.0
        fi
    fi
    "$python" "$root/ci/install.py" "${1:-}"
}
