"""The kernels for lists of one type: one for each way in which their matrices may lie."""

from typing import NamedTuple

from ..core.limits import ALIGNMENT
from ..core.views import Layout, View
from ..engines import engine_for
from ..kernels.common.kernel import LONG_K
from ..kernels.gemm.lists.mainloops import step_for, tile_for, tiling_of
from ..kernels.gemm.lists.step import AXES, over_product
from ..kernels.gemm.split.host import PROMOTED_K
from ..kernels.passes import math_type
from ..planner.lowering import view_of
from ..problem.problem import ZERO_ALPHA, Problem
from ..problem.roles import SCALARS
from ..products.product import Product, accumulator
from ..runtime._lists import FORM_FLAGS
from ..runtime._program import Program
from ..steps.epilogue import Builtin
from ..steps.schedule import Schedule

_SIDE = 1 << 13  # of a result that has a tile for every block of any GPU
_SHORT_K = PROMOTED_K  # up to which no mainloop needs its code for long sums


class Loaded(NamedTuple):
    schedule: Schedule
    program: Program


def _view(role: str, layout: Layout, flags: int) -> View:
    """One that is no more regular than any matrix with these flags."""
    conj, neg, is_column_major, is_strided, is_unaligned = (bool(flags & x) for x in FORM_FLAGS)
    strides = 4 * ALIGNMENT + is_unaligned, 3 if is_strided else 1
    align = layout.dtype.nbytes(1) if is_unaligned else ALIGNMENT
    view = View(role, layout.dtype, (), 0, align, conj, neg)
    return over_product(view, role, *(strides[::-1] if is_column_major else strides))


class Kernels:
    """`problem` is any one product of such a list. Only its types and its scalars matter.

    Attributes:
        tiling: None if no kernel serves these types on this device.
    """

    def __init__(self, problem: Problem) -> None:
        self._engine, self._arrays = engine_for(problem.device), dict(problem.arrays)
        self._loaded: dict[tuple[int, bool], Loaded] = {}
        self.dtype, self.is_unread = problem.out.dtype.name, ZERO_ALPHA in problem.host_scalars
        inputs, out, machine = problem.a.dtype, problem.out.dtype, self._engine.machine
        assert problem.options.compute is not None
        self._compute = compute = problem.options.compute
        self._math = math_type(accumulator(compute, inputs))
        is_plain = problem.a.is_plain and problem.b.is_plain
        is_stored = out.bits > 8 and math_type(self._math, out) is self._math
        self._tile = tile = tile_for(inputs, compute, machine) if is_plain and is_stored else None
        self.tiling = tile and tiling_of(tile, inputs, compute, "c" in self._arrays, machine)

    def loaded(self, flags: int, longest_k: int) -> Loaded:
        """For one of a list's `kinds()`."""
        key = flags, longest_k > _SHORT_K
        if key not in self._loaded:
            self._loaded[key] = self._load(*key)
        return self._loaded[key]

    def _load(self, flags: int, is_long: bool) -> Loaded:
        arrays = self._arrays
        views = {r: _view(r, arrays[r], flags >> 8 * i) for i, r in enumerate(AXES) if r in arrays}
        views |= {r: view_of(r, arrays[r]).restride((0, 0, 0)) for r in SCALARS if r in arrays}
        epilogue = Builtin(self._math, frozenset(views), frozenset(["alpha"])).epilogue()
        shape, dtype = (_SIDE, _SIDE, LONG_K * 2 if is_long else _SHORT_K), arrays["a"].dtype
        p = Product(shape, views, epilogue, self._compute, (dtype, dtype))
        assert self._tile
        schedule = Schedule([step_for(p, self._tile, self._engine.machine)], {}, 0, [], [])
        with self._engine.planning():
            return Loaded(schedule, self._engine.load(schedule))
