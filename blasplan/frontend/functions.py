"""Epilogue functions for an extension: tracing one, deriving another, and the results' forms.

`functions/traced.py` lists the nodes. A `Traced` may be given as `epilogue`, as a function may.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.dtypes import EXACT, as_dtype
from ..core.limits import MAX_DERIVED_OPERATIONS, MAX_OPERATIONS
from ..core.views import Shape
from ..functions import tracing
from ..functions.proxy import Proxy, record
from ..functions.spellings.elementwise import constant
from ..functions.traced import CONTAINERS, ELEMENTWISE, REDUCTIONS, VIEWS, Function, Traced
from ..functions.tracing import sorted_out
from ..functions.values import Graph, Site, kind_of
from ..problem.function import type_of, z_axes, z_type
from ..problem.roles import EXTRAS, RESULTS

__all__ = [
    "CONTAINERS", "ELEMENTWISE", "EXTRAS", "REDUCTIONS", "RESULTS", "VIEWS", "Function", "Graph",
    "Proxy", "Site", "Traced", "constant", "kind_of", "record", "replayed", "result_forms",
    "site_of", "sorted_out", "trace",
]  # fmt: skip


def site_of(
    shapes: tuple[Shape, Shape, Shape],
    dtypes: tuple[Any, Any, Any],
    extras: Sequence[Any],
    compute: str | None = None,
) -> Site:
    """From the shapes and the types of a, of b, and of what the call would return without its
    function. Of the arrays among `extras`, only `shape` and `dtype` are read."""
    a, b, out = [as_dtype(x, name) for x, name in zip(dtypes, ("a", "b", "out"), strict=True)]
    arrays = [
        (tuple(x.shape), as_dtype(x.dtype, name, EXACT)) if kind == "array" else None
        for name, x, kind in zip(EXTRAS, extras, sorted_out(extras)[0], strict=False)
    ]
    return Site(tuple(shapes[2]), z_axes(*shapes), z_type(a, b, out, compute), tuple(arrays))


def trace(
    function: Callable[..., Any] | Traced,
    extras: Sequence[Any],
    site: Site,
    *,
    is_torch: bool = False,
    is_derived: bool = False,
) -> Traced:
    """What `matmul` does with `epilogue` and `epilogue_args`. It reads no array among those.

    `is_torch` gives methods the meanings that they have in torch.
    """
    limit = MAX_DERIVED_OPERATIONS if is_derived else MAX_OPERATIONS
    return tracing.trace(function, *sorted_out(extras), site, is_torch, limit)


def replayed(traced: Traced, z: Proxy, *extras: Any) -> list[Any]:
    """Inside a function that is being traced, run another. It gives a proxy for each of its nodes.

    If this comes first, the two capture the same numbers in the same order.
    """
    found, captured = [z, *extras], traced.numbers[traced.function.arity :]
    for name, operands, parameter in traced.function.nodes[len(found) :]:
        if name == "number":
            found.append(Proxy(z._tape, z._tape.position_of(captured[parameter[0]], name)))
        else:
            found.append(z._tape.add((name, tuple([found[i]._node for i in operands]), parameter)))
    return found


def result_forms(
    function: Function, kinds: Sequence[str], site: Site, out_dtype: Any
) -> list[tuple[Shape, str]]:
    """The shape and the dtype of each result. `out_dtype` is the call's result type."""
    result = as_dtype(out_dtype, "out")
    return [(x.shape, type_of(x, result).name) for x in Graph(function, kinds, site).results]
