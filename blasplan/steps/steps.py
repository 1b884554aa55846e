"""The vocabulary in which a plan is written. Both engines run exactly these steps.

Each step gives its `arrays` by role, its `time` on a machine, and its `text` for `explain`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..core.constants import Constant
from ..core.dtypes import C128, F64
from ..core.limits import ALIGNMENT, MAX_SIDE
from ..core.views import Buffer, Shape, Slot, View, Views, extents_text
from .boxes import Boxes
from .cost import LAUNCH, Machine
from .decoding import Decode
from .dense import Dense
from .formula import Formula, applied, array_text, product_text, sweep_text, sweep_time, traffic
from .gemm import Gemm
from .indices import Check, Gather
from .medium import Medium
from .ordered import Ordered
from .rows import AddRows, Invert, Weigh
from .tiled import Tiled
from .vector import Vector

_PER_TERM = 0.1  # microseconds that a thread of the small kernel waits for memory
_MUCH, _MANY = 64 << 20, 1 << 14  # bytes, and matrices
_LOOP_CALL = 4.0  # microseconds by which the host falls behind on each call of a loop


class Pass(NamedTuple):
    """One strided sweep over memory. `x` is the view "x" summed over the last axis of `shape`.

    Without that view `x` is `fill`, and outside `valid` it is zero. With "up_out" it takes `x`
    back through a gate, whose halves were "aux" and "up", into "out" and that view.
    """

    purpose: str
    shape: Shape
    views: Views
    formula: Formula
    fill: Constant
    valid: Shape | None = None

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        return sweep_time(self.shape, self.views, machine)

    def text(self) -> str:
        count, terms = math.prod(self.shape[:-1]), applied(self.views, self.formula)
        return f"pass, {self.purpose}: {sweep_text(self.views)}, {count} elements{terms}"


class Small(NamedTuple):
    """A product of small matrices over `(*batch, m, n, k)`, with its epilogue, in one kernel.

    A view "weight", which is constant along M and N, multiplies `a` as that is loaded.
    """

    shape: Shape
    views: Views
    formula: Formula

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    @property
    def _has_vectors(self) -> bool:
        """Whether each matrix is read just once, so that any kernel only waits for memory."""
        is_shared = any(0 in self.views[role].strides[:-3][-1:] for role in "ab")
        return 1 in self.shape[-3:-1] and not is_shared

    @property
    def runs(self) -> dict[str, int]:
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
    def earns_a_kernel(self) -> bool:
        """Whether a kernel for just these sides is to run, and not the general one."""
        return self.shape[-1] > MAX_SIDE or self.repays_compiling

    @property
    def repays_compiling(self) -> bool:
        """That takes much work, or sides that look fixed: a length would compile at each step."""
        *batch, m, n, k = self.shape
        if not self._has_vectors and traffic(self.shape, self.views) >= _MUCH:
            return True
        return math.prod(batch) >= _MANY and (
            max(m, n, k) <= 8 or m == n == k or all(x == 1 or x % 8 == 0 for x in (m, n, k))
        )

    def time(self, machine: Machine) -> float:
        wide, k = self.formula.math, self.shape[-1]
        speed = machine.double_speed / 2 if wide in (F64, C128) else machine.speed
        rate, overhead = (8e6, 1.03) if self.earns_a_kernel and self.runs else (5.3e6, 1.12)
        arithmetic = math.prod(self.shape) * (3 if wide.kind == "complex" else 1) / (rate * speed)
        # Threads that each walk a long row of their own crowd one another out of the L1 cache.
        crowding = 1 + self.views["a"].dtype.nbytes(k) / 512 * (k > MAX_SIDE)
        memory = overhead * crowding * traffic(self.shape, self.views) / machine.bandwidth
        slower = 1 if self.earns_a_kernel else 1.1 if self._has_vectors else 1.25
        return LAUNCH + slower * math.hypot(memory, arithmetic) + _PER_TERM * k

    def text(self) -> str:
        return (
            f"small kernel: {product_text(self.shape)} -> "
            f"{array_text(self.views['out'])}{applied(self.views, self.formula)}"
        )


class Quantize(NamedTuple):
    """Turn "x" into values "out" and one "scale" for each block, which is the last two axes.

    A scale is the block's largest finite magnitude over `limit`. "peak" holds that magnitude
    for more than a block: it gives the "global" scale if there is one, and else the scale itself.
    """

    shape: Shape
    views: Views
    limit: Constant
    halves: bool

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        return sweep_time(self.shape, self.views, machine)

    def text(self) -> str:
        return f"quantize: {sweep_text(self.views)}, in blocks of {extents_text(self.shape[-2:])}"


class Table(NamedTuple):
    """Write the address of each view at each index of `shape`, one view after the other."""

    shape: Shape
    views: Views
    table: View

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return {**self.views, "table": self.table}

    def time(self, machine: Machine) -> float:
        return LAUNCH + 8 * len(self.views) * math.prod(self.shape) / machine.bandwidth

    def text(self) -> str:
        return f"pointer table for a batch of {extents_text(self.shape) or 1}"


class Loop(NamedTuple):
    """Run `body` again and again, moving each slot on by its number of bytes in between."""

    repeats: int
    advances: dict[Slot, int]
    body: "list[Step]"

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return {}

    def time(self, machine: Machine) -> float:
        return self.repeats * time_of(self.body, machine)

    def text(self) -> str:
        return f"{self.repeats} times:"


Step = (
    Pass
    | Small
    | Medium
    | Quantize
    | Decode
    | Tiled
    | Vector
    | Dense
    | Ordered
    | Boxes
    | Gather
    | Invert
    | AddRows
    | Weigh
    | Check
    | Table
    | Gemm
    | Loop
)


def time_of(steps: Iterable[Step], machine: Machine) -> float:
    return sum([step.time(machine) for step in steps]) if machine.is_estimating else 0


def time_of_calls(count: int, each: float, machine: Machine) -> float:
    """For calls of cuBLASLt in a loop, as the host must keep up with them."""
    return count * each + (count - 1) * _LOOP_CALL if machine.is_estimating else 0


def walk(steps: Iterable[Step], depth: int = 0) -> Iterator[tuple[int, int, Step]]:
    """Every step, those in loops too, with its depth in loops and its number there."""
    for number, step in enumerate(steps, 1):
        yield depth, number, step
        if isinstance(step, Loop):
            yield from walk(step.body, depth + 1)
