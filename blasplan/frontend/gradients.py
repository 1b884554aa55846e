"""The shapes of a product's backward pass, and the passes that lie between its products.

The gradient of an operand is a product of the result's gradient and the other operand. For a ragged
product that is a ragged one with the same offsets, in one of the other two forms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..arrays.backward import add_indexed_rows, add_rows, before_gate, gather_rows, scaled, weigh
from ..kernels.rows.sort import MOST_INVERTED
from ..problem.irregular import ragged_axis
from .arguments import Shape

__all__ = [
    "MOST_INVERTED", "add_indexed_rows", "add_rows", "before_gate", "folded_into_k", "gather_rows",
    "needs_aux", "ragged_axis", "scaled", "summed_axes", "weigh",
]  # fmt: skip


def needs_aux(activation: str | None, gated: bool | None) -> bool:
    """Whether the forward product must keep its pre-activation for the backward pass.

    ReLU is differentiated from its result: the libraries' slope at 0 is 0, and the mask's is 1.
    """
    return activation is not None and (activation != "relu" or bool(gated))


def summed_axes(batch: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The axes of a product's `batch` along which an operand of this shape was broadcast."""
    own = (1,) * (len(batch) + 2 - len(shape)) + tuple(shape)
    return [axis for axis, extent in enumerate(batch) if extent != own[axis]]


class Folding(NamedTuple):
    """Reshape an array to `padded`, permute its axes to `order`, and reshape that to `folded`."""

    padded: Shape
    order: list[int]
    folded: Shape


def folded_into_k(shape: Sequence[int], rank: int, summed: list[int], k: int) -> Folding:
    """How an operand's `summed` batch axes join its axis `k`, -1 or -2, and keep a length of 1.

    A product of two such operands sums over those axes, with no large temporary.
    """
    padded, k = (1,) * (rank - len(shape)) + tuple(shape), rank + k
    order = [axis for axis in range(k) if axis not in summed] + summed + list(range(k, rank))
    folded = [1 if axis in summed else extent for axis, extent in enumerate(padded)]
    folded[k] *= math.prod([padded[axis] for axis in summed])
    return Folding(padded, order, tuple(folded))
