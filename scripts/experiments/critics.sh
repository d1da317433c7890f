#!/usr/bin/env bash
# Compare PPO with GRPO at equal time on two tasks and three seeds. It takes about an hour on one core.
set -euo pipefail
source "$(dirname "$0")/../setup.sh"
use_rota

run() { # takes the task, the method, the seconds, and the learning rate that won on the validation split
    for seed in 0 1 2; do
        python "$root/scripts/experiments/critics.py" --task "$1" --method "$2" --seconds "$3" --lr "$4" --seed "$seed" \
            --dtype bf16 --split held_out --log_dir "runs/critics/$1-$2-$seed" | tail -n 1
    done
}

for method in shared separate grpo; do
    run game "$method" 150 5e-4
done
for method in shared separate reinforce_pp; do
    run elevator "$method" 100 5e-4
done
run elevator grpo 100 3e-4
