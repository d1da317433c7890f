"""Sampling on all replicas: from the prompts that a user gives to trajectories."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from rota.data.conversations import read_conversation, read_turns
from rota.data.fields import Keys
from rota.data.prompts import Prompt, PromptFormat
from rota.data.records import PROMPT_RULES, Record, is_text, make_record
from rota.data.stop_strings import StopFinder
from rota.data.tokenizers import Tokenizer
from rota.engine.context import Context
from rota.environments.rules import EpisodeRules, episode_seed
from rota.environments.runner import EpisodeRunner, check_failures
from rota.environments.tools import warn_if_all_calls_fail
from rota.errors import RotaError
from rota.generation.engine import Engine
from rota.generation.rows import Request, TokenListener, Turns
from rota.generation.sampling import Sampling
from rota.model.decoder import Decoder
from rota.model.spec import ModelSpec
from rota.rng import Purpose, stream
from rota.trajectory import Trajectory

# A text, a list of chat messages, the token ids that are to be continued, or a record for an environment.
PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]

_NOT_STARTED = Trajectory([], [], logprobs=torch.empty(0), entropies=torch.empty(0), values=torch.empty(0))


def generate(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    n: int,
    sampling: Sampling | None,
    stop_ids: Collection[int],
    tokenizer: Tokenizer,
    rng_key: tuple[int, int],
    context: Context,
    rules: EpisodeRules | None = None,
    on_token: TokenListener | None = None,
) -> list[Trajectory]:
    """Return `n` trajectories for each prompt, side by side. Without `sampling`, decoding is greedy.

    Each sample draws from a generator of its own, which `rng_key`, the seed and the round, picks with its prompt.
    With `rules`, each trajectory is an episode of several turns. With `on_token`, there is no progress bar.
    """
    seed, round_ = rng_key
    draws = [(prompt, prompt.repeat * n + copy) for prompt in prompts for copy in range(n)]

    def request(prompt: Prompt, copy: int) -> Request:
        rng = stream(seed, Purpose.SAMPLE, round_, prompt.index, copy) if sampling else None
        stop_finder = StopFinder(prompt.stop, tokenizer) if prompt.stop else None
        return Request(prompt.ids, prompt.max_new_tokens, rng, stop_finder, rules.max_seq_len if rules else 0, on_token)

    def run_engine(share: Sequence[tuple[Prompt, int]], turns: Turns | None = None) -> list[Trajectory]:
        requests = [request(prompt, copy) for prompt, copy in share]
        engine = Engine(
            decoder,
            sampling or Sampling(),
            stop_ids,
            max_rows=context.max_rows,
            max_prefill_tokens=context.budgets.max_micro_tokens,
            max_cache_tokens=context.budgets.max_cache_tokens,
            graphs=context.graphs,
        )
        if on_token:
            return engine.generate(requests, None, turns)
        with context.progress("sample" if sampling else "evaluate", len(share)) as bar:
            return engine.generate(requests, bar.update, turns)

    def play(share: Sequence[tuple[Prompt, int]]) -> list[Trajectory]:
        assert rules is not None
        starts = [(prompt, episode_seed(prompt, seed, round_)) for prompt, _ in share]
        runner = EpisodeRunner(starts, rules, stop_ids, context.mesh.tensor)
        with runner.playing() as opened:
            started = [(prompt, copy) for prompt, (_, copy) in zip(opened, share, strict=True) if prompt]
            sampled = iter(run_engine(started, runner))
        return [
            replace(next(sampled) if prompt else _NOT_STARTED, episode=episode, finished=episode.ending == "done")
            for prompt, episode in zip(opened, runner.episodes(), strict=True)
        ]

    trajectories = context.within_memory("generating", lambda: context.mesh.map(play if rules else run_engine, draws))
    if rules:  # only now, so that every rank raises the same error
        episodes = [trajectory.episode for trajectory in trajectories if trajectory.episode]
        check_failures(episodes, len(prompts), rules)
        warn_if_all_calls_fail(episodes)
    for (prompt, _), trajectory in zip(draws, trajectories, strict=True):
        if not trajectory.sampler_logprobs.isfinite().all():
            raise RotaError(
                f"{prompt.record.where}: the actor's logits are not finite. Check its weights, "
                "lower --lr, or use a wider --dtype than fp16."
            )
    return trajectories


def read_prompts(
    given: Sequence[PromptLike],
    prompt_format: PromptFormat,
    spec: ModelSpec,
    max_new_tokens: int,
    stop: tuple[str, ...],
    *,
    takes_records: bool = False,
) -> list[Prompt]:
    """Check and tokenise the prompts of `Model.sample`. A response may not go beyond the model's context."""
    if isinstance(given, str | Mapping):
        raise RotaError("prompts should be a list of prompts. To sample from one, put it into a list.")
    prompts = []
    for index, prompt in enumerate(given):
        where = f"prompts[{index}]"
        content = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(content, list | tuple) and content and all(isinstance(token, Integral) for token in content):
            record = Record("", None, {}, where)
            ids = list(map(int, content))
        else:
            if takes_records and isinstance(content, Mapping):
                record = make_record(content, where, Keys(prompt_is_optional=True))
            else:
                record = _record(content, where, prompt_format.continues_final_message)
                record = replace(record, fields={"prompt": content})
            ids = prompt_format.encode_checked(record)
        check_tokens(ids, spec.vocab_size, where)
        if len(ids) >= spec.context:
            raise RotaError(f"{where} has {len(ids)} tokens, which fills the model's context of {spec.context}.")
        prompts.append(Prompt(index, record, ids, min(max_new_tokens, spec.context - len(ids)), stop=stop))
    return prompts


def check_tokens(ids: Sequence[int], vocab_size: int, where: str) -> None:
    """Refuse token ids that the model has no embedding for."""
    if outside := [token for token in (max(ids, default=0), min(ids, default=0)) if not 0 <= token < vocab_size]:
        raise RotaError(
            f"{where}: the text has the token {outside[0]}, but the model's vocabulary ends at {vocab_size - 1}. "
            "Give the tokenizer that the model was trained with."
        )


def _record(prompt: object, where: str, continues_final_message: bool) -> Record:
    if isinstance(prompt, Mapping):
        raise RotaError(
            f"{where} is a dictionary, but a prompt is a text or a list of messages. Give a record's text, "
            "or for one conversation write [messages]."
        )
    if isinstance(prompt, str):
        record = Record(prompt, None, {}, where)
    elif (turns := read_turns(prompt, where, PROMPT_RULES)) and (
        turns[-1]["role"] == "user" or continues_final_message
    ):
        read = read_conversation(turns, where, PROMPT_RULES)
        record = Record(
            read.instruction, None, {}, where, read.history, True, other_keys=read.other_keys, prefill=read.closing
        )
    else:
        raise RotaError(
            f"{where}: the messages should end with a user's turn, which the model then answers. "
            "To continue an assistant's turn, load the model with continue_final_message=True."
        )
    if not is_text(record.turns):
        raise RotaError(f"{where} holds half of a surrogate pair, which is not text.")
    return record
