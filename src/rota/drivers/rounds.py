"""One round of PPO, with the roles taking turns on the stage."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from rota.data.prompts import Prompt, Response
from rota.drivers.budgets import Workload, make_context
from rota.drivers.plan import Plan
from rota.drivers.troupe import build_troupe
from rota.generation.sampling import Sampling
from rota.model.decoder import Decoder
from rota.parallel.device import peak_memory_mb
from rota.parallel.mesh import Mesh
from rota.phases.evaluate import Evaluation, describe_answers, grade_answers
from rota.phases.reference import reference_logprobs
from rota.phases.sample import Sampler
from rota.phases.score import score_with_function, score_with_grader, score_with_model
from rota.phases.update import Minibatch, cut_minibatches, update_actor, update_critic
from rota.phases.values import estimate_values
from rota.ppo.advantages import make_experiences
from rota.ppo.records import Experience, Sample
from rota.ppo.rewards import RewardScale, on_last_token
from rota.report.metrics import Stopwatch, rollout_metrics
from rota.runtime.journal import Journal
from rota.runtime.roles import Learner
from rota.runtime.stage import Stage

Result = TypeVar("Result")


@dataclass(frozen=True)
class Round:
    responses: list[Response]
    experiences: list[Experience]
    rewards: list[float]  # each response's total, in the reward's own units and before the KL penalty
    metrics: dict[str, Any]


class Trainer:
    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        self.troupe = build_troupe(plan, mesh)
        self.stage = Stage(mesh.device)
        self.reward_scale = RewardScale()
        self._plan, self._mesh = plan, mesh
        self.context = make_context(Workload.of(plan), mesh)
        self._sampler = Sampler(plan.cast.tokenizer, plan.stop_ids, self.context)

    def play_round(self, number: int, prompts: Sequence[Prompt], journal: Journal | None = None) -> Round:
        """The advantages are fixed before either update, so the actor can train last and stay for the next round."""
        config, troupe = self._plan.config, self.troupe
        journal, watch = journal or Journal(), Stopwatch(self._mesh.device)

        def phase(name: str, work: Callable[..., Result], *arguments: Any) -> Result:
            return journal.phase(name, lambda: self._timed(watch, name, work, *arguments))

        def update(learner: Learner, work: Callable[..., Result], *arguments: Any) -> Result:
            name = f"update_{learner.name}"
            return journal.update(learner, self.reward_scale, lambda: self._timed(watch, name, work, *arguments))

        samples = phase("sample", self.sample, number, prompts)
        responses = self._sampler.responses(prompts, samples)
        references = phase("reference", self._reference_logprobs, samples, config.temperature)
        scores = phase("score", self._score, responses)
        if number == 1:
            self._fit_reward_scale(scores)
        scores = self._penalise_truncation(scores, responses)
        values = phase("values", self._estimate_values, samples)
        with watch.phase("advantages"):
            experiences = self._make_experiences(samples, references, scores, values)
            minibatches = cut_minibatches(experiences, config.max_batch_size, config.inner_epochs, config.seed, number)
        figures = update(troupe.critic, self._update_critic, minibatches)
        figures |= update(troupe.actor, self._update_actor, minibatches, number)

        rewards = [score.sum().item() for score in scores]
        costs = {
            "peak_memory_mb": round(max(self._mesh.gather(peak_memory_mb(self._mesh.device))), 1),
            "seconds": watch.seconds(),
        }
        return Round(responses, experiences, rewards, {**rollout_metrics(experiences, rewards), **figures, **costs})

    def sample(self, number: int, prompts: Sequence[Prompt]) -> list[Sample]:
        config = self._plan.config
        sampling, copies = Sampling(config.temperature, config.top_k, config.top_p), config.samples_per_prompt
        with self._generating(prompts, copies) as actor:
            return self._sampler.roll_out(actor, prompts, sampling, copies=copies, seed=config.seed, round_=number)

    def evaluate(self) -> Evaluation:
        plan = self._plan
        answerable = [prompt for prompt in plan.held_out if prompt.room > 0]
        with self._generating(answerable, copies=1) as actor:
            samples, responses = self._sampler.answer_greedily(actor, answerable)
        if plan.grades_held_out:
            return grade_answers(str(plan.config.task), plan.held_out, responses, self.context)
        references = self._reference_logprobs(samples, 1.0)
        can_score = plan.cast.reward_model or plan.reward_function
        scores = self._penalise_truncation(self._score(responses), responses) if can_score else None
        return describe_answers(plan.held_out, responses, samples, references, scores)

    def _timed(self, watch: Stopwatch, name: str, work: Callable[..., Result], *arguments: Any) -> Result:
        with watch.phase(name):
            result = work(*arguments)
            self.stage.tidy()
        return result

    def _reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
        return reference_logprobs(self.stage.place(self.troupe.reference), samples, temperature, self.context)

    def _estimate_values(self, samples: Sequence[Sample]) -> list[Tensor]:
        return estimate_values(self.stage.place(self.troupe.critic), samples, self.context)

    def _make_experiences(
        self, samples: Sequence[Sample], references: list[Tensor], scores: list[Tensor], values: list[Tensor]
    ) -> list[Experience]:
        config, scaled = self._plan.config, [self.reward_scale.apply(score) for score in scores]
        # Until the actor moves its KL is only rounding, which whitening would turn into a signal if there is no other.
        kl_coef = config.kl_coef if self.troupe.actor.optimizer.has_moved or self._plan.cast.reference else 0.0
        return make_experiences(
            samples, references, scaled, values, kl_coef=kl_coef, gamma=config.gamma, gae_lambda=config.gae_lambda
        )

    def _update_critic(self, minibatches: Sequence[Minibatch]) -> dict[str, float]:
        critic, value_clip = self.troupe.critic, self._plan.config.value_clip
        return update_critic(self.stage.place(critic), critic.optimizer, minibatches, value_clip, self.context)

    def _update_actor(self, minibatches: Sequence[Minibatch], number: int) -> dict[str, float]:
        actor, config = self.troupe.actor, self._plan.config
        actor.optimizer.lr = config.lr * (config.first_round_lr_scale if number == 1 else 1)
        return update_actor(
            self.stage.place(actor), actor.optimizer, minibatches, config.temperature, config.clip_range, self.context
        )

    @contextlib.contextmanager
    def _generating(self, prompts: Sequence[Prompt], copies: int) -> Iterator[Decoder]:
        rows = min(len(prompts) * copies, self.context.max_buffer_size)
        with self.stage.generating(self.troupe.actor, rows, copies * sum(prompt.room for prompt in prompts)) as actor:
            yield actor
        self.stage.tidy()

    def _score(self, responses: Sequence[Response]) -> list[Tensor]:
        plan = self._plan
        if plan.cast.reward_model and self.troupe.reward_model:
            model = self.stage.place(self.troupe.reward_model)
            return score_with_model(model, plan.cast.reward_model.reading, responses, self.context)
        if plan.reward_function:
            return score_with_function(plan.reward_function, responses, self.context)
        return score_with_grader(str(plan.config.task), responses, self.context)

    def _penalise_truncation(self, scores: Sequence[Tensor], responses: Sequence[Response]) -> list[Tensor]:
        penalty = self._plan.config.truncation_penalty
        return [s if r.finished else s - on_last_token(penalty, len(s)) for s, r in zip(scores, responses, strict=True)]

    def _fit_reward_scale(self, scores: Sequence[Tensor]) -> None:
        """A reward model's units are arbitrary. A critic that came with a head is taken to predict them."""
        if self.troupe.reward_model and self._plan.config.reward_scaling == "standard":
            self.reward_scale = RewardScale.fit(scores)
            if self._plan.cast.critic.adapter.head and (head := self.troupe.critic.adapter.head):
                head.rescale(self.reward_scale)
