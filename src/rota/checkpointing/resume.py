"""Deciding whether a command starts a run or resumes one, and refusing settings that would make it another run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Protocol

from rota.checkpointing.run_record import RunRecord
from rota.checkpointing.serialization import Progress
from rota.checkpointing.state import SavedState
from rota.config.groups.episodes import EPISODE_FLAGS
from rota.config.groups.run import RunFlags
from rota.config.train import FUNCTION_FLAGS, TrainConfig
from rota.engine.loading import Pins
from rota.engine.saving import Provenance
from rota.errors import RotaError
from rota.run_dir.paths import METRICS_FILE, RunPaths
from rota.user_code.loading import source_file


class RunPlan(Protocol):
    """What the plan of any kind of run tells the checkpoint manager."""

    @property
    def config(self) -> RunFlags: ...

    @property
    def paths(self) -> RunPaths: ...

    @property
    def pins(self) -> Pins: ...

    @property
    def rounds_per_epoch(self) -> int: ...

    @property
    def total_rounds(self) -> int: ...

    @property
    def save_every(self) -> int | timedelta:
        """The rounds, or the time, between two saves."""

    def settings(self) -> dict[str, Any]:
        """Return the flags with their defaults settled, as config.json holds them."""

    def run_record(self) -> RunRecord:
        """Return the record that the plan would have as a new run."""

    def provenance(self, run_id: str) -> Provenance:
        """Return what every checkpoint of the run records about its training."""


@dataclass(frozen=True)
class Start:
    """Where a command starts: at the beginning, or after the saved rounds of the run in its folder."""

    record: RunRecord
    progress: Progress
    changes: dict[str, str]  # the differences from the saved run, all of which are allowed
    is_new: bool
    kept: tuple[str, ...] = ()  # the saved phases of the unfinished round that are still valid


def find_start(plan: RunPlan) -> Start:
    """Compare the plan with any run in its folder, and refuse changes that are not allowed. Nothing is written."""
    config = plan.config
    log_dir = plan.paths.log_dir
    state = SavedState.of(plan.paths)
    record = plan.run_record()
    earlier = RunRecord.read(state.folder)
    plan.paths.check(earlier.run_id if earlier else None, math.ceil(plan.total_rounds / plan.rounds_per_epoch))
    if earlier is None:
        return Start(record, Progress(), {}, is_new=True)

    # A run that is older than a flag ran as its default does.
    defaults = {flag: field.default for flag, field in type(config).model_fields.items() if not field.is_required()}
    changes = record.changes_since(earlier.model_copy(update={"settings": defaults | earlier.settings}))
    # With another algorithm or kind of critic a run has other models, and is not damaged for lacking one.
    progress = (SavedState(state.folder, ()) if changes.keys() & {"algorithm", "critic"} else state).progress()
    if progress.given_kl_coef is None:  # format version 1 does not store it
        progress = replace(progress, given_kl_coef=earlier.settings.get("kl_coef"))
    logged = (log_dir / METRICS_FILE).read_bytes().count(b"\n") if (log_dir / METRICS_FILE).exists() else 0
    if logged and not progress.rounds:
        raise RotaError(
            f"{log_dir} has logged {logged} round(s), but {state.folder} holds none, so the run cannot resume. "
            f"Restore that folder, or choose another --{plan.paths.flag}."
        )
    record = record.model_copy(update={"run_id": earlier.run_id})
    if changes and not state.has_work():
        return Start(record, progress, {}, is_new=True)

    if refused := [flag for flag in changes if flag not in _allowed_changes(config, earlier)]:
        override = f", or add --allow_changes {','.join(changes)}" if set(refused) <= set(config.changeable()) else ""
        raise RotaError(
            f"{log_dir} holds a run with other settings: {'; '.join(changes[flag] for flag in refused)}. "
            f"Put that back to resume it, or choose another --{plan.paths.flag}{override}."
        )
    if config.max_rounds and progress.rounds > config.max_rounds:
        raise RotaError(
            f"--max_rounds is {config.max_rounds}, but the run in {log_dir} has reached round {progress.rounds}. "
            f"Raise it, or choose another --{plan.paths.flag}."
        )
    if progress.rounds > plan.total_rounds:
        raise RotaError(
            f"--epochs is {config.epochs}, but the run in {log_dir} has reached epoch "
            f"{progress.metrics[-1]['epoch']}. Raise it, or choose another --{plan.paths.flag}."
        )
    kept = _still_valid(state.phases(progress.rounds + 1), changes, record)
    return Start(record, progress, changes, is_new=False, kept=kept)


def describe_start(start: Start, plan: RunPlan) -> str:
    """Return the line that tells the user where the run starts."""
    rounds = start.progress.rounds
    if rounds == plan.total_rounds:
        limit = "max_rounds" if rounds == plan.config.max_rounds else "epochs"
        return f"start   the run has finished its {rounds} round(s); a higher --{limit} extends it"
    if not SavedState.of(plan.paths).has_work():
        return "start   a new run"
    phases = f", and keeping these phases: {', '.join(start.kept)}" if start.kept else ""
    return "; ".join([f"start   resuming at round {rounds + 1}{phases}", *start.changes.values()])


def _allowed_changes(config: RunFlags, earlier: RunRecord) -> set[str]:
    """Return the flags of --allow_changes, and those of the functions that may have been mended after a failure."""
    flags = dict(config)
    allowed = set(config.allow_changes or ())
    if "lr" in allowed and flags.get("critic_lr") is None:  # it follows --lr
        allowed.add("critic_lr")
    if not isinstance(config, TrainConfig):
        return allowed
    # A function is compared by the source of its whole file, so mending one changes all that share its file.
    files = {flag: set(map(source_file, config.function_sources(flag))) - {None} for flag in FUNCTION_FLAGS}
    for failed in filter(earlier.has_failed, FUNCTION_FLAGS):
        allowed |= {failed, *(flag for flag in FUNCTION_FLAGS if files[flag] & files[failed])}
    return allowed


def _still_valid(phases: list[str], changes: Mapping[str, str], record: RunRecord) -> tuple[str, ...]:
    """Return the saved phases that the changes leave valid. All others need the samples."""
    if "sample" not in phases or changes.keys() & set(EPISODE_FLAGS):
        return ()
    if not changes:
        return tuple(phases)
    valid = {"sample"}
    if changes.keys() <= set(FUNCTION_FLAGS):
        valid.add("reference")
        if "reward_fn" not in changes:
            valid |= {phase for phase in phases if phase.startswith(("sample", "reference", "score", "values"))}
        elif record.contents.keys() & {"reward_model_ckpt_dir", "teacher_ckpt_dir"}:
            valid.add("score")  # that model scores first
    return tuple(phase for phase in phases if phase in valid)
