"""Reading the arrays of an `einsum`, and checking them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import DType
from ..core.errors import PlanMismatchError, Refusal, UnsupportedError
from ..core.views import Layout, Shape
from ..operands.hooks import Packed, apply_operand, peel, stored
from ..operands.libraries import ANY_DEVICE, device_name
from ..problem.arguments import Options, options_of
from ..problem.epilogue import check_epilogue
from ..problem.problem import ZERO_ALPHA, Operand, Reading
from ..problem.roles import UPDATE
from ..runtime import _call
from ..runtime._call import Call
from .compiled import Update
from .stages import Operands, Request, Stage, stages_of, through

Arguments = dict[str, Any]  # `out`, `alpha`, `beta`, `c` and `stream`, if they are given

_NUMBERS = int, float, complex, np.generic


def _as_arrays(operands: Sequence[Any]) -> Sequence[Any]:
    """Numbers are NumPy's 0-d arrays. Python's take the type of the arrays beside them."""
    if not any(isinstance(x, _NUMBERS) for x in operands):
        return operands
    like = next((x for x in operands if isinstance(x, np.ndarray | np.generic)), 0.0)
    if not all(isinstance(x, (*_NUMBERS, np.ndarray)) for x in operands):
        raise TypeError("only NumPy arrays mix with numbers; make each number a 0-d array")
    return [
        x if isinstance(x, np.ndarray) else np.asarray(x, np.result_type(x, like)) for x in operands
    ]


def unwrapped(operands: Sequence[Any]) -> tuple[Sequence[Any], str]:
    """The plain array behind each operand, and the flags of their wrappers unless all are bare."""
    if not operands:
        raise ValueError("einsum needs subscripts and at least one operand")
    if _call.are_bare(operands):
        return operands, ""
    arrays, flags = [], ""
    for position, x in enumerate(operands):
        flags += (flag := peel(x)[0])
        storage = stored(apply_operand(x, flag, f"operand {position}"))
        if isinstance(storage, Packed):
            raise UnsupportedError(
                Refusal.QUANTIZED, "einsum takes no quantized array; dequantize it, or use matmul"
            )
        arrays.append(storage.array)
    return _as_arrays(arrays), flags


def oriented(layouts: Sequence[Layout], flags: str) -> tuple[Layout, ...]:
    """Those of the operands, given those of the arrays behind them."""
    found = list(layouts)
    for position, (x, flag) in enumerate(zip(layouts, flags, strict=False)):
        if flag in "TC":
            if len(x.shape) < 2:
                raise ValueError(f"operand {position} is no matrix, so it cannot be transposed")
            shape, strides = ((*y[:-2], y[-1], y[-2]) for y in (x.shape, x.strides))
            x = x._replace(shape=shape, strides=strides)
        found[position] = x._replace(conj=x.conj != (flag in "RC" and x.dtype.kind == "complex"))
    return tuple(found)


def _read_alone(x: Any, position: int) -> tuple[Call, Layout]:
    """Any error names the operand by its position."""
    try:
        call = _call.read_all([x], {})
    except (TypeError, ValueError, UnsupportedError) as error:
        error.args = *error.args[:-1], re.sub("^a ", f"operand {position} ", str(error))
        raise
    return call, call.reading().arrays["a"]


def read_each(arrays: Sequence[Any]) -> list[tuple[Call, Layout]]:
    """One at a time, which is slower, but serves any number of them."""
    each = [_read_alone(x, position) for position, x in enumerate(arrays)]
    placed = [(i, call.device) for i, (call, _) in enumerate(each) if call.device != ANY_DEVICE]
    if any(call.deferred for call, _ in each):  # a compiler takes NumPy's arrays as constants
        placed = [(i, device) for i, device in placed if not isinstance(arrays[i], np.ndarray)]
    for position, device in placed:
        if device != placed[0][1]:
            raise ValueError(
                f"operand {position} is on {device_name(device)}, but operand {placed[0][0]} is "
                f"on {device_name(placed[0][1])}; move one of them, as blasplan never does"
            )
    return each


def read(arrays: Sequence[Any], arguments: Arguments) -> Call:
    """At most as many arrays as there are `EINSUM_SLOTS`."""
    try:
        return _call.read_all(arrays, arguments)
    except (TypeError, ValueError, UnsupportedError) as error:
        found = error
    read_each(arrays)  # which says it better, if the fault is an operand's
    raise found


def update_of(arrays: Mapping[str, Layout], scalars: Mapping[str, str]) -> Update:
    """From the layouts of a call's arrays, and the kinds of its numbers."""
    numbers = {*scalars, *[ZERO_ALPHA] * (scalars.get("alpha") == "zero")}
    return Update(tuple([(x, arrays[x]) for x in UPDATE if x in arrays]), frozenset(numbers))


def check_update(update: Update, scalars: Mapping[str, str], shape: Shape, dtype: DType) -> None:
    """By `matmul`'s rules, for a result of this shape and type."""
    reading = Reading(0, dict(update.arrays), (), ("N", "N"), {}, dict(scalars), (), Options())
    check_epilogue(reading, {"out": Operand(shape, dtype)})


def _check_planned(planned: Operands, arrays: Sequence[Any]) -> None:
    if len(arrays) != len(planned):
        raise PlanMismatchError(f"the plan was made for {len(planned)} operands, not {len(arrays)}")
    for position, (x, (shape, dtype)) in enumerate(zip(arrays, planned, strict=True)):
        if (x.shape, x.dtype.name) != (shape, dtype):
            raise PlanMismatchError(
                f"operand {position} is {x.dtype} of shape {x.shape}, but the plan was made for "
                f"{dtype} of shape {shape}"
            )


def result_shape(stages: Sequence[Stage], arrays: Sequence[Any]) -> Shape:
    shapes = [x.shape for x in arrays]
    return through(stages, shapes, lambda stage, xs: stage.contraction.result_shape(xs))


def stages_for(request: Request, arrays: Sequence[Any], out: Any = None) -> tuple[Stage, ...]:
    """Of each array and of `out`, only the `shape` and the `dtype`, one of ours, are looked at."""
    if request.planned:
        _check_planned(request.planned, arrays)
    named = {"out_dtype": request.out_dtype, "compute": request.compute}
    options = options_of(**{name: value for name, value in named.items() if value is not None})
    if out is not None:
        if options.out_dtype not in (None, out.dtype):
            raise TypeError(
                f"out is {out.dtype}, but out_dtype is {options.out_dtype}; give one of them"
            )
        options = options._replace(out_dtype=out.dtype)
    shapes, dtypes = tuple([x.shape for x in arrays]), tuple([x.dtype for x in arrays])
    stages = stages_of(request.subscripts, request.optimize, shapes, dtypes, options)
    if out is not None and out.shape != (shape := result_shape(stages, arrays)):
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    return stages
