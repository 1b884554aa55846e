"""The graph in which an epilogue is written. Besides those of operations.py, its nodes are:

    accumulator()           the product; in a pass, what that reads
    load(role[, wanted])    an array; it is not read, and is zero, where `wanted` is zero
    load(role, dtype)       an array, in another type than the epilogue's own
    number(i, dtype, part)  one of the numbers of an epilogue function, or its "imaginary " part
    constant(value, dtype)
    cast(x, dtype)          x in that type; an operation's type is otherwise that of its operands
    round(x, dtype)         x rounded to that type
    scalar(name)            one of the call's Python numbers
    scale(x, *factors)      their product; it overflows only at the end, and a complex 1 is exact
    first(x), second(x)     the two halves of the columns of x, for a gate
    store(role, x)          writes x to an array
    amax(x, is_finite)      raises the array "amax" to the largest magnitude, or finite one, of x

A number among a node's arguments is a constant.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Union

from ..core.dtypes import DType

Operand = Union["Expr", float]

# Only single calls of C change it, so it needs no lock, and no interruption leaves it half changed.
_made: dict[tuple[Any, ...], "weakref.ref[Expr]"] = {}


class Expr:
    """Equal expressions are one object, so they are quick to compare and computed only once."""

    __slots__ = ("__weakref__", "args", "name")
    name: str
    args: tuple[Any, ...]

    def __new__(cls, name: str, *args: Operand | str | DType) -> "Expr":
        key, new = (name, *args), object.__new__(cls)
        new.name, new.args = name, args
        forget = functools.partial(_made.pop, key)
        while (found := _made.setdefault(key, weakref.ref(new, forget))()) is None:
            pass  # another thread's collection is just removing it
        return found

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.args))})"

    def __add__(self, other: Operand) -> "Expr":
        return Expr("add", self, other)

    def __mul__(self, other: Operand) -> "Expr":
        return Expr("multiply", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return Expr("subtract", other, self)


ACCUMULATOR = Expr("accumulator")


def load(role: str) -> Expr:
    return Expr("load", role)


def store(role: str, x: Expr) -> Expr:
    return Expr("store", role, x)


def nodes_of(roots: Iterable[Expr], is_leaf: Callable[[Expr], object] | None = None) -> list[Expr]:
    """Each once, and after its arguments. Those of a node that `is_leaf` are not looked at."""
    found: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, is_ready = stack.pop()
        if x in found:
            continue
        if is_ready or (is_leaf and is_leaf(x)):
            found[x] = None
        else:
            stack += (x, True), *[(y, False) for y in reversed(x.args) if isinstance(y, Expr)]
    return list(found)


def rewritten(x: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """`replace` gives what is to stand for a node, or None to have its arguments looked at."""
    new: dict[Any, Any] = {}
    for y in nodes_of([x], lambda y: new.setdefault(y, replace(y))):
        new[y] = new[y] or Expr(y.name, *[new.get(z, z) for z in y.args])
    return new[x]  # type: ignore[no-any-return]
