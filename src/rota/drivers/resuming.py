"""Whether a command starts a run or goes on with one, and refusing one that would make it another run."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rota.config.values import CHANGEABLE
from rota.data.prompts import Prompt
from rota.data.tokenizers import Tokenizer
from rota.drivers.plan import Plan
from rota.errors import RotaError
from rota.runtime.run_paths import METRICS_FILE
from rota.runtime.run_record import RunRecord
from rota.runtime.state import Progress, SavedState
from rota.tasks.custom import describe_reward_function
from rota.weights.checkpoint import Checkpoint

# Every other flag alters the result, so a new flag is guarded unless it is listed here.
_WITHOUT_EFFECT = {
    *("log_dir", "actor_save_dir", "critic_save_dir", "epochs", "max_time", "keep_last", "allow_changes"),
    *("max_buffer_size", "max_micro_tokens", "max_cache_tokens", "recompute"),
    *("tensor_parallel_size", "device", "cuda_graphs", "overlap_uploads"),
}
# What these lead to is compared, and not their values: a run's inputs may move.
_BY_CONTENT = {
    *("actor_ckpt_dir", "critic_ckpt_dir", "reward_model_ckpt_dir", "tokenizer_path", "chat_template", "reward_fn"),
    *("actor_config_file", "critic_config_file", "reward_model_config_file"),
    *("train_file", "label_file", "prompt_key", "label_key"),
    *("reference_ckpt_dir", "initial_model_quant_ckpt"),
}


@dataclass(frozen=True)
class Start:
    record: RunRecord
    progress: Progress
    changes: dict[str, str]  # those that were allowed
    is_new: bool

    def keeps(self, phase: str) -> bool:
        """Of the unfinished round's phases, only the samples outlast a change."""
        return phase == "sample" or not self.changes


def describe(plan: Plan) -> RunRecord:
    """The plan as a new run."""
    config, cast = plan.config, plan.cast
    settings = {flag: value for flag, value in plan.settings().items() if flag not in _WITHOUT_EFFECT | _BY_CONTENT}
    fresh_rank = None if cast.actor.adapter.loras and cast.critic.adapter.loras else config.lora_rank
    settings |= {"lora_rank": fresh_rank, "lora_alpha": config.lora_alpha if config.lora_alpha != fresh_rank else None}
    contents = {
        "actor_ckpt_dir": _digest([sorted(plan.stop_ids), *_model(cast.actor)]),
        "critic_ckpt_dir": _digest(_model(cast.critic)),
        "tokenizer_path": _digest(_tokenizer(cast.tokenizer)),
        "chat_template": _digest([plan.prompt_format.chat_template]),
        "train_file": _digest(_records(plan.training_set, with_fields=False)),
    }
    if plan.held_out:
        contents["label_file"] = _digest(_records(plan.held_out, with_fields=False))
    if reward_model := cast.reward_model:
        reading = [reward_model.tokenizer.chat_template, *_tokenizer(reward_model.tokenizer)]
        contents["reward_model_ckpt_dir"] = _digest([*reading, *_model(reward_model.checkpoint)])
    if cast.reference:
        flag = "initial_model_quant_ckpt" if config.initial_model_quant_ckpt else "reference_ckpt_dir"
        contents[flag] = _digest(_model(cast.reference))
    if config.reward_fn:
        contents["reward_fn"] = _digest([describe_reward_function(config.reward_fn)])
        settings["train_file"] = f"fields {_digest(_records(plan.training_set, with_fields=True))[:16]}"  # it reads all
    return RunRecord(
        run_id=uuid.uuid4().hex,
        today=plan.pins.today,
        revisions=plan.pins.locator.revisions,
        settings=settings,
        contents=contents,
    )


