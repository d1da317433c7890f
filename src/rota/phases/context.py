"""What every phase needs to know about the hardware."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from tqdm import tqdm

from rota.parallel.mesh import Mesh


@dataclass(frozen=True)
class Context:
    """None of this changes a result beyond rounding."""

    mesh: Mesh
    max_micro_tokens: int
    max_buffer_size: int

    @property
    def max_rows(self) -> int:
        """This replica's share of the sequences that may be worked on at once."""
        return max(1, self.max_buffer_size // self.mesh.data.size)

    def progress(self, phase: str, items: Sequence[object], unit: str = "seq") -> "tqdm[NoReturn]":
        """The first rank's bar. In a log file it is redrawn only every half minute."""
        hidden = {} if self.mesh.is_lead else {"disable": True}
        interval = 0.1 if sys.stderr.isatty() else 30
        return tqdm(desc=phase, total=len(items), unit=unit, leave=False, mininterval=interval, **hidden)  # type: ignore[call-overload]
