"""The frozen weights of a base model on disk, behind one interface for every checkpoint format."""

import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from rota.errors import RotaError, first_few
from rota.model.layout import OUTPUT, QUERY_KEY_VALUE, base_weights, block_matrices
from rota.model.quantised import Codes, PackedWeight, Quantisation
from rota.model.spec import ModelSpec
from rota.parallel.group import Group
from rota.weights.families import Family, ModuleNames
from rota.weights.files import StoredTensor, TensorFile
from rota.weights.hub import Location
from rota.weights.settings import Settings

# Mapped pages count as resident memory, so the files are unmapped each time this much has been read.
_BYTES_PER_MAPPING = 2**28


@dataclass(frozen=True)
class BaseWeights:
    """A base model's architecture and its weights, which stay on disk until they are read."""

    location: Location
    config: Settings
    spec: ModelSpec
    family: Family
    is_meta: bool  # whether the files are in Meta's format (consolidated.NN.pth)
    files: Sequence[TensorFile]
    tensors: Mapping[str, StoredTensor]  # keyed by layout name
    # Tensors that a text does not go through, such as a vision tower's. A whole model is written with them.
    unused: Mapping[str, StoredTensor] = field(default_factory=dict)
    as_native: "BaseWeights | None" = None  # the same files as Rota's own decoder reads them, if it can and does not

    @property
    def model_type(self) -> str | None:
        """The family's name in config.json. Meta's files have none."""
        return self.config.values.get("model_type")

    @property
    def identity(self) -> object:
        """A key that is equal for two checkpoints if they can share one copy of the weights on the device."""
        return tuple(file.path.resolve() for file in self.files), self.spec

    @property
    def has_output(self) -> bool:
        """Whether the model has an LM head, either tied to the embedding or as a weight of its own."""
        return self.spec.tied_output or f"{OUTPUT}.weight" in self.tensors

    @property
    def packed_item_size(self) -> float | None:
        """The approximate bytes per weight in the transformer blocks, or None if they are not quantised."""
        stored = next((stored for stored in self.tensors.values() if stored.codes), None)
        if stored is None or stored.codes is None:
            return None
        size = PackedWeight.stack([stored.codes()], torch.float32).nbytes / math.prod(stored.shape)
        self.close()
        return size

    @property
    def is_quantised(self) -> bool:
        return any(stored.codes for stored in self.tensors.values())

    def quantised(self, quantisation: Quantisation) -> Self:
        """Return a copy in which each matrix of the transformer blocks is quantised when it is read.

        A matrix that is already quantised stays as it is.
        """

        def quantise_on_read(stored: StoredTensor) -> StoredTensor:
            if stored.codes:
                return stored

            def codes() -> Codes:
                return Codes.of(stored.read(), quantisation)

            return StoredTensor(stored.shape, read=lambda: codes().matrix(), codes=codes)

        names = [f"{name}.weight" for name in block_matrices(self.spec)]
        quantised = {name: quantise_on_read(self.tensors[name]) for name in names}
        return replace(self, tensors={**self.tensors, **quantised})

    def read(
        self, sources: Sequence[tuple[str, ...]], group: Group, dtype: torch.dtype
    ) -> dict[tuple[str, ...], Tensor | PackedWeight]:
        """Read this rank's tensor-parallel slices of the given weights into host memory.

        Each entry of `sources` names the weights that are concatenated along dim 0 into one tensor, such as a layer's
        query, key and value. No file stays memory-mapped afterwards.
        """
        stacks = {}
        mapped_bytes = 0
        for names in sources:
            stacks[names] = self._stack(names, group, dtype)
            mapped_bytes += sum(4 * math.prod(self.tensors[name].shape) for name in names)  # counted as fp32
            if mapped_bytes >= _BYTES_PER_MAPPING:
                self.unmap()
                mapped_bytes = 0
        self.unmap()
        return stacks

    def _stack(self, names: Sequence[str], group: Group, dtype: torch.dtype) -> Tensor | PackedWeight:
        """Concatenate this rank's slices of the named weights. The result stays packed if all are quantised."""
        layout = base_weights(self.spec)
        code_readers = {name: self.tensors[name].codes for name in names}
        if all(code_readers.values()):
            slices = [read().take(layout[name], group) for name, read in code_readers.items() if read]
            return PackedWeight.stack(slices, dtype)
        if self.spec.modules:  # which neither fuses nor splits its weights
            (name,) = names
            whole = self.tensors[name].read()
            return whole.to(layout[name].dtype or dtype, memory_format=torch.contiguous_format, copy=True)
        shapes = [layout[name].local_shape(group) for name in names]
        rows = [shape[0] for shape in shapes]
        stack = torch.empty(sum(rows), *shapes[0][1:], dtype=dtype)
        for name, part in zip(names, stack.split(rows), strict=True):
            part.copy_(layout[name].take(self.tensors[name].read(), group))
        return stack

    def check_values(self, dtype: torch.dtype) -> None:
        """Read every weight once, and raise if one has a value that is not finite in `dtype`."""
        for name, stored in self.tensors.items():
            extremes = torch.stack(torch.aminmax(stored.read())) if math.prod(stored.shape) else torch.zeros(2)
            self.unmap()
            if not extremes.to(base_weights(self.spec)[name].dtype or dtype).isfinite().all():
                cure = "Use a wider --dtype" if extremes.isfinite().all() else "Copy or download the checkpoint again"
                raise RotaError(f"{self.location.name}: {name} has values that are not finite in {dtype}. {cure}.")

    def fingerprint(self) -> str:
        """Return a short hash that tells apart fine-tunes of the same architecture.

        It covers only a few rows of a few weights, and is the same in every checkpoint format that holds the model.
        """
        if self.as_native:
            return self.as_native.fingerprint()
        digest = hashlib.sha256()
        for rows in self._fingerprinted():
            digest.update(rows.to(torch.bfloat16).contiguous().view(torch.int16).numpy().tobytes())
        self.close()
        return digest.hexdigest()[:16]

    def _fingerprinted(self) -> Iterator[Tensor]:
        """Yield the numbers that the fingerprint covers. Saved adapters hold it, so this choice must never change."""
        if self.spec.modules:
            # The files' own keys are used, because the modules' names may change with the version of transformers.
            # Keys that differ only in their numbers are of one kind, and one tensor of each kind is covered.
            in_files = {key: stored for file in self.files for key, stored in file.tensors().items()}
            for stored in {re.sub(r"\d+", "", key): in_files[key] for key in sorted(in_files)}.values():
                yield (stored.raw or stored.read)().flatten()[:4096]
            return
        attention = [QUERY_KEY_VALUE] if self.spec.joins_query_key_value else ["query", "value"]
        for layer in (0, self.spec.layers - 1):
            for module in ("attention_norm", *attention, "down"):
                stored = self.tensors[f"layers.{layer}.{module}.weight"]
                yield (stored.fingerprinted or stored.read)()[:64]

    def unmap(self) -> None:
        """Release the files' memory maps. A file that had to be loaded whole stays in memory."""
        for file in self.files:
            file.unmap()

    def close(self) -> None:
        """Release every file, whether mapped or loaded whole. A later read opens it again."""
        for file in self.files:
            file.close()


