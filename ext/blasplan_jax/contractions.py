"""The primitive `blasplan_contract`, which is one stage of an `einsum`, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from blasplan.frontend import contractions, routines
from blasplan.frontend.contractions import Contraction, Request, Stage, batched
from blasplan.frontend.routines import OPERAND_SLOTS

from . import custom_calls
from .arrays import as_jax, new_type
from .custom_calls import Job, Specs, bind, buffer_of, run


def _result_types(*inputs: Any, contraction: Contraction, dtype: str, compute: str) -> list[Any]:
    return [new_type(contraction.result_shape([x.shape for x in inputs]), dtype, inputs)]


def _make(details: Any, specs: Specs) -> routines.Routine:
    (subscripts, compute, *is_repeated), (*operands, out) = details, specs.values()
    return routines.for_contraction(subscripts, compute, operands, out, *is_repeated)


def _lower(
    ctx: Any, *operands: Any, device: int, contraction: Contraction, dtype: str, compute: str
) -> Any:
    given = map(buffer_of, OPERAND_SLOTS, ctx.avals_in)
    sources, buffers = zip(*map(custom_calls.untransposed, operands, given), strict=True)
    is_repeated = len(sources) > 1 and sources[0] == sources[1]
    job = Job("contraction", (str(contraction), compute, is_repeated))
    return custom_calls.emit(
        ctx, sources, job, [*buffers, buffer_of("out", *ctx.avals_out)], device
    )


def _stage(stage: Stage, inputs: list[Any]) -> Any:
    params = {"contraction": stage.contraction, "dtype": stage.dtype, "compute": stage.compute}
    return run(primitive, inputs, **params)[0]


def intercept(request: Request, operands: Sequence[Any], arguments: dict[str, Any]) -> Any:
    if arguments:
        routines.refuse_outputs(operands[0], arguments)
    operands = list(map(as_jax, operands))
    if not all(isinstance(x, jax.Array) for x in operands):
        raise TypeError("a JAX array goes only with JAX's and NumPy's; use jax.numpy.asarray")
    return contractions.by_stages(request, operands, [(x.shape, x.dtype) for x in operands], _stage)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (result,) = primitive.bind(*operands, **params)
    terms = [
        bind(primitive, *operands[:i], tangent, *operands[i + 1 :], **params)[0]
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return [result], [functools.reduce(jnp.add, terms) if terms else zero]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, contraction: Contraction, dtype: str, compute: str
) -> list[Any]:
    (position,) = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    like, term = operands[position].aval, contraction.terms[position]
    inputs = [ad.instantiate_zeros(cotangents[0]), *operands[:position], *operands[position + 1 :]]
    form, types = (like.shape, like.dtype.name), tuple([x.dtype.name for x in inputs])
    request, shape = contractions.gradient(contraction, compute, position, form, types)
    found = intercept(request, inputs, {})
    found = found if jnp.iscomplexobj(like) else found.real
    found = found.astype(like.dtype).reshape(shape)
    found = jnp.broadcast_to(found, like.shape)
    index = functools.partial(jax.lax.broadcasted_iota, jnp.int32, like.shape)
    for axis, label in enumerate(term):
        if term.index(label) != axis:  # only the diagonal was read
            found = jnp.where(index(axis) == index(term.index(label)), found, 0)
    return [found if i == position else None for i in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Any, *, contraction: Contraction, **params: Any) -> Any:
    return bind(primitive, *operands, contraction=batched(contraction, axes), **params), [0]


primitive = custom_calls.define("blasplan_contract", _result_types, _lower)
custom_calls.register_maker("contraction", _make)
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
