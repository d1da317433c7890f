"""The config of `rota evaluate`."""

from typing import Any, Self

from pydantic import model_validator

from rota.config.flags import Section
from rota.config.groups.data import PromptFlags
from rota.config.groups.episodes import EpisodeFlags
from rota.config.groups.hardware import DeviceFlags, GenerationFlags
from rota.config.groups.model import ModelFlags
from rota.config.groups.reward import GraderFlags
from rota.config.groups.sampling import LengthFlags
from rota.config.values import PathText, RecordSource

_EPISODES_WITHOUT_A_FILE = "seeds:200"


class EvaluateConfig(GenerationFlags, DeviceFlags, EpisodeFlags, LengthFlags, PromptFlags, GraderFlags, ModelFlags):
    """Every flag of `rota evaluate`."""

    label_file: RecordSource = Section.DATA.flag(
        ...,
        "The prompts and their labels: a file, a folder, a glob, or hf://datasets/OWNER/NAME[:CONFIG]@SPLIT. With "
        f"--env, seeds:N stands for N episodes without records, and the default is {_EPISODES_WITHOUT_A_FILE}.",
    )
    log_dir: PathText = Section.OUTPUT.flag(..., "The folder for results-<accuracy>.json.")

    @model_validator(mode="before")
    @classmethod
    def _let_seeds_stand_in(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return {"label_file": _EPISODES_WITHOUT_A_FILE} | flags if flags.get("env") else flags

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.task and self.env:
            raise ValueError("--task and --env both decide which answers are right. Give one.")
        if not (self.task or self.env):
            raise ValueError(
                f"--task is required, unless there is an --env. {type(self).model_fields['task'].description}"
            )
        return self
