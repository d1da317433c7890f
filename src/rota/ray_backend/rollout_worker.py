"""The worker that samples and scores, which flags and messages call a maker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from rota.config.groups.episodes import EPISODE_FLAGS
from rota.engine.session import Session
from rota.model.flops import forward_flops
from rota.parallel.mesh import Mesh
from rota.ray_backend.buffer import RolloutRequest
from rota.ray_backend.memory import rollout_workload
from rota.ray_backend.worker import Usage, WeightUpdate, Worker, WorkerInit
from rota.rollout.evaluation import Evaluation, evaluate_policy
from rota.rollout.rollout import Rollout
from rota.trainer.models import build_collector, build_models
from rota.trainer.phases import Phases


@dataclass(frozen=True)
class RolloutBatch:
    """The answer to one `RolloutRequest`."""

    rollouts: bytes  # pickled once, so that only the training workers spend time on unpickling them
    costs: dict[str, Any]
    usage: Usage


def unpack(batches: Sequence[RolloutBatch]) -> list[Rollout]:
    """Return the rollouts of a round. Each batch has numbered its groups from 0, so they are numbered anew."""
    rollouts: list[Rollout] = []
    for batch in batches:
        offset = rollouts[-1].trajectory.group + 1 if rollouts else 0
        rollouts += [
            rollout.in_group(offset + rollout.trajectory.group) for rollout in cloudpickle.loads(batch.rollouts)
        ]
    return rollouts


class RolloutWorker(Worker):
    """Runs the collector. It keeps only a copy of the weights between calls, so another can replace it at any time."""

    def prepare(self, init: WorkerInit) -> None:
        self._plan = self._start(init, ["reward_fn", *EPISODE_FLAGS])
        self._session = Session.for_workload(rollout_workload(self._plan), Mesh(self.device), offload=False)
        self._models = build_models(self._plan, self._session)
        self._collector = build_collector(self._plan, self._models, lambda: self._version > 0)
        self._version = -1
        self._hooks.call("loop_start")

    def collect(self, request: RolloutRequest, version: int, fetch: Callable[[], WeightUpdate]) -> RolloutBatch:
        """Sample and score a batch with the weights of `version`, which `fetch` returns if they are new."""
        usage = Usage()
        phases = Phases(self._session)
        with self._hooks.around("batch"):
            with usage.on("updating"):
                self._catch_up(version, fetch)
            self._hooks.call("make_experience_start")
            with usage.on("making"):
                rollouts = self._collector.collect(request.round, request.prompts, self._version, phases.run)
                rollouts = self._collector.add_values(rollouts, phases.run)
            self._hooks.call("make_experience_end", rollouts)
            with self._hooks.around("send"), usage.on("sending"):
                packed = cloudpickle.dumps(rollouts)  # a record that came from Python may hold anything
        usage.flops = self._flops(rollouts)
        return RolloutBatch(packed, phases.costs(), usage)

    def evaluate(self, version: int, fetch: Callable[[], WeightUpdate]) -> tuple[Evaluation, Usage]:
        usage = Usage()
        with usage.on("evaluating"):
            self._catch_up(version, fetch)
            return evaluate_policy(self._collector, self._plan.held_out, self._plan.held_out_task, version), usage

    def finish(self) -> None:
        self._hooks.call("loop_end")

    def _catch_up(self, version: int, fetch: Callable[[], WeightUpdate]) -> None:
        if version != self._version:
            update = fetch()
            for model in self._models.trainable:
                model.adapter.restore(update.models[model.name])
            self._version = update.version

    def _flops(self, rollouts: Sequence[Rollout]) -> float:
        """Return the FLOPs of a batch. A classifier that transformers runs is not counted."""
        sources = self._plan.sources
        inputs = [rollout.trajectory.inputs for rollout in rollouts]
        actions = sum(rollout.trajectory.num_actions for rollout in rollouts)
        runs_reference = self._models.reference and self._collector.differs_from_reference()
        reference = (sources.reference or sources.actor) if runs_reference else None
        policies = filter(None, [sources.actor, reference, sources.teacher])
        total = sum(forward_flops(policy.base.spec, inputs, actions) for policy in policies)
        if sources.critic:
            total += forward_flops(sources.critic.base.spec, inputs)
        if scorer := sources.reward_model:
            transcripts = [scorer.reading.transcribe(rollout.response).inputs for rollout in rollouts]
            total += forward_flops(scorer.checkpoint.base.spec, transcripts)
        return total
