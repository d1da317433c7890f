"""Checking that the prompts suit the models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rota.config.evaluate import EvaluateConfig
from rota.config.train import TrainConfig
from rota.data import prompt_checks
from rota.data.fields import Keys
from rota.data.notices import Notices
from rota.data.prompts import Prompt, PromptFormat
from rota.data.records import Record, read_records, under_rules
from rota.engine.loading import Pins
from rota.engine.sampling import check_tokens
from rota.errors import RotaError, first_few
from rota.log import logger
from rota.model.spec import ModelSpec

UNANSWERED = "left unanswered, which counts as wrong"
_MAX_RECORDS_NAMED = 20


def read(config: TrainConfig | EvaluateConfig, flag: str, pins: Pins) -> list[Record]:
    """Read the records of --train_file or --label_file."""
    keys = replace(Keys.from_flags(config, pins.prompt_rules, config.label_key), prompt_is_optional=bool(config.env))
    records = read_records(getattr(config, flag), flag, keys)
    return [under_rules(record, pins.prompt_rules) for record in records]


def warn_of_overlap(training: Sequence[Record], held_out: Sequence[Record]) -> None:
    """Warn of held-out prompts that are also trained on, apart from their case and spacing."""

    def normalised(record: Record) -> str:
        texts = (*(turn["content"] for turn in record.history if turn["role"] != "system"), record.instruction)
        return " ".join(" ".join(texts).casefold().split())

    places = (
        {normalised(record): record.where for record in reversed(training) if record.has_prompt} if held_out else {}
    )
    if repeated := [f"{record.where} ({place})" for record in held_out if (place := places.get(normalised(record)))]:
        logger.warning(
            f"{len(repeated)} of the {len(held_out)} held-out prompts are also in the training set, which makes "
            f"the evaluation optimistic. None is removed: {first_few(repeated)}."
        )


def warn_of_misread_prompts(
    prompts: Sequence[Prompt], form: PromptFormat, reward_form: PromptFormat | None = None
) -> None:
    """Warn of the prompts that the model, or a reward model, would not see as their records mean them."""
    notices = Notices()
    prompts = [prompt for prompt in prompts if prompt.record.has_prompt]
    prompt_checks.check_prompts((prompt.record for prompt in prompts), form, notices)
    if reward_form and reward_form.chat_template:
        check = prompt_checks.TemplateCheck(reward_form, notices, "the reward model's chat template")
        for prompt in prompts:
            check.check(prompt.record, {"role": "assistant", "content": "A"})
    notices.log()


def check_prompts(prompts: Sequence[Prompt], vocab_size: int, max_seq_len: int, fate: str) -> None:
    """Refuse unknown tokens, and warn of prompts that are too long. `fate` says what becomes of those."""
    for prompt in prompts:
        check_tokens(prompt.ids, vocab_size, prompt.record.where)
    if too_long := [f"{p.record.where} ({len(p.ids)} tokens)" for p in prompts if p.max_new_tokens < 1]:
        problem = f"no room for a response within --max_seq_len {max_seq_len}"
        if len(too_long) == len(prompts):
            raise RotaError(f"Every prompt leaves {problem}: {first_few(too_long)}. Raise it.")
        logger.warning(
            f"{len(too_long)} prompt(s) leave {problem}, and are {fate}: {first_few(too_long, _MAX_RECORDS_NAMED)}."
        )


def warn_of_escapes(stop: Sequence[str] | None) -> None:
    """Warn of a stop string that ends in a backslash and an n, which is what a shell makes of "\\n"."""
    for text in stop or ():
        if text.endswith("\\n"):
            logger.warning(f"--stop {text} has a backslash and an n, not a line break. In bash, write $'{text}'.")


def check_contexts(longest: int, specs: Mapping[str, ModelSpec]) -> None:
    """Refuse sequences that a model has no positions for, and warn of those beyond what it was trained on."""
    for name, spec in specs.items():
        if longest > spec.context and spec.hard_context:
            raise RotaError(
                f"Sequences may reach {longest} tokens, but the {name} has only {spec.context} positions. "
                "Lower --max_seq_len."
            )
        if longest > spec.context:
            logger.warning(
                f"Sequences may reach {longest} tokens, but the {name} was trained for {spec.context}. "
                "See --max_seq_len."
            )
