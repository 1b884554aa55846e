"""The backward pass of an irregular product, for eager mode and for its operator.

The gradients of a ragged product's operands are ragged products with the same offsets, in the
other two forms. So nothing here reads an index on the host.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.problem.irregular import ragged_axis

from . import gradients, irregular_ops, packed_gradients, products
from .activations import FUNCTIONS, name_of
from .bypass import bypass
from .packed import FIELDS, Operand, PackedOperand
from .rows import add_rows, gather_rows


def _save(ctx: Any, a: Operand, b: Operand, aux: Tensor | None, given: dict[str, Any]) -> None:
    """Beside a quantized operand, which is frozen, only alpha's gradient needs the other."""
    given = given | {"forms": [(tuple(x.shape), x.dtype) for x in (a, b)]}
    for name, x in ("a", a), ("b", b):
        if isinstance(x, PackedOperand):
            given |= {f"{name}.{field}": y for field, y in zip(FIELDS, x.fields, strict=True)}
    are_needed = ctx.needs_input_grad[4] or (isinstance(a, Tensor) and isinstance(b, Tensor))
    plain = [x if are_needed and isinstance(x, Tensor) else None for x in (a, b)]
    gradients.save(ctx, plain[0], plain[1], aux, given)


def _before_gate(grad: Tensor, aux: Tensor, activation: str, calls: ModuleType) -> Tensor:
    gate, up = aux.chunk(2, -1)
    through = gradients.before_activation(grad * up, gate, activation, calls)
    return torch.cat([through, grad * FUNCTIONS[activation](gate)], -1)


def _as_matrix(x: Any, is_left: bool) -> Any:
    """A vector on the left is a row, and one on the right a column."""
    if x is None or len(x.shape) > 1:
        return x
    if isinstance(x, PackedOperand):
        return x.as_row() if is_left else x.as_row().transposed()
    return x[None] if is_left else x[:, None]


