"""How a flag is declared: with its default, its help text, its section of the help, and its rule for resuming."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

# Whether a flag may differ when a run resumes: never, if --allow_changes names it, or always.
OnResume = Literal["fixed", "changeable", "free"]


class Section(Enum):
    """The sections of --help, in their order."""

    MODELS = "The model"
    DATA = "Data and prompts"
    OUTPUT = "Output"
    REWARDS = "Rewards"
    REWARD_MODEL = "Rewards from a reward model"
    JUDGE = "Rewards from a judge"
    EPISODES = "Environments and tools"
    SAMPLING = "Sampling"
    ALGORITHM = "The algorithm"
    KL = "The KL penalty"
    CRITIC = "PPO's critic"
    LORA = "LoRA"
    OPTIMIZER = "The optimizer"
    RUN = "Running, stopping and resuming"
    HARDWARE = "Hardware, memory and speed"
    WORKERS = "Workers"
    COLOSSAL = "For those who move from ColossalChat"

    def flag(
        self,
        default: Any,
        description: str,
        on_resume: OnResume = "fixed",
        *,
        by_content: bool = False,
        repeatable: bool = False,
    ) -> Any:
        """Declare a flag of this section. A default of `...` makes it required.

        `by_content` marks an input such as a file. A resumed run compares what it holds, so the file itself may move.
        A `repeatable` flag that is given several times on the command line gets the list of its values.
        """
        rules: dict[str, Any] = {
            "section": self.name,
            "on_resume": on_resume,
            "by_content": by_content,
            "repeatable": repeatable,
        }
        return Field(default, description=description, json_schema_extra=rules)


class Flags(BaseModel):
    """A group of validated flags. A command's config inherits from the groups that it needs."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def changeable(cls) -> list[str]:
        """Return the flags that --allow_changes may name."""
        return sorted(name for name, field in cls.model_fields.items() if _rules(field)["on_resume"] == "changeable")

    @classmethod
    def compared_by_value(cls) -> list[str]:
        """Return the flags whose values a resumed run compares with those that it had before."""
        rules = {name: _rules(field) for name, field in cls.model_fields.items()}
        return [name for name, rule in rules.items() if rule["on_resume"] != "free" and not rule["by_content"]]

    def recorded(self) -> dict[str, Any]:
        """Return the flags as config.json holds them. Records and functions from Python can only be described."""
        return {name: _describe(value) for name, value in self}

    def was_given(self, flag: str) -> bool:
        return flag in self.model_fields_set

    def differs_from_default(self, flag: str) -> bool:
        return getattr(self, flag) != type(self).model_fields[flag].default

    def _refuse_without(self, needed: str, *flags: str) -> None:
        """Refuse each of the `flags` that is set although the flag `needed`, on which it depends, is not."""
        for flag in flags:
            if self.differs_from_default(flag) and not getattr(self, needed):
                raise ValueError(f"--{flag} does nothing without --{needed}. Give both or neither.")


def section_of(field: FieldInfo) -> Section:
    return Section[_rules(field)["section"]]


def is_free_on_resume(field: FieldInfo) -> bool:
    """Return whether a flag may change when a run resumes, because it does not decide what is learned."""
    return _rules(field)["on_resume"] == "free"


def is_repeatable(field: FieldInfo) -> bool:
    return _rules(field)["repeatable"]


def borrowed(kind: type[BaseModel], names: Iterable[str]) -> dict[str, Any]:
    """Return another command's flags, without its checks, in the form that `pydantic.create_model` takes."""
    return {name: (kind.model_fields[name].annotation, kind.model_fields[name]) for name in names}


def _describe(value: Any) -> Any:
    if isinstance(value, tuple):  # as a list, since it is compared with what was read back from JSON
        return list(map(_describe, value))
    if isinstance(value, list):
        return f"<{len(value)} records>"
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>" if callable(value) else value


def _rules(field: FieldInfo) -> dict[str, Any]:
    return cast("dict[str, Any]", field.json_schema_extra)
