"""The backward pass of any product, for eager mode, the operators and `torch.func`.

The gradients of a ragged product's operands are ragged products with the same offsets, in the
other two forms. So nothing here reads an index on the host. A quantized operand is frozen.

`calls` is the module that multiplies: `products`, or `operators` or `transforms` where torch must
see each step.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import gradients as sweeps
from blasplan.frontend.gradients import ragged_axis

from . import formulas, products
from .arguments import ADDENDS
from .packed import FIELDS, Operand, PackedOperand

Gradients = tuple[Tensor | None, ...]  # of those in DIFFERENTIABLE
DIFFERENTIABLE = "a", "b", "c", "bias", "alpha", "beta"
_HANDED_ON: tuple[str, ...] = ("offsets", "compute", "max_workspace")


class Form(NamedTuple):
    """What a gradient must match. Autograd copies one that is not laid out as its tensor is."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_by_columns: bool = False


def form_of(x: Operand) -> Form:
    strides = x.stride() if isinstance(x, Tensor) else ()
    return Form(tuple(x.shape), x.dtype, len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1)


def refuse_packed() -> NoReturn:
    raise bp.UnsupportedError(
        bp.Refusal.GRADIENT,
        "a tensor of a quantized operand requires a gradient, but its values, scales and zero "
        "points get none; detach the tensor, or use torch.no_grad()",
    )


