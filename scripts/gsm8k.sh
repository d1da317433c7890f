#!/usr/bin/env bash
# PPO on GSM8K, rewarded by its grader.
#
#   scripts/gsm8k.sh DATA_DIR [FLAGS]
#
# DATA_DIR holds train.jsonl and test.jsonl from https://github.com/openai/grade-school-math.
# FLAGS win over config/gsm8k.toml. RANKS sets the number of processes: one for each GPU.
set -euo pipefail
if [ ! -f "${1:-}/train.jsonl" ] || [ ! -f "${1:-}/test.jsonl" ]; then
    echo "usage: [RANKS=N] $0 DATA_DIR [FLAGS], where DATA_DIR holds GSM8K's train.jsonl and test.jsonl" >&2
    exit 2
fi
data=$1
shift
source "$(dirname "$0")/setup.sh"
use_rota
exec torchrun --nproc_per_node "${RANKS:-1}" --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" \
    "$root/ppo_train.py" --config "$root/config/gsm8k.toml" \
    --train_file "$data/train.jsonl" --label_file "$data/test.jsonl" "$@"
