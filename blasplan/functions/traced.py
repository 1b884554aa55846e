"""A traced epilogue function. It is plain data, and has no shapes and no text of the user's.

A node is `(name, operands, parameter)`, where the operands are the positions of earlier nodes.
Those of `ELEMENTWISE` broadcast their operands. Only a gradient reads their parameter, which is
None or the slope at a kink. The others are:

    z                       the product; it is the first node
    argument                i: one of `epilogue_args`; these nodes follow in order
    number                  (i, kind): one of the numbers that the function captured
    constant                its value, which is compiled in
    cast(x)                 the name of a dtype
    detach(x)               None: x, which passes no gradient on
    positions(x)            an axis: an integer like x, which counts along that axis
    index(x)                a tuple of None, "...", integers, and slices as (start, stop, step)
    half(x)                 (axis, 0 or 1)
    unsqueeze(x)            an axis
    squeeze(x)              a tuple of axes, or None for all; one that is not of length 1 stays
    swapaxes(x)             (axis, axis)
    transpose(x)            the new order of the axes, or None to reverse them
    `REDUCTIONS`(x)         (a tuple of axes or None for all, keepdims), and then True if a gradient
                            goes to the first of equal extremes alone
    topk(x), argtopk(x)     (axis, k, is_largest)
    take(x, index)          (axis, whether the other axes of the index broadcast)
    matmul(x, y)            None
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.limits import MAX_DERIVED_OPERATIONS

Node = tuple[str, tuple[int, ...], Any]
ALL = None, None, None  # the slice of a whole axis


class Rule(NamedTuple):
    """The kinds of numbers are "bool", "int", "float" and "complex", in that order."""

    arity: int
    least: str = "bool"  # operands are promoted to a common kind, and at least to this
    most: str = "float"
    gives: str = ""  # "bool", or "real" for a complex number's real type; else the operands' type


def _rules(names: str, *rule: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(*rule))


ELEMENTWISE = {
    **_rules("add subtract multiply", 2, "bool", "complex"),
    **_rules("negative conj", 1, "bool", "complex"),
    **_rules("abs real imag", 1, "bool", "complex", "real"),
    **_rules("divide", 2, "float", "complex"),
    **_rules("exp", 1, "float", "complex"),
    **_rules("power floor_divide remainder", 2, "int"),
    **_rules("maximum minimum", 2),
    **_rules("relu sign floor ceil trunc rint", 1, "int"),
    **_rules("expm1 log log1p sqrt rsqrt tanh erf sin cos sigmoid gelu gelu_erf silu", 1, "float"),
    # Of (grad, x): `grad` times the derivative at x.
    **_rules("relu_grad gelu_grad gelu_erf_grad silu_grad", 2, "float"),
    **_rules("less less_equal", 2, "bool", "float", "bool"),
    **_rules("equal not_equal", 2, "bool", "complex", "bool"),
    **_rules("bitwise_and bitwise_or bitwise_xor", 2, "bool", "int"),
    **_rules("invert", 1, "bool", "int"),
    **_rules("where", 3, "bool", "complex"),
    **_rules("fill", 2, "bool", "complex"),  # the first, in the shape and the type of both
    # Of (the only result, a 0-d argument): the first. Where the second is 0, the caller promises
    # that `out` has these values already, so a kernel may end at once.
    **_rules("only_if", 2, "float"),
}
REDUCTIONS = "sum", "mean", "max", "min", "argmax", "argmin", "logsumexp"
VIEWS = "index", "half", "unsqueeze", "squeeze", "swapaxes", "transpose"
ARITIES = {
    **dict.fromkeys(("z", "argument", "number", "constant"), 0),
    **dict.fromkeys(("cast", "detach", "positions", *VIEWS, *REDUCTIONS, "topk", "argtopk"), 1),
    **dict.fromkeys(("take", "matmul"), 2),
    **{name: rule.arity for name, rule in ELEMENTWISE.items()},
}


class Extremes(NamedTuple):
    """What torch's `max`, `min` and `topk` give."""

    values: Any
    indices: Any


# What makes one object of a function's results.
CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "array": lambda results: results[0],
    "tuple": tuple,
    "extremes": Extremes._make,
}


class Function(NamedTuple):
    """Equal for every value of the numbers."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]  # among the nodes
    container: str
    arity: int  # of `epilogue_args`

    def count_numbers(self) -> int:
        """Those of a `Traced`."""
        return self.arity + sum([name == "number" for name, _, _ in self.nodes])

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    def parse(text: str) -> "Function":
        """What `text` wrote. Like any function, it is checked further when it meets its arrays."""
        found = Function(*_tuples(json.loads(text)))
        count = len(found.nodes)
        if not (
            count <= MAX_DERIVED_OPERATIONS
            and found.container in CONTAINERS
            and all(x in range(count) for x in found.results)
            and all(
                len(operands) == ARITIES.get(name) and all(x in range(i) for x in operands)
                for i, (name, operands, _) in enumerate(found.nodes)
            )
        ):
            raise ValueError("this is not an epilogue function that this blasplan knows")
        return found


def _tuples(x: Any) -> Any:
    return tuple(map(_tuples, x)) if isinstance(x, list) else x


@dataclass(slots=True, unsafe_hash=True)
class Traced:
    """A function with the values of its numbers. It may be given as `epilogue`."""

    function: Function
    numbers: tuple[complex, ...]  # one for each of `epilogue_args`, and then those captured
    fixed: tuple[int, ...] = ()  # those of `epilogue_args` that it used as Python numbers
    # Gives the user's file and line for a node.
    origin: Callable[[int], str] | None = field(default=None, compare=False, repr=False)

    def locate(self, error: Exception) -> None:
        """If an error is about one of the nodes, make it say where that is in the user's code."""
        if self.origin and (node := vars(error).pop("node", None)) is not None:
            add_place(error, self.origin(node))


def add_place(error: Exception, place: str) -> None:
    if place and error.args and isinstance(error.args[-1], str):
        error.args = *error.args[:-1], f"{place}: {error.args[-1]}"
