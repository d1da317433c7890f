"""Log-probabilities from hidden states, a few rows at a time, so that [T, V] logits never exist."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rota.model.decoder import Decoder
from rota.parallel.group import Group

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26}  # 32 and 256 MB in fp32


def token_logprobs(model: Decoder, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[N, D], [N] -> the targets' log-probabilities [N], in fp32."""

    def compute(hidden: Tensor, targets: Tensor) -> Tensor:
        rows = targets - model.vocabulary.start
        return _TargetLogprobs.apply(model.output(hidden), rows, temperature, model.group)

    def with_slope(hidden: Tensor, targets: Tensor) -> Tensor:
        """Row n's result depends on row n alone, so one backward pass, made now, finds every row's slope.

        The logits can then go, and need not be computed again.
        """
        detached = hidden.detach().requires_grad_()
        logprobs = compute(detached, targets)
        (slope,) = torch.autograd.grad(logprobs.sum(), detached)
        return logprobs.detach() + ((hidden - hidden.detach()) * slope).sum(-1)

    if not torch.is_grad_enabled():
        per_chunk = compute
    elif any(parameter.requires_grad for parameter in model.output.parameters()):
        per_chunk = partial(checkpoint, compute, use_reentrant=False)
    else:
        per_chunk = with_slope
    rows = max(1, LOGITS_PER_CHUNK[hidden.device.type] * model.group.size // model.spec.vocab_size)
    return torch.cat([per_chunk(*chunk) for chunk in zip(hidden.split(rows), targets.split(rows), strict=True)])


class _TargetLogprobs(torch.autograd.Function):
    """log softmax(logits / temperature)[target], where each rank holds some columns of the logits.

    It keeps one [N, V] tensor. fairscale's cross entropy would overwrite its input, and has no temperature.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float, group: Group) -> Tensor:
        columns = targets.clamp(0, logits.shape[1] - 1)[:, None]
        is_here = (columns == targets[:, None]).float()
        shifted = logits - group.max_(logits.amax(1, keepdim=True).float())
        if temperature != 1:
            shifted /= temperature
        chosen = shifted.gather(1, columns) * is_here
        weights = shifted.exp_()
        chosen, total = group.sum_(torch.stack([chosen, weights.sum(1, keepdim=True)]))
        ctx.save_for_backward(weights, total, columns, is_here)
        ctx.temperature = temperature
        return (chosen - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        weights, total, columns, is_here = ctx.saved_tensors
        grad = grad[:, None] / ctx.temperature
        return (weights * (-grad / total)).scatter_add_(1, columns, grad * is_here), None, None, None
