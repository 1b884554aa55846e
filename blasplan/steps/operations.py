"""The elementwise operations of an epilogue: their CUDA, their NumPy and their derivatives."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import BOOL, C64, C128, F32, F64, REAL, DType
from .expressions import Expr, nodes_of


class Primitive(NamedTuple):
    cuda: str  # of the arguments {0}, {1} and so on; see common/operations.cuh
    numpy: Callable[..., Any]


def _call(name: str, arity: int, cuda: str = "") -> Primitive:
    """NumPy's function of that name."""
    return Primitive(f"{cuda or name}({'{0}, {1}' if arity == 2 else '{0}'})", getattr(np, name))


def _each(function: Callable[[float], float], x: Any) -> Any:
    """For what NumPy lacks. This makes one Python float at a time."""
    return np.fromiter(map(function, np.ravel(x).data), x.dtype, x.size).reshape(x.shape)


def _normal_cdf(x: Any) -> Any:
    return _each(math.erfc, -x / math.sqrt(2)) / 2


def _power(x: Any, y: Any) -> Any:
    """An integer to a negative power is rounded towards zero, as in torch."""
    return x**y if x.dtype.kind == "f" else np.where((y < 0) & (abs(x) != 1), 0, x ** abs(y))


def _complex(real: Any, imaginary: Any) -> Any:
    return np.stack([real, imaginary], -1).view(np.result_type(real, 1j))[..., 0]


PRIMITIVES = {
    "add": Primitive("{0} + {1}", operator.add),
    "subtract": Primitive("{0} - {1}", operator.sub),
    "multiply": Primitive("{0} * {1}", operator.mul),
    "fmin": Primitive("fmin({0}, {1})", np.fmin),
    "clamp": Primitive("clamp({0}, {1}, {2})", np.clip),
    "exp": Primitive("exp({0})", np.exp),
    "sigmoid": Primitive("sigmoid({0})", lambda x: 1 / (1 + np.exp(-x))),
    "normal_cdf": Primitive("normal_cdf({0})", _normal_cdf),
    "step": Primitive("{0} >= 0", lambda x: x >= 0),
    "relu": Primitive("{0} < 0 ? 0 : {0}", lambda x: np.maximum(x, 0)),
    "relu_grad": Primitive("{1} <= 0 ? 0 : {0}", lambda grad, x: np.where(x <= 0, 0, grad)),
    # The rest are only in epilogue functions.
    **{name: _call(name, 2) for name in ("divide", "floor_divide", "maximum", "minimum")},
    **{name: _call(name, 1) for name in ("expm1", "log", "log1p", "tanh", "sign", "invert")},
    **{name: _call(name, 1) for name in ("floor", "ceil", "trunc", "rint", "conj", "real", "imag")},
    **{name: _call(name, 1, f"fast_{name}") for name in ("sqrt", "sin", "cos")},
    "fast_exp": Primitive("fast_exp({0})", np.exp),
    "rsqrt": Primitive("rsqrt({0})", lambda x: 1 / np.sqrt(x)),
    "erf": Primitive("erf({0})", lambda x: _each(math.erf, x)),
    "abs": _call("abs", 1, "magnitude"),
    "remainder": _call("remainder", 2, "modulo"),
    "power": Primitive("power({0}, {1})", _power),
    "rounded_multiply": Primitive("rounded_multiply({0}, {1})", operator.mul),
    "negative": Primitive("-{0}", operator.neg),
    "less": Primitive("{0} < {1}", operator.lt),
    "less_equal": Primitive("{0} <= {1}", operator.le),
    "equal": Primitive("{0} == {1}", operator.eq),
    "not_equal": Primitive("!({0} == {1})", operator.ne),
    "bitwise_and": Primitive("{0} & {1}", operator.and_),
    "bitwise_or": Primitive("{0} | {1}", operator.or_),
    "bitwise_xor": Primitive("{0} ^ {1}", operator.xor),
    "where": Primitive("{0} ? {1} : {2}", np.where),
    "complex": Primitive("{{{0}, {1}}}", _complex),
    "fill": Primitive("{0}", lambda x, like: x),
    "grouped": Primitive("is_unowned(io.at) ? Math(0) : {0}", lambda x: x),
    "only_if": Primitive("{0}", lambda x, condition: x),
}
_COMPARISONS = "less", "less_equal", "equal", "not_equal"

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_SCALE


