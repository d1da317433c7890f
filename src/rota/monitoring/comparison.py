"""Compares two evaluations of the same questions: which were gained and lost, why, and whether it could be chance."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import fmean

from rota.estimates import SIGNIFICANCE_LEVEL, difference_interval, excludes_zero, mcnemar_p_value, mean_interval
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
        return mcnemar_p_value(len(self.gained), len(self.lost))

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the change in accuracy."""
        changes = [1] * len(self.gained) + [-1] * len(self.lost)
        return difference_interval(changes + [0] * (self.questions - len(changes)))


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
        return excludes_zero(self.interval)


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
