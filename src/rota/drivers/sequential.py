"""`rota train`: epochs of rounds, each committed before the next."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rota.config.train import TrainConfig
from rota.data.prompts import Prompt
from rota.drivers import resuming
from rota.drivers.budgets import keep_budgets
from rota.drivers.estimate import describe_memory
from rota.drivers.opening import describe_run
from rota.drivers.plan import Plan, explaining_paths, make_plan
from rota.drivers.rounds import Trainer
from rota.errors import RotaError
from rota.parallel.mesh import Mesh, open_mesh, world_size
from rota.report import console
from rota.report.rollouts import buffer_file, rollout_records
from rota.runtime.journal import FolderJournal
from rota.runtime.locks import locked
from rota.runtime.run_folder import RunFolder
from rota.runtime.run_paths import LATEST, RunPaths, epoch_dir
from rota.runtime.snapshot import Provenance, Snapshot
from rota.runtime.state import Progress, SavedState
from rota.stopping import Cause, Stopped, StopWatcher
from rota.tasks.custom import RewardFailure

_PROMPTING_FLAGS = (
    "system_prompt",
    "prompt_template",
    "max_seq_len",
    "max_new_tokens",
    "quant_bits",
    "quant_group_size",
)


@dataclass(frozen=True)
class TrainResult:
    log_dir: Path
    actor_dir: Path  # the last epoch's adapter, or the newest if the run is not finished
    critic_dir: Path
    metrics: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # the lines of evaluations.jsonl
    finished: bool = True  # False if max_time stopped it


def run(config: TrainConfig, watcher: StopWatcher) -> TrainResult:
    watcher.advice = "Run the same command again to go on."
    training = None
    try:
        plan = make_plan(config)
        with open_mesh(plan.device, plan.tensor_size) as mesh, contextlib.ExitStack() as locks:
            mesh.on_lead(lambda: locks.enter_context(locked(vars(plan.paths).values(), console.warn)))
            training = _Run(plan, mesh, watcher)
            training.complete()
            if watcher.cause and watcher.cause is not Cause.MAX_TIME:  # or a caller's loop of runs would go on
                watcher.advice = "The run has finished."
                raise watcher.stop(watcher.cause)
            return training.result(finished=True)
    except (Stopped, RuntimeError) as error:
        # To the other ranks, one that has stopped in the middle of a phase is a broken connection.
        cause = error.cause if isinstance(error, Stopped) else watcher.cause if world_size() > 1 else None
        if cause is None:
            raise
        if cause is not Cause.MAX_TIME:
            raise watcher.stop(cause) from None
        console.say(str(watcher.stop(cause)))
        if training:
            return training.result(finished=False)
        paths = RunPaths.of(config)
        return TrainResult(paths.log_dir, paths.actor_save_dir / LATEST, paths.critic_save_dir / LATEST, finished=False)


class _Run:
    def __init__(self, plan: Plan, mesh: Mesh, watcher: StopWatcher) -> None:
        with explaining_paths():
            own = resuming.describe(plan)
            start = mesh.on_lead(lambda: resuming.find_start(plan, own))
        if (own.today, own.revisions) != (start.record.today, start.record.revisions):
            raise RotaError(
                "The ranks see different dates or hub revisions. Put --log_dir where all machines can read it."
            )
        self._plan, self._mesh, self._watcher = plan, mesh, watcher
        self._record, self._progress = start.record, start.progress
        self._state, self._folder = SavedState(plan.paths.state_dir), RunFolder(plan.paths, start.record.run_id)
        prompting = {flag: plan.settings()[flag] for flag in _PROMPTING_FLAGS}
        self._provenance = Provenance(start.record.run_id, plan.prompt_format, prompting, sorted(plan.stop_ids))
        self._hardware = f"{mesh.tensor.size} x {mesh.data.size} on {mesh.device.type} in {plan.dtype}"

        console.say(describe_run(plan, mesh.hosts.size))
        self._trainer = Trainer(plan, mesh)
        if self._progress.rounds:
            self._restore()
        console.say(describe_memory(plan, self._trainer.context.budgets, mesh.hosts.size))
        console.say(resuming.describe_start(start, plan))
        self._evaluations = mesh.on_lead(lambda: self._open(start))

    def complete(self) -> None:
        plan, watcher = self._plan, self._watcher
        try:
            watcher.is_patient = True
            self._close_round(is_fresh=False)
            for epoch in range(self._epochs_done + 1, plan.config.epochs + 1):
                for number, prompts in enumerate(plan.rounds(epoch), (epoch - 1) * plan.rounds_per_epoch + 1):
                    if number > self._progress.rounds:
                        self._play(epoch, number, prompts)
                        self._close_round(is_fresh=True)
        except RewardFailure:
            excused = self._record.model_copy(update={"reward_fn_failed": True})
            if self._mesh.is_lead:
                excused.write(self._state.folder)
            raise
        except torch.OutOfMemoryError as error:  # outside a phase's own work, so no budget is the cause
            raise RotaError(
                "The device has no room for a model and its optimizer. Free it of other programs, or split the "
                f"model with --tensor_parallel_size. PyTorch says: {str(error).partition('. ')[2]:.200}"
            ) from error
        finally:
            self._trainer.stage.clear()

    @property
    def _epochs_done(self) -> int:
        return self._progress.rounds // self._plan.rounds_per_epoch

    def _restore(self) -> None:
        trainer, progress = self._trainer, self._progress
        for learner in trainer.troupe.actor, trainer.troupe.critic:
            Snapshot.read(self._state.round_dir(progress.rounds) / learner.name, learner.base.weights).restore(learner)
        trainer.reward_scale = progress.reward_scale
        if progress.hardware == self._hardware:
            keep_budgets(trainer.context.budgets, progress.budgets, self._plan.config)

    def _open(self, start: resuming.Start) -> list[dict[str, Any]]:
        """What no longer fits the record goes before the record changes."""
        if self._plan.config.keep_last:  # first, since it may be what makes room
            self._folder.keep_last_epochs(self._plan.config.keep_last)
        if start.is_new:
            self._folder.forget_false_start()
        self._state.forget_phases(self._progress.rounds + 1, start.keeps)
        start.record.write(self._state.folder)
        self._folder.write_settings(self._settings())
        return self._folder.mend(self._progress.metrics, self._epochs_done)

    def _settings(self) -> dict[str, Any]:
        return self._plan.settings() | self._trainer.context.budgets.settings()

    def _play(self, epoch: int, number: int, prompts: Sequence[Prompt]) -> None:
        plan, trainer, before = self._plan, self._trainer, self._progress
        journal = FolderJournal(self._state.unfinished_dir(number), self._mesh, self._provenance, self._stop_if_asked)
        played = trainer.play_round(number, prompts, journal)
        metrics = {"epoch": epoch, "round": number, **played.metrics}
        earlier_rows = before.buffer if before.rounds % plan.rounds_per_epoch else []
        progress = Progress(
            metrics=[*before.metrics, metrics],
            buffer=(earlier_rows + played.experiences)[: plan.config.max_buffer_size],
            reward_scale=trainer.reward_scale,
            budgets=trainer.context.budgets.settings(),
            hardware=self._hardware,
        )

        def commit() -> None:
            self._folder.write_rollouts(number, rollout_records(played.responses, played.experiences, played.rewards))
            self._state.commit(progress)
            self._folder.point_latest(self._state.round_dir(number))
            self._folder.append_metrics(metrics)
            if progress.budgets != before.budgets:
                self._folder.write_settings(self._settings())

        self._mesh.on_lead(commit)
        self._progress = progress
        console.say_round(metrics, plan.total_rounds)

    def _close_round(self, *, is_fresh: bool) -> None:
        """All that follows a commit. A resumed run starts here, and does what is missing."""
        plan, rounds, epoch = self._plan, self._progress.rounds, self._epochs_done
        ends_epoch = rounds % plan.rounds_per_epoch == 0
        if rounds:
            self._watcher.advice = (
                f"{rounds} of {plan.total_rounds} rounds are saved, and the newest adapter is "
                f"{plan.paths.actor_save_dir / LATEST}. Run the same command again to resume."
            )

        def publish() -> None:
            if rounds and not is_fresh:
                self._folder.point_latest(self._state.round_dir(rounds))
            self._state.prune()
            if rounds and ends_epoch:
                self._folder.write_buffer(epoch, buffer_file(self._progress.buffer, plan.buffer_length))
                self._folder.save_epoch(epoch, self._state.round_dir(rounds), replace=is_fresh)
                for role, save_dir in plan.paths.save_dirs.items():
                    console.say(f"The {role} is saved in {epoch_dir(save_dir, epoch)}")
            if plan.config.keep_last:
                self._folder.keep_last_epochs(plan.config.keep_last)

        self._mesh.on_lead(publish)
        if ends_epoch and plan.held_out and all(line["epoch"] != epoch for line in self._evaluations):
            self._evaluate(epoch)

    def _evaluate(self, epoch: int) -> None:
        self._stop_if_asked()
        evaluation = self._trainer.evaluate()
        accuracy = round(evaluation.summary["accuracy"], 4) if self._plan.grades_held_out else "ungraded"
        line = {"epoch": epoch, **evaluation.summary, "results_file": f"results-epoch-{epoch}-{accuracy}.json"}
        self._mesh.on_lead(lambda: self._folder.write_evaluation(evaluation.results, [*self._evaluations, line]))
        self._evaluations.append(line)
        console.say_evaluation(
            f"Held out, {f'after epoch {epoch}' if epoch else 'before training'}", evaluation.summary
        )

    def _stop_if_asked(self) -> None:
        if cause := next(filter(None, self._mesh.gather(self._watcher.cause)), None):
            raise self._watcher.stop(cause)

    def result(self, *, finished: bool) -> TrainResult:
        paths, epochs = self._plan.paths, self._plan.config.epochs
        actor, critic = (epoch_dir(d, epochs) if finished else d / LATEST for d in paths.save_dirs.values())
        return TrainResult(paths.log_dir, actor, critic, self._progress.metrics, self._evaluations, finished)
