"""A call of `einsum`: reading its arrays, and finding and running its program."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import PlanMismatchError, Refusal, UnsupportedError
from ..core.limits import RETAINED_BYTES, SCRATCH_ALIGNMENT
from ..core.views import Layout, ceil_div
from ..engines import default_device
from ..operands.libraries import ANY_DEVICE, Interceptor, device_name, library_of
from ..plan.cache import CACHE, PlanCache
from ..problem.arguments import options_of
from ..problem.overlap import overlapped_inputs
from ..problem.problem import Reading
from ..runtime import _call
from ..runtime._call import Call
from .compiled import OPERAND_SLOTS, Contracted, Task, grams_among
from .stages import Operands, Pairs, Request, Stage, stages_of, through

Arguments = dict[str, Any]  # `out` and `stream`, if they are given

_NUMBERS = int, float, complex, np.generic


def given(out: Any, stream: Any) -> Arguments:
    arguments = {} if out is None else {"out": out}
    return arguments if stream is None else {**arguments, "stream": stream}


def as_arrays(operands: Sequence[Any]) -> Sequence[Any]:
    """Numbers are NumPy's 0-d arrays. Python's take the type of the arrays beside them."""
    if not operands:
        raise ValueError("einsum needs subscripts and at least one operand")
    for x in operands:
        if isinstance(x, _NUMBERS):
            break
    else:
        return operands
    like = next((x for x in operands if isinstance(x, np.ndarray | np.generic)), 0.0)
    if not all(isinstance(x, (*_NUMBERS, np.ndarray)) for x in operands):
        raise TypeError("only NumPy arrays mix with numbers; make each number a 0-d array")
    return [
        x if isinstance(x, np.ndarray) else np.asarray(x, np.result_type(x, like)) for x in operands
    ]


def _read_alone(x: Any, position: int) -> tuple[Call, Layout]:
    """Any error names the operand by its position."""
    try:
        call = _call.read_one(x, {})
    except (TypeError, ValueError, UnsupportedError) as error:
        error.args = *error.args[:-1], re.sub("^a ", f"operand {position} ", str(error))
        raise
    return call, _layouts(call.reading(), position)[0]


def _layouts(reading: Reading, first: int = 0) -> tuple[Layout, ...]:
    for position, trans in enumerate(reading.trans, first):
        if trans != "N":
            raise TypeError(f"operand {position} is a wrapper; transpose it in the subscripts")
    if reading.storage:
        raise UnsupportedError(
            Refusal.QUANTIZED, "einsum takes no quantized array; dequantize it, or use matmul"
        )
    return tuple([reading.arrays[slot] for slot in OPERAND_SLOTS if slot in reading.arrays])


def read_each(operands: Sequence[Any]) -> list[tuple[Call, Layout]]:
    """One at a time, which is slower, but serves any number of them."""
    each = [_read_alone(x, position) for position, x in enumerate(operands)]
    placed = [(i, call.device) for i, (call, _) in enumerate(each) if call.device != ANY_DEVICE]
    if any(call.deferred for call, _ in each):  # a compiler takes NumPy's arrays as constants
        placed = [(i, device) for i, device in placed if not isinstance(operands[i], np.ndarray)]
    for position, device in placed:
        if device != placed[0][1]:
            raise ValueError(
                f"operand {position} is on {device_name(device)}, but operand {placed[0][0]} is "
                f"on {device_name(placed[0][1])}; move one of them, as blasplan never does"
            )
    return each


def read(operands: Sequence[Any], arguments: Arguments) -> Call:
    """At most as many operands as there are slots."""
    try:
        if len(operands) == 1:
            return _call.read_one(operands[0], arguments)
        if len(operands) > 2:
            arguments = dict(zip(OPERAND_SLOTS[2:], operands[2:], strict=False), **arguments)
        return _call.read(operands[0], operands[1], arguments)
    except (TypeError, ValueError, UnsupportedError) as error:
        found = error
    read_each(operands)  # which says it better, if the fault is an operand's
    raise found


def _check_planned(planned: Operands, arrays: Sequence[Any]) -> None:
    if len(arrays) != len(planned):
        raise PlanMismatchError(f"the plan was made for {len(planned)} operands, not {len(arrays)}")
    for position, (x, (shape, dtype)) in enumerate(zip(arrays, planned, strict=True)):
        if (x.shape, x.dtype.name) != (shape, dtype):
            raise PlanMismatchError(
                f"operand {position} is {x.dtype} of shape {x.shape}, but the plan was made for "
                f"{dtype} of shape {shape}"
            )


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
    shape = through(stages, shapes, lambda stage, xs: stage.contraction.result_shape(xs))
    if out is not None and out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    return stages


def repeats_in(call: Call) -> Pairs:
    """The positions of the operands that begin at one address."""
    positions = [sorted(map(OPERAND_SLOTS.index, slots)) for slots in call.repeats()]
    return tuple([(i, j) for i, j in positions])


def _task(request: Request, call: Call, operands: Sequence[Any]) -> Task:
    reading = call.reading()
    layouts, out = _layouts(reading), reading.arrays.get("out")
    if len(layouts) < len(operands):  # the hot path takes None for an argument that is left out
        read_each(operands)
    # Of a product's arrays, `c` alone may be `out` itself.
    is_overlapped = bool(overlapped_inputs(reading)) or ("out", "c", 0) in reading.neighbours
    device = default_device() if reading.device == ANY_DEVICE else reading.device
    stages = stages_for(request, layouts, out)
    grams = grams_among(request.repeats if request.planned else repeats_in(call), stages, layouts)
    return Task(device, stages, layouts, out, is_overlapped, grams)


def _routine(request: Request, call: Call, operands: Sequence[Any], cache: PlanCache) -> Contracted:
    key = request, len(operands), call.key(), call.repeats()
    found: Contracted | None = cache.find(key)
    return found or cache.made(_task(request, call, operands), Contracted, key)


def _run(routine: Contracted, call: Call, operands: Sequence[Any], arguments: Arguments) -> Any:
    if routine.workspace_size > RETAINED_BYTES and not call.has_out:
        # Our own pool would map so much anew after each wait. The library's keeps it.
        rows = ceil_div(routine.workspace_size, SCRATCH_ALIGNMENT)
        workspace = call.allocate((rows, SCRATCH_ALIGNMENT), "uint8")
        call = read(operands, {**arguments, "workspace": workspace})
    return call.run(routine)


def _hand_over(
    interceptor: Interceptor, request: Request, operands: Sequence[Any], arguments: Arguments
) -> Any:
    if interceptor.contract is None:
        raise UnsupportedError(Refusal.GRADIENT, "these arrays' library cannot record an einsum")
    return interceptor.contract(request, operands, arguments)


def _for_stand_in(x: Any) -> Interceptor | None:
    """An array without memory may be one that its library is transforming."""
    library = library_of(type(x))
    interceptor = library.interceptor if library and not library.deferred else None
    return interceptor if interceptor and interceptor.wants(True) else None


def _by_stages(
    request: Request,
    operands: Sequence[Any],
    layouts: list[Layout],
    arguments: Arguments,
    cache: PlanCache,
) -> Any:
    """For more operands than one program has slots."""
    out = read(operands[:1], arguments).reading().arrays.get("out")
    stages = stages_for(request, layouts, out)
    earlier = {name: value for name, value in arguments.items() if name != "out"}
    return through(
        stages,
        operands,
        lambda stage, xs: contract(
            stage.request, xs, arguments if stage is stages[-1] else earlier, cache
        ),
    )


def contract(
    request: Request, operands: Sequence[Any], arguments: Arguments, cache: PlanCache = CACHE
) -> Any:
    operands = as_arrays(operands)
    is_long = len(operands) > len(OPERAND_SLOTS)
    try:
        if is_long:
            each = read_each(operands)
            interceptor = next(filter(None, [call.interceptor() for call, _ in each]), None)
        else:
            interceptor = (call := read(operands, arguments)).interceptor()
    except UnsupportedError as error:
        if error.reason is not Refusal.NO_STORAGE or not (
            interceptor := _for_stand_in(operands[0])
        ):
            raise
    if interceptor:
        return _hand_over(interceptor, request, operands, arguments)
    if is_long:
        return _by_stages(request, operands, [layout for _, layout in each], arguments, cache)
    return _run(_routine(request, call, operands, cache), call, operands, arguments)
