from collections.abc import Callable

from ._driver import Driver

def enable_replay(enabled: bool) -> None: ...

class Recorder:
    @property
    def replays(self) -> int: ...
    def __init__(
        self,
        driver: Driver,
        stream: int,
        may_capture: Callable[[], bool],
        is_confined: Callable[[int], bool],
    ) -> None: ...
    def forget(self) -> None: ...
