"""Products of one matrix `a` in one launch, from wherever their weights lie."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.errors import UnsupportedError
from ..core.views import N, View, with_entry
from ..engines import engine_for
from ..kernels.siblings import MOST_SIBLINGS, Siblings, joined
from ..operands.hooks import Packed, peel, stored, unhooked
from ..plan.cache import problem_of
from ..plan.estimates import likely_steps
from ..planner.lowering import lower
from ..planner.planning import Choice
from ..planner.strategies import STRATEGIES
from ..problem.problem import Problem
from ..problem.roles import EINSUM_SLOTS, PARTS
from ..products.proposal import Context, Proposal
from ..runtime import _call
from ..runtime._call import Call, Routine
from ..runtime._table import Table
from ..steps.machine import Machine
from ..steps.schedule import Schedule

__all__ = ["MOST_SIBLINGS", "Layer", "Norm", "multiply", "time_of"]

_routines: "Table[Routine | None]" = Table(1024)


class Layer(NamedTuple):
    """`activation(a @ b + bias)`. With `up`, that is the first half of a gate."""

    b: Any
    bias: Any = None
    activation: str | None = None
    compute: str | None = None
    up: Any = None
    bias_up: Any = None

    def read(self, a: Any, **more: Any) -> Call:
        more |= {"bias": self.bias, "activation": self.activation, "compute": self.compute}
        a, b = unhooked(a), unhooked(self.b)
        if self.up is None:
            return _call.read(a, b, more)
        return _call.read_halves(a, b, unhooked(self.up), self.bias_up, more | {"gated": True})


class Norm(NamedTuple):
    """Each row of `a` is to be divided by `sqrt(mean(x * x) + epsilon)` of that row of `x`."""

    x: Any
    epsilon: float


def _choices(problems: Sequence[Problem], machine: Machine) -> Iterator[Choice]:
    """Those that would suit one product with all their columns."""
    strategy = STRATEGIES["dense" if problems[0].b.is_plain else "tiled"]
    each = [x for problem in problems if (x := lower(problem, machine, False).product)]
    if len(each) == len(problems):
        wide = each[0]._replace(shape=with_entry(each[0].shape, N, sum(x.shape[N] for x in each)))
        with contextlib.suppress(UnsupportedError):
            offers = strategy.propose(wide, Context(machine, NotImplemented, True))
            yield from (Choice(strategy.name, x.variant) for x in offers if isinstance(x, Proposal))


@functools.lru_cache(maxsize=256)
def _planned(
    problems: tuple[Problem, ...], normed: View | None, epsilon: float, machine: Machine
) -> Siblings | None:
    found = []
    for choice in _choices(problems, machine):
        with contextlib.suppress(UnsupportedError):
            steps = [step for x in problems for step in likely_steps(x, machine, choice)]
            if len(steps) == len(problems):
                found.append(joined(steps, normed, epsilon))
    return min(found, key=lambda x: x.time(machine), default=None)


def _step(calls: Sequence[Call], norm: Norm | None, machine: Machine) -> Siblings | None:
    problems = tuple([problem_of(x)._replace(shares_operands=False) for x in calls])
    if len(problems) > MOST_SIBLINGS or any(x.overlapped for x in problems):
        return None
    if any(len(x.a.shape) != 2 or len(x.b.shape) != 2 or not x.a.is_plain for x in problems):
        return None
    if norm is None:
        return _planned(problems, None, 0, machine)
    x = _call.read_all([norm.x], {}).reading().arrays["a"]
    if x.shape != problems[0].a.shape:
        raise ValueError(f"the norm is of shape {x.shape}, but a has {problems[0].a.shape}")
    view = View("normed", x.dtype, (x.strides[0], 0, x.strides[1]), align=x.align)
    return _planned(problems, view, norm.epsilon, machine)


def time_of(a: Any, layers: Sequence[Layer], norm: Norm | None, machine: Machine) -> float:
    """What `multiply` would take for these specs, in microseconds; infinity if it would refuse."""
    step = _step([x.read(a) for x in layers], norm, machine)
    return step.time(machine) if step else math.inf


def _arrays(layers: Sequence[Layer]) -> dict[tuple[int, str], Any]:
    """By the number of its layer and its slot there."""
    arrays = {}
    for i, (b, bias, _, _, up, bias_up) in enumerate(layers):
        arrays[i, "bias"], arrays[i, "bias_up"] = bias, bias_up
        for name, x in [("b", b), ("up", up)][: 1 if up is None else 2]:
            if isinstance(found := stored(peel(x)[1]), Packed):
                parts = found.values, found.scales, found.global_scale, found.zero_points
                arrays |= {(i, name + part): y for part, y in zip(PARTS, parts, strict=True)}
            else:
                arrays[i, name] = found.array
    return {key: x for key, x in arrays.items() if x is not None}


def _routine(step: Siblings, slots: dict[tuple[int, str], str], device: int) -> Routine:
    def moved(i: int, kernel: Any) -> Any:
        views = kernel.views.items()
        own = {r: x._replace(slot=slots[i * (x.slot != "a"), x.slot]) for r, x in views}
        return replace(kernel, views=own)

    step = replace(moved(0, step), members=[moved(i, x) for i, x in enumerate(step.members)])
    engine = engine_for(device)
    with engine.planning():
        return Routine(engine.load(Schedule([step], {}, 0, [], [])), (), "", 0)


def multiply(
    a: Any,
    arrays: Sequence[Any],
    layers_of: Callable[[Sequence[Any]], Sequence[Layer]],
    norm: Norm | None,
    outs: Sequence[Any],
) -> bool:
    """Writes each layer's result to its own new array, unless no one kernel serves them all.

    `layers_of(arrays)` holds those very arrays, and is asked only for a new signature. This is for
    the inside of an operator: no interceptor sees it.
    """
    inputs = [a, *arrays, *outs[1:], *([] if norm is None else [norm.x])]
    if len(inputs) > len(EINSUM_SLOTS):
        return False
    call, ids = _call.read_all(inputs, {"out": outs[0]}), [*map(id, inputs)]
    machine = engine_for(call.device).machine
    key = call.key(), layers_of, machine, norm and norm.epsilon, *map(ids.index, ids)
    if (entry := _routines.get(key)) is None:
        layers = layers_of(arrays)
        step = _step([x.read(a, out=y) for x, y in zip(layers, outs, strict=True)], norm, machine)
        named = {(0, "a"): a, (0, "normed"): a if norm is None else norm.x, **_arrays(layers)}
        named |= {(i, "out"): x for i, x in enumerate(outs) if i}
        slots = {name: EINSUM_SLOTS[ids.index(id(x))] for name, x in named.items()}
        slots[0, "out"] = "out"
        entry = _routines.add(key, _routine(step, slots, call.device) if step else None)
    if entry.value is not None:
        call.run(entry.value)
    return entry.value is not None
