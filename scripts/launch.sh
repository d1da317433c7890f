#!/usr/bin/env bash
# PPO on a task, rewarded by its grader. scripts/<task>.sh calls this with its name.
#
#   [PRESET=8b-8gpu] [RANKS=N] scripts/launch.sh TASK DATA_DIR [FLAGS]
#
# DATA_DIR holds train.* and test.*, in any format that Rota reads. FLAGS win over config/hardware/PRESET.toml, and
# that over config/TASK.toml. RANKS is the number of processes, one for each GPU; by default, as the preset says.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
task=${1:-} data=${2:-}
if [ ! -f "$root/config/$task.toml" ] || ! compgen -G "$data/train.*" >/dev/null || ! compgen -G "$data/test.*" >/dev/null; then
    echo "usage: [PRESET=NAME] [RANKS=N] scripts/${task:-TASK}.sh DATA_DIR [FLAGS], where DATA_DIR holds train.* and test.*" >&2
    exit 2
fi
shift 2
config=$root/config/$task.toml ranks=1
if [ -n "${PRESET:-}" ]; then
    if [ ! -f "$root/config/hardware/$PRESET.toml" ]; then
        echo "PRESET should be one of:" $(basename -s .toml "$root"/config/hardware/*) >&2
        exit 2
    fi
    config+=,$root/config/hardware/$PRESET.toml ranks=${PRESET//*-/} ranks=${ranks%gpu}
fi
pick() { # train.jsonl, or else all of train.*, as in train.csv or the shards train.0.parquet and train.1.parquet
    if [ -f "$data/$1.jsonl" ]; then echo "$data/$1.jsonl"; else echo "$data/$1.*"; fi
}
use_rota "[math,parquet]"
exec torchrun --nproc_per_node "${RANKS:-$ranks}" --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" \
    "$root/ppo_train.py" --config "$config" --train_file "$(pick train)" --label_file "$(pick test)" "$@"
