"""Whether blasplan is likely to beat torch at a product, by the planner's own cost model.

torch is taken to copy what cuBLAS cannot stride over, make one call, and run a kernel for each part
of the epilogue. Inductor also pads unaligned operands, and fuses the epilogue into its neighbours.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import blasplan as bp
from blasplan.core.dtypes import DType
from blasplan.core.limits import ALIGNMENT
from blasplan.core.views import Layout, Shape, View, coalesce, round_up
from blasplan.engines import engine_for
from blasplan.plan.cache import problem_of
from blasplan.plan.estimates import estimate, likely_steps
from blasplan.planner.families import fixed_members
from blasplan.planner.planning import Choice
from blasplan.problem.problem import Problem
from blasplan.runtime import _call
from blasplan.steps.cost import LAUNCH, Machine
from blasplan.steps.steps import time_of

from .dtypes import NAMES

_MARGIN = 1.08  # the cost model cannot tell closer times apart
# In microseconds of the host:
_OPERATION = 7.0  # one kernel of torch's, or one step of ours
_PYTHON_NODE = 25.0  # what our autograd node takes beyond a native one
_OPERATOR = 20.0  # what our operator takes in a compiled graph, beyond a call of cuBLAS
_UNKNOWN_LENGTH = 1024  # stands for an extent that depends on data
_UNKNOWN, _NONE, _GAIN = range(3)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TYPES = (*_FLOATS, torch.complex64, torch.complex128)


class Times(NamedTuple):
    """Estimates for the forward product and its epilogue, in microseconds of the device."""

    ours: float
    eager: float
    compiled: float
    aux: float  # what training adds to ours, where an activation's input has to be kept
    steps: int  # of ours
    kernels: int  # of eager torch

    def favour_us(self, is_compiled: bool, is_training: bool) -> bool:
        """A model is bound by the host or by the device, so both must be no worse."""
        ours = self.ours + self.aux * is_training
        if is_compiled:
            return _MARGIN * ours + _OPERATOR < self.compiled
        spared = _OPERATION * (self.kernels - self.steps)
        spared = 2 * spared - _PYTHON_NODE if is_training else spared
        if spared > 0:
            return ours <= self.eager
        return _MARGIN * ours - spared + LAUNCH < self.eager


def machine_of(device: int) -> Machine:
    return engine_for(device).machine


def _problem(a: tuple[Shape, Any], b: tuple[Shape, Any], dtype: str, **arguments: Any) -> Problem:
    left, right = (bp.Spec(x, dtype, strides=strides, device="cpu") for x, strides in (a, b))
    return problem_of(_call.read(left, right, arguments))


def _as_batch(x: Layout, batch: Shape) -> tuple[tuple[Shape, Any], int]:
    """An operand as `torch.bmm` is given it, and the elements that are copied for that."""
    strides = (0,) * (len(batch) + 2 - len(x.shape)) + x.strides
    count, matrix = math.prod(batch), x.shape[-2:]
    merged, views = coalesce((*batch, *matrix), {"x": View("", x.dtype, strides)}, 2, "x")
    if len(merged) <= 3 and (1 in strides[-2:] or matrix == (1, 1)):
        return ((count, *matrix), (0, *views["x"].strides)[-3:]), 0
    return ((count, *matrix), None), count * math.prod(matrix)


def _torch_operands(a: Layout, b: Layout) -> tuple[Any, Any, int]:
    """The operands of torch's one call, and the elements that it copies first."""
    if len(a.shape) == 1:
        a = a._replace(shape=(1, *a.shape), strides=(0, *a.strides))
    if len(b.shape) == 1:
        b = b._replace(shape=(*b.shape, 1), strides=(*b.strides, 0))
    if len(b.shape) == 2:  # the batch of `a` becomes more rows
        rows, views = coalesce(a.shape, {"x": View("", a.dtype, a.strides)}, 1, "x")
        if len(rows) <= 2:
            a = a._replace(shape=(1, *rows)[-2:], strides=(0, *views["x"].strides)[-2:])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (left, first), (right, second) = _as_batch(a, batch), _as_batch(b, batch)
    return left, right, first + second


def _padded(x: tuple[Shape, Any], dtype: DType) -> tuple[Shape, Any]:
    """An operand as Inductor pads it. The result stays padded, as its readers are compiled too."""
    (shape, strides), unit = x, ALIGNMENT // dtype.nbytes(1)
    wider = (*shape[:-2], *[round_up(extent, unit) for extent in shape[-2:]])
    return wider, strides if wider == shape else None


@functools.lru_cache(maxsize=1024)
def _family_times(problem: Problem, machine: Machine) -> Times:
    arrays, options, dtype = dict(problem.arrays), problem.options, problem.a.dtype
    left, right, copied = _torch_operands(arrays["a"], arrays["b"])
    bare = _problem(left, right, dtype.name, compute=options.compute)
    call = estimate(bare, machine, Choice("direct"))
    wider = _padded(left, dtype), _padded(right, dtype)
    padded = _problem(*wider, dtype.name, compute=options.compute)
    padding = [
        2 * math.prod(x[0]) for x, y in zip(wider, (left, right), strict=True) if x[0] != y[0]
    ]

    # The elements that each of torch's other kernels moves. `addmm` takes a bias with it.
    size = math.prod(problem.out.shape)
    copies = [2 * copied] * (copied > 0)
    epilogue = [2 * size] * (options.activation is not None) + [3 * size] * options.gated
    epilogue += [3 * size] * ("c" in arrays)
    epilogue += [2 * size] * ("bias" in arrays and len(problem.b.shape) != 2)

    def sweeps(counts: list[int]) -> float:
        return sum([LAUNCH + 1.25 * dtype.nbytes(n) / machine.bandwidth for n in counts])

    steps = likely_steps(problem, machine)
    return Times(
        time_of(steps, machine),
        call + sweeps(copies + epilogue),
        min(call, estimate(padded, machine, Choice("direct")) + sweeps(padding))
        + sweeps(copies + [3 * size] * options.gated),
        dtype.nbytes(size << options.gated) / machine.bandwidth if options.activation else 0,
        len(steps),
        1 + len(copies + epilogue),
    )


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
    machine = machine_of(device)
    if not machine.is_gpu or dtype not in _TYPES or 0 in (*a[0], *b[0]):
        return None
    if trans_b:
        b = (*b[0][:-2], *b[0][:-3:-1]), (*b[1][:-2], *b[1][:-3:-1])
    name = NAMES[dtype]
    bias, c = (None if x is None else bp.Spec(tuple(x), name) for x in terms)
    options = {"activation": activation, "gated": gated, "compute": compute}
    try:
        problem = _problem(a, b, name, bias=bias, c=c, **options)
        return _family_times(next(fixed_members(problem)), machine)
    except (ValueError, TypeError, bp.UnsupportedError):  # which torch may report in its own way
        return None


def _judged(times: Times | None, is_compiled: bool, is_training: bool) -> int:
    return (
        _UNKNOWN if times is None else _GAIN if times.favour_us(is_compiled, is_training) else _NONE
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
