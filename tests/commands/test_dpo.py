"""`rota dpo`, against stock PEFT and transformers."""

import json
import math
from itertools import count

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rota.cli.main import main
from rota.config.resolve import resolve
from rota.config.supervised import DpoConfig
from rota.engine.base_model import Base
from rota.engine.model import TrainableModel
from rota.stopping import Cause, Stopped
from rota.trainer.supervised.dpo import DpoTask
from rota.trainer.supervised.plan import make_supervised_plan
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    EOS,
    hf_tokenizer,
    llama,
    questions,
    read_lines,
    save,
    with_lora,
    write_lines,
)
from tests.support.launch import succeed
from tests.support.models import their_logprobs
from tests.support.one_step import STEP_SIZE, gradient_descent
from tests.support.runs import assert_identical_runs, assert_same_training


def make_pairs(size, start=0):
    return [
        {"prompt": q["instruction"], "chosen": f"The answer is {q['label']}.", "rejected": "What is" + " +" * (n % 7)}
        for n, q in enumerate(questions(size, start))
    ]


PAIRS = make_pairs(10)


@pytest.fixture
def command(tmp_path, actor_dir):
    """Return the words of a short run into the folder `name`."""

    def words(name="out", records=PAIRS, held_out=None, **flags):
        defaults = {
            "ckpt_dir": actor_dir,
            "train_file": write_lines(tmp_path / f"{name}.jsonl", records),
            "label_file": held_out and write_lines(tmp_path / f"{name}-held-out.jsonl", held_out),
            "save_dir": tmp_path / name,
            "max_batch_size": 4,
            "lr": 3e-3,
            "device": "cpu",
        }
        return ["dpo", *(f"--{flag}={value}" for flag, value in (defaults | flags).items())]

    return words


@pytest.fixture
def dpo(command, tmp_path):
    """Run the command, and return its save_dir."""

    def run(name="out", *, status=0, **flags):
        assert main(command(name, **flags)) == status
        return tmp_path / name

    return run


@pytest.fixture
def adapter_dir(tmp_path, actor_dir):
    return save(tmp_path / "adapter", with_lora(llama(), actor_dir))


def summed_logprobs(model, tokenizer, prompt, responses):
    ids = tokenizer(prompt).input_ids
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True).input_ids
    encoded = [[*tokenizer(text, add_special_tokens=False).input_ids, EOS] for text in responses]
    return torch.stack([their_logprobs(model, ids, response).double().sum() for response in encoded])


def expected_metrics(policy, reference, tokenizer, pairs, beta):
    def logprobs(model):
        rows = [summed_logprobs(model, tokenizer, p["prompt"], [p["chosen"], p["rejected"]]) for p in pairs]
        return torch.stack(rows).T

    ours = logprobs(policy)
    chosen, rejected = beta * (ours - logprobs(reference).detach())
    return {
        "loss": -(chosen - rejected).sigmoid().log().mean(),
        "pair_accuracy": (chosen > rejected).double().mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
        "logprob_accuracy": (ours[0] > ours[1]).double().mean(),
    }


def load_policy(folder):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(llama(), folder, is_trainable=True).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def assert_metrics(line, expected):
    assert {key: line[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, abs=1e-5)


@pytest.mark.parametrize("start", ["fresh adapter", "loaded adapter", "all weights", "chat template"])
def test_the_loss_and_the_gradient_are_those_of_the_formula(dpo, tmp_path, actor_dir, adapter_dir, start):
    """The second step is the one that is compared, since by then the policy differs from its reference."""
    chat_dir = save(tmp_path / "chat", llama(), hf_tokenizer(CHAT_TEMPLATE))
    flags = {
        "fresh adapter": {},
        "loaded adapter": {"ckpt_dir": adapter_dir},
        "all weights": {"lora_rank": 0},
        "chat template": {"ckpt_dir": chat_dir},
    }[start]

    with gradient_descent():
        out = dpo(held_out=PAIRS, beta=0.05, max_batch_size=10, epochs=2, max_micro_tokens=70, **flags)

    policy = load_policy(out / "epoch-1")
    reference = load_policy(adapter_dir) if start == "loaded adapter" else llama()
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_dir if start == "chat template" else actor_dir)
    expected = expected_metrics(policy, reference, tokenizer, PAIRS, beta=0.05)
    assert abs(expected["loss"].item() - math.log(2)) > 0.01
    assert_metrics(read_lines(out / "evaluations.jsonl")[1], expected)
    del expected["logprob_accuracy"]
    second_step = read_lines(out / "metrics.jsonl")[1]
    assert_metrics(second_step, expected)

    expected["loss"].backward()
    trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
    norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
    assert second_step["grad_norm"] == pytest.approx(norm.item(), abs=1e-5)
    after = dict(load_policy(out / "epoch-2").named_parameters())
    for name, weight in trained.items():
        torch.testing.assert_close((weight - after[name]) / STEP_SIZE, weight.grad, atol=1e-5, rtol=0)


