"""Random stand-ins for a problem's arrays, so that trials touch nothing of the caller's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ...core.dtypes import BY_NAME, E8M0, I32, DType
from ...core.limits import ALIGNMENT
from ...core.views import Layout, span
from ...engines import Bench
from ...problem.irregular import ragged_axis
from ...problem.problem import Problem
from ...problem.roles import INDICES, written_slots
from ..compiled import Compiled

_PATTERN = 65537  # elements; a prime, so that rows do not repeat
_WINDOW = 1 << 16  # elements that are compared at each of a few places in an output
_STEEP_SHARE = 0.05  # of a function's results, where a step or a pole may magnify a rounding
Sample = dict[str, np.ndarray[Any, Any]]


class _Buffer(NamedTuple):
    start: int
    length: int
    dtype: DType


def _pattern(rng: np.random.Generator, dtype: DType, is_scale: bool) -> np.ndarray[Any, Any]:
    values: np.ndarray[Any, Any]
    if dtype is E8M0 or is_scale:
        values = 2.0 ** rng.integers(-2, 1, _PATTERN)
    elif dtype.kind in ("int", "raw"):
        values = rng.integers(0, 64, _PATTERN) - 32 * (dtype.kind == "int")
    else:
        values = rng.uniform(-1, 1, (_PATTERN, 2)) @ [1, 1j if dtype.kind == "complex" else 0]
    return np.asarray(values.astype(dtype.numpy).view(np.uint8))


def _indices(
    rng: np.random.Generator, name: str, layout: Layout, problem: Problem
) -> np.ndarray[Any, Any]:
    """Any rows of `a`; or the ends of groups as a router without favourites would fill them."""
    (count,), a = layout.shape, problem.a.oriented_shape
    if name == "a_index":
        values = rng.integers(0, max(1, a[0]), count)
    else:
        axis = ragged_axis(a, problem.b.shape)
        total = a[1] if axis == "K" else problem.out.shape["MN".index(axis)]
        values = rng.multinomial(total, np.full(count, 1 / count)).cumsum()
    low, high = span(layout)
    memory = np.zeros(high - low, layout.dtype.numpy)
    memory[np.arange(count) * layout.strides[0] - low] = -values if layout.neg else values
    return memory.view(np.uint8)


class Workload:
    def __init__(self, problem: Problem, bench: Bench, numbers: Sequence[complex] = ()) -> None:
        """`numbers` are those of an epilogue function."""
        self._bench, self._problem, self._numbers = bench, problem, numbers
        self._pointers: dict[str, int] = {}
        self._outputs: dict[str, _Buffer] = {}
        written = written_slots(problem.options)
        rng = np.random.default_rng(0)
        for name, layout in problem.arrays:
            if name == "b" and problem.shares_operands:
                self._pointers["b"] = self._pointers["a"]
                continue
            owner, _, part = name.partition("_")
            scheme = getattr(problem, owner).scheme if part == "scales" else None
            dtype = BY_NAME[scheme.scales_dtype] if scheme else layout.dtype
            low, high = span(layout)
            first = dtype.nbytes(-low)
            start = bench.allocate(dtype.nbytes(high - low) + ALIGNMENT)
            start += (layout.align - first) % ALIGNMENT  # as badly aligned as the real one
            self._pointers[name] = start + first
            if name in written:
                self._outputs[name] = _Buffer(start, high - low, dtype)
            elif name in INDICES and high > low:
                bench.fill(start, dtype.nbytes(high - low), _indices(rng, name, layout, problem))
            else:
                pattern = _pattern(rng, dtype, part in ("scales", "global"))
                bench.fill(start, dtype.nbytes(high - low), pattern)

    def run(self, compiled: Compiled) -> None:
        compiled.program.settle()
        compiled.program.run(self._pointers, self._bench.stream, numbers=self._numbers)

    def sample(self, compiled: Compiled) -> Sample:
        """Run into poisoned outputs, and read back parts of each."""
        for start, count, dtype in self._outputs.values():
            self._bench.fill(start, dtype.nbytes(count), np.full(1 << 16, 0xFF, np.uint8))
        self.run(compiled)
        found = {}
        for name, (start, count, dtype) in self._outputs.items():
            size = min(count, _WINDOW)
            places = sorted({(count - size) * i // 4 for i in range(5)})
            parts = [self._bench.read(start + dtype.nbytes(i), dtype.nbytes(size)) for i in places]
            if dtype.kind != "raw" and size:  # bits and codes may flip on a difference of rounding
                found[name] = np.concatenate(parts).view(dtype.numpy)
        return found

    def agree(self, x: Sample, y: Sample) -> bool:
        """Whether two samples differ by no more than two sound strategies' rounding can."""
        problem = self._problem
        coarse = (
            problem.options.compute not in ("f32", "f64", "i32")
            or problem.a.scheme
            or problem.b.scheme
        )
        floor = 2**-6 if coarse or problem.a.dtype.is_fp8 else 2**-11
        if problem.options.compute == "fp8":  # one may have rounded its operands to 4 bits
            floor = 2**-3
        allowed = _STEEP_SHARE if problem.options.epilogue else 0
        for name, values in x.items():
            first, second = values.astype(np.complex128), y[name].astype(np.complex128)
            if values.dtype.kind == "i":
                tolerance = 0.0 if values.dtype == I32.numpy else 1.0
            else:
                size = np.abs(np.nan_to_num(first, posinf=0, neginf=0))
                epsilon = max(float(ml_dtypes.finfo(values.dtype).eps), floor)
                tolerance = 4 * epsilon * (size + np.sqrt(np.mean(size**2)))
            same = (first == second) | (np.isnan(first) & np.isnan(second))
            with np.errstate(invalid="ignore"):
                if np.mean(~same & ~(np.abs(first - second) <= tolerance)) > allowed:
                    return False
        return True
