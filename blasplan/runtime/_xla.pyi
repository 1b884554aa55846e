from collections.abc import Callable, Sequence

from ._program import Program

class Loaded:
    def __init__(
        self,
        program: Program,
        slots: Sequence[str],
        scalars: Sequence[complex],
        numbers: Sequence[complex] = (),
    ) -> None: ...

def handlers(loader: Callable[[bytes, int], Loaded]) -> dict[str, object]: ...
def close() -> None: ...
