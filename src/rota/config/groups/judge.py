"""The flags of a judge: a language model behind an OpenAI-compatible endpoint that scores responses."""

import json
import os
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from rota.config.flags import Flags, Section
from rota.config.values import Count, Factor, Natural, Text, Utf8

_DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"

_JsonObject = Annotated[dict[str, Any], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)]
_Text = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


class JudgeFlags(Flags):
    """Where the judge is, what it is asked, and how requests are sent."""

    judge_url: str | None = Section.JUDGE.flag(
        None,
        "The base URL of an OpenAI-compatible API, as in http://localhost:8000/v1. A model there, the judge, scores "
        "each response. Default: no judge.",
        "free",
    )
    judge_model: Text | None = Section.JUDGE.flag(None, "The name of the judge's model in that API.", "changeable")
    judge_prompt: Annotated[_Text, Utf8] | None = Section.JUDGE.flag(
        None,
        "What the judge is asked, as a text or the name of a file. Rota fills in {prompt}, {response}, {label} and "
        "any field of the record. Default: a request for a rating from 0 to 10.",
        "changeable",
        by_content=True,
    )
    judge_weight: Factor = Section.JUDGE.flag(1.0, "The judge's weight in the sum of rewards.", "changeable")
    judge_options: Annotated[_JsonObject, Utf8] | None = Section.JUDGE.flag(
        None,
        'More fields for each request, in JSON, as in {"max_tokens": 200}. Default: only a temperature of 0.',
        "changeable",
    )
    judge_key_env: Annotated[str, Field(min_length=1)] | None = Section.JUDGE.flag(
        None,
        f"The environment variable that holds the API's key. Default: {_DEFAULT_KEY_VARIABLE}, if it is set.",
        "free",
    )
    judge_concurrency: Count = Section.JUDGE.flag(
        8, "The most requests that are sent to the judge at the same time.", "free"
    )
    judge_retries: Natural = Section.JUDGE.flag(
        6, "How many times a request is repeated after a timeout, a rate limit or a server error.", "free"
    )

    @property
    def judge_key_variable(self) -> str:
        return self.judge_key_env or _DEFAULT_KEY_VARIABLE

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        # These messages quote no value, since it may be a key that was given in the wrong place.
        self._refuse_without("judge_url", *JudgeFlags.model_fields)
        self._refuse_without("judge_model", "judge_url")
        if self.judge_url:
            url = urlsplit(self.judge_url)
            if url.scheme not in ("http", "https") or not url.hostname or not self.judge_url.isprintable():
                raise ValueError("--judge_url should look like http://localhost:8000/v1.")
            if url.username or url.password or url.query:
                raise ValueError(
                    "--judge_url is saved with the run, so it must hold no password or query. "
                    "Put a key into the environment variable that --judge_key_env names."
                )
            if url.path.rstrip("/").endswith("/chat/completions"):
                raise ValueError("--judge_url should be the API's base URL. Leave out /chat/completions.")
        if self.judge_key_env and not os.environ.get(self.judge_key_env):
            raise ValueError(
                "--judge_key_env should name an environment variable that holds the key, but that is not set."
            )
        return self
