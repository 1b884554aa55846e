"""CUDA graphs. This module imports CUDA, and the GPU's context must be current for all of it."""

from ..engines.cuda.driver import private_stream
from ..engines.cuda.graphs import Graph

__all__ = ["Graph", "private_stream"]
