"""Making the arrays that go with a product: aux, and quantized operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from ..core.dtypes import BF16, DType
from ..core.views import Layout, Shape, Slot, View, contiguous_strides, round_up
from ..engines import engine_for
from ..kernels import passes
from ..kernels.dequantize import dequantize as dequantizing
from ..kernels.quantize import quantize as quantizing
from ..operands.hooks import Plain, peel, stored
from ..operands.libraries import library_of
from ..operands.schemes import QuantScheme
from ..operands.tracing import tracer, untraced
from ..planner.lowering import view_of
from ..planner.planning import Choice, picking
from ..problem.arguments import activation_name
from ..problem.epilogue import mask_shape
from ..problem.storage import check_packed, packed_views
from ..runtime._call import Call, Routine
from ..steps.schedule import Builder
from ..steps.step import Step
from .quantized import Quantized, require_scheme, unchecked
from .reading import operand_of, read_one


@untraced
def empty_aux(out: Any, activation: str | Callable[..., Any]) -> Any:
    """An array for `aux`, padded as fusion needs, for a result like `out`."""
    call = read_one(out)
    shape, dtype, *_ = operand_of(call)
    if activation_name(activation) == "relu":
        return call.allocate(mask_shape(shape), "uint8")
    name = BF16.name if dtype.is_fp8 else dtype.name
    if not shape:
        return call.allocate((), name)
    strides = call.reading().arrays["a"].strides
    if len(shape) > 1 and strides[-2] == 1 and strides[-1] > 1:  # column-major
        padded = call.allocate((*shape[:-2], shape[-1], round_up(shape[-2], 8)), name)
        return padded[..., : shape[-2]].swapaxes(-1, -2)
    return call.allocate((*shape[:-1], round_up(shape[-1], 8)), name)[..., : shape[-1]]


def _read_source(x: Any, function: str) -> Call:
    """Read what is to be converted. Its library may refuse, as a gradient would be lost, say."""
    call = read_one(x)
    if interceptor := call.interceptor():
        found = stored(peel(x)[1])
        for array in found if isinstance(found, Plain) else found.arrays.values():
            interceptor.check(array, function)
    return call


def _after_hooks(call: Call, x: Any) -> Any:
    return x if call.applied_a is None else call.applied_a.parent


@functools.lru_cache(maxsize=256)
def arrays_for(scheme: QuantScheme, shape: Shape) -> tuple[tuple[Shape, str], ...]:
    """The shape and dtype of the values, of the scales, and of the global scale if there is one."""
    scheme.require_writable()
    values = scheme.values_shape(shape), scheme.values_dtype
    scales = scheme.scales_shape(shape), scheme.scales_dtype
    return (values, scales, ((), scheme.global_scale)) if scheme.global_scale else (values, scales)


def quantize(x: Any, scheme: QuantScheme) -> Quantized:
    """Quantize a real floating array, on its own device.

    Values saturate. A block of zeros gets the scale 0, and a block with a NaN the scale NaN.
    """
    if traced := tracer():
        return cast(Quantized, traced.conversion(x, scheme))
    require_scheme(scheme)
    call = _read_source(x, "quantize")
    shape, dtype, _, already = operand_of(call)
    if already or dtype.kind != "float" or dtype.bits < 16:
        raise TypeError(f"x is {already or dtype}, but must be plain floats of 16 bits or more")
    if call.deferred:
        return cast(Quantized, call.deferred.quantize(_after_hooks(call, x), scheme))
    values, scales, *overall = [call.allocate(*array) for array in arrays_for(scheme, shape)]
    arrays = values, scales, overall[0] if overall else None, None
    result = unchecked(arrays, scheme, dtype.name, shape)
    call = read_one(x, out=result)
    call.run(conversion(call, "out", dtype))
    return result


def dequantize(q: Any) -> Any:
    """The plain, C-contiguous array that a quantized one stands for. Values saturate."""
    if traced := tracer():
        return traced.conversion(q)
    if isinstance(q, Quantized) and library_of(type(q)):  # it is that library's array too
        return cast(Any, q).dequantize()
    call = _read_source(q, "dequantize")
    operand = operand_of(call)
    if operand.is_plain:
        raise TypeError(f"a {type(q).__name__} is plain already; dequantize takes a Quantized")
    if call.deferred:
        return call.deferred.dequantize(_after_hooks(call, q))
    return call.run(conversion(call, "a", operand.dtype))


def conversion(call: Call, name: str, dtype: DType) -> Routine:
    """What turns "a" into "out", of which the one called `name` is quantized."""
    reading = call.reading()
    arrays = tuple(reading.arrays.items())
    return _conversion(reading.device, name, reading.storage[name][0], dtype, arrays)


@functools.lru_cache(maxsize=256)
def _conversion(
    device: int,
    name: str,
    scheme: QuantScheme,
    dtype: DType,
    arrays: tuple[tuple[str, Layout], ...],
) -> Routine:
    operand = check_packed(name, scheme, dtype, dict(arrays))
    shape, scheme = operand.shape, operand.scheme or scheme
    slots: dict[str, tuple[Slot, Layout]] = {slot: (slot, layout) for slot, layout in arrays}
    views = packed_views(name, operand, slots)
    steps: list[Step] = []
    if 0 in shape:
        scales = [
            slot for slot in slots if slot.startswith("out_") and 0 not in slots[slot][1].shape
        ]
        steps += [passes.clear(slots[slot][1].shape, view_of(*slots[slot])) for slot in scales]
    elif name == "out":
        steps += quantizing(shape, scheme, view_of(*slots["a"]), views)
    else:
        target = View("out", dtype, contiguous_strides(shape))
        steps.append(dequantizing(shape, scheme, views, name, target))
    return routine_of(steps, device, shape, dtype)


def routine_of(steps: Sequence[Step], device: int, shape: Shape, dtype: DType) -> Routine:
    """For steps that are no product, and a result of this shape and type."""
    engine = engine_for(device)
    with engine.planning():
        builder = Builder(picking(engine, Choice()), None)
        builder.add(*steps)
        schedule = builder.finish()
        return Routine(engine.load(schedule), shape, dtype.name, schedule.workspace_size)
