"""The ways to do one stage, each as passes around a `Product` that the planner solves.

Every view here lies over all the stage's axes. So a repeated label is a sum of strides, and a label
that an array lacks is a stride of 0.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..core.dtypes import F16, REAL, DType, promote
from ..core.views import Shape, View, Views, memory_order, scratch_view
from ..kernels import passes
from ..kernels.common.kernel import memory_time
from ..products.product import Product, accumulator, input_types
from ..steps.machine import Machine
from ..steps.step import Step, time_of
from .estimates import boxes_time, may_beat, roofline_of, sweep_time
from .runs import Axes, axes_of, runs_of, sides_of
from .stages import intermediate_type
from .sweeps import boxed, count_of, multiplied, size_of, suits_boxes, summed
from .target import Target

BOXES = "boxes"  # the name of the way that takes the contraction kernel
# The operands that are copied, whether the result is, and the roles of all those.
_CHOICES = [
    (copied, is_staged, {*copied, *["out"] * is_staged})
    for copied, is_staged in itertools.product(("", "a", "b", "ab"), (False, True))
]


class Way(NamedTuple):
    before: list[Step]
    product: Product | None
    after: list[Step]
    staged: Sequence[View] = ()  # its copies of operands and of the result


class Candidate(NamedTuple):
    """A way that is yet to be built."""

    time: float  # roughly, or 0 if the machine is not estimating
    build: Callable[[], Way]
    name: Hashable = None  # tells a stage's ways apart, and is the same at other extents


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
        self.summed = [axis for axis, stride in enumerate(self.out.strides) if not stride]
        self.free: dict[str, list[int]] = {"a": [], "b": []}
        self.batch: list[int] = []
        for axis in kept:
            is_shared = bool(a.strides[axis]) == bool(b.strides[axis])
            (self.batch if is_shared else self.free["a" if a.strides[axis] else "b"]).append(axis)
        self.roofline = roofline_of(self._inputs(a.dtype, b.dtype)[0], compute, machine)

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

    def _copies(
        self, roles: str, is_staged: bool, factors: dict[str, View | None]
    ) -> dict[str, _Sweep]:
        """Their terms follow the operand that stays, or else the larger."""
        operands = self.operands
        larger = max("ab", key=lambda role: count_of(self.shape, operands[role]))
        terms = _ordered(self.summed, operands[{"a": "b", "b": "a"}.get(roles, larger)])
        return {
            role: self._copy(
                role, terms, operands[role] if is_staged else self.out, factors.get(role)
            )
            for role in roles
        }

    def _staged_result(self, views: Views, dtype: DType, terms: Sequence[int] = ()) -> View:
        rows, columns = (_ordered(self.free[role], views[role]) for role in "ab")
        sides = columns + rows if _innermost(self.out) in rows else rows + columns
        label = "partial products" if terms else "product"
        return scratch_view(label, dtype, self.shape, [*terms, *self.batch, *sides])

    def _product(self, views: Views, target: Target, axes: Axes) -> Product:
        if "alpha" not in target.loads:  # in that role, cuBLASLt too takes a factor of one number
            views = {"alpha" if role == "factor" else role: x for role, x in views.items()}
        factors, views = views.keys() & {"alpha", "factor"}, views | {"out": target.out}
        views |= target.loads
        shape = (*[self.shape[axis] for axis in axes.batch], *axes.lengths[1:])
        last = [*axes.batch, *[run[-1] if run else -1 for run in axes[1:4]]]
        views = {role: x.restride((*x.strides, 0)).pick(last) for role, x in views.items()}
        a, b, out = views["a"].dtype, views["b"].dtype, views["out"]
        sums = accumulator(self.compute, passes.math_type(a, b))
        epilogue = target.epilogue(passes.math_type(sums, out.dtype), factors)
        inputs = self._inputs(a, b)
        compute = "f32" if self.compute == "tf32" and inputs[0].bits < 32 else self.compute
        return Product(shape, views, epilogue, compute, inputs, may_unfuse=self.machine.is_gpu)

    def _time(self, a: View, b: View, out: View, axes: Axes, sweeps: list[_Sweep]) -> float:
        """Roughly, of a product and the sweeps around it."""
        shape, machine, (batch, rows, columns, terms, lengths) = self.shape, self.machine, axes
        if not machine.is_estimating:
            return 0
        has_table = len(runs_of(shape, batch, (a, b, out))) > 1
        size, scattered, preparing = 0, 0, machine.launch if has_table else 0
        for x, one, other in (a, rows, terms), (b, columns, terms), (out, rows, columns):
            size += (own := size_of(shape, x))
            if one and other and x.strides[one[-1]] != 1 and x.strides[other[-1]] != 1:
                preparing += memory_time(2 * own, machine)
            if (one or other) and 1 in x.strides and x.strides.index(1) in batch:
                scattered += own
        own_time = self.roofline.time(lengths, size, preparing) + 2 * scattered / machine.bandwidth
        return sum([x.time(shape, machine) for x in sweeps]) + own_time

    def _way(
        self, before: list[_Sweep], product: Callable[[], Product], after: list[_Sweep]
    ) -> Way:
        first = [step for x in before for step in x.steps(self.shape, self.machine)]
        last = [step for x in after for step in x.steps(self.shape, self.machine)]
        staged = [*[x.target.out for x in before], *[x.sources[0] for x in after]]
        return Way(first, product().coalesced().row_major(), last, staged)

    def _over(
        self, before: list[_Sweep], views: Views, is_staged: bool, name: Hashable
    ) -> Iterator[tuple[Candidate, bool]]:
        """With these operands, and whether all three arrays are then batches of matrices.

        Terms that make no single run are multiplied as a batch.
        """
        shape, out = self.shape, self.out
        wide = passes.math_type(out.dtype, *[view.dtype for view in views.values()])
        read = [view for role, view in views.items() if role != "factor"]
        for terms in sides_of(shape, self.summed, read):
            rest = [axis for axis in self.summed if axis not in terms]
            target, after, given = self.target, [], dict(views)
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
            results = [target.out, *target.loads.values()]
            weight, arrays = given.get("weight"), (views["a"], views["b"], target.out)
            has_rows = not (self.batch and any(_innermost(x) in self.batch for x in arrays))
            for rows, columns in itertools.product(*[
                sides_of(
                    shape,
                    [axis for axis in self.free[role] if not (weight and weight.strides[axis])],
                    results + [given[name] for name in (role, "factor") if name in given],
                )
                for role in "ab"
            ]):  # fmt: skip
                axes = axes_of(shape, rows, columns, terms)
                product = partial(self._product, given, target, axes)
                time = self._time(*arrays, axes, before + after)
                build = partial(self._way, before, product, after)
                is_tidy = has_rows and len(axes.batch) == len(self.batch)
                yield Candidate(time, build, (name, *map(tuple, axes[1:4]))), is_tidy

    def _least(self, moved: set[str]) -> float:
        """Of any way that copies these arrays."""
        arrays = {**self.operands, "out": self.out}
        sizes = {role: size_of(self.shape, x) for role, x in arrays.items()}
        sweeping = sum([memory_time(2 * sizes[role], self.machine) for role in sorted(moved)])
        return sweeping + self.roofline.least(math.prod(self.shape), sum(sizes.values()))

    def candidates(
        self, prunes: bool, factor: View | None = None, place: str = ""
    ) -> Iterator[Candidate]:
        """`place` is the operand whose copy takes the factor, or else its role in the product.

        If it `prunes`, no copy is added to batches of matrices, nor one that alone would lose.
        """
        operands, best, enough = self.operands, math.inf, list[set[str]]()
        for copied, is_staged, moved in _CHOICES:
            if (place in operands and place not in copied) or (place == "weight" and copied):
                continue
            if any(map(moved.issuperset, enough)):
                continue
            if best < math.inf and not may_beat(self._least(moved), best):
                continue
            copies = self._copies(copied, is_staged, {place: factor}) if copied else {}
            views = operands | {role: copy.target.out for role, copy in copies.items()}
            if factor and place not in operands:
                views[place] = factor
            name = place, copied, is_staged
            for candidate, is_tidy in self._over(list(copies.values()), views, is_staged, name):
                if prunes:
                    best = min(best, candidate.time)
                    enough += [moved] * is_tidy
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

    return Candidate(time_of(before, machine) + then.time, build, then.name)


def candidates(
    shape: Shape,
    inputs: Sequence[View],
    target: Target,
    compute: str,
    machine: Machine,
    prunes: bool,
) -> Iterable[Candidate]:
    """No extent of `shape` is 0 or 1, and the axes that the target lacks are summed.

    If it `prunes`, copies that cannot save time are left out.
    """
    out = target.out
    lost = [axis for axis in range(len(shape)) if not out.strides[axis]]
    if len(inputs) == 1:
        way = Way(summed(shape, inputs[0], lost, target, machine), None, [])
        return [Candidate(0, lambda: way)]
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
        return _products(shape, inputs, target, compute, machine, prunes)
    axes = sorted(lost + memory_order(out))
    places = [axes.index(axis) if axis in axes else -1 for axis in range(len(shape))]
    shape, target = tuple([shape[axis] for axis in axes]), target.map(lambda x: x.pick(axes))
    found = _products(shape, [x.pick(axes) for x in inputs], target, compute, machine, prunes)
    return (_following(before, staged, places, x, machine) for x in found)


def _products(
    shape: Shape,
    inputs: Sequence[View],
    target: Target,
    compute: str,
    machine: Machine,
    prunes: bool,
) -> Iterator[Candidate]:
    """Of two operands and perhaps a factor, with a sum."""
    (a, b, *factors), out = inputs, target.out
    if suits_boxes(shape, inputs, out, machine):
        wide = passes.math_type(*[x.dtype for x in (*inputs, out)])
        wide = promote(wide, accumulator(compute, wide))
        yield Candidate(
            boxes_time(shape, inputs, out, wide, machine) if machine.is_estimating else 0,
            lambda: Way(boxed(shape, inputs, target, wide, machine), None, []),
            BOXES,
        )
    pair = _Pair(shape, a, b, target, compute, machine)
    if not factors:
        yield from pair.candidates(prunes)
    for factor in factors:
        places = [role for role, x in (("factor", out), ("a", a), ("b", b)) if _covers(x, factor)]
        if places and "factor" not in places and machine.is_gpu:
            places.insert(0, "weight")
        for place in places:
            yield from pair.candidates(prunes, factor, place)
        if not places:  # an operand has stride 0 along an axis of the factor
            order = [*dict.fromkeys(memory_order(a) + memory_order(factor))]
            dtype = intermediate_type(promote(a.dtype, factor.dtype), out.dtype, compute)
            both = scratch_view(f"scaled {a.slot}", dtype, shape, order)
            before = multiplied(shape, [a, factor], Target(both), machine)
            for x in candidates(shape, [both, b], target, compute, machine, prunes):
                yield _following(before, [both], [*range(len(shape))], x, machine)


def _shared(build: Callable[[], Way]) -> Way:
    way = build()
    if (p := way.product) and "weight" not in p.views:
        return way._replace(product=p._replace(shares_operands=True))
    return way


def sharing(found: list[Candidate], machine: Machine) -> list[Candidate]:
    """Those of a stage that is a Gram product. The host takes one that is exactly symmetric."""
    every, exact = [], []
    for time, build, _ in found:
        if (p := _shared(build).product) and p.is_gram:  # of which half may do
            exact.append(Candidate(time / 2, partial(_shared, build)))
        else:
            every.append(Candidate(time, build))
    return exact + every if machine.is_gpu else exact or every
