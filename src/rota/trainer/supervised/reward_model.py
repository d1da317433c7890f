"""Training a reward model, so that a chosen response scores above a rejected one."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rota.config.supervised import RewardModelConfig
from rota.config.values import Pooling
from rota.data.completions import completion_ids
from rota.data.conversations import Turn, other_keys
from rota.data.examples import Example
from rota.data.fields import Keys
from rota.data.notices import Notices
from rota.data.preferences import read_preferences
from rota.data.prompt_checks import TemplateCheck
from rota.data.prompts import Prompt, PromptFormat, Response
from rota.data.transcripts import Transcript
from rota.engine.loading import Pins, open_scorer, scorer_weights
from rota.engine.model import Model
from rota.model.decoder import Decoder
from rota.rewards.loading import transcriber
from rota.rewards.model import pool
from rota.trainer.supervised.pairwise_loss import PairwiseLoss, all_texts, by_record, held_out_metrics
from rota.trainer.supervised.task import Sides, SupervisedTask
from rota.trajectory import Trajectory
from rota.weights.checkpoint import Checkpoint

_RECORDS_FOR_CENTRING = 512


class RewardModelLoss(PairwiseLoss[Transcript]):
    """The pairwise loss of the value head's pooled outputs."""

    name = "pairwise_loss"

    def __init__(self, pooling: Pooling) -> None:
        self._pooling = pooling

    def read(self, decoder: Decoder, hidden: Tensor, texts: Sequence[Transcript]) -> Tensor:
        return decoder.values(hidden)

    def score(self, text: Transcript, outputs: Tensor) -> Tensor:
        return pool(outputs, self._pooling)


class RewardModelTask(SupervisedTask[RewardModelConfig, Transcript]):
    """The task of `rota reward`."""

    name = "reward"
    pooling: Pooling

    def __init__(
        self, config: RewardModelConfig, checkpoint: Checkpoint, form: PromptFormat, stop_ids: Collection[int]
    ) -> None:
        super().__init__(config, checkpoint, form, stop_ids)
        self.weights = scorer_weights(checkpoint)
        self.pooling = config.reward_pooling or checkpoint.pooling
        self.use_of_response = f"scored, with --reward_pooling {self.pooling}"
        self.is_verifier = checkpoint.is_verifier and form.chat_template is None
        self._transcribe = transcriber(checkpoint, form, self.pooling, form.tokenizer, is_verifier=self.is_verifier)
        self._template_check = TemplateCheck(form, self.notices)

    @staticmethod
    def read(config: RewardModelConfig, flag: str, keys: Keys) -> list[Example]:
        return read_preferences(getattr(config, flag), flag, keys)

    @staticmethod
    def open(config: RewardModelConfig, pins: Pins) -> Checkpoint:
        return open_scorer("ckpt_dir", config.ckpt_dir, config.config_file, pins)

    def encode(self, prompt: Prompt, response: Turn) -> Transcript:
        """Encode the response as if a policy had sampled it, so that `rota train` later shows the same tokens."""
        self._template_check.check(prompt.record, response)
        ids = completion_ids(self._form, prompt, response, self._stop_ids, Notices())  # whose notices concern a policy
        trajectory = Trajectory.from_response(prompt.ids, ids, text=response["content"], finished=bool(self._stop_ids))
        return self._transcribe(Response(prompt, trajectory, other_keys(response)))

    def digest_parts(self, text: Transcript) -> list[Any]:
        return [text.inputs, text.response_length]

    def step(self, model: Model, minibatch: Sequence[Sequence[Transcript]], lr: float) -> Mapping[str, float]:
        return model.step(RewardModelLoss(self.pooling), minibatch, lr).metrics()

    def evaluate(self, model: Model, held_out: Sequence[Sides[Transcript]]) -> dict[str, float]:
        scores = self._scores(model, all_texts(held_out))
        return {
            **held_out_metrics(by_record(scores, held_out)),
            "score_mean": scores.mean().item(),
            "records": len(held_out),
        }

    def end_epoch(self, model: Model, training_set: Sequence[Sides[Transcript]]) -> None:
        """Shift the scores so that the training responses score 0 on average. The loss leaves their level free."""
        records = training_set[:: math.ceil(len(training_set) / _RECORDS_FOR_CENTRING)]
        assert model.adapter.head is not None
        model.adapter.head.bias -= self._scores(model, [side[0] for sides in records for side in sides]).mean().item()

    def _scores(self, model: Model, texts: Sequence[Transcript]) -> Tensor:
        return torch.stack([pool(row, self.pooling) for row in model.read_value_head(texts)])
