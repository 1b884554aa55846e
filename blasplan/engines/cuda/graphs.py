"""CUDA graphs of whatever an extension puts on a stream."""

import weakref
from collections.abc import Callable

from .driver import call, cu

_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class Graph:
    """What `work` puts on `stream`, whose context must be current.

    If that raises, or does what cannot be captured, the stream is left as it was.
    """

    def __init__(self, stream: int, work: Callable[[], object]) -> None:
        call(cu.cuStreamBeginCapture, stream, _THREAD_LOCAL)
        try:
            work()
        except BaseException:
            status, graph = cu.cuStreamEndCapture(stream)
            if not status:
                cu.cuGraphDestroy(graph)
            raise
        graph = call(cu.cuStreamEndCapture, stream)
        try:
            self._executable = call(cu.cuGraphInstantiate, graph, 0)
        finally:
            cu.cuGraphDestroy(graph)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        call(cu.cuGraphLaunch, self._executable, stream)
