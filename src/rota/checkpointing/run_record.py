"""state/run.json: what a run is, so that a later command can tell whether it is the same one."""

from datetime import date
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from rota.run_dir import atomic
from rota.run_dir.manifest import read_versioned

_FILE = "run.json"


class RunRecord(BaseModel):
    """The settings and inputs that decide a run's result. The names of its fields are the file's keys."""

    model_config = ConfigDict(frozen=True)

    format_version: int = 2  # since 2, the metrics are in history.jsonl and not in each round
    run_id: str
    command: str = "train"  # also if it runs detached; or else sft, reward or dpo
    today: date  # for chat templates that write the date
    prompt_rules: int = 1  # see PROMPT_RULES
    revisions: dict[str, str]  # of the hub's models
    settings: dict[str, Any]  # each flag that alters the result
    contents: dict[str, str]  # for each flag that names an input, a digest of what was read
    # Whether the run was last stopped by that function of the user's, which may then be mended before it resumes.
    reward_fn_failed: bool = False
    advantage_fn_failed: bool = False
    loss_fn_failed: bool = False
    env_failed: bool = False

    @classmethod
    def read(cls, state_dir: Path) -> Self | None:
        return read_versioned(cls, state_dir / _FILE)

    def write(self, state_dir: Path) -> None:
        atomic.write_lines(state_dir / _FILE, [self.model_dump_json(indent=2)])

    def after_failure_of(self, flag: str) -> Self:
        return self.model_copy(update={f"{flag}_failed": True})

    def has_failed(self, flag: str) -> bool:
        return getattr(self, f"{flag}_failed", False)  # a tool never stops a run

    def changes_since(self, earlier: Self) -> dict[str, str]:
        """Return a sentence for each flag that differs. A setting that only one of the two has is no change."""
        changes = {
            flag: f"--{flag} was {earlier.settings[flag]!r:.80} and is now {value!r:.80}"
            for flag, value in self.settings.items()
            if earlier.settings.get(flag, value) != value
        }
        for flag in sorted(self.contents.keys() | earlier.contents.keys()):
            before = earlier.contents.get(flag)
            now = self.contents.get(flag)
            if before != now and not (flag == "critic_ckpt_dir" and "critic" in changes):  # which explains it
                how = "was not given" if not before else "is no longer given" if not now else "has other content"
                changes[flag] = f"--{flag} {how}"
        return changes
