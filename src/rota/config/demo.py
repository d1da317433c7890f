"""The settings of `rota demo`."""

from collections.abc import Mapping
from typing import Any

from rota.algorithms.table import ALGORITHMS
from rota.config.resolve import merge, resolve
from rota.config.train import TrainConfig

TRAINING_QUESTIONS = 240
HELD_OUT_QUESTIONS = 150

# These stand in for what only the command can supply.
BUILT_IN_TRAINING_SET = f"{TRAINING_QUESTIONS} built-in questions"
BUILT_IN_HELD_OUT_SET = f"{HELD_OUT_QUESTIONS} other built-in questions"
BUILT_IN_TEMPLATE = "ChatML without a system turn"
UNUSED_LOG_DIR = "runs/demo, or the first runs/demo-<n> that is unused or unfinished"
TRAINING_GAMES = "the built-in games of the training ranges"
HELD_OUT_GAMES = "the built-in games of the held-out ranges"
UNUSED_GAME_LOG_DIR = "runs/game, or the first runs/game-<n> that is unused or unfinished"

DEMO_DEFAULTS: Mapping[str, Any] = {
    "actor_ckpt_dir": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "task": "gsm8k",
    "train_file": BUILT_IN_TRAINING_SET,
    "label_file": BUILT_IN_HELD_OUT_SET,
    "chat_template": BUILT_IN_TEMPLATE,
    "log_dir": UNUSED_LOG_DIR,
    "rollout_size": 48,
    "max_new_tokens": 20,
    "max_batch_size": 16,
    "inner_epochs": 1,
    "epochs": 2,
    "lr": 3e-4,
    "first_round_lr_scale": 1.0,
    "critic_lr": 2e-4,
    "kl_coef": 0.0,
    "truncation_penalty": 0.1,
}
_IN_GROUPS = {"samples_per_prompt": 4, "rollout_size": 12, "prompts_per_epoch": TRAINING_QUESTIONS // 4}

GAME_DEFAULTS: Mapping[str, Any] = {
    "actor_ckpt_dir": DEMO_DEFAULTS["actor_ckpt_dir"],
    "env": "rota:guessing_game",
    "train_file": TRAINING_GAMES,
    "label_file": HELD_OUT_GAMES,
    "label_key": "secret",
    "chat_template": "none",
    "log_dir": UNUSED_GAME_LOG_DIR,
    "max_new_tokens": 3,
    "max_seq_len": 64,
    "rollout_size": 8,
    "samples_per_prompt": 4,
    "prompts_per_epoch": 480,
    "max_batch_size": 16,
    "inner_epochs": 1,
    "lr": 5e-4,
    "lr_schedule": "linear",
    "first_round_lr_scale": 1.0,
    "lora_rank": 8,
    "lora_alpha": 16,
    "clip_range_high": 0.28,
    "entropy_coef": 0.08,  # at 0.02 some seeds settle on counting upward, and at 0.25 the policy turns to noise
    "kl_coef": 0.0,
    "log_kl": False,
    "discount_by": "turn",
    "gamma": 0.5,
    "save_every": "1m",
}
GAME_CRITIC_DEFAULTS: Mapping[str, Any] = {"critic": "shared", "critic_lr": 3e-4}


def game_config(flags: Mapping[str, Any], kind: type[TrainConfig] = TrainConfig) -> TrainConfig:
    """Add the defaults of `rota demo --game` to the flags. PPO gets a shared critic, unless they ask for another."""
    has_critic = str(merge(kind, flags).get("algorithm", "ppo")).lower() == "ppo"
    return resolve(kind, flags, {**GAME_DEFAULTS, **(GAME_CRITIC_DEFAULTS if has_critic else {})})


def demo_config(flags: Mapping[str, Any], kind: type[TrainConfig] = TrainConfig) -> TrainConfig:
    """Add the demo's defaults to the flags. An algorithm that needs groups gets as many samples as PPO, in groups."""
    row = ALGORITHMS.get(str(merge(kind, flags).get("algorithm")).lower())
    group_defaults = _IN_GROUPS if row and row.needs_groups else {}
    return resolve(kind, flags, {**DEMO_DEFAULTS, **group_defaults})
