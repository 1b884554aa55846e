"""Operators, casts, mathematical functions and activations."""

import math
from collections.abc import Callable
from typing import Any

from ...core.dtypes import BY_NAME, E8M0, name_of
from ...core.errors import Refusal, UnsupportedError
from ..proxy import METHODS, NUMPY, TORCH, Proxy, record, unknown
from .keywords import refuse_others, spelled
from .literals import is_literal

Operation = Callable[..., Proxy]

_FOLDED_POWERS = frozenset([0.5, -0.5, *range(1, 17), *range(-16, 0)])

# The name of each node, and then its other spellings.
_UNARY = (
    "negative neg __neg__", "abs absolute fabs __abs__", "conj conjugate conj_physical", "real",
    "imag", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos",
    "sigmoid expit", "sign", "floor", "ceil", "trunc", "rint round around",
    "invert bitwise_not __invert__", "detach",
)  # fmt: skip
_BINARY = (
    "subtract sub __sub__", "multiply mul __mul__", "divide div true_divide truediv __truediv__",
    "floor_divide floordiv __floordiv__", "remainder mod __mod__", "minimum",
    "bitwise_and and __and__", "bitwise_or or __or__", "bitwise_xor xor __xor__",
    "less lt __lt__", "less_equal le __le__", "not_equal ne __ne__",
    "matmul mm mv bmm __matmul__",
)  # fmt: skip
_CASTS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
    "int": "int32", "long": "int64", "bool": "bool",
}  # fmt: skip


def _unary(name: str) -> Operation:
    return lambda input: input._tape.add((name, (input._node,), None))


def _binary(name: str) -> Operation:
    def apply(input: Any, other: Any) -> Proxy:
        if not isinstance(input, Proxy):
            tape = other._tape
            return tape.add((name, (tape.position_of(input, name), other._node), None))  # type: ignore[no-any-return]
        tape = input._tape
        return tape.add((name, (input._node, tape.position_of(other, name)), None))

    return apply


def _swapped(function: Operation) -> Operation:
    return lambda input, other: function(other, input)


for _names in _UNARY:
    spelled(_names)(_unary(_names.split()[0]))
for _names in _BINARY:
    spelled(_names)(_binary(_names.split()[0]))
_add, _maximum, _power = map(_binary, ("add", "maximum", "power"))
spelled("greater gt __gt__")(_swapped(NUMPY["less"]))
spelled("greater_equal ge __ge__")(_swapped(NUMPY["less_equal"]))
NUMPY["equal"] = spelled("eq __eq__")(_binary("equal"))  # torch's `equal` compares whole tensors
spelled("positive __pos__ clone copy")(lambda input: Proxy(input._tape, input._node))
spelled("contiguous")(lambda input: input)
METHODS |= {name: property(METHODS[name]) for name in ("real", "imag")}


