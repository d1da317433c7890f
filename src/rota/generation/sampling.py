"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256


@dataclass(frozen=True)
class Choice:
    tokens: Tensor  # [N]
    logprobs: Tensor  # [N], after temperature and before top-k or top-p
    entropies: Tensor  # [N]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def choose(self, logits: Tensor, noise: Tensor | None) -> Choice:
        """[N, V] and a row of `draw_noise` for each. Without noise, the likeliest token is chosen."""
        logprobs = torch.log_softmax(logits if self.temperature == 1 else logits / self.temperature, 1)
        probabilities = logprobs.exp()
        tokens = logits.argmax(1) if noise is None else _race(self._truncate(probabilities), noise)
        entropies = -torch.linalg.vecdot(probabilities, logprobs)
        return Choice(tokens, logprobs.gather(1, tokens[:, None])[:, 0], entropies)

    def _truncate(self, probabilities: Tensor) -> Tensor:
        """Zero what top-k and then top-p rule out. Tokens that tie with the last one kept stay."""
        if not self.top_k and self.top_p == 1:
            return probabilities
        vocab_size = probabilities.shape[1]
        ranked = probabilities.topk(min(self.top_k or vocab_size, vocab_size)).values
        floor = ranked[:, -1:]
        if self.top_p < 1:
            mass = ranked.cumsum(1)
            floor = ranked.gather(1, (mass < self.top_p * mass[:, -1:]).sum(1, keepdim=True))
        return probabilities * (probabilities >= floor)


def draw_noise(streams: Sequence[np.random.Generator], vocab_size: int) -> Tensor:
    """One step's random numbers, a row from each sample's own stream. They are the same on every device."""
    noise = np.stack([stream.standard_exponential(_BLOCK + math.ceil(vocab_size / _BLOCK)) for stream in streams])
    return torch.from_numpy(noise).float().clamp_min_(1e-30)


def _race(weights: Tensor, noise: Tensor) -> Tensor:
    """Draw in proportion to `weights`: the largest weight / exponential wins, among blocks and then in one.

    Rounding changes the winner only in a near tie, whereas it shifts every boundary of a cumulative sum.
    Two stages need a few hundred random numbers in place of V.
    """
    vocab_size = weights.shape[1]
    blocks = (pad(weights, (0, -vocab_size % _BLOCK)) if vocab_size % _BLOCK else weights).unflatten(1, (-1, _BLOCK))
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / noise[:, :_BLOCK]).argmax(1)
    return block * _BLOCK + within
