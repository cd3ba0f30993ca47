# shellcheck shell=bash
# Sourced by the other scripts. Sets `python` to one that has torch and this checkout installed.
# Usage: prepare [extra,...]

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has_torch() {
    "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

# The backend of the accelerator whose vendor's tool finds a card here, if there is one.
accelerator() {
    if nvidia-smi -L || rocm-smi --showid; then echo cuda >&3
    elif xpu-smi discovery | grep 'Device Name'; then echo xpu >&3
    elif hl-smi -L; then echo hpu >&3
    fi
} 3>&1 >/dev/null 2>&1

prepare() {
    python=${PYTHON:-$(command -v python || command -v python3)}
    if ! has_torch "$python"; then
        if ! is_recent "$root/.venv/bin/python"; then
            is_recent "$python" || { echo "shardcheck needs Python 3.10 or newer; set PYTHON to one" >&2; exit 2; }
            "$python" -m venv --clear "$root/.venv"
        fi
        python=$root/.venv/bin/python
        if ! has_torch "$python"; then
            echo "installing torch 2.13.0 into $root/.venv" >&2
            "$python" -m pip install --quiet torch==2.13.0
        fi
    fi
    "$python" "$root/ci/install.py" "${1:-}"
}
