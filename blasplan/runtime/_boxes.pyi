from collections.abc import Iterable, Sequence

from ..core.views import Shape

_Wish = tuple[int, int, int]

def spread_by(box: Shape, wishes: Iterable[_Wish]) -> Shape: ...
def tally(
    shape: Shape,
    box: Shape,
    arrays: Sequence[tuple[list[tuple[int, int]], int, int, bool]],
    kept: list[int],
    wishes: list[_Wish],
    block: int,
    gap: float,
) -> tuple[float, float, int, int, int, int, int, int, int]: ...
