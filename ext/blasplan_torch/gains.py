"""Whether blasplan is likely to beat torch at a product, by the planner's own cost model.

torch is taken to copy what cuBLAS cannot stride over, make one call, and run a kernel for each part
of the epilogue. Inductor also pads unaligned operands, and fuses the epilogue into its neighbours.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from blasplan.frontend import estimates
from blasplan.frontend.arguments import Shape
from blasplan.frontend.estimates import LAUNCH, Times

from .dtypes import NAMES

_MARGIN = 1.08  # the cost model cannot tell closer times apart
# In microseconds of the host:
_OPERATION = 7.0  # one kernel of torch's, or one step of ours
_PYTHON_NODE = 25.0  # what our autograd node takes beyond a native one
_OPERATOR = 20.0  # what our operator takes in a compiled graph, beyond a call of cuBLAS
_UNKNOWN_LENGTH = 1024  # stands for an extent that depends on data
_UNKNOWN, _NONE, _GAIN = range(3)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def favour_us(times: Times, is_compiled: bool, is_training: bool) -> bool:
    """A model is bound by the host or by the device, so both must be no worse."""
    ours = times.ours + times.aux * is_training
    if is_compiled:
        return _MARGIN * ours + _OPERATOR < times.compiled
    spared = _OPERATION * (times.kernels - times.steps)
    spared = 2 * spared - _PYTHON_NODE if is_training else spared
    if spared > 0:
        return ours <= times.eager
    return _MARGIN * ours - spared + LAUNCH < times.eager


@functools.lru_cache(maxsize=4096)
def _times(
    device: int,
    dtype: torch.dtype,
    a: tuple[Shape, Shape],
    b: tuple[Shape, Shape],
    trans_b: bool,
    terms: tuple[Shape | None, Shape | None],
    activation: str | None,
    gated: bool,
    compute: str | None,
) -> Times | None:
    if trans_b:
        b = (*b[0][:-2], *b[0][:-3:-1]), (*b[1][:-2], *b[1][:-3:-1])
    shapes = {name: x for name, x in zip(("bias", "c"), terms, strict=True) if x is not None}
    options = {"activation": activation, "gated": gated, "compute": compute}
    return estimates.of_product(device, NAMES[dtype], a, b, shapes, options)


def _judged(times: Times | None, is_compiled: bool, is_training: bool) -> int:
    return (
        _UNKNOWN
        if times is None
        else _GAIN
        if favour_us(times, is_compiled, is_training)
        else _NONE
    )


def _numbers(values: Any) -> Shape:
    """The compiler's symbols at their present values, without a guard on any."""
    hints = [x.node.hint if isinstance(x, torch.SymInt) else x for x in values]
    return tuple([_UNKNOWN_LENGTH if x is None else int(x) for x in hints])


@torch.library.custom_op("blasplan::verdict", mutates_args=())
def _verdict(
    a: Tensor,
    b: Tensor,
    trans_b: bool,
    bias: Tensor | None,
    c: Tensor | None,
    activation: str | None,
    gated: bool,
    compute: str | None,
    dtype: torch.dtype,
    is_training: bool,
) -> Tensor:
    """An answer for the compiler, which reads it from the length and then drops the call."""
    return a.new_empty(0)


@_verdict.register_fake
def _(a: Tensor, b: Tensor, trans_b: bool, bias: Any, c: Any, *rest: Any) -> Tensor:
    *options, dtype, is_training = rest
    left, right = ((_numbers(x.shape), _numbers(x.stride())) for x in (a, b))
    terms = tuple([None if x is None else _numbers(x.shape) for x in (bias, c)])
    device = a.device.index if a.is_cuda else -1
    times = _times(device, dtype, left, right, trans_b, terms, *options)
    return a.new_empty(_judged(times, True, is_training))


def _expectation(
    a: Tensor,
    b: Tensor,
    trans_b: bool = False,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    compute: str | None = None,
) -> int:
    dtype = a.dtype
    if torch.is_autocast_enabled("cuda") and torch.float64 not in (dtype, b.dtype):
        dtype = torch.get_autocast_dtype("cuda") if dtype in _FLOATS else dtype
    elif b.dtype is not dtype:
        return _UNKNOWN
    is_training = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
    if torch.compiler.is_compiling():
        if torch._C._are_functorch_transforms_active():  # which hide axes
            return _UNKNOWN
        bias, c = [None if x is None else x.detach() for x in (bias, c)]
        options = activation, gated, compute, dtype, is_training
        return int(_verdict(a.detach(), b.detach(), trans_b, bias, c, *options).shape[0])
    left, right = (a.shape, a.stride()), (b.shape, b.stride())
    terms = None if bias is None else bias.shape, None if c is None else c.shape
    times = _times(a.get_device(), dtype, left, right, trans_b, terms, activation, gated, compute)
    return _judged(times, False, is_training)


def expects_gain(
    a: Tensor,
    b: Any,
    *,
    trans_b: bool = False,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    compute: str | None = None,
) -> bool:
    """Whether `bp.matmul` should beat torch at `a @ b`, or at `a @ b.mT`, with this epilogue.

    It takes account of gradients, of autocast and of `torch.compile`, which can trace it. torch is
    given the same `compute`. The answer is yes for a packed `b`, and otherwise no on the host, for
    mixed types and for a malformed product.
    """
    if not isinstance(b, Tensor):
        return True
    return _expectation(a, b, trans_b, bias, c, activation, gated, compute) == _GAIN


def expects_no_gain(a: Tensor, b: Tensor, **epilogue: Any) -> bool:
    """The opposite, but also no wherever the cost model has nothing to say."""
    return _expectation(a, b, **epilogue) == _NONE
