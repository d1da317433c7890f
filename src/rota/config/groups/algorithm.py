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
        f"One of {', '.join(ALGORITHMS)}. Only ppo trains a critic. Those after rloo have their own defaults for "
        "other flags, which suit rewards from rules.",
    )
    critic: Annotated[Literal["separate", "shared"], Lowercase] = Section.ALGORITHM.flag(
        "separate",
        "A separate critic is a second model. A shared one is a value head on the actor: its values come from the "
        "sampler, and it trains in the actor's own passes.",
    )
    advantage_fn: FunctionSource | None = Section.ALGORITHM.flag(
        None,
        "FILE.py:NAME, an advantage function in place of the algorithm's. It is called as NAME(trajectories, rewards).",
        "changeable",
        by_content=True,
    )
    loss_fn: FunctionSource | None = Section.ALGORITHM.flag(
        None,
        "FILE.py:NAME, a loss for the actor in place of the algorithm's. NAME(batch) returns one loss for each action.",
        "changeable",
        by_content=True,
    )
    policy_loss: PolicyLossName | None = Section.ALGORITHM.flag(
        None,
        "ppo_clip clips each token's probability ratio, gspo clips one ratio for a whole response, cispo caps the "
        "ratio but keeps every gradient, and ratio_mask leaves out each token whose ratio is beyond the clip range. "
        "Default: the algorithm's.",
        "changeable",
    )
    loss_aggregation: Annotated[Literal["token", "sequence", "constant"], Lowercase] = Section.ALGORITHM.flag(
        "token",
        "How the actor's loss is averaged: over all tokens, within each response first (sequence), or by dividing "
        "its sum by the number of responses times the length limit (constant).",
        "changeable",
    )
    scale_advantages: Annotated[Literal["group", "batch", "none"], Lowercase] | None = Section.ALGORITHM.flag(
        None,
        "Divide advantages by the standard deviation of the group's rewards, or the batch's, or not at all (none). "
        "Default: group, but none for rloo and dr_grpo.",
        "changeable",
    )
    dynamic_sampling: bool = Section.ALGORITHM.flag(
        False, "Replace each prompt whose samples all get the same reward with another prompt.", "changeable"
    )
    dynamic_sampling_retries: Natural = Section.ALGORITHM.flag(
        3, "How often dynamic sampling replaces a prompt in one round before it goes on without it.", "changeable"
    )
    mask_truncated: bool = Section.ALGORITHM.flag(
        False, "Do not train on responses that were cut off. Their rewards still count in the baseline.", "changeable"
    )
    kl_coef: NonNegativeFactor = Section.ALGORITHM.flag(
        0.05, "The weight of the KL penalty against the starting policy.", "changeable"
    )
    log_kl: bool = Section.ALGORITHM.flag(
        True, "With false, the reference's pass is skipped unless a KL penalty needs it, and kl is null.", "free"
    )
    kl_placement: Annotated[Literal["reward", "loss"], Lowercase] | None = Section.ALGORITHM.flag(
        None,
        "Whether the KL penalty goes into each token's reward or the loss. Default: loss for grpo and its variants, "
        "else reward.",
        "changeable",
    )
    kl_estimator: Annotated[KlEstimator, Lowercase] | None = Section.ALGORITHM.flag(
        None,
        "With d the log-ratio: k1 is d, k2 d*d/2, k3 exp(-d)-1+d. Default: k1 in the reward, k3 in the loss.",
        "changeable",
    )
    kl_target: Positive | None = Section.ALGORITHM.flag(
        None,
        "Adapt --kl_coef from round to round, toward this KL per token. Default: the weight is fixed.",
        "changeable",
    )
    entropy_coef: NonNegativeFactor = Section.ALGORITHM.flag(
        0.0, "The weight of a bonus for each token's entropy, in the loss.", "changeable"
    )
    clip_range: ClipRange = Section.ALGORITHM.flag(
        0.2, "How far the probability ratio may leave 1 before it is clipped.", "changeable"
    )
    clip_range_high: ClipRange | None = Section.ALGORITHM.flag(
        None, "How far the probability ratio may rise above 1. Default: --clip_range.", "changeable"
    )
    value_clip: Positive = Section.ALGORITHM.flag(
        0.2, "How far a value may move in one round before it is clipped.", "changeable"
    )
    value_coef: PositiveFactor = Section.ALGORITHM.flag(
        0.1, "With --critic shared, the weight of the value loss, which is added to the actor's loss.", "changeable"
    )
    gamma: Share = Section.ALGORITHM.flag(1.0, "The discount per token, or per turn.", "changeable")
    gae_lambda: Share = Section.ALGORITHM.flag(1.0, "The lambda of generalised advantage estimation.", "changeable")
    critic_lambda: Share | None = Section.ALGORITHM.flag(
        None, "The lambda of the returns that the critic is trained on. Default: --gae_lambda.", "changeable"
    )
    discount_by: Annotated[Literal["token", "turn"], Lowercase] = Section.ALGORITHM.flag(
        "token",
        "Whether --gamma and the lambdas apply at every token, or only from one turn to the next.",
        "changeable",
    )
    whiten_advantages: bool = Section.ALGORITHM.flag(
        True, "Shift and scale the advantages of ppo and reinforce_pp to mean 0 and deviation 1.", "changeable"
    )
    critic_reads_label: bool = Section.ALGORITHM.flag(
        False, "Show a separate critic each record's label before the prompt. The actor never sees it."
    )
    critic_fallback: bool = Section.ALGORITHM.flag(
        False,
        "In a round in which the critic explains none of the variance of the returns, use the mean return of the group "
        "as the baseline instead, or that of the round if each prompt has one sample.",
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

    max_batch_size: Count = Section.OPTIMIZER.flag(4, "Sequences per optimizer step, over all ranks.", "changeable")
    inner_epochs: Count = Section.OPTIMIZER.flag(2, "Passes over each round's rollouts.", "changeable")
    critic_epochs: Count | None = Section.OPTIMIZER.flag(
        None, "Passes of a separate critic over each round's rollouts. Default: --inner_epochs.", "changeable"
    )
    lr: LearningRate = Section.OPTIMIZER.flag(1e-5, "The actor's learning rate.", "changeable")
    critic_lr: LearningRate | None = Section.OPTIMIZER.flag(
        None, "The learning rate of the critic, or of the value head if that is shared. Default: --lr.", "changeable"
    )
    first_round_lr_scale: NonNegativeFactor = Section.OPTIMIZER.flag(
        0.1,
        "The share of --lr that the actor uses in the first round, while the critic settles; 1 without a critic.",
        "changeable",
    )
    critic_warmup_rounds: Natural = Section.OPTIMIZER.flag(
        0,
        "Rounds at the start in which only the critic trains, or only the value head if that is shared.",
        "changeable",
    )
    lr_schedule: Annotated[Schedule, Lowercase] = Section.OPTIMIZER.flag(
        "constant",
        "constant, or linear or cosine, which lower both learning rates toward 0 over the run's rounds.",
        "changeable",
    )
    lr_warmup_rounds: Natural = Section.OPTIMIZER.flag(
        0, "Rounds over which each learning rate first rises.", "changeable"
    )

    @property
    def critic_passes(self) -> int:
        return self.critic_epochs or self.inner_epochs
