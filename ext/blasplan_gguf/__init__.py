"""Tensors that `gguf.GGUFReader` has read, as blasplan operands.

A tensor stands for its NumPy-order shape, `(..., N, K)`. On the host it is an operand as it is,
and stands for float32. `load` makes a copy for any library and device, in the fastest layout.
"""

from .blocks import SCHEMES
from .loading import load

__all__ = ["SCHEMES", "load"]
