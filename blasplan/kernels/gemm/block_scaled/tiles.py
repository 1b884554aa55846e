"""The block-scaled mainloop's tiles, and what each needs of an SM."""

from typing import Literal, NamedTuple

from ....steps.machine import Machine
from ..launch import SWIZZLED
from ..panels import BARRIERS

STAGED_COLUMNS = 128  # of a result at a time, which leaves the widest tile room for four stages
_MOST_STAGES = 12
_REGISTERS = 512  # of an SM, for each thread of a warpgroup


class BlockScaledTile(NamedTuple):
    instruction: Literal["wgmma", "mma"]
    m: int
    n: int
    blocks_per_sm: int = 1
    experiment: int = 0

    @property
    def name(self) -> str:
        return (
            f"{self.instruction} {self.m}x{self.n}x{self.blocks_per_sm}"
            + f"e{self.experiment}" * bool(self.experiment)
        )

    @property
    def threads(self) -> int:
        return 2 * self.m + 128

    def registers(self, copies: bool) -> tuple[int, int]:
        """Of a producer and of a consumer after reallocation, or 0 if equal shares are enough.
        Producers need more where `cp.async` copies an operand."""
        consumers = self.m // 64
        share = _REGISTERS // ((consumers + 1) * self.blocks_per_sm) // 8 * 8
        if self.instruction == "mma" or share >= 192 + self.n // 4:
            return 0, 0
        producer = 72 if copies else 40 if self.experiment & 2 else 56
        return producer, (share * (consumers + 1) - producer) // consumers // 8 * 8

    def shared_bytes(self, stages: int) -> int:
        """A stage has a scale for each row, at most."""
        staging = self.m // 16 * 8 * (2 * min(self.n, STAGED_COLUMNS) + 16)
        return stages * (self.m + self.n) * (SWIZZLED + 4) + staging + BARRIERS

    def stages(self, machine: Machine) -> int:
        room = machine.shared_memory // self.blocks_per_sm - 1024 - self.shared_bytes(0)
        return min(_MOST_STAGES, room // (self.shared_bytes(1) - self.shared_bytes(0)))


TILES = (
    *(BlockScaledTile("wgmma", 128, 256, 1, e) for e in (0, 1, 9, 2, 3, 11)),
    *(BlockScaledTile("wgmma", 128, 128, 1, e) for e in (0, 1, 9, 4, 5)),
    *(BlockScaledTile("wgmma", 192, 128, 1, e) for e in (0, 1)),
    *(BlockScaledTile("wgmma", 64, n, 1, e) for e in (0, 4) for n in (64, 128)),
    BlockScaledTile("wgmma", 64, 256),
    BlockScaledTile("wgmma", 64, 128, 2),
    BlockScaledTile("mma", 128, 128),
    BlockScaledTile("mma", 64, 128),
)
