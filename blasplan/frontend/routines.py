"""Routines for a library that makes each call a part of a program of its own, as JAX does.

They are planned from a `Spec` for each array, and the library runs them later on its own buffers.
"""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ..arrays.backward import row_adder
from ..arrays.making import arrays_for, conversion
from ..arrays.quantized import Quantized, unchecked
from ..arrays.reading import read_one
from ..contractions.compiled import Contracted, Task, grams_among
from ..contractions.reading import read, read_each, stages_for
from ..contractions.stages import Stage
from ..core.dtypes import BY_NAME
from ..operands.hooks import Applied
from ..operands.libraries import HOST, Deferred, device_index, register_deferred_library
from ..operands.schemes import QuantScheme
from ..operands.spec import Spec
from ..operands.wrappers import Oriented
from ..plan.compiled import Compiled, compile_again
from ..plan.plan import Plan
from ..plan.tuning.store import compile_best
from ..planner.planning import Choice
from ..problem.arguments import Options, options_of
from ..problem.describe import describe
from ..problem.matching import is_served_by
from ..problem.problem import Problem
from ..problem.roles import EINSUM_SLOTS
from ..runtime import _call
from ..runtime import _xla as xla
from ..runtime._call import Routine
from ..runtime._signature import scalar_kind
from ..steps.cublaslt import Algorithm
from ..steps.schedule import Leg
from .arguments import Shape

__all__ = [
    "EINSUM_SLOTS", "Deferred", "Problem", "Routine", "arrays_for", "choice_in", "for_contraction",
    "for_conversion", "for_product", "plain_options", "problem_of", "quantized", "refuse_outputs",
    "register_deferred_library", "row_adder", "scalar_kind", "xla",
]  # fmt: skip


def quantized(arrays: Iterable[Any], scheme: QuantScheme, dtype: str) -> Quantized:
    """Unchecked, as a transform may add and remove axes, or put other things in their places."""
    (values, scales, overall, zeros), shape = arrays, Shape()
    with contextlib.suppress(AttributeError, ValueError):
        shape = scheme.logical_shape(tuple(values.shape), tuple(scales.shape))
    return unchecked((values, scales, overall, zeros), scheme, dtype, shape)


@functools.lru_cache(maxsize=256, typed=True)
def plain_options(**kwargs: Any) -> tuple[tuple[str, Any], ...]:
    """Those of a product's options that are not at their defaults, checked and as plain data."""
    options = options_of(**kwargs)._asdict().items()
    return tuple((k, getattr(x, "name", x)) for k, x in options if x != Options._field_defaults[k])


def problem_of(
    a: Oriented, b: Oriented, arguments: dict[str, Any], scalars: Any, is_repeated: bool = False
) -> Problem:
    """It checks the call. `scalars` has the `scalar_kind` of each number, by name, and
    `is_repeated` says that a and b will be one buffer."""
    call = _call.read(Applied(a.flag, a.parent), Applied(b.flag, b.parent), arguments, is_repeated)
    return describe(call.reading()._replace(scalars=dict(scalars)))


def choice_in(plan: Plan, problem: Problem) -> tuple[bool, Choice, bool] | None:
    """If a plan serves this problem: whether it was made for the host, what it chose, and whether
    its a and b were one array."""
    planned = plan._compiled.problem
    found = planned.device == HOST, plan._compiled.choice, planned.shares_operands
    return found if is_served_by(problem, planned) else None


def for_product(problem: Problem, choice: Any = None) -> Compiled:
    """Its `choice` is tuples, numbers and strings, with which this gives the same routine again."""
    if choice is None:
        return compile_best(problem)
    strategy, variant, algorithms, route, workspaces = choice
    algorithms = tuple(None if x is None else Algorithm(*x) for x in algorithms)
    route = tuple(Leg(*x) for x in route)
    return compile_again(problem, Choice(strategy, variant, algorithms, route, workspaces))


def for_contraction(
    stage: Stage, operands: Mapping[str, Spec], device: Any, is_repeated: bool
) -> Routine:
    """The operands are given by slot. The first two may be one buffer."""
    layouts = tuple([layout for _, layout in read_each(list(operands.values()))])
    stages, limit = stages_for(stage.request, layouts), stage.request.max_workspace
    grams = grams_among(((0, 1),) * is_repeated, stages, layouts)
    task = Task(device_index(device), stages, layouts, max_workspace=limit, grams=grams)
    return Contracted(task._replace(slots=tuple(operands)))


def for_conversion(packed: Quantized, source: Spec | None = None) -> Routine:
    """What quantizes `source` into `packed`, or without one dequantizes that."""
    if source is None:
        return conversion(read_one(packed), "a", BY_NAME[packed.dtype])
    return conversion(read_one(source, out=packed), "out", BY_NAME[packed.dtype])


def refuse_outputs(operand: Any, arguments: dict[str, Any]) -> None:
    """Raises for an `out` or a `stream` beside an immutable array."""
    read([operand], arguments)
