"""The hidden activations between two products, which the first can write as the second rounds them.

That is for `compute="fp8"`, in a call that no library records. It saves the second product a pass.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from .api import matmul
from .arrays.quantized import Quantized, unchecked
from .core.dtypes import E4M3, F32
from .core.errors import UnsupportedError
from .core.views import Shape, contiguous_strides
from .engines import engine_for
from .operands.hooks import Packed, peel, stored
from .operands.libraries import TO_WATCH, library_of
from .operands.schemes import FP8_1x128
from .operands.spec import Spec
from .operands.tracing import tracer
from .plan.cache import CACHE, problem_of
from .plan.estimates import estimate, likely_steps
from .planner.families import fixed_members
from .problem.problem import Problem
from .runtime import _call
from .runtime._call import Call
from .runtime._table import Table
from .steps.machine import Machine
from .steps.step import time_of, walk

Arguments = dict[str, Any]
Read = Callable[[Arguments], Call]  # a call with fixed operands
Form = tuple[Shape, Shape, str]  # the shapes of the values and the scales, and what they stand for

_forms: "Table[Form | None]" = Table(1024)


def is_recorded(call: Call, *arrays: Any) -> bool:
    """Whether its library needs this call. One that only watches, as for a profiler, does not."""
    if (interceptor := call.interceptor()) is None:
        return False
    found = [stored(peel(x)[1]) for x in arrays if x is not None]
    parts = [y for x in found for y in (x.arrays.values() if isinstance(x, Packed) else x)]
    return interceptor.wants(any(map(interceptor.tracked, parts))) != TO_WATCH


@functools.lru_cache(maxsize=1024)
def _time_if_rounded(problem: Problem, machine: Machine) -> float:
    """It is 0 unless the product rounds its `a` to FP8."""
    steps = likely_steps(problem, machine)
    rounded = [x.views["x"] for *_, x in walk(steps) if x.kind == "to_fp8" and "x" in x.views]
    return time_of(steps, machine) if any(x.slot == "a" for x in rounded) else 0


_time = functools.lru_cache(maxsize=1024)(estimate)


def _of_specs(shape: Shape, grid: Shape, dtype: str) -> Quantized:
    step, *steps = contiguous_strides((grid[-1], *grid[:-1]))
    arrays = Spec(shape, E4M3.name), Spec(grid, F32.name, strides=(*steps, step)), None, None
    return unchecked(arrays, FP8_1x128, dtype, shape)


def _form(read: Read, arguments: Arguments, following: Any, machine: Machine) -> Form | None:
    """By the cost model, and alike for a whole family of lengths."""

    def member(call: Call) -> Problem:
        return next(fixed_members(problem_of(call)))

    def second(h: Any) -> Problem:
        shared = {name: arguments.get(name) for name in ("offsets", "compute")}
        return member(_call.read(h, following, shared))

    result = problem_of(first := read(arguments)).out
    shape, dtype = result.shape, result.dtype.name
    if len(shape) < 2 or 0 in shape:
        return None
    if not (apart := _time_if_rounded(second(Spec(shape, dtype)), machine)):
        return None
    h = _of_specs(*(form := (shape, FP8_1x128.scales_shape(shape), dtype)))
    fused = _time(member(read(arguments | {"out": h})), machine) + _time(second(h), machine)
    return form if fused < _time(member(first), machine) + apart else None


def fp8_spec(
    read: Read, arguments: Arguments, following: Any, machine: Machine
) -> Quantized | None:
    """What `fp8_result` would give, without memory."""
    form = _form(read, arguments, following, machine)
    return form and _of_specs(*form)


def fp8_result(
    first: Call, read: Read, arguments: Arguments, following: Any, factor: Any = None
) -> Quantized | None:
    """An `out` for the call `read(arguments)`, which no library records, if that gains. The result
    is to be multiplied by `following`, with the same `offsets` and `compute`, and by `factor`."""
    try:
        rest, machine = _call.read_one(following, {"c": factor}), engine_for(first.device).machine
        if (entry := _forms.get(key := (first.key(), rest.key(), machine))) is None:
            entry = _forms.add(key, _form(read, arguments, following, machine))
    except (TypeError, ValueError, UnsupportedError):  # for the products themselves to report
        return None
    if entry.value is None or is_recorded(rest, following, factor):
        return None
    shape, grid, dtype = entry.value
    values = first.allocate(shape, E4M3.name)
    # A kernel loads the scales of many rows at once, so those are neighbours.
    scales = first.allocate((grid[-1], math.prod(grid[:-1])), F32.name).T
    scales = scales if len(grid) == 2 else scales.reshape(grid)
    return unchecked((values, scales, None, None), FP8_1x128, dtype, shape)


def _has_views(x: Any) -> bool:
    return bool((library := library_of(type(x))) and library.methods)


def first_product(a: Any, b: Any, following: Any, factor: Any, **arguments: Any) -> Any:
    """`matmul`, but its result may be a `Quantized`. Compilers trace this function."""
    if arguments["compute"] != "fp8" or tracer() or not _has_views(a):
        return matmul(a, b, **arguments)
    read = functools.partial(_call.read, a, b)
    call = read(arguments)
    if call.deferred or is_recorded(call, a, b, arguments.get("bias")):
        return matmul(a, b, **arguments)
    out = fp8_result(call, read, arguments, following, factor)
    if out is None and call.interceptor() is None:
        return CACHE.router.run(call)  # a short product has no time to be read twice
    return matmul(a, b, out=out, **arguments)
