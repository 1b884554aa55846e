"""Reading an epilogue function off the graph that the compiler is building.

The compiler runs the user's function on fake tensors, and so follows any Python and guards what the
function captures. The nodes that this leaves are run again on blasplan's proxies, and then erased.
A number that the compiler keeps as a symbol becomes a tensor among `epilogue_args`, so that a new
value compiles nothing.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

import blasplan as bp
from blasplan.frontend import constant, functions
from blasplan.frontend.functions import EXTRAS, Function, Traced

from .. import _private, ops
from ..epilogues import operators
from ..tensors.dtypes import BY_NAME, NAMES

_SYMBOLS = {torch.SymInt: "int64", torch.SymFloat: "float64"}
_KEPT = "blasplan"  # in the mark's `meta`: the symbols that become tensors


def _arguments_of(inputs: Any, extras: Sequence[Any]) -> dict[str, Any]:
    a, b, kwargs, _ = ops.call_of(inputs)
    return kwargs | {"a": a, "b": b, "epilogue_args": tuple(extras)}


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def stand_ins(inputs: Any, tensors: Sequence[Tensor], device: Any) -> list[Tensor]:
    """For z and these `epilogue_args`, in the types in which a function sees them."""
    forms = functions.input_forms(_arguments_of(inputs, tensors))
    return [torch.empty(shape, dtype=BY_NAME[dtype], device=device) for shape, dtype in forms]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def mark(inputs: Any, extras: Any, stand_ins: Any, results: Any, planned: Any) -> None:
    """Shows `captured` a call.

    Args:
        inputs: Those of `blasplan::matmul`.
        extras: `epilogue_args`; but beside a function only the tensors, as it was given the rest.
        stand_ins, results: The function's tensors, from z on, and what it gave for them.
        planned: Instead, the fields of a `Traced`.
    """


def _is_tensors(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, tuple) and any(map(torch.is_tensor, x)))


def _symbol_type(x: Any) -> str | None:
    """That of a tensor for it. The compiler takes a NumPy scalar for a tensor on the host."""
    if isinstance(x, Tensor):
        return NAMES[x.dtype] if x.is_cpu and not (x.ndim or x.requires_grad) else None
    return _SYMBOLS.get(type(x))


def _last_mark() -> Any:
    return next(x for x in reversed(_private.traced_graph().nodes) if x.target is mark)


def _body(end: fx.Node) -> list[fx.Node]:
    """The nodes of the function that give tensors."""
    found, stand_ins, node = [], end.args[2], end.prev
    while stand_ins and node not in stand_ins:  # type: ignore[operator]
        found += [node] * _is_tensors(_private.example_of(node))
        node = node.prev
    return found[::-1]


def _for_proxies(node: fx.Node) -> tuple[str, Any]:
    """Its kind and its target, without the compiler's stand-in for NumPy."""
    if node.target in ("max", "min") and "axis" in node.kwargs:
        raise TypeError("a tensor gives values and indices here, and a proxy only the values")
    kind, found = _private.numpy_call(node.target)
    if kind == "function":
        home = np.linalg if "linalg" in found.__module__ else np
        function = functools.partial(getattr(home, found.__name__))
        vars(function).update(__name__=found.__name__, __module__=__name__)  # as fx needs it
        return node.op, function
    return "call_method" if kind == "method" else node.op, found


def _as_function(end: fx.Node, symbols: Sequence[fx.Node], fixed: dict[fx.Node, Any]) -> Any:
    """As source code, in which the constants are written out as they may be in the user's."""
    graph, (_, _, stand_ins, results, _) = fx.Graph(), end.args
    new = {x: graph.placeholder(f"x{i}") for i, x in enumerate([*stand_ins, *symbols])} | fixed  # type: ignore[misc]
    for node in _body(end):
        args, kwargs = fx.map_arg((node.args, node.kwargs), new.__getitem__)
        new[node] = graph.create_node(*_for_proxies(node), args, kwargs)
    graph.output(fx.map_arg(results, new.__getitem__))
    return fx.GraphModule({}, graph).forward


def _hinted(x: Any) -> Any:
    """With the present lengths or value, and no guard on those."""
    if isinstance(x, Tensor):
        return torch.empty(_private.hints(x.shape), dtype=x.dtype, device="meta")
    return _private.hint(x) if isinstance(x, tuple(_SYMBOLS)) else x


