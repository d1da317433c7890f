"""The list of a run's rewards, built from its plan."""

from collections.abc import Sequence

from rota.engine.loading import scorer_weights
from rota.engine.session import Session
from rota.engine.transformers_model import TransformersModel
from rota.functions import Function, function_name
from rota.parallel.device import DTYPES
from rota.rewards.classifier import ClassifierReward
from rota.rewards.environment import EnvironmentReward
from rota.rewards.function import FunctionReward, FunctionSettings
from rota.rewards.grading import GraderReward
from rota.rewards.judge import JudgeReward
from rota.rewards.model import ModelReward
from rota.rewards.reward import KINDS, Reward
from rota.rewards.teacher import TeacherReward
from rota.trainer.plan import Plan


def build_rewards(plan: Plan, session: Session) -> list[Reward]:
    """Return the rewards in the order in which they score."""
    config = plan.config
    skips = config.on_reward_error == "skip"
    settings = FunctionSettings(plan.columns, plan.total_rounds, plan.rounds_per_epoch, config.reward_timeout, skips)
    functions = plan.functions["reward_fn"]
    named = zip(reward_names(config.reward_functions), functions, strict=True)
    rewards: list[Reward] = []
    for kind, weight in config.reward_weights:
        if kind == "function":
            name, function = next(named)
            rewards.append(FunctionReward(name, weight, function, settings, session.context))
        elif kind == "grader":
            rewards.append(GraderReward(kind, weight, str(config.task), session.context))
        elif kind == "judge":
            assert plan.judge_prompt is not None
            timeout = config.reward_timeout
            rewards.append(JudgeReward(kind, weight, config, plan.judge_prompt, timeout, skips, session.context))
        elif kind == "env":
            rewards.append(EnvironmentReward(kind, weight))
        elif kind == "teacher":
            rewards.append(_teacher(weight, plan, session))
        else:
            rewards.append(_reward_model(weight, plan, session))
    return rewards


def reward_names(sources: Sequence[str | Function]) -> list[str]:
    """Return the name under which each function is logged. One that is taken gets a number, as in `length_2`."""
    names: list[str] = []
    for source in sources:
        own = source.rpartition(":")[2] if isinstance(source, str) else function_name(source).strip("<>")
        candidates = own, *(f"{own}_{number}" for number in range(2, len(sources) + 2))
        names.append(next(name for name in candidates if name not in (*names, *KINDS, "mean", "std")))
    return names


def _teacher(weight: float, plan: Plan, session: Session) -> Reward:
    checkpoint = plan.sources.teacher
    assert checkpoint is not None
    model = session.add_frozen("teacher", checkpoint.base, checkpoint.adapter.as_policy(), plan.prompt_format, ())
    return TeacherReward("teacher", weight, model)


def _reward_model(weight: float, plan: Plan, session: Session) -> Reward:
    if classifier := plan.sources.classifier:
        hosted = TransformersModel(classifier.classifier, DTYPES[plan.dtype])
        return ClassifierReward("model", weight, hosted, classifier.reading, session)
    source = plan.sources.reward_model
    assert source is not None
    checkpoint = source.checkpoint
    model = session.add_frozen("reward model", checkpoint.base, scorer_weights(checkpoint), plan.prompt_format, ())
    return ModelReward("model", weight, model, source.reading)