def kept_of(a: Operand, b: Operand, given: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
    """A call's constants; and its tensors, which are saved so that torch notices a change."""
    kept: dict[str, Any] = {"a": form_of(a), "b": form_of(b)}
    for name, x in ("a", a), ("b", b):
        if isinstance(x, PackedOperand):
            given = given | x.named_fields(name)
    tensors = []
    for name, value in given.items():
        if value is None:
            continue
        if name in ADDENDS:
            kept[name] = Form(value.shape, value.dtype)
        elif isinstance(value, Tensor):
            kept[name] = ...
            tensors.append(value)
        else:
            kept[name] = value
    return kept, tensors


def save(ctx: Any, a: Operand, b: Operand, aux: Tensor | None, given: dict[str, Any]) -> None:
    """Each operand is kept only for the gradient of the other or of alpha, and `c` for beta's."""
    needs_a, needs_b, _, _, needs_alpha, needs_beta, *_ = ctx.needs_input_grad
    ctx.kept, tensors = kept_of(a, b, given)
    left = a if isinstance(a, Tensor) and (needs_b or needs_alpha) else None
    right = b if isinstance(b, Tensor) and (needs_a or needs_alpha) else None
    ctx.save_for_backward(left, right, aux, given["c"] if needs_beta else None, *tensors)


def _conjugate(scalar: Any) -> Any:
    return scalar.conj().reshape(()) if isinstance(scalar, Tensor) else scalar.conjugate()


def _cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    if grad.dtype is dtype:
        return grad
    return (grad.real if grad.is_complex() and not dtype.is_complex else grad).to(dtype)


def of_term(grad: Tensor, form: Form, factor: Any = None) -> Tensor:
    """The gradient of `c` or `bias`."""
    if grad.dtype is torch.float16 and (factor is not None or form.dtype is not grad.dtype):
        grad = grad.float()  # the sum may leave float16's range where the gradient does not
    total = grad if grad.shape == form.shape else grad.sum_to_size(form.shape)
    return _cast(total if factor is None else total * _conjugate(factor), form.dtype)


def _batch_into_k(x: Tensor, y: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Operands whose product is `x @ y` summed down to `batch`, which spares a large temporary."""
    rank = max(x.ndim, y.ndim) - 2
    target = (1,) * (rank - len(batch)) + batch
    x, y = (z.reshape(*[1] * (rank + 2 - z.ndim), *z.shape) for z in (x, y))
    summed = [axis for axis in range(rank) if target[axis] == 1]
    kept = [axis for axis in range(rank) if axis not in summed]
    k = math.prod([x.shape[axis] for axis in summed]) * x.shape[-1]
    x = x.permute(*kept, rank, *summed, rank + 1).reshape(
        *[x.shape[i] for i in kept], x.shape[-2], k
    )
    y = y.permute(*kept, *summed, rank, rank + 1).reshape(
        *[y.shape[i] for i in kept], k, y.shape[-1]
    )
    return x, y


def _as_matrix(x: Any, is_left: bool) -> Any:
    """A vector on the left is a row, and one on the right a column."""
    if len(x.shape) > 1:
        return x
    if isinstance(x, PackedOperand):
        return x.as_row() if is_left else x.as_row().transposed()
    return x[None] if is_left else x[:, None]


def _adjoint(x: Operand) -> Operand:
    return x.transposed() if isinstance(x, PackedOperand) else x.mH


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


class _Backward:
    """What follows from `grad`, the gradient of the pre-activation."""

    def __init__(
        self,
        a: Any,
        b: Any,
        grad: Tensor,
        kept: dict[str, Any],
        needs: tuple[bool, ...],
        calls: ModuleType,
    ) -> None:
        self.kept, self.calls, self.grad, self.needs = kept, calls, grad, needs
        self.a, self.b = (
            PackedOperand(*[kept.get(f"{name}.{part}") for part in FIELDS])  # type: ignore[arg-type]
            if f"{name}.values" in kept
            else x
            for name, x in (("a", a), ("b", b))
        )
        self.options = {name: kept[name] for name in _HANDED_ON if name in kept}
        # An alpha with axes or with a gradient weighs the terms. Any other goes into the products.
        alpha, self.index = kept.get("alpha"), kept.get("a_index")
        self.weights: Any = (
            alpha if isinstance(alpha, Tensor) and (alpha.ndim or needs[4]) else None
        )
        if alpha is not None and self.weights is None:
            self.options["alpha"] = _conjugate(alpha)
            self.options |= {"by_value": True} if kept.get("by_value") else {}
        left, right = kept["a"].shape, kept["b"].shape
        self.axis = ragged_axis(left, right) if "offsets" in kept else None
        self.vectors = len(left) == 1, len(right) == 1
        self.is_swept = calls is products and grad.is_floating_point() and grad.numel() > 0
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
            self._rows = (
                self.a if self.index is None else self.calls.gather_rows(self.a, self.index)
            )
        return self._rows

    def weighted(self, x: Tensor) -> Any:
        if (weights := self.weights) is None:
            return x
        weights = weights.reshape(()) if weights.ndim > x.ndim else weights
        if self.is_swept:
            return sweeps.scaled(x, weights)
        return (x * (weights.to(x.dtype) if weights.itemsize == 1 else weights.conj())).to(x.dtype)

    def _product(self, x: Any, y: Any, form: Form, batch: tuple[int, ...]) -> Tensor:
        """`x @ y`, which has this batch, as the gradient of matrices of this form."""
        options, (shape, dtype, is_by_columns) = self.options, form
        is_summed = self.axis is None and batch != shape[:-2]
        if is_plain := isinstance(x, Tensor) and isinstance(y, Tensor):
            x, y = _batch_into_k(x, y, shape[:-2]) if is_summed else (x, y)
            x, y = (y.mT, x.mT) if is_by_columns else (x, y)
        types = [z.dtype for z in (x, y) if isinstance(z, Tensor)]
        if any(t is not dtype for t in types) or dtype.itemsize == 1:
            options = options | {"compute": None}  # the forward product's may not suit these types
        stored = next((t for t in types[::-1] if t.is_complex), dtype)
        if is_summed and not is_plain and stored.itemsize < 4:  # no term is rounded to 16 bits
            stored = torch.float32
        out = self.calls.product(x, y, **options, out_dtype=stored)
        if not is_plain:
            return _cast(out.sum_to_size(shape), dtype)
        return _reshaped(_cast(out.mT if is_by_columns else out, dtype), shape)

    def _as_matrices(self, grad: Tensor) -> Tensor:
        grad = grad[..., None] if self.vectors[1] else grad
        return grad[..., None, :] if self.vectors[0] else grad

    def of_rows(self, grad: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The gradient of `a[a_index]` as a matrix, given that of the bare product."""
        form, grad = self.kept["a"], self._as_matrices(grad)
        form = form if dtype is None else Form(form.shape, dtype)
        if self.index is not None:
            form = Form((self.index.shape[0], form.shape[1]), form.dtype)
        elif self.vectors[0]:
            form = Form((1, *form.shape), form.dtype)
        right = _adjoint(_as_matrix(self.b, False))
        return self._product(grad, right, form, tuple(grad.shape[:-2]))

    def of_a(self, grad_rows: Tensor) -> Any:
        shape, dtype, _ = self.kept["a"]
        if self.index is None:
            return _cast(_reshaped(grad_rows, shape), dtype)
        return _cast(self.calls.add_rows(grad_rows, self.index, shape[0]), dtype)

    def of_b(self, grad: Tensor, rows: Any = None) -> Tensor:
        form, grad = self.kept["b"], self._as_matrices(grad)
        if rows is None:
            is_coded = isinstance(self.a, PackedOperand) and self.index is not None
            rows = self._decoded_rows() if is_coded else self.rows
        matrix = Form((*form.shape, 1), form.dtype) if self.vectors[1] else form
        out = self._product(_adjoint(_as_matrix(rows, True)), grad, matrix, tuple(grad.shape[:-2]))
        return _reshaped(out, form.shape)

    def _decoded_rows(self) -> Any:
        """No product gathers along K, so packed rows go through one with the identity."""
        eye = torch.eye(self.a.shape[1], dtype=self.a.dtype, device=self.grad.device)
        return self.calls.product(self.a, eye, a_index=self.index)

    def of_factor(self, name: str, terms: Tensor) -> Tensor:
        """Of alpha or beta, given what it multiplies times the gradient of that."""
        factor, terms = self.kept[name], self.in_groups(terms)
        shape = factor.shape if factor.ndim <= terms.ndim else ()
        return _cast(terms.sum_to_size(shape), factor.dtype).reshape(factor.shape)

    def of_bias(self) -> Tensor:
        grad, form = self.grad, self.kept["bias"]
        if len(form.shape) <= grad.ndim:
            return of_term(self.in_groups(grad), form)
        if self.axis is None:
            return of_term(grad.reshape(*[1] * (len(form.shape) - grad.ndim), *grad.shape), form)
        ones = grad.new_ones((1, grad.shape[0]) if self.axis == "M" else (grad.shape[1], 1))
        operands = (ones, grad) if self.axis == "M" else (grad, ones)
        dtype = torch.float32 if grad.dtype is torch.float16 else grad.dtype
        sums = self.calls.product(*operands, offsets=self.kept["offsets"], out_dtype=dtype)
        return of_term(sums, form)

    def _has_row_weights(self) -> bool:
        """Then alpha's gradient follows from that of the rows, without the forward product."""
        is_matrix = self.grad.ndim == 2 and isinstance(self.a, Tensor) and self.a.ndim == 2
        return (
            is_matrix
            and not self.vectors[1]
            and self.weights.shape[-1:] in ((), (1,))
            and self.a.dtype is self.grad.dtype
        )

    def _by_rows(self) -> tuple[Any, Any, Tensor]:
        """The gradients of the rows, of b and of one weight for each row."""
        grad, weights, rows, needs_b = self.grad, self.weights, self.rows, self.needs[1]
        # Without its weight, a gradient or a row may lie outside float16's range.
        is_half = grad.dtype is torch.float16
        unweighted = self.of_rows(grad, torch.float32 if is_half else None)
        if not (self.is_swept and weights.shape == (len(grad), 1) and rows.numel() > 0):
            wide = unweighted.to(torch.promote_types(grad.dtype, torch.float32))
            return (
                self.in_groups(self.weighted(unweighted)) if self.needs[0] else None,
                self.of_b(self.weighted(grad)) if needs_b else None,
                self.of_factor("alpha", (wide * rows.conj()).sum(-1, keepdim=True)),
            )
        # The gradient of b needs either factor weighted: one more store here, or a sweep over grad.
        weighs_rows = needs_b and rows.shape[1] <= 2 * grad.shape[1] and not is_half
        weighted = rows.new_empty(rows.shape) if weighs_rows else None
        dots = weights.new_empty(weights.shape)
        sweeps.weigh(unweighted, rows, weights, self.kept.get("offsets"), dots, weighted)
        grad = grad if weighs_rows or not needs_b else self.weighted(grad)
        return unweighted, self.of_b(grad, weighted) if needs_b else None, dots

    def gradients(self, c: Any) -> Gradients:
        needs_a, needs_b, needs_c, needs_bias, needs_alpha, needs_beta = self.needs
        grad, kept, grad_alpha = self.grad, self.kept, None
        wide = torch.promote_types(grad.dtype, torch.float32)
        if needs_alpha and self._has_row_weights():
            grad_rows, grad_b, grad_alpha = self._by_rows()
        else:
            if needs_alpha:
                options = self.options | {"a_index": self.index, "out_dtype": wide}
                bare = self.calls.product(self.a, self.b, **options)
                grad_alpha = self.of_factor("alpha", grad * bare.conj())
            weighted = self.weighted(grad) if needs_a or needs_b else grad
            grad_rows = self.of_rows(weighted) if needs_a else None
            grad_b = self.of_b(weighted) if needs_b else None
        return (
            self.of_a(grad_rows) if needs_a else None,
            grad_b,
            of_term(self.in_groups(grad), kept["c"], kept.get("beta")) if needs_c else None,
            self.of_bias() if needs_bias else None,
            grad_alpha,
            self.of_factor("beta", grad.to(wide) * c.conj()) if needs_beta else None,
        )


def in_memory(grad: Tensor) -> Tensor:
    """A derivative that is known to be zero, as the second of `abs` is, comes without memory."""
    return grad.clone() if grad._is_zerotensor() else grad


def backward(
    kept: dict[str, Any],
    saved: tuple[Any, ...],
    needs: tuple[bool, ...],
    grads: tuple[Tensor | None, Tensor | None],
    calls: ModuleType,
) -> Gradients:
    """`grads` are of the result and of the pre-activation, which only a second derivative gives."""
    (a, b, aux, c, *tensors), (grad, grad_aux) = saved, grads
    if tensors:
        kept = {name: tensors.pop(0) if x is ... else x for name, x in kept.items()}
    if grad is not None:
        grad = _cast(in_memory(grad), products.aux_dtype(grad.dtype))
    if grad is not None and (activation := kept.get("activation")):
        if aux is None:
            raise bp.UnsupportedError(
                bp.Refusal.GRADIENT, f"the gradient of a fused {activation} needs keep_aux=True"
            )
        before = products.before_activation if calls is products else formulas.before_activation
        grad = before(grad, _cast(aux, grad.dtype), activation, bool(kept.get("gated")))
    if grad_aux is not None:
        grad = in_memory(grad_aux) if grad is None else grad + grad_aux
    if grad is None:
        return (None,) * 6
    return _Backward(a, b, grad, kept, needs[:6], calls).gradients(c)
