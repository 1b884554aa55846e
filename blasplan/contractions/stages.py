"""Cutting a contraction into stages, from its subscripts and extents alone.

The extents choose the pairs, and all extents that choose the same share the rest. A pair that only
scales an operand joins the product next to it, and each intermediate gets the order of axes that
suits the stages on both sides.
"""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..core.dtypes import BF16, C64, F16, F32, F64, REAL, DType, promote
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_RANK
from ..core.views import Shape
from ..problem.arguments import Options
from ..problem.problem import Reading
from ..problem.result import compute_mode, result_type
from .ordering import Optimizer, Path, optimizer_of, path_of
from .subscripts import Contraction, parse

T = TypeVar("T")
Operands = tuple[tuple[Shape, str], ...]  # the shape and the dtype's name of each
Pairs = tuple[tuple[int, int], ...]

_SHORT = 16  # an extent that fills no tile


class Request(NamedTuple):
    """What a caller asks for, but for the arrays."""

    subscripts: str | Contraction
    optimize: Optimizer = "auto"
    out_dtype: Any = None
    compute: str | None = None
    planned: Operands = ()  # which a plan's call must have
    repeats: Pairs = ()  # of a plan, or of stand-ins: the operands that begin at one address
    max_workspace: int | None = None


class Stage(NamedTuple):
    """One operand; or two, and perhaps a factor whose labels one of them or the result has.

    `inputs` count through the operands, and on through the results of the stages before.
    """

    inputs: tuple[int, ...]
    contraction: Contraction
    dtype: str = ""
    compute: str = ""
    options: str = ""  # see `as_one`

    @property
    def request(self) -> Request:
        """For this stage on its own."""
        optimize, limit = json.loads(self.options) if self.options else ("auto", None)
        optimize, compute = optimizer_of(optimize), self.compute or None
        return Request(self.contraction, optimize, self.dtype, compute, max_workspace=limit)


def whole_of(stages: Sequence[Stage]) -> Contraction:
    """What the stages do together."""
    terms = {i: x for s in stages for i, x in zip(s.inputs, s.contraction.terms, strict=True)}
    count = len(terms) - len(stages) + 1
    return Contraction(tuple([terms[i] for i in range(count)]), stages[-1].contraction.result)


def as_one(stages: Sequence[Stage], request: Request) -> Stage:
    """All the stages as one that has every operand, for a library to record.

    Its `options` are the request's `optimize` and `max_workspace`, as text that a graph can hold.
    """
    whole, options = whole_of(stages), json.dumps([request.optimize, request.max_workspace])
    inputs = tuple(range(len(whole.terms)))
    return Stage(inputs, whole, stages[-1].dtype, request.compute or "", options)


def through(stages: Sequence[Stage], operands: Sequence[T], do: Callable[[Stage, list[T]], T]) -> T:
    """Do the stages in turn, letting go of each intermediate once it has been used."""
    values = dict(enumerate(operands))
    for number, stage in enumerate(stages, len(operands)):
        values[number] = do(stage, [values.pop(i) for i in stage.inputs])
    return values[number]


def _pairs(whole: Contraction, path: Path) -> list[Stage]:
    """A stage for each pair. An intermediate has first the labels that both of them have."""
    count, stages = len(whole.terms), list[Stage]()
    live = dict(enumerate(whole.terms))

    def join(*inputs: int) -> int:
        terms = tuple([live.pop(i) for i in inputs])
        needed = {*whole.result, *itertools.chain(*live.values())}
        kept = [label for label in dict.fromkeys("".join(terms)) if label in needed]
        kept.sort(key=lambda label: not all(label in term for term in terms))
        result = "".join(kept) if live else whole.result
        if len(result) > MAX_RANK:
            raise UnsupportedError(
                Refusal.LIMIT, f"an intermediate has {len(result)} axes; the limit is {MAX_RANK}"
            )
        live[count + len(stages)] = result
        stages.append(Stage(inputs, Contraction(terms, result)))
        return count + len(stages) - 1

    for positions in path:
        if not positions or len({*positions} & {*range(len(live))}) < len(positions):
            raise ValueError(f"the path has {positions}, when {len(live)} operands are left")
        number = functools.reduce(join, [list(live)[position] for position in sorted(positions)])
        live[number] = live.pop(number)
    if len(live) > 1:
        raise ValueError(f"the path leaves {len(live)} operands; it must end with one")
    if not stages:
        join(0)
    return stages


def _scaled(stage: Stage) -> list[int]:
    """Those of its two operands of which a stage gives just a multiple, element by element."""
    terms, result = stage.contraction
    return [side for side in (0, 1) if {*terms[1 - side]} <= {*terms[side]} == {*result}]


def _with_factors(stages: list[Stage], count: int) -> list[Stage]:
    """Let each scaling join the pair that takes its result, or else the one that feeds it."""
    by_number = dict(enumerate(stages, count))
    for number in list(by_number):
        stage = by_number[number]
        if len(stage.inputs) != 2:
            continue
        labelled = list(zip(stage.inputs, stage.contraction.terms, strict=True))
        for side, source in enumerate(stage.inputs):
            if source not in by_number or len((earlier := by_number[source]).inputs) != 2:
                continue
            inner = list(zip(earlier.inputs, earlier.contraction.terms, strict=True))
            if scaled := _scaled(earlier):
                labelled[side] = inner[scaled[0]]
                labelled.append(inner[1 - scaled[0]])
            elif side in _scaled(stage):
                labelled = [*inner, labelled[1 - side]]
            else:
                continue
            inputs, terms = zip(*labelled, strict=True)
            by_number[number] = Stage(inputs, Contraction(terms, stage.contraction.result))
            del by_number[source]
            break
    numbers = {old: new for new, old in enumerate([*range(count), *by_number])}
    return [x._replace(inputs=tuple([numbers[i] for i in x.inputs])) for x in by_number.values()]


