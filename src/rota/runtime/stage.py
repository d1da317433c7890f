"""The stage decides who is on the device. Nothing else loads or frees a model."""

import torch

from rota.model.decoder import Decoder
from rota.parallel.device import release_memory
from rota.runtime.roles import HOST, Base, Role


class Stage:
    def __init__(self, device: torch.device, capacity: int = 1) -> None:
        """`capacity` counts bases. Roles on one base take turns wearing their adapters, and load nothing."""
        self._device, self._capacity = device, capacity
        self._wearers: dict[Base, Role] = {}  # the longest unused first

    def place(self, role: Role) -> Decoder:
        """The role's model, on the device, until the next call."""
        wearer = self._wearers.pop(role.base, None)
        if wearer is None:
            self._shrink_to(self._capacity - 1)
            role.base.load(self._device)
        elif wearer is not role:
            wearer.to(HOST)
        if wearer is not role:
            role.to(self._device)
            role.base.decoder.wear(role.adapter)
        self._wearers[role.base] = role
        return role.base.decoder

    def tidy(self) -> None:
        """Give back the memory that a phase has finished with."""
        release_memory(self._device)

    def clear(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, count: int) -> None:
        while len(self._wearers) > count:
            base = next(iter(self._wearers))
            self._wearers.pop(base).to(HOST)
            base.decoder.wear(None)
            base.decoder.unload()
        self.tidy()
