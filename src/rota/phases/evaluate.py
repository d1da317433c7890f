"""Judging greedy answers to held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import Tensor

from rota.data.prompts import Prompt, Response
from rota.ppo.records import Sample
from rota.tasks import grade


@dataclass(frozen=True)
class Evaluation:
    results: list[dict[str, Any]]  # one for each prompt, in the file's order
    summary: dict[str, float]


def grade_answers(task: str, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Evaluation:
    """Every prompt counts. A response that was cut off is wrong, whatever it holds."""
    results = _results(prompts, responses)
    for result in results:
        verdict = grade(task, result["output"], result["label"])
        result.update(predict=verdict.predict, correct=verdict.correct and result["finished"])
    accuracy = fmean(result["correct"] for result in results)
    missing = sum(result["predict"] is None for result in results)
    return Evaluation(results, {"accuracy": accuracy, "missing": missing, **_lengths(results, responses)})


def describe_answers(
    prompts: Sequence[Prompt],
    responses: Sequence[Response],
    samples: Sequence[Sample],
    reference_logprobs: Sequence[Tensor],
    scores: Sequence[Tensor] | None,
) -> Evaluation:
    """Without labels: KL, length, and the reward unless it is the grader's."""
    results = _results(prompts, responses)
    kl = sum((s.sampler_logprobs - r).sum().item() for s, r in zip(samples, reference_logprobs, strict=True))
    summary = {"kl": kl / sum(sample.response_length for sample in samples), **_lengths(results, responses)}
    if scores is None:
        return Evaluation(results, summary)
    rewards = {r.prompt.index: score.sum().item() for r, score in zip(responses, scores, strict=True)}
    for prompt, result in zip(prompts, results, strict=True):
        result["reward"] = rewards.get(prompt.index)
    return Evaluation(results, {"reward_mean": fmean(rewards.values()), **summary})


def _results(prompts: Sequence[Prompt], responses: Sequence[Response]) -> list[dict[str, Any]]:
    """A prompt that was too long has no response, and counts as cut off before its first token."""
    answered = {response.prompt.index: response for response in responses}
    in_order = [answered.get(prompt.index) or Response(prompt, [], "", finished=False) for prompt in prompts]
    return [
        {
            "instruction": response.prompt.record.instruction,
            "output": response.text,
            "label": response.prompt.record.label,
            "predict": None,
            "correct": None,
            "finished": response.finished,
        }
        for response in in_order
    ]


def _lengths(results: Sequence[dict[str, Any]], responses: Sequence[Response]) -> dict[str, float]:
    return {
        "cut_off": sum(not result["finished"] for result in results),
        "records": len(results),
        "response_length": fmean(len(response.ids) for response in responses),
    }
