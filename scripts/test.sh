#!/usr/bin/env bash
# Install Rota with its test tools, and run every check. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
use_rota "[test]"
cd "$root"
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
pytest --numprocesses auto --maxprocesses 4 --quiet "$@"
