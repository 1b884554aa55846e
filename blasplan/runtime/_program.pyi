from collections.abc import Callable, Sequence

from ..core.views import Slot
from ._driver import Driver
from ._launch import Launchable
from ._replay import Recorder

class Program:
    def settle(self) -> None: ...
    def run(
        self,
        pointers: dict[str, int],
        stream: int = 0,
        scalars: Sequence[complex] = ...,
        numbers: Sequence[complex] = ...,
    ) -> None: ...

class HostProgram(Program):
    def __init__(
        self, interpret: Callable[[dict[Slot, int], list[complex], int], None]
    ) -> None: ...

class Launcher:
    def __init__(
        self,
        driver: Driver,
        recorder: Recorder,
        scratch: object,
        stays_in_current: Callable[[], bool],
    ) -> None: ...

class CudaProgram(Program):
    def __init__(
        self, launcher: Launcher, steps: Launchable, scratch_size: int, offsets: tuple[int, ...]
    ) -> None: ...

class Provisional(Program):
    def __init__(
        self, best: Program, stand_in: Program, has_arrived: Callable[[bool], bool]
    ) -> None: ...
