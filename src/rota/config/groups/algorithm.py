"""The flags of the algorithm, and of its optimizer steps."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from rota.algorithms.table import ALGORITHMS, Algorithm, defaults_of
from rota.config.flags import Flags, Section
from rota.config.values import (
    AlgorithmName,
    ClipRange,
    Count,
    FunctionSource,
    KlEstimator,
    LearningRate,
    Lowercase,
    Natural,
    NonNegativeFactor,
    PolicyLossName,
    Positive,
    PositiveFactor,
    Schedule,
    Share,
)


class AlgorithmFlags(Flags):
    """The row of the table of algorithms, any functions that replace its own, and their settings."""

    algorithm: AlgorithmName = Section.ALGORITHM.flag(
        "ppo",
        f"The algorithm, which is one of {', '.join(ALGORITHMS)}. Only ppo trains a critic. The algorithms after "
        "rloo in this list also change the defaults of some other flags.",
    )
    critic: Annotated[Literal["separate", "shared"], Lowercase] = Section.CRITIC.flag(
        "separate",
        "With separate, the critic is a second model. With shared, it is a value head on the actor, which needs no "
        "passes of its own.",
    )
    advantage_fn: FunctionSource | None = Section.ALGORITHM.flag(
        None,
        "Your own advantage function, as FILE.py:NAME, in place of the algorithm's. It is called as "
        "NAME(trajectories, rewards).",
        "changeable",
        by_content=True,
    )
    loss_fn: FunctionSource | None = Section.ALGORITHM.flag(
        None,
        "Your own loss for the actor, as FILE.py:NAME, in place of the algorithm's. NAME(batch) returns one loss "
        "for each sampled token.",
        "changeable",
        by_content=True,
    )
    policy_loss: PolicyLossName | None = Section.ALGORITHM.flag(
        None,
        "The actor's loss. ppo_clip clips each token's probability ratio. gspo clips one ratio for the whole "
        "response. cispo caps the ratio, but keeps every token's gradient. ratio_mask leaves out each token whose "
        "ratio is outside the clip range. Default: the algorithm's loss.",
        "changeable",
    )
    loss_aggregation: Annotated[Literal["token", "sequence", "constant"], Lowercase] = Section.ALGORITHM.flag(
        "token",
        "How the actor's loss is averaged. token takes the mean over all tokens. sequence first averages within "
        "each response. constant divides the sum by the number of responses times the length limit.",
        "changeable",
    )
    scale_advantages: Annotated[Literal["group", "batch", "none"], Lowercase] | None = Section.ALGORITHM.flag(
        None,
        "What the advantages of GRPO and its variants are divided by. group takes the standard deviation of the "
        "rewards of one prompt, batch takes that of the whole round, and none leaves them unscaled. Default: group, "
        "but none for rloo and dr_grpo.",
        "changeable",
    )
    dynamic_sampling: bool = Section.ALGORITHM.flag(
        False, "If all responses to a prompt get the same reward, replace that prompt with another one.", "changeable"
    )
    dynamic_sampling_retries: Natural = Section.ALGORITHM.flag(
        3, "How many times --dynamic_sampling tries to replace a prompt in one round.", "changeable"
    )
    mask_truncated: bool = Section.ALGORITHM.flag(
        False,
        "Do not train on responses that were cut off at the length limit. Their rewards still count in the baseline.",
        "changeable",
    )
    kl_coef: NonNegativeFactor = Section.KL.flag(
        0.05, "The weight of the KL penalty, which keeps the actor close to the reference model.", "changeable"
    )
    log_kl: bool = Section.KL.flag(
        True,
        "Measure the KL even if --kl_coef is 0. With false, the reference model runs only if the penalty needs it.",
        "free",
    )
    kl_placement: Annotated[Literal["reward", "loss"], Lowercase] | None = Section.KL.flag(
        None,
        "Whether the KL penalty is subtracted from each token's reward, or added to the loss. Give reward or loss. "
        "Default: loss for grpo and its variants, and reward for the others.",
        "changeable",
    )
    kl_estimator: Annotated[KlEstimator, Lowercase] | None = Section.KL.flag(
        None,
        "The estimator of the KL. With d = log p(token) - log p_ref(token), k1 is d, k2 is d*d/2, and k3 is exp(-d) "
        "- 1 + d. Default: k1 in the reward, and k3 in the loss.",
        "changeable",
    )
    kl_target: Positive | None = Section.KL.flag(
        None,
        "Adjust --kl_coef after each round, so that the KL per token approaches this value. Default: --kl_coef "
        "stays fixed.",
        "changeable",
    )
    entropy_coef: NonNegativeFactor = Section.ALGORITHM.flag(
        0.0, "The weight of an entropy bonus in the loss, which encourages exploration.", "changeable"
    )
    clip_range: ClipRange = Section.ALGORITHM.flag(
        0.2, "How far the probability ratio may move away from 1 before it is clipped.", "changeable"
    )
    clip_range_high: ClipRange | None = Section.ALGORITHM.flag(
        None, "How far the probability ratio may rise above 1. Default: --clip_range.", "changeable"
    )
    value_clip: Positive = Section.CRITIC.flag(
        0.2, "How far the critic's value may move in one round before the value loss is clipped.", "changeable"
    )
    value_coef: PositiveFactor = Section.CRITIC.flag(
        0.1, "With --critic shared, the weight of the value loss, which is added to the actor's loss.", "changeable"
    )
    gamma: Share = Section.ALGORITHM.flag(
        1.0, "The discount factor. --discount_by says whether it applies per token or per turn.", "changeable"
    )
    gae_lambda: Share = Section.ALGORITHM.flag(
        1.0, "The lambda of generalised advantage estimation (GAE).", "changeable"
    )
    critic_lambda: Share | None = Section.CRITIC.flag(
        None, "The lambda of the returns that the critic is trained on. Default: --gae_lambda.", "changeable"
    )
    discount_by: Annotated[Literal["token", "turn"], Lowercase] = Section.ALGORITHM.flag(
        "token",
        "With token, --gamma and the lambdas apply at every token. With turn, they apply only from one turn of an "
        "episode to the next.",
        "changeable",
    )
    whiten_advantages: bool = Section.ALGORITHM.flag(
        True,
        "Normalise the advantages of ppo and reinforce_pp to a mean of 0 and a standard deviation of 1.",
        "changeable",
    )
    critic_reads_label: bool = Section.CRITIC.flag(
        False, "Let a separate critic read each record's label before the prompt. The actor never sees the label."
    )
    critic_fallback: bool = Section.CRITIC.flag(
        False,
        "If the critic explains none of the variance of a round's returns, use a mean return as the baseline "
        "instead. That is the mean for the same prompt, or for the whole round if each prompt has one response.",
        "changeable",
    )

    @property
    def algorithm_row(self) -> Algorithm:
        return ALGORITHMS[self.algorithm]

    @property
    def has_critic(self) -> bool:
        return self.algorithm_row.has_critic

    @property
    def has_shared_critic(self) -> bool:
        return self.has_critic and self.critic == "shared"

    @property
    def has_separate_critic(self) -> bool:
        return self.has_critic and self.critic == "separate"

    @property
    def policy_loss_name(self) -> str:
        return self.policy_loss or self.algorithm_row.loss_fn

    @property
    def kl_in_loss(self) -> bool:
        return (self.kl_placement or self.algorithm_row.kl_placement) == "loss"

    @property
    def chosen_kl_estimator(self) -> KlEstimator:
        return self.kl_estimator or ("k3" if self.kl_in_loss else "k1")

    @model_validator(mode="before")
    @classmethod
    def _add_the_algorithms_defaults(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return defaults_of(flags) | flags

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.policy_loss and self.loss_fn:
            raise ValueError("--policy_loss and --loss_fn both set the actor's loss. Give one.")
        self._refuse_without("dynamic_sampling", "dynamic_sampling_retries")
        return self

    @model_validator(mode="after")
    def _check_kl(self) -> Self:
        self._refuse_without("kl_coef", "kl_target")
        if self.kl_in_loss and self.kl_estimator == "k1":
            raise ValueError(
                "In the loss, --kl_estimator k1 has no gradient on average. Use k2 or k3, or --kl_placement reward."
            )
        return self


class OptimizerFlags(Flags):
    """The minibatches and learning rates of the actor and the critic."""

    max_batch_size: Count = Section.OPTIMIZER.flag(
        4, "The number of responses in one optimizer step, over all processes.", "changeable"
    )
    inner_epochs: Count = Section.OPTIMIZER.flag(
        2, "The number of training passes over the responses of each round.", "changeable"
    )
    critic_epochs: Count | None = Section.CRITIC.flag(
        None,
        "The number of a separate critic's training passes over the responses of each round. Default: --inner_epochs.",
        "changeable",
    )
    lr: LearningRate = Section.OPTIMIZER.flag(1e-5, "The actor's learning rate.", "changeable")
    critic_lr: LearningRate | None = Section.CRITIC.flag(
        None, "The learning rate of the critic, or of the value head with --critic shared. Default: --lr.", "changeable"
    )
    first_round_lr_scale: NonNegativeFactor = Section.CRITIC.flag(
        0.1,
        "In the first round, the actor's learning rate is multiplied by this, because the critic is not trained "
        "yet. Without a critic, the default is 1.",
        "changeable",
    )
    critic_warmup_rounds: Natural = Section.CRITIC.flag(
        0,
        "The number of rounds at the start in which only the critic is trained.",
        "changeable",
    )
    lr_schedule: Annotated[Schedule, Lowercase] = Section.OPTIMIZER.flag(
        "constant",
        "With constant, the learning rates stay as they are. With linear or cosine, they fall toward 0 over the run.",
        "changeable",
    )
    lr_warmup_rounds: Natural = Section.OPTIMIZER.flag(
        0, "The number of rounds at the start over which the learning rates rise to their full values.", "changeable"
    )

    @property
    def critic_passes(self) -> int:
        return self.critic_epochs or self.inner_epochs
