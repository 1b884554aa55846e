"""The autograd node of a product in eager mode.

It goes around the operator, which would cost several times as much host time as the launch. What
depends only on a call's signature is worked out once.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from blasplan.frontend import Oriented, arguments, calls
from blasplan.frontend.arguments import SCALARS, TERMS
from blasplan.frontend.gradients import needs_aux

from .. import _private, formulas, policy
from ..ops import launch
from ..tensors.dtypes import FLOATS, NAMES, aux_dtype, result_dtype
from ..tensors.memory import empty_strided
from ..tensors.operands import PackedOperand, flattened, for_blasplan, narrows_to_float16
from ..tensors.subclasses import BARE
from . import gradients, operators
from .gradients import DIRECT

Layout = tuple[tuple[int, ...], tuple[int, ...], str]  # a shape, its strides, and a type

_PARTS_OF_B = "b_scales", "b_global_scale", "b_zero_points"  # the arrays besides its values


class _Recipe(NamedTuple):
    record: gradients.Record
    aux: Layout | None
    is_narrowed: bool
    is_flipped: bool  # b is a transposed wrapper, and the node has its parent
    # The rest is for a layer: real matrices of one type, and a b that is shared or has a's batch.
    options: dict[str, Any] | None = None  # of the backward products; None if it is no layer
    is_torchs: bool = False  # torch would be no slower
    sums: Layout | None = None  # of the bias's gradient, if the product for b's can add it up
    packing: tuple[Any, ...] = ()  # of the transpose of a quantized b: all but its arrays


@functools.lru_cache(maxsize=4096)
def recipes(signature: Hashable, is_planned: bool) -> list[_Recipe]:
    """The place for the one recipe of a signature."""
    return []


def _layout(shape: Any, dtype: torch.dtype) -> Layout:
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return tuple(shape), strides, NAMES[dtype]


def _recipe(a: Any, b: Any, is_flipped: bool, is_planned: bool, kwargs: dict[str, Any]) -> _Recipe:
    if "activation" in kwargs:
        kwargs["activation"] = formulas.name_of(kwargs["activation"])
    record, aux = gradients.record_of(a, b, kwargs), None
    dtype = result_dtype(a.dtype, b.dtype, kwargs.get("out_dtype"))
    if needs_aux(kwargs.get("activation"), kwargs.get("gated")):
        aux = _layout(arguments.product_shape(a.shape, b.shape, kwargs), aux_dtype(dtype))
    recipe, batch = _Recipe(record, aux, narrows_to_float16(a, b, kwargs), is_flipped), b.shape[:-2]
    if not (
        isinstance(a, Tensor)
        and all(name in _PARTS_OF_B for name in record.extras)
        and dtype is a.dtype is b.dtype
        and dtype in FLOATS
        and min(a.ndim, len(b.shape)) > 1
        and batch in ((), a.shape[:-2])
        and 0 not in (*a.shape, *b.shape)
        and not record.forms["a"].is_column_major
        and all(kwargs[name].ndim <= a.ndim for name in TERMS if name in kwargs)
    ):
        return recipe
    options: Any = {name: kwargs[name] for name in ("compute", "max_workspace") if name in kwargs}
    if type(b) is PackedOperand:
        record = record._replace(extras=_PARTS_OF_B)
        packing = b.scheme, dtype, not b.is_transposed
        return recipe._replace(record=record, options=options, packing=packing)
    bias, sums = kwargs.get("bias"), None
    if bias is not None and bias.dtype is dtype and "alpha" not in kwargs:
        is_by_columns = bias.shape == ((*batch, 1, b.shape[-1]) if batch else b.shape[-1:])
        sums = _layout((*batch, b.shape[-1]), dtype) if is_by_columns else None
    return recipe._replace(
        options=options,
        is_torchs=not is_planned and policy.leaves_to_autograd(a, b, kwargs),
        sums=sums,
    )


def _layer_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """`gradients.backward` with nothing left to decide, as a small layer waits for the host."""
    (forms, constants, _), (_, _, _, is_flipped, options, _, sums, packing) = ctx.record, ctx.recipe
    aux, a, b, _, *parts = ctx.saved_tensors
    needs_a, needs_b, needs_c, needs_bias, _, _, _ = ctx.needs_input_grad
    grad_a = grad_b = grad_c = grad_bias = None
    if aux is not None:
        grad = gradients.before_activation(grad, aux, constants, DIRECT)
    if "alpha" in constants:
        options = options | {"alpha": constants["alpha"]}
    if needs_a and packing:
        grad_a = launch(grad, PackedOperand((b, *parts), *packing), options)
    elif needs_a:
        grad_a = launch(grad, b if is_flipped else Oriented("T", b), options)
    if needs_b:
        shape, _, is_column_major = forms["b"]
        x, y = (a.flatten(0, -2), grad.flatten(0, -2)) if a.ndim > len(shape) else (a, grad)
        x, y = (y, x) if is_column_major else (x, y)
        if needs_bias and sums:
            grad_bias = empty_strided(grad, *sums)
            options = options | {"a_sum" if is_column_major else "b_sum": grad_bias}
            grad_bias = grad_bias if grad_bias.ndim == 1 else grad_bias.unsqueeze(-2)
        grad_b = launch(Oriented("T", x), y, options)
        grad_b = grad_b if is_column_major == is_flipped else grad_b.mT
    if needs_c:
        grad_c = gradients.of_term(grad, forms["c"], constants.get("beta"))
    if needs_bias and grad_bias is None:
        grad_bias = gradients.of_term(grad, forms["bias"])
    return grad_a, grad_b, grad_c, grad_bias, None, None, None


class BlasplanMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Any, b: Any, c: Any, bias: Any, alpha: Any, beta: Any, call: Any
    ) -> Any:
        """The tensors are here for autograd to see, and `call` has all that the launch needs.

        Where there is an aux, it is a second output, so that a second derivative can reach it.
        """
        left, right, kwargs, read, planned, recipe, extras = call
        ctx.recipe, record = recipe, recipe.record
        if alpha is not None or beta is not None:  # a signature leaves the numbers open
            numbers = {name: kwargs[name] for name in SCALARS if name in record.constants}
            record = record._replace(constants=record.constants | numbers)
        if recipe.aux:
            aux = empty_strided(a, *recipe.aux)
            out = launch(left, right, kwargs | {"aux": aux})
            ctx.set_materialize_grads(False)
            gradients.save(ctx, record, aux, a, b, c, extras)
            return out, aux
        out = planned() if planned else launch(left, right, kwargs, read)
        aux = out if "activation" in record.constants else None
        gradients.save(ctx, record, aux, a, b, c, extras)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_aux: Any = None) -> Any:
        is_direct = not (
            torch.is_grad_enabled()
            or _private.is_followed()
            or torch.compiler.is_compiling()
            or (grad is not None and _private.is_batched_gradient(grad))
        )
        is_usual = is_direct and grad_aux is None and grad is not None
        if is_usual and ctx.recipe.options is not None and not _private.is_zero_tensor(grad):
            return _layer_backward(ctx, grad)
        aux, a, b, *rest = ctx.saved_tensors
        is_flipped, way = ctx.recipe.is_flipped, DIRECT if is_direct else operators.FOLLOWED
        saved = aux, a, b.mT if is_flipped and b is not None else b, *rest
        grad_a, grad_b, *others = gradients.backward(
            ctx.record, saved, ctx.needs_input_grad, (grad, grad_aux), way
        )
        return grad_a, grad_b.mT if is_flipped and grad_b is not None else grad_b, *others, None


_apply = _private.direct_apply(BlasplanMatmul)


def matmul(a: Any, b: Any, kwargs: dict[str, Any], planned: Callable[[], Any] | None = None) -> Any:
    """A product that needs a gradient. `b` may be a tensor in a transposing wrapper, which spares
    a view and its node. `planned` runs the caller's plan for it, if there is one."""
    is_flipped = type(b) is Oriented
    first, second = a, b.parent if is_flipped else b
    is_packed = type(a) is PackedOperand or type(b) is PackedOperand
    left, right = (for_blasplan(a), for_blasplan(b)) if is_packed else (a, b)
    place = recipes((read := calls.read(left, right, kwargs)).key(), planned is not None)
    if not place:
        matrix, whole = second.mT if is_flipped else b, arguments.completed(kwargs, None)
        place.append(_recipe(a, matrix, is_flipped, planned is not None, whole))
    recipe, bias, extras = place[0], kwargs.get("bias"), []
    if recipe.is_narrowed:
        return matmul(a, b, kwargs | {"out_dtype": torch.float32}).half()
    if recipe.is_torchs and type(a) in BARE and type(second) in BARE:
        # torch would lay this gradient out by columns, and then copy it to store it.
        is_copied = is_flipped and second.ndim > 2 and second.is_leaf
        if not is_copied and policy.is_torchs_arithmetic(a.dtype, kwargs.get("compute")):
            if is_flipped and second.ndim == 2:
                return functional.linear(a, second, bias)
            return formulas.product(a, second.mT if is_flipped else b, {"bias": bias})
    if recipe.packing:
        second, *extras = b.arrays
    elif recipe.record.extras:
        named = flattened(a, second, kwargs)
        first, second = named["a"], named["b"]
        extras = [named[name] for name in recipe.record.extras]
    call = left, right, kwargs, read, planned, recipe, extras
    get = kwargs.get
    outputs = _apply(first, second, get("c"), bias, get("alpha"), get("beta"), call)
    return outputs[0] if recipe.aux else outputs
