"""Extract the prompt and the label from each record of a data file, whatever the file's format."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from rota.config.values import Records, seed_count
from rota.data.cells import with_nested_cells
from rota.data.choices import Choices, read_choices
from rota.data.column_template import ColumnTemplate
from rota.data.conversations import Conversation, Turn, Turns, as_messages, looks_like_messages, read_conversation
from rota.data.fields import Keys, find
from rota.data.formats.hugging_face import dataset_records, is_dataset
from rota.data.formats.limits import check_limits
from rota.data.labels import final_answer, label_keys, leaves_out_a_box, read_label
from rota.data.notices import Notices
from rota.data.overrides import own_stop_strings, own_template_kwargs
from rota.data.sources import find_files, read_file
from rota.errors import RotaError, did_you_mean, first_few
from rota.log import logger

# The version of the rules by which records become prompts. A run keeps the version that it began with.
# Since version 2, a record's `stop` and `chat_template_kwargs` are settings, special tokens in a message are plain
# text, messages keep their other keys, and a response is learned with its reasoning whatever the template does.
# Since version 3, `rota sft` reads tool calls and a record's `tools`.
PROMPT_RULES = 3

_SURROGATE = re.compile("[\ud800-\udfff]")
_LETTER = re.compile(r"\(?[A-Z]\)?")
_SETTINGS = ("stop", "chat_template_kwargs")
_BEFORE_A_QUESTION = ("passage", "body", "context")


@dataclass(frozen=True, slots=True)
class Record:
    """One record of a data file, with its prompt and label extracted but not yet templated or tokenised."""

    instruction: str
    label: str | None
    fields: Mapping[str, Any]  # the record as the user wrote it
    where: str  # the file and line, for messages
    history: Turns = ()  # the chat turns before the instruction
    is_conversation: bool = False  # whether the record gives its prompt as a list of messages
    stop: tuple[str, ...] = ()  # its own stop strings
    template_kwargs: Mapping[str, Any] | None = None  # its own variables for the chat template
    other_keys: Mapping[str, Any] | None = None  # of the instruction's message, besides `role` and `content`
    prefill: Turn | None = None  # the assistant's turn that the response continues
    doubts: tuple[str, ...] = ()  # what reading it left out or assumed, as texts for `Notices`
    used_keys: tuple[str, ...] = ()  # of the fields that were read
    filled_template: str | None = None  # the prompt template that the instruction was made from, if it names columns
    has_prompt: bool = True  # False if it leaves its prompt to an environment

    @property
    def turns(self) -> list[Turn]:
        """The prompt as chat messages."""
        user = {"role": "user", "content": self.instruction, **(self.other_keys or {})}
        return [*self.history, user, *([self.prefill] if self.prefill else [])]


def read_records(source: str | Records, flag: str, keys: Keys | None = None) -> list[Record]:
    """Return all the records in `source`, which is a file, a folder, a glob, a data set, or the records themselves.

    `flag` is the name of the flag that gave the source, for messages.
    """
    keys = keys or Keys()
    rows = list(located(source, flag, keys))
    template = ColumnTemplate.read(keys, [fields for fields, _ in rows], flag)
    records = [make_record(fields, where, keys, template) for fields, where in rows]
    if not records:
        raise RotaError(f"--{flag} {source} holds no records.")
    notices = Notices()
    for record in records:
        for doubt in record.doubts:
            notices.warn(doubt, record.where)
        labels = {} if keys.label_key else find(record.fields, ["label", "answer"])
        if len({final_answer(str(label)) for label in labels.values()}) > 1:
            notices.warn("have a 'label' and another 'answer'. 'label' is taken, and --label_key chooses", record.where)
    notices.log()
    if unusable := [record.where for record in records if not record.stop and own_stop_strings(record.fields) is None]:
        logger.warning(
            f"In {len(unusable)} record(s), 'stop' is neither a text nor a list of texts, and does not end a response: "
            f"{first_few(unusable)}."
        )
    if boxed := [record.where for record in records if leaves_out_a_box(record.fields, keys)]:
        logger.warning(
            f"In {len(boxed)} record(s), the solution has boxes in several places, and only the last is the label: "
            f"{first_few(boxed)}."
        )
    return records


def located(source: str | Records, flag: str, keys: Keys) -> Iterator[tuple[Any, str]]:
    """Yield each raw record in `source` together with its place, for messages."""
    if isinstance(source, str) and (count := seed_count(source)):
        if not keys.prompt_is_optional:
            raise RotaError(f"--{flag} {source} stands for episodes without records, so it needs an --env.")
        yield from (({}, f"{flag}, episode {number}") for number in range(1, count + 1))
    elif isinstance(source, str) and is_dataset(source):
        yield from dataset_records(source, flag)
    elif isinstance(source, str):
        for path in find_files(source):
            yield from read_file(path, keys)
    else:
        yield from ((fields, f"{flag}, record {number}") for number, fields in enumerate(source, 1))


def make_record(fields: Any, where: str, keys: Keys, template: ColumnTemplate | None = None) -> Record:
    """Check one raw record and build its `Record`, joining the fields that common datasets split a prompt into.

    A field that `template` names is put only where the template has it.
    """
    check_limits(fields, where)
    if not isinstance(fields, Mapping):
        raise RotaError(f'{where}: a record should be an object such as {{"instruction": "..."}}.')
    as_written = fields
    if keys.rules >= 2:
        fields = with_nested_cells(fields, [*keys.prompts, *keys.labels])
    if template and not template.has_instruction:
        key = template.keys[0]
        conversation = Conversation((), "")
        is_conversation = False
    elif keys.prompt_is_optional and not (keys.find_prompts(fields) or find(fields, keys.fallback_prompts)):
        return Record("", read_label(fields, keys), as_written, where, has_prompt=False)
    else:
        key, conversation, is_conversation = _prompt(fields, where, keys)
    instruction, part_keys = _with_parts(conversation.instruction, key, fields, keys, template)
    label = read_label(fields, keys)
    used = [key, *part_keys, *label_keys(fields, keys), *_SETTINGS]
    doubts = list(conversation.doubts)
    if key == "instruction" and as_messages(keys.find_prompts(fields).get("prompt"), keys.rules):
        used.append("prompt")
        doubts.append(
            "have an 'instruction' and messages under 'prompt'. 'instruction' is taken, and --prompt_key chooses"
        )

    # In llama-rlhf's files, `instruction` is already the whole prompt.
    choices = read_choices(fields, key, where, keys.rules) if key != "instruction" or template else None
    if choices and choices.doubt:
        doubts.append(choices.doubt)
    can_add_choices = key != "instruction" and bool(instruction)
    if choices and (can_add_choices or (template and any(map(template.names, choices.keys)))):
        label = choices.letter_of(label)
        shown = template.fill(instruction, fields, choices, where) if template else instruction
        if _shows_choices(shown, conversation.history, choices, keys.rules):
            used += choices.keys
        elif can_add_choices:
            instruction = f"{instruction}\n{choices.lines()}"
            used += choices.keys
        elif label and _LETTER.fullmatch(label):
            doubts.append("have a letter as their label, but --prompt_template does not give each choice its letter")
    if template:
        instruction = template.fill(instruction, fields, choices, where)
        used += template.keys
        if blank := [name for name in template.keys if not find(fields, [name])]:
            doubts.append(f"have nothing under '{blank[0]}', which leaves its place in --prompt_template empty")

    prefill = conversation.closing if conversation.closing and conversation.closing["content"].strip() else None
    if prefill and not keys.continues_final_message:
        prefill = None
        doubts.append(
            "have a prompt that ends in the assistant's turn, which is left out. "
            "--continue_final_message lets the model continue it"
        )
    if not is_conversation and looks_like_messages(instruction):
        doubts.append(
            "have a prompt that looks like a list of messages, but is read as one text. "
            "Write it as JSON, with only text, and end it with a user's turn"
        )
    record = Record(
        instruction,
        label,
        as_written,
        where,
        history=conversation.history,
        is_conversation=is_conversation,
        stop=own_stop_strings(fields) or (),
        template_kwargs=own_template_kwargs(fields, where),
        other_keys=conversation.other_keys,
        prefill=prefill,
        doubts=tuple(doubts),
        used_keys=shared_keys(used),
        filled_template=template.text if template else None,
    )
    if not is_text(record.turns):
        raise RotaError(f"{where}: '{key}' holds half of a surrogate pair, which is not text.")
    return record


def with_prompt(record: Record, prompt: str | Sequence[Turn]) -> Record:
    """Return a record with another prompt, which is a text or messages that end with a user's turn."""
    is_conversation = not isinstance(prompt, str)
    read = (
        Conversation((), prompt) if isinstance(prompt, str) else read_conversation(prompt, record.where, PROMPT_RULES)
    )
    return replace(
        record,
        instruction=read.instruction,
        history=read.history,
        is_conversation=is_conversation,
        other_keys=read.other_keys,
        prefill=read.closing,
        filled_template=None,
        has_prompt=True,
    )


