"""The plan of a reinforcement-learning run: all that can be checked and settled before any weights load."""

import math
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any

import torch

from rota.algorithms.schedules import lr_factor
from rota.checkpointing.fingerprints import digest, model_parts, record_parts, tokenizer_parts
from rota.checkpointing.run_record import RunRecord
from rota.config.train import FUNCTION_FLAGS, TrainConfig
from rota.config.values import is_environment_id, read_seconds
from rota.data.prompts import Prompt, PromptFormat, choose_format, encode_prompts
from rota.engine.budgets import PlannedModel, Workload
from rota.engine.loading import Pins, sampling_stop_ids
from rota.engine.saving import PROMPTING_FLAGS, Provenance
from rota.engine.size_checks import check_cache, check_lora_rank, check_round
from rota.environments.rules import EpisodeRules, longest_sequence, make_rules, with_held_out_seeds
from rota.environments.tools import tool_schemas
from rota.errors import explaining_paths
from rota.parallel.device import choose_device, choose_dtype
from rota.parallel.mesh import choose_tensor_size, world_size
from rota.rewards.judge_prompt import JudgePrompt
from rota.rng import Purpose, stream
from rota.run_dir.paths import RunPaths
from rota.trainer import data_checks, label_checks
from rota.trainer.algorithm import UserFunctions, load_user_functions
from rota.trainer.folder_checks import check_folders
from rota.trainer.model_sources import ModelSources, open_model_sources
from rota.trainer.parallel_layout import choose_layout, saved_layout
from rota.trainer.reward_checks import check_reward_inputs
from rota.trainer.reward_sources import RewardSources
from rota.trainer.setting_checks import warn_of_foreseeable_problems
from rota.user_code.loading import function_source

_LONGEST_PADDING = 4096


