"""Find stop strings in the text of a response while it is generated."""

from collections.abc import Collection, Sequence

from rota.data.tokenizers import Tokenizer

_MIN_KEPT_TOKENS = 4
INCOMPLETE_CHARACTER = "\ufffd"


class StopFinder:
    """Tells after each token of a response whether its text now holds a stop string.

    It decodes only the last tokens, so the cost of a step does not grow with the response.
    """

    def __init__(self, stop: Sequence[str], tokenizer: Tokenizer) -> None:
        self._stop = stop
        self._decode = tokenizer.decode
        # A token such as BOS has no text, so one that is named as a stop string is found by its id.
        ids = [tokenizer.vocabulary[text] for text in stop if text in tokenizer.vocabulary]
        self._special_ids = {id_ for id_ in ids if not tokenizer.decode([id_, id_])}
        self._longest = max(len(text.encode(errors="replace")) for text in stop)  # in bytes
        self._start = 0  # no stop string can begin before this token

    def __call__(self, response_ids: Sequence[int]) -> bool:
        if len(response_ids) == 1:  # the next turn of an episode has begun
            self._start = 0
        text = self._decode(response_ids[self._start :])
        if response_ids[-1] in self._special_ids or any(stop in text for stop in self._stop):
            return True
        self._skip_old_tokens(response_ids, text)
        return False

    def _skip_old_tokens(self, response_ids: Sequence[int], text: str) -> None:
        """Move the start forward, if the tokens after it still decode to a long enough end of `text`.

        They may not: a character can span several tokens, and a token such as BOS has no text.
        """
        count = self._longest + _MIN_KEPT_TOKENS
        if len(response_ids) - self._start < 2 * count:
            return
        kept = self._decode(response_ids[-count:])
        if text.endswith(kept) and INCOMPLETE_CHARACTER not in kept and len(kept.encode()) >= self._longest:
            self._start = len(response_ids) - count


def response_text(ids: Sequence[int], tokenizer: Tokenizer, stop_ids: Collection[int], stop: Sequence[str]) -> str:
    """Return the text of a response, without a stop token but with a stop string."""
    return through_first_stop(tokenizer.decode(ids[:-1] if ids and ids[-1] in stop_ids else ids), stop)


def through_first_stop(text: str, stop: Sequence[str]) -> str:
    """Return a text up to the end of its first stop string, which may lie inside a token."""
    return text[: min((text.index(string) + len(string) for string in stop if string in text), default=len(text))]
