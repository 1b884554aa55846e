"""The views of the operands' scales."""

from ....core.views import View
from ....steps.epilogue import UP

SCALES = {"a": "a_blocks", "b": "b_blocks", "b" + UP: "b_blocks" + UP}


def extent_of_block(scales: View, axis: int) -> int:
    """Or 0, if the scales do not vary along it."""
    return (scales.blocks[axis] if scales.blocks else 1) * bool(scales.strides[axis])
