"""The files that only a reinforcement-learning run has: buffers, held-out answers, the best actor, and the report."""

from typing import Any, Protocol

from rota.algorithms.experience import Experience
from rota.checkpointing.manager import CheckpointManager, RoundResult
from rota.checkpointing.resume import RunPlan
from rota.config.train import TrainConfig
from rota.monitoring import console
from rota.monitoring.metrics import on_same_questions
from rota.monitoring.reporter import Reporter
from rota.monitoring.rollouts import buffer_file
from rota.parallel.mesh import Mesh
from rota.rollout.evaluation import Evaluation
from rota.run_dir.paths import BEST, epoch_dir
from rota.stopping import StopWatcher


class RlRunPlan(RunPlan, Protocol):
    """What the plan of a reinforcement-learning run also tells its checkpoint manager."""

    @property
    def config(self) -> TrainConfig: ...

    @property
    def buffer_length(self) -> int | None: ...


class RlCheckpointManager(CheckpointManager):
    """The checkpoint manager of `rota train` and `rota detached`."""

    def __init__(self, plan: RlRunPlan, mesh: Mesh, watcher: StopWatcher) -> None:
        super().__init__(plan, mesh, watcher)
        self._config = plan.config
        self._buffer_length = plan.buffer_length

    def record_evaluation(self, evaluation: Evaluation) -> None:
        rounds = self.progress.rounds
        summary = evaluation.summary
        after = f"epoch {self.epoch}" if self.ends_epoch else f"round {rounds}"
        accuracy = round(summary["accuracy"], 4) if "accuracy" in summary else "ungraded"
        name = f"results-{after.replace(' ', '-')}-{accuracy}.json"
        questions = self.start.record.contents["label_file"][:16]
        line = {"epoch": self.epoch, "round": rounds, **summary, "results_file": name, "questions": questions}

        def write() -> None:
            self._point_best(line)
            self._folder.write_results(name, evaluation.results)

        self._mesh.on_lead(write)
        when = f"after {after}" if rounds else "before training"
        console.log_evaluation(f"Held out, {when}, with greedy answers", summary)
        self._add_evaluation(line)  # last, since a resumed run takes it to mean that all the rest is done

    def _open(self, budgets: dict[str, Any]) -> list[dict[str, Any]]:
        """Also remove the rollouts of rounds that were not saved, and those that --keep_rollouts no longer allows."""
        evaluations = super()._open(budgets)
        newest = self.progress.rounds
        oldest = newest - (self._config.keep_rollouts or newest) + 1
        found = self._folder.rounds_with_rollouts()
        self._folder.remove_rollouts(number for number in found if number > newest or 1 < number < oldest)
        return evaluations

    def _write_rollouts(self, number: int, lines: list[dict[str, Any]]) -> None:
        self._folder.write_rollouts(number, lines)
        if (kept := self._config.keep_rollouts) and number - kept > 1:  # the report also shows the first round's
            self._folder.remove_rollouts([number - kept])

    def _next_buffer(self, result: RoundResult) -> list[Experience]:
        earlier = [] if self.ends_epoch else self.progress.buffer
        return (earlier + result.experiences)[: self._config.max_buffer_size]

    def _log_round(self, metrics: dict[str, Any]) -> None:
        console.log_round(metrics, self.plan.total_rounds)

    def _make_reporter(self) -> Reporter:
        tokenizer = self.provenance.prompt_format.tokenizer
        return Reporter(self.plan.paths.log_dir, self.start.record.run_id, self.plan.settings(), tokenizer)

    def _save_epoch(self, *, replace: bool) -> None:
        self._folder.write_buffer(self.epoch, buffer_file(self.progress.buffer, self._buffer_length))
        super()._save_epoch(replace=replace)

    def _point_best(self, newest: dict[str, Any]) -> None:
        """Point `best` at the trained actor with the best evaluation. Of two that tie, the earlier has moved less."""
        key = next((key for key in ("accuracy", "teacher_kl", "reward_mean") if key in newest), None)
        if not (newest["round"] and key):
            return
        rivals = [line for line in on_same_questions(self.evaluations, newest) if line["round"] and key in line]
        best = max([*rivals, newest], key=lambda line: -line[key] if key == "teacher_kl" else line[key])
        save_dir = self.plan.paths.actor_save_dir
        round_dir = self.state.round_dir(best["round"])
        saved_epoch = epoch_dir(save_dir, best["epoch"])
        if best is newest:
            self._folder.point_best(round_dir / "actor", round_dir.name)
        elif "questions" not in best and saved_epoch.exists() and not (save_dir / BEST).exists():
            self._folder.point_best(saved_epoch, round_dir.name)  # the release that evaluated it kept no such link
