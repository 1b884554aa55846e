"""The gradient of a call with an epilogue function.

Its tangent is a primitive that can only be transposed. That runs the shared backward pass, whose
pieces are a loop on the device.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import blasplan as bp
from blasplan.frontend import Oriented, backward
from blasplan.frontend.backward import Window
from blasplan.frontend.functions import Traced

from .arrays import new_type
from .calls import Epilogue, Form, split
from .custom_calls import bind
from .products import multiply, primitive


def _fused(arguments: dict[str, Any], forms: Sequence[Any], halves: str | None) -> list[Any]:
    form, arrays = split(arguments.pop("a"), arguments.pop("b"), arguments, forms)
    results = bind(primitive, *arrays, form=form)
    if not halves:
        return list(results)
    *rows, columns = results[0].shape
    is_alternate = backward.halves_of(2 * columns, halves)[0].step == 2
    both = jnp.stack(results[:2], -1 if is_alternate else -2)
    return [both.reshape(*rows, 2 * columns), *results[2:]]


def _of_product(arguments: dict[str, Any], grad: Any, types: dict[str, str]) -> dict[str, Any]:
    """XLA drops the forward products, which nothing reads."""

    def product(name: str, x: Any) -> Any:
        call = arguments | {name: x, "out_dtype": grad.dtype}
        if name in ("a", "b") and x.dtype != arguments[name].dtype:
            call.pop("compute", None)  # which may not suit the wider type
        return multiply(call.pop("a"), call.pop("b"), **call)

    found = {}
    for name, dtype in types.items():
        _, back = jax.vjp(functools.partial(product, name), arguments[name].astype(dtype))
        found[name] = back(grad.conj())[0].conj()
    return found


def _oriented(flag: str, x: Any) -> Any:
    x = x.mT if flag in "TC" else x
    return x.conj() if flag in "RC" else x


def _window(x: Any, window: Window) -> Any:
    for axis, (start, length, step) in window.items():
        x = lax.dynamic_slice_in_dim(x, start, (length - 1) * step + 1, axis)
        x = lax.slice_in_dim(x, None, None, step, axis) if step > 1 else x
    return x


def _add(total: Any, window: Window, part: Any) -> Any:
    steps = [window[axis][2] if axis in window else 1 for axis in range(total.ndim)]
    starts = [window[axis][0] if axis in window else 0 for axis in range(total.ndim)]
    if any(step > 1 for step in steps):
        part = lax.pad(part, jnp.zeros((), part.dtype), [(0, 0, step - 1) for step in steps])
    starts = [jnp.asarray(x, jnp.int32) for x in starts]
    return lax.dynamic_update_slice(
        total, lax.dynamic_slice(total, starts, part.shape) + part, starts
    )


def _scatter(values: Any, indices: Any, axis: int, length: int) -> Any:
    shape = [length if i == axis else n for i, n in enumerate(values.shape)]
    zeros, indices = jnp.zeros_like(values, shape=shape), jnp.where(indices < 0, length, indices)
    return jnp.put_along_axis(zeros, indices, values, axis, inplace=False, mode="drop")


_LIBRARY = backward.Library(
    module=jnp,
    fused=_fused,
    backward=_of_product,
    is_plain=lambda x: not isinstance(x, Oriented),
    dequantize=lambda x: _oriented(x.flag, bp.dequantize(x.parent)),
    zeros=lambda form, like: jnp.zeros_like(like, form[1], form[0]),
    cast=jnp.astype,
    window=_window,
    add=_add,
    loop=functools.partial(lax.fori_loop, 0),
    scatter=_scatter,
)


class Linear(NamedTuple):
    """The inputs of a tangent are the call's arrays, the saved results, and then the tangents."""

    form: Form
    saved: tuple[int, ...]  # among the results
    moving: tuple[str, ...]  # the slots that have a tangent
    results: tuple[int, ...]  # those that get one


@functools.partial(jax.jit, static_argnums=0)
def _gradients(linear: Linear, arrays: Any, saved: Any, grads: dict[int, Any]) -> list[Any]:
    """JAX's cotangents are the conjugates of torch's gradients."""
    a, b, arguments = linear.form.join(arrays)
    flags = {"a": a.flag, "b": b.flag}
    for name, x in ("a", a), ("b", b):
        arguments[name] = x if isinstance(x.parent, bp.Quantized) else _oriented(x.flag, x.parent)
    grads, saved = (
        {i: x.conj() for i, x in grads.items()},
        dict(zip(linear.saved, saved, strict=True)),
    )
    found = backward.gradients(_LIBRARY, arguments, linear.moving, saved, grads)
    cotangents: list[Any] = []
    for slot in linear.moving:
        x = arrays[linear.form.slots.index(slot)]
        if slot not in found:
            cotangents.append(None)
            continue
        grad = _oriented(flags.get(slot, "N"), found[slot]).conj()
        cotangents.append((grad if jnp.iscomplexobj(x) else grad.real).astype(x.dtype))
    return cotangents


def _transpose(cotangents: Sequence[Any], *inputs: Any, linear: Linear) -> list[Any]:
    count, known = len(linear.form.slots), len(inputs) - len(linear.moving)
    pairs = zip(linear.results, cotangents, strict=True)
    if not (grads := {i: x for i, x in pairs if not isinstance(x, ad.Zero)}):
        return [None] * len(inputs)
    return [*[None] * known, *_gradients(linear, inputs[:count], inputs[count:known], grads)]


def _tangent_types(*inputs: Any, linear: Linear) -> list[Any]:
    assert linear.form.epilogue
    return [new_type(*linear.form.epilogue.results[i], inputs) for i in linear.results]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise bp.UnsupportedError(
        bp.Refusal.GRADIENT,
        "a call with an epilogue function has no forward mode; use jax.grad, vjp or jacrev, or "
        "call the function on the product",
    )


_tangent = Primitive("blasplan_tangent")
_tangent.multiple_results = True
_tangent.def_abstract_eval(_tangent_types)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = ad.primitive_jvps[_tangent] = _refuse
ad.primitive_transposes[_tangent] = _transpose


def derivative(arrays: Sequence[Any], moving: dict[str, Any], form: Form) -> tuple[Any, Any]:
    """The results, and by position the tangents of those that have one."""
    assert form.epilogue
    own, whole = form.epilogue.results, form.whole(arrays)
    function, saved = backward.saving(whole, moving)
    if len(function.results) > len(own):
        whole["epilogue"] = Traced(function, whole["epilogue"].numbers)
        longer = Epilogue.of(whole)
        longer = longer._replace(results=own + longer.results[len(own) :])
        form = form._replace(plan=None, epilogue=longer)
    results = primitive.bind(*arrays, form=form)
    inexact = tuple(
        [i for i, (_, x) in enumerate(own) if jnp.issubdtype(jnp.dtype(x), jnp.inexact)]
    )
    inputs = *arrays, *[results[i] for i in saved], *moving.values()
    tangents = _tangent.bind(*inputs, linear=Linear(form, saved, tuple(moving), inexact))
    return results[: len(own)], dict(zip(inexact, tangents, strict=True))
