"""`enabled`: torch's own products, through blasplan where that gains. The compiler traces this.

A handler returns the result, or the reason to leave the call to torch. It leaves any that torch
would refuse.
"""

import string
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import blasplan as bp

from . import policy
from ._private import is_any_autocast_enabled
from .tally import Tally, log_traced
from .tensors.dtypes import compute_for

_MAX_OPERANDS = 32  # of an einsum that is considered
_LABELS = string.ascii_letters
_MISFIT = "its arguments are not dense tensors of the ranks that it needs"
_is_traced = torch.compiler.is_dynamo_compiling


def _attempt(function: Callable[..., Any], like: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As precise as torch's."""
    try:
        return function(*args, compute=compute_for(like), **kwargs)
    except policy.REFUSALS as error:
        return f"blasplan refused it with {type(error).__name__}"


def _product(a: Any, b: Any, **kwargs: Any) -> Any:
    return policy.why_product_is_left(a, b, kwargs) or _attempt(bp.matmul, a, a, b, **kwargs)


def _have_rank(rank: int, a: Any, b: Any) -> bool:
    are_dense = all(isinstance(x, Tensor) and not x.is_nested for x in (a, b))
    return are_dense and a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]


def _of_rank(rank: int) -> Callable[..., Any]:
    return lambda a, b: _product(a, b) if _have_rank(rank, a, b) else _MISFIT


def _adding(rank: int) -> Callable[..., Any]:
    def handler(input: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
        if not (_have_rank(rank, a, b) and isinstance(input, Tensor) and input.ndim <= rank):
            return _MISFIT
        if not all(type(x) in (int, float) for x in (alpha, beta)) or alpha == 0:
            return "alpha is zero, or alpha or beta is not a real number"
        if input.ndim == 1 and alpha == beta == 1:
            return _product(a, b, bias=input)
        return _product(a, b, c=input, alpha=alpha, beta=beta)

    return handler


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    kwargs = {} if bias is None else {"bias": bias}
    if not (isinstance(weight, Tensor) and weight.ndim == 2):
        return _MISFIT
    if why := policy.why_product_is_left(input, weight, kwargs, True):
        return why
    if bias is not None and bias.shape != weight.shape[:1]:
        return "its bias is not one number for each output feature"
    return _attempt(bp.matmul, input, input, bp.transpose(weight), **kwargs)


def _einsum(subscripts: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(subscripts, str):
        return "its subscripts are not a string"
    why = policy.why_einsum_is_left(subscripts, operands)
    return why or _attempt(bp.einsum, operands[0], subscripts, *operands)


def _tensordot(a: Any, b: Any, dims: Any = 2) -> Any:
    if is_any_autocast_enabled():
        return "autocast gives it the wider of its operands' types, unlike other products"
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.ndim + b.ndim > len(_LABELS):
        return _MISFIT
    if type(dims) is Tensor and dims.is_cpu and not _is_traced():
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if type(dims) is int and 0 <= dims <= min(a.ndim, b.ndim):
        dims = [*range(a.ndim - dims, a.ndim)], [*range(dims)]
    is_pair = isinstance(dims, list | tuple) and len(dims) == 2
    left, right = (_summed(dims[0], a.ndim), _summed(dims[1], b.ndim)) if is_pair else (None, None)
    if left is None or right is None or len(left) != len(right):
        return "dims is not a count, or two lists of axes, on the host"
    first = _LABELS[: a.ndim]
    second = [first[left[right.index(i)]] if i in right else _LABELS[~i] for i in range(b.ndim)]
    kept = [x for x in first if x not in second] + [x for x in second if x not in first]
    return _einsum(f"{first},{''.join(second)}->{''.join(kept)}", a, b)


def _summed(axes: Any, rank: int) -> list[int] | None:
    if not isinstance(axes, list | tuple):
        return None
    if any(type(i) is bool or not isinstance(i, Integral) for i in axes):
        return None
    found = [int(i) % rank for i in axes if -rank <= i < rank]
    return found if len({*found}) == len(axes) else None


class _Entry(NamedTuple):
    name: str
    handler: Callable[..., Any] | str  # or why every call is left
    counts: tuple[int, ...] = ()  # of the positional arguments that it takes
    keywords: tuple[str, ...] = ()


def _left(why: str, names: str) -> list[_Entry]:
    return [_Entry(name, why) for name in names.split()]


_ENTRIES = {
    getattr(home, entry.name): entry
    for entry in (
        _Entry("matmul", _product, (2,)),
        _Entry("__matmul__", _product, (2,)),
        _Entry("mm", _of_rank(2), (2,)),
        _Entry("bmm", _of_rank(3), (2,)),
        _Entry("addmm", _adding(2), (3,), ("alpha", "beta")),
        _Entry("baddbmm", _adding(3), (3,), ("alpha", "beta")),
        _Entry("linear", _linear, (2, 3), ("bias",)),
        _Entry("tensordot", _tensordot, (2, 3), ("dims",)),
        _Entry("einsum", _einsum, tuple(range(2, _MAX_OPERANDS + 2))),
        *_left("it writes in place", "addmm_ baddbmm_ addbmm_ addmv_"),
        *_left("blasplan does not take this function", "mv addmv addbmm dot vdot inner outer"),
        *_left(
            "its products are inside torch, and are not seen",
            "bilinear cdist corrcoef cov matrix_exp matrix_power multi_dot "
            "multi_head_attention_forward scaled_dot_product_attention",
        ),
    )
    for home in (torch, Tensor, torch.linalg, functional)
    if hasattr(home, entry.name)
}
_BACKWARD = _Entry("backward", "only the gradients of products that were taken run in blasplan")
_ENTRIES |= dict.fromkeys(
    (Tensor.backward, torch.autograd.backward, torch.autograd.grad), _BACKWARD
)


def _handled(entry: _Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(entry.handler, str):
        return entry.handler
    if kwargs.get("out") is not None:
        return "it has out"
    given = {name: x for name, x in kwargs.items() if name != "out"}
    if len(args) not in entry.counts or any(name not in entry.keywords for name in given):
        return "it has an operand by keyword, or a further argument"
    return entry.handler(*args, **given)


class Enabled(TorchFunctionMode):
    def __init__(self) -> None:
        self.tally = Tally()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ENTRIES:
            entry = _ENTRIES[func]
            result = _handled(entry, args, kwargs)
            why = result if isinstance(result, str) else None
            if not torch.compiler.is_compiling():
                self.tally.add(
                    entry.name, () if entry is _BACKWARD else (args, [*kwargs.values()]), why
                )
            elif why:
                log_traced(entry.name, why)
            if why is None:
                return result
        return func(*args, **kwargs)


policy.HARMLESS_MODES.add(Enabled)


def enabled() -> Enabled:
    """A context in which this thread's products go through blasplan where it expects a gain.

    They are `matmul`, `@`, `mm`, `bmm`, `addmm`, `baddbmm`, `linear`, `tensordot` and `einsum`.
    Types, errors and gradients stay torch's, and so does its TF32 setting. Give the context to
    `report`, to see where each product ran, and why.
    """
    return Enabled()
