"""The box kernel, in NumPy."""

import functools
import operator

import numpy as np

from ...steps.boxes import Boxes
from .memory import Memory


def run_boxes(step: Boxes, memory: Memory) -> None:
    """The first partial sum gets all the terms."""
    shape, wide, out = (1, *step.shape[1:]), step.formula.math, step.views["out"]
    product = functools.reduce(operator.mul, [memory.load(x, shape, wide) for x in step.inputs])
    parts = np.zeros(out.extents(step.shape), wide.numpy)
    parts[:1] = np.broadcast_to(product, shape).sum(tuple(step.summed), keepdims=True)
    memory.store(out, parts.shape, parts)
