"""The kernels for lists of one type: one for each way in which their matrices may lie."""

from typing import NamedTuple

from ..core.limits import ALIGNMENT
from ..core.views import Layout, View
from ..engines import engine_for
from ..kernels.common.kernel import LONG_K
from ..kernels.gemm.lists.mainloops import step_for, tiling_for
from ..kernels.gemm.lists.step import AXES, over_product
from ..kernels.passes import math_type
from ..planner.lowering import view_of
from ..problem.problem import ZERO_ALPHA, Problem
from ..problem.roles import SCALARS
from ..runtime._lists import FORM_FLAGS
from ..runtime._program import Program
from ..steps.epilogue import Builtin
from ..steps.schedule import Schedule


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
        inputs, out, compute = problem.a.dtype, problem.out.dtype, problem.options.compute
        self._math, self.tiling = math_type(inputs), None
        is_plain = problem.a.is_plain and problem.b.is_plain and inputs is problem.b.dtype
        if is_plain and out.bits > 8 and math_type(inputs, out) is self._math:
            assert compute is not None
            self.tiling = tiling_for(inputs, compute, "c" in self._arrays, self._engine.machine)

    def loaded(self, flags: int, longest_k: int) -> Loaded:
        """For one of a list's `kinds()`."""
        key = flags, longest_k > LONG_K
        if key not in self._loaded:
            self._loaded[key] = self._load(*key)
        return self._loaded[key]

    def _load(self, flags: int, is_long: bool) -> Loaded:
        arrays = self._arrays
        views = {r: _view(r, arrays[r], flags >> 8 * i) for i, r in enumerate(AXES) if r in arrays}
        views |= {r: view_of(r, arrays[r]).restride((0, 0, 0)) for r in SCALARS if r in arrays}
        epilogue = Builtin(self._math, frozenset(views), frozenset(["alpha"])).epilogue()
        step = step_for(views, epilogue, LONG_K << is_long, self._engine.machine)
        schedule = Schedule([step], {}, 0, [], [])
        with self._engine.planning():
            return Loaded(schedule, self._engine.load(schedule))
