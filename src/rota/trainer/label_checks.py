"""Checking that the grader can use the records' labels, and leaving out the records for which it cannot."""

import re
from collections.abc import Sequence

from rota.alternatives import is_list_or_object, listed_answers
from rota.config.groups.reward import GraderFlags
from rota.config.train import TrainConfig
from rota.data.prompts import Prompt
from rota.data.records import Record
from rota.errors import RotaError, first_few
from rota.log import logger
from rota.rewards.graders import grader_of, right_answers

_MAX_RECORDS_NAMED = 20
_INTERVAL = re.compile(r"\[[^\[\]]*\]")

# The labels whose records are left out. None stands for a missing label.
BadLabels = frozenset[str | None]


def grades_held_out(config: TrainConfig, training: Sequence[Record], held_out: Sequence[Record]) -> bool:
    """Return whether the held-out answers can be graded. Warn if only the labels or only the grader is there."""
    has_labels = any(record.label is not None for record in held_out)
    if config.label_key and not has_labels and all(record.label is None for record in training):
        names = first_few([str(name) for name in training[0].fields], limit=12)
        raise RotaError(f"{training[0].where}: no record has --label_key {config.label_key}. This one has {names}.")
    if config.env:  # an episode is won or lost by the environment's rules
        return False
    if config.task is None:
        if has_labels and not (config.reward_fn or config.judge_url):  # which may read the labels themselves
            logger.warning("--label_file has labels, but without --task there is no grader, and so no accuracy.")
        return False
    if held_out and not has_labels:
        logger.warning(
            "--label_file has no labels, so there is no accuracy. If it has, name their field with --label_key."
        )
    return has_labels


def check_critic_labels(config: TrainConfig, training: Sequence[Record]) -> None:
    """Refuse --critic_reads_label if there is no label to read."""
    if config.critic_reads_label and all(record.label is None for record in training):
        raise RotaError("--critic_reads_label needs records with labels. Name their field with --label_key.")


def find_bad_labels(config: GraderFlags, flag: str, records: Sequence[Record]) -> BadLabels:
    """Return the labels that are missing or have no answer for the grader, and name their records in a warning.

    They are an error without --skip_bad_labels, or if no record would be left. `flag` names the records' source.
    """
    if not records or config.task is None:
        return frozenset()
    grader = grader_of(config.task)
    grader.prepare()
    labels = {record.label for record in records}
    bad = frozenset(label for label in labels if label is None or not right_answers(grader, label))
    affected = [record for record in records if record.label in bad]
    if affected and (bad == labels or not config.skip_bad_labels):
        raise RotaError(_describe(config.task, affected, can_skip=bad != labels))
    if affected:
        logger.warning(
            f"{len(affected)} of the {len(records)} records of --{flag} are skipped, because their labels are missing "
            f"or the {config.task} grader finds no answer in them: {_places(affected)}."
        )
    _warn_of_lists(config.task, flag, [record for record in records if record.label not in bad])
    return bad


def without_labels(prompts: Sequence[Prompt], bad: BadLabels) -> list[Prompt]:
    """Return the prompts whose labels are not among `bad`. Each keeps its place in the file as its index."""
    return [prompt for prompt in prompts if prompt.record.label not in bad]


def _warn_of_lists(task: str, flag: str, records: Sequence[Record]) -> None:
    """Say how the labels that are lists or objects are read, since their author may have meant something else."""
    grader = grader_of(task)
    any_of = []
    as_text = []
    for record in records:
        label = str(record.label)
        if not is_list_or_object(label):
            continue
        if len(set(right_answers(grader, label))) > 1:
            any_of.append(record)
        elif listed_answers(label) is None and not (grader is grader_of("math") and _INTERVAL.fullmatch(label)):
            as_text.append(record)
    if any_of:
        logger.warning(
            f"In {len(any_of)} record(s) of --{flag}, the label lists several answers, such as {any_of[0].label:.60}, "
            f"and any one of them counts as right: {first_few([record.where for record in any_of])}. "
            "If a response must give them all, write the label as one text, such as '5, -4'."
        )
    if as_text:
        logger.warning(
            f"In {len(as_text)} record(s) of --{flag}, the label is a list or an object, such as "
            f"{as_text[0].label:.60}, which the {task} grader reads as one text, with its brackets: "
            f"{first_few([record.where for record in as_text])}. "
            "If the answer is a part of it, name that with --label_key, as in answer.spans or answer.0."
        )


def _describe(task: str, records: Sequence[Record], *, can_skip: bool) -> str:
    first, *others = records
    if first.label is None:
        problem = "needs a label. Add a 'label' or 'answer' field, or name it with --label_key"
    else:
        problem = f"finds no answer in the label {first.label!r:.60}. Mend the label, or check --task"
    more = f" It cannot use {len(others)} more: {_places(others)}." if others else ""
    if can_skip:
        advice = " --skip_bad_labels leaves such records out."
    else:
        advice = " No record has a label that it can use, so --skip_bad_labels would leave none."
    return f"{first.where}: the {task} grader {problem}.{more}{advice}"


def _places(records: Sequence[Record]) -> str:
    return first_few([record.where for record in records], _MAX_RECORDS_NAMED)
