"""Epilogue functions for an extension: tracing one, the forms of its results, and `vmap`.

`arguments` are those of a call, with "a" and "b" among them. Of an array, only `shape` and `dtype`
are read. A `Traced` may be given as `epilogue`, as a function may.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.dtypes import EXACT, F32, DType, as_dtype
from ..core.views import Shape
from ..functions import batching, tracing
from ..functions.traced import CONTAINERS, Function, Traced
from ..functions.tracing import sorted_out
from ..functions.values import Graph, Site
from ..problem.function import type_of, z_axes, z_type
from ..problem.result import result_type
from ..problem.roles import EXTRAS, RESULTS
from .arguments import result_shape

__all__ = [
    "CONTAINERS", "EXTRAS", "RESULTS", "Function", "Traced", "batched", "call_type", "input_forms",
    "result_forms", "site_in", "sorted_out", "trace", "with_arguments",
]  # fmt: skip


@functools.lru_cache(maxsize=256)
def _types(a: Any, b: Any, out_dtype: Any) -> tuple[DType, DType, DType]:
    """Of the operands and the result. FP8 operands need none if the function reduces all of z."""
    a, b = as_dtype(a, "a"), as_dtype(b, "b")
    default = F32 if a.is_fp8 and b.is_fp8 else None
    return a, b, result_type(a, b, default if out_dtype is None else as_dtype(out_dtype, "out"))


def call_type(arguments: Mapping[str, Any]) -> DType:
    """The call's result type."""
    return _types(arguments["a"].dtype, arguments["b"].dtype, arguments.get("out_dtype"))[2]


def site_in(arguments: Mapping[str, Any]) -> Site:
    """What the call's function is given."""
    a, b, extras = arguments["a"], arguments["b"], arguments["epilogue_args"]
    arrays = [
        (tuple(x.shape), as_dtype(x.dtype, name, EXACT)) if kind == "array" else None
        for name, x, kind in zip(EXTRAS, extras, sorted_out(extras)[0], strict=False)
    ]
    shape = result_shape(a.shape, b.shape, arguments)
    dtype = z_type(*_types(a.dtype, b.dtype, arguments.get("out_dtype")), arguments.get("compute"))
    return Site(shape, z_axes(a.shape, b.shape, shape), dtype, tuple(arrays))


class _Symbolic(Site):
    """Its extents may be a compiler's symbols, which have no hash."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def trace(function: Callable[..., Any], arguments: Mapping[str, Any], is_torch: bool) -> Traced:
    """As `matmul` does. `is_torch` gives methods the meanings that they have in torch."""
    kinds, numbers = sorted_out(arguments["epilogue_args"])
    return tracing.trace(function, kinds, numbers, _Symbolic(*site_in(arguments)), is_torch)


def with_arguments(traced: Traced, extras: Sequence[Any]) -> Traced:
    """With the numbers among these `epilogue_args`, which a plan's call may have changed."""
    return tracing.with_numbers(traced, sorted_out(extras)[1])


def input_forms(arguments: Mapping[str, Any]) -> list[tuple[Shape, str]]:
    """The shape and the dtype in which a function sees z, and each of `epilogue_args`."""
    kinds = sorted_out(arguments["epilogue_args"])[0]
    nodes = (("z", (), None), *[("argument", (), i) for i in range(len(kinds))])
    graph = Graph(Function(nodes, (), "tuple", len(kinds)), kinds, site_in(arguments))
    return [(x.shape, x.dtype.name) for x in graph.nodes]


def _graph(arguments: Mapping[str, Any]) -> Graph:
    traced, kinds = arguments["epilogue"], sorted_out(arguments["epilogue_args"])[0]
    try:
        return Graph(traced.function, kinds, site_in(arguments))
    except Exception as error:
        traced.locate(error)
        raise


def result_forms(arguments: Mapping[str, Any]) -> list[tuple[Shape, str, bool]]:
    """Of each result: its shape, its dtype, and whether it has an element for each of z."""
    dtype = call_type(arguments)
    return [
        (x.shape, type_of(x, dtype).name, x.axes is not None) for x in _graph(arguments).results
    ]


def batched(arguments: Mapping[str, Any], added: list[int]) -> Function:
    """The call's function for arrays that all have one more axis, the first, as its results do.

    Among its last two axes, z has those of length 1 that are `added`.
    """
    return batching.batched(arguments["epilogue"].function, _graph(arguments), added)
