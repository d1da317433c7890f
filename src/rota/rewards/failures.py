"""The two policies of --on_reward_error for a function that fails: stop and name the cause, or leave samples out."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby

from rota.data.prompts import Response
from rota.errors import SKIP_ADVICE, RewardError
from rota.log import logger
from rota.rewards.reward import Score

Call = Callable[[Sequence[Response]], list[Score]]

# HTTP clients share no base class, but their exceptions have names like these.
_SERVICE_ERRORS = re.compile("Connect|Timeout|HTTP|URL|API|RateLimit|Transport")
_RESPONSES_BEFORE_GIVING_UP = 24


def score_or_stop(call: Call, responses: Sequence[Response]) -> list[Score]:
    """Return the scores of one call. If the function raises an exception, look for the response that makes it do so."""
    try:
        return call(responses)
    except RewardError as error:
        cause = error.__cause__
        if cause is None:
            raise RewardError(f"{error} {SKIP_ADVICE}") from None
        raise RewardError(f"{error} {_blame(call, responses, cause)}") from cause


def score_or_skip(call: Call, responses: Sequence[Response]) -> list[Score]:
    """Return the scores, with a mark on each response for which the function fails.

    After a failure, each prompt's responses are scored apart, and if that fails, each response. A function that fails
    for every response to several prompts is broken or cut off from its service, so it still stops the run.
    """
    errors: list[RewardError] = []

    def attempt(some: Sequence[Response]) -> list[Score] | None:
        try:
            return call(some)
        except RewardError as error:
            errors.append(error)
            return None

    if (scores := attempt(responses)) is not None:
        return scores
    groups = [list(group) for _, group in groupby(responses, lambda response: response.trajectory.group)]
    scores = []
    for tried, group in enumerate(groups, 1):
        together = attempt(group) if len(group) > 1 and len(groups) > 1 else None
        scores += together or [(attempt([response]) or [Score(None, "failed")])[0] for response in group]
        has_tried_enough = tried > 1 and (tried == len(groups) or len(scores) >= _RESPONSES_BEFORE_GIVING_UP)
        if has_tried_enough and all(score.failure for score in scores):
            raise RewardError(
                f"{errors[-1]} It has failed for each of the {len(scores)} responses that it was given alone, so the "
                "run stops in spite of --on_reward_error skip."
            ) from errors[-1].__cause__
    if failed := [response for response, score in zip(responses, scores, strict=True) if score.failure]:
        logger.warning(
            f"{errors[-1]} {len(failed)} of {len(responses)} responses are left out, among them one to "
            f"{failed[-1].prompt.record.where}."
        )
    return scores


def _blame(call: Call, responses: Sequence[Response], cause: BaseException) -> str:
    """Return a sentence on whether one response causes an exception. Calls may cost money, so few are made."""

    def fails(some: Sequence[Response]) -> bool:
        try:
            call(some)
        except RewardError as again:
            return repr(again.__cause__) == repr(cause)
        return False

    def search(some: Sequence[Response]) -> Response | None:
        if len(some) == 1:
            return some[0]
        return next((search(half) for half in (some[: len(some) // 2], some[len(some) // 2 :]) if fails(half)), None)

    if _is_from_a_service(cause):
        return "That looks like an outage, so the function was not called again."
    ends = [response for response in (responses[0], responses[-1]) if fails([response])] if len(responses) > 1 else []
    if len(ends) == 2:
        return "It does so for the first response alone and for the last, so the cause is not one record."
    if culprit := ends[0] if ends else search(responses):
        return f"It does so for the response {culprit.text!r:.80} to {culprit.prompt.record.where}. {SKIP_ADVICE}"
    return f"No single response makes it do so. {SKIP_ADVICE}"


def _is_from_a_service(error: BaseException | None) -> bool:
    if error is None:
        return False
    has_the_name = any(_SERVICE_ERRORS.search(kind.__name__) for kind in type(error).__mro__)
    is_a_subprocess = type(error).__module__.startswith(("subprocess", "multiprocessing"))
    return (has_the_name and not is_a_subprocess) or _is_from_a_service(error.__cause__)
