"""The flags that name models and say what is trained."""

from typing import Self

from pydantic import model_validator

from rota.config.flags import Flags, Section
from rota.config.values import (
    LoraRank,
    LoraTargets,
    NonNegative,
    NonNegativeFactor,
    PathText,
    PositiveFactor,
)


class ModelFlags(Flags):
    """The one model of a command such as `rota sft`."""

    ckpt_dir: PathText = Section.MODELS.flag(
        ...,
        "The model. Give a hub id, a Hugging Face folder, a PEFT adapter, one of Rota's checkpoints, or a folder of "
        "shards in Meta's format.",
        by_content=True,
    )
    config_file: PathText | None = Section.MODELS.flag(
        None, "The model's config.json or params.json. Default: the file beside the weights.", by_content=True
    )


class ComparisonFlags(ModelFlags):
    """A model, and a second one that answers the same prompts."""

    compare: PathText | None = Section.MODELS.flag(
        None,
        "A second model that answers the same prompts, for comparison. The word base stands for the model of "
        "--ckpt_dir without its adapter. Default: no comparison.",
    )


class ActorCriticFlags(Flags):
    """The actor, the critic and the reference of `rota train`."""

    actor_ckpt_dir: PathText = Section.MODELS.flag(
        ...,
        "The model to train, which is called the actor. Give a hub id, a Hugging Face folder, a PEFT adapter, one "
        "of Rota's checkpoints, or a folder of shards in Meta's format.",
        by_content=True,
    )
    actor_config_file: PathText | None = Section.MODELS.flag(
        None, "The actor's config.json or params.json. Default: the file beside the weights.", by_content=True
    )
    critic_ckpt_dir: PathText | None = Section.CRITIC.flag(
        None,
        "The model that a separate critic starts from. Default: the reward model, if it has the actor's tokenizer "
        "and is no larger than the actor. Otherwise it is the actor's base model with a new value head.",
        by_content=True,
    )
    critic_config_file: PathText | None = Section.CRITIC.flag(
        None, "The critic's config.json or params.json. Default: the file beside the weights.", by_content=True
    )
    reference_ckpt_dir: PathText | None = Section.KL.flag(
        None,
        "The reference model, to which the KL penalty keeps the actor close. Default: the actor as it is before "
        "training.",
        by_content=True,
    )
    teacher_ckpt_dir: PathText | None = Section.ALGORITHM.flag(
        None, "The teacher model of --algorithm distill. It must have the same tokenizer as the actor.", by_content=True
    )
    initial_model_quant_ckpt: PathText | None = Section.KL.flag(
        None,
        "A GPTQ file of the reference model, which is then run in place of that model. Default: none.",
        by_content=True,
    )


class LoraFlags(Flags):
    """The adapter that a trainable model gets, unless it is loaded with one."""

    lora_rank: LoraRank = Section.LORA.flag(
        16,
        "The rank of a new LoRA adapter. With 0, all weights are trained. A model that is loaded with an adapter "
        "keeps that adapter's rank.",
    )
    lora_alpha: PositiveFactor | None = Section.LORA.flag(
        None, "The output of a new adapter is multiplied by alpha / rank. Default: the rank."
    )
    lora_targets: LoraTargets | None = Section.LORA.flag(
        None,
        "The modules that a new adapter is added to, as in q_proj,v_proj. Default: every linear layer in the "
        "transformer blocks.",
    )

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        for name in "lora_alpha", "lora_targets":
            if self.lora_rank == 0 and getattr(self, name):
                raise ValueError(f"--{name} is for LoRA, but --lora_rank 0 trains all weights.")
        return self


class TrainableFlags(LoraFlags):
    """A trainable model's adapter, and the settings of its optimizer apart from the learning rate."""

    weight_decay: NonNegativeFactor = Section.OPTIMIZER.flag(
        0.0, "AdamW's weight decay. Biases and the weights of normalisation layers are not decayed.", "changeable"
    )
    max_grad_norm: NonNegative = Section.OPTIMIZER.flag(
        1.0, "The gradient is clipped to this norm. With 0, it is not clipped.", "changeable"
    )
