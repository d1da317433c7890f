"""Direct preference optimisation (Rafailov et al. 2023), which trains a policy on chosen and rejected responses.

Its loss is a reward model's, with the implicit reward `beta * (log p(response) - log ref(response))` as the score.
"""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from rota.config.supervised import DpoConfig
from rota.data.examples import Example
from rota.data.fields import Keys
from rota.data.preferences import read_preferences
from rota.data.prompts import PromptFormat
from rota.engine.budgets import PlannedModel
from rota.engine.forward import action_logprobs
from rota.engine.model import Model, TrainableModel
from rota.engine.session import Session
from rota.model.decoder import Decoder
from rota.trainer.supervised.pairwise_loss import PairwiseLoss, all_texts, by_record, held_out_metrics
from rota.trainer.supervised.policy_task import PolicyTask
from rota.trainer.supervised.task import Sides
from rota.trajectory import Trajectory
from rota.weights.checkpoint import Checkpoint


def implicit_reward(logprobs: Tensor, reference_logprobs: Tensor, beta: float) -> Tensor:
    """Return a response's reward from its tokens' log-probabilities. Subtracting before summing loses fewer digits."""
    return beta * (logprobs - reference_logprobs.to(logprobs.device)).sum()


class DpoLoss(PairwiseLoss[Trajectory]):
    """The pairwise loss of the implicit rewards. `reference_logprobs` is None if the policy is its own reference."""

    name = "dpo_loss"

    def __init__(self, beta: float, reference_logprobs: Mapping[Trajectory, Tensor] | None) -> None:
        self._beta = beta
        self._reference_logprobs = reference_logprobs

    def read(self, decoder: Decoder, hidden: Tensor, texts: Sequence[Trajectory]) -> Tensor:
        return action_logprobs(decoder, hidden, texts)

    def score(self, text: Trajectory, outputs: Tensor) -> Tensor:
        reference = outputs.detach() if self._reference_logprobs is None else self._reference_logprobs[text]
        return implicit_reward(outputs, reference, self._beta)

    def terms(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        return super().terms(chosen, rejected) | {"chosen_reward": chosen, "rejected_reward": rejected}


class DpoTask(PolicyTask[DpoConfig]):
    """The task of `rota dpo`. Its reference is the checkpoint that the run started from, with any adapter of it.

    Until a step has changed the policy, it equals the reference and every pair is a tie. Two passes would still round
    differently, and that noise would decide the ties. So until then one pass stands for both models.
    """

    name = "dpo"
    use_of_response = "preferred to the rejected response"
    _reference: Model

    def __init__(
        self, config: DpoConfig, checkpoint: Checkpoint, form: PromptFormat, stop_ids: Collection[int]
    ) -> None:
        super().__init__(config, checkpoint, form, stop_ids)
        self.frozen_models = [PlannedModel(checkpoint)]
        self._base = checkpoint.base
        self._beta = config.beta
        self._round_reference: dict[Trajectory, Tensor] = {}
        self._held_out_reference: list[Tensor] = []  # the same at every evaluation, so it is computed once

    @staticmethod
    def read(config: DpoConfig, flag: str, keys: Keys) -> list[Example]:
        return read_preferences(getattr(config, flag), flag, keys)

    def add_frozen_models(self, session: Session) -> None:
        self._reference = session.add_frozen("reference", self._base, self.weights, self._form, self._stop_ids)

    def start_round(self, records: Sequence[Sequence[Trajectory]]) -> None:
        """Score the whole round with the reference, so that the two models change places once and not at each step."""
        texts = [text for pair in records for text in pair]
        self._round_reference = dict(zip(texts, self._reference.logprobs(texts), strict=True))

    def step(self, model: TrainableModel, minibatch: Sequence[Sequence[Trajectory]], lr: float) -> Mapping[str, float]:
        reference = self._round_reference if model.optimizer.has_moved else None
        return model.step(DpoLoss(self._beta, reference), minibatch, lr).metrics()

    def evaluate(self, model: TrainableModel, held_out: Sequence[Sides[Trajectory]]) -> dict[str, float]:
        """Rank the pairs by their implicit rewards, and also by the policy's own log-probabilities."""
        texts = all_texts(held_out)
        reference = self._held_out_reference = self._held_out_reference or self._reference.logprobs(texts)
        policy = model.logprobs(texts) if model.optimizer.has_moved else reference
        each_reward = [
            implicit_reward(ours, theirs, self._beta) for ours, theirs in zip(policy, reference, strict=True)
        ]
        rewards = by_record(torch.stack(each_reward), held_out)
        by_logprob = held_out_metrics(by_record(torch.stack([row.sum() for row in policy]), held_out))
        return {
            **held_out_metrics(rewards),
            "chosen_reward": fmean(chosen.mean().item() for chosen, _ in rewards),
            "rejected_reward": fmean(rejected.mean().item() for _, rejected in rewards),
            "logprob_accuracy": by_logprob["pair_accuracy"],
            "logprob_accuracy_low": by_logprob["pair_accuracy_low"],
            "logprob_accuracy_high": by_logprob["pair_accuracy_high"],
            "records": len(held_out),
        }
