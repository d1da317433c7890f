"""Real workers on one shared Ray instance."""

import json
import os
import re
import threading
import time
from pathlib import Path
from statistics import fmean
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import save_file

import rota
from rota import RotaError
from rota.checkpointing.snapshot import Snapshot
from rota.checkpointing.state import SavedState
from rota.config.colossal import detached_job
from rota.engine.saving import Provenance
from rota.ray_backend.buffer import RolloutRequest
from rota.ray_backend.rollout_worker import unpack
from rota.ray_backend.worker import WorkerInit
from rota.rewards.scaling import RewardScale
from rota.trainer.plan import make_plan
from tests.support import hooks
from tests.support.checkpoints import llama, questions, read_lines, save
from tests.support.environments import Endless
from tests.support.families import FAMILIES, tiny
from tests.support.gptq import gptq_state, wide_llama
from tests.support.judge_server import judge_server
from tests.support.launch import NO_DNS, descendants, is_running, network_addresses, succeed
from tests.support.models import assert_close, their_logprobs
from tests.support.recent_families import recent_model
from tests.support.runs import all_responses, assert_same_training, flat_adapter, rollouts
from tests.support.shared_head import saved_head, their_shared_values

pytestmark = pytest.mark.usefixtures("ray_instance")

STRATEGIES = ["ddp", "zero2", "zero2_cpu", "fsdp", "fsdp_cpu"]


def assert_trains_as_the_sequential_loop(result, flags):
    expected = rota.train(**flags | {"log_dir": result.log_dir.with_name("sequential")})
    start = rota.train(**flags | {"log_dir": result.log_dir.with_name("start"), "lr": 0})
    assert all_responses(result.log_dir) == all_responses(expected.log_dir)
    for folder in ["actor_dir", "critic_dir"] if expected.critic_dir else ["actor_dir"]:
        assert_same_training(*(getattr(run, folder) for run in (result, expected, start)), tolerance=1e-3)
    return expected


def test_workers_get_a_generators_records_template_variables_and_stop_strings(flags, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ bos_token }}{{ topic }} {{ messages[-1].content }}")
    flags |= {"chat_template": tmp_path / "chat.jinja", "chat_template_kwargs": {"topic": "12"}}
    flags |= {"stop": ["1", "s"], "min_p": 0.2}
    result = rota.detached(**flags | {"train_file": (record for record in questions(14))}, max_staleness=0)
    assert_trains_as_the_sequential_loop(result, flags)
    assert any(row["finished"] and row["output"].endswith(("1", "s")) for row in rollouts(result.log_dir))


def test_workers_play_episodes_as_the_sequential_loop_does(flags):
    flags |= {"env": Endless, "max_turns": 3, "reward_fn": None, "train_file": None, "label_file": "seeds:2"}
    flags |= {"max_rounds": 2, "max_new_tokens": 3, "discount_by": "turn", "gamma": 0.5}
    result = rota.detached(**flags, max_staleness=0)
    assert_trains_as_the_sequential_loop(result, flags)
    assert [line["turns"] for line in (*result.metrics, *result.evaluations)] == [3] * 4


def test_one_maker_and_one_trainer_without_staleness_are_the_sequential_loop(flags, tmp_path, capsys):
    """The critic comes with a head, which the first round rescales after the maker has used it."""
    reward_model = save(tmp_path / "reward", llama(seed=2, classifier=True))
    flags |= {"reward_model_ckpt_dir": reward_model, "label_file": questions(2, 40), "task": "gsm8k", "eval_every": 2}

    def reward_fn_of_the_driver(*arguments):  # a closure, which the maker must get by value
        return hooks.count_digits(*arguments)

    flags["reward_fn"] = reward_fn_of_the_driver
    result = rota.detached(
        **flags,
        max_staleness=0,
        worker_env="JUDGE_PASSPHRASE",
        trainer_callbacks=[hooks.CallRecorder(tmp_path, "trainer")],
        maker_callbacks=[hooks.CallRecorder(tmp_path, "maker")],
    )
    said = capsys.readouterr().out
    expected = assert_trains_as_the_sequential_loop(result, flags)
    assert result.evaluations == expected.evaluations
    for ours, theirs in zip(result.metrics, expected.metrics, strict=True):
        numbers = {
            key: value for key, value in theirs.items() if isinstance(value, float | int) and "memory" not in key
        }
        assert len(numbers) > 20
        assert {key: ours[key] for key in numbers} == pytest.approx(numbers, rel=1e-3, abs=1e-5)
    assert set(os.listdir(result.log_dir)) - set(os.listdir(expected.log_dir)) == {"performance.json"}  # noqa: PTH208

    def episode(steps):
        epoch = f"epoch_start {'batch_start batch_end ' * steps}epoch_end "
        return f"episode_start {epoch * 2}update_start update_end episode_end round_end "

    assert (tmp_path / "trainer.calls").read_text() == f"fit_start {episode(2) * 3}fit_end "
    batch = "batch_start make_experience_start make_experience_end send_start send_end batch_end "
    assert (tmp_path / "maker.calls").read_text() == f"loop_start {batch * 3}loop_end "

    env = json.loads((tmp_path / "maker.json").read_text())["env"]
    assert [name for name, value in env.items() if value == "swordfish"] == ["JUDGE_PASSPHRASE"]
    assert "swordfish" not in json.loads((tmp_path / "maker.json").read_text())["runtime_env"]
    assert env["HOME"] == str(Path.home())

    assert result.performance["samples"] == 14
    assert sum(result.performance["trainer_time"].values()) == pytest.approx(1)
    assert re.search(r"14 samples in .* samples per second, .* TFLOPS per device\n.*making.*sending", said)


