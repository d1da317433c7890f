"""Bradley and Terry's loss on pairs of responses: `-log sigmoid(chosen score - rejected score)`."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rota.engine.context import Context
from rota.engine.forward import hidden_states
from rota.engine.step import MicroBatch, Objective
from rota.estimates import wilson_interval
from rota.model.decoder import Decoder
from rota.model.packing import pack
from rota.trainer.supervised.task import Sides, Text


def pairwise_terms(margins: Tensor) -> dict[str, Tensor]:
    """Return each pair's loss, and whether its order is right, from its difference in score. A tie counts half."""
    return {"loss": softplus(-margins), "pair_accuracy": (margins.detach().sign() + 1) / 2}


class PairwiseLoss(Objective[Sequence[Text]]):
    """The mean loss over pairs of a chosen and a rejected response. A subclass says how a response is scored.

    A pair stays in one micro-batch, where its two responses share their prompt.
    """

    def read(self, decoder: Decoder, hidden: Tensor, texts: Sequence[Text]) -> Tensor:
        """Return one number [N] for each of the hidden states [N, D] at the texts' read positions."""
        raise NotImplementedError

    def score(self, text: Text, outputs: Tensor) -> Tensor:
        """Return a response's score, given its part of what `read` returned."""
        raise NotImplementedError

    def terms(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        """Return each pair's loss and metrics, given the scores of its two responses."""
        return pairwise_terms(chosen - rejected)

    def count(self, item: Sequence[Text]) -> int:
        return 1

    def micro_batches(
        self, decoder: Decoder, items: Sequence[Sequence[Text]], context: Context
    ) -> Iterator[MicroBatch]:
        texts: list[Text] = []
        for pair in items:
            tokens = sum(len(text.inputs) for text in texts) + sum(len(text.inputs) for text in pair)
            if texts and tokens > context.budgets.max_micro_tokens:
                yield partial(self._run, decoder, texts, context)
                texts = []
            texts += pair
        if texts:
            yield partial(self._run, decoder, texts, context)

    def _run(self, decoder: Decoder, texts: Sequence[Text], context: Context) -> dict[str, Tensor]:
        (batch,) = pack([text.inputs for text in texts], sys.maxsize, len(texts), context.mesh.device)
        members = [texts[index] for index in batch.members]
        outputs = self.read(decoder, hidden_states(decoder, batch, members, context), members)
        rows = dict(zip(batch.members, outputs.split([text.response_length for text in members]), strict=True))
        scores = torch.stack([self.score(text, rows[index]) for index, text in enumerate(texts)])
        return self.terms(scores[::2], scores[1::2])


def all_texts(records: Sequence[Sides[Text]]) -> list[Text]:
    """Return every response of the records, in the order that `by_record` expects their scores in."""
    return [text for record in records for side in record for text in side]


def by_record(scores: Tensor, records: Sequence[Sides[Text]]) -> list[tuple[Tensor, Tensor]]:
    """Split the scores of `all_texts` into each record's chosen and rejected ones."""
    by_side = scores.split([len(side) for record in records for side in record])
    return list(zip(by_side[::2], by_side[1::2], strict=True))


def held_out_metrics(scores: Sequence[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Return the loss, and the pair accuracy with its 95% interval, of the scores that `by_record` returns.

    Each record counts once, with the mean over all pairs of its chosen and its rejected responses.
    """
    records = [pairwise_terms(chosen[:, None] - rejected) for chosen, rejected in scores]
    accuracy = fmean(terms["pair_accuracy"].mean().item() for terms in records)
    low, high = wilson_interval(round(accuracy * len(records)), len(records))
    return {
        "loss": fmean(terms["loss"].mean().item() for terms in records),
        "pair_accuracy": accuracy,
        "pair_accuracy_low": low,
        "pair_accuracy_high": high,
    }
