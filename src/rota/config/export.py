"""The flags of `rota export`."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from rota.config.train import TrainConfig
from rota.config.values import Count, Dtype, Lowercase, PathText


class ExportConfig(BaseModel):
    model_config = TrainConfig.model_config

    ckpt_dir: PathText = Field(description="An epoch-<k> of Rota's, or any other form that --actor_ckpt_dir takes.")
    out_dir: PathText = Field(description="The folder to make. It must be new or empty.")
    format: Annotated[Literal["hf", "peft", "meta"], Lowercase] = Field(
        "hf", description="hf (a merged Hugging Face model), peft (an adapter), or meta (merged shards for llama-rlhf)."
    )
    shards: Count = Field(1, description="The number of Meta shards.")
    dtype: Dtype = Field("auto", description="Of merged weights: auto (as the base is stored), fp32, bf16, fp16.")
    config_file: PathText | None = Field(
        None, description="The model's params.json or config.json. Default: the one beside the weights."
    )
    tokenizer_path: PathText | None = Field(None, description=TrainConfig.model_fields["tokenizer_path"].description)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.shards > 1 and self.format != "meta":
            raise ValueError("--shards is for --format meta. Leave it out.")
        if self.format == "peft" and self.dtype not in ("auto", "fp32"):
            raise ValueError("--dtype is for merged weights, and an adapter stays in fp32. Leave it out.")
        return self
