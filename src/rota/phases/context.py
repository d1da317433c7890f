"""What every phase needs to know about the hardware."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch
from tqdm import tqdm

from rota.errors import RotaError
from rota.model.attention import Kernel, PlainKernel
from rota.parallel.device import release_memory
from rota.parallel.mesh import Mesh

Result = TypeVar("Result")

_LEAST_TOKENS = 256


@dataclass
class Budgets:
    max_micro_tokens: int
    max_cache_tokens: int
    recompute: bool = False

    def shrink(self, *, generating: bool) -> bool:
        """Returns False if nothing is left to give up."""
        can_halve = self.max_micro_tokens > _LEAST_TOKENS
        if can_halve:
            self.max_micro_tokens //= 2
        if generating and self.max_cache_tokens > _LEAST_TOKENS:
            self.max_cache_tokens //= 2
        elif not generating and not can_halve and not self.recompute:
            self.recompute = True
        else:
            return can_halve
        return True

    def settings(self) -> dict[str, int | str]:
        """As flags."""
        return {**vars(self), "recompute": "on" if self.recompute else "off"}


@dataclass(frozen=True)
class Context:
    """None of this changes a result beyond rounding."""

    mesh: Mesh
    budgets: Budgets
    max_buffer_size: int
    kernel: Kernel = PlainKernel
    cuda_graphs: bool = False
    warn: Callable[[str], None] = warnings.warn

    @property
    def max_rows(self) -> int:
        """This replica's share of the sequences that may be worked on at once."""
        return max(1, self.max_buffer_size // self.mesh.data.size)

    def within_memory(self, work: Callable[[], Result], *, generating: bool = False) -> Result:
        """If `work` runs out of memory, shrink the budgets for good and repeat it.

        Only on one rank: others would be left waiting in the middle of a collective.
        """
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # the traceback holds the tensors until this block is left
            release_memory(self.mesh.device)
            before = self._describe_budgets()
            if self.mesh.hosts.size > 1 or not self.budgets.shrink(generating=generating):
                raise RotaError(
                    f"The device ran out of memory with {before}. Lower those or --max_seq_len, "
                    "use --recompute on, or split the model with --tensor_parallel_size."
                )
            self.warn(f"The device ran out of memory. Going on with {self._describe_budgets()}.")

    def progress(self, phase: str, items: Sequence[object], unit: str = "seq") -> "tqdm[NoReturn]":
        """The first rank's bar. In a log file it is redrawn only every half minute."""
        hidden = {} if self.mesh.is_lead else {"disable": True}
        interval = 0.1 if sys.stderr.isatty() else 30
        return tqdm(desc=phase, total=len(items), unit=unit, leave=False, mininterval=interval, **hidden)  # type: ignore[call-overload]

    def _describe_budgets(self) -> str:
        return " ".join(f"--{flag} {value}" for flag, value in self.budgets.settings().items())
