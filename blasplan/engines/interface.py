"""What the planner and the tuner need from an engine."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from ..runtime._program import Program
from ..steps.cublaslt import Algorithm, Gemm, VettedAlgorithm
from ..steps.machine import Machine
from ..steps.schedule import Schedule
from ..steps.step import Step

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Progress = Callable[[Collection[Any]], Iterable[Any]]  # as `tqdm` is
P = ParamSpec("P")
T = TypeVar("T")


class Make(Protocol):
    """Calls a constructor: at once, or if it is given symbols, for each length that is bound."""

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


class Bench(Protocol):
    """Memory and a clock of its own, for trying programs away from any caller's arrays."""

    stream: int

    def allocate(self, size: int) -> int:
        """An address, aligned to 256 bytes and valid while the bench is."""

    def fill(self, address: int, size: int, pattern: Bytes) -> None:
        """Repeat `pattern` over `size` bytes."""

    def read(self, address: int, size: int) -> Bytes: ...

    def time(self, work: Callable[[], None]) -> float:
        """The microseconds that `work` takes, starting from cold caches."""


class Engine(Protocol):
    machine: Machine
    name: str  # the processor's model
    library_version: int

    def planning(self) -> AbstractContextManager[None]:
        """Surrounds any use of the methods below, but for `precompile` and `release`."""

    def vet(self, gemm: Gemm, room: int) -> Iterator[VettedAlgorithm]:
        """The safe ways to run a call in `room` bytes of workspace, best first; or a refusal."""

    def adapt(self, gemm: Gemm, kernel: VettedAlgorithm) -> VettedAlgorithm:
        """A kernel that was vetted for other extents, made safe for these; or a refusal."""

    def revive(
        self, gemm: Gemm, algorithm: Algorithm, workspace: int | None, room: int
    ) -> VettedAlgorithm:
        """The kernel for a stored algorithm and, if it was stored, its workspace; or a refusal."""

    def load(self, schedule: Schedule, make: Make = ...) -> Program:
        """Compile whatever the steps need. A kernel that only makes them faster is left to the
        background, or to the program's `settle`."""

    def precompile(self, name: str, steps: Iterable[Step], progress: Progress) -> None:
        """Compile and load their kernels, side by side, while `steps` is still being produced.
        If that was done under this `name` before, they are on disk, and `steps` is not read."""

    def bench(self, stream: int) -> AbstractContextManager[Bench]:
        """A bench must wait for its work, so it refuses while the caller's `stream` captures."""

    def release(self) -> None:
        """Give idle scratch back."""
