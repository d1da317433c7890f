"""Write the files of pipeline.sh: demonstrations, preference pairs and prompts, from the demo's questions.

The demonstrator often gives up, most of all on larger numbers. The preferences are made by rule, not by people: a
right answer is chosen over giving up, and over a wrong number.
"""

import json
import random
import sys
from pathlib import Path

from rota.data.arithmetic import arithmetic_questions

GIVING_UP = " I do not know."


def answer(question: dict[str, str], error: int = 0) -> str:
    sum_ = question["instruction"].removeprefix("What is ").removesuffix("?")
    return f" {sum_} = {int(question['label']) + error}."


def demonstration(question: dict[str, str], draw: random.Random) -> dict[str, str]:
    is_hard = any(len(word.strip("?")) > 1 for word in question["instruction"].split()[2:])
    gives_up = draw.random() < (0.7 if is_hard else 0.2)
    return {"instruction": question["instruction"], "output": GIVING_UP if gives_up else answer(question)}


def preferences(question: dict[str, str], draw: random.Random) -> list[dict[str, str]]:
    wrong = answer(question, draw.choice([e for e in range(-4, 5) if e and int(question["label"]) + e >= 0]))
    return [{"prompt": question["instruction"], "chosen": answer(question), "rejected": r} for r in (GIVING_UP, wrong)]


def main(folder: Path) -> None:
    held_out, training = arithmetic_questions(150, 240)
    draw = random.Random(0)
    files = {
        "demonstrations": [demonstration(question, draw) for question in training],
        "pairs": [pair for question in training for pair in preferences(question, draw)],
        "held-out-pairs": [pair for question in held_out for pair in preferences(question, draw)],
        "prompts": [{"instruction": question["instruction"]} for question in training],  # PPO sees no label
        "held-out": held_out,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