@dataclass(frozen=True)
class Plan:
    """A run's config, its opened checkpoints and its tokenised prompts, and what follows from them."""

    config: TrainConfig
    paths: RunPaths
    pins: Pins
    sources: ModelSources
    functions: UserFunctions
    judge_prompt: JudgePrompt | None
    columns: list[str]  # the names of the records' fields
    prompt_format: PromptFormat
    stop_ids: frozenset[int]
    max_seq_len: int
    training_set: list[Prompt]  # without those that are too long
    held_out: list[Prompt]  # with those, since they count as wrong
    held_out_task: str | None  # the grader of the held-out answers, if they have labels
    device: torch.device
    dtype: str
    tensor_size: int

    @property
    def epoch_size(self) -> int:
        return self.config.prompts_per_epoch or len(self.training_set)

    @property
    def rollout_size(self) -> int:
        return self.epoch_size if self.config.rollout_size == "all" else self.config.rollout_size

    @property
    def rounds_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.rollout_size)

    @property
    def total_rounds(self) -> int:
        return self.config.total_rounds(self.rounds_per_epoch)

    @property
    def samples_per_round(self) -> int:
        return min(self.rollout_size, self.epoch_size) * self.config.samples_per_prompt

    @property
    def steps_per_round(self) -> int:
        """The actor's optimizer steps in a full round from which no sample is left out."""
        return self.config.inner_epochs * math.ceil(self.samples_per_round / self.config.max_batch_size)

    def epoch_of(self, number: int) -> int:
        return math.ceil(number / self.rounds_per_epoch)

    def round_prompts(self, number: int) -> list[Prompt]:
        """Return a round's prompts, taken from one shuffled pass over the file after another.

        An epoch's last round may be smaller than the others.
        """
        epochs_before, rounds_before = divmod(number - 1, self.rounds_per_epoch)
        start = epochs_before * self.epoch_size + rounds_before * self.rollout_size
        end = min(start + self.rollout_size, (epochs_before + 1) * self.epoch_size)
        count = len(self.training_set)
        drawn = Counter(_order(self.config.seed, count, at // count + 1)[at % count] for at in range(start, end))
        return [replace(self.training_set[index], repeat=n) for index in sorted(drawn) for n in range(drawn[index])]

    @property
    def peak_critic_lr(self) -> float:
        return self.config.lr if self.config.critic_lr is None else self.config.critic_lr

    @property
    def first_round_lr_scale(self) -> float:
        config = self.config
        return config.first_round_lr_scale if config.has_critic or config.was_given("first_round_lr_scale") else 1.0

    def critic_lr(self, number: int) -> float:
        config = self.config
        return self.peak_critic_lr * lr_factor(config.lr_schedule, number, self.total_rounds, config.lr_warmup_rounds)

    def actor_lr(self, number: int) -> float:
        """Return the actor's learning rate in a round. Its schedule starts when the critic has warmed up."""
        config = self.config
        waited = config.critic_warmup_rounds
        if number <= waited:
            return 0.0
        lr = config.lr * self.first_round_lr_scale if number == 1 else config.lr
        return lr * lr_factor(config.lr_schedule, number - waited, self.total_rounds - waited, config.lr_warmup_rounds)

    def episode_rules(self) -> EpisodeRules | None:
        """Return how episodes are played, or None if each prompt gets one response. It needs the loaded functions."""
        config = self.config
        model_type = self.sources.actor.base.model_type
        limits = config.max_new_tokens, self.max_seq_len
        return make_rules(config, self.functions, self.prompt_format, model_type, self.stop_ids, *limits)

    def reward_sources(self) -> RewardSources:
        """Return what the rewards are built from. It needs the loaded functions."""
        return RewardSources(
            self.config,
            self.prompt_format,
            self.functions["reward_fn"],
            self.columns,
            self.judge_prompt,
            self.sources.reward_model or self.sources.classifier,
            self.sources.teacher,
            self.total_rounds,
            self.rounds_per_epoch,
        )

    @cached_property
    def longest_sequence(self) -> int:
        if self.config.has_episodes:
            return self.max_seq_len
        return max(len(prompt.ids) + prompt.max_new_tokens for prompt in self.training_set)

    @property
    def buffer_length(self) -> int | None:
        """The length that a buffer file's rows are padded to, or None if that would waste much memory.

        It is `max_seq_len` as in llama-rlhf, unless that was lifted to the model's context.
        """
        if self.config.has_episodes:
            return None
        default = TrainConfig.model_fields["max_seq_len"].default
        is_lifted = self.config.max_new_tokens and self.max_seq_len == self.sources.actor.base.spec.context > default
        length = self.longest_sequence if is_lifted else self.max_seq_len
        return length if length <= _LONGEST_PADDING else None

    @property
    def save_every(self) -> int | timedelta:
        every = self.config.save_every
        return every if isinstance(every, int) else timedelta(seconds=read_seconds(every))

    def workload(self) -> Workload:
        """Return what the budgets depend on. The actor is its first model."""
        sources = self.sources
        lora = self.config.lora_rank, self.config.lora_targets
        models = [PlannedModel(checkpoint, *lora) for checkpoint in sources.trainable.values()]
        models += [PlannedModel(c) for name, c in sources.checkpoints.items() if name not in sources.trainable]
        if self.config.lora_rank == 0 and self.config.needs_reference and not sources.reference:
            models.append(PlannedModel(sources.actor))  # the actor's first weights are then kept apart
        return Workload(self.config, models, self.dtype, self.longest_sequence)

    def settings(self) -> dict[str, Any]:
        """Return the flags with their defaults settled. `lora_rank` is None if the actor's and the critic's differ."""
        sources = self.sources
        loaded = [{lora.rank for lora in model.adapter.loras.values()} for model in sources.trainable.values()]
        ranks = {rank for found in loaded for rank in found or [self.config.lora_rank]}
        return {
            **self.config.recorded(),
            **{flag: str(folder) for flag, folder in self.paths.folders.items()},
            "lora_rank": ranks.pop() if len(ranks) == 1 else None,
            "max_seq_len": self.max_seq_len,
            "tokenizer_path": self.config.tokenizer_path or str(sources.tokenizer.path),
            "reward_pooling": sources.reward_model.reading.pooling if sources.reward_model else None,
            "critic_lr": self.peak_critic_lr,
            "first_round_lr_scale": self.first_round_lr_scale,
            "tensor_parallel_size": self.tensor_size,
            "device": self.device.type,
            "dtype": self.dtype,
            "cuda_graphs": self.config.cuda_graphs and self.device.type == "cuda",
            "overlap_uploads": self.config.overlap_uploads and self.device.type == "cuda",
            "allow_changes": None,  # it is meant for one start
        }

    def run_record(self) -> RunRecord:
        """Return the record that the plan would have as a new run."""
        config = self.config
        settled = self.settings()
        settings = {flag: settled[flag] for flag in TrainConfig.compared_by_value()}
        has_fresh_adapter = not all(model.adapter.loras for model in self.sources.trainable.values())
        settings["lora_rank"] = config.lora_rank if has_fresh_adapter else None
        settings["lora_alpha"] = None if config.lora_alpha == settings["lora_rank"] else config.lora_alpha
        if config.reward_fn or config.judge_url or config.env:  # these may read every field of a record
            settings["train_file"] = f"fields {digest(record_parts(self.training_set, with_fields=True))[:16]}"
        contents = {
            "actor_ckpt_dir": digest([sorted(self.stop_ids), *model_parts(self.sources.actor)]),
            "tokenizer_path": digest(tokenizer_parts(self.sources.tokenizer)),
            "chat_template": digest([self.prompt_format.chat_template]),
            "train_file": digest(record_parts(self.training_set, with_fields=False)),
            **self.sources.other_digests(config),
        }
        for flag in FUNCTION_FLAGS:
            if sources := config.function_sources(flag):
                contents[flag] = digest(map(function_source, sources))
        if is_environment_id(config.env):
            contents["env"] = str(config.env)
        if self.judge_prompt:
            contents["judge_prompt"] = digest([self.judge_prompt.template])
        if self.held_out:
            contents["label_file"] = digest(record_parts(self.held_out, with_fields=bool(config.env)))
        return RunRecord(
            run_id=uuid.uuid4().hex,
            today=self.pins.today,
            prompt_rules=self.pins.prompt_rules,
            revisions=self.pins.locator.revisions,
            settings=settings,
            contents=contents,
        )

    def provenance(self, run_id: str) -> Provenance:
        settings = self.settings() | {"dtype": self.config.dtype}  # "auto" may mean another type on another device
        prompting = {flag: settings[flag] for flag in PROMPTING_FLAGS}
        return Provenance(run_id, self.prompt_format, prompting, sorted(self.stop_ids))


@explaining_paths()
def make_plan(config: TrainConfig, ranks: int | None = None) -> Plan:
    """Check the config against its inputs. The quick checks come first, so that a typo does not wait for a download."""
    ranks = ranks or world_size()
    paths = RunPaths.of(config)
    pins = check_folders(paths, config, "train", config.model_impl)
    device = choose_device(config.device)
    training_records = data_checks.read(config, "train_file", pins)
    held_out_records = [] if config.label_file is None else data_checks.read(config, "label_file", pins)
    grades_held_out = label_checks.grades_held_out(config, training_records, held_out_records)
    grader_rewards = "grader" in dict(config.reward_weights)
    bad_in_training = label_checks.find_bad_labels(config, "train_file", training_records if grader_rewards else [])
    bad_in_held_out = label_checks.find_bad_labels(config, "label_file", held_out_records if grades_held_out else [])
    label_checks.check_critic_labels(config, training_records)
    data_checks.warn_of_overlap(training_records, held_out_records)
    data_checks.warn_of_escapes(config.stop)
    functions = load_user_functions(config)
    records = {"train_file": training_records, "label_file": held_out_records}
    columns, judge_prompt = check_reward_inputs(
        config, functions["reward_fn"], records, scores_held_out=not grades_held_out
    )

    sources = open_model_sources(config, pins)
    paths.check_apart_from(
        (f"{name.replace(' ', '_')}_ckpt_dir", c.base.location.folder) for name, c in sources.checkpoints.items()
    )
    specs = {name: checkpoint.base.spec for name, checkpoint in sources.checkpoints.items()}
    kv_heads = {name: spec.splittable_heads for name, spec in specs.items()}
    tensor_size = choose_tensor_size(config.tensor_parallel_size or 1, ranks, kv_heads)  # a default is chosen below
    prompt_format = choose_format(config, sources.tokenizer, pins.prompt_rules)
    prompt_format = prompt_format.with_tools(tool_schemas(functions["tools"]))
    max_seq_len = config.settled_max_seq_len(specs["actor"].context, has_episodes=config.has_episodes)
    training_set = encode_prompts(training_records, prompt_format, max_seq_len, config.max_new_tokens, config.stop)
    held_out = encode_prompts(held_out_records, prompt_format, max_seq_len, config.max_new_tokens, config.stop)
    training_set = label_checks.without_labels(training_set, bad_in_training)
    held_out = with_held_out_seeds(label_checks.without_labels(held_out, bad_in_held_out))
    reward_format = sources.reward_model.form if sources.reward_model else None
    data_checks.warn_of_misread_prompts([*training_set, *held_out], prompt_format, reward_format)
    vocab_size = min(specs[name].vocab_size for name in sources.trainable)
    data_checks.check_prompts(training_set, vocab_size, max_seq_len, "left out of training")
    data_checks.check_prompts(held_out, vocab_size, max_seq_len, data_checks.UNANSWERED)
    plan = Plan(
        config=config,
        paths=paths,
        pins=pins,
        sources=sources,
        functions=functions,
        judge_prompt=judge_prompt,
        columns=columns,
        prompt_format=prompt_format,
        stop_ids=sampling_stop_ids(prompt_format, sources.actor),
        max_seq_len=max_seq_len,
        training_set=[prompt for prompt in training_set if prompt.max_new_tokens > 0],
        held_out=held_out,
        held_out_task=config.task if grades_held_out else None,
        device=device,
        dtype=choose_dtype(config.dtype, device),
        tensor_size=tensor_size,
    )
    data_checks.check_contexts(longest_sequence([*training_set, *held_out], plan.episode_rules()), specs)
    check_lora_rank(config.lora_rank, sources.trainable.values())
    layout = choose_layout(plan.workload(), device, ranks, kv_heads, saved_layout(paths, device))
    plan = replace(plan, config=config.with_buffer_size(layout.max_buffer_size), tensor_size=layout.tensor_size)
    check_cache(plan.longest_sequence, specs["actor"], plan.dtype, device, plan.tensor_size)
    check_round(plan.samples_per_round, config.inner_epochs)
    warn_of_foreseeable_problems(config, plan.total_rounds, plan.steps_per_round)
    return plan


@lru_cache(maxsize=1)
def _order(seed: int, count: int, pass_: int) -> list[int]:
    """Return the order of the prompts in one pass over the file."""
    return stream(seed, Purpose.PROMPT_ORDER, pass_).permutation(count).tolist()