def test_the_first_step_has_the_formulas_gradient(dpo, actor_dir, adapter_dir):
    (line,) = read_lines(dpo(ckpt_dir=adapter_dir, max_batch_size=10) / "metrics.jsonl")
    policy = load_policy(adapter_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(actor_dir)
    expected_metrics(policy, policy, tokenizer, PAIRS, beta=0.1)["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    assert line["grad_norm"] == pytest.approx(norm.item(), abs=1e-5)


@pytest.mark.parametrize("flags", [{}, {"dtype": "bf16"}, {"lora_rank": 0}, {"quant_bits": 8}], ids=str)
def test_rounding_decides_no_tie_before_the_policy_has_moved(dpo, flags):
    out = dpo(held_out=PAIRS, lr=0, save_every=1, max_micro_tokens=50, **flags)
    for line in read_lines(out / "metrics.jsonl") + read_lines(out / "evaluations.jsonl"):
        assert (line["pair_accuracy"], line["chosen_reward"], line["rejected_reward"]) == (0.5, 0, 0)
        assert line["loss"] == pytest.approx(math.log(2))


def test_held_out_accuracy_rises_and_other_commands_take_the_result(dpo, train, tmp_path, capsys):
    out = dpo(records=make_pairs(24), held_out=make_pairs(20, start=24), epochs=2)
    first, *_, last = read_lines(out / "evaluations.jsonl")
    assert (first["pair_accuracy"], last["pair_accuracy"]) == (0.5, 1)
    assert first["logprob_accuracy_high"] < last["logprob_accuracy_low"]
    assert last["chosen_reward"] > last["rejected_reward"]
    assert f"accuracy by log-probability {last['logprob_accuracy']:.1%}" in capsys.readouterr().out

    policy = out / "epoch-2"
    assert abs(train(actor_ckpt_dir=policy).metrics[0]["kl"]) < 1e-6
    assert main(["export", f"--ckpt_dir={policy}", f"--out_dir={tmp_path}/merged", "--format=hf"]) == 0
    labels = write_lines(tmp_path / "labels.jsonl", questions(2))
    grading = ["--task=gsm8k", f"--label_file={labels}", f"--log_dir={tmp_path}/graded", "--max_new_tokens=4"]
    assert main(["evaluate", f"--ckpt_dir={policy}", "--device=cpu", *grading]) == 0


def test_a_held_out_record_counts_once_however_many_responses_it_has(dpo, actor_dir):
    many = {"prompt": "What is 9 + 9?", "chosen": ["The answer is 18.", "18"], "rejected": ["What", "is 1 + 1", "+ +"]}
    out = dpo(records=[*PAIRS, many], held_out=[many, PAIRS[0]])
    every_pair = [many | {"chosen": good, "rejected": bad} for good in many["chosen"] for bad in many["rejected"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(actor_dir)
    expected = expected_metrics(load_policy(out / "epoch-1"), llama(), tokenizer, every_pair + [PAIRS[0]] * 6, 0.1)
    assert_metrics(read_lines(out / "evaluations.jsonl")[-1], expected)


@pytest.mark.parametrize(("lora_rank", "expected"), [(4, 1), (0, 2)])
def test_the_reference_shares_the_base_or_is_loaded_once_in_each_round(dpo, monkeypatch, lora_rank, expected):
    load = Base.load
    loads = []
    monkeypatch.setattr(Base, "load", lambda base, device: (loads.append(base), load(base, device)))
    dpo(lora_rank=lora_rank, epochs=2, held_out=PAIRS)  # two rounds of three steps, and three evaluations
    assert len(loads) == expected


def test_the_budgets_count_the_reference(tmp_path, actor_dir):
    flags = {"ckpt_dir": actor_dir, "train_file": PAIRS, "save_dir": tmp_path / "out", "lora_rank": 0, "device": "cpu"}
    policy, reference = make_supervised_plan(resolve(DpoConfig, flags), DpoTask).workload().footprints(1)
    assert (policy.weights, reference.weights) == (0, 4 * llama().num_parameters())


@pytest.mark.parametrize("start", ["loaded adapter", "all weights"])
def test_a_run_that_was_stopped_ends_as_an_unbroken_one(dpo, adapter_dir, monkeypatch, capsys, start):
    flags = {"epochs": 2, "save_every": 2, "lr_schedule": "cosine", "held_out": make_pairs(5, start=10)}
    flags |= {"ckpt_dir": adapter_dir} if start == "loaded adapter" else {"lora_rank": 0}
    step = TrainableModel.step
    steps = count()

    def step_or_stop(*arguments):
        if next(steps) == 4:
            raise Stopped(Cause.SIGINT)
        return step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TrainableModel, "step", step_or_stop)
        dpo(status=130, **flags)
    assert "2 of 4 rounds are saved" in capsys.readouterr().err
    dpo(status=2, beta=0.5, **flags)
    assert "--beta was 0.1 and is now 0.5" in capsys.readouterr().err
    assert_identical_runs(dpo(**flags), dpo("unbroken", **flags))


def test_two_ranks_train_as_one(dpo, command, tmp_path):
    """The last minibatch has one pair, which leaves a replica idle."""
    flags = {"max_batch_size": 3, "held_out": make_pairs(5, start=10)}
    layouts = {"data": {"tensor_parallel_size": 1}, "tensor": {"tensor_parallel_size": 2}}
    lines = [
        command(f"{layout}-{rank}", lora_rank=rank, **flags, **sizes)
        for layout, sizes in layouts.items()
        for rank in (4, 0)
    ]
    script = tmp_path / "all.py"
    script.write_text(f"from rota.cli.main import main\nassert not any(map(main, {lines}))")
    succeed(script, ranks=2, fork=True)

    for rank in 4, 0:
        alone = dpo(f"alone-{rank}", lora_rank=rank, **flags)
        for layout in layouts:
            together = tmp_path / f"{layout}-{rank}"
            for file in "metrics.jsonl", "evaluations.jsonl":
                for ours, theirs in zip(read_lines(together / file), read_lines(alone / file), strict=True):
                    keys = theirs.keys() - {"seconds", "peak_memory_mb"}
                    assert {k: ours[k] for k in keys} == pytest.approx({k: theirs[k] for k in keys}, abs=1e-3)
    start = dpo("start", lora_rank=4, lr=0)
    for layout in layouts:
        assert_same_training(*(run / "epoch-1" for run in (tmp_path / f"{layout}-4", tmp_path / "alone-4", start)))
        ours, theirs = (load_file(tmp_path / f"{run}-0/epoch-1/model.safetensors") for run in (layout, "alone"))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("lora_rank", "lr"), [(16, 1e-5), (0, 1e-6)])
def test_the_defaults(dpo, lora_rank, lr):
    settings = json.loads((dpo(lora_rank=lora_rank, lr=None) / "config.json").read_text())
    assert (settings["lr"], settings["beta"]) == (lr, 0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"beta": 0}, "--beta should be greater than 0"),
        ({"beta": "nan"}, "--beta should be a finite number"),
        ({"reward_pooling": "last"}, "There is no flag --reward_pooling"),
        ({"lora_rank": 0, "quant_bits": 8}, "would quantise only the reference"),
        ({"records": [{"prompt": "What", "completion": "is"}]}, "line 1: the record needs a chosen and a rejected"),
        ({"records": [{"prompt": "What", "chosen": "is", "rejected": "is"}]}, "holds no record to learn from"),
        ({"max_seq_len": 3}, "Every record is longer than 3 tokens"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(dpo, capsys, flags, message):
    assert not dpo(status=2, **flags).exists()
    assert message in capsys.readouterr().err


def test_a_reward_model_and_the_folder_of_another_command_are_refused(dpo, command, reward_dir, capsys):
    dpo(ckpt_dir=reward_dir, status=2)
    assert "Give a language model, not a critic or reward model" in capsys.readouterr().err
    assert main(["reward", *command()[1:]]) == 0
    dpo(status=2)
    assert "holds a run of `rota reward`" in capsys.readouterr().err


def test_the_help_names_the_command_and_its_flags(capsys):
    assert main(["--help"]) == 0
    assert "rota dpo " in capsys.readouterr().out
    assert main(["dpo", "--help"]) == 0
    text = capsys.readouterr().out
    assert "--beta" in text
    assert "Default: 1e-5 with LoRA, and 1e-6 if all weights are trained." in text
    assert "--reward_pooling" not in text
