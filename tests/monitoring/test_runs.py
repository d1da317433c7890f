"""The report on several runs, and the parts of a report that rest on rewards."""

import os
import re

import pytest

from rota.cli.main import main
from rota.monitoring.html import render_comparison, render_report
from tests.monitoring.folders import lines, result, scored, text_of, write_run
from tests.support.checkpoints import questions


def answers(text):
    return [result(f"Question {number}?", predict) for number, predict in enumerate(text)]


def test_runs_are_paired_with_the_first_and_only_their_differences_are_listed(tmp_path):
    first = write_run(tmp_path / "a/run", lines(kl=[0, 1]), {0: answers("8888"), 2: answers("7788")}, lr=1e-5)
    second = write_run(tmp_path / "b/run", lines(kl=[0]), {1: answers("8777")[::-1]}, lr=3e-4, task="exact")
    third = write_run(tmp_path / "c/run", lines(kl=[0]), {1: [result("Another?")]}, lr=1e-5)
    text = text_of(render_comparison([first, second, third]))
    assert "Setting a/run b/run c/run task gsm8k exact gsm8k lr 1e-05 0.0003 1e-05 Held-out questions" in text
    assert "a/run 2 128 17 s 0.500 Accuracy 0.0% 50.0% 25.0% to 75.0%" in text
    assert "b/run has 2 gained and 1 lost of the 4 questions that it shares with a/run: +25.0 points" in text
    assert "Chance could explain that. The two runs differ in --task" in text
    assert "c/run has no scored question in common with a/run" in text
    assert "1 lost Question 0? Label: 7 a/run: right It is 7 b/run: wrong, read as 8" in text
    assert str(tmp_path) not in text


def test_runs_with_an_environment_are_compared_by_their_games(tmp_path):
    runs = [write_run(tmp_path / name, lines(kl=[0]), {1: answers(name)}, env="game.py:Game") for name in ("78", "77")]
    text = text_of(render_comparison(runs))
    assert "1 gained and 0 lost of the 2 games" in text
    assert text.count("Games won") == 3  # each run's row, and the chart
    assert not re.search("Accuracy|questions", text)


def test_the_page_says_why_runs_are_not_alike(tmp_path):
    graded = {1: answers("78")}
    first = write_run(tmp_path / "a", lines(kl=[0]), graded, actor_ckpt_dir="/home/x/A/latest", max_seq_len=512)
    second = write_run(tmp_path / "b", lines(kl=[0]), graded, actor_ckpt_dir="/home/x/B/latest", max_seq_len=17)
    text = text_of(render_comparison([first, second]))
    assert "actor_ckpt_dir …/A/latest …/B/latest" in text
    assert "The two runs differ in --max_seq_len" in text
    rewarded = write_run(tmp_path / "c", lines(kl=[0]), {1: scored([0, 1])})
    assert "one of them has an accuracy and the other a reward" in text_of(render_comparison([first, rewarded]))


def test_rounds_of_different_sizes_are_also_drawn_by_responses(tmp_path):
    small, same, large = (write_run(tmp_path / n, lines(samples=[s, s])) for n, s in [("a", 8), ("b", 8), ("c", 40)])
    assert "Reward by responses" not in render_comparison([small, same])
    assert "c, Response 80: 0.5" in render_comparison([small, large])


def test_rewards_are_paired_in_one_run_and_between_runs(tmp_path):
    before = scored([0, 1, 2, 3, None])
    after = scored([1, 4, 1.5, 3, 9])
    change = "+0.875 in mean reward (95% interval"  # the changes are 1, 3, -0.5 and 0
    text = text_of(render_report(write_run(tmp_path / "a", lines(kl=[0]), {0: before, 1: after}), None))
    assert f"2 gained and 1 lost of 4 since the start: {change}" in text
    low, high = map(float, re.search(r"interval (\S+) to (\S+)\)\. Chance could explain that", text).groups())
    assert (high - low) / 2 == pytest.approx(3.182 * 1.548 / 2, rel=0.01)  # Student's t times the standard error
    assert "2 gained Question 1? Before training: reward 1 Worth 1 Round 1: reward 4 Worth 4 Question 0?" in text
    assert "Held-out answers to the first questions Question 0? Before training: reward 0" in text
    other = write_run(tmp_path / "b", lines(kl=[0]), {1: before})
    assert f"shares with b: {change}" in text_of(render_comparison([other, tmp_path / "a"]))


def test_a_real_run_with_its_own_reward_gets_intervals_and_answers(train):
    run = train(label_file=questions(6, 20), lr=0.1, first_round_lr_scale=1)
    text = text_of((run.log_dir / "report.html").read_text())
    first, last = run.evaluations
    assert last["reward_mean_low"] < last["reward_mean"] < last["reward_mean_high"]
    assert f"Held-out reward {last['reward_mean']:.3f} from {first['reward_mean']:.3f}" in text
    assert f"{last['reward_mean'] - first['reward_mean']:+.3f} in mean reward (95% interval" in text
    assert "Held-out answers to the first questions What is 9 + 1?" in text


def test_the_command_writes_the_page_and_replaces_only_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [write_run(tmp_path / name, lines(kl=[0])) for name in ("a", "b", "c,d")]
    for flags, page, shown in [
        (["--log_dir=a,b"], "comparison.html", runs[:2]),
        (["--log_dir=b, a"], "comparison.html", runs[1::-1]),
        (["--log_dir=a", "--log_dir=c,d", "--out=new/page.html"], "new/page.html", runs[::2]),
    ]:
        assert main(["report", *flags]) == 0
        assert (tmp_path / page).read_text() == f"{render_comparison(shown)}\n"
    assert main(["report", "--log_dir=c,d", "--out=one.html"]) == 0
    assert (tmp_path / "one.html").read_text() == f"{render_report(runs[2], None)}\n"
    settings = (tmp_path / "a/config.json").read_text()
    assert main(["report", "--log_dir=a,b", "--out=a/config.json"]) == 2
    assert "is not one of Rota's reports" in capsys.readouterr().err
    assert (tmp_path / "a/config.json").read_text() == settings
    os.mkfifo("pipe")
    assert main(["report", "--log_dir=a,b", "--out=pipe"]) == 2
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--log_dir=a,./a", "only once"), ("--log_dir=a,b", "b is not a folder"), ("--log_dir=a --out=a", "is a folder")],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a")
    assert main(["report", *flags.split()]) == 2
    assert message in capsys.readouterr().err
