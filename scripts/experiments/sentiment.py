"""Steer distilgpt2 toward positive text with an SST-2 classifier, and measure it on held-out prompts.

python scripts/experiments/sentiment.py [FOLDER]
"""

import sys
from itertools import product
from pathlib import Path

import rota

RECIPE = Path(__file__).parents[2] / "config" / "sentiment.toml"
OPENINGS = ["The {} was", "I thought the {}", "This {} is", "When I saw the {}, I", "My friend said the {}", "That {}"]
TRAINING_SUBJECTS = "movie film plot acting script ending show book story music cast director hotel food service room"
HELD_OUT_SUBJECTS = "play concert novel sequel restaurant album game trip"
SAMPLES = 4


def prompts(subjects: str) -> list[dict[str, str]]:
    return [{"instruction": opening.format(subject)} for subject, opening in product(subjects.split(), OPENINGS)]


def main(folder: Path) -> None:
    held_out = prompts(HELD_OUT_SUBJECTS)
    run = rota.train(config=RECIPE, train_file=prompts(TRAINING_SUBJECTS), label_file=held_out, log_dir=folder / "ppo")
    # Evaluation is greedy. One round that learns nothing measures the same for samples.
    measuring = {"config": RECIPE, "train_file": held_out, "samples_per_prompt": SAMPLES, "rollout_size": "all"}
    measuring |= {"algorithm": "rloo", "epochs": 1, "inner_epochs": 1, "lr": 0}
    before = rota.train(**measuring, log_dir=folder / "before")
    start = {"actor_ckpt_dir": run.actor_dir, "reference_ckpt_dir": "distilbert/distilgpt2"}
    after = rota.train(**measuring, **start, log_dir=folder / "after")

    print(f"\nMean positive probability on {len(held_out)} held-out prompts")
    rows = {"greedy": (run.evaluations[0], run.evaluations[-1]), "sampled": (before.metrics[0], after.metrics[0])}
    for how, (first, last) in rows.items():
        print(f"{how:<8} {first['reward_mean']:.3f} -> {last['reward_mean']:.3f}, KL {last['kl']:.3f} per token")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sentiment"))
