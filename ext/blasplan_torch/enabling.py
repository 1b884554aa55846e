"""`enabled`: torch's own products, through blasplan where that gains. The compiler traces this.

A handler returns None to leave a call to torch, as it does any that torch would refuse.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import blasplan as bp

from . import takeover
from .einsum_gains import einsum_gains
from .gains import expects_gain
from .precision import compute_for
from .subclasses import BARE

_MAX_OPERANDS = 32  # of an einsum that is considered


def _are_plain(*tensors: Any) -> bool:
    """Whether these are dense tensors where we serve, and torch would multiply them in one type."""
    for x in tensors:
        if type(x) not in BARE or x.layout is not torch.strided or x.is_nested:
            return False
        if not (x.is_complex() or x.dtype in takeover.FLOATS):
            return False
        if takeover.result_dtype(x) is not takeover.result_dtype(tensors[0]):
            return False
    return takeover.is_served(tensors[0]) and not _is_recomputed_elsewhere(tensors)


def _is_recomputed_elsewhere(tensors: tuple[Tensor, ...]) -> bool:
    """A checkpoint runs its code again outside this mode, and must then save the same tensors."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return has_hooks and any(x.requires_grad for x in tensors)


def _product(a: Any, b: Any, c: Any = None, **scalars: Any) -> Tensor | None:
    if not (_are_plain(a, b) if c is None else _are_plain(a, b, c)):
        return None
    if expects_gain(a, b, c=c, compute=compute_for(a)) and takeover.is_unobserved():
        return takeover.attempt(a, b, scalars if c is None else {"c": c, **scalars})
    return None


def _matmul(input: Any, other: Any) -> Tensor | None:
    return _product(input, other)


def _have_rank(rank: int, a: Any, b: Any) -> bool:
    are_tensors = (
        isinstance(a, Tensor) and isinstance(b, Tensor) and not (a.is_nested or b.is_nested)
    )
    return are_tensors and a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]


def _mm(input: Any, mat2: Any) -> Tensor | None:
    return _product(input, mat2) if _have_rank(2, input, mat2) else None


def _bmm(input: Any, mat2: Any) -> Tensor | None:
    return _product(input, mat2) if _have_rank(3, input, mat2) else None


def _baddbmm(input: Any, batch1: Any, batch2: Any, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    if not _have_rank(3, batch1, batch2) or not isinstance(input, Tensor):
        return None
    if not all(type(x) in (int, float) for x in (alpha, beta)) or alpha == 0:
        return None
    return _product(batch1, batch2, input, alpha=alpha, beta=beta)


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    epilogue = {} if bias is None else {"bias": bias}
    if not _are_plain(input, weight, *epilogue.values()) or weight.ndim != 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    gains = expects_gain(input, weight, trans_b=True, bias=bias, compute=compute_for(input))
    if gains and takeover.is_unobserved():
        return takeover.attempt(input, bp.transpose(weight), epilogue)
    return None


def _einsum(subscripts: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not (isinstance(subscripts, str) and operands and _are_plain(*operands)):
        return None
    compute = compute_for(operands[0])
    if not (einsum_gains(subscripts, *operands, compute=compute) and takeover.is_unobserved()):
        return None
    try:
        return bp.einsum(subscripts, *operands, compute=compute)
    except takeover.REFUSALS:
        return None


# Each function's handler, how many positional arguments it takes, and which keywords.
_HANDLERS: dict[Any, tuple[Callable[..., Tensor | None], tuple[int, ...], tuple[str, ...]]] = {
    function: (handler, counts, keywords)
    for functions, handler, counts, keywords in (
        ((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul), _matmul, (2,), ()),
        ((torch.mm, Tensor.mm), _mm, (2,), ()),
        ((torch.bmm, Tensor.bmm), _bmm, (2,), ()),
        ((torch.baddbmm, Tensor.baddbmm), _baddbmm, (3,), ("alpha", "beta")),
        ((functional.linear,), _linear, (2, 3), ("bias",)),
        ((torch.einsum,), _einsum, tuple(range(2, _MAX_OPERANDS + 2)), ()),
    )
    for function in functions
}


class _Enabled(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS:
            handler, counts, keywords = _HANDLERS[func]
            if len(args) in counts and all(name in keywords for name in kwargs):
                result = handler(*args, **kwargs)
                if result is not None:
                    return result
        return func(*args, **kwargs)


takeover.harmless_modes.add(_Enabled)


def enabled() -> TorchFunctionMode:
    """A context in which this thread's products go through blasplan where it expects a gain.

    They are `matmul`, `@`, `mm`, `bmm`, `baddbmm`, `linear` and `einsum`. Types, errors and
    gradients stay torch's, and so does its TF32 setting.
    """
    return _Enabled()
