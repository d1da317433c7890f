"""Run folders that a release wrote resume to that release's results, and the same commands give them afresh."""

import json
import tarfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from rota.cli.main import main
from rota.engine.loading import Pins
from rota.trainer.updater import Updater
from tests.released.runs import COMMANDS, run
from tests.support.checkpoints import edit_json, questions, read_lines
from tests.support.runs import all_responses

# Time and memory differ from run to run, and the others name the folders of one run.
NOT_REPEATABLE = {"seconds", "peak_memory_mb", "phase_memory_mb", "run_id", "base_model_name_or_path"}
NOT_REPEATABLE |= {"log_dir", "save_dir", "actor_save_dir", "critic_save_dir", "tokenizer_path"}
RESUMES_AT = {
    "ppo": "round 4, and keeping these phases: critic, reference, sample, score, score-function, score-grader, values",
    "grpo": "round 2, and keeping these phases: sample",
    "sft": "round 3",
    "reward": "round 3",
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_contains(actual, expected, where):
    """Compare JSON values up to rounding. A later release may add keys."""
    if isinstance(expected, dict):
        for key in expected.keys() - NOT_REPEATABLE - {"today"}:
            assert_contains(actual[key], expected[key], f"{where}, {key}")
    elif isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_contains(ours, theirs, where)
    else:
        assert actual == (pytest.approx(expected, abs=2e-4, rel=1e-3) if isinstance(expected, float) else expected), (
            where
        )


def assert_same_adapter(actual, expected):
    """LoRA's B starts at zero, so its norm is at most the distance that training moved the adapter."""
    assert actual.keys() == expected.keys()
    movement = torch.cat([tensor.flatten() for key, tensor in expected.items() if "lora_B" in key]).norm()
    assert movement > 0.01
    assert torch.cat([(actual[key] - expected[key]).flatten() for key in expected]).norm() < 0.001 * movement


def assert_has_the_released_results(folder, name):
    finished = Path("finished", name)
    files = [path for path in finished.rglob("*") if path.is_file()]
    assert any(file.suffix == ".safetensors" for file in files)
    for expected in files:
        actual = folder / expected.relative_to(finished)
        if expected.suffix == ".safetensors":
            assert_same_adapter(load_file(actual), load_file(expected))
        elif expected.suffix == ".bin":
            ours, theirs = (torch.load(file, weights_only=False) for file in (actual, expected))
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)
        elif expected.suffix == ".jsonl":
            assert_contains(read_lines(actual), read_lines(expected), actual)
        else:
            assert_contains(json.loads(actual.read_text()), json.loads(expected.read_text()), actual)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_run_resumes_to_the_released_results(name, capsys):
    assert run(name, f"stopped/{name}") == 0
    assert f"start   resuming at {RESUMES_AT[name]}\n" in capsys.readouterr().out
    assert_has_the_released_results(Path("stopped", name), name)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_fresh_run_gives_the_released_results(name, monkeypatch):
    """The release wrongly left a KL penalty in the loss out of round 1. This test does so too, to compare the rest."""
    train_on = Updater.train_on

    def train_as_released(updater, number, *arguments):
        with mock.patch.object(updater, "_differs_from_reference", return_value=number > 1):
            return train_on(updater, number, *arguments)

    if name == "grpo":
        monkeypatch.setattr(Updater, "train_on", train_as_released)
    assert run(name, "fresh") == 0
    assert_has_the_released_results(Path("fresh"), name)


@pytest.mark.parametrize("adapter", ["ppo/actor/epoch-1", "sft/epoch-1", "reward/epoch-1"])
def test_a_stored_adapter_opens(adapter):
    """The export compares what it has written with the adapter. The base has moved, which the docs allow for."""
    edit_json(Path("stopped", adapter, "adapter_config.json"), base_model_name_or_path="inputs/actor")
    assert main(["export", "--ckpt_dir", f"stopped/{adapter}", "--out_dir", "merged", "--format", "hf"]) == 0
    assert Path("merged/model.safetensors").is_file()


def test_a_run_from_before_a_records_stop_was_a_setting_still_reads_it_as_data(train):
    plain = questions(8)
    records = [record | {"stop": "1"} for record in plain]
    with mock.patch("rota.trainer.folder_checks.Pins", partial(Pins, prompt_rules=1)):
        log_dir = train(train_file=records).log_dir
    saved = json.loads((log_dir / "state/run.json").read_text())
    del saved["prompt_rules"]
    (log_dir / "state/run.json").write_text(json.dumps(saved))
    resumed = train(train_file=records, log_dir=log_dir, epochs=2)
    assert all_responses(resumed.log_dir) == all_responses(train(train_file=plain, epochs=2).log_dir)
    assert all_responses(resumed.log_dir) != all_responses(train(train_file=records, epochs=2).log_dir)
