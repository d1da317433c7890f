"""`rota demo`: a few minutes of PPO on arithmetic questions or a guessing game, which the package makes itself."""

import json
from pathlib import Path
from typing import Any

from rota.commands.detached import run_detached
from rota.commands.train import run_train
from rota.config import demo
from rota.config.colossal import DetachedJob
from rota.config.detached import DetachedConfig
from rota.config.train import TrainConfig
from rota.data.arithmetic import CHATML_TEMPLATE, arithmetic_questions
from rota.environments import guessing_game
from rota.log import logger
from rota.monitoring.html import REPORT_FILE
from rota.run_dir.paths import unused_log_dir
from rota.stopping import StopWatcher
from rota.trainer.result import TrainResult

_SHOWN_ANSWERS = 4
_BETWEEN_SHOWN_GAMES = 11  # so that they differ in both their range and their secret
_TASK_NOTES: dict[Any, str] = {
    demo.BUILT_IN_TRAINING_SET: "What the model learns here is to answer at once and stop, not arithmetic:\n"
    "an answer that is cut off counts as wrong, even if it holds the right number.",
    demo.TRAINING_GAMES: f"A player who ignores the hints wins at most {guessing_game.BLIND_WIN_RATE:.1%} of "
    "these games. Training never saw their numbers.",
}


def run_demo(config: TrainConfig, watcher: StopWatcher) -> None:
    """Train with the built-in questions in place of any input that the user has not given, and show the change."""
    held_out, training = arithmetic_questions(demo.HELD_OUT_QUESTIONS, demo.TRAINING_QUESTIONS)
    last_results = f"results-epoch-{config.epochs}-*.json"
    built_in = {
        demo.BUILT_IN_TRAINING_SET: training,
        demo.BUILT_IN_HELD_OUT_SET: held_out,
        demo.BUILT_IN_TEMPLATE: str(CHATML_TEMPLATE),
        demo.UNUSED_LOG_DIR: unused_log_dir("runs/demo", last_results),
        demo.TRAINING_GAMES: guessing_game.games("training"),
        demo.HELD_OUT_GAMES: guessing_game.games("held_out"),
        demo.UNUSED_GAME_LOG_DIR: unused_log_dir("runs/game", last_results),
    }
    supplied = {flag: built_in[value] for flag, value in config if isinstance(value, str) and value in built_in}
    task = config.train_file if "train_file" in supplied else None
    config = config.model_copy(update=supplied)
    result = (
        run_detached(DetachedJob(config), watcher) if isinstance(config, DetachedConfig) else run_train(config, watcher)
    )
    if result.finished:
        logger.info(_closing_message(result, _TASK_NOTES.get(task)))


def _closing_message(result: TrainResult, task_note: str | None) -> str:
    lines = [""]
    if result.evaluations and "accuracy" in result.evaluations[0]:
        lines += _comparison(result.log_dir, result.evaluations[0], result.evaluations[-1])
    if task_note:
        lines += [task_note, ""]
    lines.append(f"The adapter is in {result.actor_dir}. PEFT's PeftModel.from_pretrained loads it.")
    return "\n".join([*lines, f"Open {result.log_dir / REPORT_FILE} in a browser for the curves and the rollouts."])


def _comparison(log_dir: Path, before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    old, new = (json.loads((log_dir / e["results_file"]).read_bytes()) for e in (before, after))
    if "reward_env" in after:
        lines = [
            f"Held-out games won: {before['accuracy']:.1%} before, {after['accuracy']:.1%} after ({len(new)} games)",
            "",
        ]
        return [*lines, *_examples(old[::_BETWEEN_SHOWN_GAMES], new[::_BETWEEN_SHOWN_GAMES])]
    lines = [
        f"Held-out accuracy: {before['accuracy']:.1%} before, {after['accuracy']:.1%} after "
        f"({after['records']} questions; {before['cut_off']} answers cut off before, {after['cut_off']} after)",
        "",
    ]
    return [*lines, *_examples(old, new)]


def _examples(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[str]:
    lines = []
    for first, last in zip(old[:_SHOWN_ANSWERS], new, strict=False):
        lines += [f"  {first['instruction']}", f"    before  {_answer(first)}", f"    after   {_answer(last)}"]
    return [*lines, ""]


def _answer(result: dict[str, Any]) -> str:
    if "messages" in result:
        return f"{'won' if result['correct'] else 'lost':<8} {''.join(m['content'] for m in result['messages'])!r}"
    verdict = "right" if result["correct"] else "wrong" if result["finished"] else "cut off"
    return f"{verdict:<8} {result['output']!r}"
