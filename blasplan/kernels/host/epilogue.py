"""Running an epilogue in NumPy."""

import functools
import operator
from typing import Any

import numpy as np

from ...core.views import Shape, View, Views
from ...steps.epilogue import UP_ACCUMULATOR, Epilogue
from ...steps.expressions import ACCUMULATOR, Expr
from ...steps.operations import PRIMITIVES
from .memory import Array, Memory


def _raise_amax(amax: View, shape: Shape, y: Array, is_finite: bool, memory: Memory) -> None:
    size = np.abs(np.broadcast_to(y, shape))
    size = np.where(np.isinf(size), 0, size) if is_finite else size
    axes = tuple(axis for axis, stride in enumerate(amax.strides) if not stride)
    peak = memory.array(amax, amax.extents(shape))
    peak[...] = np.maximum(peak, size.max(axes, keepdims=True))


def _scale(x: Array, *factors: Array) -> Array:
    needed = [factor for factor in factors if factor.size > 1 or factor.item() != 1]
    wide = x.astype(np.float64) if len(needed) > 1 and x.dtype == np.float32 else x
    return np.asarray(functools.reduce(operator.mul, needed, wide), x.dtype)


def finish(
    epilogue: Epilogue, shape: Shape, views: Views, memory: Memory, *accumulators: Array
) -> Array:
    """Give it a piece at a time, and under a gate both halves of that. It returns the result."""
    wide = epilogue.math
    values: dict[Any, Any] = dict(zip((ACCUMULATOR, UP_ACCUMULATOR), accumulators, strict=False))
    last_users = {y: x for x in epilogue.program for y in x.args if isinstance(y, Expr)}
    for x in epilogue.program:
        args: list[Any] = [values[y] if isinstance(y, Expr) else y for y in x.args]
        values = {y: value for y, value in values.items() if last_users.get(y) is not x}
        match x.name, args:
            case "accumulator", _:
                y = values[x]
            case "load", (_, wanted) if not wanted.any():
                y = np.zeros((), wide.numpy)
            case "load", (role, *_):
                y = memory.load(views[role], shape, wide)
            case "scalar", (name,):
                number = memory.scalars[name]
                y = np.array(number if wide.kind == "complex" else number.real, wide.numpy)
            case "scale", _:
                y = _scale(*args)
            case "store", (role, y):
                memory.store(views[role], shape, y)
            case "amax", (y, is_finite):
                _raise_amax(views["amax"], shape, y, is_finite, memory)
            case _:
                y = np.asarray(PRIMITIVES[x.name].numpy(*args))
        values[x] = y
    return np.asarray(y)
