"""Train granite-4.0-350m to use a calculator on word problems with large numbers.

    python scripts/experiments/calculator.py --log_dir runs/calculator

It prints the held-out accuracy without the tool, and with it before and after training. Other flags go to the run.
"""

import random
from pathlib import Path
from typing import Any

import fire

import rota

MODEL = "ibm-granite/granite-4.0-350m"
CALCULATOR = Path(__file__).parents[2] / "examples/calculator.py"
PROBLEMS = {
    "Subtract {c} from the product of {a} and {b}.": lambda a, b, c: a * b - c,
    "A crate holds {a} nails. How many nails are in {b} crates?": lambda a, b, c: a * b,
    "Multiply the sum of {a} and {c} by {b}.": lambda a, b, c: (a + c) * b,
    "I had {a} boxes of {b} pens and lost {c} pens. How many are left?": lambda a, b, c: a * b - c,
}
SETTINGS = {
    "actor_ckpt_dir": MODEL,
    "tools": f"{CALCULATOR}:calculator",
    "task": "gsm8k",
    "algorithm": "dr_grpo",
    "max_turns": 4,
    "max_new_tokens": 96,
    "rollout_size": 6,
    "samples_per_prompt": 4,
    "max_batch_size": 12,
    "temperature": 0.8,
    "lr": 4e-5,  # at 2e-4, three steps make it stop calling the tool
    "dtype": "bf16",
}


def questions(count: int, first_factors: range) -> list[dict[str, Any]]:
    rng = random.Random(first_factors.start)
    records = []
    for number in range(count):
        text, answer = list(PROBLEMS.items())[number % len(PROBLEMS)]
        numbers = {"a": rng.choice(first_factors), "b": rng.randint(100, 999), "c": rng.randint(100, 999)}
        records.append({"question": text.format(**numbers), "answer": answer(**numbers)})
    return records


def accuracy_alone(records: list[dict[str, Any]]) -> float:
    """Return the untrained model's accuracy with no tool, and with room to work the answer out."""
    with rota.Session(dtype=SETTINGS["dtype"]) as session:
        model = session.load(MODEL, trainable=False)
        answers = model.sample([record["question"] for record in records], temperature=0, max_new_tokens=256)
    grades = [rota.grade("gsm8k", a.text, str(r["answer"])) for a, r in zip(answers, records, strict=True)]
    print(f"Without the tool, {sum(not answer.finished for answer in answers)} answers were cut off.")
    return sum(grade.correct for grade in grades) / len(records)


def main(log_dir: str, **flags: Any) -> None:
    training = questions(84, range(1000, 10000, 2))
    held_out = questions(80, range(1001, 10000, 2))  # odd first factors, which training never has
    before, after = rota.train(
        **SETTINGS | flags, train_file=training, label_file=held_out, log_dir=log_dir
    ).evaluations
    for name, line in ("before", before), ("after", after):
        interval = f"{line['accuracy_low']:.1%} to {line['accuracy_high']:.1%}"
        print(f"With the tool, {name}: {line['accuracy']:.1%} ({interval}), {line['cut_off']} cut off")
    print(f"Without the tool, before: {accuracy_alone(held_out):.1%}")


if __name__ == "__main__":
    fire.Fire(main)
