"""A learner as it is saved: a PEFT adapter, whole whatever the rank count, and what it needs beside it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load, save_file
from torch import Tensor

from rota.data.prompts import PromptFormat
from rota.errors import RotaError
from rota.model.adapter import AdapterWeights
from rota.ppo.rewards import RewardScale
from rota.runtime.roles import Learner
from rota.weights.base import BaseWeights
from rota.weights.manifest import Manifest
from rota.weights.peft import CONFIG_FILE, read_adapter, write_adapter
from rota.weights.settings import Settings

_OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass(frozen=True)
class Provenance:
    """What all checkpoints of a run say alike."""

    run_id: str
    prompt_format: PromptFormat
    prompting: dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    adapter: AdapterWeights
    optimizer_state: dict[str, Tensor]

    @classmethod
    def take(cls, learner: Learner) -> Self:
        """All ranks must call this."""
        snapshot = cls(learner.adapter.whole(), learner.optimizer.whole_state())
        if not all(t.isfinite().all() for t in (snapshot.adapter.tensors() | snapshot.optimizer_state).values()):
            flag = "lr" if learner.name == "actor" else "critic_lr"
            raise RotaError(
                f"The {learner.name}'s update overflowed, and is not saved. "
                f"To go on from before it, lower --{flag} and add --allow_changes {flag}."
            )
        return snapshot

    @classmethod
    def read(cls, folder: Path, base: BaseWeights) -> Self:
        adapter, manifest = read_adapter(Settings.read(folder / CONFIG_FILE), base), Manifest.read(folder)
        if adapter.head and manifest:
            adapter = replace(adapter, head=replace(adapter.head, bias=manifest.value_bias))
        return cls(adapter, load((folder / _OPTIMIZER_FILE).read_bytes()))

    def restore(self, learner: Learner) -> None:
        learner.adapter.restore(self.adapter)
        learner.optimizer.restore(self.optimizer_state)

    def write(self, folder: Path, base: BaseWeights, reward_scale: RewardScale, provenance: Provenance) -> None:
        tokenizer = provenance.prompt_format.tokenizer
        write_adapter(folder, self.adapter, base)
        save_file(self.optimizer_state, folder / _OPTIMIZER_FILE)
        tokenizer.save(folder, provenance.prompt_format.chat_template)
        Manifest(
            base_fingerprint=base.fingerprint(),
            base_config=dict(base.config.values),
            value_bias=self.adapter.head.bias if self.adapter.head else 0.0,
            reward_mean=reward_scale.mean,
            reward_deviation=reward_scale.deviation,
            run_id=provenance.run_id,
            prompting=provenance.prompting,
            today=tokenizer.today,
        ).write(folder)
