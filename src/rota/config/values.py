"""The kinds of value that flags take."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo
from pydantic_core import PydanticKnownError

from rota.algorithms.table import ALGORITHMS, POLICY_LOSSES
from rota.config.iterables import list_records
from rota.config.text import plain_name

Records = Sequence[Mapping[str, Any]]
Function = Callable[..., Any]
ModelImpl = Literal["auto", "native", "transformers"]
Pooling = Literal["last", "mean", "dense"]
KlEstimator = Literal["k1", "k2", "k3"]
Schedule = Literal["constant", "linear", "cosine"]
Strategy = Literal["naive", "ddp", "zero2", "zero2_cpu", "fsdp", "fsdp_cpu"]

_Numeric = TypeVar("_Numeric", int, float)

ENVIRONMENT_LIBRARIES = ("gem", "textarena", "reasoning_gym", "rota")

_SINKS = ("tensorboard", "wandb")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MAX_SECONDS = 1e9  # 31 years; a longer time means the same, and would overflow a timer
_MAX_FP32 = 3.4e38
_MAX_FACTOR = 1e12  # of rewards, losses or weights, whose gradients are squared in fp32
_MAX_LORA_RANK = 2**16  # above the hidden size of any model


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("should be a path")
    return os.path.expanduser(value)  # noqa: PTH111 - Path would rewrite './model' into a hub id


def listed_paths(value: Any) -> list[Path]:
    """Return the paths that a text names. Commas separate them, unless one file or folder has the whole name."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("should be a path")
    whole = os.path.expanduser(value)  # noqa: PTH111 - Path raises for an unknown user
    if value and os.path.exists(whole):  # noqa: PTH110 - Path raises for a list that is too long to be a name
        return [Path(whole)]
    return [Path(_path(name.strip())) for name in str(value).split(",") if name.strip()]


def _utf8(value: Any) -> Any:
    """Refuse a text, or JSON values, with a lone surrogate. Python reads a byte that is not UTF-8 as one."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise ValueError("should be valid UTF-8 (check the encoding of the terminal or script that gives it)") from None
    return value


def _path_or_records(value: Any, info: ValidationInfo) -> str | Records:
    """Return a path or a list of records. An iterable is read here, once, so that a config can be copied and sent."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str | bytes | os.PathLike):
        return _path(value)
    if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
        raise ValueError("should be a path or an iterable of records")
    return list_records(value, str(info.field_name))


def seed_count(source: str) -> int:
    """Return N if a source of records is `seeds:N`, and else 0."""
    return int(match[1]) if (match := re.fullmatch(r"seeds:([0-9]{1,7})", source)) else 0


def is_environment_id(source: object) -> bool:
    """Return whether a value of --env names a library's game, and not a class of the user's."""
    return isinstance(source, str) and source.partition(":")[0] in ENVIRONMENT_LIBRARIES


def _environment(value: Any) -> str | Function:
    if is_environment_id(value):
        return value
    try:
        return _function(value)
    except ValueError:
        ids = ", ".join(f"{library}:ID" for library in ENVIRONMENT_LIBRARIES)
        raise ValueError(f"should be a class, given as FILE.py:NAME or MODULE:NAME, or one of {ids}") from None


def _function(value: Any) -> str | Function:
    if callable(value):
        return value
    file, _, name = str(value).rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError("should look like FILE.py:NAME or MODULE:NAME")
    return f"{_path(file)}:{name}"


def _functions(value: Any) -> str | Function | tuple[str | Function, ...]:
    """Read one function or several. A comma separates them only after a name, since a path may hold one too."""
    functions: list[str | Function] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if callable(item):
            functions.append(item)
            continue
        pending = ""
        for piece in str(item).split(","):
            if not pending and piece.strip().isidentifier() and functions:  # as in a.py:f,g
                piece = f"{str(functions[-1]).rpartition(':')[0]}:{piece.strip()}"
            pending += piece
            if re.search(r":\w+\s*$", pending):
                functions.append(_function(pending.strip()))
                pending = ""
            elif pending.strip():
                pending += ","
        if pending.strip():
            _function(pending)
    if not functions:
        raise ValueError("should name at least one function")
    return functions[0] if len(functions) == 1 else tuple(functions)


def _weights(value: Any) -> float | tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    try:
        weights = tuple(float(word) for item in items for word in str(item).strip("[]()").split(","))
    except ValueError:
        weights = ()
    if not weights or not all(map(math.isfinite, weights)):
        raise ValueError("should be a finite number for each function, as in 1,0.5")
    for weight in weights:
        _factor(weight)
    return weights[0] if len(weights) == 1 else weights


def _factor(value: float) -> float:
    if abs(value) > _MAX_FACTOR:
        raise ValueError(f"should be at most {_MAX_FACTOR:g} in size, since training would overflow fp32")
    return value


def _fits_fp32(value: _Numeric) -> _Numeric:
    if abs(value) > _MAX_FP32:
        raise ValueError(f"should be at most {_MAX_FP32:g}, the largest number in fp32")
    return value


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _rollout_size(value: Any) -> int | str:
    text = str(value).lower()
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise ValueError("should be a positive whole number, or 'all'")
    return text if text == "all" else _fits_fp32(int(text))


