"""`rota chat`: talking to a model in the terminal or through a pipe. Only the replies go to standard output."""

import contextlib
import io
import sys
from collections.abc import Iterator

from rota.config.chat import ChatConfig
from rota.config.groups.hardware import session_config
from rota.engine.budgets import Workload, largest_first
from rota.engine.session import Session
from rota.errors import RotaError, explaining_paths
from rota.log import logger, logging_to_stderr
from rota.parallel.device import choose_device, choose_dtype
from rota.parallel.mesh import open_mesh, world_size
from rota.trainer import data_checks
from rota.trainer.conversation import Conversation
from rota.trainer.policies import open_policies

_RESET = "/reset"
_EXIT = "/exit"


@logging_to_stderr()
def chat(config: ChatConfig) -> None:
    """Reply to each line of standard input. With --compare, each of the two models keeps its own conversation."""
    if world_size() > 1:
        raise RotaError("rota chat runs in one process. Start it without torchrun.")
    device = choose_device(config.device)
    with explaining_paths():
        data_checks.warn_of_escapes(config.stop)
        policies = open_policies(config)
    settled = policies[0].config
    models = largest_first(policy.checkpoint for policy in policies)
    longest = min(settled.max_seq_len, max(model.checkpoint.base.spec.context for model in models))
    workload = Workload(session_config(settled), models, choose_dtype(settled.dtype, device), longest)
    with open_mesh(device, 1) as mesh, Session.for_workload(workload, mesh) as session:
        conversations = {Conversation(policy, session): policy.name for policy in policies}
        if sys.stdin.isatty():
            _greet(has_history=policies[0].prompt_format.chat_template is not None)
        for message in _messages():
            for conversation, name in conversations.items():
                if message.strip() == _RESET:
                    conversation.reset()
                else:
                    _show_reply(conversation, message, name if config.compare else None)


def _greet(*, has_history: bool) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` line editing and a history
    lines = [
        f"Type a message and press Enter. {_RESET} starts a new conversation, and {_EXIT} or Ctrl-D ends the chat."
    ]
    if not has_history:
        lines.append("This model has no chat template, so it continues each of your lines as a separate text.")
    print(*lines, sep="\n", file=sys.stderr)


def _messages() -> Iterator[str]:
    """Yield each line that is not blank, until the input ends."""
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper) and not is_terminal:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        while (line := input("> " if is_terminal else "")).strip() != _EXIT:
            if "\0" in line:
                raise RotaError("The input has a NUL character, as UTF-16 does. Give it as UTF-8.")
            if line.strip():
                yield line
    except EOFError:
        return
    except UnicodeDecodeError:
        raise RotaError("The input is not valid UTF-8. Convert it, for example with iconv.") from None


def _show_reply(conversation: Conversation, message: str, model_name: str | None) -> None:
    """Print the reply as it is generated, after `model_name` if that is given.

    In a terminal, a message that is refused does not end the chat.
    """
    try:
        prompt = conversation.prompt_for(message)
    except RotaError as error:
        if not sys.stdin.isatty():
            raise
        logger.warning(str(error))
        return
    if model_name:
        _write(f"[{model_name}] ")
    is_finished = conversation.reply(prompt, _write)
    _write("\n")
    if not is_finished:
        subject = f"The reply of {model_name}" if model_name else "The reply"
        logger.warning(f"{subject} was cut off after {prompt.max_new_tokens} tokens. --max_new_tokens allows more.")


def _write(text: str) -> None:
    print(text, end="", flush=True)
