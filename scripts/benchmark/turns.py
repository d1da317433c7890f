"""Compare the cost of episodes of six turns with that of single responses of the same number of tokens.

    python scripts/benchmark/turns.py

Each case samples 16 sequences, each after a prompt of its own, and takes one optimizer step on them. The cases
alternate, so that other load on the machine falls on all. The turns are compared with one response that has all their
tokens, and with one that has their sampled tokens and the observations in its prompt.
"""

import time
from statistics import median
from typing import Any

import fire

import rota

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES = 16
TURNS = 6
TOKENS_PER_TURN = 8
OBSERVATION = " That was not it, so try again."


class Repeating:
    """An environment that always answers the same."""

    def reset(self, record: dict[str, Any], seed: int) -> None:
        """Keep the record's prompt."""

    def step(self, text: str) -> tuple[str, float, bool]:
        return OBSERVATION, 0.0, False


def main(repeats: int = 3, dtype: str = "fp32") -> None:
    with rota.Session(device="cpu", dtype=dtype) as session:
        policy = session.load(MODEL, chat_template="none")
        policy.stop_ids = ()  # so that every turn has its full length
        prompts = [f"{number} is the number of this story. Once upon a time" for number in range(SEQUENCES)]
        observations = OBSERVATION * (TURNS - 1)
        sampled = TURNS * TOKENS_PER_TURN
        observed = len(policy.prompt_format.tokenizer.encode_bare(observations))
        cases: dict[str, dict[str, Any]] = {
            "six turns": {"prompts": prompts, "env": Repeating, "max_turns": TURNS, "max_new_tokens": TOKENS_PER_TURN},
            "all tokens sampled": {"prompts": prompts, "max_new_tokens": sampled + observed},
            "observations in the prompt": {"prompts": [p + observations for p in prompts], "max_new_tokens": sampled},
        }
        seconds: dict[str, list[float]] = {name: [] for name in cases}
        for repeat in range(repeats + 1):
            for name, arguments in cases.items():
                started = time.perf_counter()
                trajectories = policy.sample(**arguments)
                policy.update(trajectories, rota.losses.ppo_clip, lr=1e-6, advantages=[1, -1] * (SEQUENCES // 2))
                if repeat:  # the first warms up
                    seconds[name].append(time.perf_counter() - started)
                else:
                    print(f"{name}: {sum(len(t.tokens) for t in trajectories)} tokens")
    for name, times in seconds.items():
        ratios = [turns / own for turns, own in zip(seconds["six turns"], times, strict=True)]
        print(f"{name}: {median(times):.1f} s; six turns cost {', '.join(f'{r:.2f}' for r in ratios)} times as much")


if __name__ == "__main__":
    fire.Fire(main)
