"""The config of `rota evaluate`."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from rota.config.flags import Section
from rota.config.groups.data import PromptFlags
from rota.config.groups.episodes import EpisodeFlags
from rota.config.groups.hardware import DeviceFlags, GenerationFlags
from rota.config.groups.model import ComparisonFlags
from rota.config.groups.reward import GraderFlags, RewardFlags
from rota.config.groups.sampling import DecodingFlags, LengthFlags
from rota.config.resolve import merge, read_config_files, resolve
from rota.config.values import Count, Number, PathText, RecordSource
from rota.errors import first_few
from rota.log import logger

_EPISODES_WITHOUT_A_FILE = "seeds:200"
_OF_ROLLOUTS = {"samples_per_prompt", *DecodingFlags.model_fields}
_OF_REWARDS = RewardFlags.model_fields.keys() - GraderFlags.model_fields.keys() - EpisodeFlags.model_fields.keys()


class EvaluateConfig(
    GenerationFlags, DeviceFlags, RewardFlags, DecodingFlags, LengthFlags, PromptFlags, ComparisonFlags
):
    """Every flag of `rota evaluate`."""

    label_file: RecordSource = Section.DATA.flag(
        ...,
        "The prompts to answer, with any labels. Give a file, a folder, a glob, or "
        "hf://datasets/OWNER/NAME[:CONFIG]@SPLIT. With --env, seeds:N stands for N episodes that need no records. "
        f"Default: {_EPISODES_WITHOUT_A_FILE} with --env. Otherwise this flag is required.",
    )
    log_dir: PathText = Section.OUTPUT.flag(
        ..., "The folder for the answers, their summary, and the lists of prompts that are too easy or too hard."
    )
    samples_per_prompt: Count = Section.SAMPLING.flag(
        1, "The number of responses to each prompt. With 2 or more, they are sampled, and pass@k is reported."
    )
    pass_reward: Number = Section.REWARDS.flag(
        1.0, "If there is neither a --task nor an --env, a response passes when its reward is at least this."
    )

    def _flags_that_need_sampling(self) -> list[str]:
        return [*(["samples_per_prompt"] if self.samples_per_prompt > 1 else []), *super()._flags_that_need_sampling()]

    @model_validator(mode="before")
    @classmethod
    def _let_seeds_stand_in(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return {"label_file": _EPISODES_WITHOUT_A_FILE} | flags if flags.get("env") else flags

    @model_validator(mode="after")
    def _check_what_passes(self) -> Self:
        deciding = [f"--{flag}" for flag in ("task", "env", "pass_reward") if self.differs_from_default(flag)]
        if len(deciding) > 1:
            raise ValueError(f"{deciding[0]} and {deciding[1]} both decide which answers are right. Give one.")
        return self

    @model_validator(mode="after")
    def _check_that_there_is_a_reward_to_change(self) -> Self:
        if any(kind != "grader" for kind, _ in self.reward_weights):
            return self
        for flag in "grader_weight", "truncation_penalty", "overlong_buffer":
            if self.differs_from_default(flag):
                raise ValueError(
                    f"--{flag} changes the reward, but with --task alone only the accuracy is measured. Leave it out."
                )
        return self


def evaluate_config(flags: Mapping[str, Any]) -> EvaluateConfig:
    """Return the config. With a --config for training, it evaluates as that run would.

    A file counts as one for training unless it has `ckpt_dir` and only flags of `rota evaluate`. Such a file's
    sampling flags are not used, since they describe the rollouts. Its rewards are not used either if there is a grader.
    """
    unused = _OF_ROLLOUTS | _OF_REWARDS if merge(EvaluateConfig, flags).get("task") else _OF_ROLLOUTS
    from_files: dict[str, Any] = {}
    for settings in read_config_files(flags.get("config"), EvaluateConfig):
        names = settings.keys() & EvaluateConfig.model_fields.keys()
        if "ckpt_dir" not in settings or names != settings.keys():
            if ignored := sorted(names & unused - flags.keys()):
                logger.info(
                    f"note    These settings of --config are for training, and are not used: {first_few(ignored)}"
                )
            names -= unused
        from_files |= {name: settings[name] for name in names}
    return resolve(EvaluateConfig, {**flags, "config": None}, from_files)
