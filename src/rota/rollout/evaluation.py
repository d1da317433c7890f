"""Evaluation: greedy answers to held-out prompts, graded against their labels or scored by the rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist, fmean
from typing import Any

from rota.data.prompts import Prompt, Response
from rota.engine.context import Context
from rota.engine.model import Model
from rota.environments.rules import EpisodeRules
from rota.rewards.grading import grade_responses
from rota.rewards.reward import ScoringStep
from rota.rollout.collector import RolloutCollector, run_directly
from rota.rollout.statistics import episode_fields, episode_metrics, logged_metrics, mean_kl, mean_or_none, reward_means
from rota.trajectory import Trajectory


@dataclass(frozen=True)
class Evaluation:
    """The outcome of one pass over the held-out records."""

    summary: dict[str, Any]
    results: list[dict[str, Any]] = field(default_factory=list)  # one for each prompt, in the file's order


def evaluate_policy(
    collector: RolloutCollector, prompts: Sequence[Prompt], task: str | None, rounds: int
) -> Evaluation:
    """Evaluate an actor after so many rounds, by the grader of `task` or else by its KL and its other rewards."""
    when = ScoringStep(rounds, is_evaluation=True)
    responses = answer_greedily(collector.actor, prompts, collector.rules)
    if task:
        evaluation = grade_answers(task, prompts, responses, collector.actor.session.context)
    else:
        evaluation = _score_answers(collector, prompts, responses, when)
    if collector.config.env:
        wins = count_wins(prompts, responses)
        results = [{**scored, **won} for scored, won in zip(evaluation.results, wins.results, strict=True)]
        evaluation = Evaluation(wins.summary | evaluation.summary, results)
    if teachers := [reward for reward in collector.rewards if reward.kind == "teacher"]:
        # Greedy answers would not measure a KL. These are sampled, with the same random numbers in each evaluation.
        sampled = collector.sample(0, [response.prompt for response in responses], run_directly)
        rollouts = replace(collector, rewards=teachers, reference=None).score(sampled, when, 0, run_directly)
        evaluation.summary.update(logged_metrics(rollouts, ()))
    return evaluation


def answer_greedily(policy: Model, prompts: Sequence[Prompt], rules: EpisodeRules | None = None) -> list[Response]:
    """Return the greedy response to each prompt that leaves room for one."""
    answerable = [prompt for prompt in prompts if prompt.max_new_tokens > 0]
    trajectories = policy.annotate(policy.generate(answerable, 1, None, 0, rules), answerable, None, 0)
    return [Response.to(*pair) for pair in zip(answerable, trajectories, strict=True)]


def grade_answers(task: str, prompts: Sequence[Prompt], responses: Sequence[Response], context: Context) -> Evaluation:
    """Return the accuracy over all prompts. A response that was cut off is wrong, whatever it holds."""
    in_order = _one_for_each(prompts, responses)
    results = _results(in_order)
    grades = grade_responses("grade", task, in_order, context)
    for result, verdict in zip(results, grades, strict=True):
        result.update(predict=verdict.predict, correct=verdict.correct and result["finished"])
    summary = {
        **_accuracy(results),
        "missing": sum(verdict.predict is None for verdict in grades),
        "grader_errors": sum(verdict.failed for verdict in grades),
    }
    return Evaluation(summary | _lengths(results, responses), results)


def count_wins(prompts: Sequence[Prompt], responses: Sequence[Response]) -> Evaluation:
    """Return the share of an environment's episodes that were won as the accuracy. One that failed counts as lost."""
    results = _results(_one_for_each(prompts, responses))
    for result in results:
        result["correct"] = result.get("won", False)
        result["predict"] = None if "failure" in result else "won" if result["correct"] else "lost"
    summary = {
        **_accuracy(results),
        "missing": sum("failure" in result for result in results),
        "reward_env": mean_or_none(sum(r["turn_rewards"]) for r in results if "won" in r and "failure" not in r),
    }
    return Evaluation(summary | _lengths(results, responses), results)


def _accuracy(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    right = sum(result["correct"] for result in results)
    low, high = wilson_interval(right, len(results))
    return {"accuracy": right / len(results), "accuracy_low": low, "accuracy_high": high}


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share. Unlike the normal approximation, it holds near 0 and 1."""
    z = NormalDist().inv_cdf(0.975)
    centre = (right + z**2 / 2) / (count + z**2)
    spread = z * math.sqrt(right * (count - right) / count + z**2 / 4) / (count + z**2)
    return centre - spread if right else 0.0, centre + spread if right < count else 1.0


def _score_answers(
    collector: RolloutCollector, prompts: Sequence[Prompt], responses: Sequence[Response], when: ScoringStep
) -> Evaluation:
    """Return the KL, the lengths, and the means of those rewards that need no labels."""
    results = _results(_one_for_each(prompts, responses))
    rewards = [reward for reward in collector.rewards if reward.kind not in ("grader", "teacher")]
    rollouts = replace(collector, rewards=rewards).score(responses, when, 0, run_directly)
    summary: dict[str, Any] = {}
    if rewards:
        totals = {rollout.response.prompt.index: rollout.total_reward for rollout in rollouts}
        if (mean := mean_or_none(totals.values())) is not None:
            summary["reward_mean"] = mean
        summary |= reward_means(rollouts)
        for prompt, result in zip(prompts, results, strict=True):
            result["reward"] = totals.get(prompt.index)
    summary |= {"kl": mean_kl(rollouts), **_lengths(results, responses)}
    taken = *summary, "epoch", "round", "accuracy", "results_file", "questions"
    return Evaluation(summary | logged_metrics(rollouts, taken), results)


def _one_for_each(prompts: Sequence[Prompt], responses: Sequence[Response]) -> list[Response]:
    """Return a response for every prompt. One that was too long to answer counts as cut off before its first token."""
    answered = {response.prompt.index: response for response in responses}
    return [
        answered.get(prompt.index) or Response(prompt, Trajectory.from_response(prompt.ids, [], finished=False))
        for prompt in prompts
    ]


def _results(responses: Sequence[Response]) -> list[dict[str, Any]]:
    return [
        {
            "instruction": response.prompt.record.instruction,
            "output": response.text,
            "label": response.prompt.record.label,
            "predict": None,
            "correct": None,
            "finished": response.finished,
            **(episode_fields(episode) if (episode := response.trajectory.episode) else {}),
        }
        for response in responses
    ]


def _lengths(results: Sequence[dict[str, Any]], responses: Sequence[Response]) -> dict[str, float]:
    return {
        "cut_off": sum(not result["finished"] for result in results),
        "records": len(results),
        "response_length": fmean(response.trajectory.num_actions for response in responses),
        **episode_metrics([response.trajectory for response in responses]),
    }
