"""What keeps a long run cheap: --save_every, --keep_rollouts, the history file and the buffer's width."""

import itertools
import json
import shutil

import pytest

import rota
from rota import RotaError
from rota.checkpointing.snapshot import Snapshot
from rota.cli.main import main
from rota.engine.model import Model, TrainableModel
from rota.stopping import Cause, Stopped
from tests.support import hooks
from tests.support.checkpoints import questions, read_lines, write_lines
from tests.support.runs import all_responses, buffer, files_of, flat_adapter, rollouts

TEN_ROUNDS = {"train_file": questions(20), "rollout_size": 2, "max_new_tokens": 4, "inner_epochs": 1, "kl_target": 1e-4}


class Killed(BaseException):
    """Ends a run without giving it the chance to save."""


@pytest.fixture
def run(train, tmp_path):
    return lambda **flags: train(**TEN_ROUNDS | {"log_dir": tmp_path / "run"} | flags)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, actor_dir):
    """The result of the ten rounds when each one is saved. Shared between tests: do not change it."""
    flags = {"reward_fn": hooks.count_digits, "lr": 1e-3, "device": "cpu", **TEN_ROUNDS}
    return rota.train(actor_ckpt_dir=actor_dir, log_dir=tmp_path_factory.mktemp("unbroken"), **flags)


def saved_round(log_dir):
    return int((log_dir / "actor/latest").resolve().parent.name.removeprefix("round-"))


def assert_same_results(result, expected):
    for folder in "actor_dir", "critic_dir":
        assert flat_adapter(getattr(result, folder)).equal(flat_adapter(getattr(expected, folder)))
    assert all_responses(result.log_dir) == all_responses(expected.log_dir)
    assert (buffer(result.log_dir)["returns"] == buffer(expected.log_dir)["returns"]).all()
    logged = read_lines(result.log_dir / "metrics.jsonl")
    assert [line["policy_loss"] for line in logged] == [line["policy_loss"] for line in expected.metrics]


@pytest.mark.parametrize(
    ("flags", "rounds"),
    [
        ({"save_every": 4}, [1, 4, 8, 10]),
        ({"save_every": "1h"}, [1, 10]),
        ({"save_every": "0.0001s"}, list(range(1, 11))),
        ({"save_every": 4, "label_file": questions(1, 50), "eval_every": 6}, [1, 4, 6, 8, 10]),
    ],
)
def test_only_some_rounds_are_saved_and_the_result_is_the_same(run, unbroken, monkeypatch, flags, rounds):
    folders = []
    write = Snapshot.write
    monkeypatch.setattr(
        Snapshot, "write", lambda self, to, *rest: folders.append(to.parent.name) or write(self, to, *rest)
    )
    assert_same_results(run(**flags), unbroken)
    assert folders == [f"round-{number:05}.unfinished" for number in rounds for _ in ("critic", "actor")]


@pytest.mark.parametrize(
    ("owner", "method", "call", "error", "saved"),
    [
        (Model, "generate", 7, Killed(), 4),
        (Model, "generate", 7, Stopped(Cause.SIGINT), 6),
        # The critic has trained in round 7, and the actor has not.
        (TrainableModel, "update", 14, Stopped(Cause.SIGINT), 4),
    ],
)
def test_a_kill_loses_the_rounds_since_the_save_and_a_stop_does_not(
    run, unbroken, tmp_path, monkeypatch, owner, method, call, error, saved
):
    calls = itertools.count(1)
    work = getattr(owner, method)

    def work_or_end(*arguments, **keywords):
        if next(calls) == call:
            raise error
        return work(*arguments, **keywords)

    monkeypatch.setattr(owner, method, work_or_end)
    with pytest.raises((Killed, KeyboardInterrupt)):
        run(save_every=4)
    assert (saved_round(tmp_path / "run"), len(read_lines(tmp_path / "run/metrics.jsonl"))) == (saved, 6)
    assert_same_results(run(save_every=4), unbroken)


@pytest.mark.parametrize(("every", "epochs"), [(2, [1, 2, 3, 4, 5]), (6, [2, 4, 5]), ("1h", [5])])
def test_epochs_that_are_shorter_than_the_interval_are_not_all_saved(run, every, epochs):
    result = run(train_file=questions(6), epochs=5, save_every=every, max_new_tokens=1)
    assert sorted(folder.name for folder in result.actor_dir.parent.glob("epoch-*")) == [f"epoch-{k}" for k in epochs]


