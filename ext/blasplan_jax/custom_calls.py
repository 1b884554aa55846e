"""Putting any routine of blasplan's into an XLA program.

The call carries a text from which its routine can be made again. So an executable depends on no
object of ours, and one that comes from a cache, or from another process, runs like any other.
"""

import atexit
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

import blasplan as bp
from blasplan.frontend import contiguous_strides, device_name
from blasplan.frontend.arguments import Shape
from blasplan.frontend.routines import Routine
from blasplan.frontend.routines import xla as runtime

from .arrays import first_device

_TARGET = "blasplan_1"  # the number is that of the text's form

Specs = dict[str, bp.Spec]  # by slot
# Its first argument is the `details` of a `Job`, with a plain tuple for each named one.
Maker = Callable[[Any, Specs], Routine]
_makers: dict[str, Maker] = {}


class Job(NamedTuple):
    """What a call runs. `details` are numbers, strings, None and tuples of those."""

    kind: str
    details: Any
    scalars: Sequence[complex] = (1, 1, 1)  # alpha, beta and out_scale
    numbers: str = "[]"  # those of an epilogue function, for `numbers_in`


def numbers_in(text: str) -> tuple[complex, ...]:
    """Of a JSON list, in which a complex one is a string."""
    return tuple([complex(x) if isinstance(x, str) else x for x in json.loads(text)])


class Buffer(NamedTuple):
    slot: str
    shape: Shape
    dtype: str
    order: Sequence[int]  # its axes in memory, the outermost first


def register_maker(kind: str, make: Maker) -> None:
    """Say how to get the routine for a kind of job, given the call's arguments and results."""
    _makers[kind] = make


def specs_of(buffers: Sequence[Sequence[Any]], device: int | None = None) -> Specs:
    specs = {}
    for slot, shape, dtype, order in buffers:
        by_axis = dict(zip(order, contiguous_strides(tuple(shape[i] for i in order)), strict=True))
        strides = [by_axis[axis] for axis in range(len(shape))]
        where = None if device is None else device_name(device)
        specs[slot] = bp.Spec(shape, dtype, strides=strides, device=where)
    return specs


def buffer_of(slot: str, x: Any) -> Buffer:
    """In C order."""
    return Buffer(slot, x.shape, x.dtype.name, range(len(x.shape)))


def _as_tuples(x: Any) -> Any:
    return tuple(map(_as_tuples, x)) if isinstance(x, list) else x


@functools.lru_cache(maxsize=4096)
def _routine(text: str, device: int) -> Routine:
    kind, details, buffers = _as_tuples(json.loads(text))
    return _makers[kind](details, specs_of(buffers, device))


@functools.lru_cache(maxsize=4096)
def _load(text: bytes, device: int) -> runtime.Loaded:
    what, rest, *numbers = text.decode().split("\n")  # older executables have none
    routine, (slots, scalars, room) = _routine(what, device), json.loads(rest)
    if routine.workspace_size > room:
        raise bp.UnsupportedError(
            bp.Refusal.WORKSPACE,
            f"this program has {room} bytes of scratch for a call that needs "
            f"{routine.workspace_size} on {device_name(device)}; compile it again here",
        )
    scalars = [complex(*parts) for parts in scalars]
    return runtime.Loaded(routine.program, slots, scalars, *map(numbers_in, numbers))


def emit(
    ctx: Any, operands: Sequence[Any], job: Job, buffers: Sequence[Buffer], device: int
) -> Sequence[Any]:
    """Lower a primitive to one call. `buffers` are its arguments, then its results.

    XLA lays each out in C order. So a buffer has another `order` only if it is `untransposed`.
    """
    what = _dumps((job.kind, job.details, buffers))
    room = _routine(what, device).workspace_size
    slots = [buffer.slot for buffer in buffers] + ["workspace"] * bool(room)
    rest = _dumps((slots, [(x.real, x.imag) for x in job.scalars], room))
    # Scratch is one more result, so XLA plans its memory, and may capture the call.
    results = [*ctx.avals_out, *[jax.core.ShapedArray((room,), np.uint8)] * bool(room)]
    rule = jax.ffi.ffi_lowering(_TARGET)
    lowered = rule(ctx.replace(avals_out=results), *operands, text=f"{what}\n{rest}\n{job.numbers}")
    return list(lowered)[: len(ctx.avals_out)]


def _dumps(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), default=tuple)


def define(name: str, result_types: Callable[..., Any], lower: Callable[..., Any]) -> Primitive:
    """A primitive with a list of results. `lower(ctx, *operands, device, **params)` uses `emit`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))

    def rule(platform: str, ctx: Any, *operands: Any, **params: Mapping[str, Any]) -> Any:
        return lower(ctx, *operands, device=first_device(platform), **params)

    for platform in "cpu", "cuda":
        # JAX would lower a cacheable one as a function, and hide where its operands come from.
        mlir.register_lowering(
            primitive, functools.partial(rule, platform), platform, cacheable=False
        )
    return primitive


def bind(primitive: Primitive, *arrays: Any, **params: Any) -> Any:
    """A call takes whole arrays. In `shard_map` they must vary along the same axes of the mesh."""
    types = [jax.typeof(x) for x in arrays]
    every = frozenset().union(*[found.manual_axis_type.varying for found in types])
    alike = []
    for x, found in zip(arrays, types, strict=True):
        if any(found.sharding.spec):
            x = jax.sharding.reshard(x, found.sharding.update(spec=jax.P()))
        if missing := every - found.manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(missing), to="varying")
        alike.append(x)
    return primitive.bind(*alike, **params)


def run(primitive: Primitive, arrays: Sequence[Any], **params: Any) -> Any:
    """`bind` under `jit`, which checks a call before any rule sees it, and is the quickest way to a
    known program. If the first array comes twice it goes in once, so that lowering can tell."""
    is_repeated = len(arrays) > 1 and arrays[0] is arrays[1]
    return _jitted(primitive, is_repeated, **params)(*arrays[is_repeated:])


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, is_repeated: bool, **params: Any) -> Any:
    def product(*arrays: Any) -> Any:
        return bind(primitive, *arrays[:is_repeated], *arrays, **params)

    # Inlined any later, it would hide the transposes before it. In JAX 0.10, True means early.
    return jax.jit(product, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)


def untransposed(operand: Any, buffer: Buffer) -> tuple[Any, Buffer]:
    """In place of a transpose, which XLA would copy, its source and the strides that undo it."""
    made_by = getattr(operand.owner, "operation", None)  # an argument's owner is a block
    if made_by is None or made_by.name != "stablehlo.transpose":
        return operand, buffer
    permutation = list(made_by.attributes["permutation"])
    order = [axis for _, axis in sorted(zip(permutation, buffer.order, strict=True))]
    return untransposed(made_by.operands[0], buffer._replace(order=order))


for _platform, _handler in runtime.handlers(_load).items():
    jax.ffi.register_ffi_target(_TARGET, _handler, _platform)
atexit.register(runtime.close)
