"""Where a stage's result goes, and what happens to it on the way."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.views import View
from ..steps.epilogue import Builtin, Epilogue
from ..steps.expressions import load


class Target(NamedTuple):
    """`out` receives `alpha * x + beta * c`. By default that is just the result `x`."""

    out: View
    loads: Mapping[str, View] = {}  # those of alpha, beta and c that are arrays
    has_alpha: bool = False  # as a Python number

    @property
    def is_plain(self) -> bool:
        return not (self.loads or self.has_alpha)

    def map(self, change: Callable[[View], View]) -> "Target":
        loads = {role: change(view) for role, view in self.loads.items()}
        return Target(change(self.out), loads, self.has_alpha)

    def epilogue(self, wide: DType, factors: Iterable[str] = ()) -> Epilogue:
        """The views with the roles `factors` multiply the result first."""
        numbers, limit = frozenset(["alpha"] * self.has_alpha), self.out.dtype.saturation
        own = Builtin(wide, frozenset(self.loads), numbers, limit=limit).epilogue()
        return own.with_factors([*map(load, factors), *own.factors])
