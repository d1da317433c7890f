"""From a folder name or a hub id to a folder on disk."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from rota.errors import RotaError, did_you_mean

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
# Many repositories hold the weights in several formats. Only the first that is there is fetched.
_WEIGHT_FILES = [
    ["model*.safetensors", "gptq_model*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "gptq_model*.bin", "adapter_model.bin", "consolidated.*.pth"],
]
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str  # a hub id or an absolute path: what finds the model again
    revision: str | None = None


class Locator:
    """Finds a hub id at the revision at which it first did, even in an earlier process."""

    def __init__(self, revisions: Mapping[str, str] | None = None) -> None:
        self.revisions = dict(revisions or {})

    def locate(self, name: str, revision: str | None = None, *, with_weights: bool = True) -> Location:
        key = f"{name}@{revision}" if revision else name
        location = locate(name, self.revisions.get(key, revision), with_weights=with_weights)
        if location.revision:
            self.revisions[key] = location.revision
        return location


def locate(name: str, revision: str | None = None, *, with_weights: bool = True) -> Location:
    path = Path(name)
    if path.is_dir():
        return Location(path.absolute(), str(path.resolve()))
    if path.exists():
        raise RotaError(f"{name} is a file. Give the folder that holds it.")
    if not _HUB_ID.fullmatch(name):
        raise RotaError(f"There is no folder {name}.{_similar_folder(path)}")
    for patterns in _WEIGHT_FILES if with_weights else [[]]:
        folder = _download(name, revision, [*_SMALL_FILES, *patterns])
        if any(file for pattern in patterns for file in folder.glob(pattern)):
            break
    return Location(folder, name, revision=folder.name)


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]
            )
        )
    except errors.GatedRepoError:
        raise RotaError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise RotaError(
            f"{name} is neither a folder nor a model on the Hugging Face hub.{_similar_folder(Path(name))} "
            "If it is a private model, log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise RotaError(f"{name} has no revision {revision} on the hub. Download it to a folder instead.") from None
    except Exception as error:  # network errors have no common base across the hub client's versions
        return _from_cache(name, revision, error)


def _from_cache(name: str, revision: str | None, cause: Exception) -> Path:
    """Another library may have cached fewer files than Rota asks for, and still all that it needs."""
    for file in ("config.json", "adapter_config.json", "tokenizer_config.json"):
        cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str) and isinstance(cause, errors.LocalEntryNotFoundError):
            return Path(cached).parent
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        reason, cure = "HF_HUB_OFFLINE is set", "Unset it for one run"
    else:
        reason, cure = (f"the hub did not deliver it ({str(cause).splitlines()[0]})", "Check the name and the network")
    raise RotaError(
        f"{name} is neither a folder nor in the Hugging Face cache, and {reason}.{_similar_folder(Path(name))} "
        f"{cure}, or fetch it elsewhere with `hf download {name} --local-dir FOLDER` and give that folder."
    ) from cause


def _similar_folder(path: Path) -> str:
    prefix = "" if path.parent == Path() else f"{path.parent}/"
    return did_you_mean(path.name, [other.name for other in path.parent.glob("*/")], prefix)
