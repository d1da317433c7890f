"""Train one method on one task of several turns for a fixed time, and print its held-out result as a line of JSON.

    python scripts/experiments/critics.py --task game --method shared --seed 0 --seconds 180 --log_dir runs/a

It runs on one thread, and only the CPU time of the rounds counts. Any other flag goes to the run.
Settings are chosen with --split validation, and the published figures come from --split held_out.
"""

import json
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import fire
import torch

import rota
from rota.config.demo import GAME_DEFAULTS
from rota.environments.guessing_game import games

ELEVATOR = Path(__file__).parents[2] / "examples/elevator.py"
TASKS: dict[str, dict[str, Any]] = {
    "game": {"train_file": games("training")},
    "elevator": {
        "env": f"{ELEVATOR}:Elevator",
        "train_file": "seeds:1024",
        "label_key": None,
        "max_new_tokens": 1,
        "max_seq_len": 96,
        "gamma": 0.7,
        "entropy_coef": 0.02,
    },
}
METHODS: dict[str, dict[str, Any]] = {
    "shared": {"critic": "shared", "critic_lr": 3e-4},
    "separate": {"critic": "separate", "critic_lr": 3e-4},
    "grpo": {"algorithm": "grpo"},
    "reinforce_pp": {"algorithm": "reinforce_pp"},  # it discounts by turn as PPO does, but has no critic
}


class StopAfter(rota.TrainerCallback):
    """Stops a run once its rounds have taken so many seconds of CPU time."""

    def __init__(self, seconds: float) -> None:
        self.seconds_left = seconds

    def on_episode_start(self, round_index: int) -> None:
        self.started = time.process_time()

    def on_round_end(self, metrics: dict[str, Any]) -> bool:
        self.seconds_left -= time.process_time() - self.started
        return self.seconds_left <= 0


def held_out_records(task: str, split: str) -> list[dict[str, Any]] | str:
    if task == "game":
        return games(split)
    return "seeds:160" if split == "held_out" else [{"seed": seed} for seed in range(2 * 10**9, 2 * 10**9 + 64)]


def main(task: str, method: str, seconds: float, log_dir: str, split: str = "validation", **flags: Any) -> None:
    torch.set_num_threads(1)
    settings = {**GAME_DEFAULTS, "lr_schedule": "constant", **TASKS[task], **METHODS[method], **flags}
    settings |= {"log_dir": log_dir, "label_file": None, "prompts_per_epoch": 100_000, "save_every": "1h"}
    rounds = rota.train(**settings, callbacks=[StopAfter(seconds)]).metrics
    # A run that is resumed with no rounds left only evaluates.
    settings |= {"label_file": held_out_records(task, split), "allow_changes": "label_file", "max_rounds": len(rounds)}
    evaluation = rota.train(**settings).evaluations[-1]
    last = rounds[-10:]
    has_critic = last[0]["explained_variance"] is not None
    result = {
        "won": evaluation["accuracy"],
        "reward": evaluation["reward_mean"],
        "episodes": sum(line["samples"] for line in rounds),
        "sampled_reward": fmean(line["reward_mean"] for line in last),
        "explained_variance": fmean(line["explained_variance"] for line in last) if has_critic else None,
    }
    print(json.dumps({"task": task, "method": method, "split": split, **flags, **result}))


if __name__ == "__main__":
    fire.Fire(main)
