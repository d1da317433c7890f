"""Modules whose weights come and go while the module stays."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class FrozenModule(nn.Module):
    """`sources` maps each parameter to the layout's weights that it stacks along dim 0.

    Off the stage a parameter is an empty placeholder, so that no stray reference can keep its memory alive.
    """

    weight: nn.Parameter

    def __init__(self, sources: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self.sources = {parameter: tuple(names) for parameter, names in sources.items()}
        self.unload()

    def load(self, tensors: Mapping[tuple[str, ...], Tensor]) -> None:
        for parameter, names in self.sources.items():
            setattr(self, parameter, nn.Parameter(tensors[names], requires_grad=False))

    def unload(self) -> None:
        self.load(dict.fromkeys(self.sources.values(), torch.empty(0, device="meta")))
