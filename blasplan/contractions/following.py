"""The steps of a stage whose way and route are known.

They are worked out once on symbols, as `matmul`'s are, and that recording is replayed for all
extents and strides that take the same branches.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Scratch, Slot, View
from ..planner.search import Follower
from ..runtime._binding import Recording
from ..runtime._symbols import Tape, UnrecordableError
from ..steps.cublaslt import VettedAlgorithm
from ..steps.machine import Machine
from ..steps.schedule import Builder, Route, Schedule
from ..steps.step import Step
from .lowering import Candidate, candidates
from .pricing import add_way
from .target import Target

Words = Sequence[int]  # a stage's extents, and then the strides of each of its arrays

_MAX_RECORDINGS = 32  # of one way and route: alignments, and extents that are planned otherwise


class Kind(NamedTuple):
    """A stage without its extents, strides and slots. Its views have no offsets."""

    rank: int
    # The dtype, align, conj and neg of each input, each of the loads and the result.
    arrays: tuple[tuple[DType, int, bool, bool], ...]
    loads: tuple[str, ...]
    has_alpha: bool
    compute: str
    machine: Machine

    @property
    def blanks(self) -> list[Slot]:
        """Slots that `str.format` replaces, in the label of any scratch that is named after one."""
        return [f"{{{position}}}" for position in range(len(self.arrays))]

    def candidates(self, slots: list[Slot], words: Words, ranks: bool) -> Iterable[Candidate]:
        """Unless it `ranks` them, none is left out and none has a time."""
        rank = self.rank
        shape, *strides = [tuple(words[i * rank : (i + 1) * rank]) for i in range(len(slots) + 1)]
        arrays = zip(slots, strides, self.arrays, strict=True)
        *read, out = [View(slot, x[0], own, 0, *x[1:]) for slot, own, x in arrays]
        count = len(read) - len(self.loads)
        target = Target(out, dict(zip(self.loads, read[count:], strict=True)), self.has_alpha)
        machine = self.machine._replace(is_estimating=ranks)
        return candidates(shape, read[:count], target, self.compute, machine, ranks)


def unvetted() -> Builder:
    """One that leaves cuBLASLt's algorithms to be chosen later."""
    return Builder(lambda *_: VettedAlgorithm(None, 0), None)


class _Recorded:
    """A schedule over blanks. Each replay has buffers of its own, as two may be in one program."""

    def __init__(self, schedule: Schedule, blanks: list[Slot], tape: Tape, words: int) -> None:
        steps, offsets, size, *_ = schedule
        value = steps, offsets, size, [buffer.nbytes for buffer in offsets]
        self._recording: Recording[tuple[list[Step], dict[Scratch, int], int, list[int]]]
        self._recording = Recording(tape, words, value, [*blanks, *offsets])
        self._labels = [buffer.label for buffer in offsets]

    def _slots(self, given: list[Slot]) -> list[Slot]:
        return given + [Scratch(label.format(*given), 0) for label in self._labels]

    def replay(self, slots: list[Slot], words: Words) -> Schedule | None:
        if (found := self._recording.replay(words, partial(self._slots, slots))) is None:
            return None
        steps, offsets, size, sizes = found
        for buffer, nbytes in zip(offsets, sizes, strict=True):
            buffer.nbytes = nbytes
        return Schedule(list(steps), offsets, size, [], [])


class Guide:
    """Takes stages of one kind along one way and route. Its calls are yet to be vetted."""

    def __init__(self, kind: Kind, way: Hashable, route: Route) -> None:
        self._kind, self._way, self._route = kind, way, route
        self._blanks = kind.blanks
        self._recorded: tuple[_Recorded, ...] = ()

    def follow(self, words: Words) -> Schedule:
        """With blanks for the stage's slots."""
        for candidate in self._kind.candidates(self._blanks, words, False):
            if candidate.name == self._way:
                way, builder = candidate.build(), unvetted()
                core = way.product and Follower(self._kind.machine, self._route).solve(way.product)
                add_way(way, core, builder)
                return builder.finish()
        raise UnsupportedError(Refusal.SHAPE, "its family's way does not suit this stage")

    def schedule(self, slots: list[Slot], words: Words) -> Schedule:
        """What `follow` gives, with these slots, and far sooner."""
        replays = (recorded.replay(slots, words) for recorded in self._recorded)
        found = next(filter(None, replays), None) or self._record(words).replay(slots, words)
        assert found is not None
        for position, leg in enumerate(self._route):
            found.reasons.append((leg, _Why(self, slots, words, position)))
        return found

    def _record(self, words: Words) -> _Recorded:
        tape = Tape()
        try:
            schedule = self.follow([tape.word(*word) for word in enumerate(words)])
        except UnrecordableError:  # as the choice of a box is; so this serves these words alone
            return _Recorded(self.follow(words), self._blanks, Tape(), len(words))
        recorded = _Recorded(schedule, self._blanks, tape, len(words))
        self._recorded = recorded, *self._recorded[: _MAX_RECORDINGS - 1]
        return recorded


class _Why(NamedTuple):
    """A reason may name extents, and text is not recorded. So it is worked out when it is read."""

    guide: Guide
    slots: list[Slot]
    words: Words
    position: int

    def __str__(self) -> str:
        _, why = self.guide.follow(self.words).reasons[self.position]
        return str(why).format(*self.slots)
