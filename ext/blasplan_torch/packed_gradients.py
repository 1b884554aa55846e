"""The backward pass of a product with a quantized operand, for eager mode and for its operator.

That operand is frozen. So the pass keeps its packed arrays, and of the other only shape and type.
"""

from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

import blasplan as bp

from . import gradients, packed_ops, products
from .activations import name_of
from .bypass import bypass
from .dtypes import result_dtype
from .packed import FIELDS, Operand, PackedOperand


def refuse() -> NoReturn:
    raise bp.UnsupportedError(
        bp.Refusal.GRADIENT,
        "a tensor of a quantized operand requires a gradient, but its values, scales and zero "
        "points get none; detach the tensor, or use torch.no_grad()",
    )


def _save(ctx: Any, a: Operand, b: Operand, aux: Tensor | None, given: dict[str, Any]) -> None:
    for plain, packed in ((a, b), (b, a)):
        if isinstance(plain, Tensor) and isinstance(packed, PackedOperand):
            given = given | dict(zip(FIELDS, packed.fields, strict=True))
            given["plain"] = plain.shape, plain.dtype
    gradients.save(ctx, None, None, aux, given)


def _plain_gradient(grad: Tensor, kept: dict[str, Any], is_left: bool, calls: ModuleType) -> Tensor:
    """The product of `grad` with the same packed arrays, through the other orientation."""
    fields: list[Any] = [kept.get(name) for name in FIELDS]
    packed, (shape, dtype) = PackedOperand(*fields), kept["plain"]
    # As matrices, a vector on the left is a row, and one on the right a column.
    packed_is_vector, plain_is_vector = len(packed.shape) == 1, len(shape) == 1
    if packed_is_vector:
        packed = packed.as_row().transposed() if is_left else packed.as_row()
    if packed_is_vector if is_left else plain_is_vector:
        grad = grad[..., None]
    if plain_is_vector if is_left else packed_is_vector:
        grad = grad[..., None, :]
    matrix = ((1, *shape) if is_left else (*shape, 1)) if plain_is_vector else shape

    options: dict[str, Any] = {x: kept[x] for x in ("by_value", "max_workspace") if x in kept}
    if "alpha" in kept:
        options["alpha"] = gradients.conjugate(kept["alpha"])
    if "compute" in kept and grad.dtype is dtype:  # else the mode may not suit these types
        options["compute"] = kept["compute"]
    is_summed = grad.shape[:-2] != matrix[:-2]
    if grad.is_complex():
        options["out_dtype"] = grad.dtype
    else:  # terms that are yet to be added up are not rounded to 16 bits first
        options["out_dtype"] = torch.float32 if is_summed and dtype.itemsize < 4 else dtype
    operands = (grad, packed.transposed()) if is_left else (packed.transposed(), grad)
    out = calls.product(*operands, **options)
    return gradients.cast(out.sum_to_size(matrix), dtype).reshape(shape)


def _backward(
    ctx: Any, saved: tuple[Any, ...], grad: Any, grad_aux: Tensor | None, calls: ModuleType
) -> tuple[Tensor | None, ...]:
    """As `gradients.backward`, but `calls` is `products` or `packed_ops`."""
    _, _, aux, *tensors = saved
    kept = {name: tensors.pop(0) if x is ... else x for name, x in ctx.kept.items()}
    needs_a, needs_b, needs_c, needs_bias, *_ = ctx.needs_input_grad
    if grad is not None and "activation" in kept:
        grad = gradients.before_activation(
            gradients.in_memory(grad), aux, kept["activation"], calls
        )
    if grad_aux is not None:
        grad = grad_aux if grad is None else grad + grad_aux
    if grad is None:
        return None, None, None, None
    grad = gradients.in_memory(grad)
    return (
        _plain_gradient(grad, kept, True, calls) if needs_a else None,
        _plain_gradient(grad, kept, False, calls) if needs_b else None,
        gradients.of_term(grad, kept["c"], kept.get("beta")) if needs_c else None,
        gradients.of_term(grad, kept["bias"]) if needs_bias else None,
    )


class BlasplanQuantizedMatmul(torch.autograd.Function):
    """As `eager.BlasplanMatmul`, which takes only tensors so as to spare the host every step."""

    @staticmethod
    def forward(ctx: Any, a: Operand, b: Operand, c: Any, bias: Any, call: Any) -> Any:
        function, operands, arguments, given = call
        activation = given["activation"] = name_of(given.get("activation"))
        if products.needs_aux(activation):
            aux = products.new_aux(a, b, result_dtype(a.dtype, b.dtype, given.get("out_dtype")))
            out = bypass(bp.matmul, *operands, aux=aux, **given)
            ctx.set_materialize_grads(False)
            _save(ctx, a, b, aux, given)
            return out, aux
        out = bypass(function, *operands, **arguments)
        _save(ctx, a, b, out if activation else None, given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_aux: Any = None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return (*_backward(ctx, saved, grad, grad_aux, packed_ops), None)
        return (*bypass(_backward, ctx, saved, grad, grad_aux, products), None)


def apply(a: Operand, b: Operand, c: Any, bias: Any, call: Any) -> Any:
    outputs = BlasplanQuantizedMatmul.apply(a, b, c, bias, call)  # type: ignore[no-untyped-call]
    return outputs[0] if type(outputs) is tuple else outputs


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, *_ = inputs = packed_ops.gathered(inputs)
    ctx.is_packed = isinstance(a, PackedOperand), isinstance(b, PackedOperand)
    _save(ctx, a, b, *gradients.operator_call(ctx, inputs, output))


def _operator_backward(ctx: Any, grad: Any, grad_aux: Any) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    gradients.refuse_scalars(needs[4:6])
    if any(needs[6:]) or any(needs[i] and ctx.is_packed[i] for i in (0, 1)):
        refuse()
    grads = _backward(ctx, ctx.saved_tensors, grad, grad_aux, packed_ops)
    return grads + (None,) * (len(needs) - len(grads))


packed_ops.quantized_matmul.register_autograd(_operator_backward, setup_context=_save_operator)
