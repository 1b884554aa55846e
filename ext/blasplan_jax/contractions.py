"""The primitive `blasplan_contract`, which is one stage of an `einsum`, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from blasplan.contractions import calls
from blasplan.contractions.compiled import OPERAND_SLOTS, Contracted, Task, dense_layout
from blasplan.contractions.derivatives import batched, gradient_of, gradient_shape
from blasplan.contractions.stages import Request, Stage, through
from blasplan.contractions.subscripts import Contraction, written
from blasplan.core.dtypes import as_dtype
from blasplan.operands.libraries import device_index

from . import custom_calls
from .arrays import as_jax, new_type
from .custom_calls import Job, Specs, bind, buffer_of


def _result_types(*inputs: Any, contraction: Contraction, dtype: str, compute: str) -> list[Any]:
    return [new_type(contraction.result_shape([x.shape for x in inputs]), dtype, inputs)]


def _make(details: Any, specs: Specs) -> Contracted:
    subscripts, compute = details
    *operands, out = specs.values()
    layouts = tuple([layout for _, layout in calls.read_each(operands)])
    stages = calls.stages_for(Request(written(subscripts), "auto", out.dtype, compute), layouts)
    return Contracted(Task(device_index(out.device), stages, layouts))


def _lower(
    ctx: Any, *operands: Any, device: int, contraction: Contraction, dtype: str, compute: str
) -> Any:
    given = map(buffer_of, OPERAND_SLOTS, ctx.avals_in)
    sources, buffers = zip(*map(custom_calls.untransposed, operands, given), strict=True)
    job = Job("contraction", (str(contraction), compute))
    return custom_calls.emit(
        ctx, sources, job, [*buffers, buffer_of("out", *ctx.avals_out)], device
    )


def _stage(stage: Stage, inputs: list[Any]) -> Any:
    params = {"contraction": stage.contraction, "dtype": stage.dtype, "compute": stage.compute}
    return bind(primitive, *inputs, **params)[0]


def intercept(request: Request, operands: Sequence[Any], arguments: dict[str, Any]) -> Any:
    if arguments:
        calls.read(operands[:1], arguments)  # which refuses them
    operands = list(map(as_jax, operands))
    if not all(isinstance(x, jax.Array) for x in operands):
        raise TypeError("a JAX array goes only with JAX's and NumPy's; use jax.numpy.asarray")
    layouts = [dense_layout(x.shape, as_dtype(x.dtype, "an operand").name) for x in operands]
    return through(calls.stages_for(request, layouts), operands, _stage)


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
    backward = gradient_of(contraction, position)
    # The forward product's compute mode may not suit other types.
    is_even = all(x.dtype == like.dtype for x in inputs)
    request = Request(backward, "auto", like.dtype, compute) if is_even else Request(backward)
    found = intercept(request, inputs, {})
    found = found if jnp.iscomplexobj(like) else found.real
    found = found.astype(like.dtype).reshape(gradient_shape(backward, term, like.shape))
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
