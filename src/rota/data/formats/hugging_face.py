"""Read `save_to_disk` folders and data sets on the Hugging Face hub. This needs the `datasets` extra."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rota.config.iterables import list_records, several_splits
from rota.config.text import read_json_object
from rota.errors import RotaError
from rota.extras import missing_extra

_HUB_NAME = re.compile(r"hf://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^@]+))?@(?P<split>.+)")
_SPLITS_FILE = "dataset_dict.json"


def is_hub_name(source: str) -> bool:
    return source.startswith("hf://")


def is_dataset(source: str) -> bool:
    """Return whether a source is a name on the hub, or a folder that `save_to_disk` wrote."""
    if is_hub_name(source):
        return True
    folder = Path(source)
    has_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_split or (folder / _SPLITS_FILE).is_file()


def dataset_records(source: str, flag: str) -> Iterator[tuple[Any, str]]:
    """Yield each row of a data set, with its place for messages."""
    dataset = _from_hub(source) if is_hub_name(source) else _from_disk(source)
    for number, row in enumerate(list_records(dataset, f"{flag} {source}"), 1):
        yield row, f"{source}, row {number}"


def _from_hub(source: str) -> Any:
    name = _HUB_NAME.fullmatch(source)
    if not name:
        raise RotaError(
            f"{source} should look like hf://datasets/OWNER/NAME[:CONFIG]@SPLIT, "
            "as hf://datasets/openai/gsm8k:main@train does."
        )
    datasets = _import_datasets(source)
    try:
        return datasets.load_dataset(name["repository"], name["config"], split=name["split"])
    except Exception as error:  # the library and its HTTP client have no common base of errors
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        cure = ""
        if isinstance(error, datasets.exceptions.DatasetNotFoundError):
            cure = " If it is private or gated, log in with `hf auth login` or set HF_TOKEN."
        elif not name["config"] and "Config name is missing" in reason:
            reason = reason.partition(" Example of usage")[0]
            cure = f" Write it as hf://datasets/{name['repository']}:CONFIG@{name['split']}."
        raise RotaError(f"{source} cannot be loaded: {reason}.{cure}") from error


def _from_disk(source: str) -> Any:
    folder = Path(source)
    if (folder / _SPLITS_FILE).is_file():
        splits = [str(split) for split in read_json_object(folder / _SPLITS_FILE).get("splits", [])]
        raise several_splits(source, splits, str(folder / next(iter(splits), "train")))
    datasets = _import_datasets(source)
    try:
        return datasets.load_from_disk(str(folder.absolute()))
    except Exception as error:  # damaged files fail in Arrow, in the JSON parser, or in the library itself
        raise RotaError(f"{source} is not a whole save_to_disk folder ({error}). Save or copy it again.") from error


def _import_datasets(source: str) -> Any:
    try:
        import datasets
        import datasets.exceptions  # which a folder of the user's that is named `datasets` does not have
    except ImportError:
        raise missing_extra(f"Reading the data set {source}", "datasets") from None
    return datasets
