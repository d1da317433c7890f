import pytest

from rota import RotaError
from rota.cli.arguments import collect_flags
from rota.config.colossal import DetachedFlags, detached_job

OURS = "--actor_ckpt_dir a --train_file t --log_dir l --task gsm8k"


def job(words):
    return detached_job(collect_flags(words.split(), DetachedFlags, by_position=False))


def test_pretrain_brings_colossalchats_defaults():
    made = job("--pretrain gpt2")
    assert made.is_benchmark
    assert not made.has_log_dir
    expected = {"lora_rank": 0, "kl_coef": 0.1, "clip_range": 0.2, "value_clip": 0.4, "top_k": 50, "inner_epochs": 1}
    expected |= {"max_batch_size": 8, "rollout_size": 16, "prompts_per_epoch": 32, "max_buffered_batches": 16}
    assert {name: getattr(made.config, name) for name in expected} == expected


def test_its_sizes_count_for_each_worker_and_its_bits_describe_only_the_file():
    made = job(
        "--pretrain a --critic_pretrain c --prompt_path p.csv --num_makers 3 --num_trainers 2 --experience_steps 5 "
        "--experience_batch_size 7 --train_batch_size 4 --update_steps 3 --train_epochs 2 --lora_rank 4 --debug "
        "--trainer_strategy colossalai_gemini_cpu --maker_strategy naive --initial_model_quant_ckpt q --quant_bits 3"
    )
    expected = {"prompts_per_epoch": 105, "max_batch_size": 8, "rollout_size": 24, "inner_epochs": 2, "lora_rank": 4}
    expected |= {"reward_model_ckpt_dir": "c", "trainer_strategy": "fsdp_cpu", "quant_bits": None, "debug": True}
    assert {name: getattr(made.config, name) for name in expected} == expected
    assert (made.is_benchmark, made.gptq_bits) == (False, 3)
    assert job("--pretrain a --quant_bits 4 --quant_group_size 128").config.quant_bits is None


def test_without_pretrain_the_defaults_are_trains():
    config = job(f"{OURS} --quant_bits 4").config
    assert (config.lora_rank, config.top_k, config.quant_bits, config.max_staleness) == (16, 0, 4, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--pretrain a --prompt_path p", "needs a real source of reward"),
        ("--pretrain a --task gsm8k", "benchmark on random weights"),
        ("--pretrain a --actor_ckpt_dir b", "set the same thing"),
        (f"{OURS} --update_steps 2", "or --rollout_size in its place"),
        (f"{OURS} --trainer_strategy zero3", "Did you mean zero2"),
        (f"{OURS} --maker_strategy ddp", "should be 'naive'"),
        (f"{OURS} --tensor_parallel_size 2", "not tensor parallel"),
        (f"{OURS} --device cuda:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(RotaError, match=message):
        job(words)
