"""`vmap`. The mapped axis becomes a batch axis of one product, wherever a product can have it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

import blasplan as bp
from blasplan.frontend import functions
from blasplan.frontend.arguments import PARTS, Shape
from blasplan.frontend.functions import EXTRAS, Traced
from blasplan.frontend.routines import Problem

from .calls import Epilogue, Form, problem_of
from .products import primitive

Axes = Sequence[int | None]
# These are the same for a whole batch.
_SHARED = "beta", "out_scale", "offsets", "a_index", "a_global", "b_global"


def one_by_one(primitive: Primitive, arrays: Sequence[Any], axes: Axes, **params: Any) -> Any:
    """A loop on the device."""
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def step(each: dict[int, Any]) -> Any:
        return primitive.bind(*[each.get(i, x) for i, x in enumerate(arrays)], **params)

    results = jax.lax.map(step, mapped)
    return results, [0] * len(results)


def _fits_one_product(form: Form, problem: Problem, mapped: set[str]) -> bool:
    if not mapped & {"a", "b"} or mapped & set(_SHARED) or "offsets" in form.slots:
        return False
    if "a_index" in form.slots and "a" in mapped:
        return False
    for name, operand in ("a", problem.a), ("b", problem.b):
        if operand.scheme is None:
            continue
        parts = {name + part for part in PARTS if name + part in form.slots} - set(_SHARED)
        if len(operand.shape) < 2:
            return False
        if mapped & parts and (operand.scheme.block is None or not parts <= mapped):
            return False
    # ReLU's mask has a shape of its own, in which a vector's missing axis has no place.
    return "aux" not in form.slots or len(problem.b.shape) > 1


def _own_shape(slot: str, operand: Any, found: Shape) -> Any:
    """Scales and zero points may have come without their axes of length 1."""
    if operand.scheme is not None and slot.endswith("_scales"):
        return operand.scheme.scales_shape(operand.shape)
    if operand.scheme is not None and slot.endswith("_zeros"):
        return operand.scheme.zero_points_shape(operand.shape)
    return found


def _rule(arrays: Sequence[Any], axes: Axes, *, form: Form) -> Any:
    mapped = {slot for slot, axis in zip(form.slots, axes, strict=True) if axis is not None}
    fronted = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True)]
    singles = [
        jax.ShapeDtypeStruct(x.shape[slot in mapped :], x.dtype)
        for slot, x in zip(form.slots, fronted, strict=True)
    ]
    problem = problem_of(form, singles)
    if not _fits_one_product(form, problem, mapped):
        return one_by_one(primitive, arrays, axes, form=form)

    count, a, b = fronted[form.slots.index(min(mapped))].shape[0], problem.a, problem.b
    rank, out_rank = max(len(a.shape), len(b.shape), 2), len(problem.out.shape)
    # A vector becomes a matrix, and the result gains its axis: these, counted from the end.
    gained = [axis for axis, x in ((-2, a), (-1, b)) if len(x.shape) == 1]
    batched = []
    for slot, x, single in zip(form.slots, fronted, singles, strict=True):
        if slot in _SHARED:
            batched.append(x)
            continue
        if slot in EXTRAS:
            batched.append(x if slot in mapped else x[None])
            continue
        shape, lead = single.shape, (count,) * (slot in mapped)
        if slot.partition("_")[0] in ("a", "b"):
            operand = a if slot[0] == "a" else b
            if len(operand.shape) == 1:
                shape = (1, *shape) if slot == "a" else (*shape, 1)
            if lead:
                padding = (1,) * (rank - max(len(operand.shape), 2))
                shape = padding + _own_shape(slot, operand, shape)
        else:
            shape = ((1,) * out_rank + shape)[len(shape) :]
            shape = _with_axes(shape, gained)
        x = x.reshape(*lead, *shape) if lead or shape else x.reshape(())
        is_whole = slot == "aux" and not lead  # it alone does not broadcast
        batched.append(jnp.broadcast_to(x, (count, *shape)) if is_whole else x)
    if form.epilogue:
        found = _with_function(form, singles, batched, gained, count)
        return found or one_by_one(primitive, arrays, axes, form=form)
    results = primitive.bind(*batched, form=form._replace(plan=None))
    return [x.squeeze(tuple(gained)) for x in results], [0] * len(results)


def _with_function(
    form: Form, singles: list[Any], batched: list[Any], gained: list[int], count: int
) -> Any:
    """None if the function cannot have the mapped axis."""
    assert form.epilogue
    single, whole = (form.whole(x) for x in (singles, batched))
    traced = Traced(functions.batched(single, gained), single["epilogue"].numbers)
    try:
        forms = functions.result_forms(whole | {"epilogue": traced})
    except bp.UnsupportedError:
        return None
    pairs = zip(forms, form.epilogue.results, strict=True)
    epilogue = Epilogue.of(whole | {"epilogue": traced}, [(x[0], y[1]) for x, y in pairs])
    results = primitive.bind(*batched, form=form._replace(plan=None, epilogue=epilogue))
    axes = [0 if len(x) == count else None for x in results]
    return [x[0] if axis is None else x for x, axis in zip(results, axes, strict=True)], axes


def _with_axes(shape: Shape, axes: list[int]) -> Shape:
    for axis in reversed(axes):
        at = len(shape) + 1 + axis
        shape = (*shape[:at], 1, *shape[at:])
    return shape


batching.primitive_batchers[primitive] = _rule
