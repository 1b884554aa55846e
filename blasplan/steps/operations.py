"""The elementwise operations of an epilogue: their CUDA, their NumPy and their derivatives."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import F32
from .expressions import Expr, nodes_of, rewritten


class Primitive(NamedTuple):
    cuda: str  # of the arguments {0}, {1} and so on; see common/operations.cuh
    numpy: Callable[..., Any]


def _normal_cdf(x: Any) -> Any:
    """NumPy has no erfc. This makes one Python float at a time."""
    arguments = np.ravel(-x / math.sqrt(2)).data
    return np.fromiter(map(math.erfc, arguments), x.dtype, x.size).reshape(x.shape) / 2


PRIMITIVES = {
    "add": Primitive("{0} + {1}", operator.add),
    "subtract": Primitive("{0} - {1}", operator.sub),
    "multiply": Primitive("{0} * {1}", operator.mul),
    "minimum": Primitive("fmin({0}, {1})", np.fmin),
    "clamp": Primitive("clamp({0}, {1}, {2})", np.clip),
    "exp": Primitive("exp({0})", np.exp),
    "sigmoid": Primitive("sigmoid({0})", lambda x: 1 / (1 + np.exp(-x))),
    "normal_cdf": Primitive("normal_cdf({0})", _normal_cdf),
    "step": Primitive("{0} >= 0", lambda x: x >= 0),
    "relu": Primitive("{0} < 0 ? 0 : {0}", lambda x: np.maximum(x, 0)),
    "relu_grad": Primitive("{1} <= 0 ? 0 : {0}", lambda grad, x: np.where(x <= 0, 0, grad)),
}

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_SCALE


def _sigmoid_slope(x: Expr) -> Expr:
    return Expr("sigmoid", x) * (1 - Expr("sigmoid", x))


def _gelu_argument(x: Expr) -> Expr:
    return x * (x * _GELU_CUBIC * x + _GELU_SCALE)


def _gelu_grad(grad: Expr, x: Expr) -> Expr:
    """Where the square overflows, the sigmoid has long been flat."""
    largest = F32.largest
    steepness = Expr("minimum", x * (3 * _GELU_CUBIC) * x + _GELU_SCALE, largest)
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
    def expanded(y: Expr) -> Expr | None:
        return in_primitives(COMPOSITES[y.name](*y.args)) if y.name in COMPOSITES else None

    return rewritten(x, expanded)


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
