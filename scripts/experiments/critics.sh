#!/usr/bin/env bash
# Compare PPO with GRPO at equal time on two tasks and three seeds. It takes about half an hour on two cores.
# The methods of a seed run at the same time, so that a change in the machine's speed falls on all of them.
set -euo pipefail
source "$(dirname "$0")/../setup.sh"
use_rota

run() { # takes the task, the method, the seconds of CPU time, the learning rate, and the seed
    python "$root/scripts/experiments/critics.py" --task "$1" --method "$2" --seconds "$3" --lr "$4" --seed "$5" \
        --dtype fp32 --split held_out --log_dir "runs/critics/$1-$2-$5" | tail -n 1
}

for seed in 0 1 2; do
    for method in shared separate grpo; do
        run game "$method" 150 5e-4 "$seed" &
    done
    wait
    for method in shared separate reinforce_pp; do
        run elevator "$method" 100 5e-4 "$seed" &
    done
    run elevator grpo 100 3e-4 "$seed" &
    wait
done
