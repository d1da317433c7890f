"""The text of --help, made from the flags' own descriptions."""

import textwrap
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rota.config.flags import Section, section_of
from rota.config.train import TrainConfig

OVERVIEW = """\
Rota trains language models with PPO. The actor, critic and reward model take turns on the device.

  rota demo      train a small model on built-in arithmetic questions, in a few minutes
  rota check     check a run's inputs and estimate its memory, without training
  rota sft       fine-tune a model on responses, as a starting policy
  rota reward    train a reward model on chosen and rejected responses
  rota dpo       train a model directly on chosen and rejected responses
  rota train     train your model on your prompts, or resume
  rota detached  the same on Ray, sampling and training at once on several devices
  rota evaluate  grade a model's answers to labelled prompts
  rota export    write a checkpoint as a merged model, a PEFT adapter or Meta's shards
  rota report    write a run's report.html: its curves, gains, warnings and coloured rollouts
  rota doctor    check the fast kernels on this machine and time them, for a bug report

rota COMMAND --help explains every flag."""

TRAIN_USAGE = """\
usage: rota train FLAGS | python ppo_train.py FLAGS | torchrun --nproc_per_node N ppo_train.py FLAGS

Train a language model with PPO. A run needs --actor_ckpt_dir, --train_file, --log_dir and one source of
reward: --task, --reward_fn or --reward_model_ckpt_dir. The same command resumes a run that was stopped.
The twenty flags that llama-rlhf has may also be given by position, in its order."""

DETACHED_USAGE = """\
usage: rota detached TRAIN_FLAGS [--num_makers M --num_trainers N] | rota detached --pretrain MODEL [FLAGS]

Train as `rota train` does, with makers that sample while trainers train. With --pretrain it takes ColossalChat's flags
and defaults, and needs none of the flags that are marked as required."""

SFT_USAGE = """\
usage: rota sft --ckpt_dir MODEL --train_file FILE --save_dir FOLDER [FLAGS]

Fine-tune on instruction and output, prompt and completion, or messages. Only the responses count in the loss. Give
FOLDER/epoch-<k> to `rota train` as --actor_ckpt_dir. It runs under torchrun (-m rota sft), and it resumes."""

REWARD_USAGE = """\
usage: rota reward --ckpt_dir MODEL --train_file FILE --save_dir FOLDER [--label_file FILE] [FLAGS]

Train a reward model on records with chosen and rejected responses. Give FOLDER/epoch-<k> to `rota train` as
--reward_model_ckpt_dir. It runs under torchrun (-m rota reward), and it resumes."""

DPO_USAGE = """\
usage: rota dpo --ckpt_dir MODEL --train_file FILE --save_dir FOLDER [--label_file FILE] [FLAGS]

Train a model to prefer the chosen responses to the rejected ones, by direct preference optimisation. The reference is
the model as it starts. FOLDER/epoch-<k> is a policy. It runs under torchrun (-m rota dpo), and it resumes."""

CHECK_USAGE = """\
usage: rota check FLAGS

Check what `rota train` would do with these flags: its inputs, its prompts and its memory. It reads every weight
once, trains nothing and writes nothing."""

EVALUATE_USAGE = """\
usage: rota evaluate --ckpt_dir MODEL --task TASK --label_file FILE --log_dir FOLDER [FLAGS]
       rota evaluate --ckpt_dir MODEL --env ENVIRONMENT --log_dir FOLDER [FLAGS]

Grade a model's greedy answers, or count the episodes that it wins. One of Rota's checkpoints is prompted as in its
training, unless flags say otherwise."""

DEMO_USAGE = """\
usage: rota demo [--game] [FLAGS]

Train a small model with PPO on built-in arithmetic questions, or with --game on a guessing game of four turns.
Every flag of `rota train` works here too, and with --detached those of `rota detached`."""

EXPORT_USAGE = """\
usage: rota export --ckpt_dir EPOCH_DIR --out_dir FOLDER --format hf|peft|meta [--shards N]

Write a checkpoint for another program. It is read back and compared before it gets its name."""

REPORT_USAGE = """\
usage: rota report --log_dir FOLDER

Write <log_dir>/report.html, one file that works offline. A run also refreshes it after every round.
"""

DOCTOR_USAGE = """\
usage: rota doctor [--ckpt_dir MODEL] [--device DEVICE] [--dtype DTYPE]

Compare each fast path with a reference on this machine, and then time sampling and training on random weights. The
output can be pasted into a bug report. Later runs use the new verdicts in place of any that were cached."""


def flag_help(usage: str, kind: type[BaseModel] = TrainConfig, defaults: Mapping[str, Any] | None = None) -> str:
    """Return a command's help. `defaults` are those that the command sets in place of the flags' own."""
    lines = [usage]
    for section in Section:
        fields = {name: field for name, field in kind.model_fields.items() if section_of(field) is section}
        if fields:
            lines += ["", f"{section.value}:"]
            lines += [_entry(name, _describe(field, (defaults or {}).get(name))) for name, field in fields.items()]
    lines += [
        "",
        "Settings from a file:",
        _entry(
            "config", "TOML or JSON files with these names, as in a.toml,b.toml. Later ones win, and flags over all."
        ),
    ]
    return "\n".join(lines)


def _describe(field: FieldInfo, other_default: Any) -> str:
    text = str(field.description)
    if other_default is not None:
        return f"{text.split(' Default: ')[0]} Default: {other_default}."
    if field.is_required():
        return f"{text} Required."
    return text if field.default is None else f"{text} Default: {field.default}."


def _entry(name: str, text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=f"  --{name}".ljust(30), subsequent_indent=" " * 30)
