"""Turning stages into steps, in loops over slices where their scratch would be too large."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..core.dtypes import BY_NAME, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import CHUNK_BYTES, EINSUM_BYTES, MAX_BYTES
from ..core.views import Scratch, Slot, View, memory_order, power_dividing, scratch_view
from ..kernels import passes
from ..planner.search import first_of
from ..products.proposal import Proposal
from ..steps.epilogue import storing
from ..steps.expressions import ACCUMULATOR
from ..steps.machine import Machine
from ..steps.schedule import Builder, scratch_of
from .families import by_family
from .lowering import Way, candidates, sharing
from .pricing import proposals
from .slicing import Extents, Form, Nest, Slicing, sum_type
from .stages import Pairs, Stage
from .sweeps import cleared, multiplied
from .target import Target

_ONE = ACCUMULATOR + 1  # in a pass that reads nothing


class Slice(NamedTuple):
    """A part of a contraction. Each view lies over all the labels, in the order of `extents`."""

    extents: Extents
    arrays: dict[int, View]  # the operands and the intermediates so far, by number
    target: Target
    grams: Pairs  # the inputs of each stage that is a Gram product
    has_beta: bool  # the call has a Python beta, which every step with a `c` would take
    is_adding: bool = False  # the target has the sum of the slices before

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents.values())

    def taken(self, label: str, start: int, size: int, step: int = 0) -> "Slice":
        """Its views are only as aligned as they stay in a loop that moves on by `step`."""
        axis = list(self.extents).index(label)

        def moved(view: View) -> View:
            align = power_dividing(view.align, view.dtype.nbytes(view.distance(axis, step)))
            return view.skip(axis, start)._replace(align=align)

        arrays = {number: moved(view) for number, view in self.arrays.items()}
        return Slice(self.extents | {label: size}, arrays, self.target.map(moved), *self[3:])

    def advances(self, label: str, step: int) -> dict[Slot, int]:
        axis, target = list(self.extents).index(label), self.target
        views = *self.arrays.values(), target.out, *target.loads.values()
        return {x.slot: x.dtype.nbytes(x.distance(axis, step)) for x in views}

    def dense(self, stage: Stage, dtype: DType) -> View:
        """Scratch for this slice of a stage's result."""
        axes = map(list(self.extents).index, stage.contraction.result)
        return scratch_view("sum of slices", dtype, self.shape, axes)


