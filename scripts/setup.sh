# Sourced by the other scripts: install Rota into .venv with the tested versions, and activate it.
# PYTHON chooses the interpreter, and ROTA_VENV another place for the environment.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_rota() { # takes the extras to install, as in "[test]"
    local venv=${ROTA_VENV:-$root/.venv} python=${PYTHON:-python3} wanted
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "Rota needs Python 3.11 or newer. Name one with PYTHON=python3.11." >&2
            exit 2
        fi
        "$python" -m venv "$venv"
    fi
    # Only the modules in use are compiled, at their first import. Unless that is kept, each process takes 4 s longer.
    unset PYTHONDONTWRITEBYTECODE
    wanted="$root${1:-} $(cat "$root/setup.cfg" "$root/constraints.txt" | cksum)"
    if ! grep -qsxF "$wanted" "$venv/rota-installed"; then
        echo "Installing Rota into $venv"
        "$venv/bin/pip" install --quiet --no-compile --constraint "$root/constraints.txt" --editable "$root${1:-}"
        echo "$wanted" >"$venv/rota-installed"
    fi
    export PATH=$venv/bin:$PATH
}
