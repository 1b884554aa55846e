"""Compiling the kernels that some layers can need, at any length.

A family of lengths has one route, so it is enough to plan the longest member of each.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..arrays.routing import steps_around
from ..core.errors import CudaError, UnsupportedError
from ..core.limits import MAX_SIDE
from ..engines import engine_for
from ..engines.interface import Progress
from ..hidden import Read, fp8_spec
from ..operands.libraries import device_name
from ..operands.spec import Spec
from ..operands.wrappers import shape_of
from ..plan.cache import problem_of
from ..plan.compiled import family_model
from ..planner.families import fixed_members
from ..runtime import _call
from ..runtime._call import Call
from ..runtime._signature import longest_like
from ..steps.step import Step

LONGEST = 1 << 18  # rows
_LONG = 1 << 14  # rows, from which on tiles fill many waves, and a few samples meet every kernel
_MISTAKES = ValueError, TypeError, UnsupportedError, CudaError  # for the layer's call to report


class Layer(NamedTuple):
    """`matmul(x, b, **arguments)`, for a dense `x` with any number of rows."""

    dtype: str  # of x
    b: Any
    arguments: dict[str, Any]
    up: tuple[Any, Any] | None = None  # and its bias, if this is `gated_matmul`
    following: "Layer | None" = None  # which takes its result, in FP8 where that gains
    least: int = 1  # rows
    choices: int = 0  # for each row, if this and `following` are the products of experts


def precompile(layers: Iterable[Layer], progress: Progress) -> None:
    """Compile and load those kernels, side by side. On the host it does nothing."""
    distinct: dict[int, dict[Hashable, Layer]] = {}
    for layer in layers:
        with suppress(*_MISTAKES):
            problems = [problem_of(call) for call in _calls(layer, 1)]
            key = layer.least, layer.choices, *problems
            distinct.setdefault(problems[0].device, {})[key] = layer
    for device, own in distinct.items():
        with suppress(CudaError):
            engine_for(device).precompile(repr([*own]), _all_steps(own.values(), device), progress)


def _lengths(choices: int) -> Iterator[int]:
    """One from each family, of the rows and of their choices too."""
    yield from range(1, rows := MAX_SIDE + 1)
    while rows <= LONGEST:
        yield (rows := min(longest_like(rows), longest_like(rows * choices) // choices))
        rows += 1 if rows < _LONG else rows // 4


def _first(layer: Layer, rows: int) -> tuple[Read, dict[str, Any]]:
    *groups, k, _ = shape_of(layer.b)
    x, arguments = Spec((rows, k) if layer.choices else (1, rows, k), layer.dtype), layer.arguments
    if layer.choices:
        indices = {"offsets": groups, "a_index": [rows * layer.choices]}
        arguments = arguments | {name: Spec(shape, "int32") for name, shape in indices.items()}
    if layer.up:
        return functools.partial(_call.read_halves, x, layer.b, *layer.up), arguments
    return functools.partial(_call.read, x, layer.b), arguments


def _calls(layer: Layer, rows: int) -> Iterator[Call]:
    read, arguments = _first(layer, rows)
    call, second, h = read(arguments), layer.following, None
    if second and arguments.get("compute") == "fp8" and arguments.get("activation"):
        h = fp8_spec(read, arguments, second.b, engine_for(call.reading().device).machine)
    yield read(arguments | {"out": h}) if h else call
    if second:
        outer = (rows * layer.choices,) if layer.choices else (1, rows)
        x = h or Spec((*outer, shape_of(second.b)[-2]), second.dtype)
        yield _call.read(x, second.b, second.arguments | {"offsets": arguments.get("offsets")})


def _around_experts(layer: Layer, rows: int, device: int) -> Iterator[Step]:
    """A router's weights are of float32, or of the model's type."""
    assert layer.following
    shape, (count, _, n) = (rows, layer.choices), shape_of(layer.following.b)
    ids = Spec(shape, "int64", device=device_name(device))
    results = Spec((rows * layer.choices, n), layer.dtype, device=ids.device)
    for dtype in layer.dtype, "float32":
        yield from steps_around(ids, count, results, Spec(shape, dtype))


def _all_steps(layers: Iterable[Layer], device: int) -> Iterator[Step]:
    """Long lengths come first, as their tall tiles take longest to compile."""
    cases = [(n, x) for x in layers for n in _lengths(x.choices or 1) if n >= x.least]
    seen = set()
    for rows, layer in sorted(cases, key=lambda case: -case[0]):
        with suppress(*_MISTAKES):
            for call in _calls(layer, rows):
                if (member := next(fixed_members(problem_of(call)))) not in seen:
                    seen.add(member)
                    with engine_for(device).planning():
                        schedule = family_model(member)
                    yield from schedule.steps
            if layer.choices:
                yield from _around_experts(layer, rows, device)
