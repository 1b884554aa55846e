"""The dense mainloop's tiles."""

from typing import Literal, NamedTuple

from ....core.limits import ALIGNMENT
from ....steps.machine import Machine
from ..panels import BARRIERS, PANEL, Loadings

_MOST_STAGES = 12


class DenseTile(NamedTuple):
    """One block's share of the product."""

    instruction: Literal["wgmma", "mma"]
    m: int
    n: int
    blocks_per_sm: int = 1  # which hide each other's waits

    @property
    def name(self) -> str:
        return f"{self.instruction} {self.m}x{self.n}x{self.blocks_per_sm}"

    @property
    def may_split(self) -> bool:
        """Split-K needs a cluster, and the widest tiles have no registers left to add its parts."""
        return self.instruction == "wgmma" and max(self.m, self.n) <= 128

    @property
    def may_halve(self) -> bool:
        """Into whole panels, as a triangle needs, and a gate unless TMA loads K-major weights."""
        return self.n % (2 * PANEL) == 0

    def _stage_bytes(self, loadings: Loadings) -> int:
        """A row that is to be realigned takes one more piece."""
        rows = zip((self.m, self.n), loadings, strict=True)
        return sum([n * (2 * PANEL + ALIGNMENT * (x.method == "REALIGNED")) for n, x in rows])

    def shared_bytes(self, stages: int, loadings: Loadings) -> int:
        """Each consumer warp stages eight rows of 16-bit results."""
        staging = self.m // 16 * 8 * (2 * self.n + 16)
        return stages * self._stage_bytes(loadings) + staging + BARRIERS

    def stages(self, loadings: Loadings, machine: Machine) -> int:
        room = machine.shared_memory // self.blocks_per_sm - 1024 - self.shared_bytes(0, loadings)
        return min(_MOST_STAGES, room // self._stage_bytes(loadings))


DENSE_TILES = (
    DenseTile("wgmma", 128, 256),
    DenseTile("wgmma", 128, 192),
    DenseTile("wgmma", 128, 128),
    DenseTile("wgmma", 64, 128),
    DenseTile("wgmma", 64, 128, 2),
    DenseTile("wgmma", 64, 64, 2),
    DenseTile("wgmma", 64, 64, 3),
    DenseTile("mma", 128, 128),
    DenseTile("mma", 64, 128),
)
TALL_TILE = DenseTile("wgmma", 256, 128)  # for epilogue functions: its warpgroups hide each other's
REDUCING_TILES = TALL_TILE, *[tile for tile in DENSE_TILES if tile.n == 128]
