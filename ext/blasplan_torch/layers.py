"""The autograd node of a layer: real matrices of one type, and a `b` that is shared or has the
batch of `a`.

A small layer's step is bound by the host. So both passes are worked out once for each signature,
and after that only launch.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from blasplan.frontend import Oriented, calls

from . import gradients, native, nodes, products, profiling
from .activations import name_of
from .arguments import ADDENDS, OPTIONS, SCALARS, narrows_to_half
from .dtypes import NAMES, result_dtype
from .memory import empty_strided
from .subclasses import BARE

_ARGUMENTS = frozenset({*ADDENDS, *SCALARS, *OPTIONS, "gated"})
_MAX_RECIPES = 4096


class _Recipe(NamedTuple):
    kept: dict[str, Any]  # for `gradients`
    is_native: bool  # torch would be no slower
    has_numbers: bool  # alpha or beta, which may change from call to call
    aux: tuple[Any, ...] | None  # its shape, strides and dtype
    options: dict[str, Any]  # of the backward products
    is_flipped: bool  # b is a transposed wrapper, and its parent gets the gradient
    is_folded: bool  # a has a batch that b lacks
    bias: tuple[Any, ...] | None  # as for aux, if the product for b's gradient can sum it


_recipes: dict[Any, _Recipe | None] = {}


def _layout(shape: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return tuple(shape), strides, NAMES[dtype]


def _recipe(a: Tensor, b: Tensor, is_flipped: bool, arguments: dict[str, Any]) -> _Recipe | None:
    given = {name: value for name, value in arguments.items() if value is not None}
    dtype, batch = a.dtype, b.shape[:-2]
    if not (
        dtype is b.dtype is result_dtype(dtype, b.dtype, given.get("out_dtype"))
        and dtype.is_floating_point
        and dtype.itemsize > 1
        and not narrows_to_half(a, b, given)
        and min(a.ndim, b.ndim) > 1
        and batch in ((), a.shape[:-2])
        and 0 not in (*a.shape, *b.shape)
        and not gradients.form_of(a).is_by_columns
        and all(given[name].ndim <= a.ndim for name in ADDENDS if name in given)
        and not any(isinstance(given.get(name), Tensor) for name in SCALARS)
    ):
        return None
    if "activation" in given:
        given["activation"] = name_of(given["activation"])
    aux = sums = None
    if products.needs_aux(given.get("activation"), given.get("gated")):
        aux = _layout((*a.shape[:-1], b.shape[-1]), dtype)
    if (bias := given.get("bias")) is not None and bias.dtype is dtype and "alpha" not in given:
        is_rows = bias.shape == ((*batch, 1, b.shape[-1]) if batch else b.shape[-1:])
        sums = _layout((*batch, b.shape[-1]), dtype) if is_rows else None
    return _Recipe(
        gradients.kept_of(a, b, given)[0],
        native.is_one_call(a, b, given) and native.is_no_slower(a, b, given),
        any(name in given for name in SCALARS),
        aux,
        {name: given[name] for name in ("compute", "max_workspace") if name in given},
        is_flipped,
        a.ndim > b.ndim,
        sums,
    )


def _launch(a: Tensor | Oriented, b: Any, arguments: dict[str, Any], call: Any = None) -> Any:
    """`bp.matmul` without interception. A known signature goes straight to its routine."""
    if profiling.is_on():
        return calls.run(a, b, arguments)
    return calls.launch(a, b, arguments, call)


def _backward(ctx: Any, a: Any, b: Any, aux: Any, grad: Tensor) -> tuple[Any, ...]:
    _, _, has_numbers, _, options, is_flipped, is_folded, sums = ctx.recipe
    kept, (needs_a, needs_b, needs_c, needs_bias, _) = ctx.kept, ctx.needs_input_grad
    grad_a = grad_b = grad_c = grad_bias = None
    if aux is not None:
        grad = products.before_activation(grad, aux, kept["activation"], kept.get("gated", False))
    if has_numbers:
        options = options | {"alpha": kept.get("alpha")}
    if needs_a:
        grad_a = _launch(grad, b if is_flipped else Oriented("T", b), options)
    if needs_b:
        is_by_columns = kept["b"].is_by_columns
        x, y = (a.flatten(0, -2), grad.flatten(0, -2)) if is_folded else (a, grad)
        x, y = (y, x) if is_by_columns else (x, y)
        if needs_bias and sums:
            grad_bias = empty_strided(grad, *sums)
            options = options | {"a_sum" if is_by_columns else "b_sum": grad_bias}
            grad_bias = grad_bias if grad_bias.ndim == 1 else grad_bias.unsqueeze(-2)
        grad_b = _launch(Oriented("T", x), y, options)
        grad_b = grad_b if is_by_columns == is_flipped else grad_b.mT
    if needs_c:
        grad_c = gradients.of_term(grad, kept["c"], kept.get("beta"))
    if needs_bias and grad_bias is None:
        grad_bias = gradients.of_term(grad, kept["bias"])
    return grad_a, grad_b, grad_c, grad_bias, None


class BlasplanLayer(torch.autograd.Function):
    """As `nodes.BlasplanMatmul`, but `b` is the tensor inside any wrapper."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, c: Any, bias: Any, call: Any) -> Any:
        operand, arguments, recipe, read = call
        ctx.recipe, kept, needs = recipe, recipe.kept, ctx.needs_input_grad
        if recipe.has_numbers:
            kept = kept | {name: arguments[name] for name in SCALARS if name in kept}
        ctx.kept = kept
        left, right = a if needs[1] else None, b if needs[0] else None
        if recipe.aux:
            aux = empty_strided(a, *recipe.aux)
            out = _launch(a, operand, arguments | {"aux": aux})
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(left, right, aux)
            return out, aux
        out = _launch(a, operand, arguments, read)
        ctx.save_for_backward(left, right, out if "activation" in kept else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_aux: Any = None) -> Any:
        a, b, aux = ctx.saved_tensors
        is_usual = grad_aux is None and grad is not None and not grad._is_zerotensor()
        if is_usual and nodes.is_unwatched(grad):
            return _backward(ctx, a, b, aux, grad)
        is_flipped = ctx.recipe.is_flipped
        saved = a, b.mT if is_flipped and b is not None else b, aux, None
        found = nodes.backward(ctx.kept, saved, (*ctx.needs_input_grad, False), (grad, grad_aux))[
            :5
        ]
        return (found[0], found[1].mT, *found[2:]) if is_flipped and found[1] is not None else found