def _lora_rank(rank: int) -> int:
    if rank < -1:
        raise ValueError("should be at least 1, or 0 to train all weights")
    if rank > _MAX_LORA_RANK:
        raise ValueError(f"should be at most {_MAX_LORA_RANK}, or 0 to train all weights")
    return max(rank, 0)


def _lora_targets(value: Any) -> str:
    words = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    if not words:
        raise ValueError("should name modules, as in q_proj,v_proj")
    return ",".join(sorted({str(word) for word in words}))


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return name


def _quant_bits(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError("should be 8 or 4 (a GPTQ file's bits are read from the file)")
    return bits


def _group_size(size: int) -> int:
    if size < 2 and size != -1:
        raise ValueError("should be at least 2, or -1 for one group in each row")
    return size


def _temperature(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError("should be above 0; for greedy rollouts use --top_k 1")
    return _divisor(temperature)


def _divisor(value: float) -> float:
    if 0 < value < 1 / _MAX_FACTOR:
        raise ValueError(f"should not lie between 0 and {1 / _MAX_FACTOR:g}, since dividing by it would overflow fp32")
    return value


def _dtype_name(value: Any) -> Any:
    name = str(value).lower()
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(name, name)


def read_seconds(value: Any) -> float:
    """Read a duration. "1:30" is refused: SLURM reads it as 90 seconds, and people as 90 minutes."""
    text = re.sub(r"^(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", str(value).lower().replace(" ", ""))
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    part = r"(\d+(?:\.\d+)?)([dhms])"
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text))
    if not re.fullmatch(f"({part})+", text) or not seconds:
        raise ValueError("should be a time above 0: seconds, or as in 90m, 1h30m or 1:30:00")
    return min(seconds, _MAX_SECONDS)


def _rounds_or_time(value: Any) -> int | str:
    text = str(value).strip()
    if text.isdecimal() and int(text) > 0:
        return int(text)
    with contextlib.suppress(ValueError):
        if re.search("[a-z:]", text, re.IGNORECASE) and read_seconds(text):
            return text
    raise ValueError("should be a number of rounds, or a time as in 90s, 10m or 1h30m")


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(plain_name, value if isinstance(value, list | tuple) else str(value).split(",")))


def _sinks(value: Any) -> tuple[str, ...]:
    if _names(value) == ("none",):  # as in TRL
        return ()
    if not set(_names(value)) <= set(_SINKS):
        raise ValueError(f"should name some of {', '.join(_SINKS)}")
    return _names(value)


def _algorithm(value: Any) -> str:
    return _one_of(value, list(ALGORITHMS))


def _policy_loss(value: Any) -> str:
    return _one_of(value, POLICY_LOSSES)


def _one_of(value: Any, names: Sequence[str]) -> str:
    name = str(value).lower()
    if name not in names:
        raise PydanticKnownError("literal_error", {"expected": " or ".join(map(repr, names))})
    return name


Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Utf8 = AfterValidator(_utf8)
Text = Annotated[str, Utf8]
PathText = Annotated[str, PlainValidator(_path)]
ModelFolder = Annotated[PathText, Utf8]  # one that is written: safetensors and tokenizers take no other paths
RecordSource = Annotated[str | Records, PlainValidator(_path_or_records)]
FunctionSource = Annotated[str | Function, PlainValidator(_function)]
EnvironmentSource = Annotated[str | Function, PlainValidator(_environment)]
FunctionSources = Annotated[str | Function | tuple[str | Function, ...], PlainValidator(_functions)]
Weights = Annotated[float | tuple[float, ...], PlainValidator(_weights)]
PolicyLossName = Annotated[str, PlainValidator(_policy_loss)]
AlgorithmName = Annotated[str, PlainValidator(_algorithm)]
Integer = Annotated[int, BeforeValidator(_not_a_bool), AfterValidator(_fits_fp32)]
Number = Annotated[float, BeforeValidator(_not_a_bool)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Factor = Annotated[Number, AfterValidator(_factor)]
NonNegativeFactor = Annotated[NonNegative, AfterValidator(_factor)]
PositiveFactor = Annotated[Positive, AfterValidator(_factor)]
LearningRate = Annotated[NonNegative, AfterValidator(_fits_fp32)]
ClipRange = Annotated[Positive, AfterValidator(_fits_fp32)]
Share = Annotated[Number, Field(ge=0, le=1)]
LoraRank = Annotated[Integer, AfterValidator(_lora_rank)]
LoraTargets = Annotated[str, PlainValidator(_lora_targets)]
QuantBits = Annotated[Integer, AfterValidator(_quant_bits)]
GroupSize = Annotated[Integer, AfterValidator(_group_size)]
RolloutSize = Annotated[int | Literal["all"], PlainValidator(_rollout_size)]
Temperature = Annotated[Number, AfterValidator(_temperature)]
TemperatureOrZero = Annotated[NonNegative, AfterValidator(_divisor)]
Device = Annotated[str, Lowercase, AfterValidator(_device)]
Dtype = Annotated[Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(_dtype_name)]
Seconds = Annotated[float, PlainValidator(read_seconds)]
RoundsOrTime = Annotated[int | str, PlainValidator(_rounds_or_time)]
Names = Annotated[tuple[str, ...], PlainValidator(_names)]
Sinks = Annotated[tuple[str, ...], PlainValidator(_sinks)]
Task = Annotated[
    Literal["gsm8k", "svamp", "asdiv", "math", "mmlu", "arc", "csqa", "bbh", "agieval", "exact"], Lowercase
]