def _sigmoid_slope(x: Expr) -> Expr:
    return Expr("sigmoid", x) * (1 - Expr("sigmoid", x))


def _gelu_argument(x: Expr) -> Expr:
    return x * (x * _GELU_CUBIC * x + _GELU_SCALE)


def _gelu_grad(grad: Expr, x: Expr) -> Expr:
    """Where the square overflows, the sigmoid has long been flat."""
    largest = F32.largest
    steepness = Expr("fmin", x * (3 * _GELU_CUBIC) * x + _GELU_SCALE, largest)
    argument = _gelu_argument(x)
    return grad * (Expr("sigmoid", argument) + x * (_sigmoid_slope(argument) * steepness))


def _normal_density(x: Expr) -> Expr:
    return Expr("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


# These are defined by other operations. The gradient of `f(x)` is `f_grad(grad, x)`.
COMPOSITES: dict[str, Callable[..., Expr]] = {
    "gelu": lambda x: x * Expr("sigmoid", _gelu_argument(x)),
    "gelu_grad": _gelu_grad,
    "gelu_erf": lambda x: x * Expr("normal_cdf", x),
    "gelu_erf_grad": lambda grad, x: grad * (Expr("normal_cdf", x) + x * _normal_density(x)),
    "silu": lambda x: x * Expr("sigmoid", x),
    "silu_grad": lambda grad, x: grad * (Expr("sigmoid", x) + x * _sigmoid_slope(x)),
}


def in_primitives(x: Expr) -> Expr:
    new: dict[Any, Any] = {}
    for y in nodes_of([x]):
        args = [new.get(z, z) for z in y.args]
        new[y] = COMPOSITES[y.name](*args) if y.name in COMPOSITES else Expr(y.name, *args)
    return new[x]  # type: ignore[no-any-return]


def _logistic_denominator(x: Expr, dtype: DType) -> Expr:
    return Expr("fast_exp", Expr("negative", x)) + Expr("constant", 1.0, dtype)


def operation(name: str, operands: Sequence[Expr], dtype: DType) -> Expr:
    """One of an epilogue function, on operands of this type. Where it completes the formula of an
    activation or a gate, it is written as the built-in argument would write it."""
    x, y = operands[0], operands[-1]
    if name == "multiply":
        for one, other in (x, y), (y, x):
            if other is Expr("sigmoid", one):
                return Expr("silu", one)
        if x.name == "second":
            return y * x
    if name == "divide" and dtype not in REAL and y is _logistic_denominator(x, dtype):
        return Expr("silu", x)
    return Expr("fast_exp" if name == "exp" else name, *operands)


def types_of(nodes: Iterable[Expr], math: DType) -> dict[Expr, DType]:
    """That of each node of an epilogue whose own type is `math`."""
    types: dict[Expr, DType] = {}
    for x in nodes:
        operands = [types[y] for y in x.args if isinstance(y, Expr)]
        named = [y for y in x.args if isinstance(y, DType) and x.name != "round"]
        dtype = (named or operands[x.name == "where" :] or [math])[0]
        if x.name in ("abs", "real", "imag"):
            dtype = REAL.get(dtype, dtype)
        elif x.name == "complex":
            dtype = C128 if dtype is F64 else C64
        types[x] = BOOL if x.name in _COMPARISONS else dtype
    return types


def gradients(result: Expr, grad: Expr, inputs: Sequence[Expr]) -> list[Expr]:
    """Those of `inputs`, given `grad`, that of `result`."""
    found = {result: grad}
    for x in reversed(nodes_of([result])):
        if x in found and x not in inputs:
            if x.name == "multiply":
                parts = [found[x] * other for other in reversed(x.args)]
            else:
                parts = [Expr(f"{x.name}_grad", found[x], *x.args)]
            for argument, part in zip(x.args, parts, strict=True):
                found[argument] = found[argument] + part if argument in found else part
    return [found[x] for x in inputs]
