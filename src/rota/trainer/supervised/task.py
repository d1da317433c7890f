"""What a kind of supervised training must say: what it reads, minimises and measures."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

from rota.config.supervised import SupervisedConfig
from rota.config.values import Pooling
from rota.data.conversations import Turn
from rota.data.examples import Example
from rota.data.fields import Keys
from rota.data.notices import Notices
from rota.data.prompts import Prompt, PromptFormat
from rota.data.transcripts import Transcript
from rota.engine.budgets import PlannedModel
from rota.engine.loading import Pins
from rota.engine.model import Model, TrainableModel
from rota.engine.session import Session
from rota.model.adapter import AdapterWeights
from rota.trajectory import Trajectory
from rota.weights.checkpoint import Checkpoint

Config = TypeVar("Config", bound=SupervisedConfig)
Text = TypeVar("Text", Trajectory, Transcript)  # a prompt and one response, as tokens

# A record's texts, in one list for each of its sides. A demonstration has one side, and a preference has two: the
# chosen responses and the rejected ones. Each epoch draws one text from each side.
Sides = Sequence[Sequence[Text]]


class SupervisedTask(ABC, Generic[Config, Text]):
    """The parts in which `rota sft`, `rota reward` and `rota dpo` differ."""

    name: str  # of the command
    weights: AdapterWeights  # that the model starts with
    frozen_models: Sequence[PlannedModel] = ()  # that `add_frozen_models` adds, for the memory budgets
    use_of_response = "learned"  # what the run's summary says of the first response
    pooling: Pooling | None = None  # of a reward model
    is_verifier: bool | None = None

    def __init__(self, config: Config, checkpoint: Checkpoint, form: PromptFormat, stop_ids: Collection[int]) -> None:
        self._form = form
        self._stop_ids = stop_ids
        self.notices = Notices()  # about the records that have been encoded

    @staticmethod
    @abstractmethod
    def read(config: Config, flag: str, keys: Keys) -> list[Example]:
        """Read the records of --train_file or --label_file."""

    @staticmethod
    @abstractmethod
    def open(config: Config, pins: Pins) -> Checkpoint:
        """Open the model to start from."""

    @abstractmethod
    def encode(self, prompt: Prompt, response: Turn) -> Text:
        """Return the tokens that the model reads for one response."""

    def encode_example(self, prompt: Prompt, example: Example) -> list[list[Text]]:
        """Return the tokens of each of an example's responses, side by side."""
        return [[self.encode(prompt, response) for response in side] for side in example.turns]

    @abstractmethod
    def digest_parts(self, text: Text) -> list[Any]:
        """Return what a run's digest of its data holds for a text. Stored runs would refuse to resume if it changed."""

    def add_frozen_models(self, session: Session) -> None:
        """Add the models that the task consults beside the one that it trains. By default there are none."""

    def start_round(self, records: Sequence[Sequence[Text]]) -> None:
        """Prepare for the steps of a round, given the records of all its minibatches. By default nothing is done."""

    @abstractmethod
    def step(self, model: TrainableModel, minibatch: Sequence[Sequence[Text]], lr: float) -> Mapping[str, float]:
        """Take one optimizer step on records that have one text for each side, and return its metrics."""

    @abstractmethod
    def evaluate(self, model: TrainableModel, held_out: Sequence[Sides[Text]]) -> dict[str, float]:
        """Return the metrics of the held-out records."""

    def end_epoch(self, model: Model, training_set: Sequence[Sides[Text]]) -> None:
        """Change the model before an epoch's last round is saved. By default nothing is done."""
