"""The flags that say how responses are sampled."""

from typing import Annotated

from pydantic import Field

from rota.config.flags import Flags, Section
from rota.config.groups.episodes import EPISODE_TOKENS
from rota.config.prompting import StopStrings
from rota.config.values import (
    Count,
    Integer,
    Number,
    RolloutSize,
    Share,
    Temperature,
)


class LengthFlags(Flags):
    """Where a response ends: at a limit on its length, or at a stop string."""

    max_seq_len: Annotated[Integer, Field(ge=2)] = Section.SAMPLING.flag(
        512,
        "The most tokens in a prompt and its response, or in a whole episode. With --env or --tools, the default is "
        f"{EPISODE_TOKENS} plus --max_new_tokens.",
    )
    max_new_tokens: Count | None = Section.SAMPLING.flag(
        None,
        "The most tokens in a response, or in one turn. Given without --max_seq_len, it lifts that to the model's "
        "context. Default: what --max_seq_len leaves.",
    )
    stop: StopStrings | None = Section.SAMPLING.flag(
        None,
        "A response is finished once it holds this text, which it keeps. Repeat the flag for several. "
        "A record's own field adds to them.",
        repeatable=True,
    )

    def settled_max_seq_len(self, context: int, *, has_episodes: bool = False) -> int:
        """Return the limit for a model with this many positions."""
        if self.was_given("max_seq_len"):
            return self.max_seq_len
        if has_episodes:
            return min(context, EPISODE_TOKENS + (self.max_new_tokens or 0))
        return context if self.max_new_tokens else min(context, self.max_seq_len)


class SamplingFlags(LengthFlags):
    """How many responses a round samples, and from which distribution."""

    rollout_size: RolloutSize = Section.SAMPLING.flag(256, "Prompts per round; 'all' makes a round an epoch.")
    prompts_per_epoch: Count | None = Section.SAMPLING.flag(
        None, "Makes an epoch this many prompts, taken from one shuffled pass after another. Default: one pass."
    )
    samples_per_prompt: Count = Section.SAMPLING.flag(1, "Responses sampled for each prompt.")
    temperature: Temperature = Section.SAMPLING.flag(1.0, "The temperature of rollouts. Evaluation is greedy.")
    top_k: Annotated[Integer, Field(ge=0)] = Section.SAMPLING.flag(0, "Sample from the k likeliest tokens; 0 is off.")
    top_p: Annotated[Number, Field(gt=0, le=1)] = Section.SAMPLING.flag(
        1.0, "Sample from the likeliest tokens that make up this probability; 1 is off."
    )
    min_p: Share = Section.SAMPLING.flag(
        0.0, "Sample from the tokens whose probability is at least this share of the likeliest one's; 0 is off."
    )
