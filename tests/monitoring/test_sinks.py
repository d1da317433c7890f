import json
import signal
import sys

import pytest

from rota.errors import RotaError
from rota.monitoring import sinks
from rota.monitoring.reporter import Reporter


def reporter(log_dir, *names):
    return Reporter(log_dir, "0123abcd", {"report_to": names, "lr": 0.5}, None, with_page=False)


def rounds(*losses):
    return [{"epoch": 1, "round": number, "loss": loss} for number, loss in enumerate(losses, 1)]


def tensorboard_points(log_dir):
    """Return every point in every event file, so that no duplicate is hidden."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    points = {}
    for file in sorted((log_dir / "tensorboard").iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points


def wandb_records(log_dir):
    """Yield the records of W&B's offline runs. Their files are LevelDB logs, here shorter than one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted((log_dir / "wandb").glob("offline-run-*/*.wandb")):
        rest = file.read_bytes()[7:]
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            yield Record.FromString(rest[7:end])
            rest = rest[end:]


def wandb_points(log_dir):
    points = {}
    for record in wandb_records(log_dir):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for tag in filter(lambda tag: "/" in tag, row):
            points.setdefault(tag, []).append((row["round"], row[tag]))
    return points


READERS = {"tensorboard": tensorboard_points, "wandb": wandb_points}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
            patch.setenv(name, str(home))
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.mark.parametrize("name", READERS)
def test_every_number_is_logged_once(tmp_path, name, capsys):
    import openai  # noqa: F401 - as in a run with a judge, which must print nothing either

    metrics = [{"epoch": 1, "round": 1, "kl": 0.5, "value_loss": None, "seconds": {"sample": 2.0}, "ok": True}]
    evaluations = [
        {"epoch": 0, "round": 0, "accuracy": 0.25, "results_file": "a.json"},
        {"epoch": 1, "round": 1, "accuracy": 0.75},
    ]
    with reporter(tmp_path, name) as run:
        for lines, evaluated in (0, 0), (0, 1), (1, 1), (1, 2), (1, 2):
            run.update(metrics[:lines], evaluations[:evaluated])
    assert READERS[name](tmp_path) == {
        "train/epoch": [(1, 1)],
        "train/kl": [(1, 0.5)],
        "seconds/sample": [(1, 2)],
        "eval/epoch": [(0, 0), (1, 1)],
        "eval/accuracy": [(0, 0.25), (1, 0.75)],
    }
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", READERS)
def test_resumed_runs_make_one_curve(tmp_path, name):
    with reporter(tmp_path, name) as run:
        run.update(rounds(9), [])
    with reporter(tmp_path, name) as run:  # round 2 was committed, and never logged
        run.update(rounds(9, 8), [])
        run.update(rounds(9, 8, 7), [])
    assert READERS[name](tmp_path)["train/loss"] == [(1, 9), (2, 8), (3, 7)]
    with reporter(tmp_path, name) as run:  # wound back by a round
        run.update(rounds(9, 8), [])
        run.update(rounds(9, 8, 5), [])
    assert READERS[name](tmp_path)["train/loss"] == [(1, 9), (2, 8), (3, 5)]


def test_tensorboard_needs_no_closing(tmp_path):
    with reporter(tmp_path, "tensorboard") as run:
        run.update(rounds(9, 8), [])
        assert tensorboard_points(tmp_path)["train/loss"] == [(1, 9), (2, 8)]


def test_wandb_has_the_runs_id_and_leaves_the_process_alone(tmp_path):
    def hooks():
        return sys.stdout, sys.stderr, sys.exit, sys.excepthook, *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))

    before = hooks()
    with reporter(tmp_path, "wandb") as run:
        run.update(rounds(9), [])
        print("not for W&B")
        assert hooks() == before
    records = list(wandb_records(tmp_path))
    assert {record.run.run_id for record in records if record.HasField("run")} == {"0123abcd"}
    assert not any("not for W&B" in str(record) for record in records)


def test_wandb_skips_what_the_server_has_and_takes_a_late_evaluation(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(wandb.Run, "step", 5)  # as a server answers that has all up to round 2, but no evaluation of it
    evaluations = [{"round": number, "accuracy": 0.5} for number in (0, 2, 3)]
    with reporter(tmp_path, "wandb") as run:
        run.update(rounds(9, 8, 7, 6), evaluations[:2])
        run.update(rounds(9, 8, 7, 6), evaluations)
    points = wandb_points(tmp_path)
    assert (points["train/loss"], points["eval/accuracy"]) == ([(3, 7), (4, 6)], [(2, 0.5), (3, 0.5)])


def test_a_sink_that_cannot_open_warns_once(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("in the way")
    with reporter(tmp_path, "tensorboard") as run:
        run.update(rounds(9), [])
    assert capsys.readouterr().err.count("Logging to tensorboard has stopped") == 1


def test_a_sink_that_breaks_warns_once_and_spares_the_other(tmp_path, capsys, monkeypatch):
    class Broken:
        def __init__(self, *arguments):
            pass

        def write(self, *arguments, **options):
            raise ConnectionError("no answer")

        close = write

    monkeypatch.setitem(sinks._SINKS, "wandb", Broken)
    with reporter(tmp_path, "wandb", "tensorboard") as run:
        run.update(rounds(9), [])
        run.update(rounds(9, 8), [])
    assert capsys.readouterr().err.count("Logging to wandb has stopped: no answer") == 1
    assert tensorboard_points(tmp_path)["train/loss"] == [(1, 9), (2, 8)]


@pytest.mark.parametrize("name", READERS)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, name):
    monkeypatch.delitem(sys.modules, name, raising=False)
    sinks.require_sinks([name])
    assert name not in sys.modules
    (tmp_path / name).mkdir()  # as when the command is run in a log_dir
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(RotaError, match=rf"pip install '{name}>="):
            sinks.require_sinks([name])
