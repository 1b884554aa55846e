"""Collecting the steps of a plan, and laying out its scratch."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from ..core.dtypes import U8
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import CHUNK_BYTES, LIBRARY_WORKSPACE, SCRATCH_ALIGNMENT
from ..core.views import Scratch, Slot
from ..problem.roles import SUMS
from .cublaslt import Algorithm, Gemm, Matrix, VettedAlgorithm
from .step import Loop, Step

# Gives the way to run a call, told how many bytes of workspace there is room for and how many
# calls came before it; or refuses it.
Pick = Callable[[Gemm, int, int], VettedAlgorithm]


class Leg(NamedTuple):
    """One choice on a route, which lists them in the order in which they were built."""

    strategy: str
    variant: str


Route = tuple[Leg, ...]


class Schedule(NamedTuple):
    steps: list[Step]
    offsets: dict[Scratch, int]
    scratch_size: int
    calls: list[Gemm]  # in order, those in loops too
    reasons: list[tuple[Leg, object]]  # each with what `str` turns into its explanation

    @property
    def route(self) -> Route:
        return tuple([leg for leg, _ in self.reasons])

    @property
    def algorithms(self) -> tuple[Algorithm | None, ...]:
        return tuple([call.kernel and call.kernel.algorithm for call in self.calls])

    @property
    def workspace_size(self) -> int:
        """The scratch, and room to align it wherever a caller's workspace starts."""
        return self.scratch_size and self.scratch_size + SCRATCH_ALIGNMENT

    @property
    def writes_sums_last(self) -> bool:
        return any(s.kind == "pass" and s.views["out"].slot in SUMS for s in self.steps[-1:])


def scratch_of(steps: Iterable[Step]) -> list[Scratch]:
    """The scratch buffers that these steps name."""
    slots = [array.slot for step in steps for array in step.views.values()]
    return list({slot: None for slot in slots if isinstance(slot, Scratch)})


class Builder:
    """Scratch is a stack: what a strategy reserves is free again once it has added its steps."""

    def __init__(self, pick: Pick, max_workspace: int | None) -> None:
        self._pick = pick
        self._limit = None if max_workspace is None else max(0, max_workspace - SCRATCH_ALIGNMENT)
        self._top = self._peak = 0
        self._steps: list[Step] = []
        self._offsets: dict[Scratch, int] = {}
        self._calls: list[Gemm] = []
        self.reasons: list[tuple[Leg, object]] = []

    @property
    def is_limited(self) -> bool:
        return self._limit is not None

    def room(self, most: int = CHUNK_BYTES) -> int:
        """How many bytes can be reserved now, up to `most`."""
        left = most if self._limit is None else min(most, self._limit - self._top)
        return left - left % SCRATCH_ALIGNMENT

    def unplaced(self, buffers: Iterable[Scratch]) -> list[Scratch]:
        return [buffer for buffer in buffers if buffer not in self._offsets]

    def reserve(self, buffers: Iterable[Scratch]) -> None:
        for buffer in self.unplaced(buffers):
            self._offsets[buffer] = self._top
            self._top += buffer.nbytes
            if self._limit is not None and self._top > self._limit:
                raise UnsupportedError(
                    Refusal.WORKSPACE,
                    f"the {buffer} brings the scratch to {self._top + SCRATCH_ALIGNMENT} bytes, "
                    "which is more than max_workspace; raise that limit",
                )
        self._peak = max(self._peak, self._top)

    def overlay(self, offsets: Mapping[Scratch, int]) -> None:
        """Reserve buffers that may share memory, each so far above what is reserved now."""
        base = self._top
        for buffer in sorted(offsets, key=lambda buffer: offsets[buffer] + buffer.nbytes):
            self._top = base + offsets[buffer]
            self.reserve([buffer])

    def add(self, *steps: Step) -> None:
        if buffers := scratch_of(steps):
            self.reserve(buffers)
        self._append(steps)

    def include(self, other: Schedule) -> None:
        """Add the steps of a schedule whose calls are yet to be vetted."""
        self.overlay(other.offsets)
        self.reasons += other.reasons
        self._append(other.steps)

    def _append(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self.loop(step.repeats, step.advances, partial(Builder._append, steps=step.body))
            else:
                self._steps.append(self._vetted(step) if isinstance(step, Gemm) else step)

    def _vetted(self, gemm: Gemm) -> Gemm:
        kernel = self._pick(gemm, self.room(LIBRARY_WORKSPACE), len(self._calls))
        matrices = gemm.matrices
        if kernel.workspace:
            workspace = Scratch("cuBLASLt workspace", kernel.workspace)
            self.reserve([workspace])
            self._top -= workspace.nbytes
            matrices = {**matrices, "workspace": Matrix(workspace, 0, U8, 0, 0, SCRATCH_ALIGNMENT)}
        self._calls.append(gemm._replace(kernel=kernel, matrices=matrices))
        return self._calls[-1]

    def attempt(self, build: Callable[["Builder"], None]) -> None:
        """Run `build`, then free what it reserved. If it refuses, nothing of it remains."""
        top, peak, steps, offsets = self._top, self._peak, self._steps, dict(self._offsets)
        marks = len(steps), len(self._calls), len(self.reasons)
        try:
            build(self)
        except UnsupportedError:
            self._peak, self._steps, self._offsets = peak, steps, offsets
            del steps[marks[0] :], self._calls[marks[1] :], self.reasons[marks[2] :]
            raise
        finally:
            self._top = top

    def loop(
        self, count: int, advances: dict[Slot, int], build: Callable[["Builder"], None]
    ) -> None:
        outer, self._steps = self._steps, []
        self.attempt(build)
        outer.append(Loop(count, advances, self._steps))
        self._steps = outer

    def finish(self) -> Schedule:
        return Schedule(self._steps, self._offsets, self._peak, self._calls, self.reasons)
