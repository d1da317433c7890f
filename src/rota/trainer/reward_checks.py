"""Checking that the reward functions and the judge can read the records that they will score."""

from collections.abc import Mapping, Sequence

from rota.config.groups.reward import RewardFlags
from rota.data.records import Record
from rota.data.unused_fields import report_unused_fields
from rota.functions import Function, parameters_of
from rota.rewards.conventions import check_reward_function, column_names, gets_all_columns
from rota.rewards.judge_prompt import JudgePrompt


def check_reward_inputs(
    config: RewardFlags,
    functions: Sequence[Function],
    records: Mapping[str, Sequence[Record]],
    *,
    scores_held_out: bool,
) -> tuple[list[str], JudgePrompt | None]:
    """Return the names of the records' columns and the judge's prompt, and report the fields that nothing reads.

    `records` holds the records of each flag. The first flag's records decide which columns there are.
    """
    columns = column_names(next(iter(records.values())))
    scored = {flag: found for flag, found in records.items() if scores_held_out or flag != "label_file"}
    for function in functions:
        check_reward_function(function, columns, scored.get("label_file", []))
    named = [name for function in functions for name in parameters_of(function)]
    judge_prompt = JudgePrompt.read(config.judge_prompt, columns) if config.judge_url else None
    if judge_prompt:
        named += judge_prompt.named_columns
        for flag, found in scored.items():
            judge_prompt.check_fields(found, flag)
    passes_all = bool(config.env) or any(gets_all_columns(function, columns) for function in functions)
    for flag, found in records.items():
        report_unused_fields(found, flag, named=named, passes_all=passes_all)
    return columns, judge_prompt
