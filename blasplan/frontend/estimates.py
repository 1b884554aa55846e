"""What a product would cost on a GPU, by the planner's cost model: here, and in torch.

torch is taken to copy what cuBLAS cannot stride over, make one call, and run a kernel for each part
of the epilogue. Inductor also pads unaligned operands, and fuses the epilogue into its neighbours.
In an einsum torch is taken to follow our order, with one `bmm` for each pair.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..contractions.compiled import Task, grams_among, result_of, schedule_of
from ..contractions.reading import stages_for
from ..contractions.stages import Pairs, Request, Stage, through
from ..contractions.subscripts import parse
from ..core.dtypes import BY_NAME, DType
from ..core.errors import UnsupportedError
from ..core.limits import ALIGNMENT, MAX_SIDE
from ..core.views import Layout, Shape, View, coalesce, round_up
from ..engines import engine_for
from ..kernels.common.kernel import memory_time
from ..operands.spec import Spec
from ..plan.cache import problem_of
from ..plan.estimates import ModelEngine, estimate, likely_steps
from ..planner.families import fixed_members, lengthened
from ..planner.planning import Choice
from ..problem.problem import Problem
from ..problem.roles import EINSUM_SLOTS
from ..runtime import _call
from ..runtime._signature import longest_like
from ..steps.machine import Machine
from ..steps.step import time_of

__all__ = [
    "LAUNCH", "Machine", "Times", "machine_of", "memory_time", "of_call", "of_contraction",
    "of_product", "speed",
]  # fmt: skip

Strided = tuple[Shape, Any]  # an array's shape, and its strides or None for C order

LAUNCH = Machine(True).launch  # microseconds that one more kernel adds
_TYPES = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
_MISTAKES = ValueError, TypeError, UnsupportedError  # which torch may report in its own way


class Times(NamedTuple):
    """Estimates for the forward product and its epilogue, in microseconds of the device."""

    ours: float
    eager: float
    compiled: float
    aux: float  # what training adds to ours, where an activation's input has to be kept
    steps: int  # of ours
    kernels: int  # of eager torch


def machine_of(device: int) -> Machine:
    """`device` is a GPU's ordinal, or -1 for the host."""
    return engine_for(device).machine


def speed(device: int) -> float:
    """A GPU's arithmetic, against an H100's. It is 0 for the host, where nothing is estimated."""
    machine = machine_of(device)
    return machine.speed if machine.is_gpu else 0


def of_product(
    device: int,
    dtype: str,
    arrays: Sequence[Any],
    is_transposed: bool,
    activation: str | None,
    gated: bool,
    compute: str | None,
    repeats: Pairs = (),
) -> Times | None:
    """`arrays` are a, b or its transpose, c and bias: each a shape and its strides, or None.

    `repeats` has the positions of each pair of them that begin at one address.
    The answer is None on the host, and for a product that is empty or malformed.
    """
    machine, (a, b, *terms) = machine_of(device), arrays
    if not machine.is_gpu or dtype not in _TYPES or 0 in (*a[0], *b[0]):
        return None
    if is_transposed:
        b = tuple([(*x[:-2], *x[:-3:-1]) for x in b])
    try:
        c, bias = (None if x is None else Spec(tuple(x[0]), dtype) for x in terms)
        options = {"activation": activation, "gated": gated, "compute": compute}
        problem = _problem(a, b, dtype, (0, 1) in repeats, c=c, bias=bias, **options)
        return _product_times(next(fixed_members(problem)), machine)
    except _MISTAKES:
        return None


def of_call(call: _call.Call, machine: Machine, is_torchs: bool = False) -> float:
    """Of a call on specs, or of torch's one call of cuBLAS for it. Infinity if it is refused."""
    try:
        problem = next(fixed_members(problem_of(call)))
        return estimate(problem, machine, Choice("direct" if is_torchs else None))
    except _MISTAKES:
        return math.inf


def of_contraction(
    device: int,
    dtype: str,
    operands: Sequence[Strided],
    subscripts: str,
    compute: str | None,
    repeats: Pairs = (),
) -> Times | None:
    machine, shapes = machine_of(device), [tuple(shape) for shape, _ in operands]
    if not machine.is_gpu or dtype not in _TYPES or len(operands) > len(EINSUM_SLOTS):
        return None
    if any(0 in shape for shape in shapes):
        return None
    alike = []  # lengths that are alike share an answer, as planning takes hundreds of calls' time
    for shape, (_, strides) in zip(shapes, operands, strict=True):
        steps = tuple([s * (n > 1) for n, s in zip(shape, strides, strict=True)])
        layout = Layout(BY_NAME[dtype], shape, steps)
        alike.append(lengthened(layout, lambda n: n if n <= MAX_SIDE else longest_like(n)))
    try:
        parse(subscripts, shapes)
        request = Request(subscripts, compute=compute, repeats=repeats)
        return _contraction_times(machine, request, tuple(alike))
    except _MISTAKES:
        return None


def _pass_time(elements: int, dtype: DType, machine: Machine) -> float:
    """Of one elementwise kernel that moves so many."""
    return memory_time(dtype.nbytes(elements), machine)


def _problem(
    a: Strided, b: Strided, dtype: str, is_repeated: bool = False, **arguments: Any
) -> Problem:
    left, right = (Spec(x, dtype, strides=strides, device="cpu") for x, strides in (a, b))
    return problem_of(_call.read(left, right, arguments, is_repeated))


def _as_batch(x: Layout, batch: Shape) -> tuple[Strided, int]:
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


def _padded(x: Strided, dtype: DType) -> Strided:
    """An operand as Inductor pads it. The result stays padded, as its readers are compiled too."""
    (shape, strides), unit = x, ALIGNMENT // dtype.nbytes(1)
    wider = (*shape[:-2], *[round_up(extent, unit) for extent in shape[-2:]])
    return wider, strides if wider == shape else None


@functools.lru_cache(maxsize=1024)
def _product_times(problem: Problem, machine: Machine) -> Times:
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
        return sum([_pass_time(n, dtype, machine) for n in counts])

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
        return _pass_time(sum(map(size, arrays)), dtype, machine)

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
    problem = _problem(operands[0], operands[1], dtype.name, compute=stage.compute)
    return [*kernels, estimate(problem, machine, Choice("direct"))]


@functools.lru_cache(maxsize=1024)
def _contraction_times(machine: Machine, request: Request, layouts: tuple[Layout, ...]) -> Times:
    kernels = []

    def add(stage: Stage, inputs: list[Layout]) -> Layout:
        kernels.extend(_torch_kernels(stage, inputs, machine))
        return result_of(stage, inputs)

    stages = stages_for(request, layouts)
    through(stages, layouts, add)
    task = Task(0, stages, layouts, grams=grams_among(request.repeats, stages, layouts))
    steps = schedule_of(task, ModelEngine(machine))[0].steps
    return Times(time_of(steps, machine), sum(kernels), sum(kernels), 0, len(steps), len(kernels))
