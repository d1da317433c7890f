"""What is trained, and against which reference."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rota import RotaError
from rota.cli.main import main
from rota.weights.checkpoint import open_checkpoint
from tests.support.checkpoints import TEXTS, hf_tokenizer, llama, questions, save, with_lora, write_lines
from tests.support.families import FAMILIES, tiny
from tests.support.gradients import fixed_experiences, one_update, textbook_losses
from tests.support.models import TOKENS, assert_close, load, our_logits, our_values, their_logits, their_logprobs
from tests.support.runs import assert_identical_runs, assert_same_answers, buffer, rollouts


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_gets_transformers_gradient(tmp_path, family):
    theirs = tiny(family)
    actual, _ = one_update(save(tmp_path / "model", theirs), max_micro_tokens=40, trains_all=True)
    torch.cat([textbook_losses("actor", theirs, experience) for experience in fixed_experiences(7)]).mean().backward()
    torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    expected = open_checkpoint(str(save(tmp_path / "gradients", theirs))).base.tensors
    assert_close(actual, {name: stored.read() for name, stored in expected.items()}, 1e-5)


@pytest.mark.parametrize(("family", "dtype", "max_new_tokens"), [("qwen3", "fp32", 70), ("gpt2", "bf16", 12)])
def test_rank_0_saves_whole_models_and_resumes(train, tmp_path, family, dtype, max_new_tokens):
    actor = save(tmp_path / "actor", tiny(family), hf_tokenizer())
    flags = {"actor_ckpt_dir": actor, "lora_rank": 0, "dtype": dtype, "max_new_tokens": max_new_tokens}
    result = train(**flags | {"lora_rank": -1}, epochs=2)
    assert_identical_runs(train(**flags, epochs=2, log_dir=train(**flags).log_dir).log_dir, result.log_dir)

    start, trained = tiny(family), transformers.AutoModelForCausalLM.from_pretrained(result.actor_dir)
    assert_close(our_logits(load(result.actor_dir)), their_logits(trained))
    assert not any(torch.equal(*pair) for pair in zip(start.parameters(), trained.parameters(), strict=True))
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(result.critic_dir)
    assert_close(our_values(load(result.critic_dir))[-1], critic(torch.tensor([TOKENS])).logits[0, 0])
    for row in rollouts(result.log_dir, 2) if dtype == "fp32" else []:
        reference = their_logprobs(start, row["prompt_ids"], row["response_ids"])
        assert_close(torch.tensor(row["logprobs"]) - torch.tensor(row["kl"]), reference)
        assert result.metrics[1]["first_ratio_gap"] < 1e-4


def test_another_reference_has_a_kl_penalty_from_the_first_round(train, tmp_path):
    reference = tiny("opt")
    result = train(reference_ckpt_dir=save(tmp_path / "other", reference, hf_tokenizer()), kl_coef=0.5)
    row, arrays = rollouts(result.log_dir)[0], buffer(result.log_dir)
    kl = torch.tensor(row["logprobs"]) - their_logprobs(reference, row["prompt_ids"], row["response_ids"])
    assert_close(torch.tensor(arrays["rewards"][0][arrays["action_masks"][0]][:-1]), -0.5 * kl[:-1])
    foreign = save(tmp_path / "foreign", llama(), hf_tokenizer(texts=[text.upper() for text in TEXTS]))
    with pytest.raises(RotaError, match="reference has another vocabulary"):
        train(reference_ckpt_dir=foreign)


def test_targets_choose_the_modules_of_each_family(train, tmp_path):
    critic = save(tmp_path / "gpt2", tiny("gpt2"), hf_tokenizer())
    result = train(lora_targets="v_proj, q_proj,attn.c_proj", critic_ckpt_dir=critic)
    assert json.loads((result.actor_dir / "adapter_config.json").read_text())["target_modules"] == ["q_proj", "v_proj"]
    adapted = [key for key in load_file(result.critic_dir / "adapter_model.safetensors") if "lora_A" in key]
    assert [key.partition(".h.")[2] for key in adapted] == [f"{layer}.attn.c_proj.lora_A.weight" for layer in "01"]
    for targets, message in [
        ("q_prj", "Did you mean q_proj"),
        ("q_proj", "nothing in the critic"),
        ("lm_head", "no projection"),
    ]:
        with pytest.raises(RotaError, match=message):
            train(lora_targets=targets, critic_ckpt_dir=critic)


def test_a_loaded_adapter_is_not_trained_whole(train, tmp_path, actor_dir):
    with pytest.raises(RotaError, match="--lora_rank is 0, but the actor's adapter has 4"):
        train(actor_ckpt_dir=save(tmp_path / "adapter", with_lora(llama(), actor_dir)), lora_rank=0)


def test_a_quantised_run_samples_and_is_evaluated_on_the_base_that_it_trains(train, tmp_path):
    held_out = write_lines(tmp_path / "test.jsonl", questions(4, 20))
    result = train(quant_bits=4, quant_group_size=24, epochs=2, max_new_tokens=70, label_file=held_out, task="gsm8k")
    assert all(line["first_ratio_gap"] < 1e-4 for line in result.metrics)
    assert abs(result.metrics[0]["kl"]) < 1e-6
    row = rollouts(result.log_dir)[0]
    assert (
        torch.tensor(row["logprobs"]) - their_logprobs(llama(), row["prompt_ids"], row["response_ids"])
    ).abs().max() > 0.01
    flags = [f"--ckpt_dir={result.actor_dir}", "--task=gsm8k", f"--label_file={held_out}", f"--log_dir={tmp_path}/out"]
    assert main(["evaluate", *flags]) == 0
    (file,) = (tmp_path / "out").glob("results-*")
    assert_same_answers(file, result)