def _awkwardness(contraction: Contraction, units: str) -> int:
    """How far C-contiguous arrays with these labels are from being one batch of matrices."""
    a, b, out = (
        "".join([label for label in term if label not in units])
        for term in (*contraction.terms[:2], contraction.result)
    )
    total = 0
    for x, y, other, weight in (a, b, out, 3), (a, out, b, 1), (b, out, a, 1):
        group = [label for label in x if label in y and label not in other]
        pairs = map("".join, itertools.pairwise(group))
        total += weight * sum([pair not in x or pair not in y for pair in pairs])
    batch = {*a} & {*b} & {*out}
    return total + 4 * sum([term[-1:] in batch for term in (a, b, out)])


def _orders(labels: str, contraction: Contraction, first: str, second: str) -> list[str]:
    """`labels` as a batch of matrices whose rows `first` has, and whose columns `second` has."""
    batch = [x for x in contraction.result if x in labels and x in first and x in second]
    rows, columns = (
        [x for x in dict.fromkeys(term) if x in labels and x not in batch]
        for term in (first, second)
    )
    columns += [x for x in labels if x not in (*batch, *rows, *columns)]
    return ["".join(batch + rows + columns), "".join(batch + columns + rows)]


def _laid_out(stages: list[Stage], count: int, units: str, short: str) -> list[Stage]:
    """From the last stage back, as the result's order is given. The labels `units` do not count,
    and between equally good orders one wins whose rows are not `short`."""

    def demerits(pair: tuple[Contraction, Contraction]) -> tuple[int, bool]:
        total = sum([_awkwardness(x, units) for x in pair])
        return total, total > 0 and pair[0].result.rstrip(units)[-1:] in short

    for number in reversed(range(len(stages))):
        for side, source in enumerate(stages[number].inputs):
            if source < count or side == 2:
                continue
            maker, taker = stages[source - count].contraction, stages[number].contraction
            labels, terms = maker.result, taker.terms
            orders = [labels, *_orders(labels, taker, taker.result, terms[1 - side])]
            orders += _orders(labels, maker, *maker.terms[:2])
            pairs = [
                (
                    maker._replace(result=order),
                    taker._replace(terms=(*terms[:side], order, *terms[side + 1 :])),
                )
                for order in orders
            ]
            maker, taker = min(pairs, key=demerits)
            stages[source - count] = stages[source - count]._replace(contraction=maker)
            stages[number] = stages[number]._replace(contraction=taker)
    return stages


def intermediate_type(operand: DType, result: DType, compute: str) -> DType:
    """What holds numbers made from an operand's, on their way to the result.

    It is as precise as either. It is never float16 unless the sums are, as an intermediate may
    leave that range where the result does not.
    """
    wide = BF16 if operand.bits == 8 else operand
    if result.bits >= 32 and result.kind != "int":
        wide = promote(wide, REAL.get(result, result))
    if compute == "f64":
        return promote(wide, F64)
    return F32 if wide is F16 and compute != "f16" else wide


def _typed(stages: list[Stage], dtypes: Sequence[DType], options: Options) -> list[Stage]:
    """Intermediates have the `intermediate_type`, and are real while they can be."""
    for position, dtype in enumerate(dtypes):
        if dtype.kind == "raw" or (dtype.kind == "int" and (dtype.bits > 8 or len(dtypes) > 2)):
            raise UnsupportedError(
                Refusal.DTYPE, f"operand {position} is {dtype}; convert it to a floating type"
            )
    if options.compute == "fp8":  # a permission, of which no stage makes use
        options = options._replace(compute=None)
    common = functools.reduce(promote, dtypes)
    result = result_type(
        functools.reduce(promote, dtypes[1:] or dtypes), dtypes[0], options.out_dtype
    )
    compute = compute_mode(Reading(0, {}, (), ("N", "N"), {}, {}, (), options), common)
    if len(stages) > 1 and promote(result, F64) is result:
        compute = "f64"
    elif common is F16 and (options.compute == "tf32" or (result is F16 and not options.compute)):
        compute = "tf32"  # float16's digits in float32's range, for products of intermediates
    elif options.compute == "f32":
        common = promote(common, F32)
    real = intermediate_type(REAL.get(common, common), result, compute)
    types, typed = list(dtypes), []
    for stage in stages:
        is_complex = any(types[i].kind == "complex" for i in stage.inputs)
        types.append(promote(real, C64) if is_complex else real)
        typed.append(stage._replace(dtype=types[-1].name, compute=compute))
    return [*typed[:-1], typed[-1]._replace(dtype=result.name)]


@functools.lru_cache(maxsize=1024)
def _along(
    whole: Contraction,
    path: Path,
    units: str,
    short: str,
    dtypes: tuple[DType, ...],
    options: Options,
) -> tuple[Stage, ...]:
    stages = _with_factors(_pairs(whole, path), len(dtypes))
    return tuple(_typed(_laid_out(stages, len(dtypes), units, short), dtypes, options))


@functools.lru_cache(maxsize=1024)
def stages_of(
    subscripts: str | Contraction,
    optimize: Optimizer,
    shapes: tuple[Shape, ...],
    dtypes: tuple[DType, ...],
    options: Options,
) -> tuple[Stage, ...]:
    whole = parse(subscripts, shapes) if isinstance(subscripts, str) else subscripts
    extents = whole.extents(shapes)
    units, short = ("".join([x for x, n in extents.items() if n <= most]) for most in (1, _SHORT))
    return _along(whole, path_of(whole, extents, optimize), units, short, dtypes, options)
