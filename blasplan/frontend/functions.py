"""Epilogue functions for an extension: tracing one, the forms of its results, and `vmap`.

`arguments` are those of a call, with "a" and "b" among them. Of an array, only `shape` and `dtype`
are read. A `Traced` may be given as `epilogue`, as a function may.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.dtypes import EXACT, F32, DType, as_dtype
from ..core.views import Shape
from ..functions import batching, tracing
from ..functions.proxy import record
from ..functions.traced import CONTAINERS, Function, Traced
from ..functions.tracing import sorted_out
from ..functions.values import Graph, Site
from ..problem.function import type_of, z_axes, z_type
from ..problem.result import result_type
from ..problem.roles import EXTRAS, RESULTS
from .arguments import result_shape

__all__ = [
    "CONTAINERS", "EXTRAS", "RESULTS", "Function", "Traced", "batched", "call_type", "record",
    "result_forms", "site_in", "sorted_out", "trace", "with_arguments",
]  # fmt: skip


def call_type(arguments: Mapping[str, Any]) -> DType:
    """The call's result type. FP8 operands need none if the function reduces all of z."""
    a, b = [as_dtype(arguments[name].dtype, name) for name in "ab"]
    if (wanted := arguments.get("out_dtype")) is not None:
        return result_type(a, b, as_dtype(wanted, "the result"))
    return result_type(a, b, F32 if a.is_fp8 and b.is_fp8 else None)


def site_in(arguments: Mapping[str, Any]) -> Site:
    """What the call's function is given."""
    a, b, extras = arguments["a"], arguments["b"], arguments["epilogue_args"]
    arrays = [
        (tuple(x.shape), as_dtype(x.dtype, name, EXACT)) if kind == "array" else None
        for name, x, kind in zip(EXTRAS, extras, sorted_out(extras)[0], strict=False)
    ]
    shape, types = result_shape(a.shape, b.shape, arguments), (a.dtype, b.dtype)
    dtype = z_type(*map(as_dtype, types, "ab"), call_type(arguments), arguments.get("compute"))
    return Site(shape, z_axes(a.shape, b.shape, shape), dtype, tuple(arrays))


def trace(function: Callable[..., Any], arguments: Mapping[str, Any], is_torch: bool) -> Traced:
    """As `matmul` does. `is_torch` gives methods the meanings that they have in torch."""
    kinds, numbers = sorted_out(arguments["epilogue_args"])
    return tracing.trace(function, kinds, numbers, site_in(arguments), is_torch)


def with_arguments(traced: Traced, extras: Sequence[Any]) -> Traced:
    """With the numbers among these `epilogue_args`, which a plan's call may have changed."""
    return tracing.with_numbers(traced, sorted_out(extras)[1])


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