def _arguments(inputs: Any, extras: Sequence[Any], seen: Callable[[Any], Any]) -> dict[str, Any]:
    return _arguments_of(*fx.map_arg((inputs, extras), lambda x: seen(_private.example_of(x))))


def _guarded(x: Any) -> Any:
    """`_hinted`, for good."""
    if isinstance(x, Tensor):
        list(map(operator.index, x.shape))
        return _hinted(x)
    return _private.guarded(x) if isinstance(x, tuple(_SYMBOLS)) else x


def _traced(end: fx.Node) -> tuple[Traced, list[Any]]:
    """The function, and its `epilogue_args` as nodes and constants."""
    inputs, extras, stand_ins, _, planned = list[Any](end.args)
    if planned:
        *fields, numbers, fixed = fx.map_arg(planned, lambda x: _guarded(_private.example_of(x)))
        given = _arguments(inputs, extras, _hinted)["epilogue_args"]
        return functions.with_arguments(Traced(Function(*fields), numbers, fixed), given), [*extras]
    body = _body(end)
    others = [y for x in body for y in x.all_input_nodes if y not in (*stand_ins, *body)]
    if not all(_symbol_type(_private.example_of(x)) for x in others):
        raise TypeError("an epilogue function captured a tensor")
    symbols, room = list(dict.fromkeys(others)), max(0, len(EXTRAS) - len(extras))
    fixed = {x: _guarded(_private.example_of(x)) for x in symbols[room:]}
    function, extras = _as_function(end, symbols[:room], fixed), [*extras, *symbols[:room]]
    numbers = _arguments(inputs, extras, _hinted)["epilogue_args"]
    try:
        call = _arguments(inputs, extras, lambda x: x if isinstance(x, Tensor) else _hinted(x))
        return functions.trace(function, call, True), extras
    except TypeError:  # it may have used a length as a number
        call = _arguments(inputs, extras, lambda x: _guarded(x) if isinstance(x, Tensor) else x)
        return functions.trace(function, call | {"epilogue_args": numbers}, True), extras


def _captured(end: fx.Node) -> tuple[str, tuple[int | str, ...], int, int]:
    traced, extras = _traced(end)
    call = _arguments(end.args[0], extras, _hinted)
    given, arrays, symbols = list(call["epilogue_args"]), list[int | str](), list[Any]()
    for i, x in enumerate(extras):
        example = _private.example_of(x) if isinstance(x, fx.Node) else x
        if isinstance(example, Tensor) and i < len(end.args[1]):  # type: ignore[arg-type]
            arrays.append(i)
        elif i in traced.fixed:
            _guarded(example)
        elif dtype := _symbol_type(example):
            given[i] = torch.empty((), dtype=BY_NAME[dtype], device="meta")
            arrays.append(dtype)
            symbols.append(x)
    numbers = functions.sorted_out(given)[1] + traced.numbers[len(given) :]
    call |= {"epilogue": Traced(traced.function, numbers), "epilogue_args": given}
    are_whole = [is_whole for _, _, is_whole in functions.result_forms(call)]
    end.meta[_KEPT], first = symbols, are_whole.index(True) if any(are_whole) else -1
    wanted = operators.wanted_in(_arguments(end.args[0], extras, lambda x: x))
    return operators.text_of(call, wanted), tuple(arrays), len(are_whole), first


@constant
def captured() -> tuple[str, tuple[int | str, ...], int, int]:
    """Of the call that was marked last.

    Returns:
        Its text, which is empty if the call is a mistake. Its further tensors, each as a position
        among the mark's `extras` or as the type of a symbol. The number of its own results, and
        the first of those that has z's axes, or -1.
    """
    try:
        return _captured(_last_mark())
    except (TypeError, ValueError, bp.UnsupportedError):
        return "", (), 0, -1


@constant
def finish() -> bool:
    """Since the mark, each symbol has got a product `one * 1`. Now it takes the place of that 1."""
    end = _last_mark()
    graph, tensors = end.graph, list[Any](end.args)[2]
    sources = [x.args[0] for x in tensors[:1]]
    for source in sources:  # it stays if the function read a length, but then needs no memory
        source.update_arg(2, "meta")
    unused = [*sources, *tensors, *_body(end), end]
    products = [x for x in graph.nodes if x > end and x.target is operator.mul]
    for product, symbol in zip(products, end.meta.get(_KEPT, ()), strict=True):
        product.update_arg(1, symbol)
    for node in reversed(unused):
        if not node.users:
            graph.erase_node(node)
    return True
