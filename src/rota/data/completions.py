"""A response's tokens as a model should learn to write them."""

from collections.abc import Collection

from rota.data.prompts import Prompt, PromptFormat


def completion_ids(form: PromptFormat, prompt: Prompt, response: str, stop_ids: Collection[int]) -> list[int]:
    """What follows the prompt's own ids, up to a stop token: the one that closes a turn in the template, or EOS."""
    tokenizer, record = form.tokenizer, prompt.record
    ids = tokenizer.encode_bare(response)
    within = sum(id_ in stop_ids for id_ in ids)  # a response may spell one out
    if form.chat_template is not None:
        messages = [*form.messages(record.instruction, record.history), {"role": "assistant", "content": response}]
        whole = tokenizer.render_chat(messages, form.chat_template, add_generation_prompt=False)
        opening, (together,) = form.render(record.instruction, record.history), form.encode_rendered([whole])
        if together[: len(prompt.ids)] == prompt.ids:
            ids = together[len(prompt.ids) :]
        elif whole.startswith(opening):  # a token would span the seam, and PPO's prompt ends there
            (ids,) = form.encode_rendered([whole.removeprefix(opening)])
        if stops := [at for at, id_ in enumerate(ids) if id_ in stop_ids][within:]:
            return ids[: stops[0] + 1]
    closing = sorted(stop_ids)[:1] if tokenizer.eos_id is None else [tokenizer.eos_id]
    return ids + closing
