"""The flags that say how responses are sampled."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rota.config.flags import Flags, Section
from rota.config.groups.episodes import EPISODE_TOKENS
from rota.config.prompting import StopStrings
from rota.config.values import (
    Count,
    Integer,
    Number,
    RolloutSize,
    Seed,
    Share,
    Temperature,
    TemperatureOrZero,
)


class LengthFlags(Flags):
    """Where a response ends: at a limit on its length, or at a stop string."""

    max_seq_len: Annotated[Integer, Field(ge=2)] = Section.SAMPLING.flag(
        512,
        "The most tokens that a prompt and its response may have together. With --env or --tools it limits a whole "
        f"episode, and its default is then {EPISODE_TOKENS} plus --max_new_tokens.",
    )
    max_new_tokens: Count | None = Section.SAMPLING.flag(
        None,
        "The most tokens in a response, or in one turn of an episode. If you give this flag without --max_seq_len, "
        "a prompt and its response may fill the model's whole context. Default: the room that the prompt leaves "
        "within --max_seq_len.",
    )
    stop: StopStrings | None = Section.SAMPLING.flag(
        None,
        "A response ends as soon as it contains this text, which stays part of it. Repeat the flag to give several. "
        "A record's own stop field adds to them.",
        repeatable=True,
    )

    def settled_max_seq_len(self, context: int, *, has_episodes: bool = False) -> int:
        """Return the limit for a model with this many positions."""
        if self.was_given("max_seq_len"):
            return self.max_seq_len
        if has_episodes:
            return min(context, EPISODE_TOKENS + (self.max_new_tokens or 0))
        return context if self.max_new_tokens else min(context, self.max_seq_len)


class TruncationFlags(Flags):
    """The flags that keep unlikely tokens from being sampled."""

    top_k: Annotated[Integer, Field(ge=0)] = Section.SAMPLING.flag(
        0, "Sample only from this many of the most likely tokens. With 0, there is no such limit."
    )
    top_p: Annotated[Number, Field(gt=0, le=1)] = Section.SAMPLING.flag(
        1.0,
        "Sample only from the most likely tokens whose probabilities add up to this. With 1, there is no such limit.",
    )
    min_p: Share = Section.SAMPLING.flag(
        0.0,
        "Sample only from the tokens whose probability is at least this fraction of the most likely token's. With "
        "0, there is no such limit.",
    )


class DecodingFlags(TruncationFlags):
    """How the commands that only run a model choose its tokens. Without any of these flags, decoding is greedy."""

    temperature: TemperatureOrZero | None = Section.SAMPLING.flag(
        None,
        "The sampling temperature, where 0 means greedy decoding. Default: 0, or 1 if another flag asks for sampling.",
    )
    seed: Seed = Section.SAMPLING.flag(0, "The seed of the random numbers that sampling uses.")

    @property
    def settled_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 1.0 if self._flags_that_need_sampling() else 0.0

    def _flags_that_need_sampling(self) -> list[str]:
        return [flag for flag in TruncationFlags.model_fields if self.differs_from_default(flag)]

    @model_validator(mode="after")
    def _check_greedy_decoding(self) -> Self:
        if self.temperature == 0 and (flags := self._flags_that_need_sampling()):
            raise ValueError(f"--{flags[0]} needs sampling, but --temperature 0 is greedy. Leave one of them out.")
        return self


class SamplingFlags(TruncationFlags, LengthFlags):
    """How many responses a round samples, and from which distribution."""

    rollout_size: RolloutSize = Section.SAMPLING.flag(
        256,
        "The number of prompts in a round. A round samples responses, scores them and trains on them. With all, "
        "each round is a whole epoch.",
    )
    prompts_per_epoch: Count | None = Section.SAMPLING.flag(
        None,
        "The number of prompts in an epoch. If it exceeds the file, the file is shuffled and used again. Default: "
        "every prompt once.",
    )
    samples_per_prompt: Count = Section.SAMPLING.flag(1, "The number of responses that are sampled for each prompt.")
    temperature: Temperature = Section.SAMPLING.flag(
        1.0, "The sampling temperature in training. A run's evaluations are always greedy."
    )
