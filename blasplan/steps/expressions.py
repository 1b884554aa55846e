"""The graph in which an epilogue is written. Besides those of operations.py, its nodes are:

    accumulator()           the product; in a pass, what that reads
    load(role[, wanted])    an array; it is not read, and is zero, where `wanted` is zero
    scalar(name)            one of the call's Python numbers
    scale(x, *factors)      their product; it overflows only at the end, and a complex 1 is exact
    first(x), second(x)     the two halves of the columns of x, for a gate
    store(role, x)          writes x to an array
    amax(x, is_finite)      raises the array "amax" to the largest magnitude, or finite one, of x

A number among a node's arguments is a constant.
"""

from collections.abc import Callable, Iterable
from typing import Any, Union

Operand = Union["Expr", float]

_made: dict[tuple[Any, ...], "Expr"] = {}


class Expr:
    """Equal expressions are one object, so they are quick to compare and computed only once."""

    __slots__ = ("args", "name")
    name: str
    args: tuple[Any, ...]

    def __new__(cls, name: str, *args: Operand | str) -> "Expr":
        new = object.__new__(cls)
        new.name, new.args = name, args
        return _made.setdefault((name, *args), new)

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


def nodes_of(roots: Iterable[Expr]) -> list[Expr]:
    """Each once, and after its arguments."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        for argument in x.args:
            if isinstance(argument, Expr) and argument not in found:
                visit(argument)
        found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def rewritten(x: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """`replace` gives what is to stand for a node, or None to have its arguments looked at."""
    return replace(x) or Expr(
        x.name, *[rewritten(y, replace) if isinstance(y, Expr) else y for y in x.args]
    )
