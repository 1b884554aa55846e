"""Turning a recorded graph back into bare kernel launches.

Launching those costs a third of `cublasLtMatmul`. Unlike an instantiated graph they take no
device memory, and they are the very kernels with the very parameters, so the bits are the same.
"""

import ctypes
import struct
import threading
from typing import Any

from ..._launch import Relaunch, Repeat, Step
from ...errors import CudaError
from .driver import call, cu

_Attribute = cu.CUlaunchAttributeID
# Whatever else a node says comes from the stream that it was recorded on.
_CARRIED = (
    _Attribute.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
)


def may_record() -> bool:
    """While any stream is capturing, CUDA fails every thread's attempt to synchronise the device.

    So we record only when no other thread of the program can be about to do that.
    """
    me = threading.current_thread()
    return all(thread is me or thread.daemon for thread in threading.enumerate())


class _Graph:
    def __init__(self, handle: int) -> None:
        self.handle, self._destroy = cu.CUgraph(handle), cu.cuGraphDestroy

    def __del__(self) -> None:
        self._destroy(self.handle)


def _attributes(node: Any) -> list[bytes]:
    """Those that are set, each as a CUlaunchAttribute."""
    found = []
    for name in _CARRIED:
        value = call(cu.cuGraphKernelNodeGetAttribute, node, name)
        raw = ctypes.string_at(value.getPtr(), 12)
        if any(raw[:4]):
            found.append(struct.pack("i4x64s", name, raw))
    return found


def _chain(graph: _Graph) -> list[Any]:
    """The nodes in order, or none unless they are kernels that run one after the other."""
    count = call(cu.cuGraphGetNodes, graph.handle, 0)[-1]
    nodes = call(cu.cuGraphGetNodes, graph.handle, count)[0] if count else []
    before: list[int] = []
    for node in nodes:
        needs, *_, count = call(cu.cuGraphNodeGetDependencies, node, 2)
        kind = call(cu.cuGraphNodeGetType, node)
        if (
            kind != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
            or [*map(int, needs[:count])] != before
        ):
            return []
        before = [int(node)]
    return list(nodes)


def relaunch(handle: int, with_clusters: bool) -> Step | None:
    """A step that launches what the graph holds, or None if there is any doubt about it."""
    graph = _Graph(handle)
    steps = []
    try:
        for node in _chain(graph):
            found = call(cu.cuGraphKernelNodeGetParams, node)
            raw = ctypes.string_at(found.getPtr(), 64)  # CUDA_KERNEL_NODE_PARAMS
            function, *dims, shared, parameters, extra, kernel = struct.unpack("P7I3P", raw)
            attributes = _attributes(node) if with_clusters else []
            steps.append(
                Relaunch(
                    function or kernel,
                    dims[:3],
                    dims[3:],
                    shared,
                    attributes,
                    parameters,
                    extra,
                    graph,
                )
            )
    except CudaError:
        return None
    return Repeat(steps) if steps else None
