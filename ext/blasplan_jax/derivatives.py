"""The derivative of a product, as products without an epilogue and JAX's own arithmetic.

`transposes.py` says how to run such a product backwards, and JAX composes the rest: gradients,
forward mode, and higher orders.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import primal_dtype_to_tangent_dtype
from jax.interpreters import ad

import blasplan as bp
from blasplan.frontend import Oriented
from blasplan.frontend.gradients import needs_aux, ragged_axis

from . import epilogues
from .calls import Form, problem_of
from .products import multiply, primitive
from .transposes import in_groups, transpose, wide_type

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}
# What the products of tangents keep of the call's arguments.
_KEPT = "alpha", "offsets", "a_index", "compute", "max_workspace"


def _refuse(what: str, fix: str) -> NoReturn:
    raise bp.UnsupportedError(bp.Refusal.GRADIENT, f"{what} has no gradient; {fix}")


def _check(form: Form, moving: dict[str, Any], arguments: dict[str, Any]) -> None:
    for name, _ in form.storage:
        if any(slot.partition("_")[0] == name for slot in moving):
            _refuse(f"the quantized {name}", f"pass jax.lax.stop_gradient({name})")
    for name in "activation_grad", "out_scale":
        if name in arguments:
            _refuse(f"a product with {name}", "pass it arrays from jax.lax.stop_gradient")


def _fitted(factor: Any, like: Any) -> Any:
    """One number may have any rank."""
    if not isinstance(factor, jax.Array):
        return factor
    return (factor.reshape(()) if factor.size == 1 else factor).astype(like)


def _before_activation(
    a: Oriented, b: Oriented, arguments: dict[str, Any], moving: dict[str, Any], like: Any
) -> Any:
    """The tangent of `alpha * a @ b + beta * c + bias`, which is an array like `like`."""
    kept = {name: arguments.get(name) for name in _KEPT}
    wide, offsets = wide_type(like.dtype), arguments.get("offsets")
    axis = None if offsets is None else ragged_axis(a.shape, b.shape)
    products, terms = [], []
    if "a" in moving:
        products.append(multiply(Oriented(a.flag, moving["a"]), b, **kept, out_dtype=like.dtype))
    if "b" in moving:
        products.append(multiply(a, Oriented(b.flag, moving["b"]), **kept, out_dtype=like.dtype))
    if "alpha" in moving:
        bare = multiply(a, b, **kept | {"alpha": None}, out_dtype=wide)
        terms.append(_fitted(moving["alpha"], wide) * bare)
    if "beta" in moving:
        terms.append(_fitted(moving["beta"], wide) * arguments["c"].astype(wide))
    if "c" in moving:
        terms.append(_fitted(arguments.get("beta", 1), wide) * moving["c"].astype(wide))
    if "bias" in moving and moving["bias"].ndim <= like.ndim:
        terms.append(moving["bias"].astype(wide))
    elif "bias" in moving:
        products.append(_spread(moving["bias"], offsets, axis, like))
    if terms:
        total = jnp.broadcast_to(sum(terms[1:], terms[0]), like.shape)
        products.append(in_groups(total, offsets, axis))
    return functools.reduce(jnp.add, [x.astype(wide) for x in products])


def _spread(bias: Any, offsets: Any, axis: str | None, like: Any) -> Any:
    """A bias for each group. As a product with ones, its gradient is summed in a fixed order."""
    rows, columns = like.shape
    if axis == "M":
        operands = (
            jnp.ones((rows, 1), like.dtype),
            jnp.broadcast_to(bias, (len(offsets), 1, columns)),
        )
    else:
        operands = (
            jnp.broadcast_to(bias, (len(offsets), rows, 1)),
            jnp.ones((1, columns), like.dtype),
        )
    return multiply(*operands, offsets=offsets, out_dtype=like.dtype)


def _activated(z: Any, activation: str, gated: bool) -> Any:
    if not gated:
        return _ACTIVATIONS[activation](z)
    gate, up = jnp.split(z, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * up


def _zero(x: Any) -> Any:
    found = jax.typeof(x)
    return ad.Zero(found.update(dtype=primal_dtype_to_tangent_dtype(x.dtype), weak_type=False))


def _rule(arrays: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> Any:
    moving = {
        slot: x
        for slot, x in zip(form.slots, tangents, strict=True)
        if not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0
    }
    problem = problem_of(form, arrays)
    if not moving or (problem.out.dtype.kind == "int" and not form.epilogue):
        results = primitive.bind(*arrays, form=form)
        return results, [_zero(x) for x in results]
    a, b, arguments = form.join(arrays)
    _check(form, moving, arguments)
    if form.epilogue:
        results, found = epilogues.derivative(arrays, moving, form)
        return results, [found[i] if i in found else _zero(x) for i, x in enumerate(results)]
    activation, gated = problem.options.activation, problem.options.gated
    forward = form._replace(keeps_aux=True, plan=None) if needs_aux(activation, gated) else form
    results = primitive.bind(*arrays, form=forward)
    z = results[-1]
    tangent = before = _before_activation(a, b, arguments, moving, z)
    if activation:
        function = functools.partial(_activated, activation=activation, gated=gated)
        _, tangent = jax.jvp(function, (z.astype(before.dtype),), (before,))
    results = results[: 1 + form.keeps_aux]
    return results, [x.astype(y.dtype) for x, y in zip((tangent, before), results, strict=False)]


ad.primitive_jvps[primitive] = _rule
ad.primitive_transposes[primitive] = transpose
