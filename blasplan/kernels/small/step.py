"""The step that multiplies small matrices.

fixed.cuh has the sides compiled in, and general.cuh takes them as arguments. Both take K in order,
and the compiler may contract nothing in either. So they give the same bits, and the general one can
run while the other is being compiled.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from ...core.dtypes import C128, F64
from ...core.limits import ALIGNMENT, MAX_SIDE
from ...core.views import K, M, N, ceil_div
from ...steps.machine import Machine
from ..common.kernel import Fused, traffic
from ..common.launch import (
    Accesses,
    Grid,
    Launch,
    Specialization,
    access,
    arrays,
    launch,
    row_accesses,
    striped_accesses,
)
from ..common.source import Struct, struct, template
from ..host.memory import Memory
from ..host.product import HostProduct
from .tiles import ThreadTile, fixed_tile, general_tile, staged_tile

_MUCH, _MANY = 64 << 20, 1 << 14  # bytes, and matrices
_FEW = 2048  # matrices, for which neither kernel takes much longer than its launch


@dataclass
class Small(Fused):
    """A product over `(*batch, m, n, k)` with its epilogue.

    A view "weight", which is constant along M and N, multiplies `a` as that is loaded.
    """

    kind = "small"

    @property
    def _has_vectors(self) -> bool:
        """Whether each matrix is read just once, so that any kernel only waits for memory."""
        is_shared = any(0 in self.views[role].strides[:M][-1:] for role in "ab")
        return 1 in self.shape[M:K] and not is_shared

    @property
    def _runs(self) -> dict[str, int]:
        """The elements in a matrix, of each array whose matrices have unaligned rows and make one
        run. There are none unless those are most of what is moved."""
        views = {role: self.views[role] for role in ("a", "b", "out")}
        found = {}
        for role, view in views.items() if len(self.shape) == 4 else ():
            sides = sorted([x for x in zip(view.strides[1:], self.shape[1:], strict=True) if x[0]])
            steps = [*[stride for stride, _ in sides], view.strides[0]]
            ends = [1, *[stride * extent for stride, extent in sides]]
            is_whole = view.alignment() >= view.dtype.nbytes(1)  # as a complex number may not be
            if sides and steps == ends and is_whole and view.dtype.nbytes(ends[1]) % ALIGNMENT:
                found[role] = ends[-1]
        staged = traffic(self.shape, {role: views[role] for role in found})
        return found if 2 * staged >= traffic(self.shape, views) else {}

    @property
    def is_fixed(self) -> bool:
        """Whether a kernel for just these sides is sure to be compiled."""
        return self.shape[K] > MAX_SIDE or self.repays_compiling

    @property
    def repays_compiling(self) -> bool:
        """That takes much work, or sides that look fixed: a length would compile at each step."""
        *batch, m, n, k = self.shape
        if self.epilogue.is_crowded:
            return False
        if not self._has_vectors and traffic(self.shape, self.views) >= _MUCH:
            return True
        return math.prod(batch) >= _MANY and (
            max(m, n, k) <= 8 or m == n == k or all(x == 1 or x % 8 == 0 for x in (m, n, k))
        )

    def time(self, machine: Machine) -> float:
        wide, k, rates = self.epilogue.math, self.shape[K], machine.rates["small"]
        speed = machine.double_speed / 2 if wide in (F64, C128) else machine.speed
        staged = "staged_" * bool(self.is_fixed and self._runs)
        work = math.prod(self.shape) * (3 if wide.kind == "complex" else 1)
        crowding = 1 + self.views["a"].dtype.nbytes(k) / rates["crowding"] * (k > MAX_SIDE)
        memory = rates[f"{staged}traffic"] * crowding * traffic(self.shape, self.views)
        busy = math.hypot(memory / machine.bandwidth, work / (rates[f"{staged}rate"] * speed))
        slower = 1 if self.is_fixed else rates["general_gemv" if self._has_vectors else "general"]
        return machine.launch + slower * busy + rates["latency"] * k

    def text(self) -> str:
        return f"small kernel: {self.product_text()}"

    def run(self, memory: Memory) -> None:
        HostProduct(self.views, self.epilogue, self.epilogue.math, memory).run(self.shape)

    def launch(self) -> Launch:
        if len(self.epilogue.factors) > 1:  # how `scale` rounds depends on a thread's whole tile
            return self._fixed() if self.is_fixed else self._general()
        if self.is_fixed:
            return self._general()._replace(specialized=Specialization(self._fixed()))
        if math.prod(self.shape[:M]) < _FEW or self.epilogue.is_crowded:
            return self._general()
        return self._general()._replace(specialized=Specialization(self._fixed(), self._keys))

    def _keys(self) -> Iterator[Hashable]:
        """Two sides, or else the batch, stay as they are while a length grows."""
        *batch, m, n, k = self.shape
        kind = self.epilogue, self.views["a"].dtype
        for sides in (None, n, k), (m, None, k), (m, n, None):
            yield kind, *[side and int(side) for side in sides]
        yield kind, int(math.prod(batch))

    @property
    def _bits(self) -> int:
        """The width of the elements that lie along a row of the result."""
        return max(16, self.views["b"].dtype.bits, self.views["out"].dtype.bits)

    def _launch(
        self, name: str, tile: ThreadTile, flags: dict[str, bool], found: Accesses, *config: Struct
    ) -> Launch:
        *batch, m, n, k = self.shape
        call = template(
            f"small_{name}",
            struct("SmallTile", **tile._asdict(), **flags),
            *config,
            *arrays(self.views, "a", "b", "weight"),
            "Epilogue",
        )
        axes = [N, M, *reversed(range(len(batch))), K]
        extents = [ceil_div(n, tile.columns), ceil_div(m, tile.rows), *reversed(batch)]
        grid = Grid(axes, extents, n, k, [n, m, *reversed(batch)])
        more = {"epilogue": self.epilogue, "may_contract": False}
        return launch(f"small/{name}", call, self.views, found, grid, **more)

    def _fixed(self) -> Launch:
        (m, n, k), views = map(int, self.shape[M:]), self.views
        a, b, runs = views["a"], views["b"], {role: int(x) for role, x in self._runs.items()}
        size = sum([views[role].dtype.nbytes(count) for role, count in runs.items()])
        staged = staged_tile(m, n, k, size, self.epilogue.math.nbytes(1))
        rows, columns, matrices = staged or (*fixed_tile(m, n, k, self._bits), 0)
        depth = next(d for d in (8, 4, 3, 2, 1) if k % d == 0 and d * a.dtype.bits <= 128)
        accesses, striped = row_accesses(views, N, columns, coarse=False)
        flags = {"is_striped": striped, "is_b_k_major": b.strides[K] == 1 and b.strides[N] != 1}
        accesses |= {
            role: access(views[role], K, depth) for role in "ab"[: 1 + flags["is_b_k_major"]]
        }
        strides = {"a_row": a.strides[M], "a_k": a.strides[K]}
        strides |= {"b_column": b.strides[N], "b_k": b.strides[K]}
        known: dict[str, int | str] = {"m": m, "n": n, "k": k}
        known |= {name: int(x) if abs(x) <= 64 else "RUNTIME" for name, x in strides.items()}
        sizes = {f"{role}_size": runs.get(role, 0) for role in ("a", "b", "out")}
        config = struct("FixedConfig", **known, matrices=matrices, **sizes)
        found = self._launch("fixed", ThreadTile(rows, columns, depth), flags, accesses, config)
        return found._replace(grid=ceil_div(self.shape[0], matrices)) if matrices else found

    def _general(self) -> Launch:
        *_, m, n, k = self.shape
        spare = 5 - len(self.shape)  # one kernel serves up to two batch axes
        views = {role: x.restride((0,) * spare + x.strides) for role, x in self.views.items()}
        tile = general_tile(m, n, self._bits, max(views["a"].dtype.bits, views["b"].dtype.bits))
        if is_whole := n % tile.columns == 0:
            accesses, striped = row_accesses(views, N, tile.columns, coarse=True)
        else:
            accesses, striped = striped_accesses(views, N, tile.columns), True

        # The kernel itself looks whether the vectors along K are aligned, so that is no variant.
        is_k_major = {role: k == 1 or views[role].strides[K] == 1 for role in "ab"}
        is_k_major["b"] = tile.columns == 1 or (is_k_major["b"] and views["b"].strides[N] != 1)
        for role, x in [(role, accesses[role]) for role in "ab"]:
            if is_k_major[role]:
                accesses[role] = x._replace(mode="VECTOR", align=x.dtype.nbytes(tile.k))
            elif role == "a" or not is_whole:
                accesses[role] = x._replace(mode="STRIDED", align=0)
        flags = {"is_striped": striped, "is_b_k_major": is_k_major["b"]}
        step = replace(self, shape=(1,) * spare + self.shape, views=views)
        return step._launch("general", tile, flags, accesses)
