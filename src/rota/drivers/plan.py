"""All that can be checked and settled before any weights load."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rota.config.train import RewardFunction, TrainConfig
from rota.data.prompts import Prompt, PromptFormat, choose_format, encode_prompts
from rota.data.records import Record, read_records
from rota.drivers.casting import Cast, choose_cast
from rota.errors import RotaError, first_few
from rota.parallel.device import choose_device, choose_dtype
from rota.parallel.mesh import choose_tensor_size, world_size
from rota.ppo.streams import Purpose, stream
from rota.report.console import warn
from rota.runtime.run_folder import RunPaths
from rota.tasks import read_answer
from rota.tasks.custom import load_reward_function


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    paths: RunPaths
    cast: Cast
    reward_function: RewardFunction | None
    prompt_format: PromptFormat
    stop_ids: frozenset[int]
    max_seq_len: int
    training_set: list[Prompt]  # without those that are too long
    held_out: list[Prompt]  # with them, since they count as wrong
    grades_held_out: bool
    device: torch.device
    dtype: str
    tensor_size: int

    @property
    def rollout_size(self) -> int:
        return len(self.training_set) if self.config.rollout_size == "all" else self.config.rollout_size

    @property
    def total_rounds(self) -> int:
        return self.config.epochs * math.ceil(len(self.training_set) / self.rollout_size)

    @property
    def critic_lr(self) -> float:
        return self.config.lr if self.config.critic_lr is None else self.config.critic_lr

    @property
    def longest_sequence(self) -> int:
        return max(len(prompt.ids) + prompt.room for prompt in self.training_set)

    @property
    def buffer_length(self) -> int:
        """max_seq_len, unless that was lifted to a context that no sequence comes near."""
        default = TrainConfig.model_fields["max_seq_len"].default
        is_lifted = self.config.max_new_tokens and self.max_seq_len == self.cast.actor.base.spec.context > default
        return self.longest_sequence if is_lifted else self.max_seq_len

    def rounds(self, epoch: int) -> Iterator[list[Prompt]]:
        """An epoch's prompts, shuffled. A last, smaller round is kept."""
        order = stream(self.config.seed, Purpose.PROMPT_ORDER, epoch).permutation(len(self.training_set))
        for start in range(0, len(order), self.rollout_size):
            yield [self.training_set[index] for index in sorted(order[start : start + self.rollout_size])]

    def settings(self) -> dict[str, Any]:
        """The flags with their defaults settled. `lora_rank` stays open if the learners' ranks differ."""
        cast, reward_model = self.cast, self.cast.reward_model
        loaded = [{lora.rank for lora in learner.adapter.loras.values()} for learner in (cast.actor, cast.critic)]
        ranks = {rank for found in loaded for rank in found or [self.config.lora_rank]}
        return {
            **{name: _recordable(value) for name, value in self.config},
            **{flag: str(folder) for flag, folder in vars(self.paths).items()},
            "lora_rank": ranks.pop() if len(ranks) == 1 else None,
            "max_seq_len": self.max_seq_len,
            "tokenizer_path": self.config.tokenizer_path or str(self.cast.tokenizer.path),
            "reward_pooling": reward_model.reading.pooling if reward_model else None,
            "critic_lr": self.critic_lr,
            "tensor_parallel_size": self.tensor_size,
            "device": self.device.type,
            "dtype": self.dtype,
        }


def make_plan(config: TrainConfig) -> Plan:
    try:
        return _check_and_settle(config)
    except OSError as error:  # even asking whether a path exists can fail
        raise RotaError(f"{error.filename!s:.200} cannot be used: {error.strerror}.") from error


