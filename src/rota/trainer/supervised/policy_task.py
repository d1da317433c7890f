"""What the supervised tasks that train a language model have in common."""

from collections.abc import Collection
from typing import Any

from rota.data.completions import completion_ids
from rota.data.conversations import Turn
from rota.data.prompts import Prompt, PromptFormat
from rota.engine.loading import Pins, open_policy
from rota.trainer.supervised.task import Config, SupervisedTask
from rota.trajectory import Trajectory
from rota.weights.checkpoint import Checkpoint


class PolicyTask(SupervisedTask[Config, Trajectory]):
    """A task whose result is a policy. A response is a trajectory whose tokens, up to its stop token, are actions."""

    def __init__(self, config: Config, checkpoint: Checkpoint, form: PromptFormat, stop_ids: Collection[int]) -> None:
        super().__init__(config, checkpoint, form, stop_ids)
        self.weights = checkpoint.adapter.as_policy()

    @staticmethod
    def open(config: Config, pins: Pins) -> Checkpoint:
        return open_policy("ckpt_dir", config.ckpt_dir, config.config_file, pins)

    def encode(self, prompt: Prompt, response: Turn) -> Trajectory:
        ids = completion_ids(self._form, prompt, response, self._stop_ids, self.notices)
        return Trajectory.from_response(prompt.ids, ids)

    def digest_parts(self, text: Trajectory) -> list[Any]:
        return [text.prompt_ids, text.response_ids, *([] if all(text.response_mask) else [text.response_mask])]
