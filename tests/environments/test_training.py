"""`rota train` and `rota evaluate` with an environment."""

import json
from statistics import fmean

import pytest
import torch

from rota import RotaError
from rota.algorithms.table import ALGORITHMS
from rota.cli.main import main
from rota.environments.rules import _TRAINING_SEEDS
from tests.support.checkpoints import hf_tokenizer, llama, read_lines, save
from tests.support.environments import Counter, Endless, scripted
from tests.support.runs import assert_identical_runs, rollouts

FAILING = """
from tests.support.environments import Counter

class Game(Counter):
    def reset(self, record, seed):
        self.level = record["level"]
        assert self.level != {in_reset}
        return super().reset(record, seed)

    def step(self, text):
        assert self.level != {in_step}
        return super().step(text)
"""


@pytest.fixture
def play(train):
    defaults = {"env": Counter, "reward_fn": None, "train_file": "seeds:4", "max_new_tokens": 3, "max_batch_size": 8}
    return lambda **flags: train(**defaults | flags)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "ppo with a shared critic"])
def test_every_algorithm_trains_on_the_tokens_that_were_sampled(play, algorithm, actor_dir, tmp_path):
    flags = {"algorithm": algorithm.split()[0], "critic": "shared" if "shared" in algorithm else None}
    if algorithm == "distill":
        flags["teacher_ckpt_dir"] = save(tmp_path / "teacher", llama(seed=5), hf_tokenizer())
    run = play(**flags, samples_per_prompt=2, max_rounds=2)
    assert all(line["first_ratio_gap"] < 1e-4 and line["actor_grad_norm"] > 0 for line in run.metrics)
    tokenizer = hf_tokenizer()
    tokens = [row["prompt_ids"] + row["response_ids"] for row in rollouts(run.log_dir)]
    assert any(tokenizer.encode(tokenizer.decode(ids, skip_special_tokens=True)) != ids for ids in tokens)


def test_only_actions_count_in_the_files_and_the_metrics(play):
    run = play(max_rounds=2, kl_coef=0, gamma=0.5)
    rows, metrics = rollouts(run.log_dir, 2), run.metrics[1]
    for row in rows:
        assert len(row["action_mask"]) == len(row["response_ids"]) > sum(row["action_mask"]) == sum(row["turn_lengths"])
        assert {len(row[key]) for key in ("logprobs", "kl", "values", "advantages")} == {sum(row["action_mask"])}
        said = [message["content"] for message in row["messages"][::2]]
        assert row["turn_rewards"] == [len(text) / 10 for text in said]
        assert row["reward"] == pytest.approx(sum(row["turn_rewards"]))
        assert row["instruction"].startswith("What is")
    advantages = torch.tensor([value for row in rows for value in row["advantages"]])
    assert (advantages.mean().item(), advantages.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)
    assert metrics["response_tokens"] == len(advantages)
    assert metrics["kl"] == pytest.approx(fmean(value for row in rows for value in row["kl"]), abs=1e-5)
    assert (metrics["turns"], metrics["reward_env"]) == (3, pytest.approx(metrics["reward_mean"]))


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize(("env", "is_bootstrapped"), [(Endless, True), (Counter, False)])
def test_the_critics_value_is_bootstrapped_only_when_the_turns_run_out(play, critic, env, is_bootstrapped):
    flags = {"max_turns": 3, "max_rounds": 2, "kl_coef": 0, "critic_lr": 0.05, "whiten_advantages": False}
    run = play(env=env, critic=critic, **flags)
    for row in rollouts(run.log_dir, 2):
        after_the_end = row["advantages"][-1] + row["values"][-1] - row["turn_rewards"][-1]
        assert (abs(after_the_end) > 1e-4) == is_bootstrapped


def test_other_rewards_read_the_environments_prompt_and_the_last_turn(play, reward_dir):
    seen = []

    def note(prompts, responses, records):
        seen.extend(zip(prompts, responses, strict=True))
        return [1.0] * len(prompts)

    run = play(reward_fn=note, reward_model_ckpt_dir=reward_dir, env_weight=2, reward_scaling="none")
    rows = rollouts(run.log_dir)
    assert seen == [(row["instruction"], row["messages"][-2]["content"]) for row in rows]
    for row in rows:
        assert row["reward"] == pytest.approx(2 * sum(row["turn_rewards"]) + 1 + row["reward_parts"]["model"], abs=1e-5)


def test_held_out_episodes_have_seeds_of_their_own_and_count_wins(play, capsys):
    seeds = []

    class Parity:
        def reset(self, record, seed):
            seeds.append(seed)
            self.wins = seed // 1000 % 4 == 0
            return "Go"

        def step(self, text):
            return "", 0.9, True, False, {"success": self.wins}  # a near miss is paid too

    run = play(env=Parity, label_file="seeds:8", seed=3)
    before, training, after = sorted(seeds[:8]), seeds[8:12], sorted(seeds[12:])
    assert before == after
    assert max(training) < _TRAINING_SEEDS < min(before) - 10**7
    assert [(line["accuracy"], line["reward_mean"]) for line in run.evaluations] == [(0.25, pytest.approx(0.9))] * 2
    printed = capsys.readouterr().out
    assert "run     1 round(s);" in printed
    assert printed.count("8 games, won 25.0% (95% interval 7.1% to 59.1%), reward 0.9000") == 2
    assert "Accuracy" not in printed
    assert "<b>Games won</b>" in (run.log_dir / "report.html").read_text()


