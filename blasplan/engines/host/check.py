"""The step that checks indices. Only the host has it: a GPU's kernels clamp them."""

from dataclasses import dataclass

import numpy as np

from ...core.views import Views
from ...kernels.host.indices import integers
from ...kernels.host.memory import Memory
from ...steps.machine import Machine


@dataclass
class Check:
    """Raise ValueError if "x" has `length` running ends that fall or leave 0 to `extent`, or
    indices that name none of `extent` rows."""

    views: Views
    length: int
    extent: int
    are_ends: bool
    kind = "check"

    def time(self, machine: Machine) -> float:
        return 0

    def text(self) -> str:
        return f"check {self.views['x'].slot} against {self.extent}"

    def run(self, memory: Memory) -> None:
        if not self.length:
            return
        values = integers(self.views["x"], 0, self.length, memory)
        if self.are_ends:
            wrong = (values < np.append(0, values[:-1])) | (values > self.extent)
            rule = f"running ends must never fall, and must lie from 0 to {self.extent}"
        else:
            wrong = (values < 0) | (values >= self.extent)
            rule = f"a has {self.extent} rows, and an index must be 0 or more and less than that"
        if wrong.any():
            at = int(wrong.argmax())
            raise ValueError(f"{self.views['x'].slot}[{at}] is {values[at]}, but {rule}")
