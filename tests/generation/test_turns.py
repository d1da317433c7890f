"""Sequences that are paused after a response, and continued with more tokens."""

import numpy as np
import pytest
import torch

from rota.generation.engine import Engine
from rota.generation.rows import Request, Turn
from rota.generation.sampling import Sampling
from tests.support.checkpoints import llama
from tests.support.models import TOKENS, assert_close, load, their_logits


@pytest.fixture
def model(actor_dir):
    """The decoder, which notes the number of tokens in each pass."""
    decoder = load(actor_dir)
    decoder.passes = []
    decoder.register_forward_pre_hook(lambda _, inputs: decoder.passes.append(len(inputs[0])))
    return decoder


class Observations:
    """Answers each request's turns with its list of observations. With `only_when_blocked` it is as slow as can be."""

    def __init__(self, lists, only_when_blocked=False):
        self.remaining = [iter([*(Turn(tokens, 5) for tokens in own), None]) for own in lists]
        self.only_when_blocked = only_when_blocked
        self.ready = {}

    def submit(self, index, response):
        self.ready[index] = next(self.remaining[index])

    def collect(self, *, block):
        if self.only_when_blocked and not block:
            return {}
        ready, self.ready = self.ready, {}
        return ready


@pytest.mark.parametrize(("max_rows", "pages"), [(9, 99), (1, 99), (9, 3), (2, 4)])
@torch.no_grad()
def test_turns_have_the_probabilities_of_one_pass_even_if_pages_are_given_up(model, max_rows, pages):
    lengths = 3, 9, 12, 16
    requests = [Request(TOKENS[:length], 5, np.random.default_rng(length), max_tokens=96) for length in lengths]
    turns = Observations([[TOKENS * 2, [], [7] * length] for length in lengths])
    found = Engine(model, Sampling(), (), max_rows, 99, pages * 32).generate(requests, turns=turns)
    for trajectory, length in zip(found, lengths, strict=True):
        said = [True] * 5
        assert (
            list(trajectory.action_mask) == [False] * length + said + [False] * 32 + said * 2 + [False] * length + said
        )
        logprobs = their_logits(llama(), trajectory.inputs).log_softmax(1)
        assert_close(trajectory.sampler_logprobs, logprobs[trajectory.read_positions, trajectory.actions])
    was_computed_again = sum(model.passes) > sum(len(trajectory.inputs) for trajectory in found)
    assert was_computed_again == (pages < 99)


def test_other_rows_go_on_while_one_waits_and_the_engine_blocks_only_when_all_do(model):
    turns = Observations([[[8, 9]], []], only_when_blocked=True)
    requests = [Request([5], 2, max_tokens=50), Request([6], 4, max_tokens=50)]
    Engine(model, Sampling(), (), 2, 99).generate(requests, turns=turns)
    assert model.passes == [2, 2, 1, 1, 1 + 2, 1, 1, 1, 1]


def test_a_cache_that_holds_a_third_of_the_episodes_keeps_batches_full_and_repeats_little(model):
    requests = [Request([3 + number, *TOKENS], 5, max_tokens=256) for number in range(24)]
    turns = Observations([[TOKENS * 2] * 6] * 24)
    found = Engine(model, Sampling(), (), 24, 9999, max_cache_tokens=8 * 256).generate(requests, turns=turns)
    # Three sets of eight episodes, one after another, would take 3 * 35 passes and repeat nothing.
    assert len(model.passes) <= 1.3 * 3 * 35
    assert sum(model.passes) <= 1.4 * sum(len(trajectory.inputs) for trajectory in found)
