"""Compares two evaluations of the same questions: which were gained and lost, why, and whether it could be chance."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import fmean

from rota.estimates import Z_95, mean_interval
from rota.monitoring.health import Line, finite_value


class Fault(Enum):
    """Why a question was missed, in the one of the two evaluations that got it wrong."""

    UNFINISHED = "Cut off, but with the same answer"
    CUT_OFF = "Cut off, with another answer or none"
    UNREADABLE = "Finished, with no readable answer"
    WRONG = "Finished, with a wrong answer"


@dataclass(frozen=True)
class Change:
    """A question on which one of the two evaluations did better than the other, with its result in each."""

    before: Line
    after: Line
    fault: Fault | None = None  # if the answers are graded


@dataclass(frozen=True)
class Comparison:
    """The paired comparison of two evaluations, over the questions that both graded."""

    questions: int
    gained: list[Change]
    lost: list[Change]
    answered: int  # questions with a finished, readable answer both times
    answered_right: tuple[int, int]  # how many of those were right, before and after

    @property
    def net(self) -> int:
        return len(self.gained) - len(self.lost)

    @property
    def difference(self) -> float:
        """The change in accuracy."""
        return self.net / self.questions

    @property
    def net_by_form(self) -> int:
        """The part of `net` that comes from answers that became, or ceased to be, finished and readable."""
        right_before, right_after = self.answered_right
        return self.net - (right_after - right_before)

    @property
    def by_fault(self) -> dict[Fault, tuple[int, int]]:
        """The number of questions (gained, lost) for each fault."""
        gained = Counter(change.fault for change in self.gained)
        lost = Counter(change.fault for change in self.lost)
        return {fault: (gained[fault], lost[fault]) for fault in Fault}

    @property
    def p_value(self) -> float:
        """The p-value of McNemar's exact two-sided test.

        Under the null hypothesis, each of the n changes is equally likely to be a gain or a loss, so
        p = 2 * sum(comb(n, k) / 2**n for k <= min(gained, lost)). The terms are computed in log space.
        """
        n = len(self.gained) + len(self.lost)
        fewer = min(len(self.gained), len(self.lost))
        log_scale = math.lgamma(n + 1) - n * math.log(2)  # log(n! / 2**n)
        tail = sum(math.exp(log_scale - math.lgamma(k + 1) - math.lgamma(n - k + 1)) for k in range(fewer + 1))
        return min(1.0, 2 * tail)

    @property
    def is_significant(self) -> bool:
        return self.p_value < 0.05

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the change in accuracy.

        It is Wald's interval for paired proportions, with half a question added to each cell of the 2x2 table.
        """
        count = self.questions + 2
        changed = len(self.gained) + len(self.lost) + 1
        margin = Z_95 * math.sqrt(changed - self.net**2 / count)
        low = max(-1.0, (self.net - margin) / count)
        high = min(1.0, (self.net + margin) / count)
        return low, high


@dataclass(frozen=True)
class ScoreComparison:
    """The paired comparison of a number, such as the reward, over the questions that have it in both evaluations."""

    questions: int
    gained: list[Change]  # the largest first
    lost: list[Change]
    difference: float  # the mean change
    interval: tuple[float, float] | None  # the 95% interval of that mean; None if there are too few questions

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


def compare_scores(before: Sequence[Line], after: Sequence[Line], key: str) -> ScoreComparison | None:
    """Compare the number `key` of two evaluations' results, or return None if no question has it in both."""
    changes = [
        (new[key] - old[key], Change(old, new))
        for old, new in pair_by_question(before, after)
        if finite_value(old, key) is not None and finite_value(new, key) is not None
    ]
    if not changes:
        return None
    changes.sort(key=lambda pair: -abs(pair[0]))
    differences = [difference for difference, _ in changes]
    return ScoreComparison(
        questions=len(changes),
        gained=[change for difference, change in changes if difference > 0],
        lost=[change for difference, change in changes if difference < 0],
        difference=fmean(differences),
        interval=mean_interval(differences),
    )


def compare(before: Sequence[Line], after: Sequence[Line]) -> Comparison | None:
    """Compare two evaluations' results, or return None if they have no graded question in common."""
    pairs = [pair for pair in pair_by_question(before, after) if all(isinstance(r.get("correct"), bool) for r in pair)]
    if not pairs:
        return None
    answered = [(old, new) for old, new in pairs if _is_answered(old) and _is_answered(new)]
    return Comparison(
        questions=len(pairs),
        gained=[Change(old, new, _fault(old, new)) for old, new in pairs if new["correct"] and not old["correct"]],
        lost=[Change(old, new, _fault(new, old)) for old, new in pairs if old["correct"] and not new["correct"]],
        answered=len(answered),
        answered_right=(sum(old["correct"] for old, _ in answered), sum(new["correct"] for _, new in answered)),
    )


def pair_by_question(before: Sequence[Line], after: Sequence[Line]) -> Iterator[tuple[Line, Line]]:
    """Yield the (before, after) results of each question that both evaluations asked.

    Results are matched by question and not by position, which works even if the data file changed between them.
    """
    waiting: defaultdict[str, deque[Line]] = defaultdict(deque)
    for old in before:
        waiting[_question(old)].append(old)
    for new in after:
        if same := waiting[_question(new)]:
            yield same.popleft(), new


def _question(result: Line) -> str:
    """Return a key that identifies a result's question."""
    return repr((result.get("instruction"), result.get("label")))


def _is_answered(result: Line) -> bool:
    """Return whether the response was correct, or at least finished with a readable answer."""
    return result["correct"] or (result.get("finished") is not False and result.get("predict") is not None)


def _fault(missed: Line, right: Line) -> Fault:
    """Classify the result that missed a question, given the result that got it right."""
    if _is_answered(missed):
        return Fault.WRONG
    if missed.get("finished") is not False:
        return Fault.UNREADABLE
    is_same = missed.get("predict") is not None and missed["predict"] == right.get("predict")
    return Fault.UNFINISHED if is_same else Fault.CUT_OFF
