"""The demo's questions: sums (under 30) and differences of 1 to 15, and products of 2 to 9.

SmolLM2-135M-Instruct knows most of these, and few beyond. What it lacks, and PPO can teach it, is to say so and stop.
"""

import hashlib
from itertools import product
from pathlib import Path

CHATML_TEMPLATE = Path(__file__).parent / "templates" / "chatml.jinja"


def arithmetic_questions(*sizes: int) -> list[list[dict[str, str]]]:
    """Sets of these sizes, always the same, with no question in two: not even 6 + 8 and 8 + 6."""
    facts = [
        *((a, "+", b, a + b) for a, b in product(range(1, 16), repeat=2) if a + b < 30),
        *((a, "-", b, a - b) for a, b in product(range(1, 16), repeat=2) if a > b),
        *((a, "*", b, a * b) for a, b in product(range(2, 10), repeat=2)),
    ]
    twins: dict[str, list[dict[str, str]]] = {}
    for a, operator, b, answer in facts:
        question = {"instruction": f"What is {a} {operator} {b}?", "label": str(answer)}
        twins.setdefault(f"{max(a, b)}{operator}{min(a, b)}", []).append(question)
    # A hash orders them alike in every version of Python.
    remaining = iter(sorted(twins, key=lambda fact: hashlib.sha256(fact.encode()).digest()))
    sets = []
    for size in sizes:
        questions: list[dict[str, str]] = []
        while len(questions) < size:
            questions += twins[next(remaining)]
        sets.append(questions[:size])
    return sets
