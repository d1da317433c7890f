"""The game of `rota demo --game`: guess a number, with the hints "higher" and "lower"."""

import math
import random
from typing import Any

NUMBERS = 9  # in a range
GUESSES = 4
DIGITS = 3  # of every number
BLIND_WIN_RATE = GUESSES / NUMBERS  # the most that a player can win without the hints

_PENALTY = 0.5
_HELD_OUT_RANGES = 18
_VALIDATION_RANGES = 8


class GuessingGame:
    """Find a secret among nine numbers in four guesses, as in `Guess my number from 471 to 479: 475 lower 472`.

    Bisection wins every game, and a player who ignores the hints wins at most 4 of 9.

    A right guess earns 1. Any other earns what it has revealed, `log(numbers before / numbers after) / log(9)`. A turn
    that is no number, or a number that the range or the hints have ruled out, loses the game and costs 0.5.
    """

    def reset(self, record: dict[str, Any], seed: int) -> str:
        """Start the game of a record that has `low` and `secret`, or else one from the training ranges."""
        self._rng = random.Random(seed)
        game = record if "secret" in record else self._rng.choice(games("training"))
        self._low = int(game["low"])
        self._high = self._low + NUMBERS - 1
        self._secret = int(game["secret"])
        self._guesses = 0
        return f"Guess my number from {self._low} to {self._high}: "

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, bool]]:
        self._guesses += 1
        text = text.strip()
        guess = int(text) if text.isdecimal() and len(text) <= DIGITS else -1
        if guess == self._secret:
            return " right", 1.0, True, False, {"success": True}
        if not self._low <= guess <= self._high:
            return " lost", -_PENALTY, True, False, {"success": False}
        before = self._high - self._low + 1
        is_higher = self._secret > guess
        if is_higher:
            self._low = guess + 1
        else:
            self._high = guess - 1
        revealed = math.log(before / (self._high - self._low + 1), NUMBERS)
        return self._hint(is_higher), revealed, self._guesses == GUESSES, False, {"success": False}

    def _hint(self, is_higher: bool) -> str:
        return " higher " if is_higher else " lower "


class ShuffledHints(GuessingGame):
    """The same game with hints that are drawn at random. It shows how much of a player's success comes from them."""

    def _hint(self, is_higher: bool) -> str:
        return super()._hint(self._rng.random() < 0.5)


def games(split: str) -> list[dict[str, int]]:
    """Return every game of the "training", "validation" or "held_out" ranges, such as 470 to 478 or 471 to 479.

    The two ranges of a decade belong to the same split, so no number of one split occurs in another.
    """
    decades = list(range(10 ** (DIGITS - 1), 10**DIGITS, 10))
    random.Random(0).shuffle(decades)
    lows = [decade + offset for decade in decades for offset in (0, 1)]
    first_for_training = _HELD_OUT_RANGES + _VALIDATION_RANGES
    chosen = {
        "held_out": lows[:_HELD_OUT_RANGES],
        "validation": lows[_HELD_OUT_RANGES:first_for_training],
        "training": lows[first_for_training:],
    }
    return [{"low": low, "secret": low + offset} for low in chosen[split] for offset in range(NUMBERS)]
