"""The config of `rota chat`."""

from pydantic import create_model

from rota.config.flags import Flags, Section, borrowed
from rota.config.groups.data import PromptFlags
from rota.config.groups.hardware import DeviceFlags, GenerationFlags
from rota.config.groups.model import ComparisonFlags
from rota.config.groups.sampling import DecodingFlags, LengthFlags
from rota.config.prompting import PromptTemplate, StopStrings, TemplateKwargs
from rota.config.values import Count

DEFAULT_REPLY_TOKENS = 512


class ChatConfig(GenerationFlags, DeviceFlags, DecodingFlags, LengthFlags, PromptFlags, ComparisonFlags):
    """Every flag of `rota chat`."""

    max_new_tokens: Count | None = Section.SAMPLING.flag(
        None, f"The most tokens in one reply. Default: the limit of the model's run, or else {DEFAULT_REPLY_TOKENS}."
    )
    max_seq_len: Count = Section.SAMPLING.flag(
        4096,
        "The most tokens in the conversation and the next reply together. The oldest turns are dropped to fit into "
        "this limit and into the model's context.",
    )
    stop: StopStrings | None = Section.SAMPLING.flag(
        None, "A reply ends as soon as it contains this text. Repeat the flag to give several.", repeatable=True
    )
    chat_template_kwargs: TemplateKwargs | None = Section.DATA.flag(
        None, 'Variables for the chat template, in JSON, as in {"enable_thinking": false}.'
    )
    prompt_template: PromptTemplate | None = Section.DATA.flag(
        None, "Text to put around each message, as in '{instruction} Answer briefly.'"
    )


# A conversation has no records, and runs one sequence in one process.
_WITHOUT_EFFECT = {"prompt_key", "continue_final_message", "max_buffer_size", "tensor_parallel_size"}
ChatFlags = create_model(
    "ChatFlags",
    __base__=Flags,
    **borrowed(ChatConfig, [flag for flag in ChatConfig.model_fields if flag not in _WITHOUT_EFFECT]),
)
