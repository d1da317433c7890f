"""The page and the warnings during a run, and `rota report`."""

import shutil
from unittest import mock

import pytest

from rota.cli.main import main
from rota.data.tokenizer_loading import load_tokenizer
from rota.monitoring.reporter import Reporter
from rota.run_dir.lock import locked
from tests.monitoring.folders import SETTINGS, line, lines, rollout, text_of, write_run
from tests.support.checkpoints import save_sentencepiece, write_lines


def shown(log_dir):
    return text_of((log_dir / "report.html").read_text(encoding="utf-8"))


def test_each_round_refreshes_the_page_and_a_symptom_is_logged_when_it_begins(tmp_path, capsys):
    metrics = lines(truncated_fraction=[0, 1, 1, 0, 1, 0, 0, 0, 0, 0, 1])
    warned = []
    with Reporter(write_run(tmp_path), "id", SETTINGS, None) as reporter:
        for count in range(len(metrics) + 1):
            write_lines(tmp_path / "metrics.jsonl", metrics[:count])
            reporter.update(metrics[:count], [])
            assert (f"round {count}, epoch" if count else "no round") in shown(tmp_path)
            if message := capsys.readouterr().err:
                assert message.startswith(f"rota: warning: Most answers are cut off, since round {count}. 100%")
                assert "--max_new_tokens" in message
                warned.append(count)
    assert warned == [2, 11]


def test_a_resumed_run_repeats_only_what_still_holds(tmp_path, capsys):
    with Reporter(write_run(tmp_path), "id", SETTINGS, None) as reporter:
        reporter.update(lines(first_ratio_gap=[0.5, 0], truncated_fraction=[1, 1]), [])
    (message,) = capsys.readouterr().err.splitlines()
    assert "cut off, since round 1" in message


def test_a_page_that_cannot_be_written_only_warns(tmp_path, capsys):
    (log_dir := tmp_path / "file").touch()
    with Reporter(log_dir, "id", SETTINGS, None) as reporter:
        reporter.update([], [])
        reporter.update([line(1)], [])
    assert capsys.readouterr().err.count("report.html was not refreshed") == 1


@pytest.mark.parametrize("place", ["state/round-00001/actor", "actor/epoch-1"])
def test_the_command_finds_the_tokenizer_of_a_moved_run(tmp_path, place):
    (folder := tmp_path / "old" / place).mkdir(parents=True)
    ids = load_tokenizer(save_sentencepiece(folder / "tokenizer.model")).encode_bare("The answer")
    write_run(tmp_path / "old", [line(1)], rollouts={1: [rollout(ids)]}, tokenizer_path=str(folder))
    log_dir = shutil.move(tmp_path / "old", tmp_path / "new")
    assert main(["report", "--log_dir", str(log_dir)]) == 0
    assert "Theanswer" in shown(log_dir).replace(" ", "")


def test_the_command_works_beside_a_live_run_and_without_a_tokenizer(tmp_path, capsys):
    write_run(tmp_path, [line(1)], rollouts={1: [rollout([41, 42])]})
    (draft := tmp_path / ".report.html.rota-draft").write_text("half a page")
    with locked([tmp_path]):
        before = set(tmp_path.iterdir())
        assert main(["report", "--log_dir", str(tmp_path)]) == 0
        assert set(tmp_path.iterdir()) - before == {tmp_path / "report.html"}
    assert draft.read_text() == "half a page"
    assert "So. 41 42" in shown(tmp_path)
    assert "No tokenizer was found" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [(".", "holds no run"), ("absent", "is not a folder")])
def test_the_command_refuses_what_is_no_run(tmp_path, capsys, name, message):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert main(["report", "--log_dir", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_long_runs_page_is_rewritten_seldom_and_at_the_end_and_its_symptom_is_logged_once(tmp_path, capsys):
    metrics = lines(truncated_fraction=[0] * 140 + [1] * 100)
    with Reporter(write_run(tmp_path), "id", SETTINGS, None) as reporter:
        write_lines(tmp_path / "metrics.jsonl", metrics[:130])
        reporter.update(metrics[:130], [])
        write_lines(tmp_path / "metrics.jsonl", metrics)
        with mock.patch("time.monotonic", return_value=0):
            for count in range(131, 241):
                reporter.update(metrics[:count], [])
        assert "round 130, epoch" in shown(tmp_path)
    assert "round 240, epoch" in shown(tmp_path)
    (message,) = capsys.readouterr().err.splitlines()
    assert "cut off, since round 141" in message
