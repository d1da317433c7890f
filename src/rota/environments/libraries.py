"""The games of GEM, TextArena and reasoning-gym, and Rota's own, as environments."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from rota.environments.environment import Environment
from rota.environments.guessing_game import GuessingGame, ShuffledHints
from rota.errors import RotaError, did_you_mean
from rota.extras import missing_extra

_OWN_GAMES = {"guessing_game": GuessingGame, "guessing_game_shuffled": ShuffledHints}
_FULL_REWARD = 1.0  # these libraries also pay a part of it for a near miss, which is no win


class GemGame:
    """A game of GEM's. The hint that GEM gives beside an observation, such as the board, is appended to it."""

    def __init__(self, game_id: str) -> None:
        self._id = game_id

    @staticmethod
    def ids() -> Collection[str]:
        _import("gem", "gem")
        importlib.import_module("gem.envs")
        return importlib.import_module("gem.envs.registration").ENV_REGISTRY

    def reset(self, record: dict[str, Any], seed: int) -> str:
        seed = _seed_of(record, seed)
        # Some games draw their questions when they are made. Without a seed there, all episodes would share those.
        self._game = importlib.import_module("gem").make(self._id, seed=seed)
        return self._with_suffix(*self._game.reset(seed=seed))

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._game.step(text)
        is_solved = reward >= _FULL_REWARD
        if self._id.startswith("game:"):  # these may spread the reward over the turns, and also pay in a lost game
            is_solved = reward > 0 and not truncated and not observation.startswith("Game over")
        info = {"success": bool(terminated and is_solved), **info}
        return self._with_suffix(observation, info), reward, terminated, truncated, info

    @staticmethod
    def _with_suffix(observation: str, info: dict[str, Any]) -> str:
        return f"{observation.rstrip()}\n{info['suffix']}" if info.get("suffix") else observation


class TextArenaGame:
    """A game of TextArena's for one player."""

    def __init__(self, game_id: str) -> None:
        self._id = game_id

    @staticmethod
    def ids() -> Collection[str]:
        return _import("textarena", "textarena").envs.registration.ENV_REGISTRY

    def reset(self, record: dict[str, Any], seed: int) -> str:
        self._game = importlib.import_module("textarena").make(self._id)
        self._game.reset(num_players=1, seed=_seed_of(record, seed))
        return self._news()

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, _ = self._game.step(text)
        if not done:
            return self._news(), 0.0, False, False, {}
        rewards, details = self._game.close()
        reward = rewards[0] if rewards else 0.0
        won = reward >= _FULL_REWARD and not details[0].get("invalid_move")
        return details[0].get("reason") or "", reward, True, False, {"success": won}

    def _news(self) -> str:
        """Return the game's new messages. Its wrappers would repeat the whole history, with the policy's own turns."""
        messages = self._game.state.get_current_player_observation()
        return "\n".join(text for _, text, kind in messages if kind.name != "PLAYER_ACTION")


class ReasoningGymTask:
    """A task of reasoning-gym's, which has one turn. The answer is what the last <answer> tags hold, or all of it."""

    def __init__(self, name: str) -> None:
        self._name = name

    @staticmethod
    def ids() -> Collection[str]:
        return _import("reasoning_gym", "reasoning-gym").factory.DATASETS

    def reset(self, record: dict[str, Any], seed: int) -> str:
        library = importlib.import_module("reasoning_gym")
        self._questions = library.create_dataset(self._name, size=1, seed=_seed_of(record, seed))
        self._entry = self._questions[0]
        return self._entry["question"]

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = importlib.import_module("reasoning_gym.utils").extract_answer(text) or text.strip()
        reward = self._questions.score_answer(answer, self._entry)
        return "", reward, True, False, {"success": reward >= _FULL_REWARD}


def library_environment(source: str) -> Callable[[], Environment]:
    """Return what makes the environments of a value of --env such as `gem:ID`."""
    library, _, game_id = source.partition(":")
    adapters: dict[str, Any] = {"gem": GemGame, "textarena": TextArenaGame, "reasoning_gym": ReasoningGymTask}
    known = adapters[library].ids() if library in adapters else _OWN_GAMES
    if game_id not in known:
        raise RotaError(f"--env: {library} has no game '{game_id}'.{did_you_mean(game_id, known, f'{library}:')}")

    def make() -> Environment:
        return adapters[library](game_id) if library in adapters else _OWN_GAMES[game_id]()

    make.__name__ = source  # for messages
    return make


def _seed_of(record: dict[str, Any], seed: int) -> int:
    """Return the seed of an episode. A record may fix it."""
    return int(record["seed"]) if record.get("seed") not in (None, "") else seed


def _import(module: str, extra: str) -> ModuleType:
    root_logger = logging.getLogger()
    with contextlib.ExitStack() as cleanup, warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        # GEM calls logging.basicConfig, which does nothing while the root logger has a handler.
        root_logger.addHandler(handler := logging.NullHandler())
        cleanup.callback(root_logger.removeHandler, handler)
        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise missing_extra(f"{module} cannot be imported ({error}). --env {module}:ID", extra) from None
