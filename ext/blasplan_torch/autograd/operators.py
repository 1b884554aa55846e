"""The operators' derivatives and batching rules. The compiler traces `matmul`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blasplan.frontend.arguments import DIFFERENTIABLE

from .. import formulas, ops, policy
from ..tensors.operands import Operand, flattened, narrows_to_float16
from . import gradients, transforms


def matmul(a: Operand, b: Operand, kwargs: dict[str, Any], is_differentiated: bool) -> Any:
    """A product as whoever is following torch's operations needs it."""
    if is_differentiated and narrows_to_float16(a, b, kwargs):
        return matmul(a, b, {**kwargs, "out_dtype": torch.float32}, True).half()
    named = ops.named_inputs(a, b, kwargs, is_differentiated)
    return transformed(**named) if transforms.is_active() else ops.matmul(**named)[0]


def transformed(**named: Any) -> Any:
    return _transformable(*ops.in_order(named))[0]


def _product(a: Any, b: Any, kwargs: dict[str, Any]) -> Any:
    """One of a derivative."""
    if torch.compiler.is_compiling() and policy.leaves_to_compiler(a, b, kwargs):
        return formulas.product(a, b, kwargs)
    return matmul(a, b, kwargs, False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, kwargs, has_aux = ops.call_of(inputs)
    if not has_aux:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    record, named = gradients.record_of(a, b, kwargs), flattened(a, b, kwargs)
    is_from_result = kwargs.get("activation") == "relu" and "gated" not in kwargs
    aux = output[1] if has_aux else output[0] if is_from_result else None
    extras = [named[name] for name in record.extras]
    gradients.save(ctx, record, aux, named["a"], named["b"], named.get("c"), extras)


def _refuse_frozen(constants: dict[str, Any], is_moving: list[bool]) -> None:
    is_packed = ["a_scheme" in constants, "b_scheme" in constants]
    if any(is_moving[len(DIFFERENTIABLE) :]) or any(map(min, is_packed, is_moving)):
        gradients.refuse_packed()


def _backward(ctx: Any, *grads: Any) -> gradients.Gradients:
    needs = ctx.needs_input_grad
    _refuse_frozen(ctx.record.constants, needs)
    found = gradients.backward(ctx.record, ctx.saved_tensors, needs, grads, FOLLOWED)
    return found + (None,) * (len(needs) - len(found))


def _tangent(values: list[Any], tangents: list[Any]) -> tuple[Tensor, Tensor | None]:
    """Before its activation a product is linear in each argument. So each tangent takes its
    argument's place in one more product, and these are added in float32 or wider."""
    *inputs, out, aux = values
    a, b, kwargs, has_aux = ops.call_of(inputs)
    _refuse_frozen(flattened(a, b, {}), [x is not None for x in tangents])
    wide = out.dtype if out.itemsize >= 4 else torch.float32
    terms = []
    for name, tangent in zip(DIFFERENTIABLE, tangents, strict=False):
        if tangent is not None:
            kept = "offsets", "a_index", "compute", "max_workspace", "by_value", *_COFACTORS[name]
            # With an alpha of zero a product reads no operand, and only broadcasts its terms.
            term = {} if name in ("a", "b") else {"alpha": 0}
            term |= {key: kwargs[key] for key in kept if key in kwargs}
            term |= {"out_dtype": wide, name: tangent}  # type: ignore[dict-item]
            terms.append(_product(term.pop("a", a), term.pop("b", b), term))
    before = after = sum(terms[1:], terms[0])
    if "activation" in kwargs:
        z, is_gated = (aux if has_aux else out).to(wide), "gated" in kwargs
        after = formulas.after_activation(before, z, kwargs["activation"], is_gated)
    return after.to(out.dtype), before.to(aux.dtype) if has_aux else None


# What multiplies each argument, besides the operands.
_COFACTORS = {"a": ["alpha"], "b": ["alpha"], "c": ["beta"], "bias": [], "alpha": [], "beta": ["c"]}
_BROADCAST = 2, 3, 4  # the positions of c, bias and alpha among the inputs


def as_batch(size: int, dims: Any, inputs: list[Any]) -> tuple[list[Any], list[int]] | None:
    """The inputs with the mapped axis as their first batch axis, or None where it cannot be that;
    and the axes that the result gains because a vector became a matrix."""
    a, b, kwargs, _ = ops.call_of(inputs)
    ranks = [len(x.shape) - (dim is not None) for x, dim in zip((a, b), dims, strict=False)]
    is_fixed = [not isinstance(a, Tensor) or "a_index" in kwargs, not isinstance(b, Tensor)]
    varies = [dims[0] is not None or dims[1] is None, dims[1] is not None]
    if (
        "offsets" in kwargs
        or any(dim is not None for dim in dims[_BROADCAST[-1] + 1 :])
        or 0 in ranks
        or any(is_fixed[i] and (varies[i] or ranks[i] == 1) for i in (0, 1))
    ):
        return None
    rank, arrays = max(*ranks, 2), list(inputs)
    for i in (0, 1, *_BROADCAST):
        if (x := arrays[i]) is None or (i < 2 and is_fixed[i]):
            continue
        x = x[None] if dims[i] is None else x.movedim(dims[i], 0)
        if i == 0 and varies[0]:
            x = x.expand(size, *x.shape[1:])
        # A vector becomes a row or a column, and each term gets the axis that this adds.
        if ranks[1] == 1 and i != 0:
            x = x[..., None]
        if ranks[0] == 1 and i != 1 and x.ndim > 1:
            x = x[..., None, :]
        if x.ndim > rank + 1:
            return None
        x = x[(slice(None), *[None] * (rank + 1 - x.ndim))]
        arrays[i] = arrays[i] if dims[i] is None and i in _BROADCAST and not arrays[i].ndim else x
    return arrays, [axis for axis, own in zip((-2, -1), ranks, strict=True) if own == 1]


def _mapped(size: int, dims: Any, inputs: list[Any]) -> Any:
    if not (batch := as_batch(size, dims, inputs)):
        return None
    (out, aux), added = _transformable(*batch[0]), batch[1]
    if not ops.call_of(inputs)[3]:
        return (out.squeeze(added), aux), (0, None)
    return (out.squeeze(added), aux.squeeze(added)), (0, 0)


ops.matmul.register_autograd(_backward, setup_context=_save)
_transformable = transforms.transformable(ops.matmul, _save, _backward, _tangent, _mapped)


def _over_rows(operator: Any, transpose: Callable[[Tensor, Tensor, int], Any]) -> Any:
    """For an operator that is linear in the rows of its first input, and has an index next."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.count = inputs[0].shape[0]
        ctx.save_for_backward(inputs[1])

    def backward(ctx: Any, grad: Tensor) -> Any:
        found = transpose(grad, ctx.saved_tensors[0], ctx.count)
        return found, *[None] * (len(ctx.needs_input_grad) - 1)

    def call(*inputs: Any) -> Any:
        return transformable(*inputs) if transforms.is_active() else operator(*inputs)

    operator.register_autograd(backward, setup_context=save)
    transformable = transforms.transformable(
        operator, save, backward, lambda values, tangents: call(tangents[0], *values[1:-1])
    )
    return call


FOLLOWED: gradients.Calls = gradients.Calls(
    _product,
    _over_rows(ops.gather_rows, lambda grad, index, count: FOLLOWED.add_rows(grad, index, count)),
    _over_rows(ops.add_rows, lambda grad, index, count: FOLLOWED.gather_rows(grad, index)),
)
