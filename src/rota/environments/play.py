"""One episode while it is played: it passes the policy's turns to the environment or the tools, and keeps the score."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

from rota.config.iterables import with_missing_values
from rota.config.prompting import INSTRUCTION, template_fields
from rota.data.observations import ObservationEncoder, as_turns
from rota.data.prompts import Prompt
from rota.data.records import with_prompt
from rota.data.stop_strings import response_text
from rota.environments import tools
from rota.environments.environment import Environment, Observation, Step, read_opening, read_step
from rota.environments.rules import EpisodeRules
from rota.environments.tool_calls import ParsedTurn
from rota.errors import EnvError, RotaError
from rota.functions import describe_error, function_name
from rota.generation.rows import Turn
from rota.trajectory import Ending, Episode, Message
from rota.user_code.threads import Caller


class Play:
    """The state of one episode. Each `start_...` begins a call in the episode's thread, which is then `pending`."""

    def __init__(
        self, prompt: Prompt, seed: int, rules: EpisodeRules, encoder: ObservationEncoder, caller: Caller
    ) -> None:
        self.prompt = prompt
        self.pending: Future[Any] | None = None
        self.caller = caller
        self.episode = Episode(None, [], [], [], ending="done")
        self._seed = seed
        self._rules = rules
        self._encoder = encoder
        self._env: Environment | None = None
        self._called: Literal["reset", "step", "tools", "close"] = "reset"  # last
        self._tool_results: list[Message] = []  # of the current turn, so far
        self._turn = ParsedTurn("")
        self._last_action = 0
        self._newest_input = prompt.ids  # the prompt, or the observation before the current turn
        self._length = len(prompt.ids)
        self._success: bool | None = None

    @property
    def name(self) -> str:
        """The words by which messages name this episode."""
        return f"{self.prompt.record.where} (seed {self._seed})"

    def start_reset(self) -> None:
        make_env = self._rules.make_env
        record = deepcopy(with_missing_values(dict(self.prompt.record.fields)))

        def reset(call: Callable[..., Any]) -> Observation | None:
            if make_env is None:
                return None
            self._env = env = call(make_env)
            return read_opening(call(env.reset, record, self._seed))

        self.pending = self.caller.start(reset)

    def finish_reset(self) -> None:
        """Take the result of `reset`, and settle the episode's prompt."""
        opening = self._take_result()
        if self.episode.failure:
            return
        record = self.prompt.record
        ids = self.prompt.ids
        if opening is not None:
            if template_fields(template := self._rules.form.prompt_template or "") and INSTRUCTION in template:
                self._fail(
                    "returned a prompt from reset, so --prompt_template cannot name columns. Fill them in reset."
                )
                return
            try:
                record = with_prompt(record, opening)
                ids = self._rules.form.encode_checked(record)
            except RotaError as error:
                self._fail(f"returned a prompt from reset that cannot be used: {error}")
                return
        elif not record.has_prompt:
            self._fail("returned None from reset, which keeps the record's prompt, but the record has none.")
            return
        self._newest_input = ids
        self._length = len(ids)
        self.prompt = replace(self.prompt, record=record, ids=ids, max_new_tokens=self._room())
        self.episode = replace(self.episode, prompt=opening)
        if self._room() < 1:
            reason = f"has {len(ids)} tokens, which leave no room for a turn within --max_seq_len. Raise it."
            self._end("out_of_tokens", failure=f"The prompt of {self.name} {reason}")

    def start_step(self, response: list[int], stop_ids: Collection[int]) -> None:
        """Give a turn to the tools if it calls any, and else to the environment. Without one, the episode ends."""
        toolbox = self._rules.toolbox
        env = self._env
        text = response_text(response, self._rules.form.tokenizer, stop_ids, self.prompt.stop)
        has_stopped = response[-1] in stop_ids or text.endswith(self.prompt.stop)
        turn = toolbox.parse(text, self._newest_input) if toolbox and has_stopped else ParsedTurn(text)
        self._turn = turn
        self._last_action = response[-1]
        self._length += len(response)
        self.episode.messages.append(tools.assistant_message(turn))
        self.episode.turn_lengths.append(len(response))
        self.episode.rewards.append(0.0)
        if toolbox and (turn.calls or turn.is_malformed):
            self._start_tools(toolbox)
        elif env is not None:
            self._called = "step"
            self.pending = self.caller.start(lambda call: read_step(call(env.step, text)))
        else:
            self.pending = Future()
            self.pending.set_result(Step("", terminated=has_stopped))

    def finish_step(self) -> Turn | None:
        """Take the answer to the policy's turn, and return its next turn, or None if the episode has ended."""
        step: Step | None = self._take_result()
        if step is None:
            return None
        self.episode.rewards[-1] = step.reward
        self._success = self._success if step.success is None else step.success
        messages: list[Message] = as_turns(step.observation) if step.observation else []
        self.episode.messages.extend(messages)
        if step.terminated:
            self._end("done")
        elif self._env is None and not messages:
            self._end("out_of_tokens")
        else:
            return self._next_turn(step)
        return None

    def time_out(self) -> None:
        """Give up on the pending call. A tool's delay goes back to the policy, as its errors do."""
        results = list(self._tool_results)
        self.caller.abandon()
        limit = f"{self._rules.timeout:g} s"
        self.pending = Future()
        if self._called == "tools":
            self.pending.set_result(Step(tools.after_timeout(self._turn, results, limit)))
        else:
            self.pending.set_exception(EnvError(f"took longer than --reward_timeout {limit} for {self._called}."))

    def start_close(self) -> None:
        """Call the environment's `close`, if it has one and this has not been done. The thread ends after that."""
        if self._called == "close":
            return
        self._called = "close"
        if self.pending and not self.pending.done():
            self.caller.abandon()
        self.pending = None
        if callable(close := getattr(self._env, "close", None)):
            self.pending = self.caller.start(lambda call: call(close))
        self._env = None
        self.caller.close()

    def _start_tools(self, toolbox: tools.Toolbox) -> None:
        turn = self._turn
        results = self._tool_results = []

        def run(call: Callable[..., Any]) -> Step:
            for result in toolbox.run(turn, call):
                results.append(result)
            return Step(results)

        self._called = "tools"
        self.pending = self.caller.start(run)

    def _next_turn(self, step: Step) -> Turn | None:
        try:
            tokens = self._encoder.encode(step.observation, self.prompt.record, self._last_action)
        except RotaError as error:
            self._fail(f"returned an observation that cannot be used: {error}")
            return None
        self._newest_input = tokens
        self._length += len(tokens)
        if step.truncated or len(self.episode.rewards) == self._rules.max_turns:
            self._end("out_of_turns")
        elif self._room() < 1:
            self._end("out_of_tokens")
        else:
            return Turn(tokens, self._room())
        if self._env is not None:
            # A value is read at the observation's end, so of one that does not fit, the end is kept.
            fitting = max(self._rules.max_seq_len - self._length + len(tokens), 1)
            self.episode = replace(self.episode, next_tokens=tokens[-fitting:])
        return None

    def _room(self) -> int:
        """Return the number of tokens that the next turn may have."""
        return min(self._rules.max_new_tokens, self._rules.max_seq_len - self._length)

    def _take_result(self) -> Any:
        """Return the result of the pending call, or None if it has failed."""
        assert self.pending is not None
        future = self.pending
        self.pending = None
        error = future.exception()
        if error is None:
            return future.result()
        self._fail(str(error) if isinstance(error, EnvError) else f"raised {describe_error(error)}")
        return None

    def _fail(self, problem: str) -> None:
        make_env = self._rules.make_env
        subject = f"the environment {function_name(make_env)}" if make_env else "a tool"
        turn = f"In turn {len(self.episode.rewards)} of" if self.episode.rewards else "At the start of"
        self._end("failed", failure=f"{turn} {self.name}, {subject} {problem}")

    def _end(self, ending: Ending, failure: str | None = None) -> None:
        won = self._success
        if won is None:
            won = ending == "done" and self.episode.rewards[-1] > 0
        self.episode = replace(self.episode, ending=ending, won=won and not failure, failure=failure)
