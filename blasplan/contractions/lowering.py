"""The ways to do one stage, each as passes around a `Product` that the planner solves.

Every view here lies over all the stage's axes. So a repeated label is a sum of strides, and a label
that an array lacks is a stride of 0.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..core.dtypes import F16, REAL, DType, promote
from ..core.errors import UnsupportedError
from ..core.limits import MAX_EXTENT
from ..core.views import M, Shape, View, Views, memory_order, scratch_view
from ..kernels import passes
from ..kernels.common.kernel import memory_time, traffic
from ..products.product import Product, accumulator, input_types
from ..products.proposal import Proposal
from ..steps.machine import Machine
from ..steps.schedule import Builder, scratch_of
from ..steps.step import Step, time_of
from .estimates import Roofline, boxes_time, size_of, sweep_time
from .families import by_family, searched
from .stages import intermediate_type
from .sweeps import WORTH_COMPILING, boxed, multiplied, suits_boxes, summed
from .target import Target

Run = list[int]  # axes, slowest first, that every view steps over as over one

# A candidate is priced if this part of its rough time would still save so many microseconds.
_OPTIMISM, _LEAST_GAIN = 0.95, 0.5
_BRIEF = 12  # microseconds
# The operands that are copied, and whether the result is.
_CHOICES = list(itertools.product(("", "a", "b", "ab"), (False, True)))


class Way(NamedTuple):
    before: list[Step]
    product: Product | None
    after: list[Step]
    staged: Sequence[View] = ()  # its copies of operands and of the result


class Candidate(NamedTuple):
    """A way that is yet to be built."""

    time: float  # roughly
    build: Callable[[], Way]


def _may_beat(time: float, best: float) -> bool:
    return _OPTIMISM * time + _LEAST_GAIN < best


def _runs(shape: Shape, axes: Sequence[int], views: Sequence[View]) -> list[Run]:
    """The fewest runs that cover these axes, longest first."""
    if len(axes) < 2:
        return [list(axes)] * len(axes)
    runs: list[Run] = []
    for axis in sorted(axes, key=lambda axis: [-abs(view.strides[axis]) for view in views]):
        if (
            runs
            and all(x.strides[runs[-1][-1]] == x.strides[axis] * shape[axis] for x in views)
            and _length(shape, runs[-1]) * shape[axis] <= MAX_EXTENT
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return sorted(runs, key=lambda run: -_length(shape, run))


def _length(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod([shape[axis] for axis in axes])


def _sides(shape: Shape, axes: Sequence[int], views: Sequence[View]) -> list[Run]:
    """The runs that are worth trying as a side of the matrices: the longest, and dense ones."""
    longest, *others = _runs(shape, axes, views) or [[]]
    return [longest, *(run for run in others if any(x.strides[run[-1]] == 1 for x in views))]


def _ordered(axes: Sequence[int], view: View) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(view.strides[axis]))


def _innermost(view: View) -> int | None:
    return next(reversed(memory_order(view)), None)


class _Sweep(NamedTuple):
    """The product of some views, or one view's sum over some axes."""

    sources: list[View]
    target: Target
    axes: Sequence[int] = ()

    def time(self, shape: Shape, machine: Machine) -> float:
        return sweep_time(shape, self.sources[0], self.target.out, machine)

    def steps(self, shape: Shape, machine: Machine) -> list[Step]:
        if self.axes:
            return summed(shape, self.sources[0], self.axes, self.target, machine)
        return multiplied(shape, self.sources, self.target, machine)


