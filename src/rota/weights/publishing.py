"""Uploading an export to the Hugging Face hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi, errors

from rota.errors import RotaError

# An earlier upload's model is removed, since a loader would otherwise find it beside the new one.
# No pattern has a *, which would also match the files in the repository's folders.
_SHARD = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]"
_MODEL_FILES = [
    *("model.safetensors", f"model{_SHARD}.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", f"pytorch_model{_SHARD}.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
    *("consolidated.[0-9][0-9].pth", "params.json", "config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
]


def check_login() -> None:
    """Refuse to start unless the hub accepts the user's token."""
    try:
        HfApi().whoami()
    except errors.LocalTokenNotFoundError:
        raise RotaError("--push_to_hub needs a token. Log in with `hf auth login`, or set HF_TOKEN.") from None
    except Exception as error:  # network errors have no common base across the hub client's versions
        raise RotaError(
            f"--push_to_hub cannot log in to the hub: {_reason(error)} Check the network and the token."
        ) from error


def push(folder: Path, repository: str, *, private: bool) -> str:
    """Upload a folder to a repository, which is made if it does not exist, and return its address."""
    api = HfApi()
    try:
        address = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=repository, folder_path=folder, delete_patterns=_MODEL_FILES, commit_message="Upload from Rota"
        )
    except Exception as error:
        retry = shlex.join(["hf", "upload", repository, str(folder), ".", *(["--private"] if private else [])])
        raise RotaError(
            f"The upload to {repository} failed: {_reason(error)} The export in {folder} is complete. "
            f"To upload it later, run: {retry}"
        ) from error
    return str(address)


def _reason(error: Exception) -> str:
    text = getattr(error, "server_message", None) or str(error).strip() or type(error).__name__
    return f"{text.splitlines()[0].rstrip('.')}."
