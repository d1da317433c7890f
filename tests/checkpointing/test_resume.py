"""Resuming a run, and refusing to resume one whose settings or files have changed."""

import itertools
import json
import shutil
import time
from datetime import date, timedelta
from functools import partial

import peft
import pytest
import torch

from rota import RotaError
from rota.engine.model import Model
from rota.rewards.function import FunctionReward
from rota.rollout.collector import RolloutCollector
from rota.stopping import Cause, Stopped
from rota.trainer import rl, updater
from tests.support.checkpoints import CHAT_TEMPLATE, edit_json, hf_tokenizer, llama, questions, save, with_lora
from tests.support.hooks import MIXED_DAPO, count_digits
from tests.support.runs import assert_identical_runs, files_of, flat_adapter, rollouts

PHASES = ["sample", "reference", "score", "values", "update_critic", "update_actor"]
# The function that does each phase's work, as its owner and its name.
WORK = {
    "sample": (Model, "generate"),
    "reference": (RolloutCollector, "_reference_logprobs"),
    "score": (FunctionReward, "score"),
    "values": (RolloutCollector, "_values"),
    "update_critic": (updater._Steps, "take"),
    "update_actor": (updater._Steps, "take"),
    "evaluate": (rl, "evaluate_policy"),
}


@pytest.fixture
def run(train, tmp_path):
    """Return a `train` that always uses the same folder, so that a second call resumes the first."""
    return lambda **flags: train(**{"log_dir": tmp_path / "run", "rollout_size": 4} | flags)


def call_before(phase, action, monkeypatch):
    """Call `action` each time that the phase is about to do its work."""
    owner, name = WORK[phase]
    work = getattr(owner, name)

    def act_and_work(*arguments):
        is_other_model = phase.startswith("update") and phase != f"update_{arguments[1].name}"
        if not is_other_model:
            action()
        return work(*arguments)

    monkeypatch.setattr(owner, name, act_and_work)


def forbid(phase, monkeypatch):
    call_before(phase, lambda: pytest.fail(f"The phase {phase} was repeated."), monkeypatch)


def stop_in(phase, run, monkeypatch, call=2, **flags):
    """Start a run, and stop it as Ctrl-C would when the phase starts for the `call`-th time."""
    calls = itertools.count(1)

    def stop_if_due():
        if next(calls) == call:
            raise Stopped(Cause.SIGINT)

    with monkeypatch.context() as patch:
        call_before(phase, stop_if_due, patch)
        with pytest.raises(KeyboardInterrupt):
            run(**flags)


@pytest.mark.parametrize("phase", PHASES[1:])
def test_finished_phases_are_not_repeated(run, train, tmp_path, monkeypatch, phase):
    expected = train(rollout_size=4)
    stop_in(phase, run, monkeypatch)
    peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "actor" / "latest")
    for earlier in PHASES[: PHASES.index(phase)]:
        forbid(earlier, monkeypatch)
    assert_identical_runs(run().log_dir, expected.log_dir)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_more_epochs_extend_a_finished_run_whose_reference_is_still_the_original(
    run, train, tmp_path, actor_dir, dtype
):
    start = save(tmp_path / "start", with_lora(llama(), actor_dir))
    flags = {"actor_ckpt_dir": start, "label_file": questions(2, 40), "task": "gsm8k", "dtype": dtype}
    first = run(**flags)
    before = files_of(first.log_dir)
    assert run(**flags) == first
    assert files_of(first.log_dir) == before
    extended = run(**flags, epochs=2)
    assert abs(extended.metrics[2]["kl"]) > 1e-3
    assert_identical_runs(extended.log_dir, train(**flags, epochs=2, rollout_size=4).log_dir)
    with pytest.raises(RotaError, match=r"--epochs is 1, but .* has reached epoch 2"):
        run(**flags)


