"""Health checks: signs in a run's metrics that training is going wrong although nothing has failed.

Each rule in `_RULES` has one function that detects a problem and one that gives advice. docs/report.md gives the
reason for each threshold.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from rota.algorithms.table import ALGORITHMS, Algorithm

Line = Mapping[str, Any]  # one line of a JSON Lines log, such as a round's metrics
Settings = Mapping[str, Any]  # the run's flags, as in its config.json

# Detections at most this many rounds apart are merged, so that a metric that hovers around its threshold is one
# symptom and not a new one every few rounds.
MAX_GAP_ROUNDS = 5
MAX_STEPS_PER_ROUND = 256
_CRITIC_SETTLING_ROUNDS = 5  # a new critic is not judged on its first rounds


@dataclass(frozen=True)
class Symptom:
    """A problem that a rule found over one range of rounds."""

    name: str
    first_round: int
    last_round: int  # the problem still holds if this is the run's newest round
    finding: str  # what was observed, with the values of the last rounds
    advice: str


class _Detection(NamedTuple):
    """One window of rounds in which a rule's condition held."""

    rounds: Sequence[int]
    finding: str


def check_health(metrics: Sequence[Line], settings: Settings) -> list[Symptom]:
    """Return the symptoms in a run's metrics, ordered by their first rounds.

    Adding more rounds may lengthen a symptom, but never removes one.
    """
    lines = [line for line in metrics if isinstance(line.get("round"), int)]
    symptoms: list[Symptom] = []
    for name, (detect, advise) in _RULES.items():
        merged: list[Symptom] = []
        for rounds, finding in sorted(detect(lines, settings), key=lambda detection: detection.rounds[-1]):
            first_round = rounds[0]
            if merged and first_round - merged[-1].last_round <= MAX_GAP_ROUNDS:
                first_round = merged.pop().first_round
            merged.append(Symptom(name, first_round, rounds[-1], finding, advise(settings)))
        symptoms += merged
    return sorted(symptoms, key=lambda symptom: symptom.first_round)


def finite_value(line: Line, key: str) -> float | None:
    """Return `line[key]` if it is a finite number, and None if it is missing, null or anything else."""
    value = line.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if math.isfinite(value) else None


def _windows(lines: Sequence[Line], size: int, key: str) -> Iterator[tuple[list[int], list[float]]]:
    """Yield (rounds, values) for each sliding window of `size` lines, skipping lines that lack the metric `key`."""
    rounds = []
    values = []
    for line in lines:
        value = finite_value(line, key)
        if value is not None:
            rounds.append(line["round"])
            values.append(value)
    for start in range(len(values) - size + 1):
        yield rounds[start : start + size], values[start : start + size]


def _first_value(lines: Sequence[Line], key: str) -> float:
    """Return the first logged value of the metric `key`, or 0 if there is none."""
    return next((value for line in lines if (value := finite_value(line, key)) is not None), 0.0)


def _algorithm(settings: Settings) -> Algorithm:
    return ALGORITHMS.get(str(settings.get("algorithm")), ALGORITHMS["ppo"])


def _has_equal_rewards(line: Line) -> bool:
    """Return whether all of a round's responses got the same reward."""
    deviation = finite_value(line, "reward_std")
    return deviation is not None and deviation < 1e-6


