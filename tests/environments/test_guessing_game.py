"""The game of `rota demo --game`."""

from itertools import combinations

import pytest

from rota.environments.guessing_game import GuessingGame, ShuffledHints, games

HELD_OUT = games("held_out")


def wins(kind, record, next_guess, seed=0):
    """Return whether a player wins. It is told the offsets that the hints have left open."""
    game = kind()
    game.reset(record, seed)
    low, high, done = 0, 8, False
    while not done:
        guess = next_guess(low, high)
        hint, _, done, _, info = game.step(str(record["low"] + guess))
        low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
    return info["success"]


def middle(low, high):
    return (low + high) // 2


def test_no_number_of_one_split_occurs_in_another():
    numbers = [{game["secret"] for game in games(split)} for split in ("training", "validation", "held_out")]
    assert all(first.isdisjoint(second) for first, second in combinations(numbers, 2))
    assert len(HELD_OUT) == 162


def test_bisection_wins_every_game_but_not_with_shuffled_hints():
    assert all(wins(GuessingGame, record, middle) for record in HELD_OUT)
    assert sum(wins(ShuffledHints, record, middle, seed) for seed, record in enumerate(HELD_OUT)) < 0.45 * 162


def test_no_four_guesses_that_ignore_the_hints_win_more_than_four_games_of_nine():
    def games_won(guesses):
        return sum(wins(GuessingGame, r, lambda *_, rest=iter(guesses): next(rest)) for r in HELD_OUT[:9])  # noqa: B008

    assert max(map(games_won, combinations(range(9), 4))) == 4


@pytest.mark.parametrize(
    ("guesses", "rewards"),
    [(["473", "471"], [0.5, 1]), (["473", "474"], [0.5, -0.5]), (["479"], [-0.5]), (["4 7"], [-0.5]), ([""], [-0.5])],
)
def test_a_guess_earns_what_it_reveals(guesses, rewards):
    game = GuessingGame()
    assert game.reset({"low": 470, "secret": 471}, 0) == "Guess my number from 470 to 478: "
    steps = [game.step(guess) for guess in guesses]
    assert [step[1] for step in steps] == pytest.approx(rewards)
    assert steps[-1][2]