def _with_parts(
    instruction: str, key: str, fields: Mapping[str, Any], keys: Keys, template: ColumnTemplate | None
) -> tuple[str, list[str]]:
    """Return the instruction from the field `key` together with its input or its passage, and the keys of those."""
    if keys.prompt_key or not instruction or key not in ("instruction", "question"):
        return instruction, []
    names = ("input",) if key == "instruction" else _BEFORE_A_QUESTION
    parts = find(fields, [name for name in names if not (template and template.names(name))])
    if key == "instruction":  # Alpaca's format has the input after the instruction
        return "\n\n".join([instruction, *map(str, parts.values())]), list(parts)
    return "\n".join([*map(str, parts.values()), instruction]), list(parts)


def _shows_choices(instruction: str, history: Turns, choices: Choices, rules: int) -> bool:
    """Return whether the instruction or a system turn shows the choices with their letters."""
    system = [turn["content"] for turn in history if rules >= 2 and turn["role"] == "system"]
    return choices.are_lettered_in("\n".join([*system, instruction]), rules)


def under_rules(record: Record, rules: int) -> Record:
    """Return a record as that version of the prompt rules reads it."""
    if rules >= 2:
        return record
    used_keys = shared_keys(key for key in record.used_keys if key not in _SETTINGS)
    return replace(record, stop=(), template_kwargs=None, used_keys=used_keys)


