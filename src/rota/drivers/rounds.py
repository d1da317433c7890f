"""One round of PPO, with the roles taking turns on the stage."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rota.data.prompts import Prompt, Response
from rota.drivers.budgets import make_context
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
from rota.phases.update import cut_minibatches, update_actor, update_critic
from rota.phases.values import estimate_values
from rota.ppo.advantages import make_experiences
from rota.ppo.records import Experience, Sample
from rota.ppo.rewards import RewardScale, on_last_token
from rota.report.metrics import Stopwatch, rollout_metrics
from rota.runtime.roles import Role
from rota.runtime.stage import Stage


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
        self.context = make_context(plan, mesh)
        self._sampler = Sampler(plan.cast.tokenizer, plan.stop_ids, self.context)

    def play_round(self, number: int, prompts: Sequence[Prompt]) -> Round:
        """The advantages are fixed before either update, so the actor can train last and stay for the next round."""
        config, troupe, context = self._plan.config, self.troupe, self.context
        watch = Stopwatch(self._mesh.device)
        troupe.actor.optimizer.lr = config.lr * (config.first_round_lr_scale if number == 1 else 1)
        # Until the actor moves its KL is only rounding, which whitening would turn into a signal if there is no other.
        kl_coef = config.kl_coef if troupe.actor.optimizer.has_moved else 0.0

        with watch.phase("sample"):
            samples, responses = self.sample(number, prompts)
        with self._turn(watch, "reference", troupe.reference) as reference:
            references = reference_logprobs(reference, samples, config.temperature, context)
        with watch.phase("score"):
            scores = self._score(responses)
            if number == 1:
                self._fit_reward_scale(scores)
            scores = self._penalise_truncation(scores, responses)
            self.stage.tidy()
        with self._turn(watch, "values", troupe.critic) as critic:
            values = estimate_values(critic, samples, context)
        with watch.phase("advantages"):
            scaled = [self.reward_scale.apply(score) for score in scores]
            experiences = make_experiences(
                samples,
                references,
                scaled,
                values,
                kl_coef=kl_coef,
                gamma=config.gamma,
                gae_lambda=config.gae_lambda,
            )
            minibatches = cut_minibatches(experiences, config.max_batch_size, config.inner_epochs, config.seed, number)
        with self._turn(watch, "update_critic", troupe.critic) as critic:
            figures = update_critic(critic, troupe.critic.optimizer, minibatches, config.value_clip, context)
        with self._turn(watch, "update_actor", troupe.actor) as actor:
            figures |= update_actor(
                actor, troupe.actor.optimizer, minibatches, config.temperature, config.clip_range, context
            )

        rewards = [score.sum().item() for score in scores]
        costs = {
            "peak_memory_mb": round(max(self._mesh.gather(peak_memory_mb(self._mesh.device))), 1),
            "seconds": watch.seconds(),
        }
        return Round(responses, experiences, rewards, {**rollout_metrics(experiences, rewards), **figures, **costs})

    def sample(self, number: int, prompts: Sequence[Prompt]) -> tuple[list[Sample], list[Response]]:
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
            return grade_answers(str(plan.config.task), plan.held_out, responses)
        references = reference_logprobs(self.stage.place(self.troupe.reference), samples, 1.0, self.context)
        can_score = plan.cast.reward_model or plan.reward_function
        scores = self._penalise_truncation(self._score(responses), responses) if can_score else None
        return describe_answers(plan.held_out, responses, samples, references, scores)

    @contextlib.contextmanager
    def _turn(self, watch: Stopwatch, phase: str, role: Role) -> Iterator[Decoder]:
        with watch.phase(phase):
            yield self.stage.place(role)
            self.stage.tidy()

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
