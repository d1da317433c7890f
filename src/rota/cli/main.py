"""The `rota` command."""

import io
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from pydantic import BaseModel

import rota
from rota.cli import help as help_text
from rota.cli.arguments import collect_flags
from rota.config.chat import ChatConfig, ChatFlags
from rota.config.colossal import DetachedFlags, detached_job
from rota.config.demo import DEMO_DEFAULTS, GAME_CRITIC_DEFAULTS, GAME_DEFAULTS, demo_config, game_config
from rota.config.detached import DetachedConfig
from rota.config.doctor import DoctorConfig
from rota.config.evaluate import EvaluateConfig, evaluate_config
from rota.config.export import ExportConfig
from rota.config.groups.run import RunFlags
from rota.config.report import ReportConfig
from rota.config.resolve import resolve, resolve_config
from rota.config.supervised import DpoConfig, RewardModelConfig, SftConfig
from rota.config.train import TrainConfig
from rota.errors import RotaError, did_you_mean
from rota.log import is_first_rank
from rota.stopping import Stopped, StopWatcher

# torchrun ends every rank when one exits, so a pause lets the first rank speak for all that share its error.
_SECONDS_FOR_FIRST_RANK = 8


def _watching(config: RunFlags) -> AbstractContextManager[StopWatcher]:
    return StopWatcher(config.max_time, owns_process=True).watching()


# Each command checks its flags before it imports torch.
def _train(words: Sequence[str]) -> None:
    config = resolve_config(collect_flags(words, by_position=True))
    with _watching(config) as watcher:
        from rota.commands.train import run_train

        run_train(config, watcher)


def _demo(words: Sequence[str]) -> None:
    kind = DetachedConfig if "--detached" in words else TrainConfig
    flags = collect_flags([word for word in words if word not in ("--detached", "--game")], kind, by_position=False)
    config = (game_config if "--game" in words else demo_config)(flags, kind)
    with _watching(config) as watcher:
        from rota.commands.demo import run_demo

        run_demo(config, watcher)


def _detached(words: Sequence[str]) -> None:
    job = detached_job(collect_flags(words, DetachedFlags, by_position=False))
    with _watching(job.config) as watcher:
        from rota.commands.detached import run_detached

        run_detached(job, watcher)


def _sft(words: Sequence[str]) -> None:
    config = resolve(SftConfig, collect_flags(words, SftConfig, by_position=False))
    with _watching(config) as watcher:
        from rota.commands.sft import run_sft

        run_sft(config, watcher)


def _reward(words: Sequence[str]) -> None:
    config = resolve(RewardModelConfig, collect_flags(words, RewardModelConfig, by_position=False))
    with _watching(config) as watcher:
        from rota.commands.reward import run_reward

        run_reward(config, watcher)


def _dpo(words: Sequence[str]) -> None:
    config = resolve(DpoConfig, collect_flags(words, DpoConfig, by_position=False))
    with _watching(config) as watcher:
        from rota.commands.dpo import run_dpo

        run_dpo(config, watcher)


def _check(words: Sequence[str]) -> None:
    config = resolve_config(collect_flags(words, by_position=True))
    from rota.commands.check import check

    check(config)


def _evaluate(words: Sequence[str]) -> None:
    config = evaluate_config(collect_flags(words, EvaluateConfig, by_position=False))
    from rota.commands.evaluate import evaluate

    evaluate(config)


def _chat(words: Sequence[str]) -> None:
    config = resolve(ChatConfig, collect_flags(words, ChatFlags, by_position=False))
    from rota.commands.chat import chat

    chat(config)


def _export(words: Sequence[str]) -> None:
    config = resolve(ExportConfig, collect_flags(words, ExportConfig, by_position=False))
    from rota.commands.export import export

    export(config)


def _report(words: Sequence[str]) -> None:
    config = resolve(ReportConfig, collect_flags(words, ReportConfig, by_position=False))
    from rota.commands.report import report

    report(config)


def _doctor(words: Sequence[str]) -> None:
    config = resolve(DoctorConfig, collect_flags(words, DoctorConfig, by_position=False))
    from rota.commands.doctor import doctor

    doctor(config)


# For each command: the function that runs it, the opening of its help, and its flags.
_COMMANDS: dict[str, tuple[Callable[[Sequence[str]], None], str, type[BaseModel]]] = {
    "train": (_train, help_text.TRAIN_USAGE, TrainConfig),
    "demo": (_demo, help_text.DEMO_USAGE, TrainConfig),
    "detached": (_detached, help_text.DETACHED_USAGE, DetachedFlags),
    "sft": (_sft, help_text.SFT_USAGE, SftConfig),
    "reward": (_reward, help_text.REWARD_USAGE, RewardModelConfig),
    "dpo": (_dpo, help_text.DPO_USAGE, DpoConfig),
    "check": (_check, help_text.CHECK_USAGE, TrainConfig),
    "evaluate": (_evaluate, help_text.EVALUATE_USAGE, EvaluateConfig),
    "chat": (_chat, help_text.CHAT_USAGE, ChatFlags),
    "export": (_export, help_text.EXPORT_USAGE, ExportConfig),
    "report": (_report, help_text.REPORT_USAGE, ReportConfig),
    "doctor": (_doctor, help_text.DOCTOR_USAGE, DoctorConfig),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status: 2 for a mistake of the user's."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
    try:
        _dispatch(*(sys.argv[1:] if argv is None else argv))
    except RotaError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        print(f"rota: error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("rota: error: The host ran out of memory. Use fewer records or a smaller model.", file=sys.stderr)
        return 2
    except Stopped as stop:
        if is_first_rank():
            print(f"rota: {stop}", file=sys.stderr)
        return stop.cause.value
    except KeyboardInterrupt:
        print("rota: interrupted", file=sys.stderr)
        return 130
    return 0


def _dispatch(name: str = "--help", *words: str) -> None:
    if name in ("--help", "-h", "help"):
        print(help_text.OVERVIEW)
    elif name == "--version":
        print(f"rota {rota.__version__}")
    elif name not in _COMMANDS:
        hint = did_you_mean(name, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
        raise RotaError(f"There is no command '{name}'.{hint}")
    else:
        run, usage, kind = _COMMANDS[name]
        if "--help" in words or "-h" in words:
            print(help_text.flag_help(usage, kind, _demo_defaults(words) if run is _demo else {}))
        else:
            run(words)


def _demo_defaults(words: Sequence[str]) -> Mapping[str, Any]:
    return {**GAME_DEFAULTS, **GAME_CRITIC_DEFAULTS} if "--game" in words else DEMO_DEFAULTS
