#!/usr/bin/env bash
# The whole path on SmolLM2-135M: SFT, a reward model, PPO against that reward model alone, and an export.
#
#   scripts/experiments/pipeline.sh [FOLDER]
#
# The grader only evaluates. The same command resumes.
set -euo pipefail
out=${1:-runs/pipeline}
source "$(dirname "$0")/../setup.sh"
use_rota
python "$root/scripts/experiments/pipeline_data.py" "$out/data"

rota sft --ckpt_dir HuggingFaceTB/SmolLM2-135M --train_file "$out/data/demonstrations.jsonl" --save_dir "$out/sft" \
    --epochs 3 --lr 5e-4 --lr_schedule linear

rota reward --ckpt_dir "$out/sft/epoch-3" --train_file "$out/data/pairs.jsonl" --save_dir "$out/reward" \
    --label_file "$out/data/held-out-pairs.jsonl" --lr 5e-4

rota train --actor_ckpt_dir "$out/sft/epoch-3" --reward_model_ckpt_dir "$out/reward/epoch-1" --log_dir "$out/ppo" \
    --train_file "$out/data/prompts.jsonl" --label_file "$out/data/held-out.jsonl" --task gsm8k \
    --rollout_size 48 --max_batch_size 16 --inner_epochs 1 --max_new_tokens 16 --lr 1e-4

[ -d "$out/model" ] || rota export --ckpt_dir "$out/ppo/actor/epoch-1" --out_dir "$out/model" --dtype fp32
