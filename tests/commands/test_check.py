import re

import pytest
import torch

from rota.cli.main import main
from tests.support.checkpoints import CHAT_TEMPLATE, hf_tokenizer, llama, questions, save, write_lines
from tests.support.runs import files_of


@pytest.fixture
def command(tmp_path, actor_dir, capsys):
    write_lines(tmp_path / "train.jsonl", [*questions(3), {"instruction": "1 + " * 40, "label": "1"}])
    write_lines(tmp_path / "test.jsonl", [{"instruction": " what is  1 + 0?", "label": "1"}, *questions(2, 30)])
    (tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    flags = [
        f"--{flag}={tmp_path / name}" for flag, name in [("train_file", "train.jsonl"), ("label_file", "test.jsonl")]
    ]
    flags += [f"--log_dir={tmp_path}/run", f"--chat_template={tmp_path}/chat.jinja", f"--actor_ckpt_dir={actor_dir}"]
    return lambda name, *more: (main([name, *flags, "--task=gsm8k", "--max_seq_len=30", *more]), *capsys.readouterr())


@pytest.mark.parametrize("name", ["check", "train"])
def test_the_summary_and_the_warnings_before_any_weights_load(command, tmp_path, name):
    status, out, err = command(name, "--device=cpu")
    assert status == 0
    assert re.search(r"prompt  '<s> ?user What is 0 \+ 0\?</s> ?assistant ?'\n.*line 1, with the label '0'", out)
    assert "stops at '</s>' (2)" in out
    assert re.search(r"memory  about \d\.\d GB on the host", out)
    assert re.search(r"left out of training: \S*train.jsonl, line 4", err)
    assert re.search(r"1 of the 3 held-out prompts .*test.jsonl, line 1 \(\S*train.jsonl, line 2\)", err)
    assert (tmp_path / "run").exists() == (name == "train")
    assert ("3 prompts, accuracy" in out) == (name == "train")


def test_the_summary_names_an_adapter_and_counts_a_part_of_an_epoch(command, train, actor_dir, capsys):
    adapter = train().log_dir / "actor/latest"
    capsys.readouterr()
    _, out, _ = command("check", f"--reference_ckpt_dir={adapter}", "--rollout_size=1", "--max_rounds=2")
    assert f"KL to   {adapter}, an adapter on {actor_dir} (" in out
    assert "run     3 prompts, 0.667 epoch(s), 2 round(s)" in out
    assert "3 prompts, 1234 epoch(s)" in command("check", "--epochs=1234")[1]


def test_it_says_whether_a_run_would_resume_and_changes_nothing(command, tmp_path):
    command("train")
    before = files_of(tmp_path)
    assert "resuming at round 2" in command("check", "--epochs=2")[1]
    assert "--lr was 1e-05 and is now 1.0" in command("check", "--lr=1")[2]
    assert "2 tensor x 1 data" in command("check", "--tensor_parallel_size=2")[1]
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(("value", "advice"), [(torch.nan, "download the checkpoint again"), (1e6, "wider --dtype")])
def test_it_reads_every_weight(command, tmp_path, value, advice):
    model = llama()
    model.model.layers[1].mlp.up_proj.weight.data[5, 5] = value
    status, _, err = command("check", f"--actor_ckpt_dir={save(tmp_path / 'a', model, hf_tokenizer())}", "--dtype=fp16")
    assert status == 2
    assert re.search(f"layers.1.up.weight has values that are not finite.*{advice}", err)


def test_too_little_memory_is_warned_of(command, monkeypatch):
    monkeypatch.setattr("rota.trainer.memory_estimate.free_memory", lambda _: 2**28)
    assert "on the host, which has 0.2 GB free" in command("check", "--device=cpu")[2]


@pytest.mark.parametrize(
    ("flags", "steps", "warning"),
    [
        (["--algorithm=dapo"], 1, None),
        (["--algorithm=grpo", "--samples_per_prompt=200"], 300, "the actor will take 300 steps on one round's samples"),
        (["--algorithm=gspo", "--top_k=1"], 1, "gspo will have nothing to compare"),
        (["--critic_warmup_rounds=1"], 2, "The actor will not train"),
    ],
)
def test_it_shows_the_steps_per_round_and_warns_of_what_it_can_foresee(command, messages, flags, steps, warning):
    status, out, _ = command("check", *flags)
    assert status == 0
    assert f"{steps} step(s) per round" in out
    assert not warning or any(warning in text for text in messages)


def test_the_ranks_of_a_machine_share_its_memory(command, monkeypatch):
    monkeypatch.setattr("rota.trainer.memory_estimate.free_memory", lambda _: 2**30)
    assert "may need" not in command("check", "--device=cpu")[2]
    assert "which has 1.0 GB free" in command("check", "--device=cpu", "--tensor_parallel_size=2")[2]
