"""The flags that say where rewards come from."""

from typing import Annotated, Self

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
        "The built-in grader that compares each answer with its record's label. gsm8k, svamp and asdiv compare the "
        "final number. math compares the last boxed expression. mmlu, arc, csqa and agieval compare the letter of a "
        "choice. bbh adapts to the kind of label, and exact compares the text.",
    )
    label_key: str | None = Section.DATA.flag(
        None,
        "The field of a record that holds its label, which is the right answer. Default: label, answer, answerKey, "
        "reward_model.ground_truth, final_answer, solution, target, ground_truth, answers or golden_answers.",
        by_content=True,
    )
    skip_bad_labels: bool = Section.DATA.flag(
        False,
        "Leave out each record whose label is missing or cannot be read by the grader, and list those records in a "
        "warning. Otherwise such a record is an error.",
        by_content=True,
    )


class RewardFlags(EpisodeFlags, JudgeFlags, GraderFlags):
    """The sources of reward, and their weights."""

    reward_fn: FunctionSources | None = Section.REWARDS.flag(
        None,
        "Your reward function, as FILE.py:NAME or MODULE:NAME. Separate several with commas. Each returns one "
        "number for each response. It is called as in TRL, as NAME(prompts, completions, **columns), or as "
        "NAME(prompts, responses, records).",
        "changeable",
        by_content=True,
        repeatable=True,
    )
    reward_model_ckpt_dir: PathText | None = Section.REWARD_MODEL.flag(
        None,
        "A reward model. Give a checkpoint from `rota reward`, any Hugging Face sequence classifier, or shards in "
        "Meta's format that have a v_head. Default: no reward model.",
        by_content=True,
    )
    reward_model_config_file: PathText | None = Section.REWARD_MODEL.flag(
        None, "The reward model's config.json or params.json. Default: the file beside the weights.", by_content=True
    )
    reward_pooling: Annotated[Pooling, Lowercase] | None = Section.REWARD_MODEL.flag(
        None,
        "How the reward model's scores for the tokens become a reward. last takes the last token's score, mean "
        "takes their mean, and dense gives each token its own score. Default: the way the model was trained, which "
        "is last for Hugging Face models and mean for Meta's format.",
    )
    reward_label: Annotated[str, BeforeValidator(str)] | None = Section.REWARD_MODEL.flag(
        None,
        "If the reward model is a classifier with several classes, the reward is the probability of this class. "
        "Give its name or its number.",
    )
    reward_model_weight: Factor = Section.REWARD_MODEL.flag(
        1.0, "The reward model's weight in the sum of rewards.", "changeable"
    )
    reward_fn_weight: Weights = Section.REWARDS.flag(
        1.0, "The weight of each reward function in the sum of rewards, as in 1,0.5.", "changeable", repeatable=True
    )
    env_weight: Factor = Section.REWARDS.flag(1.0, "The environment's weight in the sum of rewards.", "changeable")
    grader_weight: Factor | None = Section.REWARDS.flag(
        None,
        "The grader's weight in the sum of rewards. Default: 1 if there is no other source of reward. Otherwise it "
        "is 0, and the grader is used only for evaluation.",
        "changeable",
    )
    truncation_penalty: NonNegativeFactor = Section.REWARDS.flag(
        0.0, "This is subtracted from the reward of a response that was cut off at the length limit.", "changeable"
    )
    overlong_buffer: Count | None = Section.REWARDS.flag(
        None,
        "Penalise a response that ends within this many tokens of the length limit, as DAPO does. The penalty rises "
        "from 0 to 1 at the limit. Default: no such penalty.",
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
