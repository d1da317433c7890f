"""Hugging Face folders, read and written: causal language models and sequence classifiers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rota.config.text import read_json_object
from rota.model.adapter import VALUE_HEAD, AdapterWeights, HeadWeights
from rota.model.layout import EMBEDDING, OUTPUT, base_weights
from rota.model.spec import ModelSpec
from rota.parallel.device import release_memory
from rota.weights.base import BaseWeights, check_weights, read_head
from rota.weights.families import Family, family_of
from rota.weights.families.llama import llama_config
from rota.weights.files import StoredTensor, TensorFile
from rota.weights.gptq import take_packed
from rota.weights.hub import Location
from rota.weights.settings import Settings

_BUFFER = re.compile(r"rotary_emb|\.attn\.(masked_)?bias$")  # what old versions saved beside the weights
_SHARD_BYTES = 2**30


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(read_json_object(index).get("weight_map", {}).values()))]
    return [file for kind in ("safetensors", "bin") for file in folder.glob(f"gptq_model*.{kind}")][:1]


def open_hugging_face(
    location: Location, config: Settings, paths: Sequence[Path] = (), group_size: int | None = None
) -> tuple[BaseWeights, AdapterWeights]:
    """The base, and a classifier's head. `paths` are its files, if not the folder's; `group_size` is GPTQ's."""
    family = family_of(config)
    spec, names = family.read_spec(config), family.names
    files = [TensorFile(path) for path in paths or weight_files(location.folder)]
    stored = {
        family.full_key(key): tensor
        for file in files
        for key, tensor in file.tensors().items()
        if not _BUFFER.search(key)
    }

    output, embedding = (names.tensor(f"{module}.weight") for module in (OUTPUT, EMBEDDING))
    if spec.tied_output and output in stored and embedding not in stored:
        stored[embedding] = stored.pop(output)
    elif spec.tied_output and output in stored:
        # Some writers store a tied output twice; a fine-tune may have untied it and kept the config.
        if torch.equal(stored[output].read(), stored[embedding].read()):
            del stored[output]
        else:
            spec = replace(spec, tied_output=False)
    tensors = take_packed(stored, spec, family, config, group_size)
    for name in base_weights(spec):
        if names.tensor(name) in stored:
            tensors[name] = _in_layout(name, stored.pop(names.tensor(name)), family, spec)
    head_key = names.tensor(f"{VALUE_HEAD}.weight")
    stored_head = stored.pop(head_key, None)
    check_weights(tensors, stored.keys(), spec, names, config)
    head = HeadWeights(read_head(head_key, stored_head, spec)) if stored_head else None
    return BaseWeights(location, config, spec, family, False, files, tensors), AdapterWeights(head=head)


def hugging_face_config(base: BaseWeights) -> dict[str, Any]:
    values = llama_config(base.spec) if base.is_meta else dict(base.config.values)
    return values | {"tie_word_embeddings": base.spec.tied_output}


def write_hugging_face(
    folder: Path, base: BaseWeights, head: HeadWeights | None, dtype: torch.dtype, stop_ids: Sequence[int]
) -> None:
    """A shard at a time. With a head it is a classifier, and has no output."""
    shards: list[dict[str, int]] = []
    for tensors in _shards(base, head, dtype):
        save_file(tensors, folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        shards.append({key: tensor.nbytes for key, tensor in tensors.items()})
        tensors.clear()
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for number, name in enumerate(names):
        (folder / f"shard-{number}").rename(folder / (name if len(names) > 1 else "model.safetensors"))
    if len(names) > 1:
        index = {
            "metadata": {"total_size": sum(size for shard in shards for size in shard.values())},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    stale: tuple[str, ...] = (
        "quantization_config",
        "auto_map",
        "_name_or_path",
        "id2label",
        "label2id",
        "num_labels",
        "_num_labels",
    )
    stale += ("task_specific_params",)  # GPT-2's turns sampling on
    config = {key: value for key, value in hugging_face_config(base).items() if key not in stale}
    config |= {"eos_token_id": list(stop_ids), "bos_token_id": None} if base.is_meta else {}
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    config["architectures"] = [base.family.classifier_class if head else base.family.causal_class]
    if head:
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_generation_config(folder: Path, stop_ids: Sequence[int], prompting: Mapping[str, Any]) -> None:
    """As in evaluation, which is greedy. transformers reads that from do_sample, and servers from the temperature."""
    config: dict[str, Any] = {"do_sample": False, "temperature": 0.0}
    config |= {"eos_token_id": list(stop_ids), "pad_token_id": stop_ids[0]} if stop_ids else {}
    if prompting.get("max_new_tokens"):
        config["max_new_tokens"] = prompting["max_new_tokens"]
    elif prompting.get("max_seq_len"):
        config["max_length"] = prompting["max_seq_len"]
    (folder / "generation_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _shards(base: BaseWeights, head: HeadWeights | None, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    family, spec = base.family, base.spec
    shard = {family.names.tensor(f"{VALUE_HEAD}.weight"): head.weight.to(dtype)} if head else {}
    for name, stored in base.tensors.items():
        if head and name == f"{OUTPUT}.weight":
            continue
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        tensor = family.rows_to_file(name, stored.read(), spec)
        tensor = tensor.T if family.is_transposed(name, spec) else tensor
        shard[family.names.tensor(name)] = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        base.unmap()
        release_memory(tensor.device)  # the holes that merging leaves between the shard's tensors
    yield shard


def _in_layout(name: str, stored: StoredTensor, family: Family, spec: ModelSpec) -> StoredTensor:
    is_transposed = family.is_transposed(name, spec)

    def read() -> Tensor:
        return family.rows_to_layout(name, stored.read().T if is_transposed else stored.read(), spec)

    return StoredTensor(stored.shape[::-1] if is_transposed else stored.shape, read)
