"""`rota sft` and `rota reward`, against stock PEFT and transformers."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from rota.cli.main import main
from rota.engine.model import TrainableModel
from rota.stopping import Cause, Stopped
from tests.support.checkpoints import (
    BOS,
    CHAT_TEMPLATE,
    EOS,
    hf_tokenizer,
    llama,
    questions,
    read_lines,
    save,
    save_sentencepiece,
    write_lines,
)
from tests.support.launch import succeed
from tests.support.meta_format import save_meta
from tests.support.models import their_logprobs, their_values
from tests.support.runs import assert_identical_runs, assert_same_training, rollouts

DEMONSTRATIONS = [{"instruction": q["instruction"], "output": f"The answer is {q['label']}."} for q in questions(10)]
PAIRS = [
    {"prompt": d["instruction"], "chosen": d["output"], "rejected": "What is" * n}
    for n, d in enumerate(DEMONSTRATIONS, 1)
]


@pytest.fixture
def chat_dir(tmp_path):
    return save(tmp_path / "chat", llama(), hf_tokenizer(CHAT_TEMPLATE))


@pytest.fixture
def fit(tmp_path, actor_dir):
    """Return a function that runs a command and returns its save_dir. With `words`, it returns the command line."""

    def run(command, name="out", records=None, *, status=0, words=False, **flags):
        file = write_lines(tmp_path / f"{name}.jsonl", records or (DEMONSTRATIONS if command == "sft" else PAIRS))
        defaults = {"ckpt_dir": actor_dir, "train_file": file, "save_dir": tmp_path / name, "max_batch_size": 4}
        flags = defaults | {"lr": 3e-3, "device": "cpu"} | flags
        line = [command, *(f"--{flag}={file if value is True else value}" for flag, value in flags.items())]
        assert words or main(line) == status
        return line if words else tmp_path / name

    return run


def chat(record, key):
    return [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": record[key]}]


@pytest.mark.parametrize("has_template", [False, True])
def test_the_loss_is_on_the_response_and_its_stop_token_alone(fit, actor_dir, chat_dir, has_template):
    folder = chat_dir if has_template else actor_dir
    out = fit("sft", ckpt_dir=folder, label_file=True, max_batch_size=10, epochs=2, max_micro_tokens=30)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def loss(model):
        rows = []
        for record in DEMONSTRATIONS:
            prompt = tokenizer(record["instruction"]).input_ids
            response = [*tokenizer(record["output"], add_special_tokens=False).input_ids, EOS]
            if has_template:
                turns = [{"role": "user", "content": record["instruction"]}]
                prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
            assert prompt.count(BOS) == 1
            rows.append(their_logprobs(model, prompt, response))
        return -torch.cat(rows).mean().item()

    expected = [loss(llama()), *(loss(peft.PeftModel.from_pretrained(llama(), out / f"epoch-{k}")) for k in (1, 2))]
    assert [line["loss"] for line in read_lines(out / "evaluations.jsonl")] == pytest.approx(expected, abs=1e-4)
    assert [line["loss"] for line in read_lines(out / "metrics.jsonl")] == pytest.approx(expected[:2], abs=1e-4)
    assert expected[0] > expected[1] > expected[2]


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_reward_model_learns_the_pairs_is_centred_and_is_read_as_it_was_trained(fit, train, chat_dir, pooling):
    out = fit("reward", ckpt_dir=chat_dir, label_file=True, epochs=2, reward_pooling=pooling, max_micro_tokens=70)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(chat_dir, num_labels=1)
    theirs = peft.PeftModel.from_pretrained(base, out / "epoch-2").base_model.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "epoch-2")
    bias = json.loads((out / "epoch-2" / "rota.json").read_text())["value_bias"]

    def score(turns):
        ids = tokenizer.apply_chat_template(turns).input_ids
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids
        shared = next((at for at, (a, b) in enumerate(zip(ids, prompt, strict=False)) if a != b), len(prompt))
        values = their_values(theirs, ids) + bias
        return (values[-1] if pooling == "last" else values[shared:].mean()).item()

    chosen, rejected = (torch.tensor([score(chat(pair, key)) for pair in PAIRS]) for key in ("chosen", "rejected"))
    first, *_, last = read_lines(out / "evaluations.jsonl")
    assert (first["pair_accuracy"], last["pair_accuracy"]) == (0.5, 1)
    assert (chosen > rejected).all()
    assert last["loss"] == pytest.approx(-(chosen - rejected).sigmoid().log().mean().item(), abs=1e-4)
    assert abs(bias) > 0.01
    assert abs((chosen + rejected).mean()) < 1e-4

    row = rollouts(train(actor_ckpt_dir=chat_dir, reward_model_ckpt_dir=out / "epoch-2").log_dir)[0]
    assert row["reward"] == pytest.approx(score(chat({"prompt": row["instruction"], **row}, "output")), abs=1e-4)


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_each_steps_output_goes_straight_into_the_next_from_meta_shards(fit, train, tmp_path, lora_rank):
    base = save_meta(tmp_path / "meta", llama())
    save_sentencepiece(base / "tokenizer.model")
    policy = fit("sft", "sft", ckpt_dir=base, lora_rank=lora_rank) / "epoch-1"
    lists = [{"instruction": p["prompt"], "chosen": [p["chosen"], "1"], "rejected": [p["rejected"]]} for p in PAIRS]
    reward_model = (
        fit("reward", "reward", lists, ckpt_dir=policy, reward_pooling="mean", lora_rank=lora_rank) / "epoch-1"
    )
    result = train(actor_ckpt_dir=policy, reward_model_ckpt_dir=reward_model)
    assert json.loads((result.log_dir / "config.json").read_text())["reward_pooling"] == "mean"
    assert abs(result.metrics[0]["kl"]) < 1e-6
    assert main(["export", f"--ckpt_dir={reward_model}", f"--out_dir={tmp_path}/exported", "--format=meta"]) == 0
    again = train(actor_ckpt_dir=policy, reward_model_ckpt_dir=tmp_path / "exported")
    assert again.metrics[0]["reward_mean"] == pytest.approx(result.metrics[0]["reward_mean"], abs=1e-4)


@pytest.mark.parametrize("command", ["sft", "reward"])
def test_a_run_that_was_stopped_ends_as_an_unbroken_one(fit, monkeypatch, capsys, command):
    flags = {"epochs": 2, "save_every": 2, "lr_schedule": "cosine", "lr_warmup_steps": 1, "label_file": True}
    step = TrainableModel.step
    steps = iter(range(99))

    def step_or_stop(*arguments):
        if next(steps) == 4:
            raise Stopped(Cause.SIGINT)
        return step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TrainableModel, "step", step_or_stop)
        fit(command, status=130, **flags)
    assert "2 of 4 rounds are saved" in capsys.readouterr().err
    fit(command, status=2, **flags, lr=1)
    assert "--lr was 0.003 and is now 1.0" in capsys.readouterr().err
    fit(command, status=2, **flags, max_batch_size=2, allow_changes="max_batch_size")
    assert re.search("--allow_changes should name some of .*, lr, ", capsys.readouterr().err)
    assert_identical_runs(fit(command, **flags), fit(command, "unbroken", **flags))


def test_two_ranks_train_as_one(fit, tmp_path):
    """The ranks are tensor parallel for `rota sft`, and data parallel for `rota reward`."""
    lines = [
        fit("sft", "sft", words=True),
        fit("reward", "reward", words=True, tensor_parallel_size=1, max_batch_size=3),
    ]
    (script := tmp_path / "both.py").write_text(f"from rota.cli.main import main\nassert not any(map(main, {lines}))")
    succeed(script, ranks=2, fork=True)
    for command, flags in ("sft", {}), ("reward", {"max_batch_size": 3}):
        alone, start = fit(command, f"{command}-1", **flags), fit(command, f"{command}-0", lr=0)
        assert_same_training(*(folder / "epoch-1" for folder in (tmp_path / command, alone, start)))


def test_what_is_too_long_is_named_and_left_out(fit, capsys):
    fit("sft", records=[*DEMONSTRATIONS, {"instruction": "What", "output": "1 + " * 30}], max_seq_len=30)
    said = capsys.readouterr()
    assert "out.jsonl, line 11" in said.err
    assert "10 records" in said.out
    fit("sft", "other", max_seq_len=3, status=2)
    assert "Every record is longer than 3 tokens" in capsys.readouterr().err


def test_no_folder_of_another_command_or_model_is_written_into(fit, tmp_path, actor_dir, capsys):
    fit("sft")
    fit("reward", status=2)
    assert "holds a run of `rota sft`. Choose another --save_dir" in capsys.readouterr().err
    model = shutil.copytree(actor_dir, tmp_path / "model")
    fit("sft", "model", ckpt_dir=model, status=2)
    assert f"--save_dir {model} would write into" in capsys.readouterr().err
