"""Random number generators that are keyed by their purpose, so that batch sizes and ranks cannot change a draw."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What a generator is for. The numbers decide every draw of a stored run, so they must never change."""

    PROMPT_ORDER = 1  # keyed by epoch
    SAMPLE = 2  # by round, prompt and sample
    MINIBATCH_ORDER = 3  # by round and inner epoch
    ACTOR_ADAPTER = 4
    CRITIC_ADAPTER = 5
    RESPONSE_CHOICE = 6  # by epoch and record, where a record offers several
    RANDOM_MODEL = 7
    REPLACEMENT_PROMPT = 8  # by round, the prompt that is replaced, and attempt
    EPISODE = 9  # by round, prompt and repeat


def stream(seed: int, purpose: Purpose, *key: int) -> np.random.Generator:
    """Return the generator for a purpose and a key. It is independent of all others, and needs no saving."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))
