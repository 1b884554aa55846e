"""Tracing an epilogue function. `matmul` does so on every call, and so sees its current numbers."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..core.errors import PlanMismatchError, Refusal, UnsupportedError
from ..core.limits import MAX_EXTRAS, MAX_OPERATIONS, MAX_RESULTS
from .proxy import Proxy, Tape, as_number, is_users, unknown
from .spellings.reductions import Ranked
from .traced import Function, Node, Traced, add_place
from .values import Site

Kinds = tuple[str, ...]  # "array", "none", or that of a number

# For libraries whose functions take no proxies. Given a function and the error that it raised, each
# gives another to trace in its place, or None.
TRANSLATORS: list[Callable[[Any, Exception], Any]] = []

_Z: Node = "z", (), None
_LEAVES = [
    {node: i for i, node in enumerate([_Z, *[("argument", (), j) for j in range(arity)]])}
    for arity in range(MAX_EXTRAS + 1)
]


def sorted_out(extras: Sequence[Any]) -> tuple[Kinds, tuple[complex, ...]]:
    """The kind of each of `epilogue_args`, and its value if it is a number, or else 0."""
    if not isinstance(extras, (tuple, list)):
        raise TypeError(f"epilogue_args is a {type(extras).__name__}; it must be a tuple")
    if len(extras) > MAX_EXTRAS:
        raise UnsupportedError(
            Refusal.LIMIT, f"epilogue_args has {len(extras)} entries, and the limit is {MAX_EXTRAS}"
        )
    kinds, numbers = ["array"] * len(extras), list[complex]((0,) * len(extras))
    for i, x in enumerate(extras):
        if x is None:
            kinds[i] = "none"
        elif not getattr(x, "ndim", 0) and (number := as_number(x)):
            kinds[i], numbers[i] = number
    return tuple(kinds), tuple(numbers)


def trace(
    function: Callable[..., Any] | Traced,
    kinds: Kinds,
    numbers: tuple[complex, ...],
    site: Site | Callable[[], Site],
    is_torch: bool,
    may_translate: bool = True,
) -> Traced:
    """With `epilogue_args` as `sorted_out` gives them. One that is traced already gets those."""
    if isinstance(function, Traced):
        return with_numbers(function, numbers)
    if not callable(function):
        raise TypeError(f"epilogue is {function!r}; it must be a function")
    tape = Tape(_LEAVES[len(kinds)].copy(), kinds, list(numbers), site, is_torch, MAX_OPERATIONS)
    try:
        results, container = _run(function, tape)
    except (TypeError, ValueError, UnsupportedError) as error:
        for translator in TRANSLATORS if may_translate else ():
            if translated := translator(function, error):
                return trace(translated, kinds, numbers, tape.site, is_torch, False)
        node = vars(error).pop("node", None)  # of an earlier line, whose shape was asked for
        place = node and _origin(function, kinds, numbers, tape.site, is_torch, node)
        add_place(error, place or _place_of(error))
        raise
    found = tape.site if isinstance(tape.site, Site) else None
    return Traced(
        Function(tuple(tape.nodes), results, container, len(kinds)),
        tuple(tape.numbers),
        tape.fixed,
        functools.partial(_origin, function, kinds, numbers, found, is_torch),
    )


def _run(function: Callable[..., Any], tape: Tape) -> tuple[tuple[int, ...], str]:
    extras = [None if kind == "none" else Proxy(tape, i) for i, kind in enumerate(tape.kinds, 1)]
    try:
        result = function(Proxy(tape, 0), *extras)
    except AttributeError as error:
        if not isinstance(error.obj, Proxy):
            raise
        raise unknown(str(error.name)).with_traceback(error.__traceback__) from None
    if type(result) is Proxy and result._tape is tape:
        return (result._node,), "array"
    if isinstance(result, Ranked) and result.is_pair:
        results, container = [result.values, result.indices], "extremes"
    elif isinstance(result, tuple | list):
        results, container = list(result), "tuple"
    else:
        results, container = [result], "array"
    for x in results:
        if not isinstance(x, Proxy) or (isinstance(x, Ranked) and x.is_pair):
            found = "pair of values and indices" if isinstance(x, Proxy) else type(x).__name__
            raise TypeError(
                f"an epilogue function must return an array that it computed, or a flat tuple of "
                f"those, but this one gives a {found}"
            )
    if not 0 < len(results) <= MAX_RESULTS:
        raise UnsupportedError(
            Refusal.LIMIT,
            f"an epilogue function may have 1 to {MAX_RESULTS} results, and not {len(results)}",
        )
    return tuple([tape.position_of(x, "return") for x in results]), container


def with_numbers(traced: Traced, numbers: tuple[complex, ...]) -> Traced:
    arity = traced.function.arity
    if len(numbers) != arity:
        raise PlanMismatchError(
            f"epilogue_args has {len(numbers)} entries, but the function was traced with {arity}"
        )
    for i in traced.fixed:
        if numbers[i] != traced.numbers[i]:
            raise PlanMismatchError(
                f"epilogue_args[{i}] is {numbers[i]}, but the function used it as a Python number, "
                f"which was {traced.numbers[i]}; make another plan, or call blasplan.matmul"
            )
    return Traced(traced.function, numbers + traced.numbers[arity:], traced.fixed, traced.origin)


def _place_of(error: Exception) -> str:
    """The user's innermost line between the tracer and the error."""
    lines = [(x, line) for x, line in traceback.walk_tb(error.__traceback__) if is_users(x)]
    return f"{lines[-1][0].f_code.co_filename}, line {lines[-1][1]}" if lines else ""


def _origin(
    function: Callable[..., Any],
    kinds: Kinds,
    numbers: tuple[complex, ...],
    site: Any,
    is_torch: bool,
    node: int,
) -> str:
    """Runs the function again, on a tape that ends at that node. So no call has to note lines."""
    try:
        _run(function, Tape(_LEAVES[len(kinds)].copy(), kinds, list(numbers), site, is_torch, node))
    except Exception as error:
        return _place_of(error)
    return ""
