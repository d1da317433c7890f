"""Hugging Face folders: causal language models and sequence classifiers."""

from dataclasses import replace
from pathlib import Path

import torch

from rota.config.text import read_json_object
from rota.model.adapter import VALUE_HEAD, AdapterWeights, HeadWeights
from rota.model.layout import EMBEDDING, OUTPUT, base_weights
from rota.weights.base import BaseWeights, check_weights, read_head
from rota.weights.families import family_of
from rota.weights.files import TensorFile
from rota.weights.hub import Location
from rota.weights.settings import Settings


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(read_json_object(index).get("weight_map", {}).values()))]
    return []


def open_hugging_face(location: Location, config: Settings) -> tuple[BaseWeights, AdapterWeights]:
    """The base, and a classifier's head."""
    family = family_of(config)
    spec, names = family.read_spec(config), family.names
    files = [TensorFile(path) for path in weight_files(location.folder)]
    stored = {key: tensor for file in files for key, tensor in file.tensors().items() if "rotary_emb" not in key}

    output, embedding = (names.tensor(f"{module}.weight") for module in (OUTPUT, EMBEDDING))
    if spec.tied_output and output in stored and embedding in stored:
        # Some writers store a tied output twice; a fine-tune may have untied it and kept the config.
        if torch.equal(stored[output].read(), stored[embedding].read()):
            del stored[output]
        else:
            spec = replace(spec, tied_output=False)
    tensors = {name: stored.pop(key) for name in base_weights(spec) if (key := names.tensor(name)) in stored}
    head_key = names.tensor(f"{VALUE_HEAD}.weight")
    stored_head = stored.pop(head_key, None)
    check_weights(tensors, stored.keys(), spec, names, config)
    head = HeadWeights(read_head(head_key, stored_head, spec)) if stored_head else None
    return BaseWeights(location, config, spec, family, False, files, tensors), AdapterWeights(head=head)
