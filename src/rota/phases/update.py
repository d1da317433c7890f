"""The two updates: one minibatch loop, with the actor's loss or the critic's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from rota.errors import RotaError
from rota.model.decoder import Decoder
from rota.phases.context import Context
from rota.phases.passes import micro_batches, response_logprobs
from rota.ppo.losses import policy_loss, probability_ratio, value_loss
from rota.ppo.records import Experience
from rota.ppo.streams import Purpose, stream

Minibatch = Sequence[Experience]
# Hidden states [N, D] and whose they are -> [N, k]: each token's loss, then anything else worth reporting.
TokenTerms = Callable[[Tensor, Minibatch], Tensor]


class Optimizer(Protocol):
    def step(self, backward: Callable[[float], None]) -> float | None:
        """Have `backward(loss_scale)` fill the gradients, and apply them. Returns their norm, or None if skipped."""


@dataclass(frozen=True)
class _Step:
    terms: Tensor  # [the minibatch's tokens, k]
    grad_norm: float


def cut_minibatches(
    experiences: Sequence[Experience], size: int, passes: int, seed: int, round_: int
) -> list[Minibatch]:
    """Each pass shuffles anew. A last, smaller minibatch is kept."""
    minibatches: list[Minibatch] = []
    for inner_epoch in range(passes):
        order = stream(seed, Purpose.MINIBATCH_ORDER, round_, inner_epoch).permutation(len(experiences))
        minibatches += [[experiences[i] for i in order[at : at + size]] for at in range(0, len(order), size)]
    return minibatches


def update_actor(
    actor: Decoder,
    optimizer: Optimizer,
    minibatches: Sequence[Minibatch],
    temperature: float,
    clip_range: float,
    context: Context,
) -> dict[str, float]:
    def terms(hidden: Tensor, held: Minibatch) -> Tensor:
        logprobs = response_logprobs(actor, hidden, [e.sample for e in held], temperature)
        ratio = probability_ratio(logprobs, _joined((e.sample.sampler_logprobs for e in held), hidden))
        loss = policy_loss(ratio, _joined((e.advantages for e in held), hidden), clip_range)
        return torch.stack([loss, (ratio.detach() - 1).abs()], 1)

    steps = _optimise("actor", actor, optimizer, minibatches, terms, context)
    return {
        "policy_loss": fmean(step.terms[:, 0].mean().item() for step in steps),
        "clip_fraction": (torch.cat([step.terms[:, 1] for step in steps]) > clip_range).float().mean().item(),
        "first_ratio_gap": steps[0].terms[:, 1].max().item(),
        "actor_grad_norm": fmean(step.grad_norm for step in steps),
        "actor_skipped_steps": len(minibatches) - len(steps),
    }


def update_critic(
    critic: Decoder, optimizer: Optimizer, minibatches: Sequence[Minibatch], value_clip: float, context: Context
) -> dict[str, float]:
    def terms(hidden: Tensor, held: Minibatch) -> Tensor:
        old_values, returns = (_joined((e.values for e in held), hidden), _joined((e.returns for e in held), hidden))
        return value_loss(critic.values(hidden), old_values, returns, value_clip)[:, None]

    steps = _optimise("critic", critic, optimizer, minibatches, terms, context)
    return {
        "value_loss": fmean(step.terms[:, 0].mean().item() for step in steps),
        "critic_grad_norm": fmean(step.grad_norm for step in steps),
        "critic_skipped_steps": len(minibatches) - len(steps),
    }


def _optimise(
    role: str,
    model: Decoder,
    optimizer: Optimizer,
    minibatches: Sequence[Minibatch],
    terms: TokenTerms,
    context: Context,
) -> list[_Step]:
    """The steps that were applied."""
    steps = []
    with context.progress(f"update {role}", minibatches, unit="step") as bar:
        for minibatch in minibatches:
            if step := _step(model, optimizer, minibatch, terms, context):
                steps.append(step)
            bar.update()
    if not steps:
        raise RotaError(
            f"No gradient of the {role} in this round was finite, so none was applied. "
            "Lower the learning rate, or use a wider --dtype."
        )
    return steps


def _step(
    model: Decoder, optimizer: Optimizer, minibatch: Minibatch, terms: TokenTerms, context: Context
) -> _Step | None:
    # Dividing by the whole minibatch's tokens makes the gradient a plain sum over micro-batches and replicas.
    tokens = sum(experience.sample.response_length for experience in minibatch)
    share = context.mesh.share(minibatch)
    seen: list[Tensor] = []

    def backward(loss_scale: float) -> None:
        model.zero_grad()  # of an attempt that ran out of memory
        seen.clear()
        for members, hidden in micro_batches(model, [experience.sample for experience in share], context):
            found = terms(hidden, [share[member] for member in members])
            loss = found[:, 0].sum()
            # A loss that overflows can have a finite gradient. Times NaN it has not, and all ranks skip the step.
            loss.backward(loss_scale / tokens + 0 * loss.detach())
            seen.append(found.detach())

    def backward_within_memory(loss_scale: float) -> None:
        context.within_memory("training", lambda: backward(loss_scale))

    grad_norm = optimizer.step(backward_within_memory)
    if grad_norm is None:
        return None
    return _Step(torch.cat(context.mesh.join([found.cpu() for found in seen])), grad_norm)


def _joined(rows: Iterable[Tensor], like: Tensor) -> Tensor:
    return torch.cat(list(rows)).to(like.device)
