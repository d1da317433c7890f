"""The config of `rota export`."""

import contextlib
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from rota.config.flags import Section
from rota.config.groups.data import PromptFlags
from rota.config.groups.model import ModelFlags
from rota.config.values import Count, Dtype, Lowercase, ModelFolder, PathText


def _repository(name: str) -> str:
    # It is imported late, so that no other command waits for it.
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    with contextlib.suppress(ValueError):
        validate_repo_id(name)
        if "/" in name:
            return name
    raise ValueError("should name a repository as OWNER/NAME")


class ExportConfig(ModelFlags):
    """Every flag of `rota export`."""

    out_dir: ModelFolder = Section.OUTPUT.flag(..., "The folder to write. It must be new or empty.")
    format: Annotated[Literal["hf", "peft", "meta"], Lowercase] = Section.OUTPUT.flag(
        "hf",
        "hf writes a Hugging Face model with the adapter merged into it. peft writes only the adapter. meta writes "
        "the merged model in Meta's format.",
    )
    shards: Count = Section.OUTPUT.flag(1, "The number of files that --format meta splits the weights into.")
    dtype: Dtype = Section.OUTPUT.flag(
        "auto",
        "The number type of the merged weights: auto, fp32, bf16 or fp16. auto takes the type in which the base "
        "model is stored.",
    )
    tokenizer_path: PathText | None = Section.MODELS.flag(
        None, str(PromptFlags.model_fields["tokenizer_path"].description)
    )
    run_dir: PathText | None = Section.MODELS.flag(
        None,
        "The folder of the run that wrote the checkpoint, from which the model card gets the recipe and the results. "
        "Default: the run's folder is found if the checkpoint lies inside it.",
    )
    push_to_hub: Annotated[str, AfterValidator(_repository)] | None = Section.OUTPUT.flag(
        None, "Upload the export to this repository of the Hugging Face hub, given as OWNER/NAME. Default: no upload."
    )
    private: bool = Section.OUTPUT.flag(
        True, "Whether a repository that --push_to_hub creates is private. One that exists keeps its visibility."
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self._refuse_without("push_to_hub", "private")
        if self.shards > 1 and self.format != "meta":
            raise ValueError("--shards is for --format meta. Leave it out.")
        if self.format == "peft" and self.dtype not in ("auto", "fp32"):
            raise ValueError("--dtype is for merged weights, and an adapter stays in fp32. Leave it out.")
        return self
