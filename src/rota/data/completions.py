"""Tokenise a response as the target that a model should learn to generate."""

from collections.abc import Collection, Sequence
from itertools import groupby

from rota.data.conversations import REASONING_KEYS, Turn, other_keys, reasoning_of
from rota.data.notices import Notices
from rota.data.observations import ObservationEncoder
from rota.data.prompt_checks import notice_unwritten_key
from rota.data.prompts import Prompt, PromptFormat
from rota.errors import RotaError
from rota.reasoning import after_opening, closing_marker, markers_in, split_at_markers


def completion_ids(
    form: PromptFormat, prompt: Prompt, response: Turn, stop_ids: Collection[int], notices: Notices
) -> list[int]:
    """Return the token ids that follow the prompt's ids, up to and including a stop token.

    That stop token is the one with which the chat template closes the assistant's turn, or else EOS.
    """
    tokenizer = form.tokenizer
    record = prompt.record
    content = form.escape(response["content"], "assistant")
    ids = tokenizer.encode_bare(content) if content == response["content"] else tokenizer.encode_escaped(content)
    stops_in_response = sum(id_ in stop_ids for id_ in ids)  # the response's own text may spell out a stop token
    written = ""
    if form.chat_template is not None:
        full_text = form.render_chat(record, response)
        prompt_text = form.render_chat(record)
        if form.rules >= 2:
            written = _response_text(form, prompt, prompt_text, full_text, response, notices)
            full_text = prompt_text + written
        (full_ids,) = form.encode_rendered([full_text])
        if full_ids[: len(prompt.ids)] == prompt.ids:
            ids = full_ids[len(prompt.ids) :]
        elif full_text.startswith(prompt_text):
            # A token would span the end of the prompt. In PPO the prompt's tokens end there, so encode the rest alone.
            (ids,) = form.encode_rendered([full_text.removeprefix(prompt_text)])
    for name, value in other_keys(response).items():
        escaped = form.escape(value, "assistant")
        fills_open_block = prompt.open_reasoning and name in REASONING_KEYS and str(escaped).strip() in written
        if not fills_open_block and not form.writes(name, escaped, written):
            notice_unwritten_key(name, record.where, notices)
    stop_positions = [position for position, id_ in enumerate(ids) if id_ in stop_ids]
    if len(stop_positions) > stops_in_response:
        end_of_turn = stop_positions[stops_in_response]
        return ids[: end_of_turn + 1]
    closing = sorted(stop_ids)[:1] if tokenizer.eos_id is None else [tokenizer.eos_id]
    return ids + closing


def conversation_tokens(
    form: PromptFormat, prompt: Prompt, turns: Sequence[Turn], stop_ids: Collection[int], notices: Notices
) -> tuple[list[int], list[bool]]:
    """Return the tokens of the turns that follow a prompt, and for each token whether it is learned.

    They are put together as an episode's are, so the model learns what it will read and write when it uses tools.
    """
    if form.chat_template is None:
        raise RotaError("a conversation with tool calls needs a chat template. Give --chat_template FILE.")
    encoder = ObservationEncoder(form, stop_ids)
    encoder.check_tool_results(prompt.record)
    ids: list[int] = []
    mask: list[bool] = []
    for is_assistant, run in groupby(turns, lambda turn: turn["role"] == "assistant"):
        messages = list(run)
        if not is_assistant:
            part = encoder.encode(messages, prompt.record, ids[-1])
        elif len(messages) > 1:
            raise RotaError("two turns of the assistant follow each other. Join them into one.")
        else:
            response = {key: value for key, value in messages[0].items() if key != "weight"}
            part = completion_ids(form, prompt, response, stop_ids, notices)
            written = form.tokenizer.spell(part)
            if not all(call["function"]["name"] in written for call in response.get("tool_calls", ())):
                raise RotaError(
                    "the chat template leaves out a tool call. Give a --chat_template that is made for tools."
                )
        ids += part
        mask += [is_assistant and messages[0].get("weight") != 0] * len(part)
    if True not in mask:
        raise RotaError(
            "every turn of the assistant has the 'weight' 0, so there is nothing to learn. Remove the record."
        )
    end = len(mask) - mask[::-1].index(True)
    return ids[:end], mask[:end]


def _response_text(
    form: PromptFormat, prompt: Prompt, prompt_text: str, full_text: str, response: Turn, notices: Notices
) -> str:
    """Return the text that should follow a prompt, with the end of the turn.

    It is the template's own rendering where that continues the prompt and has the reasoning in one closed block.
    Many templates render a finished turn otherwise than a model writes it, and then the text is put together here.
    """
    where = prompt.record.where
    content = form.escape(response["content"], "assistant")
    reasoning = form.escape(reasoning_of(response), "assistant").strip()
    closing = closing_marker(prompt.open_reasoning)
    if closing and not reasoning and closing not in content:
        if after_opening(prompt_text, content) != content:
            notices.warn("have a response whose reasoning never closes", where)
            return after_opening(prompt_text, content) + form.frame.after_assistant
        notices.warn(
            f"have a response without reasoning, although the prompt opens {prompt.open_reasoning}. "
            "The model learns to close that block at once",
            where,
        )
    ends_in_marker = not split_at_markers(prompt_text)[-1].strip()
    if not closing and ends_in_marker and not split_at_markers(content)[0].strip():
        notices.warn(
            "have a response with reasoning, although the chat template has closed that block in the prompt. "
            "Check --chat_template_kwargs",
            where,
        )

    last_turns = _from_last_user_turn(form, prompt, prompt_text)
    rendered = None
    if full_text.startswith(prompt_text):
        rendered = full_text.removeprefix(prompt_text)
    elif last_turns and last_turns in full_text:  # the template writes earlier turns otherwise once there is a response
        rendered = full_text.rpartition(last_turns)[2]
    if rendered is not None and _keeps_reasoning(rendered, content, reasoning, prompt.open_reasoning):
        return rendered

    text = after_opening(prompt_text, content)
    if closing and closing not in text:
        text = f"{reasoning}\n{closing}\n\n{text}"
    return text + form.frame.after_assistant


def _from_last_user_turn(form: PromptFormat, prompt: Prompt, prompt_text: str) -> str:
    """Return a prompt's text from the start of its instruction on, or "" if the template has changed that."""
    _, instruction, rest = prompt_text.rpartition(form.escape(form.text(prompt.record)).strip())
    return instruction and instruction + rest


def _keeps_reasoning(rendered: str, content: str, reasoning: str, open_marker: str) -> bool:
    """Return whether a rendered response has all its reasoning, closes the prompt's open block, and adds no other."""
    if open_marker:
        opens_again = after_opening(open_marker, rendered) != rendered
        if opens_again or closing_marker(open_marker) not in rendered or reasoning not in rendered:
            return False
    markers = markers_in(rendered)
    own_markers = markers_in(content)
    if not own_markers:
        return True
    has_all_text = all(part.strip() in rendered for part in split_at_markers(content))
    return has_all_text and all(markers.count(marker) <= own_markers.count(marker) for marker in own_markers)
