"""The lines that are logged after each round and each evaluation."""

from collections.abc import Mapping
from typing import Any

from rota.log import logger

_ROUND_PARTS = {
    "epoch": "epoch {}",
    "reward_mean": "reward {:6.3f}",
    "win_rate": "won {:.0%}",
    "turns": "turns {:.1f}",
    "teacher_kl": "teacher kl {:z.4f}",
    "kl": "kl {:z.4f}",
    "entropy": "entropy {:.2f}",
    "value_loss": "value loss {:.3f}",
    "length": "length {:.1f}",
    "truncated_fraction": "cut off {:.0%}",
    "unscored": "unscored {}",
    "staleness_mean": "lag {:.1f}",
}


def log_round(metrics: Mapping[str, Any], rounds: int) -> None:
    """Log a round's main metrics. Those that are null or missing are left out."""
    left_out = sum(metrics.get(key, 0) for key in ("failed_samples", "unreadable_verdicts", "samples_without_reward"))
    values = {**metrics, "length": metrics["response_tokens"] / metrics["samples"], "unscored": left_out or None}
    parts = [text.format(values[key]) for key, text in _ROUND_PARTS.items() if values.get(key) is not None]
    position = f"round {metrics['round']:>{len(str(rounds))}}/{rounds}"
    logger.info("  ".join([position, *parts, f"{metrics['seconds']['total']:.1f} s"]))


def describe_supervised(line: Mapping[str, Any]) -> str:
    """Return the main metrics of a round or an evaluation of `rota sft`, `rota reward` or `rota dpo`."""
    parts = [f"{key} {line[key]}" for key in ("epoch", "step") if key in line]
    parts.append(f"loss {line['loss']:.4f}")
    if "pair_accuracy" in line:
        parts.append(f"pair accuracy {line['pair_accuracy']:.1%}")
    if "pair_accuracy_low" in line:
        parts.append(f"(95% interval {line['pair_accuracy_low']:.1%} to {line['pair_accuracy_high']:.1%})")
    if "chosen_reward" in line:
        parts.append(f"rewards {line['chosen_reward']:z.3f} chosen, {line['rejected_reward']:z.3f} rejected")
    if "logprob_accuracy" in line:
        interval = f"{line['logprob_accuracy_low']:.1%} to {line['logprob_accuracy_high']:.1%}"
        parts.append(f"accuracy by log-probability {line['logprob_accuracy']:.1%} ({interval})")
    return "  ".join(parts)


def log_evaluation(title: str, summary: Mapping[str, float]) -> None:
    """Log an evaluation's main figures."""
    counts_wins = "accuracy" in summary and "reward_env" in summary
    parts = _describe_wins(summary) if counts_wins else _describe_answers(summary)
    if "reward_mean_low" in summary:
        interval = f"{summary['reward_mean_low']:z.4f} to {summary['reward_mean_high']:z.4f}"
        parts.append(f"reward {summary['reward_mean']:z.4f} (95% interval {interval})")
    elif "reward_mean" in summary:
        parts.append(f"reward {summary['reward_mean']:z.4f}")
    names = {"teacher_kl": "teacher kl", "kl": "kl"}
    parts += [f"{label} {summary[key]:z.4f}" for key, label in names.items() if summary.get(key) is not None]
    parts += [f"{summary['turns']:.1f} turns"] if "turns" in summary else []
    parts += [f"{summary['cut_off']} cut off", f"mean length {summary['response_length']:.1f}"]
    logger.info(f"{title}: {', '.join(parts)}")
    if "accuracy" in summary and not counts_wins:
        # llama-rlhf's line, to the letter: its users grep for it.
        logger.info(f"Evaluate Accuracy:  {round(summary['accuracy'], 4)} Missing:  {summary['missing']}")


def _describe_answers(summary: Mapping[str, float]) -> list[str]:
    samples = summary.get("samples_per_prompt", 1)
    size = f"{summary['records']} prompts" + (f" with {samples} responses each" if samples > 1 else "")
    if "accuracy" not in summary:
        return [size]
    return [size, f"accuracy {describe_rate(summary, 'accuracy')}", f"{summary['missing']} unreadable"]


def _describe_wins(summary: Mapping[str, float]) -> list[str]:
    samples = summary.get("samples_per_prompt", 1)
    size = f"{summary['records']} games" + (f" with {samples} episodes each" if samples > 1 else "")
    parts = [size, f"won {describe_rate(summary, 'accuracy')}"]
    if summary["missing"]:
        parts.append(f"the environment failed in {summary['missing']} episode(s)")
    return parts


def describe_rate(summary: Mapping[str, float], key: str) -> str:
    """Return a rate in an evaluation's summary as a percentage, with its interval."""
    rate, low, high = (summary[key + ending] for ending in ("", "_low", "_high"))
    return f"{rate:.1%} (95% interval {low:.1%} to {high:.1%})"
