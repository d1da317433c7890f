import json
from statistics import fmean, stdev

import pytest
import torch

from rota.cli.main import main
from rota.generation.engine import Engine
from tests.support import checkpoints
from tests.support.checkpoints import CHAT_TEMPLATE, questions, read_lines, write_lines
from tests.support.judge_server import judge_server
from tests.support.launch import succeed
from tests.support.runs import assert_same_answers, rollouts

REWARDS = """
from collections import Counter

seen = Counter()


def scripted(prompts, completions, passes, **columns):
    rewards = []
    for prompt, count in zip(prompts, passes):
        seen[prompt] += 1
        rewards.append(1.0 if seen[prompt] <= int(count) else 0.25)
    return rewards


def length(completions, **columns):
    return [len(text) for text in completions]


def seven_tenths(completions, **columns):
    return [0.7] * len(completions)


def broken_for_the_first(prompts, completions, **columns):
    return [1 / ("0 + 0" not in prompt) for prompt in prompts]


class Coin:
    def reset(self, record, seed):
        return "What is 1 + 1?"

    def step(self, text):
        return "", float(len(text) % 2), True
"""


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def evaluate(tmp_path, actor_dir, monkeypatch):
    """`rota evaluate` on six questions, into a new folder for each call. It returns that folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)
    write_lines(tmp_path / "six.jsonl", questions(6))
    calls = iter(range(100))

    def run(*words, **flags):
        folder = tmp_path / f"out-{next(calls)}"
        flags = {"ckpt_dir": actor_dir, "label_file": "six.jsonl", "max_new_tokens": 6, "log_dir": folder} | flags
        assert main(["evaluate", *words, *(f"--{name}={value}" for name, value in flags.items())]) == 0
        return folder

    return run


def only(folder, kind, model=None):
    """Return the content of the one results, summary or comparison file, or of the one that names `model`."""
    found = [read(path) for path in folder.glob(f"{kind}-*.json")]
    (content,) = [c for c in found if model is None or (c[0] if kind == "results" else c)["model"] == str(model)]
    return content


def outputs(folder, model=None):
    return [row["output"] for row in only(folder, "results", model)]


def test_a_checkpoint_is_evaluated_as_in_its_run(train, tmp_path, actor_dir, capsys):
    (tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    held_out = write_lines(tmp_path / "test.jsonl", [*questions(5, 20), {"instruction": "1 + " * 600, "label": "1"}])
    prompting = {"chat_template": tmp_path / "chat.jinja", "system_prompt": "The", "prompt_template": "{instruction} 1"}
    result = train(label_file=held_out, task="gsm8k", lr=3e-2, **prompting)
    flags = ["--task=GSM8K", f"--label_file={held_out}", f"--log_dir={tmp_path}/out"]
    for _ in range(2):
        assert main(["evaluate", f"--ckpt_dir={result.actor_dir}", *flags]) == 0
    in_run = result.evaluations[-1]
    (file,) = (tmp_path / "out").glob("results-*")
    assert file.name == f"results-{round(in_run['accuracy'], 4)}.json"
    assert_same_answers(file, result)
    summary = read(file.with_name(file.name.replace("results", "summary")))
    assert (summary["model"], summary["results_file"]) == (str(result.actor_dir), file.name)
    assert in_run.keys() - summary.keys() == {"epoch", "round", "questions"}
    assert all(summary[key] == in_run[key] for key in in_run.keys() & summary.keys() - {"results_file"})
    assert "with greedy answers: 6 prompts, accuracy" in capsys.readouterr().out

    assert main(["evaluate", f"--ckpt_dir={actor_dir}", *flags, "--max_new_tokens=2"]) == 0
    assert len(list((tmp_path / "out").glob("results-*"))) == 2


@pytest.mark.parametrize("command", ["train", "sft"])
def test_a_checkpoint_is_evaluated_in_its_runs_dtype_unless_a_flag_gives_one(
    train, tmp_path, actor_dir, monkeypatch, command
):
    file = write_lines(tmp_path / "a.jsonl", [record | {"output": "1"} for record in questions(2)])
    if command == "train":
        folder = train(dtype="bf16").actor_dir
    else:
        main(["sft", f"--ckpt_dir={actor_dir}", f"--train_file={file}", f"--save_dir={tmp_path}/sft", "--dtype=bf16"])
        folder = tmp_path / "sft" / "epoch-1"
    dtypes = []
    generate = Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda self, *a: dtypes.append(self.model.like.dtype) or generate(self, *a))
    flags = [f"--ckpt_dir={folder}", "--task=gsm8k", f"--label_file={file}", f"--log_dir={tmp_path}/out"]
    for more in [], ["--dtype=fp32"]:
        assert main(["evaluate", *flags, "--max_new_tokens=2", *more]) == 0
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--lr=1", "no flag --lr"),
        ("--task=mmlu", "line 1: the mmlu grader finds no"),
        ("--quant_group_size=64", "--quant_group_size does nothing without --quant_bits"),
        ("--ckpt_dir=/no", "--ckpt_dir: "),
        ("--ckpt_dir=a,b", "give the second as --compare"),
        ("--compare=/no", "--compare: "),
        ("--compare=base", "is a whole model, and has no base"),
        ("--samples_per_prompt=2 --temperature=0", "--samples_per_prompt needs sampling"),
        ("--pass_reward=2", "--task and --pass_reward both decide"),
        ("--grader_weight=2", "--grader_weight changes the reward, but"),
        ("--truncation_penalty=1", "--truncation_penalty changes the reward, but"),
        ("--overlong_buffer=2", "--overlong_buffer changes the reward, but"),
        ("--reward_fn=missing.py:f", "there is no Python file missing.py"),
        ("--task=None", "There is no source of reward"),
    ],
)
def test_a_mistake_is_named_in_the_commands_own_terms(tmp_path, actor_dir, capsys, flag, message):
    flags = [f"--label_file={write_lines(tmp_path / 'a.jsonl', questions(2))}", f"--log_dir={tmp_path}/out"]
    assert main(["evaluate", f"--ckpt_dir={actor_dir}", "--task=gsm8k", *flags, *flag.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_pass_at_k_equals_the_estimator_worked_by_hand(evaluate, tmp_path, capsys):
    records = [record | {"passes": passes} for record, passes in zip(questions(4), [0, 1, 2, 5], strict=True)]
    file = write_lines(tmp_path / "a.jsonl", records)
    summary = only(evaluate(label_file=file, reward_fn="rewards.py:scripted", samples_per_prompt=5), "summary")
    # Of 5 responses, there are 10 ways to draw 2. With 1 right, 4 of them hold it, and with 2 right, 7 hold one.
    assert summary["pass_at_1"] == pytest.approx((0 + 1 / 5 + 2 / 5 + 1) / 4)
    assert summary["pass_at_2"] == pytest.approx((0 + 4 / 10 + 7 / 10 + 1) / 4)
    assert summary["pass_at_4"] == pytest.approx((0 + 4 / 5 + 1 + 1) / 4)
    assert summary["pass_at_5"] == 3 / 4
    assert (summary["pass_at_5_low"], summary["pass_at_5_high"]) == pytest.approx((0.3006, 0.9544), abs=1e-4)
    assert summary["reward_mean"] == pytest.approx((8 * 1 + 12 * 0.25) / 20)
    assert [summary[key] for key in ("records", "too_hard", "mixed", "too_easy")] == [4, 1, 2, 1]
    assert "pass@2: 52.5%" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_the_lists_of_prompts_are_training_files(evaluate, train, tmp_path, suffix):
    records = [record | {"passes": passes} for record, passes in zip(questions(4), "0122", strict=True)]
    file = write_lines(tmp_path / f"a.{suffix}", records)
    if suffix == "csv":
        file.write_text("\n".join(",".join(row) for row in [records[0].keys(), *map(dict.values, records)]))
    folder = evaluate(label_file=file, reward_fn="rewards.py:scripted", samples_per_prompt=2)
    lists = {path.name.partition("-")[0]: path for path in folder.glob("*.jsonl")}
    expected = {"too_hard": records[:1], "mixed": records[1:2], "too_easy": records[2:]}
    assert {kind: read_lines(path) for kind, path in lists.items()} == expected
    trained_on = rollouts(train(train_file=lists["too_easy"]).log_dir)
    assert [{"instruction": row["instruction"], "label": row["label"]} for row in trained_on] == questions(2, 2)


def test_a_prompt_that_is_too_long_fails_with_every_sample(evaluate, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"instruction": "1 + " * 600}, *questions(1)])
    folder = evaluate(label_file=file, reward_fn="rewards.py:seven_tenths", pass_reward=0.7, samples_per_prompt=2)
    assert [(row["index"], row["passed"]) for row in only(folder, "results")] == [(0, False)] * 2 + [(1, True)] * 2
    assert only(folder, "summary")["pass_at_2"] == 0.5


def test_a_prompt_without_a_reward_is_reported_and_is_not_too_hard(evaluate, warned):
    folder = evaluate(reward_fn="rewards.py:broken_for_the_first", on_reward_error="skip", samples_per_prompt=2)
    summary = only(folder, "summary")
    assert [summary[key] for key in ("without_reward", "too_easy", "too_hard", "mixed")] == [2, 5, 0, 0]
    assert "2 response(s) have no reward" in warned[-1]


def test_the_answers_are_kept_when_a_reward_fails(evaluate, actor_dir, tmp_path):
    flags = "--label_file=six.jsonl", "--max_new_tokens=6", "--reward_fn=rewards.py:broken_for_the_first"
    assert main(["evaluate", f"--ckpt_dir={actor_dir}", "--log_dir=kept", *flags]) == 2
    kept = read(tmp_path / "kept/results-ungraded.json")
    assert [row["output"] for row in kept] == outputs(evaluate(task="gsm8k"))


def test_the_sampling_flags_decide_the_answers(evaluate):
    greedy = outputs(evaluate(task="gsm8k"))
    sampled = outputs(evaluate(task="gsm8k", samples_per_prompt=2))
    assert sampled[::2] != sampled[1::2]
    assert outputs(evaluate(task="gsm8k", temperature=1)) == sampled[::2] != greedy
    assert outputs(evaluate(task="gsm8k", temperature=1, seed=1)) != sampled[::2]
    assert outputs(evaluate(task="gsm8k", top_k=1, samples_per_prompt=2))[1::2] == greedy


def test_a_config_for_training_evaluates_as_its_run_would(evaluate, tmp_path, capsys):
    sampling = "samples_per_prompt = 2\ntemperature = 0.5\n"
    (tmp_path / "train.toml").write_text(f"{sampling}lr = 1e-3\nreward_fn = 'rewards.py:length'")
    (tmp_path / "shared.toml").write_text(f"{sampling}reward_model_ckpt_dir = 'absent'")
    (tmp_path / "evaluate.toml").write_text(f"{sampling}ckpt_dir = 'replaced by the flag'")
    graded = evaluate(config="train.toml", task="gsm8k")
    assert "are not used: reward_fn, samples_per_prompt, temperature" in capsys.readouterr().out
    assert outputs(graded) == outputs(evaluate(task="gsm8k")) == outputs(evaluate(config="shared.toml", task="gsm8k"))
    assert "reward_mean" not in only(graded, "summary")
    assert only(evaluate(config="train.toml"), "summary")["reward_mean"] == fmean(map(len, outputs(graded)))
    assert len(outputs(evaluate(config="train.toml", samples_per_prompt=3))) == 18
    assert len(outputs(evaluate(config="evaluate.toml", task="gsm8k"))) == 12


def test_every_source_of_reward_scores_as_in_a_run(evaluate, train, reward_dir):
    with judge_server() as judge:
        flags = {"reward_fn": "rewards.py:length", "reward_fn_weight": 0.5, "reward_model_ckpt_dir": reward_dir}
        flags |= judge.flags | {"truncation_penalty": 2, "max_new_tokens": 6}
        run = train(label_file="six.jsonl", **flags)
        folder = evaluate(task="gsm8k", **flags)
    in_run = read(run.log_dir / run.evaluations[0]["results_file"])
    results = only(folder, "results")
    assert [row["reward"] for row in results] == pytest.approx([row["reward"] for row in in_run], abs=1e-5)
    assert all(row["reward_parts"]["length"] == len(row["output"]) for row in results)
    assert results[0]["reward_parts"].keys() == {"model", "length", "judge"}
    assert "accuracy" in only(folder, "summary")


def test_episodes_pass_when_they_are_won(evaluate):
    folder = evaluate(env="rewards.py:Coin", label_file="seeds:8", samples_per_prompt=3)
    won = [len(text) % 2 == 1 for text in outputs(folder)]
    summary = only(folder, "summary")
    assert 0 < summary["pass_at_1"] == summary["accuracy"] == pytest.approx(fmean(won))
    assert summary["pass_at_3"] == fmean(any(won[at : at + 3]) for at in range(0, 24, 3))
    assert not list(folder.glob("*.jsonl"))  # there are no records to train on


def test_two_checkpoints_get_a_paired_difference(evaluate, train, tmp_path, actor_dir, capsys):
    (tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    prompting = {"chat_template": "chat.jinja", "system_prompt": "The", "prompt_template": "{instruction} 1"}
    flags = {"reward_fn": "rewards.py:length", "max_new_tokens": 6}
    run = train(label_file="six.jsonl", lr=0.1, first_round_lr_scale=1, **flags, **prompting)
    before, after = ([row["reward"] for row in read(run.log_dir / line["results_file"])] for line in run.evaluations)
    changes = [new - old for old, new in zip(before, after, strict=True)]
    assert stdev(changes) > 0
    margin = 2.571 * stdev(changes) / 6**0.5  # Student's t for five degrees of freedom, from a table
    for base in "base", actor_dir:  # it has no chat template, and so gets the run's
        folder = evaluate(ckpt_dir=run.actor_dir, compare=base, reward_fn="rewards.py:length", pass_reward=10)
        assert [len(text) for text in outputs(folder, actor_dir)] == before
        comparison = only(folder, "comparison")
        assert (comparison["model"], comparison["baseline"]) == (str(run.actor_dir), str(actor_dir))
        reward = comparison["reward_mean"]
        expected = fmean(changes), fmean(changes) - margin, fmean(changes) + margin
        assert (reward["difference"], reward["low"], reward["high"]) == pytest.approx(expected, abs=0.002 * margin)
        assert (reward["gained"], reward["lost"]) == (sum(c > 0 for c in changes), sum(c < 0 for c in changes))
        passes = comparison["pass_at_1"]
        assert passes["gained"] == sum(old < 10 <= new for old, new in zip(before, after, strict=True))
        assert passes["lost"] == sum(new < 10 <= old for old, new in zip(before, after, strict=True))
    assert f"a difference of {fmean(changes):+.4f}" in capsys.readouterr().out


def test_a_second_model_that_is_not_prompted_as_in_its_run_is_named(evaluate, train, warned):
    first, second = (train(prompt_template=f"{{instruction}} {number}") for number in (1, 2))
    flags = {"ckpt_dir": first.actor_dir, "compare": second.actor_dir, "task": "gsm8k"}
    warned.clear()
    evaluate(**flags)
    assert warned == []
    evaluate(**flags, config=first.log_dir / "config.json")
    assert f"{second.actor_dir} was trained with another --prompt_template" in warned[0]


def test_a_base_keeps_its_own_chat_template_unless_the_run_had_none(evaluate, train, tmp_path):
    base = checkpoints.save(tmp_path / "model", checkpoints.llama(), checkpoints.hf_tokenizer(CHAT_TEMPLATE))
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }} The answer is")
    for template, for_the_base in ("other.jinja", "auto"), ("none", "none"):
        adapter = train(actor_ckpt_dir=base, chat_template=template).actor_dir
        alone = outputs(evaluate(ckpt_dir=base, chat_template=for_the_base, task="gsm8k"))
        assert outputs(evaluate(ckpt_dir=adapter, compare="base", task="gsm8k"), base) == alone


def test_two_ranks_give_the_files_of_one(evaluate, tmp_path, actor_dir):
    other = checkpoints.save(tmp_path / "other", checkpoints.llama(seed=5, hidden_size=64), checkpoints.hf_tokenizer())
    flags = ["--reward_fn=rewards.py:length", "--samples_per_prompt=2", f"--compare={other}"]
    one = evaluate(*flags)
    common = [f"--ckpt_dir={actor_dir}", "--label_file=six.jsonl", "--max_new_tokens=6", "--log_dir=two"]
    succeed("-m", "rota", "evaluate", *flags, *common, ranks=2)
    assert only(tmp_path / "two", "comparison") == only(one, "comparison")
    assert outputs(tmp_path / "two", other) == outputs(one, other) != outputs(one, actor_dir)
