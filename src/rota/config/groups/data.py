"""The flags that say what is read, and how a record becomes a prompt."""

from rota.config.flags import Flags, Section
from rota.config.prompting import PromptTemplate, TemplateKwargs
from rota.config.values import (
    PathText,
    RecordSource,
    Text,
)


class DataFlags(Flags):
    """The files to train on and to evaluate on."""

    train_file: RecordSource = Section.DATA.flag(
        ...,
        "The prompts to train on: JSON, JSON Lines, CSV, TSV, Parquet or text, a folder or glob of those, "
        "a save_to_disk folder, or hf://datasets/OWNER/NAME[:CONFIG]@SPLIT. With --env, seeds:N stands for N "
        "episodes without records, and the default is seeds:1024.",
        by_content=True,
    )
    label_file: RecordSource | None = Section.DATA.flag(
        None,
        "Held-out records in the form of --train_file, evaluated before training and after each epoch. "
        "Default: no evaluation.",
        "changeable",
        by_content=True,
    )


class PromptFlags(Flags):
    """How a record becomes the tokens of a prompt."""

    prompt_key: str | None = Section.DATA.flag(
        None,
        "The field that holds the prompt; dots reach into objects. "
        "Default: instruction, prompt, question, problem or messages.",
        by_content=True,
    )
    tokenizer_path: PathText | None = Section.DATA.flag(
        None,
        "A SentencePiece or tiktoken file, or a folder or hub id with a tokenizer. "
        "Default: the one beside the weights, else config/tokenizer.model.",
        by_content=True,
    )
    chat_template: PathText = Section.DATA.flag(
        "auto", "auto (the tokenizer's template, if it has one), none, or a Jinja file.", by_content=True
    )
    chat_template_kwargs: TemplateKwargs | None = Section.DATA.flag(
        None, """Variables for the chat template, as in '{"enable_thinking": false}'. A record's own field wins."""
    )
    allow_special_tokens: bool = Section.DATA.flag(
        False, "Let a special token that a message spells, such as <|im_end|>, be that token and not plain text."
    )
    continue_final_message: bool = Section.DATA.flag(
        False, "Let the model continue the assistant's turn that ends a prompt's messages, which is otherwise left out."
    )
    system_prompt: Text | None = Section.DATA.flag(None, "A system turn before each prompt. It needs a chat template.")
    prompt_template: PromptTemplate | None = Section.DATA.flag(
        None,
        "Text around each instruction, as in '{instruction} Put the answer in \\boxed{}.' "
        "Its fields may also name columns, as in '{article} {question}'.",
    )
