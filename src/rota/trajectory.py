"""The trajectory: the record that sampling returns, and that every pass through a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, groupby
from typing import Any, Literal, Self

import torch
from torch import Tensor

from rota.errors import RotaError

Message = dict[str, Any]  # of a chat, with at least `role` and `content`
Ending = Literal["done", "out_of_turns", "out_of_tokens", "failed"]


@dataclass(frozen=True)
class Episode:
    """What happened in a trajectory that was played in an environment or with tools."""

    prompt: str | list[Message] | None  # that the environment's `reset` gave in place of the record's
    messages: list[Message]  # all that followed the prompt: the policy's turns, the observations, and tools' results
    turn_lengths: list[int]  # the number of actions in each of the policy's turns
    rewards: list[float]  # the environment's, for each of those turns
    ending: Ending
    won: bool = False
    failure: str | None = None  # why it cannot be trained on, as a sentence
    # If a limit has cut an environment's episode off: the tokens that would have come before the next action.
    next_tokens: list[int] | None = None


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A sequence of tokens, of which some are the policy's actions.

    The other tokens, such as the prompt or a tool's output, are read but never trained on. Log-probabilities, values,
    advantages and losses all have one entry for each action, in the order of the actions.

    Example:
        >>> Trajectory(tokens=[1, 7, 9, 2], action_mask=[False, False, True, True]).response_ids
        [9, 2]
    """

    tokens: list[int]  # all of them, with the prompt and any stop token
    action_mask: list[bool]  # for each token, whether it is an action
    logprobs: Tensor | None = None  # the sampler's, after temperature and before any truncation; None if not sampled
    text: str = ""  # the response or the last turn, without its stop token, and up to the end of any stop string
    group: int = 0  # the index of its prompt among those that were sampled together
    finished: bool = True  # False if it was cut off at a limit on its length or its turns
    entropies: Tensor | None = None  # of the distributions that the actions were drawn from
    temperature: float = 1.0  # of the sampler; later log-probabilities are computed at the same temperature
    round: int = 0  # which call of the sampler made it; groups of different rounds are never compared
    # If top-k, top-p or min-p narrowed the sampler's choice: for each action a second token, drawn without them,
    # and its log-probability. The actions are then no fair sample of the policy, so the KL is measured on these.
    untruncated_tokens: list[int] | None = None
    untruncated_logprobs: Tensor | None = None
    values: Tensor | None = None  # the sampler's estimate before each action, if it has a shared value head
    episode: Episode | None = None  # if it was sampled with an environment or with tools

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", _as_list(self.tokens))
        if others := [entry for entry in _as_list(self.action_mask) if entry not in (0, 1)]:
            raise RotaError(f"A trajectory's action_mask should hold only True and False, but holds {others[0]!r:.60}.")
        object.__setattr__(self, "action_mask", list(map(bool, _as_list(self.action_mask))))
        if not self.temperature > 0:
            raise RotaError(f"A trajectory's temperature should be above 0, but is {self.temperature}.")
        if len(self.tokens) != len(self.action_mask):
            raise RotaError(
                f"A trajectory has {len(self.tokens)} tokens, but its action_mask has {len(self.action_mask)} entries."
            )
        if any(self.action_mask[:1]):
            raise RotaError("A trajectory's first token cannot be an action, because no token comes before it.")
        if self.logprobs is not None:
            object.__setattr__(self, "logprobs", torch.as_tensor(self.logprobs, dtype=torch.float32).detach().cpu())
            if self.logprobs.shape != (self.num_actions,):
                raise RotaError(
                    f"A trajectory has {self.num_actions} actions, but its logprobs have the shape "
                    f"{list(self.logprobs.shape)}. Give one for each action, or None."
                )

    @classmethod
    def from_response(cls, prompt_ids: Sequence[int], response_ids: Sequence[int], **fields: Any) -> Self:
        """Return the trajectory of one response to a prompt, in which every token of the response is an action."""
        return cls([*prompt_ids, *response_ids], [False] * len(prompt_ids) + [True] * len(response_ids), **fields)

    @property
    def num_actions(self) -> int:
        return self.action_mask.count(True)

    @property
    def actions(self) -> list[int]:
        """The tokens that are actions."""
        return list(compress(self.tokens, self.action_mask))

    @property
    def turn_lengths(self) -> list[int]:
        """The number of actions in each of the policy's turns."""
        if self.episode:  # an observation may be empty, so that two turns touch
            return self.episode.turn_lengths
        return [len(list(run)) for is_action, run in groupby(self.action_mask) if is_action]

    @property
    def action_rewards(self) -> Tensor:
        """The environment's rewards with one entry per action. A turn's reward is on its last action."""
        rewards = torch.zeros(self.num_actions)
        if self.episode:
            rewards[[end - 1 for end in accumulate(self.turn_lengths)]] = torch.tensor(self.episode.rewards)
        return rewards

    @property
    def has_failed(self) -> bool:
        """Whether it is an episode that could not be played, and so must not be trained on."""
        return bool(self.episode and self.episode.failure)

    @property
    def next_tokens(self) -> list[int] | None:
        """The observation after the last action, if a limit has cut an environment's episode off there."""
        return self.episode.next_tokens if self.episode else None

    @property
    def prompt_ids(self) -> list[int]:
        """The tokens before the first action."""
        return self.tokens[: self._prompt_length]

    @property
    def response_ids(self) -> list[int]:
        """All tokens from the first action on, whether they are actions or not."""
        return self.tokens[self._prompt_length :]

    @property
    def response_mask(self) -> list[bool]:
        """The part of the action mask that belongs to `response_ids`."""
        return self.action_mask[self._prompt_length :]

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def sampler_logprobs(self) -> Tensor:
        """The same as `logprobs`, for code that needs a trajectory which was sampled."""
        if self.logprobs is None:
            raise RotaError(
                "A trajectory has no logprobs from the sampler. Give it some, or use a loss that needs none."
            )
        return self.logprobs

    @property
    def read_positions(self) -> list[int]:
        """The position before each action, where a model predicts that action and its value."""
        return list(compress(range(len(self.tokens)), self.action_mask[1:]))

    @property
    def inputs(self) -> list[int]:
        """The tokens that a model must read, which are those before the last action."""
        if True not in self.action_mask:
            return []
        return self.tokens[: -1 - self.action_mask[::-1].index(True)]

    @property
    def _prompt_length(self) -> int:
        return self.action_mask.index(True) if True in self.action_mask else len(self.tokens)


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)
