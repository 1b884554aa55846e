"""Turning a recorded call into a graph that can be launched again.

That costs a third of `cublasLtMatmul`, and no more for several kernels than for one. They are the
very kernels with the very parameters, so the bits are the same.
"""

import threading
import weakref
from typing import Any

from ..._launch import Graph
from .driver import cu, inside


def may_record() -> bool:
    """While any stream is capturing, CUDA fails every thread's attempt to synchronise the device.

    So we record only when no other thread of the program can be about to do that.
    """
    me = threading.current_thread()
    return all(thread is me or thread.daemon for thread in threading.enumerate())


class _Owner:
    """The graph is destroyed when this is."""


def _destroy(context: Any, executable: Any) -> None:
    with inside(context):  # this may happen in the middle of a caller's capture
        cu.cuGraphExecDestroy(executable)


def instantiate(context: Any, graph: int) -> Graph | None:
    """Take over a recorded graph. Gives None if there is no memory for it, or any other doubt."""
    with inside(context):
        status, executable = cu.cuGraphInstantiate(graph, 0)
        cu.cuGraphDestroy(graph)
    if status:
        return None
    owner = _Owner()
    weakref.finalize(owner, _destroy, context, executable).atexit = False
    return Graph(int(executable), owner)
