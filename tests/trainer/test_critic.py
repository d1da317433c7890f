"""The critic's options, and that it learns a value which can be known."""

import random

import pytest
import torch

import rota
from rota import RotaError, Trajectory
from rota.algorithms.advantages import minus_mean_return
from rota.algorithms.batch import LossBatch
from rota.engine.model import TrainableModel
from tests.support.checkpoints import hf_tokenizer
from tests.support.runs import buffer, rollouts

# Two turns of two actions, with an observation between them.
TWO_TURNS = Trajectory([1, 2, 3, 4, 5, 6], [False, True, True, False, True, True])
REWARDS = [torch.tensor([0.0, 1.0, 0.0, 2.0])]
VALUES = [torch.tensor([1.0, 2.0, 3.0, 4.0])]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # The deltas are 0, 0.5, -1 and -2, and each step back multiplies by 0.25.
        ({}, [0.03125, 0.125, -1.5, -2]),
        # The deltas are 1, 0.5, 1 and -2, and only the step back over the observation multiplies by 0.25.
        ({"discount_by": "turn"}, [1.25, 0.25, -1, -2]),
        # The last delta is 2 + 0.5 * 8 - 4.
        ({"discount_by": "turn", "final_values": [8]}, [2.25, 1.25, 3, 2]),
    ],
)
def test_gae_steps_over_observations(settings, expected):
    (found,) = rota.advantages.gae([TWO_TURNS], REWARDS, VALUES, gamma=0.5, gae_lambda=0.5, **settings)
    assert found.tolist() == expected


def test_reinforce_pp_discounts_by_turn_and_need_not_whiten():
    (found,) = rota.advantages.reinforce_pp([TWO_TURNS], [3], 0.5, REWARDS, discount_by="turn", whiten_advantages=False)
    assert found.tolist() == [2, 2, 2, 2]


def test_the_fallback_is_the_mean_of_the_group_or_else_of_the_batch():
    trajectories = [Trajectory([1, 2], [False, True], group=group) for group in (0, 0, 1)]
    found = minus_mean_return(trajectories, list(torch.tensor([[1.0], [3.0], [8.0]])))
    assert torch.cat(found).tolist() == [-1, 1, 4]


def test_the_ratio_mask_has_the_policy_gradient_inside_its_bounds_and_none_outside():
    logprobs = torch.tensor([0.7, 0.9, 1.25, 1.4]).log().requires_grad_()
    batch = LossBatch(logprobs=logprobs, sampler_logprobs=torch.zeros(4), advantages=torch.tensor([1.0, 2, -1, -1]))
    rota.losses.ratio_mask(batch, 0.2, 0.3).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([0, -1.8, 1.25, 0])


class Announced:
    """Whatever the policy says, each of three turns earns the number that the text before it has announced."""

    def reset(self, record, seed):
        self.numbers = random.Random(seed).choices([0, 1], k=3)
        return f"What is {self.numbers[0]}"

    def step(self, text):
        reward = self.numbers.pop(0)
        return f" is {self.numbers[0]}" if self.numbers else "", reward, not self.numbers


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_a_critic_explains_a_value_that_can_be_known(train, critic):
    """With gamma 0.2, the next turns' numbers, which cannot be known, make up 4% of the returns' variance."""
    flags = {"train_file": "seeds:32", "max_rounds": 12, "max_batch_size": 16, "max_new_tokens": 1, "save_every": 99}
    flags |= {"gamma": 0.2, "discount_by": "turn", "kl_coef": 0, "log_kl": False, "value_clip": 10}
    run = train(env=Announced, reward_fn=None, critic=critic, critic_lr=1e-2, lr=3e-3, **flags)
    assert run.metrics[0]["explained_variance"] == 0
    assert run.metrics[-1]["explained_variance"] > 0.8


def test_a_critic_that_reads_the_label_explains_what_the_prompt_does_not_show(train):
    def label(prompts, responses, records):
        return [record["label"] for record in records]

    records = [{"prompt": "What is it?", "label": number % 2} for number in range(32)]
    flags = {"train_file": records, "reward_fn": label, "max_rounds": 8, "max_batch_size": 16, "max_new_tokens": 1}
    flags |= {"critic_lr": 1e-2, "kl_coef": 0, "save_every": 99}
    blind, reading = (train(**flags, critic_reads_label=reads) for reads in (False, True))
    assert blind.metrics[-1]["explained_variance"] < 0.1 < 0.8 < reading.metrics[-1]["explained_variance"]
    assert {tuple(row["prompt_ids"]) for row in rollouts(reading.log_dir)} == {
        tuple(hf_tokenizer().encode("What is it?"))
    }


def test_the_critic_has_a_lambda_and_passes_of_its_own(train, monkeypatch):
    steps, step = [], TrainableModel.step
    monkeypatch.setattr(TrainableModel, "step", lambda model, *rest: steps.append(model.name) or step(model, *rest))
    flags = {"gae_lambda": 0, "critic_lambda": 1, "whiten_advantages": False, "kl_coef": 0}
    run = train(**flags, critic_epochs=3, inner_epochs=1)
    assert (steps, run.metrics[0]["updates"]) == (["critic"] * 6 + ["actor"] * 2, 2)
    saved = buffer(run.log_dir)
    rows = rollouts(run.log_dir)
    assert any(row["reward"] for row in rows)
    for row, returns, mask in zip(rows, saved["returns"], saved["action_masks"], strict=True):
        assert row["advantages"] == [0] * (len(row["advantages"]) - 1) + [pytest.approx(row["reward"])]
        assert returns[mask] == pytest.approx(row["reward"])


def test_the_fallback_holds_only_while_the_critic_explains_nothing(train):
    flags = {"train_file": "seeds:16", "samples_per_prompt": 2, "max_rounds": 4, "max_batch_size": 8, "kl_coef": 0}
    flags |= {"critic_fallback": True, "whiten_advantages": False, "gamma": 0, "max_new_tokens": 1, "critic_lr": 3e-3}
    run = train(env=Announced, reward_fn=None, **flags)
    assert [line["critic_fallback"] for line in run.metrics] == [int(m["explained_variance"] <= 0) for m in run.metrics]
    assert (run.metrics[0]["critic_fallback"], run.metrics[-1]["critic_fallback"]) == (1, 0)
    for row in rollouts(run.log_dir, 1):
        mean = sum(row["turn_rewards"]) / 3
        assert row["advantages"] == pytest.approx([reward - mean for reward in row["turn_rewards"]], abs=1e-5)
    for row in rollouts(run.log_dir, 4):
        expected = [reward - value for reward, value in zip(row["turn_rewards"], row["values"], strict=True)]
        assert row["advantages"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"critic": "shared", "critic_epochs": 2}, "is for a separate critic"),
        ({"critic": "shared", "critic_reads_label": True}, "is for a separate critic"),
        ({"algorithm": "reinforce_pp", "critic_fallback": True}, "has no critic"),
        ({"critic_fallback": True, "advantage_fn": rota.advantages.gae}, "both decide the advantages"),
        ({"critic_reads_label": True, "train_file": [{"prompt": "a"}]}, "needs records with labels"),
    ],
)
def test_options_that_cannot_work_are_refused(train, flags, problem):
    with pytest.raises(RotaError, match=problem):
        train(**flags)