def constant(like: Proxy, value: float) -> Proxy:
    """A number that is compiled in. Equal nodes are one, so 1.0 is written as a cast of 1."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**24:
        return record("cast", constant(like, int(value)), parameter="float32")
    return like._tape.add(("constant", (), value))


@spelled("add __add__")
def add(input: Any, other: Any) -> Proxy:
    """The 1 in `x / (1 + exp(-x))` must be known, for that to become the built-in activation."""
    if type(input) is int or type(other) is int:
        x, number = (other, input) if type(input) is int else (input, other)
        is_after_exp = next(reversed(x._tape.nodes))[0] == "exp"
        if is_after_exp and is_literal(number, (1,), number is other):
            return _add(x, constant(x, 1))
    return _add(input, other)


def _at_least(x: Any, low: Any, slope: float, is_last: bool = True) -> Proxy:
    """`slope` is that along `x`, where the two are equal. `is_last` is as for `is_literal`."""
    if isinstance(x, Proxy) and is_literal(low, (0,), is_last):
        return record("relu", x, parameter=slope)
    return record("maximum", x, low, parameter=slope)


@spelled("maximum")
def maximum(input: Any, other: Any) -> Proxy:
    x, y = (input, other) if isinstance(input, Proxy) else (other, input)
    return _at_least(x, y, 0.5, y is other)


def _clipped(x: Any, low: Any, high: Any, slope: float) -> Proxy:
    x = x if low is None else _at_least(x, low, slope)
    return x if high is None else record("minimum", x, high, parameter=slope)


@spelled("clip clamp")
def clip(input: Any, min: Any = None, max: Any = None, out: None = None, **named: Any) -> Proxy:
    if named or out is not None:
        min, max = named.pop("a_min", min), named.pop("a_max", max)
        refuse_others("clip", named | {"out": out})
    return _clipped(input, min, max, 1)


spelled("clamp_min")(lambda input, min: clip(input, min))
spelled("clamp_max")(lambda input, max: clip(input, None, max))


@spelled("power pow __pow__")
def power(input: Any, exponent: Any) -> Proxy:
    if not is_literal(exponent, _FOLDED_POWERS):
        return _power(input, exponent)
    if abs(exponent) == 0.5:
        return record("sqrt" if exponent > 0 else "rsqrt", input)
    x = result = +input if type(exponent) is int else input * constant(input, 1.0)
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result if exponent > 0 else constant(input, 1) / result  # type: ignore[no-any-return]


def _assigned(x: Proxy, result: Proxy) -> Proxy:
    """What an operation in place leaves of `x`."""
    kind = x._argument_kind()
    if kind == "array" or x._is_shared:
        raise TypeError(
            "an epilogue function cannot change an argument or a view in place; write x = x + y "
            "in place of x += y"
        )
    if kind:  # a number is never changed
        return result
    x._node = result._node
    return x


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul":
    _operator = METHODS[f"__{_name}__"]
    METHODS[f"__r{_name}__"] = TORCH[f"r{_name}"] = _swapped(_operator)
    METHODS[f"__i{_name}__"] = lambda x, y, apply=_operator: _assigned(x, apply(x, y))


def refused(name: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> Any:
        raise unknown(name)

    return refuse


for _name in "lshift", "rshift", "divmod":
    spelled(f"__{_name}__ __r{_name}__", METHODS)(refused(_name))


@spelled("astype to type type_as")
def cast(input: Proxy, dtype: Any, copy: bool = False) -> Proxy:
    name = name_of(dtype.dtype if isinstance(dtype, Proxy) else dtype)
    if name not in BY_NAME or BY_NAME[name].dlpack is None or name == E8M0.name:
        raise UnsupportedError(Refusal.DTYPE, f"an epilogue function cannot cast to {name}")
    return record("cast", input, parameter=name)


for _name, _dtype in _CASTS.items():
    METHODS[_name] = lambda input, dtype=_dtype: record("cast", input, parameter=dtype)


@spelled("where", NUMPY, TORCH)
def where(condition: Any, input: Any, other: Any) -> Proxy:
    return record("where", condition, input, other)


METHODS["where"] = lambda input, condition, other: where(condition, input, other)


def _full_like(input: Proxy, fill_value: Any, dtype: Any = None) -> Proxy:
    return cast(record("fill", fill_value, input), input.dtype if dtype is None else dtype)


def _logical(name: str) -> Operation:
    return lambda *xs: record(name, *[x.bool() if isinstance(x, Proxy) else bool(x) for x in xs])


def _logaddexp(x: Any, y: Any) -> Proxy:
    """Two like infinities have no difference."""
    gap = where(x == y, constant(x if isinstance(x, Proxy) else y, 0), x - y)
    return _maximum(x, y) + (-abs(gap)).exp().log1p()


def _softplus(x: Proxy) -> Proxy:
    return _logaddexp(x, constant(x, 0))


def _torch_softplus(input: Proxy, beta: Any = 1, threshold: Any = 20) -> Proxy:
    return where((x := input * beta) > threshold, input, _softplus(x) / beta)


def _gelu(input: Proxy, approximate: str = "none") -> Proxy:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu has approximate={approximate!r}; it must be 'none' or 'tanh'")
    return record("gelu" if approximate == "tanh" else "gelu_erf", input)


def _between(x: Proxy, low: float, high: float) -> Proxy:
    return _clipped(x, constant(x, low), constant(x, high), 0)


def _hardsigmoid(x: Proxy) -> Proxy:
    return _between(x * constant(x, 1 / 6) + constant(x, 0.5), 0, 1)


def _if_negative(x: Proxy, y: Proxy) -> Proxy:
    return where(x > constant(x, 0), x, y)


def _elu(x: Proxy, alpha: Any = 1) -> Proxy:
    """Where it is not used, the exponential must not overflow, or its gradient would be NaN."""
    return _if_negative(x, clip(x, None, constant(x, 0)).expm1() * alpha)


def _activation(formula: Operation) -> Operation:
    """One of `torch.nn.functional` that may work in place."""

    def apply(input: Proxy, *args: Any, inplace: bool = False, **kwargs: Any) -> Proxy:
        result = formula(input, *args, **kwargs)
        return _assigned(input, result) if inplace else result

    return apply


_FORMULAS: dict[str, Operation] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: constant(x, 1) / x,
    "exp2": lambda x: (x * constant(x, math.log(2))).exp(),
    "log2": lambda x: x.log() * constant(x, 1 / math.log(2)),
    "log10": lambda x: x.log() * constant(x, 1 / math.log(10)),
    "logaddexp": _logaddexp,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == constant(x, math.inf),
    "isfinite": lambda x: abs(x) < constant(x, math.inf),
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "logical_not": _logical("invert"),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, constant(x, 0), dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, constant(x, 1), dtype),
    "relu": _activation(_unary("relu")),
    "silu": _activation(_unary("silu")),
    "gelu": _gelu,
    "relu6": _activation(lambda x: _between(x, 0, 6)),
    "hardtanh": _activation(lambda x, min_val=-1, max_val=1: _clipped(x, min_val, max_val, 0)),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: _if_negative(x, x * negative_slope)),
    "elu": _activation(_elu),
    "mish": _activation(lambda x: x * _softplus(x).tanh()),
    "hardsigmoid": _activation(_hardsigmoid),
    "hardswish": _activation(lambda x: x * _hardsigmoid(x)),
    "softplus": _torch_softplus,
    "log_sigmoid logsigmoid log_expit": lambda x: -_softplus(-x),
}
for _names, _formula in _FORMULAS.items():
    spelled(_names)(_formula)
