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
        "The prompts to train on. Give a JSON, JSON Lines, CSV, TSV, Parquet or text file, a folder or a glob of "
        "such files, a save_to_disk folder, or hf://datasets/OWNER/NAME[:CONFIG]@SPLIT. With --env, seeds:N stands "
        "for N episodes that need no records. Default: seeds:1024 with --env. Otherwise this flag is required.",
        by_content=True,
    )
    label_file: RecordSource | None = Section.DATA.flag(
        None,
        "The held-out records, in any form that --train_file takes. The model is evaluated on them before training "
        "and after each epoch. Default: no evaluation.",
        "changeable",
        by_content=True,
    )


class PromptFlags(Flags):
    """How a record becomes the tokens of a prompt."""

    prompt_key: str | None = Section.DATA.flag(
        None,
        "The field of a record that holds the prompt. A dot reaches into a nested object, as in data.question. "
        "Default: instruction, prompt, question, problem or messages.",
        by_content=True,
    )
    tokenizer_path: PathText | None = Section.MODELS.flag(
        None,
        "The tokenizer, as a folder, a hub id, or a SentencePiece or tiktoken file. Default: the tokenizer beside "
        "the weights, or else config/tokenizer.model.",
        by_content=True,
    )
    chat_template: PathText = Section.DATA.flag(
        "auto",
        "The chat template that prompts are put into. Give auto for the tokenizer's own template, none for plain "
        "text, or the name of a Jinja file.",
        by_content=True,
    )
    chat_template_kwargs: TemplateKwargs | None = Section.DATA.flag(
        None,
        'Variables for the chat template, in JSON, as in {"enable_thinking": false}. A record\'s own field of this '
        "name overrides them.",
    )
    allow_special_tokens: bool = Section.DATA.flag(
        False,
        "If a message contains the text of a special token, such as <|im_end|>, read it as that token. Otherwise it "
        "is read as plain text.",
    )
    continue_final_message: bool = Section.DATA.flag(
        False,
        "If a prompt's messages end with a turn of the assistant, let the model continue that turn. Otherwise that "
        "turn is left out.",
    )
    system_prompt: Text | None = Section.DATA.flag(
        None, "A system message to put before each prompt. It needs a chat template."
    )
    prompt_template: PromptTemplate | None = Section.DATA.flag(
        None,
        "Text to put around each prompt, as in '{instruction} Put the answer in \\boxed{}.' It may also name a "
        "record's fields, as in '{article} {question}'.",
    )
