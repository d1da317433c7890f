"""The models of a reinforcement-learning run, built from its plan. No base weights are loaded yet."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rota.engine.loading import scorer_weights
from rota.engine.model import Model, TrainableModel
from rota.engine.session import Session
from rota.model.adapter import AdapterWeights, HeadWeights
from rota.rollout.collector import RolloutCollector
from rota.trainer.plan import Plan
from rota.trainer.reward_sources import build_rewards
from rota.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Models:
    """The actor, its reference, and any separate critic. A reward model belongs to its `Reward`."""

    actor: TrainableModel
    reference: Model | None  # by default, the actor as it was when the run started; None if nothing needs the KL
    critic: TrainableModel | None

    @property
    def trainable(self) -> list[TrainableModel]:
        """The models that train, in their order. The actor is last, so that it stays on the device to sample."""
        return [self.critic, self.actor] if self.critic else [self.actor]


def build_models(plan: Plan, session: Session) -> Models:
    sources = plan.sources
    prompting = plan.prompt_format, plan.stop_ids
    actor_weights = sources.actor.adapter.as_policy()
    if plan.config.has_shared_critic:
        actor_weights = actor_weights.with_shared_head(sources.actor.base.spec.embedding_size)
    actor = session.add_trainable("actor", sources.actor.base, actor_weights, *prompting, plan.config)
    start = sources.reference or sources.actor
    reference = None
    if plan.config.needs_reference:
        reference = session.add_frozen("reference", start.base, start.adapter.as_policy(), *prompting)
    critic = None
    if sources.critic:
        weights = _critic_weights(plan, sources.critic)
        critic = session.add_trainable("critic", sources.critic.base, weights, *prompting, plan.config)
    return Models(actor, reference, critic)


def build_collector(plan: Plan, models: Models, actor_has_trained: Callable[[], bool]) -> RolloutCollector:
    def differs_from_reference() -> bool:
        return bool(plan.sources.reference) or actor_has_trained()

    rewards = build_rewards(plan.reward_sources(), models.actor.session)
    return RolloutCollector(
        plan.config,
        models.actor,
        models.reference,
        models.critic,
        rewards,
        plan.training_set,
        differs_from_reference,
        plan.episode_rules(),
    )


def _critic_weights(plan: Plan, critic: Checkpoint) -> AdapterWeights:
    """Return the critic's first adapter. One that starts from the reward model predicts that model's weighted score."""
    config = plan.config
    weights = scorer_weights(critic)
    if weights.head and config.critic_ckpt_dir in (None, config.reward_model_ckpt_dir):
        factor = config.reward_model_weight
        return replace(weights, head=HeadWeights(weights.head.weight * factor, weights.head.bias * factor))
    return weights