_apply = nodes.without_python(BlasplanLayer)


def call(a: Any, b: Any, arguments: dict[str, Any]) -> Any:
    """The result of a product that needs a gradient, or None if it is no layer."""
    is_flipped = type(b) is Oriented and b.flag == "T"
    weight = b.parent if is_flipped else b
    if not (type(a) in BARE and type(weight) in BARE and _ARGUMENTS.issuperset(arguments)):
        return None
    key = (read := calls.read(a, b, arguments)).key()
    try:
        recipe = _recipes[key]
    except KeyError:
        if len(_recipes) >= _MAX_RECIPES:
            _recipes.clear()
        recipe = _recipes[key] = _recipe(a, weight.mT if is_flipped else b, is_flipped, arguments)
    if recipe is None:
        return None
    bias = arguments.get("bias")
    # torch would lay this gradient out by columns, and then copy it to store it.
    is_native = recipe.is_native and not (is_flipped and weight.ndim > 2 and weight.is_leaf)
    if is_native and native.is_torchs_arithmetic(a.dtype, arguments.get("compute")):
        if is_flipped and weight.ndim == 2:
            return functional.linear(a, weight, bias)
        return native.product(a, weight.mT if is_flipped else b, {"bias": bias})
    outputs = _apply(a, weight, arguments.get("c"), bias, (b, arguments, recipe, read))
    return outputs[0] if recipe.aux else outputs
