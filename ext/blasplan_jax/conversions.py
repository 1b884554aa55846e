"""The primitives behind `quantize` and `dequantize`. Neither has a gradient."""

import dataclasses
import functools
from typing import Any, NoReturn

from jax.interpreters import ad, batching

import blasplan as bp
from blasplan.frontend.arguments import PARTS, dtype_name
from blasplan.frontend.routines import Routine, arrays_for, for_conversion, quantized

from . import custom_calls
from .arrays import new_type
from .batching import one_by_one
from .calls import parts_of
from .custom_calls import Job, Specs, buffer_of


def _parts(name: str, by_slot: dict[str, Any]) -> list[Any]:
    return [by_slot.get(name + part) for part in PARTS]


def _make(details: Any, specs: Specs) -> Routine:
    name, scheme, dtype = details
    packed = quantized(_parts(name, specs), bp.QuantScheme(*scheme), dtype)
    return for_conversion(packed, specs["a"] if name == "out" else None)


def _lower(
    name: str, ctx: Any, *operands: Any, device: int, slots: tuple[str, ...], form: Any
) -> Any:
    buffers = list(map(buffer_of, slots, (*ctx.avals_in, *ctx.avals_out)))
    job = Job("conversion", (name, dataclasses.astuple(form[0]), form[1]))
    return custom_calls.emit(ctx, operands, job, buffers, device)


def _packed_types(x: Any, *, slots: tuple[str, ...], form: Any) -> list[Any]:
    return [new_type(shape, dtype, [x]) for shape, dtype in arrays_for(form[0], x.shape)]


def _plain_type(*inputs: Any, slots: tuple[str, ...], form: Any) -> list[Any]:
    shape = quantized(_parts("a", dict(zip(slots, inputs, strict=False))), *form).shape
    return [new_type(shape, form[1], inputs)]


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise bp.UnsupportedError(
        bp.Refusal.GRADIENT, f"{name} has no gradient; pass it jax.lax.stop_gradient(x)"
    )


def _define(name: str, packed: str, result_types: Any) -> Any:
    lower = functools.partial(_lower, packed)
    primitive = custom_calls.define(f"blasplan_{name}", result_types, lower)
    ad.primitive_jvps[primitive] = functools.partial(_refuse, name)
    batching.primitive_batchers[primitive] = functools.partial(one_by_one, primitive)
    return primitive


_quantize = _define("quantize", "out", _packed_types)
_dequantize = _define("dequantize", "a", _plain_type)
custom_calls.register_maker("conversion", _make)


def quantize(x: Any, scheme: bp.QuantScheme) -> bp.Quantized:
    x = bp.stored(x)[0]
    written = ["out" + part for part in PARTS[: len(arrays_for(scheme, x.shape))]]
    form = scheme, x.dtype.name
    arrays = _quantize.bind(x, slots=("a", *written), form=form)
    return quantized(_parts("out", dict(zip(written, arrays, strict=True))), *form)


def dequantize(q: Any) -> Any:
    packed = bp.stored(q)
    assert isinstance(packed, bp.Packed)
    arrays, form = parts_of("a", packed), (packed.scheme, dtype_name(packed.dtype))
    return custom_calls.bind(_dequantize, *arrays.values(), slots=(*arrays, "out"), form=form)[0]
