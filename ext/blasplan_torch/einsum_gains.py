"""Whether blasplan is likely to beat `torch.einsum`, in the terms of `gains`.

torch is taken to follow the same order. For each pair it copies the operands that are no batch of
matrices, and calls `bmm`. Its result has whatever strides that leaves.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

import blasplan as bp
from blasplan.contractions.calls import stages_for
from blasplan.contractions.compiled import OPERAND_SLOTS, Task, dense_layout, schedule_of
from blasplan.contractions.stages import Request, Stage, through
from blasplan.contractions.subscripts import parse
from blasplan.core.dtypes import BY_NAME
from blasplan.core.limits import MAX_SIDE
from blasplan.core.views import Layout, Shape
from blasplan.plan.estimates import _Model, estimate
from blasplan.planner.families import _lengthened
from blasplan.planner.planning import Choice
from blasplan.runtime._signature import longest_like
from blasplan.steps.cost import LAUNCH, Machine
from blasplan.steps.steps import time_of

from . import gains
from .dtypes import NAMES


def _strides_of(x: Layout, term: str, groups: Sequence[str]) -> Shape | None:
    """One for each group of labels, if `x` is a batch of matrices that cuBLAS can read."""
    merged = []
    for group in groups:
        axes = [term.index(label) for label in group if x.shape[term.index(label)] > 1]
        if any(x.strides[i] != x.strides[j] * x.shape[j] for i, j in itertools.pairwise(axes)):
            return None
        merged.append(x.strides[axes[-1]] if axes else 0)
    return tuple(merged) if 1 in merged[1:] else None


def _torch_kernels(stage: Stage, inputs: list[Layout], machine: Machine) -> list[float]:
    terms, result = stage.contraction
    extents, dtype = stage.contraction.extents([x.shape for x in inputs]), inputs[0].dtype

    def size(labels: str) -> int:
        return math.prod([extents[label] for label in {*labels}])

    def sweep(*arrays: str) -> float:
        return LAUNCH + 1.25 * dtype.nbytes(sum(map(size, arrays))) / machine.bandwidth

    if len(terms) == 1:
        return [sweep(terms[0], result)] * (size(terms[0]) > size(result))
    a, b, *factor = terms
    summed = "".join([label for label in dict.fromkeys(a) if label in b and label not in result])
    if not summed:
        return [sweep(*terms, result)]
    batch, rows, columns = (
        "".join([label for label in result if (label in a, label in b) == places])
        for places in ((True, True), (True, False), (False, True))
    )
    kernels = [sweep(*[min(a, b, result, key=size)] * 2)] * len(factor)
    operands = []
    for x, term, groups in zip(
        inputs, terms, ((batch, rows, summed), (batch, summed, columns)), strict=False
    ):
        operands.append((tuple(map(size, groups)), strides := _strides_of(x, term, groups)))
        kernels += [sweep(term, term)] * (strides is None)
    problem = gains._problem(operands[0], operands[1], dtype.name, compute=stage.compute)
    return [*kernels, estimate(problem, machine, Choice("direct"))]


@functools.lru_cache(maxsize=1024)
def _times(
    machine: Machine,
    subscripts: str,
    dtype: torch.dtype,
    operands: tuple[tuple[Shape, Shape], ...],
    compute: str | None,
) -> gains.Times | None:
    if not machine.is_gpu or dtype not in gains._TYPES or len(operands) > len(OPERAND_SLOTS):
        return None
    if any(0 in shape for shape, _ in operands):
        return None
    layouts = [
        Layout(
            BY_NAME[NAMES[dtype]],
            tuple(shape),
            tuple([s * (n > 1) for n, s in zip(shape, x, strict=True)]),
        )
        for shape, x in operands
    ]
    # Lengths that are alike share an answer, as planning takes as long as hundreds of calls.
    alike = [_lengthened(x, lambda n: n if n <= MAX_SIDE else longest_like(n)) for x in layouts]
    try:
        parse(subscripts, [x.shape for x in layouts])
        return _family_times(machine, Request(subscripts, compute=compute), tuple(alike))
    except (ValueError, TypeError, bp.UnsupportedError):  # which torch may report in its own way
        return None


@functools.lru_cache(maxsize=1024)
def _family_times(machine: Machine, request: Request, layouts: tuple[Layout, ...]) -> gains.Times:
    kernels = []

    def add(stage: Stage, inputs: list[Layout]) -> Layout:
        kernels.extend(_torch_kernels(stage, inputs, machine))
        return dense_layout(stage.contraction.result_shape([x.shape for x in inputs]), stage.dtype)

    stages = stages_for(request, layouts)
    through(stages, layouts, add)
    steps = schedule_of(Task(0, stages, layouts), _Model(machine))[0].steps
    return gains.Times(
        time_of(steps, machine), sum(kernels), sum(kernels), 0, len(steps), len(kernels)
    )


@torch.library.custom_op("blasplan::einsum_verdict", mutates_args=())
def _verdict(
    subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str | None
) -> Tensor:
    """An answer for the compiler, which reads it from the length and then drops the call."""
    return operands[0].new_empty(0)


@_verdict.register_fake
def _(subscripts: str, operands: list[Tensor], dtype: torch.dtype, compute: str | None) -> Tensor:
    first = operands[0]
    layouts = tuple([(gains._numbers(x.shape), gains._numbers(x.stride())) for x in operands])
    machine = gains.machine_of(first.device.index if first.is_cuda else -1)
    times = _times(machine, subscripts, dtype, layouts, compute)
    return first.new_empty(int(times is not None and times.favour_us(True, False)))


def einsum_gains(subscripts: str, *operands: Tensor, compute: str | None = None) -> bool:
    """Whether `bp.einsum` should beat `torch.einsum`. `torch.compile` can trace this.

    The answer is no on the host, for mixed types, for one operand, of which torch may give a view,
    and for subscripts that `bp.einsum` would refuse.
    """
    if len(operands) < 2 or any(x.device != operands[0].device for x in operands):
        return False
    dtype, *others = [x.dtype for x in operands]
    if torch.is_autocast_enabled("cuda") and {dtype, *others} <= {*gains._FLOATS[:3]}:
        dtype = torch.get_autocast_dtype("cuda")
    elif any(other is not dtype for other in others):
        return False
    if torch.compiler.is_compiling():
        return bool(_verdict(subscripts, [x.detach() for x in operands], dtype, compute).shape[0])
    is_training = any(x.requires_grad for x in operands) and torch.is_grad_enabled()
    layouts = tuple([(x.shape, x.stride()) for x in operands])
    machine = gains.machine_of(operands[0].get_device())
    times = _times(machine, subscripts, dtype, layouts, compute)
    return times is not None and times.favour_us(False, is_training)
