"""Evaluation: answers to held-out prompts, graded against their labels or scored by the rewards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from rota.data.prompts import Prompt, Response
from rota.engine.context import Context
from rota.engine.model import Model
from rota.environments.rules import EpisodeRules
from rota.estimates import mean_interval, rate_interval
from rota.generation.sampling import Sampling
from rota.rewards.grading import grade_responses
from rota.rewards.reward import ScoringStep
from rota.rollout.collector import RolloutCollector
from rota.rollout.scoring import Scorer, run_directly
from rota.rollout.statistics import episode_fields, episode_metrics, logged_metrics, mean_kl, mean_or_none, reward_means
from rota.trajectory import Trajectory

Result = dict[str, Any]  # what is known of one response, as a results file holds it

# A reward function may not log a metric under the names that are added to a summary later.
_ADDED_LATER = ("epoch", "round", "accuracy", "results_file", "questions", "model", "settings")


@dataclass(frozen=True)
class Evaluation:
    """The outcome of one pass over the held-out records."""

    summary: dict[str, Any]
    groups: list[list[Result]] = field(default_factory=list)  # for each prompt, in the file's order

    @property
    def results(self) -> list[Result]:
        return [result for group in self.groups for result in group]

    def joined_with(self, other: "Evaluation") -> "Evaluation":
        """Add what another evaluation says of the same responses. Its values win where both have one."""
        groups = [
            [ours | theirs for ours, theirs in zip(*pair, strict=True)]
            for pair in zip(self.groups, other.groups, strict=True)
        ]
        return Evaluation(self.summary | other.summary, groups)


def evaluate_policy(
    collector: RolloutCollector, prompts: Sequence[Prompt], task: str | None, rounds: int
) -> Evaluation:
    """Evaluate an actor after so many rounds, by the grader of `task` or else by its KL and its other rewards."""
    when = ScoringStep(rounds, is_evaluation=True)
    responses = answer(collector.actor, prompts, collector.rules)
    if task:
        evaluation = grade_answers(task, prompts, responses, collector.actor.session.context)
    else:
        need_no_labels = [reward for reward in collector.rewards if reward.kind not in ("grader", "teacher")]
        evaluation = score_answers(replace(collector.scorer, rewards=need_no_labels), prompts, responses, when)
    if collector.config.env:
        evaluation = evaluation.joined_with(count_wins(prompts, responses))
    if teachers := [reward for reward in collector.rewards if reward.kind == "teacher"]:
        # Greedy answers would not measure a KL. These are sampled, with the same random numbers in each evaluation.
        sampled = collector.sample(0, [response.prompt for response in responses], run_directly)
        evaluation.summary.update(logged_metrics(Scorer(collector.config, teachers).score(sampled, when), ()))
    return evaluation


def answer(
    policy: Model, prompts: Sequence[Prompt], rules: EpisodeRules | None, n: int = 1, sampling: Sampling | None = None
) -> list[Response]:
    """Return `n` responses to each prompt that leaves room for one. Without `sampling`, they are greedy."""
    answerable = [prompt for prompt in prompts if prompt.max_new_tokens > 0]
    trajectories = policy.annotate(policy.generate(answerable, n, sampling, 0, rules), answerable, sampling, 0)
    return [Response.to(answerable[trajectory.group], trajectory) for trajectory in trajectories]


def grade_answers(task: str, prompts: Sequence[Prompt], responses: Sequence[Response], context: Context) -> Evaluation:
    """Return the accuracy over all prompts. A response that was cut off is wrong, whatever it holds."""
    evaluation = ungraded(prompts, responses)
    in_order = [response for group in _by_prompt(prompts, responses) for response in group]
    grades = grade_responses("grade", task, in_order, context)
    for result, verdict in zip(evaluation.results, grades, strict=True):
        result.update(predict=verdict.predict, correct=verdict.correct and result["finished"])
    summary = {
        **_accuracy(evaluation.groups),
        "missing": sum(verdict.predict is None for verdict in grades),
        "grader_errors": sum(verdict.failed for verdict in grades),
    }
    return replace(evaluation, summary=summary | evaluation.summary)


def count_wins(prompts: Sequence[Prompt], responses: Sequence[Response]) -> Evaluation:
    """Return the share of an environment's episodes that were won as the accuracy. One that failed counts as lost."""
    evaluation = ungraded(prompts, responses)
    results = evaluation.results
    for result in results:
        result["correct"] = result.get("won", False)
        result["predict"] = None if "failure" in result else "won" if result["correct"] else "lost"
    summary = {
        **_accuracy(evaluation.groups),
        "missing": sum("failure" in result for result in results),
        "reward_env": mean_or_none(sum(r["turn_rewards"]) for r in results if "won" in r and "failure" not in r),
    }
    return replace(evaluation, summary=summary | evaluation.summary)


