import re

import pytest
from torch.distributed.run import get_args_parser  # noqa: TID251

from rota.cli.arguments import collect_flags
from rota.cli.main import main
from rota.config.chat import ChatFlags
from rota.config.colossal import DetachedFlags
from rota.config.evaluate import EvaluateConfig
from rota.config.export import ExportConfig
from rota.config.flags import Flags, Section
from rota.config.report import ReportConfig
from rota.config.resolve import FLAGS
from rota.config.supervised import DpoConfig, RewardModelConfig, SftConfig
from tests.support.launch import PPO_TRAIN, ROOT, run_python

LLAMA_RLHF_FLAGS = """
actor_ckpt_dir actor_config_file actor_save_dir critic_ckpt_dir critic_config_file critic_save_dir
reward_model_ckpt_dir reward_model_config_file task train_file label_file log_dir
lora_rank max_batch_size max_buffer_size max_seq_len epochs inner_epochs lr tokenizer_path
""".split()  # noqa: SIM905


def test_llama_rlhfs_flags_can_be_given_by_position():
    assert collect_flags(LLAMA_RLHF_FLAGS, by_position=True) == {name: name for name in LLAMA_RLHF_FLAGS}
    mixed = collect_flags(["a", "--actor-config-file=b", "c"], by_position=True)
    assert mixed == {"actor_ckpt_dir": "a", "actor_config_file": "b", "actor_save_dir": "c"}


@pytest.mark.parametrize("value", ["1.10", "run#1", "a,b", "false", "[1]", "{instruction} \\boxed{}", "-1", "007", ""])
def test_values_arrive_as_they_were_typed(value):
    for words in ["--log_dir", value], [f"--log-dir={value}"]:
        assert collect_flags(words, by_position=False) == {"log_dir": value}


@pytest.mark.parametrize("second", ["--log_dir b", "--log-dir b", "--log_dir=b", "-log-dir=b"])
def test_the_later_value_of_a_flag_wins_with_a_warning(messages, second):
    flags = collect_flags(["--log_dir", "a", "--lr=1", *second.split(), "--lr", "1"], by_position=False)
    assert flags == {"log_dir": "b", "lr": "1"}
    assert messages == ["--log_dir is given more than once. 'b' is used, and not 'a'."]


def test_a_repeatable_flag_keeps_every_value(messages):
    class Repeats(Flags):
        a_b: list[str] | None = Section.DATA.flag(None, "Several texts.", repeatable=True)

    words = ["--a_b", "x,y", "--a-b=z=1", "--a_b", "x,y"]
    assert collect_flags(words, Repeats, by_position=False) == {"a_b": ["x,y", "z=1", "x,y"]}
    assert collect_flags(words[:2], Repeats, by_position=False) == {"a_b": "x,y"}
    assert messages == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --actor_ckpt a", "Did you mean --actor_ckpt_dir?"),
        ("train --log_dir --lr 1", "--log_dir needs a value"),
        ("train --nolr", "There is no flag --nolr"),
        ("train --lr 1 -- --trace", "neither a flag nor a value"),
        ("demo stray", "'stray' belongs to no flag"),
        ("demo --seed x", "--seed should be a valid integer"),
        ("trian", "Did you mean train?"),
    ],
)
def test_a_mistake_exits_2_with_one_line(capsys, words, message):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["train", "demo", "check"])
def test_help_explains_every_flag(capsys, command):
    assert main([command, "--lr", "1", "--help"]) == 0
    explained = re.findall(r"^  --(\w+) +\S.{15}", capsys.readouterr().out, re.MULTILINE)
    assert sorted(explained) == sorted(FLAGS)


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), (["--epoch", "1"], 2), (["a", "--lr", "x"], 2)])
def test_help_and_mistakes_answer_without_importing_torch(words, status):
    finished = run_python("-X", "importtime", PPO_TRAIN, *words)
    assert finished.returncode == status
    assert "pydantic" in finished.stderr
    assert not re.search(r"\| +(torch|transformers)$", finished.stderr, re.MULTILINE)


def test_torchrun_passes_every_flag_on():
    flags = {*FLAGS, *SftConfig.model_fields, *RewardModelConfig.model_fields}
    words = [word for flag in flags for word in (f"--{flag}", "1", f"--{flag.replace('_', '-')}=1")]
    assert get_args_parser().parse_args(["ppo_train.py", *words]).training_script_args == words


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs" / "flags.md").read_text()
    assert [flag for flag in FLAGS if f"`--{flag}" not in manual] == []
    pages = {DetachedFlags: "detached"} | dict.fromkeys([SftConfig, RewardModelConfig, DpoConfig], "sft-and-reward")
    pages |= {EvaluateConfig: "evaluate", ChatFlags: "chat", ExportConfig: "export", ReportConfig: "report"}
    for kind, page in pages.items():
        text = (ROOT / "docs" / f"{page}.md").read_text()
        assert [flag for flag in kind.model_fields if flag not in FLAGS and f"--{flag}" not in text] == []


def test_a_second_value_after_a_repeatable_flag_is_warned_of(messages):
    collect_flags(["--reward_fn_weight", "1", "0.5"], by_position=True)
    assert messages == ["'0.5' is not read as a value of --reward_fn_weight. To give several, repeat the flag."]
