"""`rota train`: epochs of rounds, and the files that they leave."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rota.config.train import TrainConfig
from rota.drivers.opening import describe_run
from rota.drivers.plan import Plan, make_plan
from rota.drivers.rounds import Trainer
from rota.errors import RotaError
from rota.parallel.mesh import Mesh, open_mesh
from rota.ppo.records import Experience
from rota.report import console
from rota.report.rollouts import rollout_records, write_buffer
from rota.runtime.run_folder import EVALUATIONS_FILE, METRICS_FILE, SETTINGS_FILE, RunFolder, epoch_dir
from rota.runtime.snapshot import Snapshot


@dataclass(frozen=True)
class TrainResult:
    log_dir: Path
    actor_dir: Path  # the last epoch's adapter
    critic_dir: Path
    metrics: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # the lines of evaluations.jsonl


def run(config: TrainConfig) -> TrainResult:
    plan = make_plan(config)
    with open_mesh(plan.device, plan.tensor_size) as mesh:
        console.say(describe_run(plan, mesh))
        return _Run(plan, mesh).complete()


class _Run:
    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        paths, epochs = plan.paths, plan.config.epochs
        self._plan, self._trainer, self._folder = plan, Trainer(plan, mesh), RunFolder(paths.log_dir, mesh)
        self._result = TrainResult(
            paths.log_dir, epoch_dir(paths.actor_save_dir, epochs), epoch_dir(paths.critic_save_dir, epochs)
        )

    def complete(self) -> TrainResult:
        self._folder.start(self._settings())
        try:
            self._evaluate(0)
            for epoch in range(1, self._plan.config.epochs + 1):
                self._train(epoch)
                self._save(epoch)
                self._evaluate(epoch)
        except torch.OutOfMemoryError as error:  # outside a phase's own work, so no budget is the cause
            raise RotaError(
                "The device has no room for a model and its optimizer. Free it of other programs, or split the "
                f"model with --tensor_parallel_size. PyTorch says: {str(error).partition('. ')[2]:.200}"
            ) from error
        finally:
            self._trainer.stage.clear()
        return self._result

    def _settings(self) -> dict[str, Any]:
        return self._plan.settings() | self._trainer.context.budgets.settings()

    def _train(self, epoch: int) -> None:
        plan, first_rows = self._plan, list[Experience]()
        for prompts in plan.rounds(epoch):
            number = len(self._result.metrics) + 1
            played = self._trainer.play_round(number, prompts)
            first_rows += played.experiences[: plan.config.max_buffer_size - len(first_rows)]
            records = rollout_records(played.responses, played.experiences, played.rewards)
            self._folder.write_json_lines(f"rollouts/round-{number:05}.jsonl", records)
            metrics = {"epoch": epoch, "round": number, **played.metrics}
            self._folder.append(METRICS_FILE, metrics)
            self._folder.write_json(SETTINGS_FILE, self._settings())  # the budgets may have shrunk
            self._result.metrics.append(metrics)
            console.say_round(metrics, plan.total_rounds)
        # Numbered as in llama-rlhf, from 0.
        self._folder.write(
            plan.paths.log_dir / f"buffer_{epoch - 1}.bin", partial(write_buffer, first_rows, plan.buffer_length)
        )

    def _save(self, epoch: int) -> None:
        troupe, paths = self._trainer.troupe, self._plan.paths
        for learner, save_dir in (troupe.actor, paths.actor_save_dir), (troupe.critic, paths.critic_save_dir):
            snapshot = Snapshot.take(learner, self._plan.prompt_format, self._trainer.reward_scale)
            folder = self._folder.write(epoch_dir(save_dir, epoch), snapshot.write)
            console.say(f"Saved the {learner.name} in {folder}")

    def _evaluate(self, epoch: int) -> None:
        if not self._plan.held_out:
            return
        evaluation = self._trainer.evaluate()
        accuracy = round(evaluation.summary["accuracy"], 4) if self._plan.grades_held_out else "ungraded"
        file = self._folder.write_json(f"results-epoch-{epoch}-{accuracy}.json", evaluation.results)
        summary = {"epoch": epoch, **evaluation.summary, "results_file": file.name}
        self._folder.append(EVALUATIONS_FILE, summary)
        self._result.evaluations.append(summary)
        console.say_evaluation(epoch, evaluation.summary)
