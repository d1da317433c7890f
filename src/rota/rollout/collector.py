"""The half of a round that changes no weight: sampling responses, and passing them through every other model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from rota.config.train import TrainConfig
from rota.data.prompts import Prompt, Response
from rota.engine.model import Model
from rota.environments.rules import EpisodeRules
from rota.errors import RotaError
from rota.generation.sampling import Sampling
from rota.rewards.reward import Reward, ScoringStep
from rota.rollout.critic_inputs import critic_trajectories
from rota.rollout.dynamic_sampling import collect_with_replacements
from rota.rollout.rollout import Rollout
from rota.rollout.scoring import RunPhase, Scorer
from rota.trajectory import Trajectory


@dataclass(frozen=True)
class RolloutCollector:
    """Turns prompts into rollouts. Each model's pass is a phase, which a resumed run does not repeat."""

    config: TrainConfig
    actor: Model
    reference: Model | None
    critic: Model | None
    rewards: Sequence[Reward]
    training_set: Sequence[Prompt]  # from which dynamic sampling draws replacements
    differs_from_reference: Callable[[], bool]  # whether the actor does so now
    rules: EpisodeRules | None = None  # if the samples are episodes

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.config, self.rewards, self._reference_logprobs if self.reference else None)

    def collect(self, number: int, prompts: Sequence[Prompt], version: int, run_phase: RunPhase) -> list[Rollout]:
        """Sample and score the responses of round `number`. They have no values yet."""
        config = self.config

        def attempt(prompts: Sequence[Prompt], retry: int) -> list[Rollout]:
            def run(name: str, work: Callable[[], Any]) -> Any:
                return run_phase(f"{name}-retry{retry}" if retry else name, work)

            return self.scorer.score(self.sample(number, prompts, run), ScoringStep(number), version, run)

        if not config.dynamic_sampling:
            return attempt(prompts, 0)
        retries = config.dynamic_sampling_retries
        return collect_with_replacements(attempt, prompts, self.training_set, retries, (config.seed, number))

    def sample(self, number: int, prompts: Sequence[Prompt], run_phase: RunPhase) -> list[Response]:
        config = self.config
        n = config.samples_per_prompt
        sampling = Sampling(config.temperature, config.top_k, config.top_p, config.min_p)
        generated = run_phase("sample", partial(self.actor.generate, prompts, n, sampling, number, self.rules))
        return [Response.to(prompts[t.group], t) for t in self.actor.annotate(generated, prompts, sampling, number)]

    def add_values(self, rollouts: list[Rollout], run_phase: RunPhase) -> list[Rollout]:
        """Add the critic's values to the rollouts, if there is a critic. A shared one's came with the samples."""
        trajectories = critic_trajectories(rollouts, self.actor.prompt_format.tokenizer, self.config)
        critic = self.critic or self.actor
        if self.config.has_shared_critic:
            values = _finite_values([t.values for t in trajectories if t.values is not None])
        elif self.critic:
            values = run_phase("values", partial(self._values, trajectories))
        else:
            return rollouts
        final_values = [0.0] * len(rollouts)
        if any(trajectory.next_tokens is not None for trajectory in trajectories):
            final_values = run_phase("values-final", partial(critic.final_values, trajectories))
        rows = zip(rollouts, values, final_values, strict=True)
        return [replace(rollout, values=row, final_value=final_value) for rollout, row, final_value in rows]

    def _reference_logprobs(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        assert self.reference is not None
        if not self.differs_from_reference():
            return [trajectory.sampler_logprobs for trajectory in trajectories]
        return _finite(
            self.reference.logprobs_for_kl(trajectories), "reference's log-probabilities", "Check its weights"
        )

    def _values(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        assert self.critic is not None
        return _finite_values(self.critic.values(trajectories))


def _finite_values(rows: list[Tensor]) -> list[Tensor]:
    return _finite(rows, "critic's values", "Check its weights, lower --critic_lr")


def _finite(rows: list[Tensor], what: str, cure: str) -> list[Tensor]:
    if not all(row.isfinite().all() for row in rows):
        raise RotaError(f"The {what} are not finite. {cure}, or use a wider --dtype than fp16.")
    return rows
