"""What happens to values on their way out: `Formula`, in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from ...core.dtypes import BIT, F32, F64, DType
from ...core.views import Shape, Views
from ...steps.formula import FACTORS, Formula
from .memory import Array, Memory

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _normal_cdf(x: Array) -> Array:
    """NumPy has no erfc. This makes one Python float at a time."""
    arguments = np.ravel(-x / math.sqrt(2)).data
    return np.fromiter(map(math.erfc, arguments), x.dtype, x.size).reshape(x.shape) / 2


def _gelu_gate(x: Array) -> Array:
    return _sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))


def _gelu_slope(x: Array, gate: Array) -> Array:
    """Where the square overflows, the gate has long been flat."""
    steepness = np.minimum(1 + 3 * _GELU_CUBIC * x * x, np.finfo(x.dtype).max)
    return np.asarray(gate * (1 - gate) * _GELU_SCALE * steepness)


# Each smooth activation is x * gate(x). This has the gate, and its slope given x and the gate.
_GATES: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "gelu": (_gelu_gate, _gelu_slope),
    "gelu_erf": (_normal_cdf, lambda x, g: np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "silu": (_sigmoid, lambda x, g: g * (1 - g)),
}


def _activate(y: Array, shape: Shape, views: Views, formula: Formula, memory: Memory) -> Array:
    aux, name = views.get("aux"), formula.activation
    assert name is not None
    if aux and formula.gradient:
        if name == "relu":
            return np.where(memory.load(aux, shape, BIT), y, 0)
        x = memory.load(aux, shape, formula.math)
        gate = _GATES[name][0](x)
        return np.asarray(y * (gate + x * _GATES[name][1](x, gate)))
    if aux:
        memory.store(aux, shape, y >= 0 if aux.dtype is BIT else y)
    return np.asarray(np.maximum(y, 0) if name == "relu" else y * _GATES[name][0](y))


def ungate(y: Array, shape: Shape, views: Views, formula: Formula, memory: Memory) -> None:
    """Store the gradients of both halves of a gate, given `y`, that of its result."""
    x, up = (memory.load(views[role], shape, formula.math) for role in ("aux", "up"))
    if formula.activation == "relu":
        through, activated = np.where(x <= 0, 0, y * up), np.maximum(x, 0)
    else:
        gate_of, slope_of = _GATES[formula.activation or ""]
        gate = gate_of(x)
        through, activated = y * up * (gate + x * slope_of(x, gate)), x * gate
    memory.store(views["out"], shape, through)
    memory.store(views["up_out"], shape, y * activated)


def scalar(name: str, shape: Shape, views: Views, dtype: DType, memory: Memory) -> Array:
    """The view of this name, or else the host's scalar."""
    if name in views:
        return memory.load(views[name], shape, dtype)
    value = memory.scalars[name]
    return np.array(value if dtype.kind == "complex" else value.real, dtype.numpy)


def _weighted(y: Array, factor: Array) -> Array:
    """Multiplying by a complex 1 would turn an infinite part into NaN."""
    return y if factor.size == 1 and factor.item() == 1 else np.asarray(y * factor)


def _apply_factors(y: Array, shape: Shape, views: Views, formula: Formula, memory: Memory) -> Array:
    names = [role for role in FACTORS if role in views]
    if formula.factor and memory.scalars[formula.factor] != 1:
        names.append(formula.factor)

    def in_turn(y: Array, dtype: DType) -> Array:
        for name in names:
            factor = scalar(name, shape, views, dtype, memory)
            y = _weighted(y, factor)
        return y

    if len(names) < 2 or formula.math is not F32:
        return in_turn(y, formula.math)
    try:  # one factor may take a value out of float32's range, and the next bring it back
        with np.errstate(over="raise", under="raise"):
            return in_turn(y, F32)
    except FloatingPointError:
        return in_turn(y.astype(np.float64), F64).astype(np.float32)


def complete(y: Array, shape: Shape, views: Views, formula: Formula, memory: Memory) -> Array:
    """What comes before the activation."""
    wide = formula.math
    y = _apply_factors(y, shape, views, formula, memory)
    if "c" in views and (beta := scalar("beta", shape, views, wide, memory)).any():
        y = y + _weighted(memory.load(views["c"], shape, wide), beta)
    if "bias" in views:
        y = y + memory.load(views["bias"], shape, wide)
    return y


def second_half(y: Array, shape: Shape, views: Views, formula: Formula, memory: Memory) -> Array:
    """What a gate multiplies by, from its sums and the views of its own columns."""
    y = complete(y, shape, views, formula, memory)
    if "aux" in views:
        memory.store(views["aux"], shape, y)
    return y


def finish(
    y: Array, shape: Shape, views: Views, formula: Formula, memory: Memory, up: Array | None = None
) -> Array:
    """Apply a formula to the values `y`, store them, and return them. Give it a piece at a time.

    A gated one needs `up`, its second half.
    """
    wide, y = formula.math, complete(y, shape, views, formula, memory)
    if formula.activation:
        y = _activate(y, shape, views, formula, memory)
    if "up" in views:
        up = memory.load(views["up"], shape, wide)
    if up is not None:
        y = y * up
    if amax := views.get("amax"):
        size = np.abs(np.broadcast_to(y, shape))
        size = np.where(np.isinf(size), 0, size) if formula.finite_amax else size
        axes = tuple(axis for axis, stride in enumerate(amax.strides) if not stride)
        peak = memory.array(amax, amax.extents(shape))
        peak[...] = np.maximum(peak, size.max(axes, keepdims=True))
    if "out_scale" in views or formula.host_out_scale:
        y = y * scalar("out_scale", shape, views, wide, memory)
    if formula.limit:
        y = np.clip(y, -formula.limit.value, formula.limit.value)
    if "out" in views:
        memory.store(views["out"], shape, y)
    return y
