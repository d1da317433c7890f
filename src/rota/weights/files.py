"""Tensor files, read through a memory map."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from rota.errors import RotaError

_SAMPLED_BLOCKS, _BLOCK_BYTES = 1024, 4096


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # may be a view of the file: copy what is to be kept


class TensorFile:
    """A safetensors file, or a flat state dict saved by torch. It is mapped on demand, until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_safetensors = path.suffix == ".safetensors"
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

    def _read(self, key: str) -> Tensor:
        tensor = self._map().get_tensor(key) if self._is_safetensors else self._map()[key]
        if tensor.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
            raise RotaError(f"{self.path}: {key} is {tensor.dtype}. Give a checkpoint that is not quantised.")
        return tensor.detach()

    def _map(self) -> Any:
        if self._mapped is None:
            try:
                self._mapped = safetensors.safe_open(self.path, "pt") if self._is_safetensors else self._unpickle()
            except FileNotFoundError:
                raise RotaError(f"{self.path} is missing. Copy or download the checkpoint again.") from None
            except pickle.UnpicklingError:
                raise RotaError(f"{self.path} holds more than tensors, so it is not safe to load.") from None
            except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
                raise RotaError(
                    f"{self.path} cannot be read ({str(error).splitlines()[0]}). If it is cut short or only a "
                    "Git LFS pointer, copy or download it again."
                ) from None
        return self._mapped

    def _unpickle(self) -> dict[str, Tensor]:
        state = torch.load(self.path, map_location="cpu", mmap=True, weights_only=True)
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
            raise RotaError(f"{self.path} should hold a flat state dict: names, each with one tensor.")
        return state
