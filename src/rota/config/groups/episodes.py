"""The flags of episodes with several turns, and of what happens when the user's code fails."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from rota.config.flags import Flags, Section
from rota.config.values import (
    Count,
    EnvironmentSource,
    Function,
    FunctionSources,
    Lowercase,
    Seconds,
    is_environment_id,
)

# An episode's prompt and observations get this many tokens beside one turn, unless --max_seq_len says otherwise.
EPISODE_TOKENS = 4096
EPISODE_FLAGS = ("env", "tools")


class EpisodeFlags(Flags):
    """The environment and the tools with which the policy takes turns."""

    env: EnvironmentSource | None = Section.EPISODES.flag(
        None,
        "The environment that the model acts in. Give a class with the methods reset(record, seed) and step(text) "
        "as FILE.py:NAME, or a library's game as gem:ID, textarena:ID or reasoning_gym:NAME. Default: each prompt "
        "gets one response.",
        "changeable",
        by_content=True,
    )
    tools: FunctionSources | None = Section.EPISODES.flag(
        None,
        "The functions that the model may call, as FILE.py:NAME. Separate several with commas. Each needs type "
        "hints and a docstring. They run with your permissions, on arguments that the model chooses.",
        "changeable",
        by_content=True,
        repeatable=True,
    )
    max_turns: Count | None = Section.EPISODES.flag(
        None, "The most turns that the model takes in an episode. Default: as many as fit into --max_seq_len."
    )
    lockstep: bool = Section.EPISODES.flag(
        False,
        "Pause sampling until every call of the environment or a tool has returned. This is slower, but it makes a "
        "run with slow calls exactly repeatable.",
        "free",
    )
    reward_timeout: Seconds | None = Section.REWARDS.flag(
        None,
        "The time limit for one call of a reward function, the environment or a tool, and for one request to the "
        "judge. Default: 120 seconds for the judge, and no limit for the others.",
        "free",
    )
    on_reward_error: Annotated[Literal["stop", "skip"], Lowercase] = Section.REWARDS.flag(
        "stop",
        "What to do if a reward function, the environment or the judge fails. With stop, the command ends, and a "
        "run can resume. With skip, the affected samples are left out and counted.",
        "free",
    )

    @property
    def has_episodes(self) -> bool:
        """Whether the policy may take several turns."""
        return bool(self.env or self.tools)

    def function_sources(self, flag: str) -> tuple[str | Function, ...]:
        """Return the user's own functions that a flag holds or names. A library's game is none of them."""
        sources = getattr(self, flag)
        if sources is None or (flag == "env" and is_environment_id(sources)):
            return ()
        return sources if isinstance(sources, tuple) else (sources,)

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        for flag in "max_turns", "lockstep":
            if self.differs_from_default(flag) and not self.has_episodes:
                raise ValueError(f"--{flag} does nothing without --env or --tools. Give one of those, or leave it out.")
        return self
