"""The format of content.pt, in which a run saves its progress and the result of each phase.

Every stored key is spelled out here, so that classes and their fields can be renamed without harming stored runs. A
record is a pair of its kind and a dictionary. Lists are stored item by item, and anything else as it is.
"""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rota.algorithms.experience import Experience
from rota.checkpointing.history import HistoryPrefix
from rota.rewards.reward import Score
from rota.rewards.scaling import RewardScale
from rota.trajectory import Episode, Trajectory

CONTENT_FILE = "content.pt"


@dataclass(frozen=True)
class Progress:
    """All that a run carries from round to round, apart from its trainable models."""

    metrics: list[dict[str, Any]] = field(default_factory=list)
    buffer: list[Experience] = field(default_factory=list)  # the epoch's first rollouts
    reward_scale: RewardScale = field(default_factory=RewardScale)
    budgets: dict[str, Any] = field(default_factory=dict)
    hardware: str = ""  # that the budgets were chosen for
    given_kl_coef: float | None = None  # the --kl_coef of the newest round, from which --kl_target has adapted its own
    history: HistoryPrefix = field(default_factory=HistoryPrefix)  # the first `metrics`, which have a file of their own

    @property
    def rounds(self) -> int:
        return len(self.metrics)


def write_content(content: Any, folder: Path) -> None:
    file = io.BytesIO()
    torch.save(_encode(content), file)  # into memory, since torch's own writer does not say that a disk is full
    (folder / CONTENT_FILE).write_bytes(file.getvalue())


def read_content(folder: Path) -> Any:
    return _decode(torch.load(folder / CONTENT_FILE, weights_only=True))


def _encode(value: Any) -> Any:
    match value:
        case list():
            return [_encode(item) for item in value]
        case RewardScale():
            return "reward_scale", {"mean": value.mean, "deviation": value.deviation}
        case Score():
            return "score", {
                "values": value.values,
                "failure": value.failure,
                "metrics": value.metrics,
                "extra": value.extra,
            }
        case Trajectory():
            mask = {} if all(value.response_mask) else {"action_mask": value.response_mask}
            untruncated = {"untruncated_tokens": value.untruncated_tokens, "untruncated": value.untruncated_logprobs}
            return "sample", {
                "prompt_ids": value.prompt_ids,
                "response_ids": value.response_ids,
                "finished": value.finished,
                "sampler_logprobs": value.logprobs,
                "entropies": value.entropies,
                **mask,
                **(untruncated if value.untruncated_tokens else {}),
                **({} if value.values is None else {"sampler_values": value.values}),
                **({} if value.episode is None else {"episode": _encode(value.episode)}),
            }
        case Episode():
            return "episode", {
                "prompt": value.prompt,
                "messages": value.messages,
                "turn_lengths": value.turn_lengths,
                "rewards": value.rewards,
                "ending": value.ending,
                "won": value.won,
                "failure": value.failure,
                "next_tokens": value.next_tokens,
            }
        case Experience():
            return "experience", {
                "sample": _encode(value.trajectory),
                "kl": value.kl,
                "rewards": value.rewards,
                "values": value.values,
                "returns": value.returns,
                "advantages": value.advantages,
            }
        case Progress():
            return "progress", {
                "metrics": value.metrics[value.history.lines :],
                "history": [value.history.lines, value.history.size, value.history.checksum],
                "given_kl_coef": value.given_kl_coef,
                "buffer": _encode(value.buffer),
                "reward_scale": _encode(value.reward_scale),
                "budgets": value.budgets,
                "hardware": value.hardware,
            }
    return value


def _decode(stored: Any) -> Any:
    match stored:
        case list():
            return [_decode(item) for item in stored]
        case "reward_scale", parts:
            return RewardScale(mean=parts["mean"], deviation=parts["deviation"])
        case "score", parts:
            return Score(
                values=parts["values"], failure=parts["failure"], metrics=parts["metrics"], extra=parts["extra"]
            )
        case "sample", parts:
            response_mask = parts.get("action_mask", [True] * len(parts["response_ids"]))
            return Trajectory(
                tokens=parts["prompt_ids"] + parts["response_ids"],
                action_mask=[False] * len(parts["prompt_ids"]) + response_mask,
                logprobs=parts["sampler_logprobs"],
                entropies=parts["entropies"],
                finished=parts["finished"],
                untruncated_tokens=parts.get("untruncated_tokens"),
                untruncated_logprobs=parts.get("untruncated"),
                values=parts.get("sampler_values"),
                episode=_decode(parts.get("episode")),
            )
        case "episode", parts:
            return Episode(
                prompt=parts["prompt"],
                messages=parts["messages"],
                turn_lengths=parts["turn_lengths"],
                rewards=parts["rewards"],
                ending=parts["ending"],
                won=parts["won"],
                failure=parts["failure"],
                next_tokens=parts["next_tokens"],
            )
        case "experience", parts:
            return Experience(
                trajectory=_decode(parts["sample"]),
                kl=parts["kl"],
                rewards=parts["rewards"],
                values=parts["values"],
                returns=parts["returns"],
                advantages=parts["advantages"],
            )
        case "progress", parts:
            return Progress(
                metrics=parts["metrics"],
                buffer=_decode(parts["buffer"]),
                reward_scale=_decode(parts["reward_scale"]),
                budgets=parts["budgets"],
                hardware=parts["hardware"],
                given_kl_coef=parts.get("given_kl_coef"),
                history=HistoryPrefix(*parts.get("history", [])),  # in format version 1, all metrics are here
            )
    return stored
