"""The programs in examples/, on a tiny model."""

import re
import runpy

import peft
import pytest
import torch

import rota
from tests.support import checkpoints
from tests.support.launch import ROOT, succeed
from tests.support.runs import assert_same_training, flat_adapter

EXAMPLES = ROOT / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(scope="module")
def untrained(actor_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    example("grpo")["main"](actor_dir, folder, rounds=0)
    return folder


def mean_rewards(printed):
    return [float(line.split("reward is ")[1].split()[0].rstrip(".,")) for line in printed.splitlines()]


def test_the_grpo_example_gives_the_adapter_of_the_command(actor_dir, tmp_path, untrained):
    grpo = example("grpo")
    grpo["main"](actor_dir, tmp_path / "example", rounds=3)
    result = rota.train(
        actor_ckpt_dir=actor_dir,
        train_file=[{"instruction": question} for question in grpo["ANSWERS"]],
        reward_fn=lambda prompts, responses, records: list(map(grpo["reward"], prompts, responses)),
        log_dir=tmp_path / "command",
        algorithm="grpo",
        epochs=3,
        samples_per_prompt=8,
        max_new_tokens=24,
        max_batch_size=32,
        inner_epochs=1,
        kl_coef=0,
        lr=3e-4,
    )
    assert_same_training(tmp_path / "example", result.actor_dir, untrained, tolerance=1e-3)


@pytest.mark.parametrize(("name", "adapter"), [("grpo", "."), ("ppo", "actor")])
def test_a_loop_raises_its_reward_and_saves_an_adapter_for_peft(actor_dir, tmp_path, capsys, name, adapter):
    example(name)["main"](actor_dir, tmp_path / "out", rounds=40, lr=5e-3)  # random weights need a higher rate
    rewards = mean_rewards(capsys.readouterr().out)
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    model = peft.PeftModel.from_pretrained(checkpoints.llama(), tmp_path / "out" / adapter)
    assert all(parameter.any() for key, parameter in model.named_parameters() if "lora_B" in key)


def test_the_custom_loss_and_its_callback_log_their_metrics(actor_dir, tmp_path, untrained):
    example("custom_loss")["main"](actor_dir, tmp_path, rounds=2)
    lines = checkpoints.read_lines(tmp_path / "metrics.jsonl")
    assert len(lines) == 2
    assert all(0 <= line["above_upper_bound"] <= 1 < line["mean_length"] <= 24 for line in lines)
    assert not torch.equal(flat_adapter(tmp_path / "actor/latest"), flat_adapter(untrained))


@pytest.mark.parametrize(("name", "adapter"), [("ppo", "actor"), ("custom_loss", "actor/latest")])
def test_two_ranks_train_as_one_does(actor_dir, tmp_path, untrained, name, adapter):
    example(name)["main"](actor_dir, tmp_path / "one", rounds=2)
    succeed(EXAMPLES / f"{name}.py", "--model", actor_dir, "--out", tmp_path / "two", "--rounds", 2, ranks=2, fork=True)
    assert_same_training(tmp_path / "two" / adapter, tmp_path / "one" / adapter, untrained)


def test_the_script_from_trl_gets_a_curve_for_each_of_its_five_functions(tmp_path):
    tokenizer = checkpoints.hf_tokenizer(checkpoints.CHAT_TEMPLATE)
    script = example("from_trl")
    script["main"](checkpoints.save(tmp_path / "chat", checkpoints.llama(), tokenizer), tmp_path / "run", steps=2)
    page = (tmp_path / "run" / "report.html").read_text()
    assert len(script["REWARD_FUNCS"]) == 5
    assert all(f'aria-label="{function.__name__} by round' in page for function in script["REWARD_FUNCS"])


def test_a_player_who_heads_for_the_goal_always_wins_the_elevator():
    for seed in range(20):
        env = example("elevator")["Elevator"]()
        goal, floor = map(int, re.findall(r"\d", env.reset({}, seed))[-2:])
        for turn in range(1, 13):
            observation, _, done, _, info = env.step(" up" if floor < goal else " down")
            floor = int(observation)
            assert done == (turn == 12)
        assert info["success"]


def test_the_calculator_does_arithmetic_and_nothing_else():
    calculator = example("calculator")["calculator"]
    assert calculator(" (8090 + 880) * -722 - 1 / 2") == -6476340.5
    for expression in "9 ** 9", "open('x')", "'a' * 3":
        with pytest.raises(ValueError, match="is not arithmetic"):
            calculator(expression)
