"""The rules by which episodes are played: with which environment and tools, within which limits, and on which seeds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rota.config.groups.episodes import EPISODE_FLAGS, EpisodeFlags
from rota.config.values import is_environment_id
from rota.data.prompts import Prompt, PromptFormat
from rota.environments.environment import check_environment
from rota.environments.libraries import library_environment
from rota.environments.tools import Toolbox
from rota.functions import Function
from rota.rng import Purpose, stream
from rota.user_code.loading import load_functions

# Training seeds lie below this, and held-out ones well above it. Some libraries make item i from `seed + i`, so
# held-out seeds are also far from each other. All fit into 32 bits.
_TRAINING_SEEDS = 10**9
_FIRST_HELD_OUT_SEED = 11 * 10**8
_BETWEEN_HELD_OUT_SEEDS = 1000


@dataclass(frozen=True)
class EpisodeRules:
    """All that sampling needs to know to play episodes in place of single responses."""

    make_env: Function | None  # returns a new environment
    toolbox: Toolbox | None
    form: PromptFormat  # with the tools on offer
    max_turns: int | None
    max_new_tokens: int  # of one turn
    max_seq_len: int  # of a whole episode, with its prompt
    timeout: float | None = None  # for one call of the environment or of a tool
    skips_failures: bool = False
    waits_for_all: bool = False  # whether each step waits for every open call, so that timing cannot change a batch


def load_episode_functions(flags: EpisodeFlags) -> dict[str, list[Function]]:
    """Import what --env and --tools name."""
    return with_environment(load_functions({flag: flags.function_sources(flag) for flag in EPISODE_FLAGS}), flags)


def with_environment(functions: dict[str, list[Function]], flags: EpisodeFlags) -> dict[str, list[Function]]:
    """Check the environment among some loaded functions, or add the one that --env names by its id."""
    if is_environment_id(flags.env):
        return functions | {"env": [library_environment(str(flags.env))]}
    for make_env in functions["env"]:
        check_environment(make_env)
    return functions


def make_rules(
    flags: EpisodeFlags,
    functions: Mapping[str, Sequence[Function]],
    form: PromptFormat,
    model_type: str | None,
    stop_ids: Collection[int],
    max_new_tokens: int | None,
    max_seq_len: int,
) -> EpisodeRules | None:
    """Return the rules that the flags ask for, or None if each prompt gets one response."""
    if not flags.has_episodes:
        return None
    toolbox = Toolbox(functions["tools"], form, model_type) if flags.tools else None
    if toolbox:
        toolbox.check_template(stop_ids)
    return EpisodeRules(
        make_env=next(iter(functions["env"]), None),
        toolbox=toolbox,
        form=form,
        max_turns=flags.max_turns,
        max_new_tokens=max_new_tokens or max_seq_len,
        max_seq_len=max_seq_len,
        timeout=flags.reward_timeout,
        skips_failures=flags.on_reward_error == "skip",
        waits_for_all=flags.lockstep,
    )


def longest_sequence(prompts: Sequence[Prompt], rules: EpisodeRules | None) -> int:
    """Return the most tokens that a trajectory can have. Prompts that leave no room for a response do not count."""
    return rules.max_seq_len if rules else max(len(p.ids) + p.max_new_tokens for p in prompts if p.max_new_tokens > 0)


def episode_seed(prompt: Prompt, seed: int, round_: int) -> int:
    """Return the seed of a prompt's episodes in a round. Its samples share it, so that a group plays the same game."""
    if prompt.episode_seed is not None:
        return prompt.episode_seed
    return int(stream(seed, Purpose.EPISODE, round_, prompt.index, prompt.repeat).integers(_TRAINING_SEEDS))


def with_held_out_seeds(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Give each prompt a seed that no training uses, and that is the same in every evaluation of every run."""
    return [replace(p, episode_seed=_FIRST_HELD_OUT_SEED + p.index * _BETWEEN_HELD_OUT_SEEDS) for p in prompts]
