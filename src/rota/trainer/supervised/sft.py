"""Supervised fine-tuning, which raises the likelihood of the responses' tokens and of no others."""

from collections.abc import Mapping, Sequence

import torch

from rota.algorithms import losses
from rota.config.supervised import SftConfig
from rota.data.completions import conversation_tokens
from rota.data.demonstrations import read_demonstrations
from rota.data.examples import Example
from rota.data.fields import Keys
from rota.data.prompts import Prompt
from rota.engine.model import Model
from rota.trainer.supervised.policy_task import PolicyTask
from rota.trainer.supervised.task import Sides
from rota.trajectory import Trajectory


class SftTask(PolicyTask[SftConfig]):
    """The task of `rota sft`."""

    name = "sft"

    @staticmethod
    def read(config: SftConfig, flag: str, keys: Keys) -> list[Example]:
        return read_demonstrations(getattr(config, flag), flag, keys, config.response_key)

    def encode_example(self, prompt: Prompt, example: Example) -> list[list[Trajectory]]:
        if not example.conversation:
            return super().encode_example(prompt, example)
        ids, mask = conversation_tokens(self._form, prompt, example.conversation, self._stop_ids, self.notices)
        return [[Trajectory(prompt.ids + ids, [False] * len(prompt.ids) + mask)]]

    def step(self, model: Model, minibatch: Sequence[Sequence[Trajectory]], lr: float) -> Mapping[str, float]:
        return model.update([trajectory for (trajectory,) in minibatch], losses.sft, lr)

    def evaluate(self, model: Model, held_out: Sequence[Sides[Trajectory]]) -> dict[str, float]:
        trajectories = [trajectory for (side,) in held_out for trajectory in side]
        return {"loss": -torch.cat(model.logprobs(trajectories)).mean().item(), "responses": len(trajectories)}
