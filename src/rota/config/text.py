"""Reading the user's text files."""

import codecs
import json
from pathlib import Path
from typing import Any

from rota.errors import RotaError, did_you_mean


def read_text(path: Path) -> str:
    """The file's text, from UTF-8 or (given a byte-order mark) UTF-16, with every line ending as \\n."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        neighbours = [other.name for other in path.parent.glob("*")]
        raise RotaError(f"{path} does not exist.{did_you_mean(path.name, neighbours)}") from None
    except OSError as error:
        raise RotaError(f"{path} cannot be read: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RotaError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise RotaError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
    if not isinstance(content, dict):
        raise RotaError(f"{path} should hold one JSON object.")
    return content
