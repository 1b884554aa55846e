"""The dense mainloop's tiles, and the ways in which it loads an operand."""

from typing import Literal, NamedTuple

from ....core.limits import ALIGNMENT
from ....core.views import K, M, N, Shape, Views, with_entry
from ....steps.machine import Machine
from ..launch import suits_tma

PANEL = 64  # of M or N, and of K, that are loaded together
_BARRIERS, _MOST_STAGES = 256, 12


class Loading(NamedTuple):
    """See panels.cuh."""

    method: Literal["TMA", "CP_ASYNC", "REALIGNED", "SCALAR"]
    is_mn_major: bool

    @property
    def is_slow(self) -> bool:
        return self.method in ("REALIGNED", "SCALAR")


Loadings = tuple[Loading, Loading]


def loading_of(
    role: str, shape: Shape, views: Views, ragged: int | None, machine: Machine
) -> Loading:
    free, view = M if role == "a" else N, views[role]
    strides, is_gathered = view.strides, f"{role}_index" in views
    is_mn_major = strides[free] == 1 and strides[K] != 1 and not is_gathered
    inner = free if is_mn_major else K
    is_dense = strides[inner] == 1 or shape[inner] == 1
    is_aligned = inner != ragged and view.alignment(*with_entry(strides, inner, 0)) >= ALIGNMENT
    if view.neg or not is_dense or (is_gathered and not is_aligned):
        return Loading("SCALAR", is_mn_major)
    if not is_aligned:
        return Loading("REALIGNED", is_mn_major)
    other = free + K - inner
    by_tma = (
        machine.has("tma")
        and not is_gathered
        and (strides[other] != 0 or shape[other] == 1)
        and suits_tma(view.restride((*strides[:M], strides[other], 0, 1)))
    )
    return Loading("TMA" if by_tma else "CP_ASYNC", is_mn_major)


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
        """Split-K needs a cluster, and the widest tile has no registers left to add its parts."""
        return self.instruction == "wgmma" and self.n <= 128

    def _stage_bytes(self, loadings: Loadings) -> int:
        """A row that is to be realigned takes one more piece."""
        rows = zip((self.m, self.n), loadings, strict=True)
        return sum([n * (2 * PANEL + ALIGNMENT * (x.method == "REALIGNED")) for n, x in rows])

    def shared_bytes(self, stages: int, loadings: Loadings) -> int:
        """Each consumer warp stages eight rows of 16-bit results."""
        staging = self.m // 16 * 8 * (2 * self.n + 16)
        return stages * self._stage_bytes(loadings) + staging + _BARRIERS

    def stages(self, loadings: Loadings, machine: Machine) -> int:
        room = machine.shared_memory // self.blocks_per_sm - 1024 - self.shared_bytes(0, loadings)
        return min(_MOST_STAGES, room // self._stage_bytes(loadings))


DENSE_TILES = (
    DenseTile("wgmma", 128, 256),
    DenseTile("wgmma", 128, 128),
    DenseTile("wgmma", 64, 128),
    DenseTile("wgmma", 64, 128, 2),
    DenseTile("wgmma", 64, 64, 2),
    DenseTile("wgmma", 64, 64, 3),
    DenseTile("mma", 128, 128),
    DenseTile("mma", 64, 128),
)
