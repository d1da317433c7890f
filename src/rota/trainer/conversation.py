"""A conversation with one model, whose replies are passed on while they are generated."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rota.config.chat import DEFAULT_REPLY_TOKENS, ChatConfig
from rota.config.prompting import INSTRUCTION, TEMPLATE_FIELD, template_fields
from rota.data.conversations import Turn
from rota.data.prompts import Prompt
from rota.data.records import Record, is_text
from rota.data.stop_strings import INCOMPLETE_CHARACTER, response_text
from rota.engine.sampling import check_tokens
from rota.engine.session import Session
from rota.errors import RotaError
from rota.log import logger
from rota.trainer.policies import Policy, sampling_of


class Conversation:
    """The turns so far, and the model that takes the next one. Without a chat template, it keeps no turns."""

    def __init__(self, policy: Policy[ChatConfig], session: Session) -> None:
        self._config = policy.config
        self._form = replace(policy.prompt_format, prompt_template=_for_messages(policy.prompt_format.prompt_template))
        self._spec = policy.checkpoint.base.spec
        self._model = policy.add_to(session)
        self._turns: list[Turn] = []
        self._replies = 0

    def reset(self) -> None:
        self._turns.clear()

    def prompt_for(self, message: str) -> Prompt:
        """Return the conversation with one more message. The oldest turns are dropped until a whole reply fits."""
        if not is_text(message):
            raise RotaError("The message is not valid text. Check the terminal's encoding.")
        limit = min(self._config.max_seq_len, self._spec.context)
        wanted = self._config.max_new_tokens or DEFAULT_REPLY_TOKENS
        for first in range(0, len(self._turns) + 1, 2):
            record = Record(message, None, {}, "The message", tuple(self._turns[first:]))
            ids = self._form.encode_checked(record)
            if len(ids) + min(wanted, limit // 2) <= limit:
                break
        if len(ids) >= limit:
            raise RotaError(f"The message has {len(ids)} tokens, which leaves no room for a reply within {limit}.")
        check_tokens(ids, self._spec.vocab_size, record.where)
        if first:
            logger.warning(f"The oldest {first} turns are dropped, so that the conversation fits into {limit} tokens.")
        return Prompt(0, record, ids, min(wanted, limit - len(ids)), stop=tuple(self._config.stop or ()))

    def reply(self, prompt: Prompt, write: Callable[[str], None]) -> bool:
        """Generate a reply, and pass each new piece of its text to `write`. Return False if it was cut off."""
        shown = ""

        def text_of(ids: Sequence[int]) -> str:
            return response_text(ids, self._form.tokenizer, self._model.stop_ids, prompt.stop)

        def show(text: str) -> None:
            nonlocal shown
            if len(text) > len(shown):
                write(text[len(shown) :])
                shown = text

        def on_token(ids: Sequence[int]) -> None:
            show(text_of(ids).rstrip(INCOMPLETE_CHARACTER))  # a character may span several tokens

        self._replies += 1
        (trajectory,) = self._model.generate([prompt], 1, sampling_of(self._config), self._replies, on_token=on_token)
        text = text_of(trajectory.actions)
        show(text)
        if self._form.chat_template:
            asked = {"role": "user", "content": self._form.text(prompt.record)}
            self._turns = [*prompt.record.history, asked, {"role": "assistant", "content": text}]
        return trajectory.finished


def _for_messages(template: str | None) -> str | None:
    """Return the prompt template for a message, which has no columns. If it names just one, the message fills that."""
    if template is None:
        return None
    fields = template_fields(template)
    advice = f"A message has no columns, so give a --prompt_template that has only {INSTRUCTION}."
    if INSTRUCTION in template:
        if columns := [field for field in fields if len(field) > 1]:  # one letter in braces is taken for mathematics
            logger.warning(f"{{{columns[0]}}} in the prompt template stays as it is. {advice}")
        return template
    if len(fields) > 1:
        raise RotaError(f"The prompt template {template!r} names several columns. {advice}")
    return TEMPLATE_FIELD.sub(lambda match: INSTRUCTION if match[1] else match[0], template)
