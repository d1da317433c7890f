"""Episodes that a session samples: their tokens, their endings, and their environments' threads."""

import asyncio
import random
import threading
import time

import numpy as np
import pytest
import torch

import rota
from rota import RotaError
from rota.model.native import NativeDecoder
from tests.support.checkpoints import hf_tokenizer, llama, save
from tests.support.environments import Counter, Endless, scripted
from tests.support.models import assert_close, their_logits, their_values


@pytest.fixture(scope="module")
def policy(actor_dir):
    with rota.Session(device="cpu") as session:
        yield session.load(actor_dir)


def play(policy, env, prompts=({},), **arguments):
    return policy.sample(list(prompts), env=env, **{"max_new_tokens": 4, **arguments})


def test_the_probabilities_of_many_turns_are_those_of_transformers(policy):
    trajectories = play(policy, Endless, [{}] * 3, n=2, max_turns=6)
    for trajectory, recomputed in zip(trajectories, policy.logprobs(trajectories), strict=True):
        assert len(trajectory.turn_lengths) == 6
        expected = their_logits(llama(), trajectory.inputs).log_softmax(1)[
            trajectory.read_positions, trajectory.actions
        ]
        assert_close(trajectory.sampler_logprobs, expected)
        assert_close(recomputed, expected)


def test_no_token_of_an_episode_goes_through_the_model_twice(policy, monkeypatch):
    passes, forward = [], NativeDecoder.forward
    monkeypatch.setattr(NativeDecoder, "forward", lambda *given: passes.append(len(given[1])) or forward(*given))
    (trajectory,) = play(policy, Endless, max_turns=6)
    assert sum(passes) == len(trajectory.inputs)


def test_an_episode_records_its_turns_and_puts_each_reward_on_an_action(policy):
    env = scripted((" user", 0.5, False), ("", 0.25, False), (" system", 2, True))
    (trajectory,) = play(policy, env, max_new_tokens=2, temperature=0)
    episode = trajectory.episode
    assert episode.turn_lengths == [2, 2, 2]
    assert trajectory.action_rewards.tolist() == [0, 0.5, 0, 0.25, 0, 2]
    assert [m["role"] for m in episode.messages] == ["assistant", "user", "assistant", "assistant", "user"]
    assert trajectory.text == episode.messages[3]["content"]
    assert (episode.prompt, episode.ending, episode.won, trajectory.finished) == ("Go", "done", True, True)
    assert trajectory.action_mask[-1]


@pytest.mark.parametrize(
    ("last_step", "limits", "ending", "won"),
    [
        (("", 0, True), {}, "done", False),
        ((None, np.float32(1), np.True_), {}, "done", True),
        (("", 1, True, {"success": False}), {}, "done", False),
        (("", -1, True, False, {"success": True}), {}, "done", True),
        (("", 1, True, True, {}), {}, "done", True),
        (("is", 1, False, True, {}), {}, "out_of_turns", False),
        (("is", 1, False), {"max_turns": 2}, "out_of_turns", False),
        (("", 1, True), {"max_turns": 2}, "done", True),
        ((" is" * 50, 1, False), {"max_seq_len": 40}, "out_of_tokens", False),
    ],
)
def test_how_an_episode_ends(policy, last_step, limits, ending, won):
    (trajectory,) = play(policy, scripted(("is", 0, False), last_step), **limits)
    assert (trajectory.episode.ending, trajectory.episode.won) == (ending, won)
    assert trajectory.finished == (ending == "done") == (trajectory.next_tokens is None)
    assert len(trajectory.turn_lengths) == 2


def test_the_last_turn_gets_the_tokens_that_are_left(policy):
    trajectories = play(policy, Endless, [{}] * 8, max_new_tokens=30, max_seq_len=25)
    assert max(len(trajectory.tokens) for trajectory in trajectories) == 25


def test_a_stop_string_is_found_anew_in_each_turn(policy):
    for trajectory in play(policy, Endless, n=4, max_turns=4, max_new_tokens=60, stop="7"):
        texts = [m["content"] for m in trajectory.episode.messages if m["role"] == "assistant"]
        assert all("7" not in text[:-1] for text in texts)


def test_an_episode_that_runs_out_of_turns_has_the_value_of_its_next_state(policy, tmp_path):
    classifier = llama(seed=3, classifier=True)
    critic = policy.session.load(save(tmp_path, classifier, hf_tokenizer()), value_head=True)
    (ended,) = play(policy, Counter, temperature=0)
    (longer,) = play(policy, Endless, max_turns=4, temperature=0)
    (cut,) = play(policy, Endless, max_turns=3, temperature=0)
    before_fourth_turn = longer.tokens[: -longer.turn_lengths[-1]]
    expected = their_values(classifier, before_fourth_turn)[-1].item()
    assert critic.final_values([ended, cut]) == pytest.approx([0, expected], abs=1e-4)