def test_a_maker_that_is_killed_comes_back_with_the_current_weights_and_no_sample_is_lost(flags, tmp_path, capsys):
    """Two makers and one trainer. Each round is an epoch, so that every version is saved."""
    flags |= {"train_file": questions(4), "epochs": 5, "samples_per_prompt": 2, "algorithm": "grpo"}
    result = rota.detached(**flags, num_makers=2, maker_callbacks=[hooks.KillsAMaker(tmp_path / "killed")])
    assert re.search(r"maker[01] died.* starts again", capsys.readouterr().err)
    assert result.critic_dir is None
    assert max(line["staleness_max"] for line in result.metrics) == 1
    versions = [
        llama(),
        *(peft.PeftModel.from_pretrained(llama(), result.actor_dir.with_name(f"epoch-{k}")) for k in "1234"),
    ]
    for number in range(1, 6):
        rows = rollouts(result.log_dir, number)
        assert [row["index"] for row in rows] == [0, 0, 1, 1, 2, 2, 3, 3]
        for row in rows:
            assert 0 <= number - 1 - row["version"] <= 1
            expected = their_logprobs(versions[row["version"]], row["prompt_ids"], row["response_ids"])
            assert_close(torch.tensor(row["logprobs"]), expected)


def test_colossalchats_benchmark_joins_a_cluster_runs_on_two_configs_and_leaves_no_files(tmp_path, monkeypatch):
    import ray

    tiny("opt").config.save_pretrained(tmp_path / "opt")
    tiny("gpt2", vocab_size=50, n_positions=16).config.save_pretrained(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    words = "--pretrain opt --model opt --critic_pretrain gpt2 --critic_model gpt2 --experience_steps 3 --debug"
    address = ray.get_runtime_context().gcs_address
    said = succeed("-m", "rota", "detached", *words.split(), "--device=cpu", f"--ray_address={address}").stdout
    assert f"on the cluster at {address}" in said
    assert "This is a throughput benchmark" in said
    assert re.findall(r"^round (\d)/2 .* length (\S+)", said, re.MULTILINE) == [("1", "8.0"), ("2", "8.0")]
    assert "maker0 sent batch 2 of round 1" in said
    assert "Performance summary: 24 samples" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpt2", "opt"]


def test_a_killed_trainer_ends_the_job_and_the_run_resumes_on_other_workers(flags, tmp_path):
    """One maker and two trainers, and then two of each under another strategy."""
    workers = {"num_trainers": 2, "max_staleness": 0}
    with pytest.raises(RotaError, match=r"trainer[01] died.* 1 of 3 rounds are saved.*Run the same command again"):
        rota.detached(**flags, **workers, trainer_strategy="zero2", trainer_callbacks=[hooks.KillsATrainer(tmp_path)])
    pids = [int(file.name.removeprefix("pid-")) for file in tmp_path.glob("pid-*")]
    deadline = time.monotonic() + 10
    assert len(pids) == 2
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    first = read_lines(flags["log_dir"] / "metrics.jsonl")
    result = rota.detached(**flags, **workers, num_makers=2, trainer_strategy="colossalai_gemini")
    assert result.metrics[:1] == first
    assert result.performance["samples"] == 9
    assert_trains_as_the_sequential_loop(result, flags)


def test_a_users_loss_and_advantage_function_train_as_in_the_sequential_loop(flags):
    flags |= {"kl_coef": 0}
    functions = {"loss_fn": hooks.weighted_likelihood, "advantage_fn": f"{hooks.__file__}:reward_plus_one"}
    result = rota.detached(**flags, **functions, max_staleness=0)
    expected = assert_trains_as_the_sequential_loop(result, flags | functions)

    start = flat_adapter(result.log_dir.with_name("start") / "actor" / "epoch-1")
    default = flat_adapter(rota.train(**flags | {"log_dir": result.log_dir.with_name("default")}).actor_dir)
    assert (flat_adapter(result.actor_dir) - default).norm() > 0.1 * (default - start).norm()

    lines = read_lines(result.log_dir / "metrics.jsonl")
    assert len(lines) == len(expected.metrics) == 3
    for line in lines:
        advantages = [row["reward"] + 1 for row in rollouts(result.log_dir, line["round"]) for _ in row["response_ids"]]
        assert line["advantage"] == pytest.approx(fmean(advantages))


def test_dynamic_sampling_functions_and_a_judge_train_as_in_the_sequential_loop(flags, monkeypatch):
    monkeypatch.setenv("LATE_KEY", "sk-late")  # after Ray has started
    with judge_server() as judge:
        flags |= hooks.MIXED_DAPO | judge.flags | {"judge_key_env": "LATE_KEY"}
        result = rota.detached(**flags, max_staleness=0)
        assert {request.authorization for request in judge.requests} == {"Bearer sk-late"}
        expected = assert_trains_as_the_sequential_loop(result, flags)
    for key in "samples", "trained_samples", "failed_samples", "reward_has_a_seven", "reward_judge", "constant":
        assert [line[key] for line in result.metrics] == [line[key] for line in expected.metrics]


def test_distillation_trains_as_in_the_sequential_loop(flags, tmp_path):
    teacher = save(tmp_path / "teacher", llama(seed=5, hidden_size=16))
    flags |= {"algorithm": "distill", "teacher_ckpt_dir": teacher, "reward_fn": None}
    assert_trains_as_the_sequential_loop(rota.detached(**flags, max_staleness=0), flags)


def test_a_callback_adds_a_metric_and_stops_the_run_which_the_same_call_resumes(flags):
    """The maker runs a round ahead, so its next batch is under way when the run stops."""
    stopped = rota.detached(**flags, callbacks=[hooks.StopsAfterRound(1)])
    assert (stopped.finished, len(stopped.metrics), stopped.actor_dir.name) == (False, 1, "latest")
    assert (stopped.actor_dir / "adapter_model.safetensors").is_file()

    resumed = rota.detached(**flags, callbacks=[hooks.StopsAfterRound(1)])
    assert (resumed.finished, resumed.metrics[:1], resumed.performance["samples"]) == (True, stopped.metrics, 9)
    lengths = [fmean(len(row["response_ids"]) for row in rollouts(resumed.log_dir, number)) for number in (1, 2, 3)]
    assert [line["length"] for line in read_lines(resumed.log_dir / "metrics.jsonl")] == pytest.approx(lengths)


@pytest.fixture(scope="module")
def workers(ray_instance):
    """Start two trainers and a maker, which the tests prepare for one plan after another."""
    from rota.ray_backend.worker_group import start_workers

    job = detached_job({"actor_ckpt_dir": "a", "train_file": "t", "log_dir": "l", "task": "gsm8k", "num_trainers": 2})
    config = job.config.model_copy(update={"device": "cpu", "worker_env": list(NO_DNS)})
    with mock.patch.dict(os.environ, NO_DNS), start_workers(config) as workers:
        workers.connect_trainers()
        yield workers


class SampledRound:
    """One round's samples, on which the trainers can train again and again."""

    def __init__(self, workers, flags):
        self.workers = workers
        self.plan = make_plan(detached_job(flags).config)
        self.init = WorkerInit(self.plan, Path.cwd())
        self.start = self.prepare("naive", "start")
        workers.wait_for([workers.call("maker0", "prepare", self.init)])
        request = RolloutRequest(1, 0, self.plan.round_prompts(1))
        self.batches = workers.wait_for([workers.call("maker0", "collect", request, 0, workers.fetcher(self.start))])

    def prepare(self, strategy, name, rounds=0):
        from rota.ray_backend.training_worker import Saving

        self.state = SavedState(self.plan.paths.log_dir / name)
        self.state.folder.mkdir(parents=True, exist_ok=True)
        saving = Saving(self.state, Provenance("run", self.plan.prompt_format, {}, [2]))
        return self.on_trainers("prepare", self.init, strategy, saving, rounds, RewardScale())

    def train(self, number=1):
        """Train on the samples, and return each model's saved weights and Adam moments."""
        self.on_trainers("train", number, self.batches, self.plan.config.kl_coef, True)
        folder = self.state.unfinished_dir(number).rename(self.state.round_dir(number))
        saved = {model: Snapshot.read(folder / model, c.base) for model, c in self.plan.sources.trainable.items()}
        return {model: snapshot.adapter.tensors() | snapshot.optimizer_state for model, snapshot in saved.items()}

    def on_trainers(self, method, *arguments):
        calls = [self.workers.call(name, method, *arguments, returns_weights=True) for name in self.workers.trainers]
        self.workers.wait_for(calls)
        return calls[0].weights


# The replicas get unequally many micro-batches, and one gets nothing of the last minibatch.
UNEVEN = {"rollout_size": 6, "max_batch_size": 5, "inner_epochs": 1, "max_micro_tokens": 20, "first_round_lr_scale": 1}


@pytest.mark.parametrize(
    ("weights", "strategies"),
    [
        ({"lora_rank": 3}, STRATEGIES),
        ({"lora_rank": 0}, STRATEGIES),
        ({"lora_rank": 3, "quant_bits": 8, "recompute": "on", "entropy_coef": 0.1}, ["fsdp"]),
        ({"lora_rank": 3, "critic": "shared", "critic_lr": 3e-4, "critic_warmup_rounds": 1}, STRATEGIES),
        ({"lora_rank": 3, "family": "lfm2", "recompute": "on"}, ["ddp", "fsdp"]),
        ({"lora_rank": 0, "family": "qwen3_moe"}, ["ddp", "zero2", "fsdp"]),
    ],
    ids=["LoRA", "all weights", "quantised and recomputing", "shared critic", "a hybrid", "a mixture of experts"],
)
def test_each_strategy_gives_the_plain_ones_update(workers, flags, tmp_path, light_actor, weights, strategies):
    """Each strategy resumes from the round that it has saved, so that its Adam moments are checked too."""
    if family := weights.pop("family", None):
        flags |= {"actor_ckpt_dir": save(tmp_path / family, recent_model(family)), "tokenizer_path": light_actor}
    sampled = SampledRound(workers, flags | UNEVEN | weights | {"lr": 1e-4})
    results = {}
    for strategy in "naive", *strategies:
        sampled.prepare(strategy, strategy)
        first = sampled.train(1)
        sampled.prepare(strategy, strategy, rounds=1)
        results[strategy] = first, sampled.train(2)
    first, second = results.pop("naive")
    for model in first:
        assert (
            max(
                (second[model][name] - tensor).abs().max()
                for name, tensor in first[model].items()
                if name.endswith(("lora_b", "weight"))
            )
            > 1e-4
        )
    for found in results.values():
        assert_close(found, (first, second), 1e-5)


def test_a_shared_value_head_reaches_the_maker(workers, flags):
    sampled = SampledRound(workers, flags | {"critic": "shared", "critic_lr": 1e-2})
    sampled.prepare("naive", "run")
    update = sampled.on_trainers("train", 1, sampled.batches, 0.0, True)
    request = RolloutRequest(2, 0, sampled.plan.round_prompts(2))
    batches = workers.wait_for([workers.call("maker0", "collect", request, 1, workers.fetcher(update))])
    actor_dir = sampled.state.unfinished_dir(1) / "actor"
    model = peft.PeftModel.from_pretrained(llama(), actor_dir)
    for rollout in unpack(batches):
        t = rollout.trajectory
        assert rollout.values.all()
        assert_close(rollout.values, their_shared_values(model, saved_head(actor_dir), t.prompt_ids, t.response_ids))


@pytest.mark.parametrize(("at", "family"), list(enumerate(FAMILIES)))
def test_every_family_trains_beside_a_critic_of_another(workers, flags, tmp_path, light_actor, at, family):
    other = list(FAMILIES)[at - 2]
    flags |= {"actor_ckpt_dir": save(tmp_path / family, tiny(family)), "tokenizer_path": light_actor}
    flags |= {"critic_ckpt_dir": save(tmp_path / other, tiny(other)), "lora_rank": 3 * (at % 2)}
    assert_one_step_is_the_sequential_loops(workers, flags)


def test_the_reference_may_be_a_gptq_file(workers, flags, tmp_path, light_actor):
    flags |= {"actor_ckpt_dir": save(tmp_path / "wide", wide_llama()), "tokenizer_path": light_actor, "lora_rank": 0}
    save_file(gptq_state(wide_llama(), 4, 32), file := tmp_path / "reference.safetensors")
    assert assert_one_step_is_the_sequential_loops(workers, flags | {"initial_model_quant_ckpt": file})["kl"] > 0.1


def assert_one_step_is_the_sequential_loops(workers, flags):
    """Compare the gradients of the trainers and of `rota.train`. After one step, Adam's mean is a tenth of them."""
    flags |= {"train_file": questions(3), "inner_epochs": 1}
    sampled = SampledRound(workers, flags)
    found = sampled.train()
    expected = rota.train(**flags | {"log_dir": flags["log_dir"].with_name("sequential")})
    for model, checkpoint in sampled.plan.sources.trainable.items():
        moments = Snapshot.read(getattr(expected, f"{model}_dir"), checkpoint.base).optimizer_state
        means = {name: tensor for name, tensor in moments.items() if name.endswith("exp_avg")}
        assert max(tensor.abs().max() for tensor in means.values()) > 1e-4
        assert_close({name: found[model][name] for name in means}, means, 1e-6)
    return expected.metrics[0]


def test_trainers_that_are_spread_over_machines_meet_at_the_first_ones_address(workers, flags, monkeypatch):
    import ray

    def leave_group(_):
        torch.distributed.destroy_process_group()  # noqa: TID251

    workers.wait_for([workers.call(name, "__ray_call__", leave_group) for name in workers.trainers])
    machines = {"bundles_to_node_id": [ray.nodes()[0]["NodeID"], "another"]}
    monkeypatch.setattr("rota.ray_backend.worker_group.placement_group_table", lambda _: machines)
    workers.connect_trainers()
    assert workers.rendezvous.place == "127.0.0.1"
    assert_one_step_is_the_sequential_loops(workers, flags)


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's tables of sockets")
def test_every_socket_of_ray_and_its_workers_is_on_loopback(workers):
    addresses = network_addresses(descendants(os.getpid()))
    assert len(addresses) > 10
    assert [address for address in addresses if not address.is_loopback] == []


def test_what_cannot_be_sent_to_a_worker_is_explained(workers):
    with pytest.raises(RotaError, match=r"cannot be sent to the workers: .*lock"):
        workers.share([threading.Lock()])


def test_no_other_user_can_read_the_token():
    token = Path(os.environ["RAY_AUTH_TOKEN_PATH"])
    assert [path.stat().st_mode & 0o777 for path in (token, token.parent)] == [0o600, 0o700]


def test_a_workers_error_reaches_the_user_as_it_is(workers, flags):
    with pytest.raises(RotaError, match=r"^The reward function failing raised ZeroDivisionError.* record 1\. .* on\.$"):
        SampledRound(workers, flags | {"reward_fn": hooks.failing, "rollout_size": "all"})


def test_a_loss_that_raises_on_the_trainers_is_named_and_leaves_neither_waiting(workers, flags):
    sampled = SampledRound(workers, flags | UNEVEN | {"loss_fn": hooks.failing_loss})
    calls = [
        workers.call(name, "train", 1, sampled.batches, 0, True, returns_weights=True) for name in workers.trainers
    ]
    for call in calls:
        with pytest.raises(RotaError, match=r"^The loss failing_loss raised ZeroDivisionError.*hooks\.py, line \d+"):
            workers.wait_for([call])


def test_a_worker_that_does_not_answer_counts_as_dead(workers, monkeypatch):
    monkeypatch.setattr(workers, "_config", workers._config.model_copy(update={"worker_timeout": 0.1}))
    with pytest.raises(RotaError, match="maker0 gave no answer within --worker_timeout"):
        workers.wait_for([workers.call("maker0", "__ray_call__", lambda _: time.sleep(1))])


def test_too_few_resources_are_an_error_and_no_wait(workers, flags, monkeypatch):
    with pytest.raises(RotaError, match="2 workers need 999 CPU each, but Ray has room for 0"):
        rota.detached(**flags, cpus_per_worker=999)
    with pytest.raises(RotaError, match=r"99 workers need .* 1 GPU each"):
        rota.detached(**flags | {"device": "cuda"}, num_makers=98)
    monkeypatch.setattr("rota.ray_backend.worker_group._SECONDS_FOR_RESOURCES", 0.5)
    with pytest.raises(RotaError, match="other jobs hold too much"):
        rota.detached(**flags)
