from dataclasses import replace

import pytest
import torch

from rota.generation.decoding import DecodeStep
from rota.generation.sampling import Sampling
from rota.model.attention import kernel_fault
from rota.model.flash import FlashKernel
from rota.runtime.stage import Stage
from tests.support.checkpoints import hf_tokenizer, llama, save
from tests.support.families import FAMILIES, tiny
from tests.support.models import assert_close, open_role, our_logits, their_logits
from tests.support.runs import all_responses, assert_same_training, flat_adapter

pytestmark = pytest.mark.gpu


def test_fp32_on_a_gpu_gives_the_cpus_run(train, reward_dir):
    flags = {"reward_model_ckpt_dir": reward_dir, "epochs": 2, "dtype": "fp32"}
    gpu, cpu, start = train(device="cuda", **flags), train(**flags), train(lr=0, **flags)
    assert all_responses(gpu.log_dir) == all_responses(cpu.log_dir)
    assert_same_training(gpu.actor_dir, cpu.actor_dir, start.actor_dir)
    assert_same_training(gpu.critic_dir, cpu.critic_dir, start.critic_dir)


@pytest.mark.parametrize("dtype", ["auto", "fp16"])
def test_16_bit_sampler_and_trainer_agree(train, capsys, dtype):
    result = train(device="auto", dtype=dtype, epochs=3)
    assert all(line["first_ratio_gap"] < 0.2 and not line["actor_skipped_steps"] for line in result.metrics)
    assert flat_adapter(result.actor_dir).isfinite().all()
    assert ("attention kernel failed" in capsys.readouterr().err) == (torch.cuda.get_device_capability() < (8, 0))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("flags", [{"quant_bits": 4}, {"lora_rank": 0, "lr": 1e-4}])
def test_each_family_quantised_or_trained_whole_resumes_on_a_gpu(train, tmp_path, family, flags):
    flags = flags | {"actor_ckpt_dir": save(tmp_path / "actor", tiny(family), hf_tokenizer()), "device": "cuda"}
    result = train(**flags, epochs=2, log_dir=train(**flags).log_dir)
    assert [line["first_ratio_gap"] < 0.2 and not line["actor_skipped_steps"] for line in result.metrics] == [True] * 2


def test_leaving_the_stage_frees_the_gpu(actor_dir):
    stage, role = Stage(torch.device("cuda")), open_role(actor_dir)
    assert_close(our_logits(stage.place(role)), their_logits(llama()))
    held, weights = torch.cuda.memory_allocated(), sum(p.nbytes for p in role.base.decoder.parameters())
    stage.clear()
    assert torch.cuda.memory_allocated() <= held - weights


@pytest.mark.parametrize("flag", ["cuda_graphs", "overlap_uploads"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_opt_in_changes_no_result(train, reward_dir, monkeypatch, flag, dtype):
    record_event = torch.cuda.Stream.record_event

    def record_and_stall(stream, *arguments):
        """Tiny uploads would be over before a missing wait could show."""
        event = record_event(stream, *arguments)
        torch.cuda._sleep(10**7)
        return event

    monkeypatch.setattr(torch.cuda.Stream, "record_event", record_and_stall)
    flags = {"reward_model_ckpt_dir": reward_dir, "epochs": 2, "dtype": dtype, "device": "cuda", "max_buffer_size": 5}
    fast, plain, start = train(**flags | {flag: True}), train(**flags), train(lr=0, **flags)
    assert all(line["first_ratio_gap"] < 0.2 for line in fast.metrics)
    if dtype == "fp32":
        assert all_responses(fast.log_dir) == all_responses(plain.log_dir)
        assert_same_training(fast.actor_dir, plain.actor_dir, start.actor_dir)


def test_flash_attention_passes_its_check(actor_dir):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or newer")
    spec = replace(open_role(actor_dir).base.decoder.spec, head_width=128)
    assert kernel_fault(FlashKernel, spec, torch.bfloat16, torch.device("cuda")) is None


@torch.no_grad()
def test_a_decode_step_does_not_synchronise(actor_dir):
    model = Stage(torch.device("cuda")).place(open_role(actor_dir, dtype=torch.bfloat16))
    step = DecodeStep(model, model.new_cache(4, 20))
    step([5, 6], [0, 0])  # uploads the rotary frequencies, once
    torch.cuda.set_sync_debug_mode("error")
    try:
        choice = Sampling().choose(model.logits(step([7, 8], [1, 1])), torch.ones(2, 257, device="cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert choice.logprobs.isfinite().all()
