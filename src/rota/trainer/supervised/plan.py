"""The plan of a supervised run: all that can be checked and settled before any weights load."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rota.checkpointing.fingerprints import digest, model_parts
from rota.checkpointing.run_record import RunRecord
from rota.config.groups.hardware import session_config
from rota.config.supervised import SupervisedConfig
from rota.data.examples import Example
from rota.data.fields import Keys
from rota.data.prompt_checks import check_prompts, notice_special_token
from rota.data.prompts import PromptFormat, choose_format, encode_prompts
from rota.data.records import under_rules
from rota.engine.budgets import PlannedModel, Workload
from rota.engine.loading import Pins, find_tokenizer, refuse_contradicting_flags, stop_ids, warn_of_other_settings
from rota.engine.lora_targets import check_targets
from rota.engine.sampling import check_tokens
from rota.engine.saving import PROMPTING_FLAGS, Provenance
from rota.engine.size_checks import check_lora_rank
from rota.errors import RotaError, explaining_paths, first_few
from rota.log import logger
from rota.parallel.device import choose_device, choose_dtype
from rota.parallel.mesh import world_size
from rota.rng import Purpose, stream
from rota.run_dir.paths import ModelPaths
from rota.trainer import data_checks
from rota.trainer.folder_checks import check_folders
from rota.trainer.parallel_layout import choose_layout, saved_layout
from rota.trainer.supervised.task import Sides, SupervisedTask
from rota.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class SupervisedPlan:
    """A run's config, its opened checkpoint and its tokenised records, and what follows from them."""

    config: SupervisedConfig
    paths: ModelPaths
    pins: Pins
    task: SupervisedTask[Any, Any]
    checkpoint: Checkpoint
    prompt_format: PromptFormat
    stop_ids: frozenset[int]
    training_set: list[Sides[Any]]
    held_out: list[Sides[Any]]
    device: torch.device
    dtype: str
    tensor_size: int = 1
    max_buffer_size: int | None = None  # the sequences in all replicas' micro-batches; None until it is settled

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.training_set) / self.config.max_batch_size)

    @property
    def rounds_per_epoch(self) -> int:
        return math.ceil(self.steps_per_epoch / self.config.save_every)

    @property
    def total_rounds(self) -> int:
        return self.config.total_rounds(self.rounds_per_epoch)

    @property
    def save_every(self) -> int:
        """Every round is saved, since here --save_every is the number of steps in a round."""
        return 1

    @property
    def total_steps(self) -> int:
        epochs, rounds = divmod(self.total_rounds, self.rounds_per_epoch)
        return epochs * self.steps_per_epoch + rounds * self.config.save_every

    @property
    def longest_item(self) -> int:
        """The most tokens that one record puts into a micro-batch, counting both responses of a pair."""
        sets = *self.training_set, *self.held_out
        return max(sum(max(len(text.inputs) for text in side) for side in sides) for sides in sets)

    def minibatches(self, number: int) -> dict[int, list[list[Any]]]:
        """Return a round's minibatches by their steps' numbers. A record has one drawn text for each side."""
        config = self.config
        epochs_before, rounds_before = divmod(number - 1, self.rounds_per_epoch)
        epoch = epochs_before + 1
        order = stream(config.seed, Purpose.PROMPT_ORDER, epoch).permutation(len(self.training_set)).tolist()

        def draw(index: int) -> list[Any]:
            rng = stream(config.seed, Purpose.RESPONSE_CHOICE, epoch, index)
            return [side[int(rng.integers(len(side)))] for side in self.training_set[index]]

        size = config.max_batch_size
        first = rounds_before * config.save_every
        return {
            epochs_before * self.steps_per_epoch + step + 1: list(map(draw, order[step * size : (step + 1) * size]))
            for step in range(first, min(first + config.save_every, self.steps_per_epoch))
        }

    def workload(self) -> Workload:
        trained = PlannedModel(self.checkpoint, self.config.lora_rank, self.config.lora_targets)
        models = [trained, *self.task.frozen_models]
        config = session_config(self.config)
        if self.max_buffer_size:
            config = config.with_buffer_size(self.max_buffer_size)
        return Workload(config, models, self.dtype, self.longest_item)

    def settings(self) -> dict[str, Any]:
        """Return the flags with their defaults settled."""
        settings = self.config.recorded() | {
            "lr": self.config.learning_rate,
            "device": self.device.type,
            "dtype": self.dtype,
            "tensor_parallel_size": self.tensor_size,
            "max_buffer_size": self.max_buffer_size,  # it is no flag here, but a resumed run keeps it
            "allow_changes": None,  # it is meant for one start
        }
        if self.task.pooling:
            settings["reward_pooling"] = self.task.pooling
        if self.checkpoint.adapter.loras:
            settings["lora_rank"] = None
        return settings

    def run_record(self) -> RunRecord:
        """Return the record of a new run. Its data is compared as tokens, which covers the tokenizer and templates."""
        contents = {"ckpt_dir": digest(model_parts(self.checkpoint))}
        for flag, records in ("train_file", self.training_set), ("label_file", self.held_out):
            if records:
                contents[flag] = digest(
                    [list(map(self.task.digest_parts, side)) for side in sides] for sides in records
                )
        settings = self.settings()
        return RunRecord(
            run_id=uuid.uuid4().hex,
            command=self.task.name,
            today=self.pins.today,
            prompt_rules=self.pins.prompt_rules,
            revisions=self.pins.locator.revisions,
            settings={flag: settings[flag] for flag in self.config.compared_by_value()},
            contents=contents,
        )

    def provenance(self, run_id: str) -> Provenance:
        # The limit on a record's length says nothing of how long a sampled response may be.
        prompting = {flag: value for flag, value in self.config if flag in PROMPTING_FLAGS and flag != "max_seq_len"}
        task = self.task
        return Provenance(run_id, self.prompt_format, prompting, sorted(self.stop_ids), task.pooling, task.is_verifier)


