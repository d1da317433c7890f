import json
import re
import shutil

import pytest

from rota.data.tokenizer_loading import load_tokenizer
from rota.data.tokenizers import HuggingFaceTokenizer
from rota.monitoring.comparison import compare
from rota.monitoring.html import render_report
from rota.monitoring.html.charts import Reading, line_chart
from rota.monitoring.html.tokens import colour, fit_scales, split
from tests.monitoring.folders import byte_tokenizer, line, lines, result, rollout, text_of, write_run
from tests.support.checkpoints import hf_tokenizer, save_sentencepiece, write_lines


def read(folder, tokenizer=None):
    return text_of(render_report(folder, tokenizer))


def evaluations(*kinds):
    """Return two evaluations. Each kind is a count of questions, and their two answers as (predict, finished)."""
    pairs = [pair for count, *pair in kinds for _ in range(count)]
    return [[result(f"Question {n}?", *pair[side]) for n, pair in enumerate(pairs)] for side in (0, 1)]


RIGHT, WRONG, UNREADABLE, UNFINISHED, CUT_OFF = ("7", True), ("8", True), (None, True), ("7", False), ("3", False)


def test_the_gain_is_split_by_what_was_wrong_before(tmp_path):
    gains = (1, UNFINISHED, RIGHT), (2, CUT_OFF, RIGHT), (3, UNREADABLE, RIGHT), (4, WRONG, RIGHT)
    others = (1, RIGHT, WRONG), (1, RIGHT, CUT_OFF), (5, RIGHT, RIGHT), (3, CUT_OFF, WRONG)
    before, after = evaluations(*gains, *others)
    text = read(write_run(tmp_path, [line(1), line(2)], {0: before, 1: before, 2: after}))
    assert "10 gained and 2 lost of 20 since the start: +40.0 points" in text
    assert "p = 0.039" in text  # 2 * (1 + 12 + 66) / 2 ** 12
    assert "same answer 1 0 +1 Cut off, with another answer or none 2 1 +1" in text
    assert "no readable answer 3 0 +3 Finished, with a wrong answer 4 1 +3" in text
    assert "+5 of the net +8 , so form alone may explain 62% of the gain" in text
    assert "On the 10 with such an answer both times, accuracy went from 60.0% to 90.0%" in text
    assert "2 lost Question 10? Label: 7 Before training: right It is 7 Round 2: wrong, read as 8" in text
    assert "2 75.0% 37.5% to 87.5%" in text


def test_the_interval_and_the_test_of_a_gain():
    found = compare(*evaluations((16, WRONG, RIGHT), (6, RIGHT, WRONG), (76, RIGHT, RIGHT)))
    # With the halves added, 16.5 and 6.5 of 100: 0.1 -+ 1.96 * sqrt(23 - 1) / 100.
    assert found.interval == pytest.approx((0.00807, 0.19193), abs=1e-5)
    assert found.p_value == pytest.approx(2 * (1 + 22 + 231 + 1540 + 7315 + 26334 + 74613) / 2**22)
    assert compare(*evaluations((5, RIGHT, RIGHT))).p_value == 1


def test_questions_are_paired_by_their_text():
    before = [result("a", "8"), result("b"), result("b", "8"), result("gone")]
    found = compare(before, [result("new"), result("b"), result("b"), result("a", "8")])
    assert (found.questions, len(found.gained), len(found.lost)) == (3, 1, 0)


def test_an_evaluation_without_a_round_stands_at_the_end_of_its_epoch(tmp_path):
    write_run(tmp_path, lines(epoch=[1, 1, 1, 2]))
    write_lines(tmp_path / "evaluations.jsonl", [{"epoch": 0, "accuracy": 0.25}, {"epoch": 1, "accuracy": 0.5}])
    text = read(tmp_path)
    assert "Round 0: 25.0% Round 3: 50.0%" in text
    assert "results files of the first and the newest evaluation are missing" in text


def test_ungraded_evaluations_have_curves_of_their_own(tmp_path):
    write_run(tmp_path, [line(1)])
    write_lines(tmp_path / "evaluations.jsonl", [{"round": n, "reward_mean": n + 0.75, "kl": 0} for n in (0, 1)])
    text = read(tmp_path)
    assert "Held-out reward 1.75" in text
    assert "Accuracy" not in text


