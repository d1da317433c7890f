"""A round's figures."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from rota.parallel.device import synchronize
from rota.ppo.advantages import explained_variance
from rota.ppo.records import Experience

_PHASES = ("sample", "reference", "score", "values", "advantages", "update_critic", "update_actor")


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._started = device, time.perf_counter()
        self._seconds = dict.fromkeys(_PHASES, 0.0)  # a phase that was kept from before a stop takes no time

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        synchronize(self._device)
        self._seconds[name] = time.perf_counter() - started

    def seconds(self) -> dict[str, float]:
        seconds = {**self._seconds, "total": time.perf_counter() - self._started}
        return {name: round(value, 4) for name, value in seconds.items()}


def rollout_metrics(experiences: Sequence[Experience], rewards: Sequence[float]) -> dict[str, float]:
    samples = [experience.sample for experience in experiences]
    values, returns = torch.cat([e.values for e in experiences]), torch.cat([e.returns for e in experiences])
    return {
        "reward_mean": fmean(rewards),
        "kl": torch.cat([experience.kl for experience in experiences]).mean().item(),
        "entropy": torch.cat([sample.entropies for sample in samples]).mean().item(),
        "explained_variance": explained_variance(values, returns),
        "truncated_fraction": fmean(not sample.finished for sample in samples),
        "samples": len(samples),
        "prompt_tokens": sum(len(sample.prompt_ids) for sample in samples),
        "response_tokens": sum(sample.response_length for sample in samples),
    }
