#!/usr/bin/env bash
# Install Rota with its test tools, and run every check.
#
#   scripts/test.sh [--quick] [ARGUMENTS FOR PYTEST]
#
# --quick leaves out mypy and the slow tests, and downloads no model.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
use_rota "[test]"
cd "$root"
ruff check .
ruff format --check .
lint-imports --no-logo
export PYTHONPATH=$root/tests/support/startup${PYTHONPATH:+:$PYTHONPATH} # its sitecustomize.py speeds up every process

# These cover the formulas, the flags, sampling, a round of training and the main commands, each on a tiny model.
quick_tests=(
    tests/algorithms tests/config tests/generation tests/run_dir tests/test_estimates.py tests/test_extras.py
    tests/data/test_{files,labels,prompts,records}.py tests/rewards/test_function.py tests/model/test_decoder.py
    tests/trainer/test_rl.py tests/commands/test_train.py tests/monitoring/test_{page,runs}.py
)
if [ "${1:-}" = --quick ]; then
    shift
    HF_HUB_OFFLINE=1 exec pytest --numprocesses 2 --dist loadfile --quiet -m "not hub" "${quick_tests[@]}" "$@"
fi

(mypy && mypy src/rota/api.py) & # the first reads api.pyi in place of api.py
types=$!
# More workers than two cores, since many tests wait for a process. A file stays on one, and so shares one Ray.
pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --quiet "$@"
wait "$types"
