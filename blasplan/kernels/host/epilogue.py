"""Running an epilogue in NumPy."""

import functools
import operator
from typing import Any

import numpy as np

from ...core.dtypes import POSITION, DType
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


def _positions(view: View, shape: Shape) -> Array:
    indices = np.indices(view.extents(shape), sparse=True)
    return np.asarray(sum(map(operator.mul, indices, view.strides), view.offset))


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
            case "load", (role, *own) if views[role].dtype is POSITION:
                y = _positions(views[role], shape).astype((*own, wide)[0].numpy)
            case "load", (role, DType() as dtype):
                y = memory.load(views[role], shape, dtype)
            case "load", (_, wanted) if not wanted.any():
                y = np.zeros((), wide.numpy)
            case "load", (role, *_):
                y = memory.load(views[role], shape, wide)
            case "scalar", (name,):
                number = memory.scalars[name]
                y = np.array(number if wide.kind == "complex" else number.real, wide.numpy)
            case "number", (index, dtype, part):
                number = memory.scalars[str(index)]
                y = np.array(number.imag if part else number.real).astype(dtype.numpy)
            case "constant", (number, dtype):
                y = np.array(number, dtype.numpy)
            case "cast", (y, dtype):
                y = (y if dtype.kind == "complex" else y.real).astype(dtype.numpy)
            case "round", (y, dtype):
                y = y.astype(dtype.numpy).astype(y.dtype)
            case "scale", _:
                y = _scale(*args)
            case "store", (role, y):
                is_real = wide.kind == "complex" and views[role].dtype.kind != "complex"
                memory.store(views[role], shape, y.real if is_real else y)
            case "amax", (y, is_finite):
                _raise_amax(views["amax"], shape, y, is_finite, memory)
            case _:
                y = np.asarray(PRIMITIVES[x.name].numpy(*args))
        values[x] = y
    return np.asarray(y)