@explaining_paths()
def make_supervised_plan(config: SupervisedConfig, kind: type[SupervisedTask[Any, Any]]) -> SupervisedPlan:
    """Check the config against its inputs, from the quickest check to the slowest."""
    paths = ModelPaths(Path(config.save_dir))
    pins = check_folders(paths, config, kind.name, config.model_impl)
    device = choose_device(config.device)

    def read(flag: str) -> list[Example]:
        examples = kind.read(config, flag, Keys.from_flags(config, pins.prompt_rules))
        return [replace(e, record=under_rules(e.record, pins.prompt_rules)) for e in examples]

    training = read("train_file")
    held_out = read("label_file") if config.label_file else []
    data_checks.warn_of_overlap([e.record for e in training], [e.record for e in held_out])

    checkpoint = kind.open(config, pins)
    spec = checkpoint.base.spec
    tokenizer = find_tokenizer(config.tokenizer_path, checkpoint, config.ckpt_dir, pins)
    paths.check_apart_from([("ckpt_dir", checkpoint.base.location.folder)])
    refuse_contradicting_flags(config, "model", checkpoint)
    warn_of_other_settings(config, config.quant_bits, checkpoint)
    check_targets(config.lora_targets, {} if checkpoint.adapter.loras else {"model": checkpoint.base})
    check_lora_rank(config.lora_rank, [checkpoint])
    form = choose_format(config, tokenizer, pins.prompt_rules)
    stops = stop_ids(tokenizer, checkpoint)
    task = kind(config, checkpoint, form, stops)
    limit = min(config.max_seq_len, spec.context)
    plan = SupervisedPlan(
        config=config,
        paths=paths,
        pins=pins,
        task=task,
        checkpoint=checkpoint,
        prompt_format=form,
        stop_ids=stops,
        training_set=_encode(training, task, form, limit, spec.vocab_size),
        held_out=_encode(held_out, task, form, limit, spec.vocab_size),
        device=device,
        dtype=choose_dtype(config.dtype, device),
    )
    saved = saved_layout(paths, device)
    layout = choose_layout(
        plan.workload(), device, world_size(), {"model": spec.splittable_heads}, saved, samples=False
    )
    return replace(plan, tensor_size=layout.tensor_size, max_buffer_size=layout.max_buffer_size)


def _encode(
    examples: Sequence[Example], task: SupervisedTask[Any, Any], form: PromptFormat, limit: int, vocab_size: int
) -> list[Sides[Any]]:
    """Tokenise the records. A response that is too long is left out, since cutting it would teach not to end."""
    encoded: list[Sides[Any]] = []
    too_long = []
    records = [example.record for example in examples]
    prompts = encode_prompts(records, form, limit, None)
    notices = task.notices
    check_prompts(records, form, notices)
    for example, prompt in zip(examples, prompts, strict=True):
        where = example.record.where
        try:
            sides = task.encode_example(prompt, example)
        except RotaError as error:
            raise RotaError(f"{where}: {error}") from None
        notice_special_token(form.find_special_token(example.sides, "assistant"), form, where, notices)
        check_tokens([max(t.tokens) for side in sides for t in side], vocab_size, where)
        fitting = [[text for text in side if len(text.tokens) <= limit] for side in sides]
        if fitting != sides:
            too_long.append(where)
        if not all(fitting):
            continue
        if _has_a_tie(fitting):
            notices.warn(
                "have a chosen and a rejected response with the same tokens, from which nothing can be learned. "
                "The chat template or the tokenizer removes their difference",
                where,
            )
        encoded.append(fitting)
    notices.log()
    problem = f"longer than {limit} tokens, which --max_seq_len or the model's context allows"
    if examples and not encoded:
        raise RotaError(f"Every record is {problem}: {first_few(too_long)}.")
    if too_long:
        logger.warning(
            f"{len(too_long)} record(s) have responses that are left out, being {problem}: {first_few(too_long, 20)}."
        )
    return encoded


def _has_a_tie(sides: Sides[Any]) -> bool:
    """Return whether a chosen response has the same tokens as a rejected one."""
    chosen, *others = sides
    return any(good.tokens == bad.tokens for rejected in others for bad in rejected for good in chosen)
