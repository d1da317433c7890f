"""The text of --help, made from the flags' own descriptions."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rota.config.flags import Section, section_of

OVERVIEW = """\
Rota trains language models with reinforcement learning. Its models take turns on the device, so a run needs
the memory of only one of them.

Getting started:
  rota demo      Train a small model on a built-in task, in a few minutes on a CPU.
  rota check     Check the inputs of `rota train` and estimate its memory, without training.

Training:
  rota train     Train a model with PPO, GRPO or a related algorithm, or resume such a run.
  rota detached  Train in the same way on Ray, where sampling and training run at the same time.
  rota sft       Fine-tune a model on example responses.
  rota dpo       Train a model on pairs of a chosen and a rejected response.
  rota reward    Train a reward model on such pairs.

After training:
  rota evaluate  Measure a model's accuracy, reward and pass@k, or compare two models.
  rota chat      Talk to a model, with a second one beside it if you like.
  rota report    Write an HTML page about one run, or one that compares several.
  rota export    Write a checkpoint for other programs, with a model card, and upload it if you like.

Troubleshooting:
  rota doctor    Check and time the fast kernels on this machine.

`rota COMMAND --help` explains the flags of a command."""

TRAIN_USAGE = """\
usage: rota train --actor_ckpt_dir MODEL --train_file FILE --log_dir FOLDER --reward_fn FILE.py:NAME [FLAGS]
       torchrun --nproc_per_node N ppo_train.py FLAGS

Train a language model with reinforcement learning. A run needs at least one source of reward: --reward_fn,
--task, --env, --judge_url or --reward_model_ckpt_dir. If a run is stopped, the same command resumes it."""

DETACHED_USAGE = """\
usage: rota detached TRAIN_FLAGS [--num_makers M] [--num_trainers N]
       rota detached --pretrain MODEL [FLAGS]

Train as `rota train` does, but on Ray: some workers sample responses while others train. The second form takes
ColossalChat's flags and defaults, and needs none of the flags that are marked as required below."""

SFT_USAGE = """\
usage: rota sft --ckpt_dir MODEL --train_file FILE --save_dir FOLDER [FLAGS]
       torchrun --nproc_per_node N -m rota sft FLAGS

Fine-tune a model on example responses. Each record has an instruction and an output, or a prompt and a
completion, or a list of messages. Only the responses count in the loss. To go on with reinforcement learning,
give FOLDER/epoch-<k> to `rota train` as --actor_ckpt_dir. If a run is stopped, the same command resumes it."""

REWARD_USAGE = """\
usage: rota reward --ckpt_dir MODEL --train_file FILE --save_dir FOLDER [FLAGS]
       torchrun --nproc_per_node N -m rota reward FLAGS

Train a reward model on records that each have a chosen and a rejected response. To use it, give
FOLDER/epoch-<k> to `rota train` as --reward_model_ckpt_dir. If a run is stopped, the same command resumes it."""

DPO_USAGE = """\
usage: rota dpo --ckpt_dir MODEL --train_file FILE --save_dir FOLDER [FLAGS]
       torchrun --nproc_per_node N -m rota dpo FLAGS

Train a model to prefer each record's chosen response to its rejected one, by direct preference optimisation.
The reference model is the model as it is before training. The result is written to FOLDER/epoch-<k>. If a run
is stopped, the same command resumes it."""

CHECK_USAGE = """\
usage: rota check TRAIN_FLAGS

Check the inputs that `rota train` would get with these flags, show the first prompt as the model would see it,
and estimate the memory. This command reads every weight once. It trains nothing and writes nothing."""

EVALUATE_USAGE = """\
usage: rota evaluate --ckpt_dir MODEL --label_file FILE --task TASK --log_dir FOLDER [FLAGS]
       rota evaluate --ckpt_dir MODEL --label_file FILE --reward_fn FILE.py:NAME --log_dir FOLDER [FLAGS]
       rota evaluate --ckpt_dir MODEL --env FILE.py:NAME --log_dir FOLDER [FLAGS]

Let a model answer prompts, and grade or score its answers. With --samples_per_prompt, report pass@k and list
the prompts that are too easy or too hard. With --compare, report the difference from a second model. One of
Rota's checkpoints is prompted as it was in training, unless you give flags that say otherwise."""

CHAT_USAGE = """\
usage: rota chat --ckpt_dir MODEL [--compare BASE] [FLAGS]

Talk to a model. Each line from the terminal or from a pipe is one message, and the reply is printed as it is
generated. The line /reset starts a new conversation, and /exit ends the chat. One of Rota's checkpoints is
prompted as it was in training, unless you give flags that say otherwise."""

DEMO_USAGE = """\
usage: rota demo [--game] [--detached] [FLAGS]

Train a small model with PPO on built-in arithmetic questions. With --game, it learns a guessing game of four
turns instead. Every flag of `rota train` works here too. With --detached, so do those of `rota detached`."""

EXPORT_USAGE = """\
usage: rota export --ckpt_dir CHECKPOINT --out_dir FOLDER [--format hf|peft|meta] [--push_to_hub OWNER/NAME]

Write a checkpoint in a form that other programs load, together with a model card. Rota reads the export back,
and keeps it only if it computes the same results as the checkpoint."""

REPORT_USAGE = """\
usage: rota report --log_dir FOLDER[,FOLDER...] [--out FILE]

Write the report on a run, as one HTML file that works offline. A run also refreshes its own report while it
trains. With several folders, the page overlays their curves, lists the settings that differ, and compares
their answers to the held-out prompts."""

DOCTOR_USAGE = """\
usage: rota doctor [--ckpt_dir MODEL] [--device DEVICE] [--dtype DTYPE]

Compare each fast kernel with plain PyTorch on this machine, and then time sampling and training on random
weights. You can paste the output into a bug report. Later runs use the results of these checks."""

_CONFIG_DESCRIPTION = (
    "A TOML or JSON file whose keys are the names of these flags. Separate several files with commas. A later file "
    "overrides an earlier one, and a flag on the command line overrides them all."
)


def flag_help(usage: str, kind: type[BaseModel], defaults: Mapping[str, Any]) -> str:
    """Return a command's help. `defaults` are those that the command sets in place of the flags' own."""
    lines = [usage]
    in_usage = re.findall(r"--(\w+)", usage)
    names = sorted(kind.model_fields, key=lambda name: name not in in_usage)  # the main flags lead their sections
    for section in Section:
        fields = {name: kind.model_fields[name] for name in names if section_of(kind.model_fields[name]) is section}
        if fields:
            lines += ["", f"{section.value}:"]
            lines += [_entry(name, _describe(field, defaults.get(name))) for name, field in fields.items()]
    lines += [
        "",
        "Settings from a file:",
        _entry("config", _CONFIG_DESCRIPTION),
    ]
    return "\n".join(lines)


def _describe(field: FieldInfo, other_default: Any) -> str:
    text = str(field.description)
    if other_default is not None:
        return f"{text.split(' Default: ')[0]} Default: {_as_typed(other_default)}."
    if field.is_required():
        return text if " Default: " in text else f"{text} Required."
    return text if field.default is None else f"{text} Default: {_as_typed(field.default)}."


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _entry(name: str, text: str) -> str:
    return textwrap.fill(
        text, 110, initial_indent=f"  --{name}".ljust(30), subsequent_indent=" " * 30, break_on_hyphens=False
    )
