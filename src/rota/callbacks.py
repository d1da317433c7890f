"""Hooks into a detached run. Each worker gets a copy of each callback, and calls it in its own process."""

from collections.abc import Mapping, Sequence
from typing import Any


class TrainerCallback:
    """An episode is a round, an epoch one pass over its samples, a batch one step, and an update the push."""

    def on_fit_start(self) -> None: ...

    def on_fit_end(self) -> None: ...

    def on_episode_start(self, episode: int) -> None:
        """It counts from 0, and on through a resume."""

    def on_episode_end(self, episode: int) -> None: ...

    def on_epoch_start(self, epoch: int) -> None: ...

    def on_epoch_end(self, epoch: int) -> None: ...

    def on_batch_start(self) -> None: ...

    def on_batch_end(self, metrics: Mapping[str, float], experience: Sequence[Any]) -> None:
        """The step's losses, and the whole minibatch: each item has `sample`, `advantages`, `values` and `returns`."""

    def on_update_start(self) -> None: ...

    def on_update_end(self) -> None: ...


class MakerCallback:
    """A batch is taking any new weights, making experience, and sending it."""

    def on_loop_start(self) -> None: ...

    def on_loop_end(self) -> None: ...

    def on_batch_start(self) -> None: ...

    def on_batch_end(self) -> None: ...

    def on_make_experience_start(self) -> None: ...

    def on_make_experience_end(self, experience: Sequence[Any]) -> None:
        """Each item has `response`, `sample`, `version`, `scores` and `values`."""

    def on_send_start(self) -> None: ...

    def on_send_end(self) -> None: ...
