#!/usr/bin/env bash
# PPO, GRPO and RLOO on the demo task, with 480 samples each, over three seeds.
#
#   scripts/experiments/algorithms.sh [LOG_DIR]
#
# ALGORITHMS and SEEDS choose other runs. The same command resumes.
set -euo pipefail
out=${1:-runs/algorithms}
source "$(dirname "$0")/../setup.sh"
use_rota
table=""
for algorithm in ${ALGORITHMS:-ppo grpo rloo}; do
    table+="$algorithm"
    for seed in ${SEEDS:-0 1 2}; do
        rota demo --algorithm "$algorithm" --seed "$seed" --log_dir "$out/$algorithm-$seed"
        accuracy=$(tail -n 1 "$out/$algorithm-$seed/evaluations.jsonl" | grep -o '"accuracy": [0-9.]*')
        table+=$(printf '\t%.3f' "${accuracy##* }")
    done
    table+=$'\n'
done
printf '\nHeld-out accuracy, by seed:\n%s' "$table"
