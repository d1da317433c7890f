"""Building the list of rewards that the flags ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

from rota.config.groups.reward import RewardFlags
from rota.data.prompts import PromptFormat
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
from rota.rewards.judge_prompt import JudgePrompt
from rota.rewards.loading import ClassifierSource, RewardModelSource
from rota.rewards.model import ModelReward
from rota.rewards.reward import KINDS, Reward
from rota.rewards.teacher import TeacherReward
from rota.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class RewardSources:
    """All that the rewards are built from. It has been opened and checked, but no weights are loaded yet."""

    flags: RewardFlags
    prompt_format: PromptFormat  # of the policy
    functions: Sequence[Function]
    columns: Sequence[str]  # the names of the records' fields
    judge_prompt: JudgePrompt | None
    reward_model: RewardModelSource | ClassifierSource | None
    teacher: Checkpoint | None = None
    # A function can read these from its `trainer_state`. The defaults are for an evaluation outside any run.
    total_rounds: int = 1
    rounds_per_epoch: int = 1


def build_rewards(sources: RewardSources, session: Session) -> list[Reward]:
    """Return the rewards in the order in which they score."""
    flags = sources.flags
    timeout = flags.reward_timeout
    skips = flags.on_reward_error == "skip"
    settings = FunctionSettings(sources.columns, sources.total_rounds, sources.rounds_per_epoch, timeout, skips)
    named = zip(reward_names(flags.reward_functions), sources.functions, strict=True)
    rewards: list[Reward] = []
    for kind, weight in flags.reward_weights:
        if kind == "function":
            name, function = next(named)
            rewards.append(FunctionReward(name, weight, function, settings, session.context))
        elif kind == "grader":
            rewards.append(GraderReward(kind, weight, str(flags.task), session.context))
        elif kind == "judge":
            assert sources.judge_prompt is not None
            rewards.append(JudgeReward(kind, weight, flags, sources.judge_prompt, timeout, skips, session.context))
        elif kind == "env":
            rewards.append(EnvironmentReward(kind, weight))
        elif kind == "teacher":
            rewards.append(_teacher(weight, sources, session))
        else:
            rewards.append(_reward_model(weight, sources, session))
    return rewards


def reward_names(sources: Sequence[str | Function]) -> list[str]:
    """Return the name under which each function is logged. One that is taken gets a number, as in `length_2`."""
    names: list[str] = []
    for source in sources:
        own = source.rpartition(":")[2] if isinstance(source, str) else function_name(source).strip("<>")
        candidates = own, *(f"{own}_{number}" for number in range(2, len(sources) + 2))
        names.append(next(name for name in candidates if name not in (*names, *KINDS, "mean", "std")))
    return names


def _teacher(weight: float, sources: RewardSources, session: Session) -> Reward:
    checkpoint = sources.teacher
    assert checkpoint is not None
    model = session.add_frozen("teacher", checkpoint.base, checkpoint.adapter.as_policy(), sources.prompt_format, ())
    return TeacherReward("teacher", weight, model)


def _reward_model(weight: float, sources: RewardSources, session: Session) -> Reward:
    source = sources.reward_model
    assert source is not None
    if isinstance(source, ClassifierSource):
        hosted = TransformersModel(source.classifier, DTYPES[session.dtype])
        return ClassifierReward("model", weight, hosted, source.reading, session)
    checkpoint = source.checkpoint
    model = session.add_frozen("reward model", checkpoint.base, scorer_weights(checkpoint), sources.prompt_format, ())
    return ModelReward("model", weight, model, source.reading)
