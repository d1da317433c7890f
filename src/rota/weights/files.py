"""Tensor files, read through a memory map."""

import os
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from rota.errors import RotaError
from rota.model.quantised import Codes

_SAMPLED_BLOCKS, _BLOCK_BYTES = 1024, 4096
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_TYPES = {"qweight": (torch.int32,), "qzeros": (torch.int32,), "g_idx": (torch.int32, torch.int64)}


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # may be a view of the file: copy what is to be kept
    codes: Callable[[], Codes] | None = None  # if it is quantised; `read` then gives what they stand for


class TensorFile:
    """A safetensors file, or a flat state dict saved by torch. It is mapped on demand, until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_safetensors = path.suffix == ".safetensors"
        self._can_be_mapped = self._is_safetensors or zipfile.is_zipfile(path)  # not so before PyTorch 1.6
        self._mapped: Any = None

    def tensors(self) -> dict[str, StoredTensor]:
        mapped = self._map()
        if self._is_safetensors:
            shapes = {key: mapped.get_slice(key).get_shape() for key in mapped.keys()}  # noqa: SIM118
        else:
            shapes = {key: tensor.shape for key, tensor in mapped.items()}
        self.close()
        return {key: StoredTensor(tuple(shape), partial(self._read, key)) for key, shape in shapes.items()}

    def sample(self) -> bytes:
        """Blocks from all over the file: enough to tell a changed one, without reading gigabytes."""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            starts = range(0, size, max(size // _SAMPLED_BLOCKS, _BLOCK_BYTES))
            return b"".join(os.pread(file.fileno(), _BLOCK_BYTES, start) for start in starts)

    def close(self) -> None:
        self._mapped = None

    def unmap(self) -> None:
        """A file that could not be mapped stays, or each of its tensors would cost a reading of the whole."""
        if self._can_be_mapped:
            self.close()

    def _read(self, key: str) -> Tensor:
        tensor = self._map().get_tensor(key) if self._is_safetensors else self._map()[key]
        if tensor.dtype not in _TYPES.get(key.rpartition(".")[2], _FLOATS):
            raise RotaError(
                f"{self.path}: {key} is {tensor.dtype}. Give a checkpoint that is not quantised, or GPTQ's."
            )
        return tensor.detach()

    def _map(self) -> Any:
        if self._mapped is None:
            try:
                self._mapped = safetensors.safe_open(self.path, "pt") if self._is_safetensors else self._unpickle()
            except FileNotFoundError:
                raise RotaError(f"{self.path} is missing. Copy or download the checkpoint again.") from None
            except (
                OSError,
                EOFError,
                RuntimeError,
                ValueError,
                pickle.UnpicklingError,
                safetensors.SafetensorError,
            ) as error:
                if isinstance(error, pickle.UnpicklingError) and self._can_be_mapped:
                    raise RotaError(f"{self.path} holds more than tensors, so it is not safe to load.") from None
                raise RotaError(
                    f"{self.path} cannot be read ({str(error).partition('. ')[0][:100] or 'it ends early'}). "
                    "If it is cut short or only a Git LFS pointer, copy or download it again."
                ) from None
        return self._mapped

    def _unpickle(self) -> dict[str, Tensor]:
        state = torch.load(self.path, map_location="cpu", mmap=self._can_be_mapped, weights_only=True)
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
            raise RotaError(f"{self.path} should hold a flat state dict: names, each with one tensor.")
        return state