def test_phases_have_their_mean_time_and_peak_memory(tmp_path):
    seconds = [{"sample": 2, "values": 0}, {"sample": 0, "values": 0}, {"sample": 4, "update_actor": 9}]
    memory = [{"sample": 700}, {}, {"sample": 500, "update_actor": 1200}]
    text = read(write_run(tmp_path, lines(seconds=seconds, phase_memory_mb=memory)))
    assert "Peak MB sample 3 s 700 update actor 9 s 1,200" in text


def test_warnings_that_hold_are_told_from_those_that_have_passed(tmp_path):
    text = read(write_run(tmp_path, lines(first_ratio_gap=[0.5, 0, 0], truncated_fraction=[0, 1, 1])))
    assert "Most answers are cut off This was seen in rounds 2 to 3. It still applies. 100% of the responses" in text
    assert "Sampler and trainer disagree This was seen in round 1. It no longer applies. " in text
    assert text.count("What to try if it returns:") == text.count("What to try:") == 1


def test_a_warning_that_came_many_times_lists_its_last_ten_rounds(tmp_path):
    text = read(write_run(tmp_path, lines(first_ratio_gap=[0.5, *[0] * 19] * 11)))
    assert "seen in rounds 21, 41, 61, 81, 101, 121, 141, 161, 181, 201, and in earlier rounds. It no longer" in text


def test_a_run_without_rounds(tmp_path):
    text = read(write_run(tmp_path, evaluations={0: [result("a")]}))
    assert "no round has finished yet" in text
    assert "Held-out accuracy 100.0%" in text


def test_damage_and_gaps_are_passed_over(tmp_path):
    metrics = [{"round": 1}, dict.fromkeys(line(2)) | {"round": 2}, line(3, reward_mean=0.625, kl=float("inf"))]
    write_run(tmp_path, metrics, rollouts={3: [{}, rollout([5, 6], values=None, kl=[1.0], reward=None)]})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(line(4))[:40])
    page = render_report(tmp_path, None)
    assert "round 3, epoch 1 of 2" in text_of(page)
    assert "Reward 0.625" in text_of(page)
    assert re.findall(r"<label[^>]*>(\w+)", page) == ["Advantage"]
    assert not re.search(r"\b(nan|inf)\b", page)


def test_characters_that_cannot_be_shown_get_stand_ins(tmp_path):
    write_run(tmp_path, [line(1)], rollouts={1: [rollout([5], instruction="a\ud83db\x00c")]})
    assert "a\ufffdb\u2400c".encode() in render_report(tmp_path, None).encode()


def test_the_page_does_not_depend_on_where_the_folder_is(tmp_path):
    first = write_run(tmp_path / "first", [line(1)], rollouts={1: [rollout([5])]}, train_file=f"{tmp_path}/first/a.csv")
    page = render_report(first, None)
    assert str(tmp_path) not in page
    assert render_report(shutil.move(first, tmp_path / "second"), None) == page


def test_the_page_of_a_huge_run_is_small(tmp_path):
    results = [[result(f"{n} " + "long " * 400, "78"[(n + side) % 2]) for n in range(500)] for side in (0, 1)]
    rollouts = {number: [rollout([5] * 3000, output="word " * 3000)] * 6 for number in (1, 2000)}
    metrics = lines(
        reward_mean=[n % 7 for n in range(2000)], truncated_fraction=[float(n % 9 == 0) for n in range(2000)]
    )
    page = render_report(write_run(tmp_path, metrics, dict(enumerate(results)), rollouts), None)
    assert "250 gained and 250 lost" in page
    assert "2,640 more tokens" in page
    assert len(page) < 400_000


