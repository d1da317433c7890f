"""The half of a round that trains: computing advantages, and updating the critic and the actor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rota.algorithms.losses import clipped_value
from rota.checkpointing.manager import RoundResult
from rota.config.train import TrainConfig
from rota.engine.model import TrainableModel
from rota.functions import Function
from rota.log import logger
from rota.monitoring.metrics import (
    RESERVED_NAMES,
    UNTRAINED,
    Step,
    rollout_metrics,
    shared_update_metrics,
    update_metrics,
)
from rota.monitoring.rollouts import rollout_line
from rota.rewards.scaling import RewardScale
from rota.rollout.critic_inputs import critic_trajectories
from rota.rollout.rollout import Rollout
from rota.rollout.statistics import logged_metrics
from rota.trainer.algorithm import ActorCriticLoss, ActorLoss, choose_advantage_fn, choose_loss_fn, with_flags
from rota.trainer.hooks import Hooks
from rota.trainer.models import Models
from rota.trainer.phases import Phases
from rota.trainer.plan import Plan
from rota.trainer.train_batch import TrainBatch, make_train_batch

InnerEpochs = Sequence[Sequence[TrainBatch]]  # the minibatches of each pass over a round
Update = tuple[TrainableModel, Callable[[], dict[str, Any]]]  # a model, and what trains it and returns its metrics


class Updater:
    """Trains a run's models on one round of rollouts. `rota train` and Ray's training workers both use it."""

    def __init__(self, plan: Plan, models: Models, hooks: Hooks) -> None:
        self._plan = plan
        self._config = plan.config
        self._models = models
        self._hooks = hooks
        self._advantage_fn = choose_advantage_fn(plan.config, plan.functions)
        self._loss_fn = choose_loss_fn(plan.config, plan.functions)

    def fit_reward_scale(self, rollouts: Sequence[Rollout]) -> RewardScale:
        """Return the scale that the first round's scores set for the run, and move the critic's head onto it."""
        scores = [rollout.score for rollout in rollouts if rollout.total_reward is not None]
        if not (
            scores and dict(self._config.reward_weights).get("model") and self._config.reward_scaling == "standard"
        ):
            return RewardScale()
        scale = RewardScale.fit(scores)
        critic = self._models.critic
        if critic and critic.adapter.head and self._plan.sources.critic_has_head:
            critic.adapter.head.rescale(scale.mean, scale.deviation)
        return scale

    def train_on(
        self, number: int, rollouts: Sequence[Rollout], reward_scale: RewardScale, kl_coef: float, phases: Phases
    ) -> RoundResult:
        """Compute the advantages of round `number`, and then train the critic and the actor on the same minibatches."""
        config = self._config
        actor = self._models.actor
        sampler_may_differ = self._plan.sources.reference or any(rollout.version for rollout in rollouts)
        has_kl_in_reward = not config.kl_in_loss and sampler_may_differ and self._differs_from_reference()
        with phases.stopwatch.phase("advantages"):
            in_reward = kl_coef if has_kl_in_reward else 0.0
            batch = make_train_batch(rollouts, reward_scale, in_reward, self._advantage_fn, config, actor.session.mesh)
        passes = max(config.inner_epochs, config.critic_passes)
        inner_epochs = [batch.minibatches(config, number, index) for index in range(passes)]
        metrics = {
            "epoch": self._plan.epoch_of(number),
            "round": number,
            **rollout_metrics(rollouts, batch.experiences),
            "lr": self._plan.actor_lr(number),
            "kl_coef": kl_coef,
            "updates": sum(map(len, inner_epochs[: config.inner_epochs])),
            "trained_samples": len(batch.trained_indices(config)),
            **({"critic_fallback": int(batch.falls_back)} if config.critic_fallback else {}),
        }
        metrics |= logged_metrics(rollouts, {*RESERVED_NAMES, *UNTRAINED, *metrics})
        if not metrics["updates"]:
            logger.warning(f"Round {number} trains nothing, because {_why_none_is_trained(rollouts)}.")
        actor_loss = ActorLoss(
            self._loss_fn,
            kl_coef=kl_coef if config.kl_in_loss else 0.0,
            differs_from_reference=self._differs_from_reference,
            kl_estimator=config.chosen_kl_estimator,
            entropy_coef=config.entropy_coef,
            clip_bounds=(1 - config.clip_range, 1 + (config.clip_range_high or config.clip_range)),
            taken_names=RESERVED_NAMES.union(metrics),
        )
        metrics |= UNTRAINED
        updates = self._shared_update if config.has_shared_critic else self._separate_updates
        for model, train in updates(number, inner_epochs, actor_loss):
            metrics |= phases.update(model, reward_scale, train)
        lines = [rollout_line(*pair) for pair in zip(rollouts, batch.experiences, strict=True)]
        return RoundResult(metrics, reward_scale, batch.experiences, lines, config.kl_coef)

    def _separate_updates(self, number: int, inner_epochs: InnerEpochs, actor_loss: ActorLoss) -> list[Update]:
        """Return the update of the critic, if there is one, and then that of the actor."""
        config = self._config
        critic = self._models.critic
        actor = self._models.actor
        trains_actor = number > config.critic_warmup_rounds
        steps = _Steps(inner_epochs, config, self._hooks, last=actor if trains_actor else critic)
        updates: list[Update] = []
        if critic:
            value_loss = with_flags(clipped_value, config)
            updates.append((critic, partial(steps.take, critic, value_loss, self._plan.critic_lr(number))))
        # An actor that waits for its critic is saved all the same.
        train = partial(steps.take, actor, actor_loss, self._plan.actor_lr(number))
        return [*updates, (actor, lambda: train() if trains_actor else {})]

    def _shared_update(self, number: int, inner_epochs: InnerEpochs, actor_loss: ActorLoss) -> list[Update]:
        """Return the one update of an actor with a value head. In the warm-up, its `lr` of 0 trains only the head."""
        config = self._config
        actor = self._models.actor
        steps = _Steps(inner_epochs, config, self._hooks, last=actor)
        loss = ActorCriticLoss(actor_loss, with_flags(clipped_value, config), config.value_coef)
        summarise = partial(shared_update_metrics, trains_actor=number > config.critic_warmup_rounds)
        lrs = self._plan.actor_lr(number), self._plan.critic_lr(number)
        return [(actor, partial(steps.take, actor, loss, *lrs, summarise))]

    def _differs_from_reference(self) -> bool:
        """Return whether the actor now differs from its reference. Until then, the KL is only rounding error."""
        return bool(self._plan.sources.reference) or self._models.actor.optimizer.has_moved


class _Steps:
    """The optimizer steps of one round. The callbacks hear of each minibatch once, as the `last` model takes it."""

    def __init__(
        self, inner_epochs: InnerEpochs, config: TrainConfig, hooks: Hooks, last: TrainableModel | None
    ) -> None:
        self._config = config
        self._inner_epochs = inner_epochs
        self._hooks = hooks
        self._last = last
        self._step_metrics: dict[int, dict[str, float]] = {}  # by the step's index, from all models so far

    def take(
        self,
        model: TrainableModel,
        loss: Function,
        lr: float,
        critic_lr: float | None = None,
        summarise: Callable[[Sequence[Step]], dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """Train a model on every minibatch, and return its metrics. The last two arguments are for a shared critic."""
        summarise = summarise or partial(update_metrics, model.name)
        hooks = self._hooks if model is self._last else Hooks()
        steps: list[Step] = []
        is_critic = model.name == "critic"
        passes = self._config.critic_passes if is_critic else self._config.inner_epochs
        inner_epochs = self._inner_epochs[:passes]
        total = sum(map(len, inner_epochs))
        with model.session.context.progress(f"update {model.name}", total, unit="step") as bar:
            for index, minibatches in enumerate(inner_epochs):
                with hooks.around("epoch", index):
                    for minibatch in minibatches:
                        hooks.call("batch_start")
                        columns = minibatch.columns(self._config)
                        trajectories = minibatch.trajectories
                        if is_critic:
                            tokenizer = model.prompt_format.tokenizer
                            trajectories = critic_trajectories(minibatch.rollouts, tokenizer, self._config)
                        step = model.update(trajectories, loss, lr, critic_lr=critic_lr, **columns)
                        metrics = self._step_metrics.setdefault(len(steps), {})
                        if not step["skipped"]:
                            metrics |= summarise([step])
                        hooks.call("batch_end", metrics, minibatch.experiences)
                        steps.append(step)
                        bar.update()
        return summarise(steps) if steps else {}


def _why_none_is_trained(rollouts: Sequence[Rollout]) -> str:
    reasons = {
        None: "its responses were cut off, and --mask_truncated leaves those out",
        "equal_rewards": "dynamic sampling found no prompt whose samples differ in their rewards",
        "no_reward": "the reward functions returned None",
        "failed": "a reward or the environment failed",
        "unreadable": "the judge's verdicts were unreadable",
    }
    return ", and ".join(dict.fromkeys(reasons[rollout.left_out] for rollout in rollouts))
