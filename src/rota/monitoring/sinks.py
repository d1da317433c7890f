"""Logs a run's metrics to TensorBoard and Weights & Biases.

Both only hold copies of the run's own log lines, so a new process can rebuild them.
"""

import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rota.errors import RotaError
from rota.extras import missing_extra
from rota.log import logger

Line = Mapping[str, Any]

_SECONDS_TO_LOG_IN = 30
_SECONDS_TO_UPLOAD = 60


@dataclass(frozen=True)
class Point:
    """The metrics of one training round or one evaluation, by tag, such as "train/kl"."""

    round: int
    is_evaluation: bool
    metrics: dict[str, float]

    @property
    def position(self) -> int:
        """The point's position in the run, in which an evaluation follows its round."""
        return 2 * self.round + int(self.is_evaluation)


class Sink(Protocol):
    """A destination for metrics, chosen with `--report_to`."""

    def write(self, points: Sequence[Point]) -> None:
        """Log the points. The first call gets the whole run so far, and each later call only the new points."""

    def close(self, *, failed: bool) -> None: ...


class TensorBoardSink:
    """Logs to TensorBoard. Each process writes the whole run to one event file, replacing earlier processes' files."""

    def __init__(self, log_dir: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        folder = log_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._superseded = list(folder.glob("events.out.tfevents.*.rota"))
        # TensorBoard's usual writer has a background thread, where we could not catch the error of a full disk.
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():017.6f}.rota").open("wb"))
        self._event = event_pb2.Event
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=0, session_log={"status": "START"})  # makes a running TensorBoard drop what it has read

    def write(self, points: Sequence[Point]) -> None:
        for point in points:
            values = [{"tag": tag, "simple_value": value} for tag, value in point.metrics.items()]
            self._write_event(step=point.round, summary={"value": values})
        self._writer.flush()
        while self._superseded:
            self._superseded.pop().unlink(missing_ok=True)

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())


class WandbSink:
    """Logs to Weights & Biases.

    Online, a resumed run continues from the last step that the server has. Offline, a kill loses what W&B has
    buffered, so each process writes the whole run again and then deletes the earlier folders.
    """

    def __init__(self, log_dir: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        import wandb

        self._superseded = list((log_dir / "wandb").glob(f"offline-run-*-{run_id}*"))
        if not importlib.util.find_spec("weave"):  # W&B would advertise it once a judge has imported openai
            os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")
        hooks = sys.exit, sys.excepthook  # wandb.init replaces these
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                reinit="create_new",  # a caller of rota.train may have a run of its own
                dir=log_dir,
                project=os.environ.get("WANDB_PROJECT", "rota"),
                name=os.environ.get("WANDB_NAME", log_dir.resolve().name),
                config=dict(settings),
                allow_val_change=True,
                settings=wandb.Settings(
                    console="off",
                    silent=True,
                    use_dot_wandb=False,
                    login_timeout=_SECONDS_TO_LOG_IN,
                    finish_timeout=_SECONDS_TO_UPLOAD,
                ),
            )
        finally:
            sys.exit, sys.excepthook = hooks
        self._run.define_metric("*", step_metric="round")
        self._steps_on_server = self._run.step
        self._next_step = self._steps_on_server
        self._is_complete = False  # whether this process has logged the whole run so far
        if not self._run.offline and not self._run.disabled:
            logger.info(f"Weights & Biases: {self._run.url}")

    def write(self, points: Sequence[Point]) -> None:
        self._is_complete = False
        for point in points:
            if point.position >= self._steps_on_server:
                step = max(point.position, self._next_step)  # W&B would drop an evaluation that comes late
                self._run.log({"round": point.round, **point.metrics}, step=step, commit=True)
                self._next_step = step + 1
        self._is_complete = not self._run.disabled

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        if self._is_complete:  # only after `finish` is the new folder sure to be on disk
            for folder in self._superseded:
                shutil.rmtree(folder)


_SINKS: dict[str, Callable[[Path, str, Mapping[str, Any]], Sink]] = {"tensorboard": TensorBoardSink, "wandb": WandbSink}


class Feed:
    """Sends one sink the lines that it has not had yet. A sink that fails is dropped with one warning."""

    def __init__(self, name: str, log_dir: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        self._name = name
        self._has_failed = False
        self._sink: Sink | None = None
        self._lines_sent = 0
        self._evaluations_sent = 0
        try:
            self._sink = _SINKS[name](log_dir, run_id, settings)
        except Exception as error:
            self._give_up(error)

    def update(self, metrics: Sequence[Line], evaluations: Sequence[Line]) -> None:
        """Send the new lines. Both arguments hold all lines so far, and each line must have a `round`."""
        if self._sink is None or self._has_failed:
            return
        try:
            points = [_point(line, is_evaluation=False) for line in metrics[self._lines_sent :]]
            points += [_point(line, is_evaluation=True) for line in evaluations[self._evaluations_sent :]]
            self._sink.write(sorted(points, key=lambda point: point.position))
        except Exception as error:
            self._give_up(error)
        self._lines_sent = len(metrics)
        self._evaluations_sent = len(evaluations)

    def close(self, *, failed: bool) -> None:
        sink = self._sink
        self._sink = None
        try:
            if sink:
                sink.close(failed=failed)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if not self._has_failed:
            logger.warning(
                f"Logging to {self._name} has stopped: {str(error).rstrip('.') or type(error).__name__}. The run goes "
                "on, and the same command fills in what is missing when it is next run."
            )
        self._has_failed = True


def require_sinks(names: Iterable[str] | None) -> None:
    """Raise `RotaError` unless every name in `--report_to` is a known sink whose package is installed."""
    for name in names or ():
        if name not in _SINKS:
            raise RotaError(f"--report_to takes {' and '.join(_SINKS)}, not '{name}'.")
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a folder of logs with the package's name has no origin
            raise missing_extra(f"--report_to {name}", name)


def _point(line: Line, *, is_evaluation: bool) -> Point:
    """Convert a log line to a point. An evaluation's tags go under "eval/", and a round's top-level ones "train/"."""
    values = dict(_flatten({key: value for key, value in line.items() if key != "round"}))
    if is_evaluation:
        metrics = {f"eval/{tag}": value for tag, value in values.items()}
    else:
        metrics = {(tag if "/" in tag else f"train/{tag}"): value for tag, value in values.items()}
    return Point(line["round"], is_evaluation, metrics)


def _flatten(line: Line, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield (tag, value) for every number in `line`, joining nested keys with "/"."""
    for key, value in line.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield f"{prefix}{key}", value