def test_a_chart_puts_values_beside_their_labels():
    chart = line_chart("", "", {"": [Reading(0, 0.2, 0, 0.4), Reading(10, 0.8, 0.6, 1)]}, is_share=True)
    x, y = ({label: place for place, label in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert y["100%"] < y["0%"]
    assert [dot[:4] for dot in chart.traces[0].dots] == [
        (x["0"], y["20%"], y["0%"], y["40%"]),
        (x["10"], y["80%"], y["60%"], y["100%"]),
    ]


def test_a_condensed_chart_keeps_a_spike():
    values = [10 if n == 777 else 0 for n in range(5000)]
    chart = line_chart("", "", {"": [Reading(n, value, value, value) for n, value in enumerate(values)]})
    top = {label: place for place, label in chart.y_ticks}["10"]
    assert len(chart.traces[0].line.split()) < 200
    assert f",{top} " in chart.traces[0].band


@pytest.mark.parametrize("value", [0, 1, -3.5, 1e-9, 1e12])
@pytest.mark.parametrize("is_share", [False, True])
def test_a_constant_gets_an_axis(value, is_share):
    chart = line_chart("", "", {"": [Reading(1, value, value, value)]}, is_share=is_share and 0 <= value <= 1)
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) > 1
    assert chart.y_ticks[-1].place <= chart.traces[0].dots[0].y <= chart.y_ticks[0].place


def test_the_bytes_of_a_character_are_one_piece():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode_bare("a é😀")
    assert list(split(ids, tokenizer)) == [("a", 0, 1), (" ", 1, 2), ("é", 2, 4), ("😀", 4, 8)]
    assert list(split(ids[:-1], tokenizer))[-1] == ("\ufffd", 4, 7)


def test_sentencepiece_tokens_keep_their_spaces_and_characters(tmp_path):
    tokenizer = load_tokenizer(save_sentencepiece(tmp_path / "tokenizer.model", 320, byte_fallback=True))
    texts = [piece.text for piece in split([*tokenizer.encode_bare("The answer is €"), 2], tokenizer)]
    assert "".join(texts) == " The answer is €</s>"
    assert texts[-2:] == ["€", "</s>"]


def test_converted_sentencepiece_tokens_keep_their_spaces():
    tokenizer = HuggingFaceTokenizer(None, hf_tokenizer())
    ids = tokenizer.encode_bare("What is 3 + 4? The answer is 7.")
    texts = [piece.text for piece in split(ids, tokenizer)]
    assert ("".join(texts), len(texts)) == ("What is 3 + 4? The answer is 7.", len(ids))


def test_a_long_response_is_cut_between_characters_and_keeps_its_numbers():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode_bare("€" * 200 + "é")
    record = rollout(ids, advantages=[0] * 600 + [1, 2], kl=[0] * 600 + [1, 2])
    spans = colour(record, tokenizer, fit_scales([record])).spans
    assert {span.text for span in spans if span.classes != "gap"} == {"€", "é"}
    assert spans[-1].title == "advantage 1.500, value 0.250, KL 3.000 (2 tokens)"


def test_the_best_and_the_worst_of_the_first_and_newest_rounds_are_shown(tmp_path):
    rewards = [3, 9, 1, 5, 7, 0, 4, 8, 2, 6]
    rollouts = {n: [rollout([5], reward=r, instruction=f"Q{n}-{r}") for r in rewards] for n in (1, 2, 3, 4)}
    text = read(write_run(tmp_path, [line(1), line(2), line(3)], rollouts=rollouts))
    assert re.findall(r"Q\d-\d", text) == ["Q3-9", "Q3-6", "Q3-3", "Q3-0", "Q1-9", "Q1-0"]


@pytest.mark.parametrize(
    ("parts", "shown"),
    [
        ({"function": 3, "right": 1, "short": 2}, "right 1, short 2"),
        ({"function": 3, "model": 4}, "function 3, model 4"),
    ],
)
def test_a_rollout_shows_each_source_of_its_reward_once(tmp_path, parts, shown):
    text = read(write_run(tmp_path, [line(1)], rollouts={1: [rollout([5], reward_parts=parts)]}))
    assert f"(before weights: {shown})" in text


def test_games_that_were_gained_show_their_turns_and_make_no_claim_about_form(tmp_path):
    messages = [{"role": "assistant", "content": "475"}, {"role": "user", "content": "higher"}]
    before, after = (
        [result("Guess", predict, messages=messages, won=predict == "won", correct=predict == "won")]
        for predict in ("lost", "won")
    )
    page = render_report(write_run(tmp_path, lines(turns=[1]), {0: before, 1: after}, env="game.py:Game"), None)
    assert page.count("model: 475\nenvironment: higher") == 2
    assert "Held-out games<" in page
    assert "Games gained and lost" in page
    assert "1 gained and 0 lost" in page
    assert "finished and readable" not in page
    assert "graded by" not in page
    assert 'Round 1: <span class="good">won<' in page


def test_a_right_answer_of_an_episode_with_tools_is_not_called_won(tmp_path):
    before, after = ([result("3 + 4?", predict, won=False)] for predict in "87")
    assert "Round 1: right It is 7" in read(write_run(tmp_path, lines(turns=[2]), {0: before, 1: after}))
