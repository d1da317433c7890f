"""The functions that a run trains with: those of its row in the table of algorithms, or the user's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter

from torch import Tensor

from rota.algorithms import advantages, losses
from rota.algorithms.batch import LossBatch
from rota.algorithms.checked import call_loss
from rota.algorithms.kl import estimate_kl
from rota.config.train import FUNCTION_FLAGS, TrainConfig
from rota.config.values import KlEstimator
from rota.environments.rules import with_environment
from rota.errors import LossError, RotaError
from rota.functions import Function, check_signature, function_name, parameters_of
from rota.log import logger
from rota.user_code.loading import load_functions

# A loss or an advantage function gets these flags if it has parameters of the same names.
_FLAGS_AS_PARAMETERS = (
    *("clip_range", "clip_range_high", "value_clip"),
    *("gamma", "gae_lambda", "discount_by", "whiten_advantages", "scale_advantages"),
)


UserFunctions = Mapping[str, Sequence[Function]]  # by the flag that gives them


def load_user_functions(config: TrainConfig, flags: Iterable[str] = FUNCTION_FLAGS) -> UserFunctions:
    """Import the functions that these flags name, and check that a loss and an advantage function can be called."""
    functions = load_functions({flag: config.function_sources(flag) for flag in flags})
    if "env" in functions:
        functions = with_environment(functions, config)
    for loss in functions.get("loss_fn", ()):
        check_signature(with_flags(loss, config), "loss_fn", "NAME(batch), returning one loss for each action", None)
    for function in functions.get("advantage_fn", ()):
        offered = ["action_rewards", "values", "final_values"] if config.has_critic else ["action_rewards"]
        optional = {name: None for name in offered if name in parameters_of(function)}
        expected = f"NAME(trajectories, rewards), which may also take {', '.join(offered)}"
        check_signature(with_flags(function, config), "advantage_fn", expected, [], [], **optional)
    for function in (*functions.get("loss_fn", ()), *functions.get("advantage_fn", ())):
        _warn_of_flags_without_effect(function, config)
    built_in = getattr(advantages, config.algorithm_row.advantage_fn)
    if config.scale_advantages and not config.advantage_fn and "scale_advantages" not in parameters_of(built_in):
        raise RotaError(f"--scale_advantages is for algorithms that compare groups, and not for {config.algorithm}.")
    return functions


def choose_advantage_fn(config: TrainConfig, user_functions: UserFunctions) -> Function:
    if users := user_functions.get("advantage_fn"):
        return _with_changed_flags(users[0], config)
    return with_flags(getattr(advantages, config.algorithm_row.advantage_fn), config)


def choose_loss_fn(config: TrainConfig, user_functions: UserFunctions) -> Function:
    if users := user_functions.get("loss_fn"):
        return _with_changed_flags(users[0], config)
    return with_flags(getattr(losses, config.policy_loss_name), config)


def with_flags(function: Function, config: TrainConfig, flags: Iterable[str] = _FLAGS_AS_PARAMETERS) -> Function:
    """Give a function those of the flags that it has parameters for."""
    return partial(function, **{flag: _value_of(flag, config) for flag in flags if flag in parameters_of(function)})


def _with_changed_flags(function: Function, config: TrainConfig) -> Function:
    """Give a user's function its flags. A parameter's own default holds unless the flag is changed."""
    flags = [flag for flag in _FLAGS_AS_PARAMETERS if not _keeps_own_default(function, flag, config)]
    return with_flags(function, config, flags)


def _value_of(flag: str, config: TrainConfig) -> object:
    """Return a flag's value. A flag whose default is None gets the value that this stands for."""
    if flag == "clip_range_high":
        return config.clip_range_high or config.clip_range
    if flag == "scale_advantages":
        return config.scale_advantages or ("none" if config.algorithm == "rloo" else "group")
    return getattr(config, flag)


def _keeps_own_default(function: Function, flag: str, config: TrainConfig) -> bool:
    parameter = parameters_of(function).get(flag)
    return parameter is not None and parameter.default is not Parameter.empty and not config.differs_from_default(flag)


def _warn_of_flags_without_effect(function: Function, config: TrainConfig) -> None:
    for flag, parameter in parameters_of(function).items():
        is_given = flag in _FLAGS_AS_PARAMETERS and config.was_given(flag)
        if is_given and _keeps_own_default(function, flag, config) and parameter.default != _value_of(flag, config):
            logger.warning(
                f"{function_name(function)} keeps its own default {flag}={parameter.default!r}, because --{flag} is at "
                f"Rota's default of {_value_of(flag, config)}. Without a default, the parameter follows the flag."
            )


@dataclass(frozen=True)
class ActorLoss:
    """What the actor minimises: the policy loss, plus any KL penalty, minus any entropy bonus, times the weights."""

    policy_loss: Function
    kl_coef: float
    kl_estimator: KlEstimator
    entropy_coef: float
    clip_bounds: tuple[float, float]  # of the probability ratio, for a loss that logs no clip_fraction itself
    taken_names: frozenset[str]  # of the round's other metrics
    differs_from_reference: Callable[[], bool]  # asked at each step, since Adam would magnify a KL of rounding errors

    @property
    def __name__(self) -> str:
        return function_name(self.policy_loss)

    @property
    def is_zero_without_advantage(self) -> bool:
        return not (self.kl_coef or self.entropy_coef) and losses.is_zero_without_advantage(self.policy_loss)

    def __call__(self, batch: LossBatch) -> Tensor:
        loss = call_loss(self.policy_loss, batch, batch.logprobs)
        if taken := batch.metrics.keys() & self.taken_names:
            raise LossError(f"The loss {self.__name__} logs '{taken.pop()}', which is Rota's own. Choose another name.")
        if "clip_fraction" not in batch.metrics:
            ratio = losses.probability_ratio(batch)
            batch.log("clip_fraction", ratio != ratio.clamp(*self.clip_bounds))
        if self.kl_coef and self.differs_from_reference():
            loss = loss + self.kl_coef * estimate_kl(batch.logprobs - batch.reference_logprobs, self.kl_estimator)
        if self.entropy_coef:
            loss = loss - self.entropy_coef * batch.entropies
        return loss * batch.loss_weights


@dataclass(frozen=True)
class ActorCriticLoss:
    """What an actor with a shared value head minimises: `actor_loss + value_coef * value_loss`. It logs both terms.

    An action without an advantage still has a value loss, so no trajectory is skipped.
    """

    actor_loss: ActorLoss
    value_loss: Function
    value_coef: float

    @property
    def __name__(self) -> str:
        return function_name(self.actor_loss)

    def __call__(self, batch: LossBatch) -> Tensor:
        policy_loss = self.actor_loss(batch)
        value_loss = self.value_loss(batch)
        batch.log("policy_loss", policy_loss)
        batch.log("value_loss", value_loss)
        return policy_loss + self.value_coef * value_loss
