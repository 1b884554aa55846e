"""A CUDA graph of torch's operations.

`torch.cuda.CUDAGraph` is not used: while it captures, no other thread may draw random numbers, and
after a failed capture none may at all.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import policy
from .._private import allocating_from

Tensors = dict[str, Tensor]
_preparing = threading.Lock()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def memory_of(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def stream_of(device: torch.device) -> Any:
    return torch.cuda.current_stream(device)


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """For a step's first run and its capture, of which there is one at a time."""
    kept = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # whose copies of weights do not last
    try:
        with _preparing, policy.for_graph():
            yield
    finally:
        torch.set_autocast_cache_enabled(kept)


class FillingScalars(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)` would wait for a copy from the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            func, args = torch.full, ((), *args)
        return func(*args, **kwargs or {})


policy.HARMLESS_MODES.add(FillingScalars)


class _Shared:
    """The graphs of one GPU share their temporaries and cuBLAS's workspace, so none may overlap."""

    def __init__(self, device: torch.device) -> None:
        from blasplan.frontend.graphs import private_stream

        self.capturing = torch.cuda.ExternalStream(private_stream(), device)
        self.pool = torch.cuda.graph_pool_handle()
        self.lock, self.latest = threading.Lock(), torch.cuda.Event()


_shared_on = functools.cache(_Shared)


class Graph:
    """`work` is captured, and not run. That needs `preparing`."""

    def __init__(self, work: Callable[[], Tensors], device: torch.device) -> None:
        from blasplan.frontend import graphs

        self._device, self._outputs = device, Tensors()
        with torch.cuda.device(device):
            self._shared = shared = _shared_on(device)
            stream = shared.capturing
            with torch.cuda.stream(stream), allocating_from(shared.pool, device):
                self._graph = graphs.Graph(stream.cuda_stream, lambda: self._outputs.update(work()))

    def replay(self) -> Tensors:
        """On the current stream. The results are copies."""
        shared, stream = self._shared, stream_of(self._device)
        with torch.cuda.device(self._device), shared.lock:
            stream.wait_event(shared.latest)
            self._graph.launch(stream.cuda_stream)
            results = {name: x.clone() for name, x in self._outputs.items()}
            shared.latest.record(stream)
        return results
