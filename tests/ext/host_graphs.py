"""A stand-in for a CUDA graph on the host, under the same constraints.

A replay runs no Python of the model's. It repeats the operators that were seen, on the memory that
they had, with the numbers that they had. A capture changes no memory, and can read no value.
"""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from blasplan_torch import _private
from blasplan_torch.generation import capture

from ..torch_helpers import torch

_READS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


def _reads_values(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype is torch.bool for x in args[1])
    return func is torch.ops.aten.lift_fresh.default or any(tag in func.tags for tag in _READS)


class HostGraph(TorchDispatchMode):
    def __init__(self, work, device):
        super().__init__()
        self.operations, self.overwritten = [], []
        try:
            with self:
                self.outputs = work()
        finally:
            for x, old in reversed(self.overwritten):
                x.copy_(old)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _reads_values(func, args):
            raise RuntimeError(f"{func} is not permitted when stream is capturing")
        written = [x for x in _private.written_by(func, args, kwargs) if x is not None]
        self.overwritten += [(x, x.clone()) for x in written]
        result = func(*args, **kwargs)
        self.operations.append(
            (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result)))
        )
        return result

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.operations:
                found = func(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(found), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        return {name: x.clone() for name, x in self.outputs.items()}


def use_host_graphs(patch):
    patch.setattr(capture, "Graph", HostGraph)
    patch.setattr(capture, "has_graphs", lambda device: True)
    patch.setattr(capture, "memory_of", lambda device: 1 << 34)
    patch.setattr(capture, "stream_of", lambda device: None)


def counting(patch):
    """The numbers of graphs that have been captured, and of their replays."""
    counts = {"captures": 0, "replays": 0}

    class Counted(capture.Graph):
        def __init__(self, *args):
            super().__init__(*args)
            counts["captures"] += 1

        def replay(self):
            counts["replays"] += 1
            return super().replay()

    patch.setattr(capture, "Graph", Counted)
    return counts
