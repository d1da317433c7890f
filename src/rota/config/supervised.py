"""The configs of `rota sft`, `rota reward` and `rota dpo`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rota.config.flags import Section
from rota.config.groups.data import PromptFlags
from rota.config.groups.hardware import DeviceFlags, TrainingFlags
from rota.config.groups.model import ModelFlags, TrainableFlags
from rota.config.groups.run import RunFlags
from rota.config.values import (
    Count,
    Integer,
    LearningRate,
    Lowercase,
    ModelFolder,
    Natural,
    PositiveFactor,
    RecordSource,
    Schedule,
)


class SupervisedConfig(TrainingFlags, DeviceFlags, PromptFlags, RunFlags, TrainableFlags, ModelFlags):
    """The flags that all three commands have. The records are compared as tokens when a run resumes."""

    train_file: RecordSource = Section.DATA.flag(
        ...,
        "The records to train on. Give a file, a folder, a glob, or hf://datasets/OWNER/NAME[:CONFIG]@SPLIT.",
        by_content=True,
    )
    max_seq_len: Annotated[Integer, Field(ge=2)] = Section.DATA.flag(
        2048, "A record with more tokens than this is left out, and is listed in a warning."
    )
    save_dir: ModelFolder = Section.OUTPUT.flag(
        ...,
        "The run's folder, which gets the epoch-<k> checkpoints and the logs. If it already holds this run, the run "
        "resumes.",
        "free",
    )
    # These two fix each round's place in the data, so they cannot change.
    max_batch_size: Count = Section.OPTIMIZER.flag(
        16, "The number of records in one optimizer step, over all processes."
    )
    save_every: Count = Section.RUN.flag(
        20, "The number of optimizer steps in a round. The run is saved and logged after each round."
    )
    lr: LearningRate | None = Section.OPTIMIZER.flag(
        None, "The learning rate. Default: 2e-4 with LoRA, and 1e-5 if all weights are trained.", "changeable"
    )
    lr_schedule: Annotated[Schedule, Lowercase] = Section.OPTIMIZER.flag(
        "constant",
        "With constant, the learning rate stays as it is. With linear or cosine, it falls toward 0 over the run.",
        "changeable",
    )
    lr_warmup_steps: Natural = Section.OPTIMIZER.flag(
        0, "The number of steps at the start over which the learning rate rises to its full value.", "changeable"
    )

    @property
    def learning_rate(self) -> float:
        if self.lr is not None:
            return self.lr
        return 2e-4 if self.lora_rank else 1e-5


class SftConfig(SupervisedConfig):
    """Every flag of `rota sft`."""

    response_key: str | None = Section.DATA.flag(
        None,
        "The field of a record that holds the response to learn. Default: output, completion, response, solution, "
        "answer or chosen.",
        by_content=True,
    )


class RewardModelConfig(SupervisedConfig):
    """Every flag of `rota reward`."""

    reward_pooling: Annotated[Literal["last", "mean"], Lowercase] | None = Section.REWARD_MODEL.flag(
        None,
        "With last, a response's score is that of its last token. With mean, it is the mean over its tokens. "
        "Default: last, but mean for a model in Meta's format.",
    )


class DpoConfig(SupervisedConfig):
    """Every flag of `rota dpo`."""

    beta: PositiveFactor = Section.ALGORITHM.flag(
        0.1, "DPO's beta. A higher value keeps the model closer to the one that it started from.", "changeable"
    )
    lr: LearningRate | None = Section.OPTIMIZER.flag(
        None, "The learning rate. Default: 1e-5 with LoRA, and 1e-6 if all weights are trained.", "changeable"
    )

    @property
    def learning_rate(self) -> float:
        if self.lr is not None:
            return self.lr
        return 1e-5 if self.lora_rank else 1e-6

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        if self.quant_bits and self.lora_rank == 0:
            raise ValueError(
                "With --lora_rank 0, --quant_bits would quantise only the reference, which must equal the model as "
                "it starts. Leave one of the two out."
            )
        return self
