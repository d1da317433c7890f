"""The games of GEM, TextArena and reasoning-gym, played through the libraries themselves."""

import logging
import re
import sys

import pytest

from rota import RotaError
from rota.environments.libraries import library_environment
from tests.support.chat import chat_model
from tests.support.checkpoints import read_lines
from tests.support.launch import ROOT, succeed
from tests.support.runs import assert_identical_runs, rollouts

GEM = "gem:game:GuessTheNumber-v0-easy"
TEXTARENA = "textarena:GuessTheNumber-v0"

# A random model makes no valid move, so the numbers that it writes are put into each game's form.
KILLED_AND_RESUMED = """
import sys
import gem, textarena, transformers
from rota.environments import libraries
from tests.support.crashes import run_until

def with_moves(game, form):
    step = game.step
    game.step = lambda self, text: step(self, form % (1 + sum(text.encode()) % 10))

with_moves(libraries.GemGame, r"\\\\boxed{%d}")
with_moves(libraries.TextArenaGame, "[%d]")
model, root, *games = sys.argv[1:]
transformers.AutoTokenizer.from_pretrained(model)
for number, game in enumerate(games):
    words = ["train", f"--actor_ckpt_dir={model}", f"--env={game}", "--max_turns=4", "--max_new_tokens=2"]
    words += ["--max_seq_len=1200", "--rollout_size=3", "--max_rounds=3", "--critic=shared"]
    words += ["--lr=1e-3", "--device=cpu"]
    run_until(0, [*words, f"--log_dir={root}/unbroken-{number}"])
    assert run_until(170, [*words, f"--log_dir={root}/killed-{number}"])
    print(len(open(f"{root}/killed-{number}/metrics.jsonl").readlines()), "rounds were saved")
    run_until(0, [*words, f"--log_dir={root}/killed-{number}"])
"""


def bisect(source, form, seed):
    """Play a guessing game well, and return its prompt and the result of each step."""
    env = library_environment(source)()
    prompt = env.reset({}, seed)
    low, high = map(int, re.search(r"between (\d+) and (\d+)", prompt).groups())
    steps = []
    while not (steps and steps[-1][2]):
        guess = (low + high) // 2
        steps.append(env.step(form % guess))
        low, high = (guess + 1, high) if "higher" in steps[-1][0] else (low, guess - 1)
    return prompt, steps


@pytest.mark.parametrize(("source", "form"), [(GEM, "\\boxed{%d}"), (TEXTARENA, "[%d]")])
def test_a_good_player_wins_and_sees_only_what_is_new(source, form):
    games = [bisect(source, form, seed) for seed in range(6)]
    assert all(steps[-1][1:] == (1, True, False, {**steps[-1][4], "success": True}) for _, steps in games)
    assert len({len(steps) for _, steps in games}) > 1
    assert not any("You are playing" in step[0] or "[" in step[0] for _, steps in games for step in steps)
    assert bisect(source, form, 0) == games[0]


def test_a_near_miss_that_gem_pays_for_is_no_win():
    env = library_environment(GEM)()
    env.reset({}, 0)
    near = env._game.game_number % 10 + 1
    *_, (_, reward, done, _, info) = (env.step(f"\\boxed{{{near}}}") for _ in range(env._game.max_turns))
    assert (done, reward > 0, info["success"]) == (True, True, False)


def test_a_game_that_spreads_its_reward_over_the_turns_can_be_won():
    env = library_environment("gem:game:Sudoku-v0-easy")()
    env.reset({}, 0)
    game = env._game
    empty = [(row, column) for row, cells in enumerate(game.board) for column, cell in enumerate(cells) if not cell]
    steps = [env.step(f"\\boxed{{{row + 1} {column + 1} {game.full_grid[row][column]}}}") for row, column in empty]
    assert [step[4]["success"] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert steps[-1][1] < 1


def test_gems_tasks_from_reasoning_gym_share_no_questions_between_far_seeds():
    make = library_environment("gem:rg:chain_sum")
    near, far = ({make().reset({}, start + 1000 * n) for n in range(40)} for start in (0, 10**9))
    assert not near & far


def test_a_reasoning_gym_task_is_scored_by_the_library():
    import reasoning_gym

    entry = reasoning_gym.create_dataset("chain_sum", size=1, seed=5)[0]
    env = library_environment("reasoning_gym:chain_sum")()
    assert env.reset({"seed": "5"}, 99) == entry["question"]
    answers = [entry["answer"], f"So <answer>{entry['answer']}</answer>", f"It is {entry['answer']}, or not", "?"]
    assert [env.step(answer)[4]["success"] for answer in answers] == [True, True, False, False]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("games") / "model")


@pytest.mark.parametrize("source", [GEM, TEXTARENA])
def test_a_game_trains_by_its_id_alone(train, model, source):
    flags = {"rollout_size": 2, "max_rounds": 1, "max_new_tokens": 2, "max_seq_len": 1200}
    run = train(actor_ckpt_dir=model, env=source, train_file=None, reward_fn=None, **flags)
    assert all("Guess The Number" in row["instruction"] and not row["won"] for row in rollouts(run.log_dir))


def test_the_recipe_for_reasoning_gym_trains(train, model):
    flags = {"rollout_size": 2, "max_rounds": 1, "max_new_tokens": 2, "label_file": "seeds:2"}
    run = train(
        config=ROOT / "config/reasoning-gym.toml", actor_ckpt_dir=model, train_file=None, reward_fn=None, **flags
    )
    assert (run.metrics[0]["turns"], run.evaluations[-1]["records"]) == (1, 2)


def test_a_killed_run_resumes_exactly(model, tmp_path):
    printed = succeed("-c", KILLED_AND_RESUMED, model, tmp_path, GEM, TEXTARENA).stdout
    assert len(re.findall(r"^[12] rounds were saved", printed, re.MULTILINE)) == 2
    for number in 0, 1:
        assert_identical_runs(tmp_path / f"killed-{number}", tmp_path / f"unbroken-{number}")
        assert all(line["turns"] > 1 for line in read_lines(tmp_path / f"killed-{number}/metrics.jsonl"))


def test_an_unknown_game_and_a_missing_library_are_explained(monkeypatch):
    handlers = list(logging.getLogger().handlers)
    with pytest.raises(RotaError, match=f"Did you mean {GEM}"):
        library_environment("gem:game:guessthenumber-v0-eas")
    assert logging.getLogger().handlers == handlers
    monkeypatch.setitem(sys.modules, "textarena", None)
    with pytest.raises(RotaError, match=r"pip install 'textarena>=0\.7'"):
        library_environment(TEXTARENA)
