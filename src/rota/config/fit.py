"""The flags of `rota sft` and `rota reward`. Most are `train`'s, with the same meaning."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, create_model

from rota.config.resolve import resolve
from rota.config.train import TrainConfig, borrowed, flag
from rota.config.values import (
    Count,
    Integer,
    Lowercase,
    Natural,
    NonNegative,
    PathText,
    RecordSource,
    Schedule,
    some_of,
)

_FROM_TRAIN = (
    *("epochs", "tokenizer_path", "lora_rank", "lora_alpha", "lora_targets"),
    *("prompt_key", "chat_template", "system_prompt", "prompt_template"),
    *("eval_every", "report_to", "max_time", "keep_last"),
    *("tensor_parallel_size", "device", "dtype", "quant_bits", "quant_group_size"),
    *("max_micro_tokens", "recompute", "seed"),
)
# Not max_batch_size or save_every, which fix each round's place in the data.
_CHANGEABLE = ("lr", "lr_schedule", "lr_warmup_steps", "dtype", "label_file")
_Changes = Annotated[tuple[str, ...], some_of(_CHANGEABLE)]
_AS_IN_TRAIN = {"ckpt_dir": "actor_ckpt_dir", "config_file": "actor_config_file", "save_dir": "log_dir"}


class _OwnFlags(BaseModel):
    model_config = TrainConfig.model_config

    ckpt_dir: PathText = flag(..., "The model to start from, in any form that --actor_ckpt_dir takes.")
    train_file: RecordSource = flag(..., "The records to train on: a file, a folder or a glob.")
    save_dir: PathText = flag(..., "The folder for epoch-<k>, the logs and saved state. A run that is there resumes.")
    label_file: RecordSource | None = flag(None, "Held-out records of the same form. Default: no evaluation.")
    config_file: PathText | None = flag(None, "Its params.json or config.json. Default: the one beside the weights.")
    max_batch_size: Count = flag(16, "Records per optimizer step, over all ranks.")
    max_seq_len: Annotated[Integer, Field(ge=2)] = flag(2048, "Longer records are named, and left out.")
    lr: NonNegative | None = flag(None, "The learning rate. Default: 2e-4, or 1e-5 when all weights train.")
    lr_schedule: Annotated[Schedule, Lowercase] = flag(
        "constant", "constant, or linear or cosine, which fall toward 0."
    )
    lr_warmup_steps: Natural = flag(0, "Steps over which the learning rate first rises.")
    save_every: Count = flag(20, "Steps in a round. Each round is saved and logged.")
    allow_changes: _Changes | None = flag(None, f"Which of {', '.join(_CHANGEABLE)} may differ from the resumed run's.")


class _SftOnly(_OwnFlags):
    response_key: str | None = flag(
        None, "The field that holds the response. Default: output, completion, response, solution, answer or chosen."
    )


class _RewardOnly(_OwnFlags):
    reward_pooling: Annotated[Literal["last", "mean"], Lowercase] | None = flag(
        None, "A response's score is its last token's, or the mean. Default: mean for Meta shards, else last."
    )


SftFlags = create_model("SftFlags", __base__=_SftOnly, **borrowed(TrainConfig, _FROM_TRAIN))
RewardFlags = create_model("RewardFlags", __base__=_RewardOnly, **borrowed(TrainConfig, _FROM_TRAIN))


class FitConfig(TrainConfig):
    """As the settings of a run whose actor is the model, so that both kinds of run share their machinery."""

    changeable: ClassVar[tuple[str, ...]] = _CHANGEABLE

    allow_changes: _Changes | None = None
    lr_warmup_steps: int = 0
    save_every: int = 1
    response_key: str | None = None
    flags: dict[str, Any] = Field({})  # all of the command's, by its own names

    def _check_rewards(self) -> None:
        pass


def fit_config(kind: type[BaseModel], flags: Mapping[str, Any]) -> FitConfig:
    valid = resolve(kind, flags)
    values = dict(valid)
    if values["lr"] is None:
        values["lr"] = 2e-4 if values["lora_rank"] else 1e-5
    given = valid.model_fields_set | _OwnFlags.model_fields.keys()
    return resolve(FitConfig, {_AS_IN_TRAIN.get(name, name): values[name] for name in given} | {"flags": values})