def add_stages(stages: Sequence[Stage], whole: Slice, machine: Machine, builder: Builder) -> None:
    numbered = dict(enumerate(stages, len(whole.arrays)))
    usual = Slicing(numbered, _results(numbered), whole.extents, whole.extents, machine)
    if not builder.is_limited and usual.size <= EINSUM_BYTES:
        return _add_sliced(usual, whole, builder)
    unsliced = _unsliced(numbered, whole, machine)
    if not builder.is_limited:
        return _add_sliced(unsliced.within(EINSUM_BYTES, False), whole, builder)
    room = builder.room(MAX_BYTES)
    try:
        builder.attempt(partial(_add_sliced, unsliced.within(room, True), whole))
    except UnsupportedError as error:
        if error.reason is not Refusal.WORKSPACE or len(stages) == 1:
            raise
        _add_sliced(unsliced.within(room // 4, True), whole, builder)  # leaves more to each stage


def _results(stages: dict[int, Stage]) -> dict[int, Form]:
    return {n: Form(x.contraction.result, BY_NAME[x.dtype].nbytes(1)) for n, x in stages.items()}


def _unsliced(stages: dict[int, Stage], part: Slice, machine: Machine, *copies: Form) -> Slicing:
    """With the forms of the operands and the target too, which only slices need."""
    forms, views = _results(stages), part.arrays | {max(stages): part.target.out}
    forms |= {number: _form(view, part.extents) for number, view in views.items()}
    return Slicing(stages, forms, part.extents, part.extents, machine, copies)


def _form(view: View, labels: Iterable[str]) -> Form:
    labels = list(labels)
    return Form("".join([labels[axis] for axis in memory_order(view)]), view.dtype.nbytes(1))


def _add_sliced(slicing: Slicing, part: Slice, builder: Builder) -> None:
    first = min(slicing.stages)
    buffers = {n: Scratch(f"result {n - first + 1}", slicing.nbytes(n)) for n in slicing.offsets}
    builder.overlay({buffers[number]: offset for number, offset in slicing.offsets.items()})
    _Loops(slicing, buffers).add(slicing.nests, part, builder)


class _Loops(NamedTuple):
    slicing: Slicing
    buffers: dict[int, Scratch]  # of the intermediates

    def add(self, nests: Sequence[Nest], part: Slice, builder: Builder) -> None:
        """The last gives the target, and the others give intermediates."""
        part = part._replace(arrays=dict(part.arrays))
        for nest in nests[:-1]:
            stage = self.slicing.stages[nest.number]
            view = part.dense(stage, BY_NAME[stage.dtype])._replace(slot=self.buffers[nest.number])
            inner = part._replace(target=Target(view), is_adding=False)
            builder.attempt(partial(self._add_nest, nest, inner))
            part.arrays[nest.number] = view
        builder.attempt(partial(self._add_nest, nests[-1], part))

    def _add_nest(self, nest: Nest, part: Slice, builder: Builder) -> None:
        stage = self.slicing.stages[nest.number]
        if not nest.body:
            self._add_stage(nest.number, stage, part, builder)
        elif nest.label in stage.contraction.result or part.is_adding:
            self._add_loop(nest, part, builder)
        else:
            self._add_sum(nest, stage, part, builder)

    def _add_loop(self, nest: Nest, part: Slice, builder: Builder) -> None:
        label, size = nest.label, self.slicing.tile[nest.label]
        count, rest = divmod(part.extents[label], size)
        if count > 1:
            body = partial(self.add, nest.body, part.taken(label, 0, size, size))
            builder.loop(count, part.advances(label, size), body)
        else:
            self.add(nest.body, part.taken(label, 0, size), builder)
        if rest:
            self.add(nest.body, part.taken(label, count * size, rest), builder)

    def _add_sum(self, nest: Nest, stage: Stage, part: Slice, builder: Builder) -> None:
        """The slices add to the target, or to a wider array that is then rounded once."""
        target, wide = part.target, sum_type(stage)
        total = target if wide is target.out.dtype else Target(part.dense(stage, wide))
        builder.add(cleared(part.shape, total))
        loads = {role: x for role, x in total.loads.items() if role == "alpha"} | {"c": total.out}
        if part.has_beta:  # so the 1 is on the device, and then cuBLASLt reads an alpha there too
            one = scratch_view("number 1", wide, part.shape, ())
            builder.add(passes.sweep("stage", (), {"out": one.pick([])}, storing(wide, _ONE)))
            loads = {"beta": one} | ({} if total.has_alpha else {"alpha": one}) | loads
        adding = part._replace(target=total._replace(loads=loads), is_adding=True)
        self._add_loop(nest, adding, builder)
        if total is not target:
            builder.add(*multiplied(part.shape, [total.out], target, self.slicing.machine))

    def _add_stage(self, number: int, stage: Stage, part: Slice, builder: Builder) -> None:
        """As its family does; else by the best way whose copies fit, or a better one in slices."""
        machine, own = self.slicing.machine, "".join(stage.contraction.terms)
        extents = {label: n for label, n in part.extents.items() if label in own and n > 1}
        axes = [axis for axis, label in enumerate(part.extents) if label in extents]
        inputs = [part.arrays[i].pick(axes) for i in stage.inputs]
        target = part.target.map(lambda view: view.pick(axes))
        # cuBLASLt would round the scalars to float16 too.
        compute = "f32" if stage.compute == "f16" and not target.is_plain else stage.compute
        # A copy that saves no time may still let a Gram product be mirrored, or a stage be sliced.
        is_gram = stage.inputs[:2] in part.grams
        prunes = not (is_gram or builder.is_limited)
        # By default the copies get what the intermediates have left, and are sliced only once.
        left = max(CHUNK_BYTES, EINSUM_BYTES - self.slicing.size)
        room = builder.room(MAX_BYTES if builder.is_limited or self.slicing.copies else left)
        shape = tuple(extents.values())
        if prunes and not self.slicing.sliced:
            known = by_family(shape, inputs, target, compute, machine)
            if known and known.scratch_size <= room:
                with contextlib.suppress(UnsupportedError):
                    builder.attempt(partial(Builder.include, other=known))
                    return
        found = list(candidates(shape, inputs, target, compute, machine, prunes))
        found = sharing(found, machine) if is_gram else found

        def size(way: Way) -> int:
            return sum([x.nbytes for x in builder.unplaced(scratch_of(way.before + way.after))])

        def fitted(proposal: Proposal, way: Way) -> Proposal:
            if size(way) <= room:
                return proposal
            copies = [_form(view, extents) for view in way.staged]
            rest = max(0, size(way) - sum([form.nbytes(extents) for form in copies]))
            copies.append(Form("".join(extents), rest / math.prod(extents.values())))  # its sums
            whole = _unsliced({number: stage}, part, machine, *copies)
            if not (slicing := whole.within(room, builder.is_limited)).sliced:
                return proposal
            cost = proposal.cost * slicing.time / whole.time
            return Proposal(cost, partial(_add_sliced, slicing, part))

        def in_order() -> Iterator[Proposal]:
            best, way, _ = proposals(found, machine)[0]
            first = [fitted(best, way)]
            if size(way) > room:
                fitting = [x for x in found if size(x.build()) <= room]
                first += [x.proposal for x in proposals(fitting, machine)]
            yield from sorted(first, key=lambda proposal: proposal.cost)
            for candidate in sorted(found, key=lambda candidate: candidate.time):
                yield from (fitted(x.proposal, x.way) for x in proposals([candidate], machine))

        builder.attempt(first_of(in_order()).build)
