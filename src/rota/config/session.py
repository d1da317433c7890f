"""The arguments of `Session.load`, `Model.sample` and `Model.update`, which are checked as flags are."""

from typing import Annotated

from pydantic import Field, field_validator

from rota.config.flags import Flags
from rota.config.groups.data import PromptFlags
from rota.config.groups.episodes import EpisodeFlags
from rota.config.groups.model import TrainableFlags
from rota.config.prompting import INSTRUCTION, StopStrings
from rota.config.values import (
    Count,
    LearningRate,
    Natural,
    Number,
    Share,
    TemperatureOrZero,
)


class LoadArguments(PromptFlags, TrainableFlags):
    """How a loaded model is adapted, optimized and prompted."""

    @field_validator("prompt_template")
    @classmethod
    def _require_instruction(cls, template: str | None) -> str | None:
        if template is not None and INSTRUCTION not in template:
            raise ValueError("should contain {instruction}, since a session's prompts have no columns")
        return template


class SampleArguments(EpisodeFlags):
    """How many responses are sampled, and from which distribution. A temperature of 0 is greedy decoding."""

    n: Count
    max_new_tokens: Count
    temperature: TemperatureOrZero
    top_k: Natural = 0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    min_p: Share = 0.0
    stop: StopStrings = ()
    max_seq_len: Count | None = None


class UpdateArguments(Flags):
    """The settings of one optimizer step."""

    lr: LearningRate
    critic_lr: LearningRate | None = None
