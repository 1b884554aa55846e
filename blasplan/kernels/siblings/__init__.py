"""The step that runs several products of one `a` in one launch, and can end an RMS norm of it."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...core.dtypes import F32
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import ALIGNMENT
from ...core.views import K, M, N, Scratch, View, ceil_div, round_up, with_entry
from ...steps.epilogue import UP
from ...steps.expressions import load
from ...steps.machine import Machine
from ...steps.step import Step
from ..common.kernel import Kernel
from ..common.launch import Launch
from ..common.source import Template, Value, template
from ..gemm.dense.step import Dense
from ..gemm.mixed_input.step import MixedInput
from ..gemm.stream_k import PARTIALS
from ..gemv import Gemv
from ..host.memory import Memory

MOST_SIBLINGS = 3
_MOST_NORMED_ROWS = 32

Member = Dense | MixedInput | Gemv


def _substituted(x: Value, args: Template, normalizes: bool) -> Value:
    """A GEMM's template argument, for one of several products."""
    if not isinstance(x, Template):
        return args if x == "Args" else x
    x = template(x.name, *[_substituted(y, args, normalizes) for y in x.args])
    if x.name == "Scheduler":
        return template("SiblingScheduler", x)
    return template("Normalizing", x) if normalizes and x.name == "MixedInputMainloop" else x


def _word(form: str, *values: float) -> int:
    return int.from_bytes(struct.pack(form, *values), "little", signed=True)


@dataclass
class Siblings(Kernel):
    """Its `members` have one kernel, and differ only in N and in their arrays.

    With the view "normed", over M and K, each sum is divided by the root mean square of that row.
    """

    kind = "siblings"
    members: Sequence[Member]
    epsilon: float

    def time(self, machine: Machine) -> float:
        first, (*_, m, _, k) = self.members[0], self.shape
        width = 1 if isinstance(first, Gemv) else first.tile.n
        columns = sum([round_up(x.shape[N], width) for x in self.members])
        time = replace(first, shape=with_entry(self.shape, N, columns)).time(machine)
        if normed := self.views.get("normed"):
            rates = machine.rates["siblings"]
            time += rates["latency"] + normed.dtype.nbytes(m * k) / rates["load"]
        return time

    def text(self) -> str:
        norm = ", after an RMS norm" * ("normed" in self.views)
        return f"in one launch{norm}: {'; '.join([x.text() for x in self.members])}"

    def run(self, memory: Memory) -> None:
        members = self.members
        if normed := self.views.get("normed"):
            squares = np.square(memory.load(normed, self.shape, F32))
            factors = 1 / np.sqrt(squares.mean(-1).ravel() + np.float32(self.epsilon))
            slot = Scratch("factors", factors.nbytes)
            memory = memory._replace(pointers=memory.pointers | {slot: factors.ctypes.data})
            view = View(slot, F32, with_entry((0,) * len(self.shape), M, int(len(factors) > 1)))
            members = [
                replace(
                    x,
                    views=x.views | {"alpha": view, "alpha" + UP: view},
                    epilogue=x.epilogue.with_factors([*x.epilogue.factors, load("alpha")]),
                )
                for x in members
            ]
        for member in members:
            member.run(memory)

    def _blocks(self, launches: list[Launch]) -> list[int]:
        """Persistent ones take equally many tiles, so that all can run at once."""
        first = self.members[0]
        if isinstance(first, Gemv) or first.parts > 1:
            return [x.grid for x in launches]
        tiles = [x.words[-3] for x in launches]
        each = ([ceil_div(n, rounds) for n in tiles] for rounds in itertools.count(1))
        return next(x for x in each if sum(x) <= max(first.blocks, len(tiles)))

    def launch(self) -> Launch:
        launches, normed = [x.launch() for x in self.members], self.views.get("normed")
        source, blocks = launches[0].source, self._blocks(launches)
        own = "Args", len(launches), bool(normed)
        call = _substituted(source.call, template("Sibling", *own), bool(normed))
        assert isinstance(call, Template)
        words: list[int] = []
        for each, count, end in zip(launches, blocks, itertools.accumulate(blocks), strict=True):
            words += *each.words, _word("<II", end - count, count)
        rows = normed or self.members[0].views["a"]
        words += rows.dtype.nbytes(rows.strides[M]), _word("<fI", self.epsilon, self.shape[M])
        addresses = [address for x in launches for address in x.addresses]
        return launches[0]._replace(
            source=source._replace(
                name=f"{source.name}_siblings",
                call=call._replace(name=f"{call.name}_siblings"),
                tensor_maps=len(launches) * source.tensor_maps,
                parameter=template("SiblingTable", *own),
                more_headers=(*source.more_headers, "siblings/siblings"),
            ),
            grid=sum(blocks),
            addresses=[*addresses, (rows.slot, rows.dtype.nbytes(rows.offset))],
            words=words,
            tensor_maps=[x for each in launches for x in each.tensor_maps],
        )


def _may_normalize(step: Member, normed: View) -> bool:
    m, k, a = step.shape[M], step.shape[K], step.views["a"]
    return (
        (isinstance(step, Gemv) or (isinstance(step, MixedInput) and m <= step.tile.m))
        and m <= _MOST_NORMED_ROWS
        and (normed.dtype, normed.strides[K], a.dtype.bits) == (a.dtype, 1, 16)
        and normed.alignment(normed.strides[M], k) >= ALIGNMENT
    )


def joined(steps: Sequence[Step], normed: View | None = None, epsilon: float = 0) -> Siblings:
    """Of one step for each product of two matrices, or UnsupportedError."""
    members = [x for x in steps if isinstance(x, Member) and PARTIALS not in x.views]
    if len(members) != len(steps) or any(len(x.shape) != 3 for x in members):
        raise UnsupportedError(Refusal.SHAPE, "each needs a GEMM or a GEMV without scratch")
    (source, *_), *others = {(y.source, y.shared_bytes) for y in [x.launch() for x in members]}
    if others or source.is_wide or len({(x.shape[M], x.shape[K]) for x in members}) > 1:
        raise UnsupportedError(Refusal.LAYOUT, "they need different kernels")
    if normed and not _may_normalize(members[0], normed):
        raise UnsupportedError(Refusal.SHAPE, "a norm needs a few aligned rows, and packed weights")
    return Siblings(members[0].shape, {"normed": normed} if normed else {}, members, epsilon)