def score_answers(
    scorer: Scorer, prompts: Sequence[Prompt], responses: Sequence[Response], when: ScoringStep
) -> Evaluation:
    """Return the mean reward with its interval, the mean of each source, the KL and the lengths."""
    evaluation = ungraded(prompts, responses)
    rollouts = scorer.score(responses, when)
    summary: dict[str, Any] = {}
    if scorer.rewards:
        remaining = iter(rollouts)
        for prompt, group in zip(prompts, evaluation.groups, strict=True):
            for result in group:
                rollout = next(remaining) if prompt.max_new_tokens > 0 else None
                result["reward"] = rollout.total_reward if rollout else None
                if rollout and len(rollout.totals) > 1:
                    result["reward_parts"] = rollout.totals
        summary = _mean_reward(evaluation.groups) | reward_means(rollouts)
    summary |= {"kl": mean_kl(rollouts), **evaluation.summary}
    return replace(evaluation, summary=summary | logged_metrics(rollouts, [*summary, *_ADDED_LATER]))


def mean_reward_of(group: Sequence[Result]) -> float | None:
    """Return the mean reward of the responses to one prompt, or None if none of them has a reward."""
    return mean_or_none(result.get("reward") for result in group)


def _mean_reward(groups: Sequence[Sequence[Result]]) -> dict[str, float]:
    means = [mean for group in groups if (mean := mean_reward_of(group)) is not None]
    summary = {"reward_mean": fmean(means)} if means else {}
    if interval := mean_interval(means):
        summary["reward_mean_low"], summary["reward_mean_high"] = interval
    return summary


def _accuracy(groups: Sequence[Sequence[Result]]) -> dict[str, float]:
    rates = [fmean(result["correct"] for result in group) for group in groups]
    low, high = rate_interval(rates, len(groups[0]))
    return {"accuracy": fmean(rates), "accuracy_low": low, "accuracy_high": high}


def _by_prompt(prompts: Sequence[Prompt], responses: Sequence[Response]) -> list[list[Response]]:
    """Return the responses to every prompt. A prompt that was too long gets empty ones, which count as cut off."""
    answered = defaultdict(list)
    for response in responses:
        answered[response.prompt.index].append(response)
    n = max(map(len, answered.values()), default=1)
    return [
        answered.get(prompt.index) or [Response(prompt, Trajectory.from_response(prompt.ids, [], finished=False))] * n
        for prompt in prompts
    ]


def ungraded(prompts: Sequence[Prompt], responses: Sequence[Response]) -> Evaluation:
    """Return the responses and their lengths, before anything has judged them."""
    groups = [list(map(_result, group)) for group in _by_prompt(prompts, responses)]
    summary = {
        "cut_off": sum(not result["finished"] for group in groups for result in group),
        "records": len(groups),
        "response_length": fmean(response.trajectory.num_actions for response in responses),
        **episode_metrics([response.trajectory for response in responses]),
    }
    return Evaluation(summary, groups)


def _result(response: Response) -> Result:
    episode = response.trajectory.episode
    return {
        "instruction": response.prompt.record.instruction,
        "output": response.text,
        "label": response.prompt.record.label,
        "predict": None,
        "correct": None,
        "finished": response.finished,
        **(episode_fields(episode) if episode else {}),
    }
