"""LaTeX's \\boxed{}, in which both MATH's solutions and models put their answers."""

import re
from dataclasses import dataclass

_TOKEN = re.compile(r"(?P<box>\\(?:boxed|fbox)\s?\{)|\\boxed (?P<bare>[^\s${}]+)|\\.|[{}]")


@dataclass(frozen=True)
class Box:
    start: int
    end: int
    content: str


def boxes(text: str) -> list[Box]:
    """The boxes that are closed and hold no other, in order."""
    found: list[Box] = []
    opened: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text):
        if token["bare"]:
            found.append(Box(token.start(), token.end(), token["bare"].rstrip(".")))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            if opening["box"] and not (found and found[-1].start > opening.start()):
                found.append(Box(opening.start(), token.end(), text[opening.end() : token.start()].strip()))
    return found