def shared_keys(keys: Iterable[str]) -> tuple[str, ...]:
    """Return the keys as a tuple that all records with the same keys share."""
    return _shared(tuple(keys))


@functools.lru_cache(maxsize=256)
def _shared(keys: tuple[str, ...]) -> tuple[str, ...]:
    return keys


def is_text(value: Any) -> bool:
    """Return whether a string, or each string in a message or a list, is free of halves of surrogate pairs."""
    if isinstance(value, str):
        return not _SURROGATE.search(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return all(map(is_text, items))


def _prompt(fields: Mapping[str, Any], where: str, keys: Keys) -> tuple[str, Conversation, bool]:
    """Return the key of the prompt's field, the prompt, and whether that field gives it as messages.

    If several fields could be the prompt, they must hold the same one, apart from the two cases below.
    """
    found = keys.find_prompts(fields) or dict(islice(find(fields, keys.fallback_prompts).items(), 1))
    if not found:
        names = [str(name) for name in fields]
        hint = did_you_mean(keys.prompt_key, names) if keys.prompt_key else " --prompt_key names another field."
        raise RotaError(
            f"{where}: the record has no prompt. It should be text that is not empty, under "
            f"{' or '.join(keys.prompts)}; it has {first_few(names, limit=12) or 'no fields'}.{hint}"
        )
    found = dict(_unwrapped(name, value, keys.rules) for name, value in found.items())
    has_messages = not isinstance(found.get("prompt", ""), str)  # which were made from any text beside them
    if "instruction" in found:  # llama-rlhf reads this field, whatever others there are
        name = "prompt" if keys.rules >= 2 and _holds_instruction(found.get("prompt"), fields) else "instruction"
        found = {name: found[name]}
    elif has_messages:
        found = {name: value for name, value in found.items() if name in ("prompt", "messages")}
    is_plain = {name: isinstance(value, str) and name != "messages" for name, value in found.items()}
    prompts = {
        name: Conversation((), value) if is_plain[name] else read_conversation(value, where, keys.rules)
        for name, value in found.items()
    }
    key, *others = prompts
    for other in others:
        if not prompts[other].says_the_same(prompts[key]):
            raise RotaError(f"{where}: '{key}' and '{other}' hold different prompts. Choose one with --prompt_key.")
    return key, prompts[key], not is_plain[key]


def _holds_instruction(prompt: Any, fields: Mapping[str, Any]) -> bool:
    """Return whether `prompt` is a list of messages that contain the record's instruction, and its input if any."""
    if (conversation := _as_conversation(prompt)) is None:
        return False
    texts = [*(turn["content"] for turn in conversation.history), conversation.instruction]
    words = " ".join(texts).split()
    parts = find(fields, ["instruction", "input"]).values()
    return all(" ".join(str(part).split()) in " ".join(words) for part in parts)


def _as_conversation(value: Any) -> Conversation | None:
    """Return the prompt that a value holds as messages, or None if it holds none that can be read."""
    if messages := as_messages(value, PROMPT_RULES):
        with contextlib.suppress(RotaError):
            return read_conversation(messages, "", PROMPT_RULES)
    return None


def _unwrapped(key: str, value: Any, rules: int) -> tuple[str, Any]:
    """Return the key and the value of the prompt itself, for a field that may only contain it.

    A text that spells a prompt's messages, as a cell of a CSV file does, becomes those messages. An object such as
    ARC's `{"question": {"stem": "Why?", "choices": [...]}}` gives `("question.stem", "Why?")`. Any other field is
    returned as it is.
    """
    if isinstance(value, str) and rules >= 2 and _as_conversation(value):
        return key, as_messages(value, rules)
    if isinstance(value, Mapping) and (stem := find(value, ["stem"])):
        return f"{key}.stem", stem["stem"]
    return key, value
