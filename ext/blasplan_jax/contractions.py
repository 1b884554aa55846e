"""The primitive `blasplan_contract`, which is one stage of an `einsum`, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

import blasplan as bp
from blasplan.frontend import contractions, peel, routines
from blasplan.frontend.arguments import dtype_name
from blasplan.frontend.contractions import UPDATE, Recorder, Request, Stage, batched, written
from blasplan.frontend.routines import EINSUM_SLOTS

from . import custom_calls
from .arrays import as_jax, new_type
from .custom_calls import Job, Specs, bind, buffer_of, run


def _result_types(*inputs: Any, stage: Stage) -> list[Any]:
    shape = stage.contraction.result_shape([x.shape for x in inputs])
    return [new_type(shape, stage.dtype, inputs)]


def _make(details: Any, specs: Specs) -> routines.Routine:
    (subscripts, compute, *more), out = details, specs.pop("out")
    is_repeated, options = more or (False, "")
    stage = Stage((), written(subscripts), dtype_name(out.dtype), compute, options)
    return routines.for_contraction(stage, specs, out.device, is_repeated)


def _lower(ctx: Any, *operands: Any, device: int, stage: Stage) -> Any:
    given = map(buffer_of, EINSUM_SLOTS, ctx.avals_in)
    sources, buffers = zip(*map(custom_calls.untransposed, operands, given), strict=True)
    is_repeated = len(sources) > 1 and sources[0] == sources[1]
    job = Job("contraction", (str(stage.contraction), stage.compute, is_repeated, stage.options))
    return custom_calls.emit(
        ctx, sources, job, [*buffers, buffer_of("out", *ctx.avals_out)], device
    )


def _stage(stage: Stage, inputs: list[Any]) -> Any:
    if len(inputs) > len(EINSUM_SLOTS):
        raise bp.UnsupportedError(
            bp.Refusal.WORKSPACE,
            f"XLA holds the intermediates of over {len(EINSUM_SLOTS)} operands, so max_workspace "
            "cannot bound them; leave it out, or split the contraction",
        )
    return run(primitive, inputs, stage=stage._replace(inputs=()))[0]


_record = Recorder(lambda x: (x.shape, x.dtype), _stage, jnp.astype, jnp)


def _oriented(x: Any) -> Any:
    flag, parent = peel(x)
    if not isinstance(x := as_jax(parent), jax.Array):
        raise TypeError("a JAX array goes only with JAX's and NumPy's; use jax.numpy.asarray")
    x = x.mT if flag in "TC" else x
    return x.conj() if flag in "RC" else x


def intercept(request: Request, operands: Sequence[Any], arguments: dict[str, Any]) -> Any:
    operands = list(map(_oriented, operands))
    if arguments.keys() - UPDATE:
        routines.refuse_outputs(operands[0], arguments)
    return _record(request, operands, {name: as_jax(x) for name, x in arguments.items()})


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (result,) = primitive.bind(*operands, **params)
    terms = [
        bind(primitive, *operands[:i], tangent, *operands[i + 1 :], **params)[0]
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return [result], [functools.reduce(jnp.add, terms) if terms else zero]


def _transpose(cotangents: Sequence[Any], *operands: Any, stage: Stage) -> list[Any]:
    (position,) = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    like, term = operands[position].aval, stage.contraction.terms[position]
    inputs = [ad.instantiate_zeros(cotangents[0]), *operands[:position], *operands[position + 1 :]]
    form, types = (like.shape, like.dtype.name), tuple([x.dtype.name for x in inputs])
    request, shape = contractions.gradient(stage, position, form, types)
    found = intercept(request, inputs, {})
    found = found if jnp.iscomplexobj(like) else found.real
    found = found.astype(like.dtype).reshape(shape)
    found = jnp.broadcast_to(found, like.shape)
    index = functools.partial(jax.lax.broadcasted_iota, jnp.int32, like.shape)
    for axis, label in enumerate(term):
        if term.index(label) != axis:  # only the diagonal was read
            found = jnp.where(index(axis) == index(term.index(label)), found, 0)
    return [found if i == position else None for i in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Any, *, stage: Stage) -> Any:
    stage = stage._replace(contraction=batched(stage.contraction, axes))
    return bind(primitive, *operands, stage=stage), [0]


primitive = custom_calls.define("blasplan_contract", _result_types, _lower)
custom_calls.register_maker("contraction", _make)
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