def test_a_callbacks_stop_and_a_failing_reward_save_what_was_trained(run, tmp_path):
    def reward(completions, round_number):
        return [len(text) / (round_number - 7) for text in completions]

    run(save_every=100, reward_fn=reward, callbacks=[hooks.StopsAfterRound(3)])
    assert saved_round(tmp_path / "run") == 3
    with pytest.raises(RotaError, match="ZeroDivisionError"):
        run(save_every=100, reward_fn=reward)
    assert saved_round(tmp_path / "run") == 6


@pytest.mark.parametrize("value", [0, -1, 1.5, "often", True])
def test_save_every_is_rounds_or_a_time(run, value):
    with pytest.raises(RotaError, match="--save_every should be a number of rounds, or a time"):
        run(save_every=value)


def test_only_the_first_and_the_newest_rollouts_are_kept(run):
    run(max_rounds=6)
    log_dir = run(keep_rollouts=2).log_dir
    assert sorted(int(file.stem[-5:]) for file in (log_dir / "rollouts").iterdir()) == [1, 9, 10]


def test_a_saved_round_does_not_grow_with_the_run_and_the_metrics_can_still_be_restored(run):
    flags = {"rollout_size": "all", "train_file": questions(1), "max_new_tokens": 1}
    sizes = []
    for epochs in 2, 12:
        result = run(**flags, epochs=epochs)
        sizes.append((result.log_dir / f"state/round-{epochs:05}/progress/content.pt").stat().st_size)
    assert sizes[1] < sizes[0] + 100
    (result.log_dir / "metrics.jsonl").unlink()
    assert run(**flags, epochs=12).metrics == result.metrics == read_lines(result.log_dir / "metrics.jsonl")

    history = result.log_dir / "state/history.jsonl"
    history.write_text(history.read_text().replace('"round": 3', '"round": 4'))
    with pytest.raises(RotaError, match=r"history\.jsonl is damaged.*metrics\.jsonl is one"):
        run(**flags, epochs=13)
    shutil.copy(result.log_dir / "metrics.jsonl", history)
    assert run(**flags, epochs=13).finished


@pytest.mark.parametrize("max_seq_len", [32768, 10**9])
def test_a_buffer_is_not_padded_to_a_very_large_limit(train, max_seq_len):
    log_dir = train(max_seq_len=max_seq_len).log_dir
    longest = max(len(row["prompt_ids"]) + len(row["response_ids"]) for row in rollouts(log_dir))
    assert buffer(log_dir)["obs"].shape == (8, longest)


@pytest.fixture
def words(tmp_path, actor_dir):
    data = write_lines(tmp_path / "data.jsonl", questions(4))
    return ["train", str(actor_dir), f"--train_file={data}", "--task=gsm8k", "--max_new_tokens=3", "--rollout_size=2"]


@pytest.mark.parametrize("more", [[], ["--log_dir=copy"], ["--log_dir=anew"]])
def test_a_copys_config_does_not_lead_into_the_original(words, tmp_path, monkeypatch, more):
    monkeypatch.chdir(tmp_path)
    assert main([*words, "--log_dir=original"]) == 0
    shutil.copytree("original", "copy", symlinks=True)
    before = files_of(tmp_path / "original")
    assert main(["train", "--config=copy/config.json", "--epochs=2", *more]) == 0
    assert files_of(tmp_path / "original") == before
    assert (tmp_path / ("anew" if "--log_dir=anew" in more else "copy") / "actor/epoch-2").is_dir()


def test_a_copy_may_not_use_the_originals_save_folder_but_a_moved_run_may(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*words, "--log_dir=original", "--actor_save_dir=adapters"]) == 0
    shutil.copytree("original", "copy", symlinks=True)
    assert main(["train", "--config=copy/config.json", "--epochs=2"]) == 2
    assert "of which copy is a copy. Give the copy another --actor_save_dir" in capsys.readouterr().err
    shutil.rmtree("original")
    assert main(["train", "--config=copy/config.json", "--epochs=2"]) == 0


def test_a_run_that_max_rounds_ends_can_be_extended_through_its_config(words, tmp_path):
    assert main([*words, f"--log_dir={tmp_path}/run", "--max_rounds=3"]) == 0
    assert json.loads((tmp_path / "run/config.json").read_text())["epochs"] is None
    assert len(rota.train(config=tmp_path / "run/config.json", max_rounds=5).metrics) == 5
