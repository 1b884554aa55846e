"""The backward pass of any product, for the eager node, the operator and `torch.func`.

Nothing here reads an index on the host, so a CUDA graph can capture it. A quantized operand is
frozen.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import gradients as shared
from blasplan.frontend.arguments import DIFFERENTIABLE, SCALARS, TERMS

from .. import formulas, ops
from .._private import is_zero_tensor
from ..tensors.dtypes import aux_dtype
from ..tensors.operands import Operand, PackedOperand, assembled, flattened

Gradients = tuple[Tensor | None, ...]  # of a, b, c, bias, alpha and beta
_FORMED = "a", "b", *TERMS
_HANDED_ON = "offsets", "compute", "max_workspace"


class Calls(NamedTuple):
    """How a backward pass computes: by operators, if torch must see each step."""

    product: Callable[[Any, Any, dict[str, Any]], Any]
    gather_rows: Callable[[Tensor, Tensor], Any]
    add_rows: Callable[[Tensor, Tensor, int], Any]


DIRECT = Calls(ops.launch, ops.gathered, ops.added)


class Form(NamedTuple):
    """What a gradient must match. Autograd copies one that is not laid out as its tensor is."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_column_major: bool = False


def is_column_major(x: Operand) -> bool:
    strides = x.stride() if isinstance(x, Tensor) else ()
    return len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1


def _form(x: Operand) -> Form:
    return Form(tuple(x.shape), x.dtype, is_column_major(x))


class Record(NamedTuple):
    """What the backward pass needs of a call, besides the tensors that autograd saves."""

    forms: dict[str, Form]  # of a, b, c and bias
    constants: dict[str, Any]
    extras: tuple[str, ...]  # the names of the call's other tensors


def record_of(a: Operand, b: Operand, kwargs: dict[str, Any]) -> Record:
    forms = {name: _form(x) for name, x in {**kwargs, "a": a, "b": b}.items() if name in _FORMED}
    named = {name: x for name, x in flattened(a, b, kwargs).items() if name not in forms}
    constants = {name: x for name, x in named.items() if not isinstance(x, Tensor)}
    return Record(forms, constants, tuple([name for name in named if name not in constants]))


def save(ctx: Any, record: Record, aux: Any, a: Any, b: Any, c: Any, extras: Sequence[Any]) -> None:
    """An operand is kept only for the gradient of the other or of alpha, and `c` for beta's."""
    needs, ctx.record = ctx.needs_input_grad, record
    a = a if needs[1] or needs[4] or "a_scheme" in record.constants else None
    b = b if needs[0] or needs[4] or "b_scheme" in record.constants else None
    ctx.save_for_backward(aux, a, b, c if needs[5] else None, *extras)


def refuse_packed() -> NoReturn:
    raise bp.UnsupportedError(
        bp.Refusal.GRADIENT,
        "a tensor of a quantized operand requires a gradient, but its values, scales and zero "
        "points get none; detach the tensor, or use torch.no_grad()",
    )


def in_memory(grad: Tensor) -> Tensor:
    """A derivative that is known to be zero, as the second of `abs` is, comes without memory."""
    return grad.clone() if is_zero_tensor(grad) else grad


def _conjugate(scalar: Any) -> Any:
    return scalar.conj().reshape(()) if isinstance(scalar, Tensor) else scalar.conjugate()


def as_dtype_of(grad: Tensor, dtype: torch.dtype) -> Tensor:
    if grad.dtype is dtype:
        return grad
    return (grad.real if grad.is_complex() and not dtype.is_complex else grad).to(dtype)


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def of_term(grad: Tensor, form: Form, factor: Any = None) -> Tensor:
    """The gradient of `c` or `bias`."""
    if grad.dtype is torch.float16 and (factor is not None or form.dtype is not grad.dtype):
        grad = grad.float()  # the sum may leave float16's range where the gradient does not
    total = grad if grad.shape == form.shape else grad.sum_to_size(form.shape)
    return as_dtype_of(total if factor is None else total * _conjugate(factor), form.dtype)


