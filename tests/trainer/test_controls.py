"""GRPO, RLOO, the KL penalty, schedules and evaluation flags, checked against the files that a run wrote."""

import json
import math
import re
import shutil
import statistics

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from rota import RotaError
from tests.support.checkpoints import edit_json, llama, questions, read_lines, save, with_lora, write_lines
from tests.support.runs import assert_identical_runs, buffer, flat_adapter, rollouts


def grpo(rewards, own):
    deviation = statistics.pstdev(rewards)
    return (own - statistics.fmean(rewards)) / deviation if deviation else 0


def rloo(rewards, own):
    return own - (sum(rewards) - own) / (len(rewards) - 1)


@pytest.mark.parametrize(("by_hand", "kl_in_reward"), [(grpo, 0), (rloo, 0.3)])
def test_a_response_is_compared_with_its_prompts_others(train, by_hand, kl_in_reward):
    result = train(algorithm=by_hand.__name__, samples_per_prompt=3, rollout_size=4, kl_coef=0.3)
    rows = rollouts(result.log_dir, 2)
    totals = [row["reward"] - kl_in_reward * sum(row["kl"]) for row in rows]
    assert max(abs(sum(row["kl"])) for row in rows) > 0.1
    for at, row in enumerate(rows):
        expected = by_hand(totals[at // 3 * 3 :][:3], totals[at])
        assert row["advantages"] == pytest.approx([expected] * len(row["response_ids"]), abs=1e-4)
        assert row["values"] is None
    assert (result.critic_dir, result.metrics[0]["value_loss"], result.metrics[0]["lr"]) == (None, None, 1e-3)
    assert not (result.log_dir / "critic").exists()


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_without_a_critic_it_learns_and_resumes(train, tmp_path, algorithm):
    flags = {"algorithm": algorithm, "samples_per_prompt": 4, "lr": 1e-2, "max_batch_size": 32, "inner_epochs": 1}
    train(**flags, log_dir=tmp_path / "run", epochs=2)
    result = train(**flags, log_dir=tmp_path / "run", epochs=6)
    assert result.metrics[-1]["reward_mean"] > 1.5 * result.metrics[0]["reward_mean"]
    assert_identical_runs(result.log_dir, train(**flags, epochs=6).log_dir)
    with pytest.raises(RotaError, match=f"--algorithm was '{algorithm}' and is now 'ppo'"):
        train(**flags | {"algorithm": "ppo"}, log_dir=tmp_path / "run", epochs=6)


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_equal_rewards_move_nothing_and_are_warned_of(train, capsys, algorithm):
    flags = {"algorithm": algorithm, "samples_per_prompt": 3, "reward_fn": lambda p, texts, r: [0.1] * len(texts)}
    assert torch.equal(flat_adapter(train(**flags).actor_dir), flat_adapter(train(**flags, lr=0).actor_dir))
    assert "warning: All rewards are equal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "penalty"),
    [
        ({"kl_estimator": "k2"}, lambda d: d * d / 2),
        ({"kl_estimator": "k3"}, lambda d: math.exp(-d) - 1 + d),
        ({"kl_placement": "loss"}, lambda d: 0),
    ],
)
def test_the_kl_penalty_in_the_reward_follows_the_estimator(train, flags, penalty):
    result = train(epochs=2, kl_coef=0.5, first_round_lr_scale=1, **flags)
    row, arrays = rollouts(result.log_dir, 2)[0], buffer(result.log_dir, 1)
    expected = [-0.5 * penalty(d) for d in row["kl"][:-1]]
    assert max(map(abs, row["kl"][:-1])) > 0.05
    assert arrays["rewards"][0][arrays["action_masks"][0]][:-1].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_kl_loss_lowers_the_kl_and_an_entropy_bonus_raises_the_entropy(train):
    flags = {"epochs": 3, "lr": 3e-3, "first_round_lr_scale": 1, "kl_placement": "loss", "kl_coef": 0}
    free, held, spread = (train(**flags | more) for more in ({}, {"kl_coef": 5}, {"entropy_coef": 5}))
    far, near = (statistics.fmean(d * d for row in rollouts(r.log_dir, 3) for d in row["kl"]) for r in (free, held))
    assert near < far / 2
    assert spread.metrics[-1]["entropy"] > free.metrics[-1]["entropy"] + 0.1


@pytest.mark.parametrize(("target", "factor"), [(1e-6, 1.1), (1e6, 0.9)])
def test_the_kl_weight_adapts_toward_its_target_through_a_resume(train, tmp_path, target, factor):
    flags = {"kl_target": target, "kl_coef": 0.1, "log_dir": tmp_path / "run", "first_round_lr_scale": 1, "lr": 3e-2}
    train(**flags, epochs=3)
    weights = [line["kl_coef"] for line in train(**flags, epochs=4).metrics]
    assert weights == pytest.approx([0.1, 0.1, 0.1 * factor, 0.1 * factor**2])


def test_a_target_that_is_set_on_resuming_starts_from_the_weight_in_use(train, tmp_path):
    flags = {"kl_coef": 0.1, "log_dir": tmp_path / "run", "first_round_lr_scale": 1, "lr": 3e-2}
    train(**flags, epochs=6)
    flags["kl_target"] = 1e-6
    train(**flags, epochs=8, allow_changes="kl_target")
    result = train(**flags | {"kl_coef": 0.5}, epochs=10, allow_changes="kl_coef")
    assert [line["kl_coef"] for line in result.metrics[5:]] == pytest.approx([0.1, 0.11, 0.121, 0.5, 0.55])


def test_a_kl_penalty_in_the_loss_acts_from_the_second_step_of_round_one(train):
    flags = {"algorithm": "grpo", "samples_per_prompt": 2, "inner_epochs": 1}
    one_step, four_steps = (
        [flat_adapter(train(**flags, max_batch_size=size, kl_coef=coef).actor_dir) for coef in (0, 5)]
        for size in (16, 4)
    )
    assert torch.equal(*one_step)
    assert not torch.allclose(*four_steps, atol=1e-4)


@pytest.mark.parametrize("narrowing", [{"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.4}, {"top_k": 1}])
def test_the_logged_kl_is_the_policys_also_if_sampling_is_narrowed(train, tmp_path, actor_dir, narrowing):
    policy = with_lora(llama(), actor_dir, lora_alpha=4)
    flags = {"actor_ckpt_dir": save(tmp_path / "policy", policy), "reference_ckpt_dir": actor_dir}
    result = train(**flags, **narrowing, algorithm="grpo", samples_per_prompt=64, max_batch_size=512, inner_epochs=1)
    rows = rollouts(result.log_dir)
    texts = [torch.tensor(row["prompt_ids"] + row["response_ids"]) for row in rows]
    inputs = pad_sequence(texts, batch_first=True)  # on the right, where no real token attends to it
    ours, theirs = (model(inputs).logits.log_softmax(2) for model in (policy, llama()))
    exact = []
    for row, text, kl in zip(rows, texts, (ours.exp() * (ours - theirs)).sum(2), strict=True):
        exact += kl[len(row["prompt_ids"]) - 1 : len(text) - 1].tolist()
    assert result.metrics[0]["kl"] == pytest.approx(statistics.fmean(exact), rel=0.08)


def test_the_actor_waits_for_the_critic_and_then_follows_its_schedule(train, tmp_path):
    flags = {"critic_warmup_rounds": 1, "lr_schedule": "linear", "lr_warmup_rounds": 1, "train_file": questions(3)}
    train(**flags, log_dir=tmp_path / "run")
    result = train(**flags, log_dir=tmp_path / "run", epochs=4)
    assert [line["lr"] for line in result.metrics] == pytest.approx([0, 0.5e-3, 1e-3, 0.5e-3])
    assert (result.metrics[0]["policy_loss"], result.metrics[0]["value_loss"] > 0) == (None, True)
    assert abs(result.metrics[1]["kl"]) < 1e-6 < abs(result.metrics[2]["kl"])


def test_best_points_at_the_evaluation_that_scored_highest(train, tmp_path):
    scores = iter([9, 1, 5, 5, 2])

    def reward(prompts, responses, records):
        return [next(scores)] if "held_out" in records[0] else [len(text) for text in responses]

    flags = {"train_file": questions(3), "rollout_size": 1, "reward_fn": reward, "eval_every": 2, "epochs": 2}
    result = train(**flags, label_file=[{"instruction": "What", "held_out": 1}], log_dir=tmp_path / "run", keep_last=1)
    assert [(line["round"], line["results_file"]) for line in result.evaluations] == [
        (number, f"results-{name}-ungraded.json")
        for number, name in [(0, "epoch-0"), (2, "round-2"), (3, "epoch-1"), (4, "round-4"), (6, "epoch-2")]
    ]
    saved = result.actor_dir.parent
    assert sorted(path.name for path in saved.glob("[!.]*")) == ["best", "epoch-2", "latest", "round-00003"]
    assert torch.equal(
        flat_adapter(saved / "best"), flat_adapter(train(**flags | {"epochs": 1, "eval_every": None}).actor_dir)
    )


def test_best_and_the_report_start_over_on_other_questions(train, tmp_path):
    def reward(prompts, responses, records):
        return [record.get("worth", len(text)) for text, record in zip(responses, records, strict=True)]

    flags = {"train_file": questions(2), "reward_fn": reward, "log_dir": tmp_path / "run"}
    train(**flags, label_file=[{"instruction": "What", "worth": 9}])
    result = train(**flags, label_file=[{"instruction": "is", "worth": 1}], allow_changes="label_file", epochs=2)
    assert (result.actor_dir.parent / "best").resolve().name == "round-00002"
    page = (result.log_dir / "report.html").read_text()
    assert "2 evaluation(s) on another --label_file are left out" in page
    assert re.findall(r"<tr><td>(\d)</td>\s*<td>([19])", page) == [("2", "1")]


def test_a_run_without_a_critic_says_which_flags_it_ignores(train, capsys):
    train(algorithm="rloo", samples_per_prompt=2, train_file=questions(1), gamma=0.9, critic_lr=1)
    assert "2 samples of each prompt, and ignores --critic_lr, --gamma\n" in capsys.readouterr().out


def test_an_epoch_may_outlast_the_file_and_a_repeated_prompt_gets_other_samples(train):
    result = train(train_file=questions(3), prompts_per_epoch=7, rollout_size=6)
    rows = rollouts(result.log_dir)
    assert [row["index"] for row in rows] == [0, 0, 1, 1, 2, 2]
    assert len({tuple(row["response_ids"]) for row in rows}) == 6
    assert result.metrics[1]["samples"] == 1


NEWER_FLAGS = """
prompts_per_epoch reward_label reward_model_weight reward_fn_weight grader_weight algorithm kl_placement kl_estimator
kl_target entropy_coef critic_warmup_rounds lr_schedule lr_warmup_rounds
""".split()  # noqa: SIM905


def without(lines, *keys):
    return [{key: value for key, value in line.items() if key not in keys} for line in lines]


def test_a_run_that_is_older_than_these_flags_resumes_as_their_defaults(train, tmp_path):
    flags = {"label_file": questions(2, 40), "task": "gsm8k", "rollout_size": 4}
    log_dir = train(**flags, log_dir=tmp_path / "run").log_dir
    record = json.loads((file := log_dir / "state" / "run.json").read_text())
    del record["command"]
    file.write_text(json.dumps(record))
    edit_json(file, settings={flag: value for flag, value in record["settings"].items() if flag not in NEWER_FLAGS})
    write_lines(file := log_dir / "evaluations.jsonl", without(read_lines(file), "round", "questions"))
    with pytest.raises(RotaError, match=r"--entropy_coef was 0\.0"):
        train(**flags, log_dir=log_dir, epochs=2, entropy_coef=1)
    resumed, unbroken = train(**flags, log_dir=log_dir, epochs=2), train(**flags, epochs=2)
    assert without(resumed.evaluations, "questions") == without(unbroken.evaluations, "questions")


def test_a_run_that_is_older_than_best_gets_it_from_its_epochs(train, tmp_path):
    flags = {"label_file": [{"instruction": "What", "label": "no such answer"}], "task": "exact"}
    first = train(**flags, log_dir=tmp_path / "run")
    (best := first.actor_dir.with_name("best")).unlink()
    shutil.rmtree(best.with_name("round-00001"))
    write_lines(first.log_dir / "evaluations.jsonl", without(first.evaluations, "round", "questions"))
    train(**flags, log_dir=first.log_dir, epochs=2)
    assert torch.equal(flat_adapter(best), flat_adapter(first.actor_dir))


def test_a_run_refreshes_its_report_and_feeds_tensorboard_across_a_resume(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = {"log_dir": tmp_path / "run", "report_to": "tensorboard"}
    assert "round 1, epoch 1 of 1" in (train(**flags).log_dir / "report.html").read_text()
    result = train(**flags, epochs=2)
    assert "round 2, epoch 2 of 2" in (result.log_dir / "report.html").read_text()
    events = EventAccumulator(str(result.log_dir / "tensorboard")).Reload()
    (tag,) = [tag for tag in events.Tags()["scalars"] if tag.endswith("reward_mean")]
    assert [(e.step, e.value) for e in events.Scalars(tag)] == [
        (m["round"], pytest.approx(m["reward_mean"])) for m in result.metrics
    ]
