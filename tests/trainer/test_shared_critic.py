"""`--critic shared`: a value head on the actor."""

import json
from collections import Counter

import peft
import pytest
import torch
from safetensors.torch import load_file

import rota
from rota import RotaError
from rota.cli.main import main
from rota.model.native import NativeDecoder
from rota.stopping import Cause, Stopped
from rota.trainer import updater
from tests.support.checkpoints import llama, questions, read_lines, save, with_lora, write_lines
from tests.support.launch import succeed
from tests.support.models import assert_close, their_logits, their_logprobs
from tests.support.one_step import STEP_SIZE, gradient_descent
from tests.support.runs import all_responses, assert_identical_runs, assert_same_answers, buffer, flat_adapter, rollouts
from tests.support.shared_head import saved_head, their_shared_values

TRAIN_IN_BOTH_LAYOUTS = """
import json, sys, rota
flags = json.loads(sys.argv[1])
for size in 1, 2:
    for epochs in 1, 2:
        rota.train(**flags, epochs=epochs, tensor_parallel_size=size, log_dir=f"{sys.argv[2]}/tensor-{size}")
"""


@pytest.fixture
def shared(train):
    return lambda **flags: train(**{"critic": "shared", "train_file": questions(4), "max_new_tokens": 6} | flags)


def load_actor(folder):
    return peft.PeftModel.from_pretrained(llama(), folder, is_trainable=True).eval()


def test_a_round_makes_the_passes_of_grpo(shared, monkeypatch):
    """With an `lr` of 0 all three runs draw the same samples."""
    counts = Counter()
    forward = NativeDecoder.forward

    def count(decoder, tokens, *arguments, **options):
        hidden = forward(decoder, tokens, *arguments, **options)
        counts.update(forward_passes=1, tokens=len(tokens))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: counts.update(backward_passes=1))
        return hidden

    def passes(**flags):
        counts.clear()
        shared(samples_per_prompt=2, lr=0, critic_lr=1e-3, **flags)
        return dict(counts)

    monkeypatch.setattr(NativeDecoder, "forward", count)
    grpo = passes(algorithm="grpo", critic="separate")
    assert grpo["backward_passes"] == 4  # two passes over 8 samples, in minibatches of 4
    assert passes() == grpo
    assert passes(critic="separate")["backward_passes"] == 8


