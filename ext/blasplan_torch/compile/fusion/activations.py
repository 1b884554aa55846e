"""Telling which activation some elementwise nodes compute, however they are written.

They become a formula, which is expanded and compared with that of each activation.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .graph import aten, is_cast, is_reshape

_DIGITS = 6  # to which constants must agree
_LONGEST = 64  # operations in a formula
_X, _Y = sympy.symbols("x y")
_relu = sympy.Function("relu")


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + sympy.exp(-x))


_FORMULAS = {
    "relu": _relu(_X),
    "silu": _X * _sigmoid(_X),
    "gelu": _X / 2 * (1 + sympy.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
    "gelu_erf": _X / 2 * (1 + sympy.erf(_X * math.sqrt(0.5))),
}
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
    aten.div: operator.truediv,
    aten.neg: operator.neg,
    aten.pow: lambda x, n: x ** int(n) if n in (2, 3) else None,
    aten.reciprocal: lambda x: 1 / x,
    aten.exp: sympy.exp,
    aten.tanh: sympy.tanh,
    aten.erf: sympy.erf,
    aten.sigmoid: _sigmoid,
    aten.relu: _relu,
    aten.silu: lambda x: x * _sigmoid(x),
}


class Formula(NamedTuple):
    expression: Any  # in symbols that have the names of products' nodes
    nodes: tuple[fx.Node, ...]  # that compute it from those, as often as each is used
    dtype: torch.dtype  # of the products


def formula_at(node: fx.Node, known: dict[fx.Node, Formula]) -> Formula | None:
    """If it is elementwise on those nodes and on numbers."""
    inputs = node.all_input_nodes[: 1 if is_reshape(node) else None]
    if not inputs or node.kwargs or not all(x in known for x in inputs):
        return None
    first = known[inputs[0]]
    if is_reshape(node) or is_cast(node, first.dtype):
        return first._replace(nodes=(*first.nodes, node))
    operation = _OPERATIONS.get(getattr(node.target, "overloadpacket", None))
    args = [known[x].expression if isinstance(x, fx.Node) else x for x in node.args]
    nodes = *[y for x in node.args if isinstance(x, fx.Node) for y in known[x].nodes], node
    are_real = all(isinstance(x, sympy.Expr) or (type(x) in (int, float)) for x in args)
    if not (operation and are_real and len(nodes) <= _LONGEST):
        return None
    if len(args) > 2 or (expression := operation(*args)) is None:
        return None
    return Formula(expression, nodes, first.dtype)


def _normal_form(expression: Any) -> Any:
    expanded = sympy.expand(expression)
    numbers = [x for x in expanded.atoms(sympy.Float, sympy.Rational) if x.is_finite]
    return expanded.xreplace({x: sympy.Rational(f"{float(x):.{_DIGITS}g}") for x in numbers})


@functools.lru_cache(maxsize=1024)
def _name_of(expression: Any, is_gated: int) -> str | None:
    found = _normal_form(expression)
    each = _FORMULAS.items()
    return next((name for name, x in each if _normal_form(x * _Y**is_gated) == found), None)


def activation_in(formula: Formula, products: list[fx.Node]) -> str | None:
    """Of one product; or of the first of two, if the formula multiplies that by the second."""
    names = {sympy.Symbol(x.name): y for x, y in zip(products, (_X, _Y), strict=False)}
    return _name_of(formula.expression.xreplace(names), len(products) - 1)


def start(node: fx.Node, dtype: torch.dtype) -> Formula:
    return Formula(sympy.Symbol(node.name), (node,), dtype)
