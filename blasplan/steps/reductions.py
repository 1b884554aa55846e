"""The stores of an epilogue that reduce what they are given, along M or along N."""

import math
from typing import Literal, NamedTuple

from ..core.views import M, N, Shape, Views

INDICES = "indices"  # the role of those that earlier parts have found, each within its own
_REGISTERS = {"argmax": 10, "argmin": 10, "logsumexp": 2, "take": 2}
_INSERTION = 900  # instructions of single threads, as a whole warp waits for it
_SHORT_LISTS = 1 / 8  # where insertions are frequent, a warp makes several at once

Kind = Literal[
    "sum", "max", "min", "logsumexp", "argmax", "argmin", "largest", "smallest", "take", "matmul"
]


class Reduction(NamedTuple):
    """What `store(role, x)` does with `x`. The view of `role` has stride 0 along `axis`.

        kind                    `role` gets                         `other` is
        sum, max, min           that
        logsumexp               that
        argmax, argmin          the index                           the value, if it is wanted
        largest, smallest       `width` indices, best first         their values, if wanted
        take                    one element                         its index
        matmul                  `width` sums of x times `other`     a matrix, with `axis` as rows

    The view's stride along K steps through the `width`. NaN is both the largest and the smallest
    value, and ties go to the first. A negative index counts from the end, and one that is out of
    range takes NaN, or an integer 0.

    A kernel is given views with `blocks` along the axis, and reduces each such part by itself.
    An index to take is one block of the whole axis.
    """

    role: str
    kind: Kind
    axis: int
    other: str = ""
    width: int = 1

    @property
    def is_ranking(self) -> bool:
        """Whether it gives indices."""
        return self.is_topk or self.kind in ("argmax", "argmin")

    @property
    def is_topk(self) -> bool:
        return self.kind in ("largest", "smallest")

    @property
    def roles(self) -> list[str]:
        return [self.role, self.other] if self.other else [self.role]

    @property
    def registers(self) -> int:
        """About as many as one of four lanes needs for the state of a line."""
        return self.width // 2 + 8 if self.is_topk else _REGISTERS.get(self.kind, 2 * self.width)

    def instructions(self, span: int) -> float:
        """About how many it takes for each element of a part, if four lanes share that."""
        if self.is_topk:  # ever fewer elements enter the list
            entering = self.width * (1 + math.log(max(span / self.width, 1)))
            return 2 + _INSERTION * min(entering / span, _SHORT_LISTS)
        return {"sum": 1, "max": 2, "min": 2, "take": 1, "matmul": 2 * self.width}.get(self.kind, 5)

    def transposed(self) -> "Reduction":
        return self._replace(axis=M + N - self.axis)


def span_of(reduction: Reduction, views: Views, shape: Shape) -> int:
    """The length of its parts."""
    return (views[reduction.role].blocks or shape)[reduction.axis]
