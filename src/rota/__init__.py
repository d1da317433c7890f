"""Rota: PPO for language models on the machine you have. The names in `__all__` are the public API."""

from typing import TYPE_CHECKING, Any

from rota.errors import RotaError
from rota.tasks import grade

if TYPE_CHECKING:
    from rota.drivers.sequential import TrainResult

__version__ = "0.1.0"
__all__ = ["RotaError", "grade", "train"]


def train(**flags: Any) -> "TrainResult":
    """Run PPO with the flags of `rota train`, and return the run's paths and metrics.

    `train_file` and `label_file` may also be lists of records, and `reward_fn` a callable.
    A mistake in the settings or the inputs raises `RotaError`. Ctrl-C and SIGTERM raise a `KeyboardInterrupt`,
    and `max_time` returns a result that is not `finished`. The same call then resumes.
    """
    from rota.config.resolve import resolve_config
    from rota.stopping import StopWatcher

    config = resolve_config(flags)
    from rota.drivers.sequential import run  # imports torch, so only once the flags are known to be good

    with StopWatcher(config.max_time).watching() as watcher:
        return run(config, watcher)