@pytest.mark.parametrize(
    "flags",
    [{}, {"advantage_fn": lambda trajectories, rewards, values: [0, 0, 0, values[3]]}],
    ids=["ppo", "three without advantage"],
)
def test_a_step_follows_the_gradient_of_the_policy_loss_plus_the_value_loss(shared, tmp_path, actor_dir, flags):
    """The second round is checked, since a head of zeros sends no gradient into the adapter."""
    flags = flags | {"actor_ckpt_dir": save(tmp_path / "start", with_lora(llama(), actor_dir)), "epochs": 2}
    flags |= {"inner_epochs": 1, "max_grad_norm": 0, "max_micro_tokens": 30, "kl_coef": 0, "value_coef": 0.7}
    with gradient_descent():
        result = shared(**flags, reward_fn=lambda completion_ids, **_: [sum(ids) % 7 / 3 for ids in completion_ids])
    before = result.actor_dir.with_name("epoch-1")
    model = load_actor(before)
    head = saved_head(before).requires_grad_()
    policy_losses = []
    value_losses = []
    for row in rollouts(result.log_dir, 2):
        values = their_shared_values(model, head, row["prompt_ids"], row["response_ids"])
        assert_close(torch.tensor(row["values"]), values)
        logprobs = their_logprobs(model, row["prompt_ids"], row["response_ids"])
        policy_losses.append(-torch.tensor(row["advantages"]) * (logprobs - logprobs.detach()).exp())
        value_losses.append(0.5 * (values - row["reward"]).square())
    policy_loss = torch.cat(policy_losses).mean()
    value_loss = torch.cat(value_losses).mean()
    (policy_loss + 0.7 * value_loss).backward()

    assert_close((head - saved_head(result.actor_dir)) / STEP_SIZE, head.grad)
    after = dict(load_actor(result.actor_dir).named_parameters())
    factors = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in factors.items():
        assert_close((weight - after[name]) / STEP_SIZE, weight.grad)
    expected = {
        "policy_loss": policy_loss.item(),
        "value_loss": value_loss.item(),
        "actor_grad_norm": torch.cat([weight.grad.flatten() for weight in factors.values()]).norm().item(),
        "critic_grad_norm": head.grad.norm().item(),
    }
    assert {key: result.metrics[1][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("flags", "actor_step"), [({}, 1e-4), ({"critic_warmup_rounds": 1}, 0)])
def test_the_first_step_moves_the_head_by_critic_lr_and_the_adapter_by_its_share_of_lr(shared, flags, actor_step):
    """Adam's first step changes a weight by the learning rate. The head and LoRA's B start at zero."""
    result = shared(**flags, lr=1e-3, critic_lr=2e-2, inner_epochs=1, epochs=2)
    first = result.actor_dir.with_name("epoch-1")
    factors = load_file(first / "adapter_model.safetensors")
    assert max(b.abs().max() for key, b in factors.items() if "lora_B" in key) == pytest.approx(actor_step, rel=1e-3)
    assert_close(saved_head(first).abs(), torch.full((1, 32), 2e-2))
    assert not torch.equal(flat_adapter(result.actor_dir), flat_adapter(first))
    assert [line["policy_loss"] is None for line in result.metrics] == [not actor_step, False]
    assert [line["kl"] == 0 for line in result.metrics] == [True, not actor_step]
    assert all(line["value_loss"] > 0 and line["explained_variance"] is not None for line in result.metrics)


@pytest.mark.parametrize("flags", [{"critic_warmup_rounds": 1}, {"lora_rank": 0, "dtype": "fp16"}, {"quant_bits": 8}])
def test_a_run_that_is_stopped_after_sampling_resumes_exactly(shared, tmp_path, monkeypatch, flags):
    def stop(*_):
        raise Stopped(Cause.SIGINT)

    shared(**flags, log_dir=tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(updater._Steps, "take", stop)
        with pytest.raises(KeyboardInterrupt):
            shared(**flags, epochs=2, log_dir=tmp_path / "run")
    unfinished = tmp_path / "run/state/round-00002.unfinished"
    assert {phase.name for phase in unfinished.iterdir()} == {"sample", "reference", "score"}
    resumed = shared(**flags, epochs=2, log_dir=tmp_path / "run")
    assert any(rollouts(resumed.log_dir, 2)[0]["values"])
    assert_identical_runs(resumed.log_dir, shared(**flags, epochs=2).log_dir)


@pytest.mark.parametrize(("first", "then"), [("shared", "separate"), ("separate", "shared")])
def test_a_run_keeps_its_kind_of_critic(shared, tmp_path, first, then):
    shared(critic=first, log_dir=tmp_path / "run")
    with pytest.raises(RotaError, match=f"--critic was '{first}' and is now '{then}'") as refusal:
        shared(critic=then, log_dir=tmp_path / "run")
    assert "critic_ckpt_dir" not in str(refusal.value)


def test_the_head_learns_a_reward_models_scaled_scores_and_loads_in_its_raw_units(shared, reward_dir):
    result = shared(reward_model_ckpt_dir=reward_dir, inner_epochs=1)
    rows = rollouts(result.log_dir)
    scores = torch.tensor([row["reward"] for row in rows])
    mean = scores.mean()
    std = scores.std(correction=0)
    arrays = buffer(result.log_dir)
    for returns, mask, score in zip(arrays["returns"], arrays["action_masks"], scores, strict=True):
        assert returns[mask] == pytest.approx(((score - mean) / std).item(), abs=1e-4)
    ids = rows[0]["prompt_ids"], rows[0]["response_ids"]
    scaled = their_shared_values(load_actor(result.actor_dir), saved_head(result.actor_dir), *ids)
    with rota.Session(device="cpu") as session:
        (values,) = session.load(result.actor_dir, value_head="shared").values([rota.Trajectory.from_response(*ids)])
    assert_close(values, scaled * std + mean)


def test_the_other_commands_take_the_actor_as_a_language_model(shared, tmp_path):
    held_out = write_lines(tmp_path / "test.jsonl", questions(2, 20))
    result = shared(label_file=held_out, task="gsm8k", lr=3e-2, loss_fn=lambda batch: -batch.logprobs)
    assert result.critic_dir is None
    assert not (result.log_dir / "critic").exists()
    assert "Value loss" in (result.log_dir / "report.html").read_text()
    actor = f"--ckpt_dir={result.actor_dir}"
    assert main(["evaluate", actor, "--task=gsm8k", f"--label_file={held_out}", f"--log_dir={tmp_path}/out"]) == 0
    (answers,) = (tmp_path / "out").glob("results-*")
    assert_same_answers(answers, result)

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(result.actor_dir)
    assert main(["export", actor, "--format=hf", f"--out_dir={tmp_path}/merged"]) == 0
    assert_close(their_logits(type(llama()).from_pretrained(tmp_path / "merged")), their_logits(theirs), 1e-3)
    row = rollouts(shared(actor_ckpt_dir=result.actor_dir).log_dir)[0]
    assert_close(torch.tensor(row["logprobs"]), their_logprobs(theirs, row["prompt_ids"], row["response_ids"]))
    assert not any(row["values"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"algorithm": "reinforce_pp"}, "--algorithm reinforce_pp has no critic. Leave --critic shared out."),
        ({"critic_ckpt_dir": "a"}, "--critic_ckpt_dir is for a separate critic"),
        ({"critic_config_file": "a"}, "--critic_config_file is for a separate critic"),
        ({"critic_save_dir": "a"}, "--critic_save_dir is for a separate critic"),
        ({"critic": "separate", "value_coef": 0.5}, "--value_coef does nothing without --critic shared"),
    ],
)
def test_flags_that_do_not_fit_are_refused(shared, flags, message):
    with pytest.raises(RotaError, match=message):
        shared(**flags)


def test_two_ranks_that_stop_and_resume_give_one_ranks_run(tmp_path, actor_dir, reward_dir):
    """The last minibatch has one sample, so that one replica is idle."""
    flags = {"actor_ckpt_dir": str(actor_dir), "reward_model_ckpt_dir": str(reward_dir), "train_file": questions(5)}
    flags |= {"critic": "shared", "max_new_tokens": 6, "lr": 1e-3, "critic_lr": 1e-2, "device": "cpu"}
    (tmp_path / "runs.py").write_text(TRAIN_IN_BOTH_LAYOUTS)
    succeed(tmp_path / "runs.py", json.dumps(flags), tmp_path, ranks=2, fork=True)
    on_one = rota.train(**flags, epochs=2, log_dir=tmp_path / "one")
    for on_two in tmp_path / "tensor-1", tmp_path / "tensor-2":
        assert all_responses(on_two) == all_responses(on_one.log_dir)
        assert_close(saved_head(on_two / "actor/latest"), saved_head(on_one.actor_dir))
        for ours, theirs in zip(read_lines(on_two / "metrics.jsonl"), on_one.metrics, strict=True):
            for key in "kl", "policy_loss", "value_loss", "actor_grad_norm", "critic_grad_norm":
                assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-5)
