"""A call of `einsum`: finding its program, and running that."""

import math
from collections.abc import Sequence
from typing import Any

from ..core.dtypes import BY_NAME
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import RETAINED_BYTES, SCRATCH_ALIGNMENT
from ..core.views import Layout, ceil_div
from ..engines import default_device
from ..operands.hooks import Applied
from ..operands.libraries import ANY_DEVICE, Interceptor, library_of
from ..plan.cache import CACHE, PlanCache
from ..problem.overlap import overlapped_inputs
from ..problem.problem import Reading
from ..problem.roles import EINSUM_SLOTS
from ..runtime._call import Call
from .compiled import Contracted, Task, grams_among, result_of
from .reading import (
    Arguments,
    check_update,
    oriented,
    read,
    read_each,
    result_shape,
    stages_for,
    unwrapped,
    update_of,
)
from .stages import Pairs, Request, Stage, through


def given(out: Any, alpha: Any, beta: Any, c: Any, stream: Any) -> Arguments:
    if out is None and alpha is None and beta is None and c is None and stream is None:
        return {}
    named = {"out": out, "alpha": alpha, "beta": beta, "c": c, "stream": stream}
    return {name: value for name, value in named.items() if value is not None}


def repeats_in(call: Call) -> Pairs:
    """The positions of the operands that begin at one address."""
    pairs = [slots for slots in call.repeats() if {*slots} <= {*EINSUM_SLOTS}]
    return tuple([(EINSUM_SLOTS.index(x), EINSUM_SLOTS.index(y)) for x, y in pairs])


def task_of(request: Request, layouts: tuple[Layout, ...], reading: Reading) -> Task:
    """The reading is for the device, and for the arguments other than the operands."""
    out, update = reading.arrays.get("out"), update_of(reading.arrays, reading.scalars)
    stages = stages_for(request, layouts, out)
    if update.arrays or update.numbers:
        shape, dtype = result_shape(stages, layouts), BY_NAME[stages[-1].dtype]
        check_update(update, reading.scalars, shape, dtype)
    device = default_device() if reading.device == ANY_DEVICE else reading.device
    is_overlapped = bool(overlapped_inputs(reading))
    grams = grams_among(request.repeats, stages, layouts)
    return Task(device, stages, layouts, out, update, request.max_workspace, is_overlapped, grams)


def _routine(request: Request, call: Call, flags: str, cache: PlanCache) -> Contracted:
    key = request, flags, call.key(), call.repeats()
    if found := cache.find(key):
        return found  # type: ignore[no-any-return]
    reading = call.reading()
    request = request if request.planned else request._replace(repeats=repeats_in(call))
    layouts = oriented([reading.arrays[x] for x in EINSUM_SLOTS if x in reading.arrays], flags)
    return cache.made(task_of(request, layouts, reading), Contracted, key)


def _run(routine: Contracted, call: Call, arrays: Sequence[Any], arguments: Arguments) -> Any:
    if routine.workspace_size > RETAINED_BYTES and not call.has_out:
        # Our own pool would map so much anew after each wait. The library's keeps it.
        rows = ceil_div(routine.workspace_size, SCRATCH_ALIGNMENT)
        workspace = call.allocate((rows, SCRATCH_ALIGNMENT), "uint8")
        call = read(arrays, {**arguments, "workspace": workspace})
    return call.run(routine)


def _for_stand_in(x: Any) -> Interceptor | None:
    """An array without memory may be one that its library is transforming."""
    library = library_of(type(x))
    interceptor = library.interceptor if library and not library.deferred else None
    return interceptor if interceptor and interceptor.wants(True) else None


def requests_by_stage(task: Task) -> dict[Stage, Request]:
    """For more operands than one program has slots. Intermediates count against `max_workspace`."""
    requests, held = {}, 0

    def add(stage: Stage, inputs: list[tuple[Layout, int]]) -> tuple[Layout, int]:
        nonlocal held
        result = result_of(stage, [layout for layout, _ in inputs])
        size = result.dtype.nbytes(math.prod(result.shape)) * (stage is not task.stages[-1])
        left = None if task.max_workspace is None else task.max_workspace - held - size
        if left is not None and left < 0:
            raise UnsupportedError(
                Refusal.WORKSPACE,
                f"the intermediates take {held + size} bytes, which is more than max_workspace; "
                f"only those of up to {len(EINSUM_SLOTS)} operands are sliced, so raise that limit",
            )
        requests[stage] = stage.request._replace(max_workspace=left)
        held += size - sum([own for _, own in inputs])
        return result, size

    through(task.stages, [(layout, 0) for layout in task.operands], add)
    return requests


def _by_stages(task: Task, operands: Sequence[Any], arguments: Arguments, cache: PlanCache) -> Any:
    requests = requests_by_stage(task)
    earlier = {name: value for name, value in arguments.items() if name == "stream"}

    def run(stage: Stage, inputs: list[Any]) -> Any:
        own = arguments if stage is task.stages[-1] else earlier
        return contract(requests[stage], inputs, own, cache)

    return through(task.stages, operands, run)


def contract(
    request: Request, operands: Sequence[Any], arguments: Arguments, cache: PlanCache = CACHE
) -> Any:
    arrays, flags = unwrapped(operands)
    is_long = len(arrays) > len(EINSUM_SLOTS)
    try:
        if is_long:
            each, call = read_each(arrays), read(arrays[:1], arguments)
            found = [x.interceptor() for x in (call, *[own for own, _ in each])]
            interceptor = next(filter(None, found), None)
        else:
            interceptor = (call := read(arrays, arguments)).interceptor()
    except UnsupportedError as error:
        if error.reason is not Refusal.NO_STORAGE or not (interceptor := _for_stand_in(arrays[0])):
            raise
    if not (interceptor or is_long):
        return _run(_routine(request, call, flags, cache), call, arrays, arguments)
    pairs = zip(flags or "N" * len(arrays), arrays, strict=True)
    operands = [x if flag == "N" else Applied(flag, x) for flag, x in pairs]
    if not interceptor:
        task = task_of(request, oriented([layout for _, layout in each], flags), call.reading())
        return _by_stages(task, operands, arguments, cache)
    if interceptor.contract is None:
        raise UnsupportedError(Refusal.GRADIENT, "these arrays' library cannot record an einsum")
    return interceptor.contract(request, operands, arguments)
