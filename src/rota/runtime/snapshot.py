"""A learner as it is saved: a PEFT adapter, whole whatever the rank count, and what it needs beside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from safetensors.torch import save_file
from torch import Tensor

from rota.data.prompts import PromptFormat
from rota.model.adapter import AdapterWeights
from rota.ppo.rewards import RewardScale
from rota.runtime.roles import Learner
from rota.weights.base import BaseWeights
from rota.weights.manifest import Manifest
from rota.weights.peft import write_adapter


@dataclass(frozen=True)
class Snapshot:
    base: BaseWeights
    adapter: AdapterWeights
    optimizer_state: dict[str, Tensor]
    prompt_format: PromptFormat
    reward_scale: RewardScale

    @classmethod
    def take(cls, learner: Learner, prompt_format: PromptFormat, reward_scale: RewardScale) -> Self:
        """All ranks must call this."""
        state = learner.optimizer.whole_state()
        return cls(learner.base.weights, learner.adapter.whole(), state, prompt_format, reward_scale)

    def write(self, folder: Path) -> None:
        folder.mkdir()
        write_adapter(folder, self.adapter, self.base)
        save_file(self.optimizer_state, folder / "optimizer.safetensors")
        self.prompt_format.tokenizer.save(folder, self.prompt_format.chat_template)
        Manifest(
            base_fingerprint=self.base.fingerprint(),
            base_config=dict(self.base.config.values),
            value_bias=self.adapter.head.bias if self.adapter.head else 0.0,
            reward_mean=self.reward_scale.mean,
            reward_deviation=self.reward_scale.deviation,
        ).write(folder)