def test_evaluate_plays_the_episodes_that_the_run_was_evaluated_on(play, tmp_path):
    run = play(label_file="seeds:5")
    flags = ["--env=tests.support.environments:Counter", "--label_file=seeds:5", f"--log_dir={tmp_path}/eval"]
    assert main(["evaluate", f"--ckpt_dir={run.actor_dir}", *flags]) == 0
    (file,) = (tmp_path / "eval").glob("results-*")
    expected = json.loads((run.log_dir / run.evaluations[-1]["results_file"]).read_text())
    assert [row["messages"] for row in json.loads(file.read_text())] == [row["messages"] for row in expected]


def failing_game(tmp_path, in_reset=None, in_step=None):
    (tmp_path / "game.py").write_text(FAILING.format(in_reset=in_reset, in_step=in_step))
    (tmp_path / "levels.csv").write_text("level;name\n0;a\n1;b\n2;c\n3;d\n")
    return {"env": f"{tmp_path}/game.py:Game", "train_file": tmp_path / "levels.csv"}


def test_a_run_that_its_environment_stops_resumes_once_that_is_mended(play, tmp_path):
    flags = {"rollout_size": 1, "log_dir": tmp_path / "run"}
    with pytest.raises(RotaError, match=r"In turn 1 of .*levels.csv, line 3 .*AssertionError.*game.py, line 11.* skip"):
        play(**failing_game(tmp_path, in_step="'1'"), **flags)
    assert read_lines(tmp_path / "run/metrics.jsonl")
    resumed = play(**failing_game(tmp_path), **flags)
    assert_identical_runs(resumed.log_dir, play(**failing_game(tmp_path), rollout_size=1).log_dir)


@pytest.mark.parametrize("flags", [{}, {"critic": "shared", "top_k": 5}, {"algorithm": "grpo"}])
def test_failed_episodes_are_left_out_if_the_policy_is_to_skip(play, tmp_path, warned, capsys, flags):
    game = failing_game(tmp_path, in_reset="'0'", in_step="'2'")
    run = play(**game, label_file=game["train_file"], on_reward_error="skip", samples_per_prompt=2, epochs=2, **flags)
    assert [(line["failed_samples"], line["trained_samples"]) for line in run.metrics] == [(4, 4)] * 2
    assert [row.get("left_out") for row in rollouts(run.log_dir)[::2]] == ["failed", None, "failed", None]
    assert (run.evaluations[-1]["missing"], run.evaluations[-1]["accuracy"]) == (2, 0.5)
    assert "the environment failed in 2 episode(s)" in capsys.readouterr().out
    assert any("levels.csv, line 2" in text and "4 of 8 episodes are left out" in text for text in warned)


def test_a_round_of_one_prompt_may_fail_as_a_whole(play, tmp_path):
    run = play(**failing_game(tmp_path, in_reset="'1'"), on_reward_error="skip", rollout_size=1, samples_per_prompt=2)
    assert sorted(line["trained_samples"] for line in run.metrics) == [0, 2, 2, 2]


def test_an_environment_that_always_fails_stops_the_run_all_the_same(play):
    with pytest.raises(RotaError, match="All 4 episodes have failed"):
        play(env=scripted(OSError("gone")), on_reward_error="skip")


def test_a_prompt_template_goes_around_the_environments_prompt_but_cannot_name_columns(play):
    (row, *_) = rollouts(play(prompt_template="user {instruction}").log_dir)
    assert row["prompt_ids"] == hf_tokenizer().encode(f"user {row['instruction']}")
    with pytest.raises(RotaError, match="cannot name columns"):
        play(train_file=[{"prompt": "a", "topic": "b"}], prompt_template="{topic} {instruction}")


def test_saved_episodes_are_not_played_again(play, tmp_path):
    calls = []

    def fails_once(prompts, responses, records, episodes):
        calls.append(episodes)
        if len(calls) == 1:
            raise ConnectionError
        return [len(episode.messages) for episode in episodes]

    flags = {"env": Endless, "max_turns": 2, "reward_fn": fails_once}
    with pytest.raises(RotaError, match="outage"):
        play(**flags, log_dir=tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Endless, "reset", lambda self, record, seed: 1 / 0)
        resumed = play(**flags, log_dir=tmp_path / "run")
    assert calls[0] == calls[1]
    assert_identical_runs(resumed.log_dir, play(**flags).log_dir)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"max_turns": 2}, "--max_turns does nothing without --env or --tools"),
        ({"train_file": "seeds:3"}, "needs an --env"),
        ({"env": "game.py"}, "FILE.py:NAME"),
        ({"env_weight": 2}, "--env_weight does nothing without --env"),
    ],
)
def test_flags_that_make_no_sense_are_refused(train, flags, problem):
    with pytest.raises(RotaError, match=problem):
        train(**flags)


def test_check_starts_one_episode_and_shows_its_prompt(actor_dir, tmp_path, messages, capsys):
    words = ["check", f"--actor_ckpt_dir={actor_dir}", f"--log_dir={tmp_path}/run"]
    assert main([*words, "--env=tests.support.environments:Counter"]) == 0
    assert any(text.startswith("prompt  '") and "What is" in text for text in messages)
    game = failing_game(tmp_path, in_reset="'0'")
    assert main([*words, *(f"--{flag}={value}" for flag, value in game.items())]) == 2
    assert "levels.csv, line 2" in capsys.readouterr().err
