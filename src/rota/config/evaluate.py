"""The flags of `rota evaluate`. Most are `train`'s, with the same meaning."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, create_model

from rota.config.resolve import resolve
from rota.config.train import TrainConfig, borrowed
from rota.config.values import PathText, RecordSource, Task

_FROM_TRAIN = (
    *("tokenizer_path", "max_seq_len", "max_new_tokens", "max_buffer_size"),
    *("prompt_key", "label_key", "chat_template", "system_prompt", "prompt_template"),
    *("tensor_parallel_size", "device", "dtype", "max_micro_tokens", "max_cache_tokens", "cuda_graphs"),
    *("quant_bits", "quant_group_size"),
)


class _OwnFlags(BaseModel):
    model_config = TrainConfig.model_config

    ckpt_dir: PathText = Field(description="The model to evaluate, in any form that --actor_ckpt_dir takes.")
    task: Task = Field(description=TrainConfig.model_fields["task"].description)
    label_file: RecordSource = Field(description="The prompts and their labels: a file, a folder or a glob.")
    log_dir: PathText = Field(description="The folder for results-<accuracy>.json.")
    config_file: PathText | None = Field(
        None, description="The model's params.json or config.json. Default: the one beside the weights."
    )


EvaluateFlags = create_model("EvaluateFlags", __base__=_OwnFlags, **borrowed(TrainConfig, _FROM_TRAIN))


def evaluate_config(flags: Mapping[str, Any]) -> TrainConfig:
    """As the settings of a run that starts from the checkpoint, whose first evaluation this then is."""
    valid = resolve(EvaluateFlags, flags)
    renamed = {"ckpt_dir": "actor_ckpt_dir", "config_file": "actor_config_file"}
    given = {renamed.get(name, name): getattr(valid, name) for name in valid.model_fields_set}
    return TrainConfig(**given, train_file=valid.label_file)
