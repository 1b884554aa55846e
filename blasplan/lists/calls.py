"""A call of `grouped_matmul`. Every entry is checked and planned before any is run."""

import math
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple, TypeVar

from ..core.errors import Refusal, UnsupportedError, name_entry
from ..core.limits import MAX_LIST
from ..plan.cache import CACHE, problem_of
from ..runtime._call import Call
from ..runtime._lists import Lists
from .kernels import Kernels, Loaded
from .overlap import check_apart

R = TypeVar("R")
Arguments = dict[str, Any]  # the keyword arguments that were given, and are not None

LISTS = "out", "c"  # the keyword arguments that have an array for each entry
_MOST_KERNELS = 256

known_kernels: dict[object, Kernels] = {}


def given(out: Any, c: Any, alpha: Any, beta: Any, compute: Any, stream: Any) -> Arguments:
    if c is None and isinstance(beta, int | float) and beta == 1:
        beta = None
    named = {"out": out, "c": c, "alpha": alpha, "beta": beta, "compute": compute, "stream": stream}
    return {name: x for name, x in named.items() if x is not None}


def _as_list(name: str, x: Any, count: int | None) -> list[Any]:
    is_matrix = getattr(x, "ndim", 3) != 3 and getattr(x, "dtype", None) != "object"
    if is_matrix or not (isinstance(x, Sized) and hasattr(x, "__getitem__")) or hasattr(x, "keys"):
        raise TypeError(f"{name} is a {type(x).__name__}, but it must be a list of matrices")
    if len(x) > MAX_LIST:
        raise UnsupportedError(
            Refusal.LIMIT, f"{name} has {len(x)} entries, and the limit is {MAX_LIST}; split it"
        )
    if count is not None and len(x) != count:
        raise ValueError(
            f"a has length {count}, but {name} has length {len(x)}, so entry "
            f"{min(count, len(x))} is incomplete; make them equally long"
        )
    return list(x)  # type: ignore[call-overload, no-any-return]


def read(a: Any, b: Any, arguments: Arguments) -> tuple[Lists, Arguments]:
    """The lists, and the arguments that all entries share."""
    shared = dict(arguments)
    count = len(a := _as_list("a", a, None))
    out, c = (_as_list(x, shared.pop(x), count) if x in shared else None for x in LISTS)
    for name in "alpha", "beta":
        if math.prod(shape := getattr(shared.get(name), "shape", ())) != 1 or len(shape) > 2:
            raise ValueError(f"{name} has shape {tuple(shape)}, but must be one number: shape ()")
    return Lists(a, _as_list("b", b, count), out, c), shared


def for_each(entries: Iterable[int], function: Callable[[int], R]) -> list[R]:
    """Any error names its entry."""
    results = []
    for i in entries:
        try:
            results.append(function(i))
        except (TypeError, ValueError, UnsupportedError) as error:
            name_entry(error, i)
            raise
    return results


class Prepared(NamedTuple):
    kernels: Kernels
    tables: list[tuple[int, int, Loaded]]  # the flags of each kind, its entries and its kernel
    alone: list[int]


def prepare(lists: Lists, lead: Call) -> Prepared:
    """Check all that does not need an ordinary product's plan, and load the kernels."""
    key = lists.types(), lists.key(lead)
    if (kernels := known_kernels.get(key)) is None:
        (problem,) = for_each([lists.lead], lambda _: problem_of(lead))
        kernels = Kernels(problem)
        if problem.a.is_plain and problem.b.is_plain:  # else its types are not the lists'
            if len(known_kernels) >= _MOST_KERNELS:
                known_kernels.clear()
            known_kernels[key] = kernels
    alone = lists.sort(lead, kernels.tiling, kernels.is_unread)
    tables = [(flags, count, kernels.loaded(flags, k)) for flags, count, k in lists.kinds()]
    return Prepared(kernels, tables, alone)


def _checked(lists: Lists, lead: Call, shared: Arguments) -> Prepared:
    prepared = prepare(lists, lead)
    for_each(prepared.alone, lambda i: CACHE.router.routine(lists.call(i, shared)))
    if lists.out is not None and (crowded := lists.crowded(lead)):
        check_apart(crowded)
    return prepared


def _run(lists: Lists, lead: Call, shared: Arguments) -> list[Any]:
    kernels, tables, alone = _checked(lists, lead, shared)
    results = lists.out or lists.allocate(lead, kernels.dtype)
    if kernels.tiling:
        lists.launch(lead, kernels.tiling, [(flags, x.program) for flags, _, x in tables])
    own = for_each(alone, lambda i: CACHE.router.run(lists.call(i, shared)))
    for i, result in zip(alone, own, strict=True):
        results[i] = result
    return results


def entry_arguments(arguments: Arguments, i: int) -> Arguments:
    return {name: x[i] if name in LISTS else x for name, x in arguments.items()}


def one_by_one(a: list[Any], b: list[Any], arguments: Arguments) -> list[Any]:
    """As ordinary products, for a library that must see each. They are checked as each comes."""
    call = CACHE.router.call
    return for_each(range(len(a)), lambda i: call(a[i], b[i], entry_arguments(arguments, i)))


def multiply(
    a: Any, b: Any, arguments: Arguments, check: Callable[[Lists], None] | None = None
) -> list[Any]:
    """`check` is a plan's."""
    lists, shared = read(a, b, arguments)
    if check:
        check(lists)
    if not lists:
        return []
    (lead,) = for_each([lists.lead], lambda i: lists.call(i, shared))
    if lists.has_spec or lead.has_spec:
        raise TypeError("a Spec has no elements, so it can only be used for planning")
    if not (interceptor := lead.interceptor()):
        return _run(lists, lead, shared)
    arguments = shared | {name: x for name in LISTS if (x := getattr(lists, name)) is not None}
    if interceptor.grouped:
        return interceptor.grouped(lists.a, lists.b, arguments, check is not None)
    if lists.out is None:
        lists.types()
    else:
        _checked(lists, lead, shared)
    return one_by_one(lists.a, lists.b, arguments)
