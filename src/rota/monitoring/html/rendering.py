"""Renders a page from its Jinja template, which escapes all text."""

import base64
import hashlib
import json
import re
from importlib.resources import files
from typing import Any

import jinja2

from rota.monitoring.health import Line, finite_value
from rota.monitoring.html import curves, episodes
from rota.monitoring.html.charts import brief

# Lone surrogates cannot be written as UTF-8, and a browser hides or drops control characters.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def render(template: str, **variables: Any) -> str:
    """Return a whole page, with the style sheet inside it."""
    style = (files(__package__) / "templates" / "style.css").read_text(encoding="utf-8")
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = _TEMPLATES.get_template(template).render(style=style, style_hash=style_hash, **variables)
    return _UNSHOWABLE.sub(_visible_symbol, page)


def _visible_symbol(match: re.Match[str]) -> str:
    """Return the Unicode control picture for a character below the space, and the replacement character otherwise."""
    character = match[0]
    return chr(0x2400 + ord(character)) if character < " " else "\ufffd"


def _clip(value: Any, max_chars: int) -> str:
    """Shorten a long text to its first and last characters, `max_chars` in all.

    The end is kept because a prompt's question and a response's answer often come last.
    """
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} [\u2026] {text[-max_chars // 2 :]}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s" if seconds >= 0.01 else "< 0.01 s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _show(line: Line, key: str, style: str = "") -> str:
    """Format the metric `key` with the format spec `style`, or with `brief` by default. A missing one is a dash."""
    value = finite_value(line, key)
    if value is None:
        return "\u2013"
    return format(value, style) if style else brief(value)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(brief=brief, clip=_clip, duration=_duration, figure=finite_value, show=_show, styled=format)
_TEMPLATES.filters["transcript"] = episodes.transcript
_TEMPLATES.filters["split_at_flags"] = re.compile(r"(--\w+)").split
_TEMPLATES.globals["readings"] = curves.readings