def _check_and_settle(config: TrainConfig) -> Plan:
    """The checks run from the quickest to the slowest: a typo should not wait for a download."""
    log_dir = Path(config.log_dir)
    paths = RunPaths(
        log_dir, Path(config.actor_save_dir or log_dir / "actor"), Path(config.critic_save_dir or log_dir / "critic")
    )
    paths.check_unused(config.epochs)
    device = choose_device(config.device)
    training_records = read_records(config.train_file, "train_file")
    held_out_records = [] if config.label_file is None else read_records(config.label_file, "label_file")
    grades_held_out = _check_labels(config, training_records, held_out_records)
    reward_function = load_reward_function(config.reward_fn) if config.reward_fn else None

    cast = choose_cast(config)
    kv_heads = {role: checkpoint.base.spec.kv_heads for role, checkpoint in cast.checkpoints.items()}
    tensor_size = choose_tensor_size(config.tensor_parallel_size, world_size(), kv_heads)
    prompt_format, max_seq_len = choose_format(config, cast.tokenizer), _max_seq_len(config, cast)
    training_set, held_out = (
        encode_prompts(records, prompt_format, max_seq_len, config.max_new_tokens)
        for records in (training_records, held_out_records)
    )
    _check_prompts(training_set, cast, max_seq_len, "left out of training")
    _check_prompts(held_out, cast, max_seq_len, "left unanswered, which counts as wrong")
    _warn_beyond_context(training_set, cast)
    return Plan(
        config=config,
        paths=paths,
        cast=cast,
        reward_function=reward_function,
        prompt_format=prompt_format,
        stop_ids=_stop_ids(cast),
        max_seq_len=max_seq_len,
        training_set=[prompt for prompt in training_set if prompt.room > 0],
        held_out=held_out,
        grades_held_out=grades_held_out,
        device=device,
        dtype=choose_dtype(config.dtype, device),
        tensor_size=tensor_size,
    )


def _check_labels(config: TrainConfig, training: Sequence[Record], held_out: Sequence[Record]) -> bool:
    """Returns whether the held-out answers can be graded."""
    has_labels = any(record.label is not None for record in held_out)
    if config.task is None:
        if has_labels:
            warn("--label_file has labels, but without --task there is no grader, and so no accuracy.")
        return False
    grader_rewards = not (config.reward_fn or config.reward_model_ckpt_dir)
    for record in [*(training if grader_rewards else []), *(held_out if has_labels else [])]:
        if record.label is None:
            raise RotaError(f"{record.where}: the {config.task} grader needs a label. Add a 'label' or 'answer' field.")
        if read_answer(config.task, record.label) is None:
            raise RotaError(
                f"{record.where}: the {config.task} grader finds no answer in the label {record.label!r:.60}. "
                "Mend the label, or check --task."
            )
    return has_labels


def _max_seq_len(config: TrainConfig, cast: Cast) -> int:
    context = cast.actor.base.spec.context
    if config.was_given("max_seq_len"):
        return config.max_seq_len
    return context if config.max_new_tokens else min(context, config.max_seq_len)


def _warn_beyond_context(prompts: Sequence[Prompt], cast: Cast) -> None:
    longest = max(len(prompt.ids) + prompt.room for prompt in prompts)
    for role, checkpoint in cast.checkpoints.items():
        if longest > (context := checkpoint.base.spec.context):
            warn(f"Sequences may reach {longest} tokens, but the {role} was trained for {context}. See --max_seq_len.")


def _check_prompts(prompts: Sequence[Prompt], cast: Cast, max_seq_len: int, fate: str) -> None:
    vocab_size = min(cast.actor.base.spec.vocab_size, cast.critic.base.spec.vocab_size)
    for prompt in prompts:
        if max(prompt.ids) >= vocab_size:
            raise RotaError(
                f"{prompt.record.where}: the prompt has the token {max(prompt.ids)}, but the model's vocabulary "
                f"ends at {vocab_size - 1}. Give the tokenizer that the model was trained with."
            )
    if too_long := [f"{p.record.where} ({len(p.ids)} tokens)" for p in prompts if p.room < 1]:
        problem = f"no room for a response within --max_seq_len {max_seq_len}"
        if len(too_long) == len(prompts):
            raise RotaError(f"Every prompt leaves {problem}: {first_few(too_long)}. Raise it.")
        warn(f"{len(too_long)} prompt(s) leave {problem}, and are {fate}: {first_few(too_long, limit=20)}.")


def _stop_ids(cast: Cast) -> frozenset[int]:
    stop_ids = frozenset(id_ for id_ in (cast.tokenizer.eos_id, *cast.actor.stop_ids) if id_ is not None)
    if not stop_ids:
        warn("Neither the tokenizer nor the model names an EOS token, so every response will be cut off.")
    return stop_ids


def _recordable(value: Any) -> Any:
    """What came from Python rather than from a file can only be described."""
    if isinstance(value, list):
        return f"<{len(value)} records>"
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>" if callable(value) else value
