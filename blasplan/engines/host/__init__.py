"""The host engine: NumPy interprets the steps over the same raw memory that a GPU would see."""

import contextlib
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ...core.errors import Refusal, UnsupportedError
from ...core.limits import SCRATCH_ALIGNMENT
from ...core.views import Slot, round_up
from ...kernels.common.kernel import Kernel
from ...kernels.host.memory import Memory, raw_bytes
from ...problem.roles import SCALARS
from ...runtime._program import HostProgram, Program
from ...steps.cublaslt import Algorithm, Gemm, VettedAlgorithm
from ...steps.machine import Machine
from ...steps.schedule import Schedule
from ...steps.step import Loop, Step
from .. import rules
from ..interface import Bench, Bytes, Make, Progress
from . import gemm
from .check import Check


def _run(steps: Sequence[Step], memory: Memory) -> None:
    for step in steps:
        if isinstance(step, Kernel | Check):
            step.run(memory)
        elif isinstance(step, Loop):
            for turn in range(step.repeats):
                moved = {x: memory.pointers[x] + turn * n for x, n in step.advances.items()}
                _run(step.body, Memory(memory.pointers | moved, memory.scalars))
        else:
            assert isinstance(step, Gemm)
            gemm.run(step, memory)


def _interpret(
    schedule: Schedule, pointers: dict[Slot, int], scalars: list[complex], workspace: int
) -> None:
    own = np.empty(0 if workspace else schedule.workspace_size, np.uint8)
    base = workspace or round_up(own.ctypes.data, SCRATCH_ALIGNMENT)
    pointers.update({buffer: base + offset for buffer, offset in schedule.offsets.items()})
    with np.errstate(all="ignore"):  # as on a GPU, overflow gives infinity and says nothing
        names = *SCALARS, *map(str, range(len(scalars) - len(SCALARS)))  # of a function's numbers
        _run(schedule.steps, Memory(pointers, dict(zip(names, scalars, strict=True))))


class _HostBench:
    stream = 0

    def __init__(self) -> None:
        self._buffers: list[Bytes] = []

    def allocate(self, size: int) -> int:
        self._buffers.append(np.empty(size + SCRATCH_ALIGNMENT, np.uint8))
        return round_up(self._buffers[-1].ctypes.data, SCRATCH_ALIGNMENT)

    def fill(self, address: int, size: int, pattern: Bytes) -> None:
        raw_bytes(address, size)[:] = np.resize(pattern, size)

    def read(self, address: int, size: int) -> Bytes:
        return raw_bytes(address, size).copy()

    def time(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6


class HostEngine:
    machine = Machine(is_gpu=False)
    name = "host"
    library_version = 0

    def planning(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def vet(self, gemm: Gemm, room: int) -> Iterator[VettedAlgorithm]:
        rules.check(gemm)
        return iter([VettedAlgorithm(None, 0)])

    def adapt(self, gemm: Gemm, kernel: VettedAlgorithm) -> VettedAlgorithm:
        rules.check(gemm)
        return kernel

    def revive(
        self, gemm: Gemm, algorithm: Algorithm, workspace: int | None, room: int
    ) -> VettedAlgorithm:
        raise UnsupportedError(Refusal.NO_ALGORITHM, "the host has no algorithms of cuBLASLt")

    def load(self, schedule: Schedule, make: Make = operator.call) -> Program:
        return make(HostProgram, make(partial, _interpret, schedule))

    def precompile(self, name: str, steps: Iterable[Step], progress: Progress) -> None:
        """The host compiles nothing."""

    def bench(self, stream: int) -> contextlib.AbstractContextManager[Bench]:
        return contextlib.nullcontext(_HostBench())

    def release(self) -> None:
        """The host keeps no scratch between calls."""