def find_start(plan: Plan, record: RunRecord) -> Start:
    """`record` is the plan's own. Nothing is written."""
    config, log_dir, state = plan.config, plan.paths.log_dir, SavedState(plan.paths.state_dir)
    earlier = RunRecord.read(state.folder)
    plan.paths.check(earlier.run_id if earlier else None, config.epochs)
    if earlier is None:
        return Start(record, Progress(), {}, is_new=True)
    progress, changes = state.progress(), record.changes_since(earlier)
    logged = (log_dir / METRICS_FILE).read_bytes().count(b"\n") if (log_dir / METRICS_FILE).exists() else 0
    if logged and not progress.rounds:
        raise RotaError(
            f"{log_dir} has logged {logged} round(s), but {state.folder} holds none, so the run cannot resume. "
            "Restore that folder, or choose another --log_dir."
        )
    record = record.model_copy(update={"run_id": earlier.run_id})
    if changes and not state.has_work():
        return Start(record, progress, {}, is_new=True)
    allowed = {*(config.allow_changes or ()), *(["reward_fn"] if earlier.reward_fn_failed else [])}
    if "lr" in allowed and config.critic_lr is None:  # it follows
        allowed.add("critic_lr")
    if refused := [flag for flag in changes if flag not in allowed]:
        override = f", or add --allow_changes {','.join(changes)}" if set(refused) <= set(CHANGEABLE) else ""
        raise RotaError(
            f"{log_dir} holds a run with other settings: {'; '.join(changes[flag] for flag in refused)}. "
            f"Put that back to resume it, or choose another --log_dir{override}."
        )
    if progress.rounds > plan.total_rounds:
        raise RotaError(
            f"--epochs is {config.epochs}, but the run in {log_dir} has reached epoch "
            f"{progress.metrics[-1]['epoch']}. Raise it, or choose another --log_dir."
        )
    return Start(record, progress, changes, is_new=False)


def describe_start(start: Start, plan: Plan) -> str:
    rounds, state = start.progress.rounds, SavedState(plan.paths.state_dir)
    if rounds == plan.total_rounds:
        return f"start   the run has finished its {rounds} round(s); a higher --epochs extends it"
    if not state.has_work():
        return "start   a new run"
    kept = sorted(phase.name for phase in state.unfinished_dir(rounds + 1).glob("[!.]*") if start.keeps(phase.name))
    phases = f", of which these are kept: {', '.join(kept)}" if kept else ""
    return "; ".join([f"start   resuming at round {rounds + 1}{phases}", *start.changes.values()])


def _model(checkpoint: Checkpoint) -> Iterator[Any]:
    """Its shape is left to the weights and a few numbers, so that a later Rota's larger spec gives the same digest."""
    spec, head = checkpoint.base.spec, checkpoint.adapter.head
    rotary = spec.rotary and (
        spec.rotary.theta,
        spec.rotary.linear_factor,
        spec.rotary.banded and spec.rotary.banded.factor,
    )
    yield spec.heads, spec.norm_eps, rotary, head and head.bias
    if spec.window or spec.activation != "gated_silu":
        yield spec.window, spec.activation
    yield [lora.alpha for lora in checkpoint.adapter.loras.values()]
    yield from (file.sample() for file in checkpoint.base.files)
    yield from (tensor.numpy().tobytes() for tensor in checkpoint.adapter.tensors().values())


def _tokenizer(tokenizer: Tokenizer) -> list[Any]:
    return [sorted(tokenizer.vocabulary.items()), tokenizer.encode("A probe: 1,024 d\u00e9j\u00e0 vu.\n")]


def _records(prompts: Sequence[Prompt], *, with_fields: bool) -> Iterator[Any]:
    for prompt in prompts:
        record = prompt.record
        fields = sorted(record.fields.items(), key=lambda field: str(field[0])) if with_fields else None
        yield prompt.index, record.instruction, record.history, record.label, fields


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    encoder = json.JSONEncoder(default=_stable, skipkeys=True)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else encoder.encode(part).encode())
    return digest.hexdigest()


def _stable(value: object) -> str:
    """An object's default text has its address in it, and a set's order changes from process to process."""
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    return type(value).__name__ if " at 0x" in (text := str(value)) else text