def check_weights(
    tensors: Mapping[str, StoredTensor], unread: Collection[str], spec: ModelSpec, names: ModuleNames, config: Settings
) -> None:
    """Raise if a weight is missing, has the wrong shape, or is left over.

    `unread` holds the checkpoint's keys that matched no weight of the model. The LM head may be missing, because only a
    policy needs it.
    """
    if spec.heads % spec.kv_heads or (spec.rotary and spec.head_dim % 2):
        raise RotaError(f"{config.where}: the KV heads must divide the heads, and a head's width must be even.")
    expected = base_weights(spec)
    cure = f"Check that the weights are complete and that {config.where} is theirs."
    if missing := [names.tensor(name) for name in expected if name not in tensors and name != f"{OUTPUT}.weight"]:
        raise RotaError(f"The checkpoint lacks {first_few(missing)}. {cure}")
    for name, tensor in tensors.items():
        check_shape(names.tensor(name), tensor.shape, expected[name].shape, cure)
    if unread:
        raise RotaError(
            f"The checkpoint holds weights that have no place in the model: {first_few(sorted(unread))}. {cure}"
        )


def check_shape(key: str, shape: Sequence[int], expected: Sequence[float], cure: str) -> None:
    """Raise if a tensor does not have the expected shape. `cure` is the advice that ends the message."""
    if tuple(shape) != tuple(expected):
        raise RotaError(f"{key} has the shape {list(shape)}, but should have {list(expected)}. {cure}")


def read_head(key: str, stored: StoredTensor, spec: ModelSpec) -> Tensor:
    """Read the `[1, embedding_size]` weight of a reward model's or critic's scalar head, as an fp32 copy."""
    cure = "A reward model or critic gives one score, so a classifier needs num_labels=1."
    check_shape(key, stored.shape, (1, spec.embedding_size), cure)
    return stored.read().to(torch.float32, copy=True)
