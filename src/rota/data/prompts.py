"""Records as the actor sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rota.config.text import read_text
from rota.config.train import TrainConfig
from rota.data.records import Record
from rota.data.tokenizers import Tokenizer
from rota.errors import RotaError


@dataclass(frozen=True)
class Prompt:
    index: int  # the record's place in its file
    record: Record
    ids: list[int]
    room: int  # the most tokens that a response may have; under 1 if the prompt is too long


@dataclass(frozen=True)
class Response:
    prompt: Prompt
    ids: Sequence[int]  # the stop token included
    text: str  # without it
    finished: bool  # False if it was cut off


@dataclass(frozen=True)
class PromptFormat:
    tokenizer: Tokenizer
    chat_template: str | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None

    def text(self, instruction: str) -> str:
        # Not str.format: templates hold other braces, as in \boxed{}.
        return (self.prompt_template or "{instruction}").replace("{instruction}", instruction)

    def messages(self, instruction: str) -> list[dict[str, str]]:
        system = [] if self.system_prompt is None else [{"role": "system", "content": self.system_prompt}]
        return [*system, {"role": "user", "content": self.text(instruction)}]

    def encode(self, instruction: str) -> list[int]:
        if self.chat_template is None:
            return self.tokenizer.encode(self.text(instruction))
        messages = self.messages(instruction)
        return self.tokenizer.encode_chat(messages, self.chat_template, add_generation_prompt=True)


def choose_format(config: TrainConfig, tokenizer: Tokenizer) -> PromptFormat:
    named = {"auto": tokenizer.chat_template, "none": None}
    if config.chat_template.lower() in named:
        template = named[config.chat_template.lower()]
    elif "{{" in config.chat_template:
        raise RotaError("--chat_template takes the name of a file, not the template itself. Save it to a file.")
    elif Path(config.chat_template).is_file():
        template = read_text(Path(config.chat_template))
        if "messages" not in template:
            raise RotaError(f"{config.chat_template} is no chat template: it never reads `messages`.")
    else:
        raise RotaError(f"--chat_template should be auto, none or a file, but is '{config.chat_template}'.")
    if template is None and config.system_prompt is not None:
        raise RotaError(
            "--system_prompt needs a chat template, and this run has none. "
            "Give --chat_template FILE, or put the text into --prompt_template."
        )
    return PromptFormat(tokenizer, template, config.system_prompt, config.prompt_template)


def encode_prompts(
    records: Sequence[Record], prompt_format: PromptFormat, max_seq_len: int, max_new_tokens: int | None
) -> list[Prompt]:
    prompts = []
    for index, record in enumerate(records):
        ids = prompt_format.encode(record.instruction)
        if not ids:
            raise RotaError(f"{record.where}: the prompt comes to no tokens. Check the tokenizer and template.")
        prompts.append(Prompt(index, record, ids, min(max_seq_len - len(ids), max_new_tokens or max_seq_len)))
    return prompts