def test_reset_gets_a_copy_of_the_record_and_a_group_shares_its_seed(policy):
    seen = []

    class Noting(Counter):
        def reset(self, record, seed):
            seen.append((record.pop("level"), seed, self))
            super().reset(record, seed)

    trajectories = play(policy, Noting, [{"prompt": "What", "level": 1}, {"prompt": "is", "level": 2}], n=2)
    assert len({(level, seed) for level, seed, _ in seen}) == len({seed for _, seed, _ in seen}) == 2
    assert len({id(env) for *_, env in seen}) == 4
    assert trajectories[0].prompt_ids == policy.prompt_format.tokenizer.encode("What")


@pytest.mark.parametrize("is_async", [False, True])
def test_other_episodes_go_on_while_one_waits(policy, is_async):
    others_are_done = threading.Event()

    class Waiting(Counter):
        def reset(self, record, seed):
            self.waits = record["waits"]
            return super().reset(record, seed)

        def step(self, text):
            assert not self.waits or others_are_done.wait(20)
            result = super().step(text)
            if result[2]:
                others_are_done.set()
            return result

    class AsyncWaiting(Waiting):
        async def step(self, text):
            return await asyncio.to_thread(super().step, text)

    trajectories = play(policy, AsyncWaiting if is_async else Waiting, [{"waits": True}, {"waits": False}])
    assert [trajectory.episode.ending for trajectory in trajectories] == ["done", "done"]


class SeedsGlobally:
    """It seeds the global generators in `reset`, and draws from them only later, as TextArena's games may."""

    def reset(self, record, seed):
        for seeder in random.seed, np.random.seed, torch.manual_seed:
            seeder(record["seed"])
        return "Go"

    def draw(self):
        return f"{random.randrange(99)} {np.random.randint(99)} {torch.randint(99, ()).item()}"

    def step(self, text):
        time.sleep(0.001)
        return self.draw(), 0, False


class SeedsGloballyAndAwaits(SeedsGlobally):
    async def step(self, text):
        await asyncio.sleep(0.001)
        return self.draw(), 0, False


@pytest.mark.parametrize("env", [SeedsGlobally, SeedsGloballyAndAwaits])
def test_episodes_side_by_side_draw_what_each_would_alone(policy, env):
    expected = []
    for seed in range(4):
        alone = env()
        alone.reset({"seed": seed}, 0)
        expected.append([alone.draw() for _ in range(3)])
    random.seed(7)
    trajectories = play(policy, env, [{"seed": seed} for seed in range(4)], max_turns=3)
    assert [[message["content"] for message in t.episode.messages[1::2]] for t in trajectories] == expected
    assert random.random() == random.Random(7).random()


def test_in_lockstep_the_timing_of_an_environment_changes_no_bit(policy, monkeypatch):
    monkeypatch.setattr("rota.environments.runner._SECONDS_FOR_ONE_STEP", 0)

    class Jittery(Counter):
        def step(self, text):
            time.sleep(random.SystemRandom().random() / 30)
            return super().step(text)

    first, second = (play(policy, Jittery, [{}] * 6, temperature=0, lockstep=True) for _ in range(2))
    assert all(a.logprobs.equal(b.logprobs) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (KeyError("lost"), r"raised KeyError: 'lost' \(.*environments.py, line \d+\)"),
        (SystemExit(0), "raised SystemExit"),
        (None, "returned None from step"),
        (("a", 1), r"returned \('a', 1\) from step"),
        (("a", True, 0.5), r"It should return \(observation, reward, done\)"),
        (("a", float("nan"), False), "the reward nan"),
        (("a", "1", False), "the reward '1'"),
        (("a", None, False), "the reward None"),
        ((7, 0, False), "the observation 7"),
        ((None, 0, False), "the observation None"),
        (([{"role": "assistant", "content": "a"}], 0, False), "Only the policy has the assistant's turns"),
        (("\ud800", 0, False), "half of a surrogate pair"),
        (("a", 0, True, False, {"success": "no"}), r"info\['success'\]"),
        (lambda: time.sleep(3), "took longer than reward_timeout 0.5 s for step"),
        (lambda: asyncio.sleep(30), "took longer than reward_timeout 0.5 s for step"),
    ],
)
def test_a_failing_step_is_named_with_its_record_and_turn(policy, step, problem):
    with pytest.raises(
        RotaError, match=rf"In turn 2 of prompts\[0\] \(seed \d+\), the environment Scripted .*{problem}"
    ):
        play(policy, scripted(("is", 0, False), step), reward_timeout=0.5)


