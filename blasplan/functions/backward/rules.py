"""The derivatives of elementwise operations, written on proxies. At a kink they are torch's."""

import math
from collections.abc import Callable
from typing import Any

from ...core.errors import Refusal, UnsupportedError
from ..proxy import record

# Nothing passes through these, nor through any whose value is an integer or a bool.
FLAT = frozenset(["sign", "floor", "ceil", "trunc", "rint", "floor_divide", "detach", "positions"])
HOLOMORPHIC = frozenset(["multiply", "divide", "exp"])

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def _where(condition: Any, x: Any, y: Any) -> Any:
    return record("where", condition, x, y)


def _shares(grad: Any, loses: Any, wins: Any, is_tie: Any, slope: float | None) -> list[Any]:
    """Of `maximum` or `minimum`. `slope` is the first operand's share at a tie."""
    slope = 0.5 if slope is None else slope
    return [
        _where(other_wins, 0, grad if share == 1 else _where(is_tie, share and grad * share, grad))
        for other_wins, share in ((loses, slope), (wins, 1 - slope))
    ]


def _power(grad: Any, y: Any, x: Any, n: Any) -> list[Any]:
    return [
        _where(n == 0, 0, grad * n * record("power", x, n - 1)),
        _where((x == 0) & (n >= 0), 0, grad * y * x.log()),
    ]


def _gated_curvature(x: Any, linear: float, cubic: float) -> Any:
    """The second derivative of `x * sigmoid(linear * x + cubic * x**3)`."""
    gate, slope = (x * (linear + cubic * x * x)).sigmoid(), linear + 3 * cubic * x * x
    return gate * (1 - gate) * (2 * slope + x * ((1 - 2 * gate) * slope * slope + 6 * cubic * x))


def _activation(name: str, curvature: Callable[[Any], Any]) -> dict[str, Any]:
    def first(grad: Any, _: Any, x: Any) -> list[Any]:
        return [record(f"{name}_grad", grad, x)]

    return {
        name: first,
        f"{name}_grad": lambda g, y, h, x: [*first(g, y, x), g * h * curvature(x)],
    }


# Given the gradient of y, y and its operands, each gives the gradients of the operands.
_RULES: dict[str, Callable[..., list[Any]]] = {
    "add": lambda g, y, x, other: [g, g],
    "subtract": lambda g, y, x, other: [g, -g],
    "multiply": lambda g, y, x, other: [g * other, g * x],
    "divide": lambda g, y, x, other: [g / other, -(g / other) * y],
    "remainder": lambda g, y, x, other: [g, -g * (x // other)],
    "power": _power,
    "where": lambda g, y, condition, x, other: [
        None, _where(condition, g, 0), _where(condition, 0, g)
    ],
    "fill": lambda g, y, x, like: [g, None],
    "cast": lambda g, y, x: [g],
    "negative": lambda g, y, x: [-g],
    "conj": lambda g, y, x: [g.conj()],
    "real": lambda g, y, x: [g],
    "imag": lambda g, y, x: [g * 1j],
    "abs": lambda g, y, x: [g * x.sign()],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * x.exp()],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (1 + x)],
    "sqrt": lambda g, y, x: [g / (y + y)],
    "rsqrt": lambda g, y, x: [-0.5 * g * y * y * y],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * (-x * x).exp()],
    "sin": lambda g, y, x: [g * x.cos()],
    "cos": lambda g, y, x: [-g * x.sin()],
    "sigmoid": lambda g, y, x: [g * y * (1 - y)],
    **_activation("relu", lambda x: 0),
    **_activation("silu", lambda x: _gated_curvature(x, 1, 0)),
    **_activation("gelu", lambda x: _gated_curvature(x, _GELU_SCALE, 0.044715 * _GELU_SCALE)),
    **_activation("gelu_erf", lambda x: (2 - x * x) * (-0.5 * x * x).exp() * (2 * math.pi) ** -0.5),
}  # fmt: skip


def gradients(name: str, slope: Any, is_complex: bool, grad: Any, y: Any, *xs: Any) -> list[Any]:
    """Those of the operands `xs` of `y`, or None. `slope` is the node's parameter, and
    `is_complex` says whether an operand is."""
    x, other = xs[0], xs[-1]
    if name == "maximum":
        return _shares(grad, x < other, x > other, x == other, slope)
    if name == "minimum":
        return _shares(grad, x > other, x < other, x == other, slope)
    if name == "relu" and slope:
        return _shares(grad, x < 0, x > 0, x == 0, slope)[:1]
    if name == "abs" and is_complex:
        return [_where(y == 0, 0, x * (grad / y))]
    if name not in _RULES:
        raise UnsupportedError(Refusal.GRADIENT, f"{name} in an epilogue function has no gradient")
    if is_complex and name in HOLOMORPHIC:
        return _RULES[name](grad, *[z.conj() for z in (y, *xs)])
    found = _RULES[name](grad, y, *xs)
    if name in ("sqrt", "power") and slope == 0:
        found[0] = _where(x == 0, 0, found[0])
    return found
