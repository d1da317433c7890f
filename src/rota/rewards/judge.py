"""Rewards from a language model behind an OpenAI-compatible endpoint."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rota.config.groups.judge import JudgeFlags
from rota.data.prompts import Response
from rota.engine.context import Context
from rota.errors import SKIP_ADVICE, RewardError
from rota.log import logger
from rota.rewards.judge_prompt import JudgePrompt, read_verdict
from rota.rewards.reward import Reward, Score, ScoringStep, on_last_actions
from rota.user_code.calling import wait_for

_DEFAULT_TIMEOUT = 120.0
_FAILURES_BEFORE_GIVING_UP = 24
_ADVICE_BY_STATUS = {
    401: "Check the key in the variable that --judge_key_env names.",
    403: "Check the key in the variable that --judge_key_env names.",
    404: "Check --judge_model, and that --judge_url ends as the API's base does, which is usually in /v1.",
}


@dataclass(frozen=True)
class _RequestFailure:
    """A request that has failed in spite of its retries."""

    message: str
    advice: str | None = None  # if the cause is in the settings, so that every other request will fail too


@dataclass(frozen=True)
class JudgeReward(Reward):
    """The score that a judge gives each response. Only the first rank sends requests."""

    kind = "judge"

    flags: JudgeFlags
    prompt: JudgePrompt
    timeout: float | None  # for one request
    skips_failures: bool
    context: Context

    def score(self, responses: Sequence[Response], when: ScoringStep) -> list[Score]:
        return self.context.mesh.on_lead(lambda: self._scores(responses, wait_for(self._ask_all(responses))))

    async def _ask_all(self, responses: Sequence[Response]) -> list[str | _RequestFailure]:
        """Return the judge's reply to each response. Once it is clear that the run must stop, no more are sent."""
        import openai  # it takes a second to import

        flags = self.flags
        replies: dict[int, str | _RequestFailure] = {}
        waiting = iter(enumerate(responses))

        async def work(client: openai.AsyncOpenAI, bar: Any) -> None:
            for index, response in waiting:
                replies[index] = await self._ask(client, response)
                bar.update()
                if isinstance(replies[index], _RequestFailure):
                    self._stop_if_hopeless(list(replies.values()), len(responses))

        # The client retries timeouts, rate limits and server errors, and waits as long as Retry-After says.
        async with openai.AsyncOpenAI(
            base_url=flags.judge_url,
            api_key=self._key or "none",
            timeout=self.timeout or _DEFAULT_TIMEOUT,
            max_retries=flags.judge_retries,
        ) as client:
            with self.context.progress("judge", len(responses)) as bar:
                try:
                    async with asyncio.TaskGroup() as workers:
                        for _ in range(flags.judge_concurrency):
                            workers.create_task(work(client, bar))
                except* RewardError as errors:
                    raise errors.exceptions[0] from None
        return [replies[index] for index in range(len(responses))]

    async def _ask(self, client: Any, response: Response) -> str | _RequestFailure:
        import openai

        try:
            completion = await client.chat.completions.create(
                model=self.flags.judge_model,
                messages=[{"role": "user", "content": self.prompt.message(response)}],
                extra_body={
                    key: value
                    for key, value in {"temperature": 0, **(self.flags.judge_options or {})}.items()
                    if value is not None
                },
            )
            choice = completion.choices[0]
            # The last line of a reply that was cut off is no verdict, even if it is a number.
            return "" if choice.finish_reason == "length" else str(choice.message.content or "")
        except openai.APIStatusError as error:
            body = self._without_key(error.response.text)
            return _RequestFailure(
                f"status {error.status_code}, {body!r:.200}", _ADVICE_BY_STATUS.get(error.status_code)
            )
        except openai.APITimeoutError:
            return _RequestFailure(f"no reply within --reward_timeout {self.timeout or _DEFAULT_TIMEOUT:g} s")
        except openai.APIError as error:
            return _RequestFailure(self._without_key(f"{error.message.rstrip('.')} ({error.__cause__})"))
        except (AttributeError, IndexError, TypeError, ValueError):
            return _RequestFailure("a reply that is not a chat completion")

    def _stop_if_hopeless(self, replies: Sequence[str | _RequestFailure], total: int) -> None:
        """Raise `RewardError` for the newest reply, which is a failure, unless its response may be left out."""
        failure = replies[-1]
        assert isinstance(failure, _RequestFailure)
        all_fail = all(isinstance(reply, _RequestFailure) for reply in replies)
        if failure.advice:
            advice = failure.advice
        elif not self.skips_failures:
            advice = f"Check the server, or raise --judge_retries. {SKIP_ADVICE}"
        elif all_fail and len(replies) >= max(2, min(total, _FAILURES_BEFORE_GIVING_UP)):
            advice = f"All {len(replies)} requests have failed, so the run stops in spite of --on_reward_error skip."
        else:
            return
        raise RewardError(f"The judge at {self.flags.judge_url} failed with {failure.message}. {advice}")

    def _scores(self, responses: Sequence[Response], replies: Sequence[str | _RequestFailure]) -> list[Score]:
        scores = []
        for response, reply in zip(responses, replies, strict=True):
            if isinstance(reply, _RequestFailure):
                scores.append(Score(None, "failed"))
            elif (verdict := read_verdict(reply)) is None:
                scores.append(Score(None, "unreadable", extra={"judge_reply": self._without_key(reply)}))
            else:
                scores.append(Score(on_last_actions([verdict], [response], "The judge")[0]))
        if failures := [reply for reply in replies if isinstance(reply, _RequestFailure)]:
            logger.warning(
                f"The judge failed for {len(failures)} of {len(replies)} responses, which are left out. "
                f"The first failed with {failures[0].message}."
            )
        if unreadable := [score.extra["judge_reply"] for score in scores if score.failure == "unreadable"]:
            rule = f"A reply should end with a line that holds only a number, but one ends in {unreadable[0][-80:]!r}."
            if len(unreadable) == len(replies) >= _FAILURES_BEFORE_GIVING_UP:
                raise RewardError(
                    f"All {len(replies)} of the judge's verdicts are unreadable. {rule} Change --judge_prompt, or "
                    "allow longer replies in --judge_options."
                )
            logger.warning(
                f"{len(unreadable)} of the judge's {len(replies)} verdicts are unreadable, and their responses are "
                f"left out. {rule}"
            )
        return scores

    @property
    def _key(self) -> str:
        return os.environ.get(self.flags.judge_key_variable, "").strip()

    def _without_key(self, text: str) -> str:
        """Return a text from the server without the key, which some servers quote when they refuse it."""
        return text.replace(self._key, "<key>") if self._key else text
