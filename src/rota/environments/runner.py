"""Playing many episodes side by side, while the engine samples their turns."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from rota.data.observations import ObservationEncoder
from rota.data.prompts import Prompt
from rota.environments.play import Play
from rota.environments.rules import EpisodeRules
from rota.errors import SKIP_ADVICE, EnvError, RotaError
from rota.generation.rows import Turn
from rota.log import logger
from rota.parallel.group import Group
from rota.trajectory import Episode
from rota.user_code.calling import keeping_process_state
from rota.user_code.threads import Caller, GlobalGenerators

# Which rows share a step changes their logits by rounding. So that this does not depend on the timing of threads, a
# step waits for calls that have just begun. It gives up on a slow one, and waits only so much in all.
_SECONDS_FOR_ONE_STEP = 0.5
_SECONDS_IN_ALL = 2.0
_SECONDS_MORE_PER_CALL = 0.003

_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_BEFORE_A_WARNING = 60
_SECONDS_FOR_CLOSING = 10.0


class EpisodeRunner:
    """The engine's `Turns` for some episodes. Of a tensor-parallel group, only the first rank calls the user's code."""

    def __init__(
        self, starts: Sequence[tuple[Prompt, int]], rules: EpisodeRules, stop_ids: Collection[int], group: Group
    ) -> None:
        """`starts` has the prompt and the seed of each episode."""
        encoder = ObservationEncoder(rules.form, stop_ids)
        self._generators = GlobalGenerators()
        self._plays = [Play(prompt, seed, rules, encoder, Caller(self._generators, seed)) for prompt, seed in starts]
        self._rules = rules
        self._stop_ids = stop_ids
        self._group = group
        self._requests: list[Play] = []  # those that have started, in the order of the engine's requests
        self._paused: dict[int, Play] = {}
        self._closing: list[Play] = []  # their calls are timed too, since they may hold the global generators
        self._just_submitted: list[Play] = []
        self._patience = _SECONDS_IN_ALL
        self._has_failed = False  # if so, the run will stop, and no further call is made
        self._has_warned = False

    @contextlib.contextmanager
    def playing(self) -> Iterator[list[Prompt | None]]:
        """Reset the environments, and yield each episode's prompt, or None if it has failed. Close them afterwards."""
        with keeping_process_state(self._rules.make_env), self._generators.restored():
            try:
                yield self._group.broadcast(None if self._group.rank else self._reset_all())
            finally:
                self._close_all()

    def episodes(self) -> list[Episode]:
        return self._group.broadcast([play.episode for play in self._plays])

    def submit(self, index: int, response: list[int]) -> None:
        if self._group.rank:
            return
        play = self._paused[index] = self._requests[index]
        if not self._has_failed:
            play.start_step(response, self._stop_ids)
            self._just_submitted.append(play)

    def collect(self, *, block: bool) -> dict[int, Turn | None]:
        return self._group.broadcast(None if self._group.rank else self._collect(block))

    def _collect(self, block: bool) -> dict[int, Turn | None]:
        self._wait_for_quick_calls()
        turns: dict[int, Turn | None] = {}
        if not self._has_failed:
            for index in self._answered(self._paused, block=block):
                play = self._paused.pop(index)
                turns[index] = play.finish_step()
                self._note_failure(play)
                if turns[index] is None:
                    play.start_close()
                    self._closing += [play] if play.pending else []
        if self._has_failed:
            turns = dict.fromkeys([*turns, *self._paused])
            self._paused.clear()
        return turns

    def _wait_for_quick_calls(self) -> None:
        calls = [play.pending for play in self._just_submitted if play.pending]
        self._just_submitted.clear()
        self._patience += _SECONDS_MORE_PER_CALL * len(calls)
        if calls:
            started = time.monotonic()
            wait(calls, timeout=min(self._patience, _SECONDS_FOR_ONE_STEP))
            self._patience = max(self._patience - (time.monotonic() - started), 0.0)

    def _reset_all(self) -> list[Prompt | None]:
        waiting = list(self._plays)
        # One episode goes first, and shows whether the environment uses the global random generators.
        while waiting and self._generators.are_used is None and not self._has_failed:
            first = waiting.pop(0)
            self._reset([first])
            if not first.episode.failure:
                self._generators.are_used = bool(self._generators.are_used)
        if not self._has_failed:
            self._reset(waiting)
        self._requests = [] if self._has_failed else [play for play in self._plays if not play.episode.failure]
        has_started = set(self._requests)
        return [play.prompt if play in has_started else None for play in self._plays]

    def _reset(self, plays: Sequence[Play]) -> None:
        for play in plays:
            play.start_reset()
        waiting = dict(enumerate(plays))
        while waiting and not self._has_failed:
            for index in self._answered(waiting, block=True):
                play = waiting.pop(index)
                play.finish_reset()
                self._note_failure(play)

    def _answered(self, plays: dict[int, Play], *, block: bool) -> list[int]:
        """Return the keys of the plays whose calls have returned or timed out. With `block`, there is at least one."""
        while True:
            self._closing = [play for play in self._closing if play.pending and not play.pending.done()]
            self._check_times([*plays.values(), *self._closing])
            calls = {index: play.pending for index, play in plays.items() if play.pending}
            answered = [index for index, call in calls.items() if call.done()]
            if self._rules.waits_for_all and len(answered) < len(calls):
                wait(calls.values(), timeout=_SECONDS_BETWEEN_CHECKS)
            elif answered or not block:
                return answered
            else:
                wait(calls.values(), timeout=_SECONDS_BETWEEN_CHECKS, return_when=FIRST_COMPLETED)

    def _check_times(self, plays: Iterable[Play]) -> None:
        timeout = self._rules.timeout
        for play in plays:
            seconds = play.caller.seconds_running
            if timeout and seconds > timeout:
                play.time_out()
            elif not timeout and seconds > _SECONDS_BEFORE_A_WARNING and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"The episode of {play.name} has waited for its environment or a tool for {seconds:.0f} s. "
                    "--reward_timeout sets a limit."
                )

    def _note_failure(self, play: Play) -> None:
        self._has_failed |= play.episode.ending == "failed" and not self._rules.skips_failures

    def _close_all(self) -> None:
        """Close the environments that are still open. The episodes are over, so an error is only worth a warning."""
        for play in self._plays:
            play.start_close()
        closing = {play: play.pending for play in self._plays if play.pending}
        wait(closing.values(), timeout=self._rules.timeout or _SECONDS_FOR_CLOSING)
        if failed := [play for play, call in closing.items() if not call.done() or call.exception()]:
            call = closing[failed[0]]
            has_raised = call.done() and not isinstance(call.exception(), EnvError)
            problem = f"raised {call.exception()!r}" if has_raised else "has not returned in time"
            for play in failed:
                play.caller.abandon()
            logger.warning(
                f"For {len(failed)} episode(s), such as {failed[0].name}, the environment's close {problem}."
            )


def check_failures(episodes: Sequence[Episode], prompt_count: int, rules: EpisodeRules) -> None:
    """Stop the run for a failed episode, or warn of it if --on_reward_error says skip.

    An environment that fails for every episode of several prompts is broken, and stops the run in any case.
    """
    failures = [episode for episode in episodes if episode.failure]
    errors = [episode for episode in failures if episode.ending == "failed"]
    if errors and not rules.skips_failures:
        raise EnvError(f"{errors[0].failure} {SKIP_ADVICE}")
    all_have_failed = len(failures) == len(episodes) and (prompt_count > 1 or not rules.skips_failures)
    if all_have_failed and not errors:
        raise RotaError(failures[0].failure)
    if all_have_failed:
        raise EnvError(
            f"{errors[0].failure} All {len(episodes)} episodes have failed, so the run stops in spite of "
            "--on_reward_error skip."
        )
    if failures:
        logger.warning(
            f"{failures[0].failure} {len(failures)} of {len(episodes)} episodes are left out of training, or "
            "count as lost in an evaluation."
        )
