"""Whether memory stays that of the largest model, and whether a round's cost is linear in its prompts."""

import argparse
import tempfile
from pathlib import Path

from workloads import MODEL, REFERENCE, measure, print_header, print_row, questions, with_fresh_head

LARGEST, THIRD = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file", help="GSM8K's train.jsonl")
    train_file = parser.parse_args().train_file
    short = REFERENCE | {"max_new_tokens": 32, "inner_epochs": 1, "max_buffer_size": 8, "task": "gsm8k"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        three = {"critic_ckpt_dir": THIRD, "reward_model_ckpt_dir": with_fresh_head(MODEL, folder / "classifier")}
        pairs = {
            "Bases": {
                "360M alone": {"actor_ckpt_dir": LARGEST, "train_file": questions(train_file, 8)},
                "360M and two of 135M": {"actor_ckpt_dir": LARGEST, "train_file": questions(train_file, 8), **three},
            },
            "Prompts": {
                str(count): {"actor_ckpt_dir": MODEL, "train_file": questions(train_file, count)} for count in (16, 160)
            },
        }
        for title, cases in pairs.items():
            print_header(title, "Tokens", "Round, s", "Peak, MB")
            costs = []
            for case, flags in cases.items():
                # So short a round is timed the second time, or setting up would flatter the ratio.
                result = measure("rota_round.py", {"flags": short | flags, "rounds": 1 + (case == "16")}, folder)
                costs.append((result["tokens"], result["seconds"]["total"], result["peak_mb"]))
                print_row(case, *(round(cost) for cost in costs[-1]))
            print_row("Ratio", *(f"{second / first:.2f}" for first, second in zip(*costs, strict=True)))


if __name__ == "__main__":
    main()
