"""Running steps that are no product. Their arrays travel under the names of a product's, so that
the hot path can read them."""

from collections.abc import Callable
from typing import Any

from ..core.views import Layout, Shape, View, contiguous_strides
from ..planner.lowering import view_of
from ..problem.problem import Reading
from ..runtime._call import Call, Routine
from ..runtime._table import Table
from ..steps.step import Step
from .making import routine_of

Arrays = dict[str, Layout]
Made = tuple[Shape, *tuple[Step, ...]]  # the result's shape, and the steps that fill it
Make = Callable[[Reading, Any], Made]

_routines: "Table[Routine]" = Table(512)


def routine(make: Make, option: Any, call: Call) -> Routine:
    """Its result has the type of the call's first array."""
    reading = call.reading()
    (shape, *steps), first = make(reading, option), next(iter(reading.arrays.values()))
    return routine_of(steps * (0 not in shape), reading.device, shape, first.dtype)


def run(make: Make, option: Any, call: Call) -> Any:
    key = make, option, call.key()
    if (entry := _routines.get(key)) is None:
        entry = _routines.add(key, routine(make, option, call))
    return call.run(entry.value)


def view(arrays: Arrays, slot: str) -> View:
    return view_of(slot, arrays[slot])


def result(arrays: Arrays, shape: Shape) -> View:
    return View("out", arrays["a"].dtype, contiguous_strides(shape))
