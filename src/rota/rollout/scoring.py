"""Turning responses into rollouts, by passing them through the reference and every source of reward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rota.algorithms.kl import compare_with_sampler
from rota.config.groups.reward import RewardFlags
from rota.data.prompts import Response
from rota.rewards.reward import Reward, Score, ScoringStep
from rota.rewards.total import sums_by_kind, weighted_sum, with_length_penalties
from rota.rollout.rollout import LeftOut, Rollout
from rota.trajectory import Trajectory

# Returns the result of a named phase's work. It may time the work, save its result, or return a result saved earlier.
RunPhase = Callable[[str, Callable[[], Any]], Any]


def run_directly(name: str, work: Callable[[], Any]) -> Any:
    """Run a phase without timing or saving it."""
    return work()


@dataclass(frozen=True)
class Scorer:
    """The rewards of a run or an evaluation, and the reference if the KL is measured."""

    flags: RewardFlags
    rewards: Sequence[Reward]
    reference_logprobs: Callable[[Sequence[Trajectory]], list[Tensor]] | None = None

    def score(
        self, responses: Sequence[Response], when: ScoringStep, version: int = 0, run_phase: RunPhase = run_directly
    ) -> list[Rollout]:
        """Add the reference's log-probabilities and the rewards to the responses. A failed episode gets neither."""
        playable = [response for response in responses if not response.trajectory.has_failed]
        scored = iter(self._score(playable, when, version, run_phase) if playable else ())
        failure = {reward.name: Score(None, "failed") for reward in self.rewards}
        return [
            self._rollout(r, version, None, failure) if r.trajectory.has_failed else next(scored) for r in responses
        ]

    def _score(
        self, responses: Sequence[Response], when: ScoringStep, version: int, run_phase: RunPhase
    ) -> list[Rollout]:
        references: Sequence[Tensor | None] = [None] * len(responses)
        if self.reference_logprobs:
            references = run_phase("reference", partial(self.reference_logprobs, [r.trajectory for r in responses]))
        scores: list[dict[str, Score]] = [{} for _ in responses]
        for index, reward in enumerate(self.rewards):
            # Each reward is a phase of its own, so that one which fails loses no other's work.
            found = run_phase(self._phase_name(index), partial(reward.score, responses, when))
            for of_response, score in zip(scores, found, strict=True):
                of_response[reward.name] = score if isinstance(score, Score) else Score(score)
        rows = zip(responses, references, scores, strict=True)
        return [self._rollout(response, version, reference, by_name) for response, reference, by_name in rows]

    def _phase_name(self, index: int) -> str:
        """Return the name under which the scores of the reward at `index` are saved. Stored runs depend on it."""
        kind = self.rewards[index].kind
        if index == 0:
            return "score"
        return f"score-{kind}-{index}" if self.rewards[index - 1].kind == kind else f"score-{kind}"

    def _rollout(self, response: Response, version: int, reference: Tensor | None, scores: dict[str, Score]) -> Rollout:
        left_out: LeftOut | None = None
        score = weighted_sum(self.rewards, scores)
        if score is None:
            failures = (scores[reward.name].failure for reward in self.rewards if reward.weight)
            left_out = next(filter(None, failures), None) or "no_reward"
            score = torch.zeros(response.trajectory.num_actions)
        logprobs, kl = (None, None) if reference is None else compare_with_sampler(response.trajectory, reference)
        return Rollout(
            response,
            version,
            logprobs,
            sums_by_kind(self.rewards, scores),
            score,
            score if left_out else with_length_penalties(score, response, self.flags),
            kl_estimates=kl,
            left_out=left_out,
            totals={name: None if s.values is None else s.values.sum().item() for name, s in scores.items()},
            metrics={name: value for s in scores.values() for name, value in s.metrics.items()},
            extra={name: value for s in scores.values() for name, value in s.extra.items()},
        )