def _disagreement(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect the sampler and the trainer giving different probabilities with the same weights."""
    on_policy = [line for line in lines if not finite_value(line, "staleness_max")]
    if settings.get("dtype") == "fp32":
        windows = _windows(on_policy, 1, "first_ratio_gap")
        limit = 0.01
        how = "by up to {:.1%}. In fp32, rounding explains about 0.01%"
    else:  # in 16 bits, rounding alone gives single tokens a large gap, so the mean is checked
        windows = _windows(on_policy, 2, "first_ratio_mean_gap")
        limit = 0.05
        how = "by {:.1%} on average, which is more than rounding"
    for rounds, gaps in windows:
        if min(gaps) > limit:
            yield _Detection(rounds, f"With the same weights, their probabilities differ {how.format(gaps[-1])}.")


def _equal_rewards(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect rewards that give no learning signal, because they are equal across a round or within most groups."""
    streak = 0  # consecutive rounds with equal rewards
    samples = 0  # in those rounds
    for seen, line in enumerate(lines, 1):
        if _has_equal_rewards(line):
            streak += 1
            samples += int(finite_value(line, "samples") or 0)
        else:
            streak = 0
            samples = 0
        is_since_start = streak == seen
        if streak >= 3 or (is_since_start and samples >= 16):
            yield _Detection(
                (lines[seen - streak]["round"], line["round"]),
                f"Every response of the round scored {finite_value(line, 'reward_mean') or 0:z.3g}, so the reward "
                "tells the actor nothing.",
            )
    if _algorithm(settings).needs_groups:  # a prompt's own samples are then the only baseline
        for rounds, shares in _windows(lines, 3, "equal_groups"):
            if min(shares) >= 0.9:
                yield _Detection(rounds, f"For {fmean(shares):.0%} of the prompts all samples scored the same.")


def _cut_off(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect that more than half of the responses reach the length limit."""
    if _algorithm(settings).needs_teacher:  # a teacher scores every token, whether the response ends or not
        return
    finding = "{:.0%} of the responses reached the length limit."
    # A run with a truncation penalty may start with many truncated responses, and be meant to learn to finish.
    has_penalty = bool(finite_value(settings, "truncation_penalty") or finite_value(settings, "overlong_buffer"))
    for rounds, shares in _windows(lines, 3, "truncated_fraction"):
        is_learning_to_finish = has_penalty and shares[0] - shares[-1] >= 0.1
        if min(shares) > 0.5 and not is_learning_to_finish:
            yield _Detection(rounds, finding.format(shares[-1]))
    if has_penalty:
        return
    # One round is enough if its share is 2.5 standard errors above a half: 2.5 * 0.5 / sqrt(samples).
    for line in lines:
        share = finite_value(line, "truncated_fraction")
        samples = finite_value(line, "samples")
        if share and samples and share > 0.5 + 1.25 / math.sqrt(samples):
            yield _Detection([line["round"]], finding.format(share))


def _runaway_kl(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect a KL that is far above the first round's, is doubling, or is rising far above `--kl_target`."""
    start = _first_value(lines, "kl")  # not 0 if the reference is another model
    for rounds, kls in _windows(lines, 2, "kl"):
        if min(kls) - start > 1:
            yield _Detection(rounds, f"It is {kls[-1]:.2f} per token, up from {start:z.2f}.")
    lengths = {
        line["round"]: (finite_value(line, "response_tokens") or 0) / (finite_value(line, "samples") or 1)
        for line in lines
    }
    for rounds, kls in _windows(lines, 6, "kl"):
        before = fmean(kls[:3])
        now = fmean(kls[3:])
        length = lengths[rounds[-1]]  # mean tokens per response
        rise = min(kls[3:]) - start
        if now > 2 * before and rise > 0.1 and rise * length > 20:
            yield _Detection(
                rounds[3:],
                f"In three rounds it grew from {before:z.2f} to {now:.2f} per token ({now * length:.0f} a response).",
            )
    if target := finite_value(settings, "kl_target"):
        for rounds, kls in _windows(lines, 5, "kl"):
            if min(kls) > 4 * target and kls[-1] > kls[0]:
                yield _Detection(rounds, f"It is {kls[-1]:.3g} per token and rising, against a target of {target:g}.")


def _collapsed_entropy(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect an entropy that has fallen to a small fraction of the first round's."""
    start = _first_value(lines, "entropy")
    floor = max(start / 20, min(0.05, start / 4))
    for rounds, entropies in _windows(lines, 3, "entropy"):
        if max(entropies) < floor:
            yield _Detection(
                rounds, f"It fell from {start:.2f} to {entropies[-1]:.3f} per token, so the actor hardly explores."
            )


def _idle_critic(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect a critic whose explained variance stays near 0."""
    settling = max(_CRITIC_SETTLING_ROUNDS, finite_value(settings, "critic_warmup_rounds") or 0)
    judged = [line for line in lines if line["round"] > settling and not _has_equal_rewards(line)]
    for rounds, shares in _windows(judged, 10, "explained_variance"):
        # Test the second-highest value: two rounds above the threshold pass, and one outlier cannot fail the critic.
        if sorted(shares)[-2] < 0.05:
            yield _Detection(
                rounds, f"Its explained variance averages {fmean(shares):z.2f} over ten rounds, and a constant gets 0."
            )


def _excess_updates(lines: Sequence[Line], settings: Settings) -> Iterator[_Detection]:
    """Detect too many optimizer steps on one round's samples."""

    def steps(line: Line) -> float:
        samples = finite_value(line, "samples") or 0
        batches = math.ceil(samples / (finite_value(settings, "max_batch_size") or math.inf))
        return finite_value(line, "updates") or batches * (finite_value(settings, "inner_epochs") or 1)

    updates = {line["round"]: steps(line) for line in lines}

    def detection(rounds: list[int], clipped: list[float]) -> _Detection:
        return _Detection(
            rounds,
            f"The actor takes {updates[rounds[-1]]:.0f} steps on one round's samples, and {clipped[-1]:.0%} of their "
            "tokens leave the clip range.",
        )

    # Very many steps in one round, whatever the clip fraction.
    for rounds, clipped in _windows(lines, 1, "clip_fraction"):
        if updates[rounds[-1]] > MAX_STEPS_PER_ROUND:
            yield detection(rounds, clipped)
    if (settings.get("policy_loss") or _algorithm(settings).loss_fn) == "gspo":
        return  # its narrow range is meant to clip many responses
    # More than one step, with a high clip fraction for two rounds.
    for rounds, clipped in _windows(lines, 2, "clip_fraction"):
        if updates[rounds[-1]] > 1 and min(clipped) > 0.25:
            yield detection(rounds, clipped)


def _advise_on_disagreement(settings: Settings) -> str:
    steps = [f"--{flag} false" for flag in ("fast_kernels", "cuda_graphs", "overlap_uploads") if settings.get(flag)]
    if settings.get("dtype") != "fp32":
        steps.append("--dtype fp32")
    if (finite_value(settings, "temperature") or 1) < 1:  # a low temperature magnifies rounding errors
        steps.append("--temperature 1")
    if not steps:
        steps.append("--device cpu")
    return f"Try {' or '.join(steps)}. If the gap stays, it is a fault in Rota: please report it."


def _advise_on_rewards(settings: Settings) -> str:
    return (
        "Read some rollouts. If all are wrong, check that --task, --label_key or --reward_fn fits them, ask for the "
        "answer's format with --prompt_template, or raise --samples_per_prompt. If all are right, use harder prompts."
    )


def _advise_on_cut_off(settings: Settings) -> str:
    if settings.get("env") or settings.get("tools"):
        return "Raise --max_turns, --max_new_tokens or --max_seq_len. A rollout's `ending` says which limit it has met."
    verb = "raise" if settings.get("truncation_penalty") else "set"
    return (
        "Raise --max_new_tokens (and --max_seq_len, if you gave it), ask for brevity with --prompt_template, or "
        f"{verb} --truncation_penalty. If no response ever ends, check --chat_template."
    )


def _advise_on_kl(settings: Settings) -> str:
    remedy = "raise --kl_coef" if settings.get("kl_target") else "raise --kl_coef, or set --kl_target"
    return f"Read the rollouts for a trick that fools the reward. Lower --lr, {remedy}."


def _advise_on_entropy(settings: Settings) -> str:
    return "If the reward is as high as you need, stop. Otherwise raise --entropy_coef or --kl_coef, or lower --lr."


def _advise_on_critic(settings: Settings) -> str:
    if settings.get("critic") == "shared":
        return (
            "Raise --critic_lr (lower it if the value loss jumps about) or --value_coef, give it "
            "--critic_warmup_rounds, or do without it, with --algorithm grpo and --samples_per_prompt 4 or more."
        )
    return (
        "Raise --critic_lr (lower it if the value loss jumps about), give it --critic_warmup_rounds, or save its cost "
        "with --algorithm grpo and --samples_per_prompt 4 or more."
    )


def _advise_on_updates(settings: Settings) -> str:
    stale = ", --max_staleness" if settings.get("max_staleness") else ""
    return f"Raise --max_batch_size, or lower --rollout_size, --inner_epochs{stale} or --lr."


# Each symptom's name, with the functions that detect it and give advice on it.
_RULES = {
    "Sampler and trainer disagree": (_disagreement, _advise_on_disagreement),
    "All rewards are equal": (_equal_rewards, _advise_on_rewards),
    "Most answers are cut off": (_cut_off, _advise_on_cut_off),
    "KL runs away": (_runaway_kl, _advise_on_kl),
    "Entropy collapses": (_collapsed_entropy, _advise_on_entropy),
    "The critic explains nothing": (_idle_critic, _advise_on_critic),
    "Too many updates per round": (_excess_updates, _advise_on_updates),
}
