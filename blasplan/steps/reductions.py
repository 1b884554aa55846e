"""The stores of an epilogue that reduce what they are given, along M or along N."""

from typing import Literal, NamedTuple

from ..core.views import M, N

MAX_TOPK = 32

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
    """

    role: str
    kind: Kind
    axis: int
    other: str = ""
    width: int = 1

    @property
    def is_ranking(self) -> bool:
        """Whether it gives indices."""
        return self.kind in ("argmax", "argmin", "largest", "smallest")

    @property
    def roles(self) -> list[str]:
        return [self.role, self.other] if self.other else [self.role]

    def transposed(self) -> "Reduction":
        return self._replace(axis=M + N - self.axis)
