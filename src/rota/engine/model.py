"""The models of a session: each samples, scores or trains when it is called, and waits off the device otherwise."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rota.algorithms.batch import LossBatch
from rota.algorithms.columns import Column
from rota.config.groups.episodes import EPISODE_TOKENS, EpisodeFlags
from rota.config.resolve import check_arguments, naming_arguments
from rota.config.session import SampleArguments, UpdateArguments
from rota.data.notices import Notices
from rota.data.prompt_checks import check_prompts
from rota.data.prompts import Prompt, PromptFormat
from rota.data.stop_strings import response_text
from rota.data.transcripts import Transcript
from rota.engine.action_loss import ActionLoss, read_columns
from rota.engine.base_model import Base
from rota.engine.context import default_torch_modes
from rota.engine.forward import Readable, action_logprobs, read_outputs
from rota.engine.optimizer import AdapterOptimizer
from rota.engine.sampling import PromptLike, check_tokens, generate, read_prompts
from rota.engine.saving import Provenance, save_model
from rota.engine.step import Item, Objective, StepResult, optimizer_step
from rota.environments.rules import EpisodeRules, load_episode_functions, longest_sequence, make_rules
from rota.environments.tools import tool_schemas
from rota.errors import RotaError
from rota.functions import function_name, parameters_of
from rota.generation.rows import TokenListener
from rota.generation.sampling import Sampling
from rota.log import logger
from rota.model.adapter import Adapter
from rota.model.decoder import Decoder
from rota.trajectory import Trajectory

if TYPE_CHECKING:
    from rota.engine.session import Session


class Model:
    """A base model and an adapter. It is a policy, a critic, or both at once. `Session.load` makes one."""

    def __init__(
        self,
        session: "Session",
        name: str,
        base: Base,
        adapter: Adapter,
        prompt_format: PromptFormat,
        stop_ids: Collection[int],
    ) -> None:
        self.session = session
        self.name = name
        self.base = base
        self.adapter = adapter
        self.prompt_format = prompt_format
        self.stop_ids = stop_ids
        self._notices = Notices(only_once=True)  # about its prompts

    @default_torch_modes()
    def sample(
        self,
        prompts: Sequence[PromptLike],
        n: int = 1,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        stop: str | Sequence[str] | None = None,
        env: str | Callable[[], Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        max_turns: int | None = None,
        max_seq_len: int | None = None,
        **flags: Any,
    ) -> list[Trajectory]:
        """Sample `n` responses to each prompt. A trajectory's `group` is the index of its prompt.

        A prompt is a text, a list of chat messages, or a list of token ids. The first two go into the chat template.
        A temperature of 0 decodes greedily, and leaves the random numbers of later calls unchanged.
        A response is finished once its text holds one of the `stop` strings, and that text then ends with it.

        With an `env` or `tools`, each trajectory is an `episode` of up to `max_turns` turns and `max_seq_len` tokens,
        and `max_new_tokens` bounds each turn. A prompt may then be a dictionary, which `reset` gets as its record.
        Other keywords are these flags of `rota train`: `reward_timeout`, `on_reward_error` and `lockstep`.
        """
        given = check_arguments(
            SampleArguments,
            n=n,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            stop=stop,
            env=env,
            tools=tools or None,
            max_turns=max_turns,
            max_seq_len=max_seq_len,
            **flags,
        )
        with naming_arguments(SampleArguments):
            rules = self._episode_rules(given)
        form = rules.form if rules else self.prompt_format
        spec = self.base.weights.spec
        encoded = read_prompts(prompts, form, spec, given.max_new_tokens, given.stop, takes_records=bool(env))
        check_prompts([prompt.record for prompt in encoded if prompt.record.instruction], form, self._notices)
        self._notices.log()
        self.session.require_same_on_all_ranks("prompts", [prompt.ids for prompt in encoded])
        sampling = Sampling(given.temperature, given.top_k, given.top_p, given.min_p) if given.temperature else None
        round_ = self.session.next_round() if sampling else 0
        with naming_arguments(EpisodeFlags):
            return self.annotate(self.generate(encoded, given.n, sampling, round_, rules), encoded, sampling, round_)

    @default_torch_modes()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Return a tensor for each trajectory with its actions' log-probabilities, at its sampling temperature."""
        self._require_policy("logprobs")
        trajectories = self._checked(trajectories)
        decoder = self._activate(trajectories)

        def read(hidden: Tensor, members: Sequence[Trajectory]) -> Tensor:
            return action_logprobs(decoder, hidden, members)

        return read_outputs(self.name, decoder, trajectories, read, self.session.context)

    @default_torch_modes()
    def values(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Return a tensor for each trajectory with the value head's estimate before each of its actions."""
        return self.read_value_head(self._checked(trajectories), "values")

    @default_torch_modes()
    def final_values(self, trajectories: Sequence[Trajectory]) -> list[float]:
        """Return the value of the state after each trajectory's last action, for `rota.advantages.gae`.

        It is 0, unless a limit has cut an environment's episode off, which would then have gone on to earn more.
        """
        limit = self.base.weights.spec.hard_context or None
        # An observation that the model has no positions for is read as far as it fits.
        states = [
            None if t.next_tokens is None else Transcript((t.tokens + t.next_tokens)[:limit], 1)
            for t in self._checked(trajectories)
        ]
        values = iter(self.read_value_head([state for state in states if state], "values"))
        return [next(values).item() if state else 0.0 for state in states]

    @default_torch_modes()
    def update(
        self,
        trajectories: Sequence[Trajectory],
        loss: Callable[[LossBatch], Tensor],
        lr: float,
        *,
        critic_lr: float | None = None,
        **columns: Column,
    ) -> dict[str, float]:
        """Take one AdamW step on the mean of `loss` over all actions, with the gradient clipped to `max_grad_norm`.

        A shared value head is trained at `critic_lr`, which defaults to `lr`. Its gradient is clipped by itself, and
        the result has that norm as `critic_grad_norm`. With an `lr` of 0, only the head is trained.

        Every other keyword is a column that the loss can read from its batch. It holds a number for each trajectory,
        or a tensor for each with one entry per action. If the loss fails, no weight is changed.

        The result has `loss`, `grad_norm`, `count` (of actions), `skipped`, and whatever the loss has logged. For
        sampled trajectories, `ratio_gap` and `max_ratio_gap` are the mean and the largest |probability ratio - 1|.
        """
        trajectories = self._checked(trajectories)
        if not callable(loss):
            raise RotaError(f"loss should be a function such as rota.losses.ppo_clip, but is {loss!r:.60}.")
        if settings := [name for name in columns if name in parameters_of(loss) and isinstance(columns[name], Real)]:
            raise RotaError(
                f"update's other keywords are columns, but {settings[0]} is a setting of the loss. Give the loss as "
                f"functools.partial({function_name(loss)}, {settings[0]}={columns[settings[0]]})."
            )
        if critic_lr is not None and not self.adapter.shared_head:
            raise RotaError("critic_lr is for a model that was loaded with value_head='shared'. Give this one only lr.")
        if not any(trajectory.num_actions for trajectory in trajectories):
            raise RotaError("There is nothing to train on, because none of the trajectories has an action.")
        # The first rank's columns count, in case a reward differs from rank to rank.
        flat_columns = self.session.mesh.on_lead(lambda: read_columns(columns, trajectories))
        self._note_length(trajectories)
        objective = ActionLoss(loss, trajectories, flat_columns)
        given = check_arguments(UpdateArguments, lr=lr, critic_lr=critic_lr)
        result = self.step(objective, objective.items, given.lr, given.critic_lr)
        metrics = result.metrics()
        if "ratio_gap" in result.terms:
            metrics["max_ratio_gap"] = result.terms["ratio_gap"].max().item()
        return metrics

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save a PEFT adapter with its tokenizer, or a whole Hugging Face model if all weights are trained.

        The folder must be new, empty, or hold an earlier save, which is replaced. The optimizer is not saved.
        """
        path = Path(folder).expanduser()
        weights = self.adapter.whole(keep=self.session.is_first_rank)
        if not weights.loras and not weights.body:
            raise RotaError(f"The {self.name} has no adapter, so there is nothing to save.")
        if not self.session.mesh.on_lead(lambda: all(t.isfinite().all() for t in weights.tensors().values())):
            raise RotaError(
                f"The {self.name} has weights that are not finite, and is not saved. Lower the learning rate."
            )
        if path.resolve() in self.session.base_folders:
            raise RotaError(f"{path} holds a base model that this session reads. Choose another folder.")
        prompting = {
            "system_prompt": self.prompt_format.system_prompt,
            "prompt_template": self.prompt_format.prompt_template,
            "chat_template_kwargs": self.prompt_format.template_kwargs,
            "allow_special_tokens": self.prompt_format.allow_special_tokens,
            "dtype": self.session.config.dtype,
            "quant_bits": self.session.config.quant_bits,
            "quant_group_size": self.session.config.quant_group_size,
        }
        provenance = Provenance(None, self.prompt_format, prompting, sorted(self.stop_ids))
        self.session.mesh.on_lead(lambda: save_model(path, weights, self.base.weights, provenance))

    # The methods below are for Rota's own commands, and are not part of the public API.

    def generate(
        self,
        prompts: Sequence[Prompt],
        n: int,
        sampling: Sampling | None,
        round_: int,
        rules: EpisodeRules | None = None,
        on_token: TokenListener | None = None,
    ) -> list[Trajectory]:
        """Return the tokens and log-probabilities of `n` responses to each prompt. `annotate` adds the rest."""
        self._require_policy("sample")
        if not prompts:
            return []
        session = self.session
        session.note_length(longest_sequence(prompts, rules))
        rows = min(len(prompts) * n, session.config.max_buffer_size)
        tokens = n * sum(prompt.max_new_tokens for prompt in prompts)
        with session.offloader.generating(self, rows, tokens) as decoder:
            rng_key = session.config.seed, round_
            tokenizer = self.prompt_format.tokenizer
            trajectories = generate(
                decoder, prompts, n, sampling, self.stop_ids, tokenizer, rng_key, session.context, rules, on_token
            )
        session.offloader.release_memory()
        return trajectories

    def annotate(
        self, trajectories: Sequence[Trajectory], prompts: Sequence[Prompt], sampling: Sampling | None, round_: int
    ) -> list[Trajectory]:
        """Give generated trajectories their text, group, temperature and round, none of which a checkpoint stores."""
        groups = [index * len(prompts) // len(trajectories) for index in range(len(trajectories))]
        return [
            replace(
                trajectory,
                text=self._text(trajectory, prompts[group].stop),
                group=group,
                temperature=sampling.temperature if sampling else 1.0,
                round=round_,
            )
            for trajectory, group in zip(trajectories, groups, strict=True)
        ]

    def logprobs_for_kl(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Return `logprobs`, with those of their `untruncated_tokens` as a second column if they have any."""
        if not all(t.untruncated_tokens for t in trajectories):
            return self.logprobs(trajectories)
        decoder = self._activate(trajectories)

        def read(hidden: Tensor, members: Sequence[Trajectory]) -> Tensor:
            untruncated = [token for t in members for token in t.untruncated_tokens or ()]
            return torch.stack([action_logprobs(decoder, hidden, members, other) for other in (None, untruncated)], 1)

        return read_outputs(self.name, decoder, trajectories, read, self.session.context)

    def read_value_head(self, items: Sequence[Readable], label: str = "score") -> list[Tensor]:
        """Return the value head's output at the read positions of each item. `label` names the progress bar."""
        if self.adapter.head is None:
            raise RotaError(
                "values needs a model that was loaded with value_head=True or 'shared', and this one was not."
            )
        decoder = self._activate(items)
        return read_outputs(label, decoder, items, lambda hidden, _: decoder.values(hidden), self.session.context)

    def step(
        self, objective: Objective[Item], minibatch: Sequence[Item], lr: float, critic_lr: float | None = None
    ) -> StepResult:
        raise RotaError(f"The {self.name} was loaded with trainable=False, so it cannot be updated.")

    def to(self, device: torch.device) -> None:
        self.adapter.to(device)

    def _text(self, trajectory: Trajectory, stop: Sequence[str]) -> str:
        """Return the text of a trajectory's last turn."""
        ids = trajectory.actions[sum(trajectory.turn_lengths[:-1]) :]
        return response_text(ids, self.prompt_format.tokenizer, self.stop_ids, stop)

    def _episode_rules(self, given: SampleArguments) -> EpisodeRules | None:
        if given.max_seq_len and not given.has_episodes:
            raise RotaError("max_seq_len bounds an episode, and does nothing without env or tools.")
        functions = load_episode_functions(given)
        form = self.prompt_format.with_tools(tool_schemas(functions["tools"]))
        weights = self.base.weights
        max_seq_len = min(given.max_seq_len or EPISODE_TOKENS + given.max_new_tokens, weights.spec.context)
        return make_rules(given, functions, form, weights.model_type, self.stop_ids, given.max_new_tokens, max_seq_len)

    def _activate(self, items: Sequence[Readable]) -> Decoder:
        self._note_length(items)
        return self.session.offloader.activate(self)

    def _note_length(self, items: Sequence[Readable]) -> None:
        self.session.note_length(max((len(item.inputs) for item in items), default=0))

    def _require_policy(self, method: str) -> None:
        if not self.adapter.is_policy:
            raise RotaError(
                f"{method} needs a model that was loaded with value_head=False or 'shared', and this one was not."
            )

    def _checked(self, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
        """Return the trajectories as a list, once it is clear that this model can read them."""
        if isinstance(trajectories, Trajectory):
            raise RotaError("trajectories should be a list. To use one trajectory, put it into a list.")
        trajectories = list(trajectories)
        spec = self.base.weights.spec
        for index, trajectory in enumerate(trajectories):
            where = f"trajectories[{index}]"
            if not isinstance(trajectory, Trajectory):
                raise RotaError(f"{where} should be a rota.Trajectory, but is {trajectory!r:.60}.")
            check_tokens(trajectory.tokens, spec.vocab_size, where)
            if spec.hard_context and len(trajectory.inputs) > spec.hard_context:
                raise RotaError(f"{where} is longer than the {spec.hard_context} positions that the {self.name} has.")
        self.session.require_same_on_all_ranks("trajectories", [t.tokens + t.action_mask for t in trajectories])
        return trajectories


class TrainableModel(Model):
    """A model with an optimizer, which leaves the device together with the adapter."""

    optimizer: AdapterOptimizer
    stays_on_device = False  # a trainer strategy has placed its weights, and would lose hold of them if they moved

    def step(
        self, objective: Objective[Item], minibatch: Sequence[Item], lr: float, critic_lr: float | None = None
    ) -> StepResult:
        """Take one optimizer step on any objective. A step whose gradient is not finite is skipped, with a warning."""
        self.optimizer.lr = lr
        self.optimizer.shared_head_lr = lr if critic_lr is None else critic_lr
        decoder = self.session.offloader.activate(self)
        with self.session.taking_a_step():
            result = optimizer_step(decoder, self.optimizer, objective, minibatch, self.session.context)
        if result.grad_norm is None:
            logger.warning(
                f"A step of the {self.name} was skipped, because the loss {objective.name} or its gradient was not "
                "finite. If this goes on, check the loss, lower the learning rate, or use a wider dtype."
            )
        return result

    def to(self, device: torch.device) -> None:
        if not self.stays_on_device:
            super().to(device)
            self.optimizer.to(device)
