import json

import pytest
from pydantic import ValidationError

from rota import RotaError
from rota.config.resolve import resolve_config

NEEDED = {"actor_ckpt_dir": "a", "train_file": "t", "log_dir": "l", "task": "GSM8K"}


def test_the_documented_defaults():
    expected = {
        **{"lora_rank": 16, "max_batch_size": 4, "max_buffer_size": 96, "max_seq_len": 512, "epochs": 1},
        **{"inner_epochs": 2, "lr": 1e-5, "rollout_size": 256, "temperature": 1, "top_k": 0, "top_p": 1},
        **{"kl_coef": 0.05, "clip_range": 0.2, "value_clip": 0.2, "gamma": 1, "gae_lambda": 1, "task": "gsm8k"},
        **{"samples_per_prompt": 1, "truncation_penalty": 0, "first_round_lr_scale": 0.1, "chat_template": "auto"},
    }
    config = resolve_config(NEEDED)
    assert {name: getattr(config, name) for name in expected} == expected
    with pytest.raises(ValidationError, match="frozen"):
        config.lr = 1


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", "lr = 0.5\nkl-coef = 0.25"), ("a.json", json.dumps({"lr": 0.5, "kl_coef": 0.25}))]
)
def test_flags_win_over_the_file_and_the_file_over_a_commands_defaults(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    config = resolve_config({**NEEDED, "lr": "0.125", "config": tmp_path / name}, defaults={"kl_coef": 0, "seed": 7})
    assert (config.lr, config.kl_coef, config.seed) == (0.125, 0.25, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ['LR = 0.5\r\n\r\n"System Prompt" = "é"\r\n', '\r\n{"Lr": "0.5", " system-prompt": "é"}']
)
def test_a_config_file_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "settings.txt").write_bytes(text.encode(encoding))
    config = resolve_config({**NEEDED, "config": tmp_path / "settings.txt"})
    assert (config.lr, config.system_prompt) == (0.5, "é")


@pytest.mark.parametrize("given", [5400, "5400", "90m", "1h30m", "1.5H", "1:30:00"])
def test_a_time_limit_in_any_form(given):
    assert resolve_config(NEEDED | {"max_time": given}).max_time == 5400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = 1\nLR = 2", "'lr' is given twice"),
        ("lr = 0,5", "line 1"),
        ("lr = " + "[" * 9999, "nested"),
        ("epoch = 2", "no setting 'epoch'. Did you mean epochs"),
        ("lr =", "not valid TOML.*"),
    ],
)
def test_a_bad_config_file(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(RotaError, match=message):
        resolve_config({**NEEDED, "config": tmp_path / "a.toml"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kl_coeff": 1}, "no flag --kl_coeff. Did you mean --kl_coef"),
        ({"optimiser": "sgd"}, "no flag --optimiser"),
        ({"lr": "fast"}, "--lr should be a valid number, but is 'fast'"),
        ({"lr": "nan"}, "--lr should be a finite number"),
        ({"epochs": "1.5"}, "--epochs should be a valid integer"),
        ({"epochs": True}, "--epochs should be a number"),
        ({"top_p": 0}, "--top_p should be greater than 0"),
        ({"temperature": 0}, "--top_k 1"),
        ({"lora_rank": -2}, "--lora_rank should be at least 1"),
        ({"lora_rank": 0, "lora_alpha": 8}, "--lora_alpha is for LoRA"),
        ({"quant_bits": 3}, "--quant_bits should be 8 or 4"),
        ({"quant_group_size": 64}, "does nothing without --quant_bits"),
        ({"rollout_size": "0"}, "positive whole number, or 'all'"),
        ({"max_time": "1:30"}, "--max_time should be a time"),
        ({"allow_changes": "lr,seed"}, "--allow_changes should name some of .*, lr, "),
        ({"task": "gsm"}, "Did you mean gsm8k"),
        ({"dtype": "bf61"}, "Did you mean bf16"),
        ({"device": "gpu"}, "--device should be auto, cpu, cuda or cuda:N, but is 'gpu'"),
        ({"reward_fn": "reward.py"}, "FILE.py:NAME"),
        ({"prompt_template": "Answer:"}, "should contain {instruction}"),
        ({"log_dir": None}, "--log_dir is required"),
        ({"log_dir": ""}, "--log_dir should be a path"),
        ({"task": None}, "no source of reward"),
        ({"grader_weight": 0}, "Every source of reward has the weight 0"),
        ({"reward_fn_weight": 2}, "does nothing without --reward_fn"),
        ({"reward_label": "POSITIVE"}, "does nothing without --reward_model_ckpt_dir"),
        ({"eval_every": 2}, "does nothing without --label_file"),
        ({"kl_target": 0.1, "kl_coef": 0}, "does nothing without --kl_coef"),
        ({"algorithm": "grpo"}, "Give --samples_per_prompt 2 or more"),
        ({"algorithm": "rloo", "samples_per_prompt": 2, "critic_ckpt_dir": "c"}, "has no critic"),
        ({"kl_placement": "loss", "kl_estimator": "k1"}, "no gradient on average"),
        ({"report_to": "mlflow"}, "should name some of tensorboard, wandb"),
        ({"reward_pooling": "mean"}, "does nothing without --reward_model_ckpt_dir"),
    ],
)
def test_a_bad_flag_is_explained(flags, message):
    with pytest.raises(RotaError, match=message):
        resolve_config(NEEDED | flags)
