"""Whole runs in real processes."""

import json
import time
from pathlib import Path

import datasets
import pytest

import rota
from tests.support.checkpoints import (
    hf_tokenizer,
    llama,
    questions,
    read_lines,
    save,
    save_sentencepiece,
    with_lora,
    write_lines,
)
from tests.support.families import FAMILIES, tiny
from tests.support.hooks import MIXED_DAPO
from tests.support.judge_server import judge_server
from tests.support.launch import PPO_TRAIN, run_python, succeed
from tests.support.meta_format import save_meta
from tests.support.runs import all_responses, assert_same_training, rollouts

TRAIN_AND_EXTEND = """
import json, sys, rota
for flags in json.loads(sys.argv[1]):
    for epochs in 1, 2:
        rota.train(**flags, epochs=epochs, tensor_parallel_size=2, log_dir=flags["actor_ckpt_dir"] + "-2")
"""
TRAIN_IN_BOTH_LAYOUTS = """
import json, sys, rota
for flags in json.loads(sys.argv[1]):
    for size in 1, 2:
        rota.train(**flags | {"tensor_parallel_size": size, "log_dir": f"{flags['log_dir']}-{size}"})
"""
FAIL_ON_SECOND_RANK = """
import os, sys
from rota.cli.main import main
from rota.rollout.collector import RolloutCollector
if os.environ["RANK"] == "1":
    RolloutCollector.add_values = lambda *_: 1 / 0
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def llama_rlhf(tmp_path_factory):
    """Return a function that runs llama-rlhf's twenty flags, the folder of a one-rank run, and that of one with lr 0.

    The models are three Meta checkpoints of different sizes and shard counts.
    """
    root = tmp_path_factory.mktemp("llama-rlhf")
    models = {
        "actor": (with_lora(llama(), lora_alpha=4), 2),
        "critic": (llama(seed=1, classifier=True, hidden_size=16), 1),
        "reward_model": (with_lora(llama(seed=2, classifier=True, hidden_size=24), lora_alpha=4), 3),
    }
    flags = {}
    for name, (model, shards) in models.items():
        folder = flags[f"{name}_ckpt_dir"] = save_meta(root / name, model, shards)
        flags[f"{name}_config_file"] = (folder / "params.json").rename(root / f"{name}.json")
    (root / "train.json").write_text(json.dumps(questions(7)))
    flags |= {
        "task": "GSM8K",
        "train_file": root / "train.json",
        "label_file": write_lines(root / "test.json", questions(5, start=30)),
        "tokenizer_path": save_sentencepiece(root / "pieces.model"),
        **{"lora_rank": 4, "max_batch_size": 4, "max_buffer_size": 6, "max_seq_len": 28},
        **{"epochs": 2, "inner_epochs": 2, "lr": 1e-3},
    }

    def run(name, *more, ranks=None):
        out = root / name
        every = flags | {"log_dir": out, "actor_save_dir": out / "a", "critic_save_dir": out / "c"}
        assert len(every) == 20
        words = [word for flag, value in every.items() for word in (f"--{flag}", value)]
        return out, succeed(PPO_TRAIN, *words, "--device=cpu", *more, ranks=ranks).stdout

    return run, run("one rank", "--rollout_size=6", ranks=1)[0], run("start", "--lr=0", "--rollout_size=6")[0]


@pytest.mark.parametrize(
    ("flags", "layout"),
    [([], "2 tensor x 1 data"), (["--tensor_parallel_size=1", "--max_micro_tokens=30"], "1 tensor x 2 data")],
)
def test_llama_rlhfs_command_line_gives_one_run_on_one_rank_and_on_two(llama_rlhf, flags, layout):
    """Seven prompts make rounds of six and one, so that one replica gets no sample in the second."""
    run, expected, start = llama_rlhf
    actual, stdout = run(layout, "--rollout_size=6", *flags, ranks=2)
    assert layout in stdout
    assert stdout.count("departs from llama-rlhf") == 1
    assert stdout.count("Evaluate Accuracy:  ") == 3
    assert all_responses(actual) == all_responses(expected)
    assert len(all_responses(actual)) == 14
    for saved in "a/epoch-1", "a/epoch-2", "c/epoch-1", "c/epoch-2":
        assert_same_training(actual / saved, expected / saved, start / saved)
    for ours, theirs in zip(*(read_lines(run / "metrics.jsonl") for run in (actual, expected)), strict=True):
        for key in "reward_mean", "kl", "policy_loss", "value_loss", "actor_grad_norm", "critic_grad_norm":
            assert ours[key] == pytest.approx(theirs[key], rel=1e-2, abs=1e-4)
    results = sorted(expected.glob("results-*"))
    assert [(actual / file.name).read_text() for file in results] == [file.read_text() for file in results]


def test_each_family_gives_one_ranks_run_on_two_that_stop_and_resume(tmp_path):
    """Each family is once the actor, the critic and the reward model. Every second actor trains all its weights."""
    names = list(FAMILIES)
    runs = []
    for name in names:
        save(tmp_path / name, tiny(name), hf_tokenizer())
        save(tmp_path / f"{name}-scorer", tiny(name, classifier=True), hf_tokenizer())
    for at, name in enumerate(names):
        flags = {"actor_ckpt_dir": str(tmp_path / name), "train_file": questions(4), "max_new_tokens": 8, "lr": 1e-4}
        flags |= {"critic_ckpt_dir": f"{tmp_path}/{names[at - 1]}-scorer", "lora_rank": 4 * (at % 2), "device": "cpu"}
        runs.append(flags | {"reward_model_ckpt_dir": f"{tmp_path}/{names[at - 2]}-scorer"})
    (tmp_path / "runs.py").write_text(TRAIN_AND_EXTEND)
    succeed(tmp_path / "runs.py", json.dumps(runs), ranks=2, fork=True)
    for flags in runs:
        on_one = rota.train(**flags, epochs=2, log_dir=f"{flags['actor_ckpt_dir']}-1")
        on_two = Path(f"{flags['actor_ckpt_dir']}-2")
        assert all_responses(on_two) == all_responses(on_one.log_dir)
        for ours, theirs in zip(read_lines(on_two / "metrics.jsonl"), on_one.metrics, strict=True):
            for key in "reward_mean", "kl", "policy_loss", "value_loss", "actor_grad_norm", "critic_grad_norm":
                assert ours[key] == pytest.approx(theirs[key], rel=1e-2, abs=1e-4)


def test_the_objectives_a_judge_and_a_teacher_give_one_ranks_run_on_two(tmp_path, actor_dir):
    teacher = save(tmp_path / "teacher", llama(seed=5), hf_tokenizer())
    common = {"actor_ckpt_dir": str(actor_dir), "train_file": questions(6), "max_new_tokens": 8, "device": "cpu"}
    with judge_server() as judge:
        by_name = {
            "dapo": MIXED_DAPO,
            "gspo": {"algorithm": "gspo", "samples_per_prompt": 3, "max_batch_size": 7, **judge.flags},
            "distill": {"algorithm": "distill", "teacher_ckpt_dir": str(teacher), "max_batch_size": 3},
        }
        runs = [common | flags | {"log_dir": str(tmp_path / name)} for name, flags in by_name.items()]
        (tmp_path / "runs.py").write_text(TRAIN_IN_BOTH_LAYOUTS)
        succeed(tmp_path / "runs.py", json.dumps(runs), ranks=2, fork=True)
        assert len(judge.requests) == 2 * 18
        for flags in runs:
            on_one = rota.train(**flags)
            start = rota.train(**flags | {"lr": 0, "log_dir": f"{flags['log_dir']}-start"})
            for on_two in Path(f"{flags['log_dir']}-1"), Path(f"{flags['log_dir']}-2"):
                assert all_responses(on_two) == all_responses(on_one.log_dir)
                assert_same_training(on_two / "actor/latest", on_one.actor_dir, start.actor_dir)


@pytest.mark.parametrize("tensor_size", [1, 2])
def test_stop_strings_min_p_and_template_variables_give_one_ranks_run_on_two(tmp_path, actor_dir, tensor_size):
    """The records come from a data set on disk, and the second epoch is resumed."""
    (tmp_path / "chat.jinja").write_text("{{ bos_token }}{{ topic }} {{ messages[-1].content }}")
    records = [record | {"stop": "ns" if index % 2 else None} for index, record in enumerate(questions(7))]
    datasets.Dataset.from_list(records).save_to_disk(tmp_path / "data")
    flags = {"actor_ckpt_dir": actor_dir, "train_file": tmp_path / "data", "task": "gsm8k", "device": "cpu"}
    flags |= {"chat_template": tmp_path / "chat.jinja", "chat_template_kwargs": '{"topic": "12"}', "min_p": 0.2}
    flags |= {"max_new_tokens": 12, "samples_per_prompt": 2, "truncation_penalty": 1}
    words = [*(f"--{flag}={value}" for flag, value in flags.items()), "--stop=+", "--stop=?"]
    words += [f"--tensor_parallel_size={tensor_size}", f"--log_dir={tmp_path}/two"]
    for epochs in 1, 2:
        succeed(PPO_TRAIN, *words, f"--epochs={epochs}", ranks=2, fork=True)

    on_one = rota.train(**flags, stop=["+", "?"], epochs=2, log_dir=tmp_path / "one")
    assert all_responses(tmp_path / "two") == all_responses(on_one.log_dir)
    rows = rollouts(tmp_path / "two", 2)
    assert any(row["finished"] and row["output"].endswith(("+", "?")) for row in rows)
    assert all(hf_tokenizer().decode(row["prompt_ids"][1:]).lstrip().startswith("12 What") for row in rows)


@pytest.fixture
def small_run(tmp_path, actor_dir):
    data = write_lines(tmp_path / "data.jsonl", questions(4))
    return [actor_dir, "--train_file", data, "--log_dir", tmp_path / "run", "--max_new_tokens=4", "--device=cpu"]


def test_an_exception_on_one_rank_ends_the_job(tmp_path, small_run):
    (tmp_path / "fail.py").write_text(FAIL_ON_SECOND_RANK)
    finished = run_python(tmp_path / "fail.py", "train", *small_run, "--task=gsm8k", ranks=2)
    assert finished.returncode != 0
    assert "ZeroDivisionError" in finished.stderr
    assert time.time() - (tmp_path / "run" / "config.json").stat().st_mtime < 30


def test_a_users_mistake_is_reported_once_for_all_ranks(tmp_path, small_run):
    (tmp_path / "reward.py").write_text("def reward(prompts, responses, records): return records[0]['gold']")
    finished = run_python(PPO_TRAIN, *small_run, f"--reward_fn={tmp_path}/reward.py:reward", ranks=2)
    assert finished.returncode != 0
    assert finished.stderr.count("rota: error: The reward function reward raised KeyError") == 1
    assert "src/rota" not in finished.stderr
