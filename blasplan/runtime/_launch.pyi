from collections.abc import Iterable, Sequence

SLOT_LIMIT: int

class Launchable: ...

class Function:
    handle: int
    def __init__(self, handle: int = 0) -> None: ...

class KernelLaunch(Launchable):
    def __init__(
        self,
        function: Function,
        grid: Sequence[int],
        block: Sequence[int],
        addresses: Sequence[tuple[int, int]],
        words: Sequence[int],
        starts_early: bool,
        shared_bytes: int = 0,
        cluster: Sequence[int] = (),
        structs: Sequence[tuple[bytes, tuple[int, int] | None]] = (),
        table: tuple[int, int] | None = None,
        numbers: Sequence[tuple[int, int, str]] = (),
    ) -> None: ...

class Repeat(Launchable):
    def __init__(
        self, body: Iterable[Launchable], times: int = 1, advances: Sequence[tuple[int, int]] = ()
    ) -> None: ...