def before_activation(grad: Tensor, z: Tensor, kwargs: dict[str, Any], calls: Calls) -> Any:
    activation, gated = kwargs["activation"], bool(kwargs.get("gated"))
    if gated and calls is DIRECT:  # in one kernel
        return shared.before_gate(grad, z, activation)
    return formulas.before_activation(grad, z, activation, gated)


def _folded(x: Tensor, rank: int, summed: list[int], k: int) -> Tensor:
    padded, order, folded = shared.folded_into_k(x.shape, rank, summed, k)
    return x.reshape(padded).permute(order).reshape(folded)


class _Backward:
    """What follows from `grad`, the gradient of the pre-activation."""

    def __init__(
        self,
        call: tuple[Any, Any, dict[str, Any]],
        forms: dict[str, Form],
        grad: Tensor,
        needs: Sequence[bool],
        calls: Calls,
    ) -> None:
        self.a, self.b, kwargs = call
        self.kwargs, self.forms, self.grad = kwargs, forms, grad
        self.needs, self.calls = needs, calls
        self.options = {name: kwargs[name] for name in _HANDED_ON if name in kwargs}
        # An alpha with axes or with a gradient weights the terms. Any other goes into the products.
        alpha, self.index = kwargs.get("alpha"), kwargs.get("a_index")
        is_weight = isinstance(alpha, Tensor) and (alpha.ndim or needs[4])
        self.weights: Any = alpha if is_weight else None
        if alpha is not None and self.weights is None:
            self.options["alpha"] = _conjugate(alpha)
            self.options |= {"by_value": True} if "by_value" in kwargs else {}
        left, right = forms["a"].shape, forms["b"].shape
        self.axis = shared.ragged_axis(left, right) if "offsets" in kwargs else None
        self.vectors = len(left) == 1, len(right) == 1
        self.has_kernels = calls is DIRECT and grad.is_floating_point() and grad.numel() > 0

    def in_groups(self, x: Tensor) -> Tensor:
        """With zeros in the rows or columns past the last end, which nothing depends on."""
        if self.axis in (None, "K"):
            return x
        offsets = self.kwargs["offsets"]
        positions = torch.arange(x.shape[self.axis == "N"], device=x.device)
        is_owned = positions < (offsets.amax() if offsets.shape[0] else 0)
        return torch.where(is_owned[:, None] if self.axis == "M" else is_owned, x, 0)

    def rows(self) -> Any:
        """`a[a_index]`. No product gathers along K, so packed rows are decoded by an identity."""
        if self.index is None:
            return self.a
        if isinstance(self.a, Tensor):
            return self.calls.gather_rows(self.a, self.index)
        eye = torch.eye(self.a.shape[1], dtype=self.a.dtype, device=self.grad.device)
        return self.calls.product(self.a, eye, {"a_index": self.index})

    def weighted(self, x: Tensor) -> Any:
        if (weights := self.weights) is None:
            return x
        weights = weights.reshape(()) if weights.ndim > x.ndim else weights
        if self.has_kernels:
            return shared.scaled(x, weights)
        return (x * (weights.to(x.dtype) if weights.itemsize == 1 else weights.conj())).to(x.dtype)

    def _product(self, x: Any, y: Any, form: Form, batch: Sequence[int]) -> Tensor:
        """`x @ y`, which has this batch, as the gradient of matrices of this form."""
        shape, dtype, is_flipped = form
        summed = [] if self.axis else shared.summed_axes(batch, shape)
        if is_plain := isinstance(x, Tensor) and isinstance(y, Tensor):
            if summed:
                rank = len(batch) + 2
                x, y = _folded(x, rank, summed, -1), _folded(y, rank, summed, -2)
            x, y = (y.mT, x.mT) if is_flipped else (x, y)
        types = [z.dtype for z in (x, y) if isinstance(z, Tensor)]
        stored = next((t for t in types[::-1] if t.is_complex), dtype)
        if summed and not is_plain and stored.itemsize < 4:  # no term is rounded to 16 bits
            stored = torch.float32
        options = self.options | {"out_dtype": stored}
        if any(t is not dtype for t in types) or dtype.itemsize == 1:
            options.pop("compute", None)  # the forward product's may not suit these types
        out = self.calls.product(x, y, options)
        if not is_plain:
            return as_dtype_of(out.sum_to_size(shape) if summed else _reshaped(out, shape), dtype)
        return _reshaped(as_dtype_of(out.mT if is_flipped else out, dtype), shape)

    def _as_matrices(self, grad: Tensor) -> Tensor:
        grad = grad[..., None] if self.vectors[1] else grad
        return grad[..., None, :] if self.vectors[0] else grad

    def of_rows(self, grad: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The gradient of `a[a_index]` as a matrix, given that of the bare product."""
        form, grad = self.forms["a"], self._as_matrices(grad)
        form = form if dtype is None else Form(form.shape, dtype)
        if self.index is not None:
            form = Form((self.index.shape[0], form.shape[1]), form.dtype)
        elif self.vectors[0]:
            form = Form((1, *form.shape), form.dtype)
        right = _as_row(self.b, True) if self.vectors[1] else self.b.mH
        return self._product(grad, right, form, grad.shape[:-2])

    def of_a(self, grad_rows: Tensor) -> Any:
        shape, dtype, _ = self.forms["a"]
        if self.index is None:
            return as_dtype_of(_reshaped(grad_rows, shape), dtype)
        return as_dtype_of(self.calls.add_rows(grad_rows, self.index, shape[0]), dtype)

    def of_b(self, grad: Tensor, rows: Any) -> Tensor:
        form, grad = self.forms["b"], self._as_matrices(grad)
        matrix = Form((*form.shape, 1), form.dtype) if self.vectors[1] else form
        left = (_as_row(rows, False) if self.vectors[0] else rows).mH
        return _reshaped(self._product(left, grad, matrix, grad.shape[:-2]), form.shape)

    def of_factor(self, name: str, terms: Tensor) -> Tensor:
        """Of alpha or beta, given what it multiplies times the gradient of that."""
        factor, terms = self.kwargs[name], self.in_groups(terms)
        shape = factor.shape if factor.ndim <= terms.ndim else ()
        return as_dtype_of(terms.sum_to_size(shape), factor.dtype).reshape(factor.shape)

    def of_bias(self) -> Tensor:
        grad, form = self.grad, self.forms["bias"]
        if len(form.shape) <= grad.ndim:
            return of_term(self.in_groups(grad), form)
        if self.axis is None:
            return of_term(grad.reshape(*[1] * (len(form.shape) - grad.ndim), *grad.shape), form)
        ones = grad.new_ones((1, grad.shape[0]) if self.axis == "M" else (grad.shape[1], 1))
        x, y = (ones, grad) if self.axis == "M" else (grad, ones)
        dtype = torch.float32 if grad.dtype is torch.float16 else grad.dtype
        sums = self.calls.product(x, y, {"offsets": self.kwargs["offsets"], "out_dtype": dtype})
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
        grad, weights, rows, needs_b = self.grad, self.weights, self.rows(), self.needs[1]
        # Without its weight, a gradient or a row may lie outside float16's range.
        is_float16 = grad.dtype is torch.float16
        unweighted = self.of_rows(grad, torch.float32 if is_float16 else None)
        if not (self.has_kernels and weights.shape == (len(grad), 1) and rows.numel() > 0):
            wide = unweighted.to(torch.promote_types(grad.dtype, torch.float32))
            return (
                self.in_groups(self.weighted(unweighted)) if self.needs[0] else None,
                self.of_b(self.weighted(grad), rows) if needs_b else None,
                self.of_factor("alpha", (wide * rows.conj()).sum(-1, keepdim=True)),
            )
        # The gradient of b needs either factor weighted: one more store here, or a pass over grad.
        weights_rows = needs_b and rows.shape[1] <= 2 * grad.shape[1] and not is_float16
        weighted = rows.new_empty(rows.shape) if weights_rows else None
        dots = weights.new_empty(weights.shape)
        shared.weigh(unweighted, rows, weights, self.kwargs.get("offsets"), dots, weighted)
        if not needs_b:
            return unweighted, None, dots
        factors = (grad, weighted) if weights_rows else (self.weighted(grad), rows)
        return unweighted, self.of_b(*factors), dots

    def gradients(self, c: Any) -> Gradients:
        needs_a, needs_b, needs_c, needs_bias, needs_alpha, needs_beta, *_ = self.needs
        grad, grad_alpha = self.grad, None
        wide = torch.promote_types(grad.dtype, torch.float32)
        if needs_alpha and self._has_row_weights():
            grad_rows, grad_b, grad_alpha = self._by_rows()
        else:
            if needs_alpha:
                options = self.options | {"out_dtype": wide}
                options |= {} if self.index is None else {"a_index": self.index}
                bare = self.calls.product(self.a, self.b, options)
                grad_alpha = self.of_factor("alpha", grad * bare.conj())
            weighted = self.weighted(grad) if needs_a or needs_b else grad
            grad_rows = self.of_rows(weighted) if needs_a else None
            grad_b = self.of_b(weighted, self.rows()) if needs_b else None
        beta = self.kwargs.get("beta")
        return (
            self.of_a(grad_rows) if needs_a else None,
            grad_b,
            of_term(self.in_groups(grad), self.forms["c"], beta) if needs_c else None,
            self.of_bias() if needs_bias else None,
            grad_alpha,
            self.of_factor("beta", grad.to(wide) * c.conj()) if needs_beta else None,
        )


def _as_row(vector: Any, is_conjugated: bool) -> Any:
    if isinstance(vector, PackedOperand):
        return vector.as_row()
    return vector[None].conj() if is_conjugated else vector[None]


def of_piece(
    a: Operand, b: Operand, kwargs: dict[str, Any], grad: Tensor, types: dict[str, torch.dtype]
) -> dict[str, Any]:
    """Some gradients of a product without an activation, by name. One whose type is wider than its
    tensor's is not rounded to that, so that it may be added to others."""
    named = {**kwargs, "a": a, "b": b}
    forms = {name: _form(named[name]) for name in _FORMED if name in named}
    forms = {name: x._replace(dtype=types.get(name, x.dtype)) for name, x in forms.items()}
    kwargs = kwargs | {name: kwargs[name].to(types[name]) for name in SCALARS if name in types}
    found: dict[str, Any] = {}
    is_matrix = grad.ndim == 2 and grad.is_floating_point() and "offsets" not in kwargs
    if is_matrix and "bias" in types and named["bias"].shape == grad.shape[1:]:
        # torch's sum down the rows takes as much memory again as the piece has.
        options = {"out_dtype": torch.promote_types(grad.dtype, torch.float32)}
        found["bias"] = DIRECT.product(grad.new_ones(len(grad)), grad, options).to(types["bias"])
        types = {name: x for name, x in types.items() if name != "bias"}
    wide = [name for name in TERMS if name in types and types[name] is not named[name].dtype]
    for names in [name for name in types if name not in wide], wide:
        if names:
            own = grad.to(torch.promote_types(grad.dtype, torch.float32)) if names is wide else grad
            needs = [name in names for name in DIFFERENTIABLE]
            each = _Backward((a, b, kwargs), forms, own, needs, DIRECT).gradients(kwargs.get("c"))
            found |= {
                name: x for name, x in zip(DIFFERENTIABLE, each, strict=True) if name in names
            }
    return found


def backward(
    record: Record, saved: Sequence[Any], needs: Sequence[bool], grads: Any, calls: Calls
) -> Gradients:
    """`grads` are of the result and of the pre-activation, which only a second derivative gives."""
    (aux, a, b, c, *extras), (grad, grad_aux) = saved, grads
    call = assembled(dict(zip(record.extras, extras, strict=True), a=a, b=b, **record.constants))
    if grad is not None:
        grad = as_dtype_of(in_memory(grad), aux_dtype(grad.dtype))
    if grad is not None and (activation := record.constants.get("activation")):
        if aux is None:
            raise bp.UnsupportedError(
                bp.Refusal.GRADIENT, f"the gradient of a fused {activation} needs keep_aux=True"
            )
        grad = before_activation(grad, as_dtype_of(aux, grad.dtype), record.constants, calls)
    if grad_aux is not None:
        grad = in_memory(grad_aux) if grad is None else grad + grad_aux
    if grad is None:
        return (None,) * 6
    return _Backward(call, record.forms, grad, needs, calls).gradients(c)
