"""The block-scaled mainloop's tiles."""

from typing import Literal, NamedTuple

from ....steps.machine import Machine
from ..launch import SWIZZLED
from ..panels import BARRIERS

STAGED_COLUMNS = 128  # of a result at a time, which leaves the largest tile room for four stages
_MOST_STAGES = 12


class BlockScaledTile(NamedTuple):
    instruction: Literal["wgmma", "mma"]
    m: int
    n: int

    @property
    def name(self) -> str:
        return f"{self.instruction} {self.m}x{self.n}"

    @property
    def is_wide(self) -> bool:
        """Then the registers hold only one partial sum, of half of its columns, and little else."""
        return self.n > 128

    def shared_bytes(self, stages: int) -> int:
        """A stage has a scale for each row, at most."""
        staging = self.m // 16 * 8 * (2 * min(self.n, STAGED_COLUMNS) + 16)
        return stages * (self.m + self.n) * (SWIZZLED + 4) + staging + BARRIERS

    def stages(self, machine: Machine) -> int:
        room = machine.shared_memory - 1024 - self.shared_bytes(0)
        return min(_MOST_STAGES, room // (self.shared_bytes(1) - self.shared_bytes(0)))


TILES = (
    BlockScaledTile("wgmma", 128, 256),
    BlockScaledTile("wgmma", 128, 128),
    BlockScaledTile("wgmma", 64, 256),
    BlockScaledTile("wgmma", 64, 128),
    BlockScaledTile("wgmma", 64, 64),
    BlockScaledTile("mma", 128, 128),
    BlockScaledTile("mma", 64, 128),
)
