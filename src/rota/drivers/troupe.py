"""The roles of a PPO run, built from its plan. No base weights are loaded yet."""

from dataclasses import dataclass, replace

from rota.drivers.plan import Plan
from rota.model.adapter import Adapter, AdapterWeights, fresh_loras
from rota.parallel.device import DTYPES
from rota.parallel.mesh import Mesh
from rota.ppo.streams import Purpose, stream
from rota.runtime.optimizer import AdapterOptimizer
from rota.runtime.roles import Base, Learner, Role
from rota.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Troupe:
    actor: Learner
    reference: Role  # the actor as it was when the run started
    critic: Learner
    reward_model: Role | None


def build_troupe(plan: Plan, mesh: Mesh) -> Troupe:
    config, cast = plan.config, plan.cast
    bases: dict[object, Base] = {}

    def base_of(checkpoint: Checkpoint) -> Base:
        identity = checkpoint.base.identity
        if identity not in bases:
            bases[identity] = Base(
                checkpoint.base,
                mesh.tensor,
                DTYPES[plan.dtype],
                with_output=identity == cast.actor.base.identity,
                keep_on_host=mesh.device.type != "cpu",
                overlap_uploads=config.overlap_uploads and mesh.device.type == "cuda",
            )
        return bases[identity]

    def frozen(name: str, checkpoint: Checkpoint, weights: AdapterWeights) -> Role:
        adapter = Adapter(weights, checkpoint.base.spec, mesh.tensor).requires_grad_(False)
        return Role(name, base_of(checkpoint), adapter)

    def learner(name: str, checkpoint: Checkpoint, weights: AdapterWeights, lr: float, purpose: Purpose) -> Learner:
        spec = checkpoint.base.spec
        if not weights.loras:
            alpha = config.lora_alpha or config.lora_rank
            weights = replace(weights, loras=fresh_loras(spec, config.lora_rank, alpha, stream(config.seed, purpose)))
        adapter = Adapter(weights, spec, mesh.tensor)
        optimizer = AdapterOptimizer(adapter, lr, mesh, scale_loss=plan.dtype == "fp16")
        return Learner(name, base_of(checkpoint), adapter, optimizer)

    def as_scorer(checkpoint: Checkpoint) -> AdapterWeights:
        return checkpoint.adapter.as_scorer(checkpoint.base.spec.width)

    policy = cast.actor.adapter.as_policy()
    scorer = cast.reward_model.checkpoint if cast.reward_model else None
    return Troupe(
        actor=learner("actor", cast.actor, policy, config.lr, Purpose.ACTOR_ADAPTER),
        reference=frozen("reference", cast.actor, policy),
        critic=learner("critic", cast.critic, as_scorer(cast.critic), plan.critic_lr, Purpose.CRITIC_ADAPTER),
        reward_model=frozen("reward model", scorer, as_scorer(scorer)) if scorer else None,
    )
