"""The graders other than GSM8K's, and what must hold for all."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rota
from rota.config.values import Task
from rota.rewards.graders import GRADERS

LETTERS = {
    "B": "B",
    "b": "B",
    "(B)": "B",
    "B. I am sure.": "B",
    "**B) Paris**": "B",
    "I think it is B.": "B",
    "A cat is a mammal, so B.": "B",
    "A is correct.": "A",
    "The answer is A because it is warm.": "A",
    "The answer is a hard one. I pick (C).": "C",
    "The answer is I.": "I",
    "Answer: c": "C",
    "The correct answer is C.\n\nA) Incorrect, since it floats.": "C",
    "**Answer: C**\n\n**A.** is wrong": "C",
    "Answer: C. I and II only": "C",
    "The answer is D. A and B": "D",
    "The answer is B. E. coli": "B",
    "The correct option is (D), since A is too small.": "D",
    "The answer is B. A is wrong.": "B",
    "The answer is option B: vitamin C.": "B",
    "It is not A. It is B.": "B",
    "A. Rome\nB. Paris\nC. Oslo\nThe answer is B.": "B",
    "Option A fails, and option B fails too. Therefore, C.": "C",
    "The answer is A. No, wait: the answer is C.": "C",
    r"\boxed{\text{B}}": "B",
    "<answer>B</answer>": "B",
    **dict.fromkeys(["", "I do not know.", "A good question.", "Vitamin C helps", "It is 20 °C", "It is not B."]),
    **dict.fromkeys(["A, B, C, D", "A B C D", "A or B", "(A) (B)", "A/B", "A\nB\nC", "A. Rome\nB. Paris", "ABCD"]),
    **dict.fromkeys(
        ["The answer is A or B.", "The answer is A, B, C.", "The answer is B and C", r"\boxed{A} \boxed{B}"]
    ),
    **dict.fromkeys(["The answer is (A) Rome or (B) Paris", "A is correct. B is correct.", "So it is A, or maybe B"]),
}


@pytest.mark.parametrize("output", LETTERS)
def test_a_choice_is_read_from_its_letter(output):
    assert rota.grade("MMLU", output, "B").predict == LETTERS[output]


@pytest.mark.parametrize(
    ("task", "output", "label", "correct"),
    [
        ("ARC", "B", "B. some text", True),
        ("csqa", "The answer is a bank.", "(A) a bank", True),
        ("AGIEval", "a river", "A. a bank", False),
        ("svamp", "He has 51 left.", 51.0, True),
        ("ASDiv", "So there are 9 in 1 basket. The answer is 9.", "9 (apples)", True),
        ("asdiv", "The answer is Mrs. Hilt.", "Mrs. Hilt", True),
        ("asdiv", "The answer is 4:30", "3:30", False),
        ("BBH", "not valid", "valid", False),
        ("bbh", "The argument is not deductively valid.", "invalid", True),
        ("bbh", "It is invalid.", "valid", False),
        ("bbh", "Step 1 is invalid, but the answer is valid.", "valid", True),
        ("bbh", "not True and True is False.", "False", True),
        ("bbh", "That isn't true.", False, True),
        ("bbh", "Yes, there is no doubt.", "Yes", True),
        ("bbh", "No one knows.", "No", False),
        ("bbh", "No, she does not.", "no", True),
        *[("bbh", guess, label, False) for guess in ("Yes or no", "yes no", "Yes. No.") for label in ("Yes", "No")],
        *[("bbh", "The answer is True or False", label, False) for label in ("True", "False")],
        ("bbh", "So the answer is (K).", "(K)", True),
        ("bbh", "There are 8 in all.", "8", True),
        ("bbh", "So the answer is ] ) >.", "] ) >", True),
        ("bbh", "So the answer is pear apple.", "apple pear", False),
        ("exact", " **Paris**.\n", "paris", True),
        ("exact", "I thought of Rome. The answer is Paris. It is large.", "Paris", True),
        ("exact", "Paris or Rome", "Paris", False),
        ("exact", "The answer is **St. Louis**.", "St. Louis", True),
        ("bbh", "So the answer is no. Yes, that is it.", "No", True),
        ("math", r"\boxed{50 pct}", "0.5", False),
        ("exact", "not Paris", "Paris", False),
        ("exact", "1,000.0", 1000, True),
        ("exact", "C", "C++", False),
        ("MATH", r"So $\boxed{\dfrac12}$.", "0.5", True),
        ("math", r"\boxed{3} is wrong, so \boxed{2\sqrt{2}}", r"Thus $\boxed{\sqrt{8}}$.", True),
        ("math", r"\boxed{x^2+2x+1}", "(x+1)^2", True),
        ("math", r"\boxed{\left(3, \frac{\pi}{2}\right)}", r"(3,\pi/2)", True),
        ("math", r"\boxed{(2, 1)}", "(1, 2)", False),
        ("math", r"\boxed{\{2, 1\}}", r"\{1, 2\}", True),
        ("math", r"\boxed{[1, 2)}", "[1, 2]", False),
        ("math", r"\boxed{1,\!000}", "1000", True),
        ("math", r"\boxed{x = 5}", "5", True),
        ("math", r"\boxed{90^\circ}", "90", True),
        ("math", r"\boxed{5 \text{ cm}}", "5", True),
        ("math", r"The answer is $\frac{3}{4}$.", "0.75", True),
        ("math", r"\boxed{50\%}", "50", True),
        ("math", r"\boxed{50\%}", "0.5", False),
        ("math", r"\boxed{0.33}", r"\frac13", False),
        ("math", r"\boxed{3", "3", False),
        *[("math", guess, "3", False) for guess in (r"\boxed{1}, \boxed{2}, \boxed{3}", r"\boxed{1, 2, 3}", "1 2")],
        *[
            ("math", guess, "3", False)
            for guess in (r"\boxed{2 \text{ or } 3}", r"\boxed{3 \text{ or } 2}", r"\boxed{\pm 3}")
        ],
    ],
)
def test_verdicts(task, output, label, correct):
    assert rota.grade(task, output, label).correct is correct


@pytest.mark.parametrize(("answer", "seconds"), [("9^9^9^9", 2), ("9^{9^{9^{9}}}", 2), ("(9^{99})!", 10)])
def test_math_gives_up_on_what_would_never_end_and_goes_on(answer, seconds):
    assert rota.grade("math", "2/4", "0.5").correct
    started = time.monotonic()
    verdict = rota.grade("math", rf"\boxed{{{answer}}}", r"\sqrt{2}")
    assert time.monotonic() - started < seconds
    assert (verdict.correct, verdict.failed) == (False, True)
    with ThreadPoolExecutor(2) as threads:
        verdicts = threads.map(lambda n: rota.grade("math", f"{n}/4", "0.5").correct, range(4))
    assert list(verdicts) == [False, False, True, False]


def test_math_without_its_extra_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(rota.RotaError, match="pip install 'math-verify>="):
        train(task="math", reward_fn=None)


def test_every_task_has_a_grader():
    assert set(get_args(get_args(Task)[0])) == GRADERS.keys()


KINDS = [("mmlu", "B"), ("bbh", "Yes"), ("bbh", "valid"), ("exact", "x y"), ("math", "3"), ("gsm8k", "3")]
PIECES = [
    "A",
    "B ",
    "(B)",
    "yes ",
    "not ",
    "valid,",
    "answer is ",
    "\\boxed{",
    "\\boxed{1}",
    "}",
    " ",
    "\n",
    "*",
    "#",
    "or ",
]


@pytest.mark.parametrize("unit", PIECES)
def test_no_text_is_slow_to_grade(unit):
    started = time.process_time()
    for task, label in KINDS:
        rota.grade(task, unit * 20_000, label)
    assert time.process_time() - started < 4


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4) | st.integers().map(str)).map("".join))
def test_a_closing_box_is_the_answer_whatever_comes_before_it(text):
    for task, label in KINDS:
        assert rota.grade(task, f"{text}\nThat was the working.\nFinally: \\boxed{{{label}}}", label).correct


@given(
    st.fractions(-(10**7), 10**7, max_denominator=1000).map(lambda value: Fraction(round(value * 100), 100)),
    st.sampled_from(["{:.2f}", "{:,.2f}", "${:,.3f}", "{:.2f} km"]),
    st.sampled_from(["The answer is {}. It took 3 steps.", "3 + 4 = 7\n#### {}", "After 2 days it is {}."]),
)
def test_a_number_matches_its_own_value_and_no_other(value, form, sentence):
    output = sentence.format(form.format(float(value)))
    assert rota.grade("gsm8k", output, str(value)).correct
    assert not rota.grade("gsm8k", output, str(value + Fraction(1, 100))).correct


@given(
    st.sampled_from([("gsm8k", ["1", "20", "300"]), ("arc", "ABCD"), ("bbh", ["Yes", "No"])]),
    st.sampled_from([", ", " or ", " and ", "; "]),
    st.sampled_from(["{}", "The answer is {}.", "\\boxed{{{}}}"]),
    st.randoms(),
)
def test_a_list_of_guesses_earns_nothing(kind, between, sentence, random):
    task, guesses = kind
    output = sentence.format(between.join(random.sample(list(guesses), random.randint(2, len(guesses)))))
    assert not any(rota.grade(task, output, label).correct for label in guesses)