@pytest.mark.parametrize(
    ("opening", "problem"),
    [
        (None, "the record has none"),
        (7, "the observation 7 from reset"),
        ("", "should return a text"),
        ([{"role": "system", "content": "a"}], "end with a user's turn"),
        ([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}], "needs a chat template"),
        ("is " * 600, "leave no room"),
    ],
)
def test_a_prompt_that_cannot_be_used_is_named(policy, opening, problem):
    with pytest.raises(RotaError, match=rf"prompts\[0\].*{problem}"):
        play(policy, scripted(opening=opening))


@pytest.mark.parametrize("base", [Counter, SeedsGlobally])
def test_a_loop_that_never_ends_is_interrupted_and_every_environment_is_closed(policy, base):
    closed, interrupted = [], threading.Event()

    class Hanging(base):
        def reset(self, record, seed):
            self.seed = record["seed"]
            return super().reset(record, seed)

        def step(self, text):
            try:
                while self.seed == 0:
                    pass
            except BaseException:
                interrupted.set()
                raise
            return super().step(text)

        def close(self):
            closed.append(self.seed)

    records = [{"seed": seed} for seed in range(3)]
    trajectories = play(policy, Hanging, records, max_turns=2, reward_timeout=1, on_reward_error="skip")
    assert [trajectory.has_failed for trajectory in trajectories] == [True, False, False]
    assert interrupted.wait(10)
    assert sorted(closed) == [0, 1, 2]


def test_waiting_for_the_generators_does_not_count_toward_the_time_limit(policy):
    class Slow(SeedsGlobally):
        def __init__(self):
            time.sleep(0.01)

        def reset(self, record, seed):
            time.sleep(0.02)
            return super().reset(record, seed)

    trajectories = play(policy, Slow, [{"seed": 0}], n=48, max_turns=1, reward_timeout=0.7)
    assert not any(trajectory.has_failed for trajectory in trajectories)


def test_a_close_that_hangs_holds_up_no_other_episode(policy, warned):
    class HangsInClose(SeedsGlobally):
        def reset(self, record, seed):
            self.hangs = record["seed"] == 0
            return super().reset(record, seed)

        def step(self, text):
            return "is", 0, self.hangs

        def close(self):
            threading.Event().wait(60 * self.hangs)

    started = time.monotonic()
    trajectories = play(policy, HangsInClose, [{"seed": 0}, {"seed": 1}], max_turns=3, reward_timeout=0.5)
    assert [len(trajectory.turn_lengths) for trajectory in trajectories] == [1, 3]
    assert time.monotonic() - started < 30
    assert any("close has not returned in time" in text for text in warned)


def test_the_state_after_a_huge_observation_keeps_to_the_length_limit(policy):
    (trajectory,) = play(policy, scripted((" is" * 999 + " 7", 0, False)), max_seq_len=40)
    assert len(trajectory.tokens + trajectory.next_tokens) == 40
    assert policy.prompt_format.tokenizer.decode(trajectory.next_tokens).endswith("7")


def test_a_message_may_have_keys_that_json_cannot_hold(policy):
    (trajectory,) = play(policy, scripted(([{"role": "user", "content": "is", "score": np.float32(1)}], 0, True)))
    assert trajectory.episode.messages[1] == {"role": "user", "content": "is", "score": "1.0"}


def test_a_long_wait_without_a_limit_is_reported(policy, warned, monkeypatch):
    monkeypatch.setattr("rota.environments.runner._SECONDS_BEFORE_A_WARNING", 0.1)
    play(policy, scripted(lambda: time.sleep(0.8) or ("", 0, True)))
    assert sum("prompts[0]" in text and "--reward_timeout sets a limit" in text for text in warned) == 1


@pytest.mark.parametrize(
    ("env", "problem"),
    [
        (dict, "env should be a class"),
        (Counter(), "should be a class"),
        (type("NoStep", (), {"reset": lambda self, record, seed: None}), "NoStep has no method step"),
        (type("Gym", (Counter,), {"reset": lambda self, seed=None: None}), "its reset differs"),
        ("rota:guessing", "Did you mean rota:guessing_game"),
    ],
)
def test_something_that_is_no_environment_is_refused(policy, env, problem):
    with pytest.raises(RotaError, match=problem):
        play(policy, env)
