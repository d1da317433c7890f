"""The roles of a PPO run, built from its plan. No base weights are loaded yet."""

from dataclasses import dataclass, replace

from rota.drivers.plan import Plan
from rota.drivers.targets import lora_targets
from rota.model.adapter import Adapter, AdapterWeights, fresh_loras
from rota.model.layout import OUTPUT
from rota.model.quantised import Quantisation
from rota.parallel.device import DTYPES
from rota.parallel.mesh import Mesh
from rota.ppo.streams import Purpose, stream
from rota.runtime.optimizer import AdapterOptimizer
from rota.runtime.roles import Base, Learner, OwnBase, Role
from rota.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Troupe:
    actor: Learner
    reference: Role  # by default, the actor as it was when the run started
    critic: Learner
    reward_model: Role | None


def build_troupe(plan: Plan, mesh: Mesh) -> Troupe:
    config, cast = plan.config, plan.cast
    bases: dict[object, Base] = {}

    reference, dtype = cast.reference or cast.actor, DTYPES[plan.dtype]

    def base_of(checkpoint: Checkpoint) -> Base:
        identity = checkpoint.base.identity
        if identity not in bases:
            bases[identity] = Base(
                checkpoint.base,
                mesh.tensor,
                dtype,
                with_output=identity in (cast.actor.base.identity, reference.base.identity),
                keep_on_host=mesh.device.type != "cpu",
                overlap_uploads=config.overlap_uploads and mesh.device.type == "cuda",
                quantisation=Quantisation.of(config.quant_bits, config.quant_group_size),
            )
        return bases[identity]

    def frozen(name: str, checkpoint: Checkpoint, weights: AdapterWeights) -> Role:
        adapter = Adapter(weights, checkpoint.base.spec, mesh.tensor).requires_grad_(False)
        return Role(name, base_of(checkpoint), adapter)

    def learner(name: str, checkpoint: Checkpoint, weights: AdapterWeights, lr: float, purpose: Purpose) -> Learner:
        files, base = checkpoint.base, base_of(checkpoint)
        if not weights.loras and config.lora_rank == 0:
            base = OwnBase(files, mesh.tensor, dtype, with_output=not weights.head, keep_on_host=False)
            unused = f"{OUTPUT}.weight" if weights.head else None
            weights = replace(weights, body={key: t.read() for key, t in files.tensors.items() if key != unused})
        elif not weights.loras:
            alpha, targets = config.lora_alpha or config.lora_rank, lora_targets(config.lora_targets, files)
            loras = fresh_loras(files.spec, config.lora_rank, alpha, stream(config.seed, purpose))
            weights = replace(weights, loras={key: lora for key, lora in loras.items() if key in targets})
        adapter = Adapter(weights, files.spec, mesh.tensor)
        files.close()
        optimizer = AdapterOptimizer(adapter, lr, mesh, scale_loss=plan.dtype == "fp16")
        return Learner(name, base, adapter, optimizer)

    def as_scorer(checkpoint: Checkpoint) -> AdapterWeights:
        return checkpoint.adapter.as_scorer(checkpoint.base.spec.embedding_width)

    policy = cast.actor.adapter.as_policy()
    scorer = cast.reward_model.checkpoint if cast.reward_model else None
    return Troupe(
        actor=learner("actor", cast.actor, policy, config.lr, Purpose.ACTOR_ADAPTER),
        reference=frozen("reference", reference, reference.adapter.as_policy()),
        critic=learner("critic", cast.critic, as_scorer(cast.critic), plan.critic_lr, Purpose.CRITIC_ADAPTER),
        reward_model=frozen("reward model", scorer, as_scorer(scorer)) if scorer else None,
    )
