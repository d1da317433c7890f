"""`rota demo`: a few minutes of PPO on arithmetic questions or a guessing game, which the package makes itself."""

import json
import textwrap
from pathlib import Path
from typing import Any

from rota.commands.detached import run_detached
from rota.commands.evaluate import evaluate
from rota.commands.report import write_report
from rota.commands.train import run_train
from rota.config import demo
from rota.config.colossal import DetachedJob
from rota.config.detached import DetachedConfig
from rota.config.evaluate import EvaluateConfig
from rota.config.report import ReportConfig
from rota.config.resolve import resolve
from rota.config.train import TrainConfig
from rota.data.arithmetic import CHATML_TEMPLATE, arithmetic_questions
from rota.environments import guessing_game
from rota.log import is_first_rank, logger
from rota.monitoring.html import REPORT_FILE
from rota.monitoring.html.folder import ABOUT_FILE
from rota.parallel.mesh import world_size
from rota.run_dir import atomic
from rota.run_dir.paths import unused_log_dir
from rota.stopping import StopWatcher
from rota.trainer.result import TrainResult

_SHOWN_ANSWERS = 4
_BETWEEN_SHOWN_GAMES = 11  # so that they differ in both their range and their secret
_BASELINE_DIR = "baseline"
_BASELINE_FLAGS = (
    *("label_file", "task", "prompt_template", "max_new_tokens", "stop"),
    *("device", "dtype", "quant_bits", "quant_group_size"),
)
# What the report and the model card say of each built-in set of held-out records.
_ABOUT: dict[Any, dict[str, Any]] = {
    demo.BUILT_IN_HELD_OUT_SET: {
        "task": "the demo's arithmetic questions",
        "note": "The questions are like 'What is 8 + 6?', and are no benchmark. The model learns to answer at once and "
        "stop, not arithmetic: an answer that is cut off counts as wrong, even if it holds the right number.",
    },
    demo.HELD_OUT_GAMES: {
        "task": "the demo's guessing game",
        "note": f"A player who ignores the hints wins at most {guessing_game.BLIND_WIN_RATE:.1%} of these games. "
        "Training never saw their numbers.",
    },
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
    about = _ABOUT[config.label_file] if {"train_file", "label_file"} <= supplied.keys() else {}
    config = config.model_copy(update=supplied)
    result = (
        run_detached(DetachedJob(config), watcher) if isinstance(config, DetachedConfig) else run_train(config, watcher)
    )
    if not result.finished:
        return
    if about and config.task and "chat_template" in supplied and world_size() == 1:
        about = _with_fair_baseline(about, config)
    if about and is_first_rank():
        atomic.write_json(result.log_dir / ABOUT_FILE, about)
        write_report(resolve(ReportConfig, {"log_dir": [result.log_dir]}))
    logger.info(_closing_message(result, about.get("note")))


def _with_fair_baseline(about: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """Add what the untrained model scores in its own chat template, in which it may do better than in the demo's."""
    logger.info("\nFor a fair baseline, the untrained model now answers in its own chat template.")
    flags = {flag: getattr(config, flag) for flag in _BASELINE_FLAGS}
    flags |= {"ckpt_dir": config.actor_ckpt_dir, "log_dir": Path(config.log_dir) / _BASELINE_DIR}
    flags |= {"config_file": config.actor_config_file, "tokenizer_path": config.tokenizer_path}
    accuracy = evaluate(resolve(EvaluateConfig, flags)).summary["accuracy"]
    note = (
        f"The fair baseline is {accuracy:.1%}, which the untrained model scores in its own chat template. "
        "The demo trains and evaluates in a shorter template."
    )
    return about | {"baseline": accuracy, "note": f"{note} {about['note']}"}


def _closing_message(result: TrainResult, note: str | None) -> str:
    lines = [""]
    if result.evaluations and "accuracy" in result.evaluations[0]:
        lines += _comparison(result.log_dir, result.evaluations[0], result.evaluations[-1])
    if note:
        lines += [textwrap.fill(note, 110), ""]
    lines.append(f"The adapter is in {result.actor_dir}. PEFT's PeftModel.from_pretrained loads it.")
    lines.append(f"To try it beside the untrained model: rota chat --ckpt_dir {result.actor_dir} --compare base")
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
