"""The flags that say where rewards come from."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from rota.config.flags import Flags, Section
from rota.config.groups.episodes import EpisodeFlags
from rota.config.groups.judge import JudgeFlags
from rota.config.values import (
    Count,
    Factor,
    Function,
    FunctionSources,
    Lowercase,
    NonNegativeFactor,
    PathText,
    Pooling,
    Task,
    Weights,
)


class GraderFlags(Flags):
    """The grader, and the labels that it compares answers with."""

    task: Task | None = Section.REWARDS.flag(
        None,
        "The grader that compares answers with labels: gsm8k, svamp or asdiv (the final number), math (the last box), "
        "mmlu, arc, csqa or agieval (a choice letter), bbh (by the label's kind), or exact (the text).",
    )
    label_key: str | None = Section.DATA.flag(
        None,
        "The field that holds the label. Default: label, answer, answerKey, reward_model.ground_truth, final_answer, "
        "solution, target, ground_truth, answers or golden_answers.",
        by_content=True,
    )
    skip_bad_labels: bool = Section.DATA.flag(
        False,
        "Leave out the records whose labels are missing or cannot be read by the grader, and name them in a warning.",
        by_content=True,
    )


class RewardFlags(EpisodeFlags, JudgeFlags, GraderFlags):
    """The sources of reward, and their weights."""

    reward_fn: FunctionSources | None = Section.REWARDS.flag(
        None,
        "FILE.py:NAME or MODULE:NAME, or several with commas. Each returns one number per response, and is called as "
        "NAME(prompts, responses, records), or as in TRL as NAME(prompts, completions, **columns).",
        "changeable",
        by_content=True,
        repeatable=True,
    )
    reward_model_ckpt_dir: PathText | None = Section.REWARDS.flag(
        None,
        "A reward model: one from `rota reward`, Meta shards with a v_head, or any Hugging Face sequence classifier. "
        "Default: the reward is --reward_fn, else the grader of --task.",
        by_content=True,
    )
    reward_model_config_file: PathText | None = Section.REWARDS.flag(
        None, "The reward model's params.json or config.json. Default: the one beside the weights.", by_content=True
    )
    reward_pooling: Annotated[Pooling, Lowercase] | None = Section.REWARDS.flag(
        None,
        "How a reward model's token scores become a reward: last, mean, or dense (each token gets its own). "
        "Default: as it was trained, which is mean for Meta shards and last for Hugging Face models.",
    )
    reward_label: Annotated[str, BeforeValidator(str)] | None = Section.REWARDS.flag(
        None, "For a classifier with several classes: the name or number of the one whose probability is the reward."
    )
    reward_model_weight: Factor = Section.REWARDS.flag(
        1.0, "The reward model's weight in the sum of rewards.", "changeable"
    )
    reward_fn_weight: Weights = Section.REWARDS.flag(
        1.0, "Each reward function's weight in the sum of rewards, as in 1,0.5.", "changeable", repeatable=True
    )
    env_weight: Factor = Section.REWARDS.flag(1.0, "The environment's weight in the sum of rewards.", "changeable")
    grader_weight: Factor | None = Section.REWARDS.flag(
        None, "The grader's weight in the sum of rewards. Default: 1 if it is the only source, else 0.", "changeable"
    )
    reward_scaling: Annotated[Literal["standard", "none"], Lowercase] = Section.REWARDS.flag(
        "standard",
        "standard shifts and scales a reward model's scores to mean 0 and deviation 1, as measured in the "
        "first round, and the critic's head with them; none leaves both alone.",
    )
    truncation_penalty: NonNegativeFactor = Section.REWARDS.flag(
        0.0, "Taken off the score of a response that was cut off.", "changeable"
    )
    overlong_buffer: Count | None = Section.REWARDS.flag(
        None,
        "Penalise a response that comes within this many tokens of the length limit, by up to 1 at the limit, as DAPO "
        "does. Default: no such penalty.",
        "changeable",
    )

    @property
    def reward_functions(self) -> tuple[str | Function, ...]:
        return self.function_sources("reward_fn")

    @property
    def reward_weights(self) -> list[tuple[str, float]]:
        """The kind and the weight of each source, in the order in which they score. One of weight 0 is only logged."""
        weights = [("model", self.reward_model_weight)] if self.reward_model_ckpt_dir else []
        given = self.reward_fn_weight
        of_functions = given if isinstance(given, tuple) else [given] * len(self.reward_functions)
        weights += [("function", weight) for weight in of_functions]
        if self.env:
            weights.append(("env", self.env_weight))
        if self.grader_weight:
            weights.append(("grader", self.grader_weight))
        elif self.task and self.grader_weight is None and not (weights or self.judge_url):
            weights.append(("grader", 1.0))
        if self.judge_url:  # last, so that no request is paid for before another source fails
            weights.append(("judge", self.judge_weight))
        return weights

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        for_a_model = "reward_model_config_file", "reward_pooling", "reward_label", "reward_model_weight"
        self._refuse_without("reward_model_ckpt_dir", *for_a_model)
        self._refuse_without("reward_fn", "reward_fn_weight")
        self._refuse_without("env", "env_weight")
        self._refuse_without("task", "grader_weight", "skip_bad_labels")
        count = len(self.reward_fn_weight) if isinstance(self.reward_fn_weight, tuple) else 1
        if self.differs_from_default("reward_fn_weight") and count != len(self.reward_functions):
            raise ValueError(
                f"--reward_fn_weight has {count} weight(s) for {len(self.reward_functions)} reward function(s). "
                "Give one for each."
            )
        if not self.reward_weights and not self.task:
            raise ValueError(
                "There is no source of reward. Give --task, --reward_fn, --env, --judge_url or --reward_model_ckpt_dir."
            )
        if not any(weight for _, weight in self.reward_weights):
            raise ValueError("Every source of reward has the weight 0. Give one of them another.")
        return self
