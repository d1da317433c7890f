"""Rewards from a sequence classifier that transformers runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rota.data.prompts import Response
from rota.data.transcripts import Transcript
from rota.errors import first_few
from rota.parallel.group import TensorGroup
from rota.phases.context import Context
from rota.phases.score import on_last_tokens


@dataclass(frozen=True)
class ClassifierReading:
    transcribe: Callable[[Response], Transcript]
    rewards: Callable[[Tensor], Tensor]  # [N, classes] -> [N]
    max_tokens: int


@torch.no_grad()
def score_with_classifier(
    model: Any, reading: ClassifierReading, responses: Sequence[Response], context: Context
) -> list[Tensor]:
    """It cannot be split, so every rank holds it whole and scores a share."""
    texts, limit = [reading.transcribe(response).inputs for response in responses], reading.max_tokens
    if too_long := [r.prompt.record.where for r, ids in zip(responses, texts, strict=True) if len(ids) > limit]:
        context.warn(f"The reward model reads {limit} tokens, so it sees only the end of {first_few(too_long)}.")
    texts = [ids if len(ids) <= limit else [ids[0], *ids[1 - limit :]] for ids in texts]  # the first may be [CLS]
    pad_id, device = model.config.get_text_config().pad_token_id, context.mesh.device

    def score_share(share: Sequence[list[int]]) -> list[float]:
        scores: dict[int, float] = {}
        with context.progress("score", share) as bar:
            for members in _batches(share, 0 if pad_id is None else context.budgets.max_micro_tokens):
                rows = [share[member] for member in members]
                ids = torch.tensor([row + [pad_id] * (len(rows[0]) - len(row)) for row in rows], device=device)
                mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
                logits = model(input_ids=ids, attention_mask=mask.long().to(device)).logits
                scores.update(zip(members, reading.rewards(logits.float()).tolist(), strict=True))
                bar.update(len(members))
        return [scores[index] for index in range(len(share))]

    everyone = replace(context.mesh, tensor=TensorGroup(), data=context.mesh.hosts)
    totals = context.within_memory("scoring", lambda: everyone.map(score_share, texts))
    return on_last_tokens(totals, responses, "The reward model")


def _batches(texts: Sequence[list[int]], max_tokens: int) -> Iterator[list[int]]:
    """Longest first, so that little is padding."""
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    while order:
        count = max(max_tokens // len(texts[order[0]]), 1)
        yield order[:count]
        del order[:count]