def _stand_in(grad: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For an operand that is not at hand, and whose gradient is to be in C order."""
    return grad.new_empty((), dtype=dtype).expand(shape)


def _adjoint(x: Operand) -> Operand:
    return x.transposed() if isinstance(x, PackedOperand) else x.mH


class _Backward:
    """What follows from `grad`, the gradient of the pre-activation."""

    def __init__(
        self, a: Any, b: Any, grad: Tensor, kept: dict[str, Any], calls: ModuleType
    ) -> None:
        self.kept, self.calls, self.grad = kept, calls, grad
        self.a, self.b = (
            PackedOperand(*[kept.get(f"{name}.{field}") for field in FIELDS])  # type: ignore[arg-type]
            if f"{name}.values" in kept
            else x
            for name, x in (("a", a), ("b", b))
        )
        self.options: dict[str, Any] = {
            x: kept[x] for x in ("offsets", "compute", "max_workspace") if x in kept
        }
        self.alpha, self.index = kept.get("alpha"), kept.get("a_index")
        (left, _), (right, _) = kept["forms"]
        self.axis = ragged_axis(left, right) if "offsets" in kept else None
        self.vectors = len(left) == 1, len(right) == 1
        self._rows: Any = None

    def in_groups(self, x: Tensor) -> Tensor:
        """With zeros in the rows or columns past the last end, which nothing depends on."""
        if self.axis in (None, "K"):
            return x
        offsets = self.kept["offsets"]
        positions = torch.arange(x.shape[self.axis == "N"], device=x.device)
        is_owned = positions < (offsets.amax() if offsets.shape[0] else 0)
        return torch.where(is_owned[:, None] if self.axis == "M" else is_owned, x, 0)

    @property
    def rows(self) -> Any:
        """`a[a_index]`, of a plain `a`."""
        if self._rows is None:
            self._rows = self.a if self.index is None else gather_rows(self.a, self.index)
        return self._rows

    def scaled(self, x: Tensor) -> Tensor:
        """Times an alpha that is an array. One that is a number goes into the products."""
        if not isinstance(alpha := self.alpha, Tensor):
            return x
        alpha = alpha.reshape(()) if alpha.ndim > x.ndim else alpha
        return (x * (alpha.to(x.dtype) if alpha.itemsize == 1 else alpha.conj())).to(x.dtype)

    def _product(self, x: Any, y: Any, like: Any, shape: tuple[int, ...], dtype: Any) -> Tensor:
        """`x @ y` as the gradient of a matrix, or of a batch, with this shape and dtype."""
        options = {**self.options}
        if self.alpha is not None and not isinstance(self.alpha, Tensor):
            options["alpha"] = gradients.conjugate(self.alpha)
        grad = y if isinstance(x, PackedOperand) else x
        batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        is_summed = self.axis is None and tuple(batch) != shape[:-2]
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return gradients.of_operand(self.calls, x, y, like, is_summed, options)[0]
        if grad.dtype is not dtype:  # the mode may not suit these types
            options.pop("compute", None)
        wide = torch.float32 if is_summed and dtype.itemsize < 4 else dtype
        out = self.calls.product(
            x, y, **options, out_dtype=grad.dtype if grad.is_complex() else wide
        )
        return gradients.cast(out.sum_to_size(shape), dtype)

    def _as_matrices(self, grad: Tensor) -> Tensor:
        grad = grad[..., None] if self.vectors[1] else grad
        return grad[..., None, :] if self.vectors[0] else grad

    def of_rows(self, grad: Tensor) -> Tensor:
        """The gradient of `a[a_index]` as a matrix, given that of the bare product."""
        (shape, dtype), like = self.kept["forms"][0], _as_matrix(self.a, True)
        if self.index is not None:
            shape = self.index.shape[0], shape[1]
            like = _stand_in(grad, shape, dtype)
        right, matrix = _adjoint(_as_matrix(self.b, False)), (1,) * self.vectors[0] + shape
        return self._product(self._as_matrices(grad), right, like, matrix, dtype)

    def of_a(self, grad_rows: Tensor) -> Tensor:
        shape = self.kept["forms"][0][0]
        if self.index is None:
            return grad_rows.reshape(shape)
        total: Tensor = add_rows(grad_rows, self.index, shape[0])
        return total

    def of_b(self, grad: Tensor) -> Tensor:
        (shape, dtype), grad = self.kept["forms"][1], self._as_matrices(grad)
        if isinstance(self.a, PackedOperand) and self.index is not None:
            left = self._decoded_rows().mH
        else:
            left = _adjoint(_as_matrix(self.rows, True))
        matrix = shape + (1,) * self.vectors[1]
        like = _as_matrix(self.b, False)
        like = _stand_in(grad, matrix, dtype) if like is None else like
        return self._product(left, grad, like, matrix, dtype).reshape(shape)

    def _decoded_rows(self) -> Any:
        """No product gathers along K, so packed rows go through one with the identity."""
        eye = torch.eye(self.a.shape[1], dtype=self.a.dtype, device=self.grad.device)
        return self.calls.product(self.a, eye, a_index=self.index)

    def of_alpha(self, terms: Tensor) -> Tensor:
        """Given what it multiplies, times the gradient of that."""
        alpha, terms = self.alpha, self.in_groups(terms)
        assert isinstance(alpha, Tensor)
        shape = alpha.shape if alpha.ndim <= terms.ndim else ()
        return gradients.cast(terms.sum_to_size(shape), alpha.dtype).reshape(alpha.shape)

    def bare_product(self) -> Any:
        wide = torch.promote_types(self.grad.dtype, torch.float32)
        return self.calls.product(
            self.a, self.b, **self.options, a_index=self.index, out_dtype=wide
        )

    def has_row_weights(self) -> bool:
        """Then alpha's gradient follows from that of the rows, without the forward product."""
        is_matrix = self.grad.ndim == 2 and isinstance(self.a, Tensor) and self.a.ndim == 2
        return (
            is_matrix
            and not self.vectors[1]
            and isinstance(self.alpha, Tensor)
            and self.alpha.shape[-1:] in ((), (1,))
            and self.a.dtype is self.grad.dtype
        )

    def of_bias(self) -> Tensor:
        grad, form = self.grad, self.kept["bias"]
        if len(form[0]) <= grad.ndim:
            return gradients.of_term(self.in_groups(grad), form)
        ones = grad.new_ones((1, grad.shape[0]) if self.axis == "M" else (grad.shape[1], 1))
        operands = (ones, grad) if self.axis == "M" else (grad, ones)
        return gradients.of_term(self.calls.product(*operands, offsets=self.kept["offsets"]), form)

    def gradients(self, needs: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        needs_a, needs_b, needs_c, needs_bias, needs_alpha = needs
        grad, kept, grad_rows, grad_alpha = self.grad, self.kept, None, None
        if needs_alpha and self.has_row_weights():
            unweighted = self.of_rows(grad)
            wide = unweighted.to(torch.promote_types(grad.dtype, torch.float32))
            grad_alpha = self.of_alpha((wide * self.rows.conj()).sum(-1, keepdim=True))
            grad_rows = self.in_groups(self.scaled(unweighted)) if needs_a else None
        elif needs_alpha:
            grad_alpha = self.of_alpha(grad * self.bare_product().conj())
        scaled = self.scaled(grad) if needs_b or (needs_a and grad_rows is None) else grad
        if needs_a and grad_rows is None:
            grad_rows = self.of_rows(scaled)
        return (
            None if grad_rows is None else self.of_a(grad_rows),
            self.of_b(scaled) if needs_b else None,
            gradients.of_term(self.in_groups(grad), kept["c"], kept.get("beta"))
            if needs_c
            else None,
            self.of_bias() if needs_bias else None,
            grad_alpha,
        )


def _backward(
    ctx: Any, saved: tuple[Any, ...], grad: Any, grad_aux: Tensor | None, calls: ModuleType
) -> tuple[Tensor | None, ...]:
    """The gradients of a, b, c, bias and alpha. `calls` is `products` or `irregular_ops`."""
    a, b, aux, *tensors = saved
    kept = {name: tensors.pop(0) if x is ... else x for name, x in ctx.kept.items()}
    if grad is not None:
        grad = gradients.in_memory(grad).to(products.aux_dtype(grad.dtype))
        if kept.get("gated") and aux is not None:
            grad = _before_gate(grad, aux, kept["activation"], calls)
        elif "activation" in kept:
            grad = gradients.before_activation(grad, aux, kept["activation"], calls)
    if grad_aux is not None:
        grad = gradients.in_memory(grad_aux) if grad is None else grad + grad_aux
    if grad is None:
        return (None,) * 5
    return _Backward(a, b, grad, kept, calls).gradients(ctx.needs_input_grad[:5])


class BlasplanIrregularMatmul(torch.autograd.Function):
    """As `eager.BlasplanMatmul`, with alpha among its inputs."""

    @staticmethod
    def forward(ctx: Any, a: Operand, b: Operand, c: Any, bias: Any, alpha: Any, call: Any) -> Any:
        function, operands, arguments, given = call
        activation = given["activation"] = name_of(given.get("activation"))
        if irregular_ops.needs_aux(given):
            aux = irregular_ops.new_aux(a, b, given)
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
            return (*_backward(ctx, saved, grad, grad_aux, irregular_ops), None)
        return (*bypass(_backward, ctx, saved, grad, grad_aux, products), None)


def apply(a: Operand, b: Operand, c: Any, bias: Any, call: Any) -> Any:
    alpha = call[-1].get("alpha")
    outputs = BlasplanIrregularMatmul.apply(a, b, c, bias, alpha, call)  # type: ignore[no-untyped-call]
    return outputs[0] if type(outputs) is tuple else outputs


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, given, keep_aux = irregular_ops.call_of(inputs)
    has_aux = keep_aux and irregular_ops.needs_aux(given)
    if not has_aux:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    _save(ctx, a, b, output[has_aux] if keep_aux and given["activation"] else None, given)


def _operator_backward(ctx: Any, grad: Any, grad_aux: Any) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if needs[5]:
        raise bp.UnsupportedError(bp.Refusal.GRADIENT, "beta has no gradient")
    if any(needs[6:]) or any(needs[i] and f"{x}.values" in ctx.kept for i, x in enumerate("ab")):
        packed_gradients.refuse()
    grads = _backward(ctx, ctx.saved_tensors, grad, grad_aux, irregular_ops)
    return grads + (None,) * (len(needs) - len(grads))


irregular_ops.irregular_matmul.register_autograd(_operator_backward, setup_context=_save_operator)