class _Pair:
    """Two operands, and the parts that the axes play between them."""

    def __init__(
        self, shape: Shape, a: View, b: View, target: Target, compute: str, machine: Machine
    ) -> None:
        self.shape, self.operands, self.out = shape, {"a": a, "b": b}, target.out
        self.target, self.compute, self.machine = target, compute, machine
        kept = memory_order(self.out)
        self.summed = [axis for axis in range(len(shape)) if axis not in kept]
        self.free = {
            role: [axis for axis in kept if x.strides[axis] and not y.strides[axis]]
            for role, x, y in (("a", a, b), ("b", b, a))
        }
        self.batch = [axis for axis in kept if axis not in self.free["a"] + self.free["b"]]
        self.sizes = {"a": size_of(shape, a), "b": size_of(shape, b)}
        self.sizes["out"] = size_of(shape, self.out)
        self.roofline = Roofline(self._inputs(a.dtype, b.dtype)[0], compute, machine)

    def _inputs(self, a: DType, b: DType) -> tuple[DType, DType]:
        return input_types(a, b, self.compute, self.machine.has("fp8"))

    def _copy(self, role: str, terms: list[int], rows: View, factor: View | None) -> _Sweep:
        """An operand as a dense batch of matrices, scaled on the way if there is a factor."""
        source, free = self.operands[role], _ordered(self.free[role], rows)
        sources = [source, factor] if factor else [source]
        dtype = self._inputs(*[x.dtype for x in self.operands.values()])[role == "b"]
        dtype = dtype if source.dtype in REAL else REAL.get(dtype, dtype)
        if factor:
            dtype = intermediate_type(promote(dtype, factor.dtype), self.out.dtype, self.compute)
        batch = [axis for axis in self.batch if any(x.strides[axis] for x in sources)]
        sides = terms + free if _innermost(source) in free else free + terms
        copy = scratch_view(f"copy of {source.slot}", dtype, self.shape, batch + sides)
        return _Sweep(sources, Target(copy))

    def _staged_result(self, views: Views, dtype: DType, terms: Sequence[int] = ()) -> View:
        rows, columns = (_ordered(self.free[role], views[role]) for role in "ab")
        sides = columns + rows if _innermost(self.out) in rows else rows + columns
        label = "partial products" if terms else "product"
        return scratch_view(label, dtype, self.shape, [*terms, *self.batch, *sides])

    def _product(
        self, views: Views, target: Target, rows: Run, columns: Run, terms: Run
    ) -> Product:
        if "alpha" not in target.loads:  # in that role, cuBLASLt too takes a factor of one number
            views = {"alpha" if role == "factor" else role: x for role, x in views.items()}
        factors, views = views.keys() & {"alpha", "factor"}, views | {"out": target.out}
        views |= target.loads
        sides = rows, columns, terms
        batch = [axis for axis in range(len(self.shape)) if axis not in rows + columns + terms]
        shape = (*[self.shape[axis] for axis in batch], *[_length(self.shape, x) for x in sides])
        axes = [*batch, *[run[-1] if run else -1 for run in sides]]
        views = {role: x.restride((*x.strides, 0)).pick(axes) for role, x in views.items()}
        a, b, out = views["a"].dtype, views["b"].dtype, views["out"]
        sums = accumulator(self.compute, passes.math_type(a, b))
        epilogue = target.epilogue(passes.math_type(sums, out.dtype), factors)
        inputs = self._inputs(a, b)
        compute = "f32" if self.compute == "tf32" and inputs[0].bits < 32 else self.compute
        return Product(shape, views, epilogue, compute, inputs, may_unfuse=self.machine.is_gpu)

    def _time(self, views: Views, out: View, rows: Run, columns: Run, terms: Run) -> float:
        """Roughly, of the product alone."""
        shape, machine, a, b = self.shape, self.machine, views["a"], views["b"]
        batch = [axis for axis in range(len(shape)) if axis not in rows + columns + terms]
        preparing = machine.launch * (len(_runs(shape, batch, (a, b, out))) > 1)
        size, scattered = 0, 0
        for x, *sides in (a, rows, terms), (b, columns, terms), (out, rows, columns):
            size += (own := size_of(shape, x))
            strides = [x.strides[run[-1]] for run in sides if run]
            if len(strides) == 2 and 1 not in strides:
                preparing += memory_time(2 * own, machine)
            scattered += own * (bool(strides) and any(x.strides[axis] == 1 for axis in batch))
        counts = [_length(shape, axes) for axes in (batch, rows, columns, terms)]
        return self.roofline.time(*counts, size, preparing) + 2 * scattered / machine.bandwidth

    def _way(
        self, before: list[_Sweep], product: Callable[[], Product], after: list[_Sweep]
    ) -> Way:
        first, last = (
            [step for x in sweeps for step in x.steps(self.shape, self.machine)]
            for sweeps in (before, after)
        )
        staged = [*[x.target.out for x in before], *[x.sources[0] for x in after]]
        return Way(first, product().coalesced().row_major(), last, staged)

    def _over(self, before: list[_Sweep], views: Views, is_staged: bool) -> Iterator[Candidate]:
        """With these operands. Terms that make no single run are multiplied as a batch."""
        shape, out = self.shape, self.out
        read = [view for role, view in views.items() if role != "factor"]
        for terms in _sides(shape, self.summed, read):
            rest = [axis for axis in self.summed if axis not in terms]
            target, after, given = self.target, [], dict(views)
            wide = passes.math_type(out.dtype, *[view.dtype for view in views.values()])
            if rest:
                if is_staged:
                    return
                target = Target(self._staged_result(views, wide, rest))
                after = [_Sweep([target.out], self.target, rest)]
            elif is_staged:
                factors = [given.pop("factor")] if "factor" in views else []
                is_scaled = bool(factors) or not target.is_plain
                is_narrow = out.dtype.is_fp8 or (is_scaled and out.dtype is F16)
                target = Target(self._staged_result(views, wide if is_narrow else out.dtype))
                after = [_Sweep([target.out, *factors], self.target)]
            sweeping = sum([x.time(shape, self.machine) for x in before + after])
            results = [target.out, *target.loads.values()]
            weight = given.get("weight")
            for rows, columns in itertools.product(*[
                _sides(
                    shape,
                    [axis for axis in self.free[role] if not (weight and weight.strides[axis])],
                    results + [given[name] for name in (role, "factor") if name in given],
                )
                for role in "ab"
            ]):  # fmt: skip
                time = sweeping + self._time(given, target.out, rows, columns, terms)
                product = partial(self._product, given, target, rows, columns, terms)
                yield Candidate(time, partial(self._way, before, product, after))

    def _is_tidy(self) -> bool:
        """Whether all three are batches of matrices already, so that no copy could help."""
        a, b, out = *self.operands.values(), self.out
        results = [out, *self.target.loads.values()]
        sides = [(self.free[role], [x, *results]) for role, x in self.operands.items()]
        sides.append((self.summed, [a, b]))
        return all(len(_runs(self.shape, axes, views)) <= 1 for axes, views in sides) and all(
            _innermost(x) not in self.batch for x in (a, b, out)
        )

    def candidates(self, factor: View | None = None, place: str = "") -> Iterator[Candidate]:
        """`place` is the operand whose copy takes the factor, or else its role in the product.

        Copies are not considered if they alone would lose to a candidate that has fewer.
        """
        operands, sizes, best = self.operands, self.sizes, math.inf
        larger = max("ab", key=lambda role: sizes[role] // operands[role].dtype.nbytes(1))
        least = self.roofline.least(math.prod(self.shape), sum(sizes.values()))
        choices = [(place * (place in operands), False)] if self._is_tidy() else _CHOICES
        for copied, is_staged in choices:
            if (place in operands and place not in copied) or (place == "weight" and copied):
                continue
            moved = [*copied, *["out"] * is_staged]
            sweeping = sum([memory_time(2 * sizes[role], self.machine) for role in moved])
            if _OPTIMISM * (least + sweeping) > best:
                continue
            terms = _ordered(self.summed, operands[{"a": "b", "b": "a"}.get(copied, larger)])
            copies = {
                role: self._copy(
                    role,
                    terms,
                    operands[role] if is_staged else self.out,
                    factor if role == place else None,
                )
                for role in copied
            }
            views = operands | {role: copy.target.out for role, copy in copies.items()}
            if factor and place not in operands:
                views[place] = factor
            for candidate in self._over(list(copies.values()), views, is_staged):
                best = min(best, candidate.time)
                yield candidate


def _covers(view: View, factor: View) -> bool:
    return all(own or not other for own, other in zip(view.strides, factor.strides, strict=True))


def _following(
    before: list[Step], staged: list[View], axes: list[int], then: Candidate, machine: Machine
) -> Candidate:
    """`axes` has the axis of `then` for each of `staged`, or -1."""

    def build() -> Way:
        way = then.build()
        own = [x.restride((*x.strides, 0)).pick(axes) for x in way.staged]
        return way._replace(before=before + way.before, staged=staged + own)

    return Candidate(time_of(before, machine) + then.time, build)


def candidates(
    shape: Shape, inputs: Sequence[View], target: Target, compute: str, machine: Machine
) -> list[Candidate]:
    """No extent of `shape` is 0 or 1, and the axes that the target lacks are summed."""
    out = target.out
    lost = [axis for axis in range(len(shape)) if not out.strides[axis]]
    if len(inputs) == 1:
        return [
            Candidate(0, lambda: Way(summed(shape, inputs[0], lost, target, machine), None, []))
        ]
    inputs, before, staged = list(inputs), list[Step](), list[View]()
    for position, x in enumerate(inputs):  # what one operand alone has is summed ahead
        others = inputs[:position] + inputs[position + 1 :]
        own = [axis for axis in lost if not any(y.strides[axis] for y in others)]
        if own and x.dtype.bits > 8:
            order = [axis for axis in memory_order(x) if axis not in own]
            dtype = intermediate_type(x.dtype, out.dtype, compute)
            inputs[position] = scratch_view(f"sum of {x.slot}", dtype, shape, order)
            before += summed(shape, x, own, Target(inputs[position]), machine)
            staged.append(inputs[position])
            lost = [axis for axis in lost if axis not in own]
    if not lost:
        way = Way(before + multiplied(shape, inputs, target, machine), None, [], staged)
        return [Candidate(0, lambda: way)]
    if not before:
        return list(_products(shape, inputs, target, compute, machine))
    axes = sorted(lost + memory_order(out))
    places = [axes.index(axis) if axis in axes else -1 for axis in range(len(shape))]
    shape, target = tuple([shape[axis] for axis in axes]), target.map(lambda x: x.pick(axes))
    found = _products(shape, [x.pick(axes) for x in inputs], target, compute, machine)
    return [_following(before, staged, places, x, machine) for x in found]


def _products(
    shape: Shape, inputs: Sequence[View], target: Target, compute: str, machine: Machine
) -> Iterator[Candidate]:
    """Of two operands and perhaps a factor, with a sum."""
    (a, b, *factors), out = inputs, target.out
    if suits_boxes(shape, inputs, out, machine):
        wide = passes.math_type(*[x.dtype for x in (*inputs, out)])
        wide = promote(wide, accumulator(compute, wide))
        yield Candidate(
            boxes_time(shape, [*inputs, out], wide, machine),
            lambda: Way(boxed(shape, inputs, target, wide, machine), None, []),
        )
    pair = _Pair(shape, a, b, target, compute, machine)
    if not factors:
        yield from pair.candidates()
    for factor in factors:
        places = [role for role, x in (("factor", out), ("a", a), ("b", b)) if _covers(x, factor)]
        if places and "factor" not in places and machine.is_gpu:
            places.insert(0, "weight")
        for place in places:
            yield from pair.candidates(factor, place)
        if not places:  # an operand has stride 0 along an axis of the factor
            order = [*dict.fromkeys(memory_order(a) + memory_order(factor))]
            dtype = intermediate_type(promote(a.dtype, factor.dtype), out.dtype, compute)
            both = scratch_view(f"scaled {a.slot}", dtype, shape, order)
            before = multiplied(shape, [a, factor], Target(both), machine)
            for x in candidates(shape, [both, b], target, compute, machine):
                yield _following(before, [both], [*range(len(shape))], x, machine)


def sharing(found: list[Candidate], machine: Machine) -> list[Candidate]:
    """Those of a stage that is a Gram product. The host takes one that is exactly symmetric."""
    every, exact = [], []
    for time, build in found:
        way = build()
        if (p := way.product) and "weight" not in p.views:
            way = way._replace(product=(p := p._replace(shares_operands=True)))
        if p and p.is_gram:  # of which half may do
            exact.append(Candidate(time / 2, way._replace))
        else:
            every.append(Candidate(time, way._replace))
    return exact + every if machine.is_gpu else exact or every


def _scattering(p: Product, machine: Machine) -> float:
    """The time that is lost where neighbours in memory belong to different matrices."""
    apart = {role: x for role, x in p.views.items() if 1 in x.strides[:M] and any(x.strides[M:])}
    return 2 * traffic(p.shape, apart) / machine.bandwidth


def _is_brief(p: Product, time: float) -> bool:
    return time < _BRIEF and not p.shares_operands and traffic(p.shape, p.views) < WORTH_COMPILING


def _proposal_for(way: Way, time: float, machine: Machine) -> Proposal:
    """For a brief way, the rough `time` stands as its cost."""
    p, core = way.product, None
    if p and _is_brief(p, time):
        core, cost = by_family(p, time, machine), time
    else:
        cost = time_of(way.before + way.after, machine)
        if p:
            cost += (core := searched(p, machine)).cost + _scattering(p, machine)

    def build(builder: Builder) -> None:
        builder.reserve(scratch_of(way.before + way.after))
        builder.add(*way.before)
        if core:
            builder.attempt(core.build)
        builder.add(*way.after)

    return Proposal(cost, build)


def proposals(found: Sequence[Candidate], machine: Machine) -> list[tuple[Proposal, Way]]:
    """Of those that may be the cheapest, with that one first."""
    ranked, best = [], math.inf
    for time, build in sorted(found, key=lambda candidate: candidate.time):
        if not _may_beat(time, best):
            break
        with contextlib.suppress(UnsupportedError):
            ranked.append((proposal := _proposal_for(way := build(), time, machine), way))
            best = min(best, proposal.cost)
    return sorted(ranked, key=lambda pair: pair[0].cost)
