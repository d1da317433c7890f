"""The config of `rota train`."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from rota.config.flags import Section
from rota.config.groups.algorithm import AlgorithmFlags, OptimizerFlags
from rota.config.groups.data import PromptFlags
from rota.config.groups.episodes import EPISODE_FLAGS
from rota.config.groups.hardware import SessionConfig
from rota.config.groups.model import ActorCriticFlags, TrainableFlags
from rota.config.groups.reward import RewardFlags
from rota.config.groups.run import RunFlags
from rota.config.groups.sampling import SamplingFlags
from rota.config.values import (
    Count,
    Lowercase,
    ModelFolder,
    PathText,
    RoundsOrTime,
)

# These flags are llama-rlhf's, and may be given by position in its order.
POSITIONAL_FLAGS = (
    *("actor_ckpt_dir", "actor_config_file", "actor_save_dir"),
    *("critic_ckpt_dir", "critic_config_file", "critic_save_dir"),
    *("reward_model_ckpt_dir", "reward_model_config_file", "task", "train_file", "label_file", "log_dir"),
    *("lora_rank", "max_batch_size", "max_buffer_size", "max_seq_len", "epochs", "inner_epochs", "lr"),
    "tokenizer_path",
)
FUNCTION_FLAGS = ("reward_fn", "advantage_fn", "loss_fn", *EPISODE_FLAGS)
_EPISODES_WITHOUT_A_FILE = "seeds:1024"


# pydantic lists the flags of the last base class first.
class TrainConfig(
    SessionConfig,
    OptimizerFlags,
    AlgorithmFlags,
    RewardFlags,
    SamplingFlags,
    PromptFlags,
    RunFlags,
    TrainableFlags,
    ActorCriticFlags,
):
    """Every flag of `rota train`. None stands for a default that depends on the models, which the plan settles."""

    log_dir: ModelFolder = Section.OUTPUT.flag(
        ...,
        "The run's folder, which gets the checkpoints, the metrics and the report. If it already holds this run, "
        "the run resumes.",
        "free",
    )
    actor_save_dir: PathText | None = Section.OUTPUT.flag(
        None, "The folder for the actor's checkpoints. Default: <log_dir>/actor.", "free"
    )
    critic_save_dir: PathText | None = Section.OUTPUT.flag(
        None, "The folder for a separate critic's checkpoints. Default: <log_dir>/critic.", "free"
    )
    reward_scaling: Annotated[Literal["standard", "none"], Lowercase] = Section.REWARD_MODEL.flag(
        "standard",
        "With standard, the reward model's scores are normalised by their mean and standard deviation in the first "
        "round, and a critic's trained head is rescaled to match. With none, they are used as they are.",
    )
    save_every: RoundsOrTime = Section.RUN.flag(
        1,
        "Save the run after every this many rounds, or after a time such as 10m. If the process is killed, the "
        "rounds since the last save are lost. An epoch that is shorter than this gets a checkpoint only if a save "
        "is due at its end.",
        "free",
    )
    keep_rollouts: Count | None = Section.OUTPUT.flag(
        None,
        "Keep the sampled responses of only this many of the newest rounds, and of the first round. Default: all "
        "are kept.",
        "free",
    )

    @property
    def reward_weights(self) -> list[tuple[str, float]]:
        """The kind and the weight of each source. Beside a teacher, all other sources are only logged."""
        if not self.algorithm_row.needs_teacher:
            return super().reward_weights
        return [("teacher", 1.0), *((kind, 0.0) for kind, _ in super().reward_weights if kind != "grader")]

    @property
    def needs_reference(self) -> bool:
        """Whether a round passes its samples through the reference."""
        return bool(self.log_kl or self.kl_coef or self.reference_ckpt_dir or self.initial_model_quant_ckpt)

    def _quantises(self) -> bool:
        return bool(self.quant_bits or self.initial_model_quant_ckpt)

    @model_validator(mode="before")
    @classmethod
    def _let_seeds_stand_in(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return {"train_file": _EPISODES_WITHOUT_A_FILE} | flags if flags.get("env") else flags

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        if self.algorithm_row.needs_groups and not self.advantage_fn and self.samples_per_prompt < 2:
            raise ValueError(
                f"--algorithm {self.algorithm} compares the responses to one prompt. "
                "Give --samples_per_prompt 2 or more; 4 to 16 are usual."
            )
        for name in "critic_ckpt_dir", "critic_warmup_rounds", "critic_epochs", "critic_reads_label", "critic_fallback":
            if getattr(self, name) and not self.has_critic:
                raise ValueError(f"--algorithm {self.algorithm} has no critic. Leave --{name} out.")
        if self.critic_fallback and self.advantage_fn:
            raise ValueError("--critic_fallback and --advantage_fn both decide the advantages. Give one.")
        if self.dynamic_sampling and self.samples_per_prompt < 2:
            raise ValueError(
                "--dynamic_sampling compares the responses to one prompt. Give --samples_per_prompt 2 or more."
            )
        limit = self.max_new_tokens or self.max_seq_len
        if (self.overlong_buffer or 0) > limit:
            raise ValueError(f"--overlong_buffer is longer than a response may be, which is {limit} tokens. Lower it.")
        return self

    @model_validator(mode="after")
    def _check_critic(self) -> Self:
        if self.critic == "separate":
            self._refuse_without("critic_ckpt_dir", "critic_config_file")
            if self.differs_from_default("value_coef"):
                raise ValueError("--value_coef does nothing without --critic shared. Give both or neither.")
            return self
        if not self.has_critic:
            raise ValueError(f"--algorithm {self.algorithm} has no critic. Leave --critic shared out.")
        for name in "critic_epochs", "critic_reads_label":
            if getattr(self, name):
                raise ValueError(
                    f"--{name} is for a separate critic, but a shared one reads and trains with the actor. Leave "
                    f"--{name} or --critic shared out."
                )
        for name in "critic_ckpt_dir", "critic_config_file", "critic_save_dir":
            if getattr(self, name):
                raise ValueError(
                    f"--{name} is for a separate critic, but --critic shared is a value head that starts at zero and "
                    f"is saved with the actor. Leave --{name} out."
                )
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.algorithm_row.needs_teacher != bool(self.teacher_ckpt_dir):
            raise ValueError("--algorithm distill and --teacher_ckpt_dir need each other. Give both or neither.")
        for name in "reward_model_weight", "reward_fn_weight", "grader_weight", "judge_weight", "env_weight":
            if self.teacher_ckpt_dir and self.differs_from_default(name) and getattr(self, name):
                raise ValueError(
                    f"--algorithm distill learns from its teacher, and only logs other rewards. Leave --{name} out."
                )
        return self