def test_what_would_alter_the_result_is_refused_by_name(run, tmp_path, actor_dir, reward_dir):
    changed = llama()
    changed.model.layers[0].mlp.up_proj.weight.data[-1, -1] += 1
    (tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    before = files_of(run().log_dir)
    for flag, value in [
        *{"lr": 0.5, "seed": 1, "rollout_size": 2, "lora_rank": 2, "lora_alpha": 1, "max_new_tokens": 3}.items(),
        *{"temperature": 0.5, "kl_coef": 0, "dtype": "bf16", "prompt_template": "{instruction} ?"}.items(),
        ("train_file", questions(8)[::-1]),
        ("train_file", [record | {"weight": 2} for record in questions(8)]),
        ("label_file", questions(1, 50)),
        ("chat_template", tmp_path / "chat.jinja"),
        ("actor_ckpt_dir", save(tmp_path / "changed", changed, hf_tokenizer())),
        ("critic_ckpt_dir", reward_dir),
        ("reward_fn", lambda prompts, responses, records: [0] * len(prompts)),
    ]:
        with pytest.raises(RotaError, match=f"other settings: .*--{flag} "):
            run(epochs=2, **{flag: value})
    assert files_of(tmp_path / "run") == before


def test_a_run_and_its_inputs_may_move_and_its_budgets_change(run, train, tmp_path, actor_dir):
    moved = shutil.copytree(run().log_dir, tmp_path / "elsewhere" / "run")
    shutil.rmtree(tmp_path / "run")
    actor = shutil.copytree(actor_dir, tmp_path / "actor")
    run(log_dir=moved, actor_ckpt_dir=actor, epochs=2, lora_alpha=16, critic_lr=1e-3)
    assert_identical_runs(moved, train(rollout_size=4, epochs=2).log_dir)
    assert len(run(log_dir=moved, epochs=3, max_micro_tokens=9, max_buffer_size=2, recompute="on").metrics) == 6
    assert json.loads((run(log_dir=moved, epochs=4).log_dir / "config.json").read_text())["max_micro_tokens"] == 9


def test_a_change_that_is_allowed_keeps_the_samples_and_takes_effect(run, tmp_path, monkeypatch):
    stop_in("update_actor", run, monkeypatch)
    after_one = flat_adapter(tmp_path / "run" / "critic" / "latest")
    with pytest.raises(RotaError, match="or add --allow_changes lr,critic_lr"):
        run(lr=0)
    forbid("sample", monkeypatch)
    assert torch.equal(flat_adapter(run(lr=0, allow_changes="lr,critic_lr").critic_dir), after_one)
    assert run(lr=0).finished


def test_a_reward_function_that_failed_may_be_mended(run, train, monkeypatch):
    calls = iter([count_digits, None])

    def fails_in_round_two(*arguments):
        return next(calls)(*arguments)

    fails_in_round_two.__name__ = "count_digits"  # under which the first round is logged
    with pytest.raises(RotaError, match="raised TypeError"):
        run(reward_fn=fails_in_round_two)
    expected = train(rollout_size=4)
    forbid("sample", monkeypatch)
    assert_identical_runs(run().log_dir, expected.log_dir)


def test_a_run_that_had_not_begun_takes_new_settings(run, train, monkeypatch):
    stop_in("evaluate", run, monkeypatch, call=1, label_file=questions(2, 40), task="gsm8k", lr=1)
    assert_identical_runs(run().log_dir, train(rollout_size=4).log_dir)


@pytest.mark.parametrize(
    "name",
    ["actor/adapter_model.safetensors", "critic/optimizer.safetensors", "progress/content.pt", "actor/checksums.json"],
)
def test_a_damaged_round_is_named_and_the_run_can_resume_from_the_one_before(run, train, name):
    log_dir = run().log_dir
    file = log_dir / "state" / "round-00002" / name
    data = file.read_bytes()
    for damaged in data[:-3] + bytes([data[-3] ^ 0x80]) + data[-2:], data[:50], None:
        file.write_bytes(damaged) if damaged else file.unlink()
        before = files_of(log_dir)
        with pytest.raises(RotaError, match=rf"{name} is damaged.*remove it, to go on after round 1"):
            run(epochs=2)
        assert files_of(log_dir) == before
    shutil.rmtree(file.parents[1])
    assert_identical_runs(run(epochs=2).log_dir, train(rollout_size=4, epochs=2).log_dir)


def test_state_that_is_missing_or_of_a_newer_format_is_never_started_over(run):
    state = run().log_dir / "state"
    for folder in state.glob("round-*"):
        shutil.rmtree(folder)
    with pytest.raises(RotaError, match=r"has logged 2 round.*cannot resume"):
        run()
    edit_json(state / "run.json", format_version=3)
    with pytest.raises(RotaError, match="Upgrade Rota"):
        run()
    (state / "run.json").write_text('{"format')
    with pytest.raises(RotaError, match=r"run\.json.*damaged"):
        run()


def test_only_the_runs_own_old_checkpoints_are_pruned(run, train, tmp_path):
    saves = tmp_path / "saves"
    (saves / "epoch-9").mkdir(parents=True)
    (saves / "epoch-9" / "consolidated.00.pth").write_text("llama-rlhf's")
    run(actor_save_dir=saves, epochs=3, keep_last=2)
    assert sorted(path.name for path in saves.glob("epoch-*")) == ["epoch-2", "epoch-3", "epoch-9"]
    run(actor_save_dir=saves, epochs=3, keep_last=1)
    assert sorted(path.name for path in saves.glob("epoch-*")) == ["epoch-3", "epoch-9"]
    assert sorted(path.name for path in (tmp_path / "run" / "state").iterdir()) == [
        "history.jsonl",
        "round-00005",
        "round-00006",
        "run.json",
    ]
    with pytest.raises(RotaError, match="epoch-9 already exists, and this run did not write it"):
        run(actor_save_dir=saves, epochs=9, keep_last=1)
    with pytest.raises(RotaError, match="this run did not write it"):
        train(actor_save_dir=saves)
    assert (saves / "epoch-9" / "consolidated.00.pth").read_text() == "llama-rlhf's"


def test_the_templates_date_stays_that_of_the_first_day(run, tmp_path):
    (tmp_path / "dated.jinja").write_text(
        "{{ strftime_now('%d') if strftime_now is defined }} {{ messages[0].content }}"
    )
    log_dir = run(chat_template=tmp_path / "dated.jinja").log_dir
    yesterday = date.today() - timedelta(1)
    edit_json(log_dir / "state" / "run.json", today=yesterday.isoformat())
    run(chat_template=tmp_path / "dated.jinja", epochs=2)
    assert hf_tokenizer().decode(rollouts(log_dir, 3)[0]["prompt_ids"]).startswith(f"{yesterday:%d} What")


def test_max_time_returns_an_unfinished_result(run, train):
    def slowly(prompts, responses, records):
        time.sleep(pause)
        return count_digits(prompts, responses, records)

    pause = 2
    stopped = run(reward_fn=slowly, max_time=1.5)
    pause = 0
    assert (stopped.finished, stopped.metrics, stopped.actor_dir.name) == (False, [], "latest")
    assert_identical_runs(run(reward_fn=slowly).log_dir, train(reward_fn=slowly, rollout_size=4).log_dir)


def test_an_update_that_overflows_is_never_saved(run, tmp_path):
    with pytest.raises(RotaError, match="--allow_changes lr"):
        run(lr=3e38, critic_lr=1e-3, first_round_lr_scale=1, inner_epochs=1)
    assert not list((tmp_path / "run").glob("*/latest"))
    result = run(lr=1e-4, allow_changes="lr", first_round_lr_scale=1, inner_epochs=1)
    assert flat_adapter(result.actor_dir).isfinite().all()


def test_a_partial_is_compared_by_its_function_and_its_values(run):
    def scaled(prompts, responses, records, by):
        return [by * reward for reward in count_digits(prompts, responses, records)]

    assert run(reward_fn=partial(scaled, by=2)) == run(reward_fn=partial(scaled, by=2))
    with pytest.raises(RotaError, match="--reward_fn has other content"):
        run(reward_fn=partial(scaled, by=3))


@pytest.mark.parametrize(("phase", "call"), [("sample", 2), ("score", 4), ("update_actor", 2)])
def test_dynamic_sampling_with_several_functions_resumes_exactly(run, train, monkeypatch, phase, call):
    expected = train(**MIXED_DAPO)
    assert expected.metrics[0]["samples"] > 12
    assert sum(line["failed_samples"] for line in expected.metrics) > 0
    stop_in(phase, run, monkeypatch, call, **MIXED_DAPO)
    assert_identical_runs(run(**MIXED_DAPO).log_dir, expected.log_dir)


def test_distillation_resumes_exactly_and_only_with_its_teacher(run, train, tmp_path, monkeypatch):
    first, second = (save(tmp_path / f"teacher-{seed}", llama(seed), hf_tokenizer()) for seed in (5, 6))
    flags = {"algorithm": "distill", "teacher_ckpt_dir": first, "label_file": questions(2, 40), "rollout_size": 4}
    stop_in("update_actor", run, monkeypatch, **flags)
    with pytest.raises(RotaError, match="--teacher_ckpt_dir"):
        run(**flags | {"teacher_ckpt_dir": second})
    assert_identical_runs(run(**flags).log_dir, train(**flags).log_dir)


def test_a_higher_max_rounds_extends_a_run(run, train):
    flags = {"epochs": 2, "rollout_size": 3, "algorithm": "reinforce_pp"}
    assert run(**flags, max_rounds=2).finished
    assert_identical_runs(run(**flags, max_rounds=5).log_dir, train(**flags, max_rounds=5).log_dir)
